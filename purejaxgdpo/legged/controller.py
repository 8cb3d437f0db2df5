"""What a controller must know beside the network. It is an ONNX file's metadata, under mjlab's names where it has one.

Each value is text, and the items of a list stand between commas.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_origin

import numpy as np

from purejaxgdpo.core.errors import InputError


class Controller(NamedTuple):
    joint_names: list[str]  # In the order of the actions and of the observation.
    joint_stiffness: np.ndarray
    joint_damping: np.ndarray
    joint_torque_limit: np.ndarray
    joint_armature: np.ndarray
    default_joint_pos: np.ndarray
    action_scale: np.ndarray  # A joint's target is its default plus this times its action.
    control_period: float  # In seconds.

    held_joint_names: list[str]  # The policy doesn't drive these. Their servos hold them still.
    held_joint_stiffness: np.ndarray
    held_joint_damping: np.ndarray
    held_joint_torque_limit: np.ndarray
    held_joint_armature: np.ndarray
    held_joint_pos: np.ndarray

    observation_names: list[str]  # The parts of one frame.
    history_length: float  # The input is so many frames, end to end. At the start, all are the first one.
    history_order: str
    command_names: list[str]
    top_speed: float
    clock_frequency: float  # In Hz.
    default_root_pose: np.ndarray  # The standing trunk's position and quaternion.

    # What it was trained under.
    observation_noise: np.ndarray
    action_delay: np.ndarray
    push: float
    push_interval: float
    episode_steps: float

    terrain: Sequence[str] = ("flat",)  # The kinds that it was trained on.
    terrain_sizes: np.ndarray = np.array([0, 0, 1.0])  # A step's rise, a bump's height and a tread's depth.
    scan_points: np.ndarray = np.zeros(0)  # x and y of each point of the input "scan", if the policy has that.
    motion: np.ndarray = np.zeros(0)  # The clip that it follows, if it does: a qpos for each action, end to end.

    def as_metadata(self) -> dict[str, str]:
        if odd := [name for name in (*self.joint_names, *self.held_joint_names) if "," in name]:
            raise InputError(f"The joint {odd[0]!r} has a comma in its name, which a list in the metadata can't hold.")
        return {name: text(value) for name, value in self._asdict().items()}


def text(value: object) -> str:
    return ",".join(x if isinstance(x, str) else f"{x:.7g}" for x in np.ravel(np.array(value, object)))


def from_metadata(metadata: Mapping[str, str]) -> Controller:
    if missing := [name for name in Controller._fields if name not in {**metadata, **Controller._field_defaults}]:
        raise InputError(f"This policy has no {missing[0]} in its metadata. Only one for a robot's model file has.")

    def value(name: str, kind: type) -> object:
        if name not in metadata:
            return Controller._field_defaults[name]
        items = [item for item in metadata[name].split(",") if item]
        if kind is np.ndarray:
            return np.array(items, float)
        return items if get_origin(kind) else kind(metadata[name])

    return Controller._make(value(name, kind) for name, kind in Controller.__annotations__.items())
