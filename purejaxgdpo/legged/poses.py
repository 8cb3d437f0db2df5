"""How a robot stands: as its file or its user says, and with bent knees where those would be straight."""

from collections.abc import Callable, Mapping, Sequence

import mujoco
import numpy as np
from scipy import optimize
from scipy.spatial.transform import Rotation

from purejaxgdpo.core.errors import InputError, match, match_keys
from purejaxgdpo.core.settings import coerce
from purejaxgdpo.legged import anatomy, shapes
from purejaxgdpo.legged.anatomy import Foot
from purejaxgdpo.legged.model_files import ModelFile

# As shares of a leg's greatest length: above the first it counts as straight, and is then bent to the second.
_LENGTHS_OF_BIPEDS, _LENGTHS_OF_OTHERS = (0.975, 0.95), (0.9, 0.72)
_STEEPEST_TRUNK, _FIRST_BEND = 0.35, 0.8  # Radians.


def declared(file: ModelFile, chosen: str | Mapping[str, float] | None) -> tuple[np.ndarray, str]:
    """A qpos, with the trunk at the origin and facing along x, and where it is from."""
    model = file.model
    if chosen is None or isinstance(chosen, Mapping):
        name = next(iter(file.poses), None)
    else:
        name = match(chosen, file.poses, "keyframe")
    qpos, origin = (model.qpos0.copy(), "all joints at 0") if name is None else (file.poses[name].copy(), repr(name))
    if isinstance(chosen, Mapping):
        joints = {anatomy.joint_name(model, x): x for x in range(model.njnt) if model.jnt_bodyid[x] != file.trunk}
        for joint, angle in match_keys(coerce(Mapping[str, float], chosen, "pose"), joints, "joint in pose:").items():
            qpos[model.jnt_qposadr[joints[joint]]] = angle
        origin = "your angles"

    root = root_of(file)
    _, pitch, roll = Rotation.from_quat(qpos[root][3:], scalar_first=True).as_euler("ZYX", suppress_warnings=True)
    if max(abs(pitch), abs(roll)) > _STEEPEST_TRUNK:
        trunk = anatomy.body_name(model, file.trunk)
        raise InputError(f"The z axis of {trunk} must point up in the pose {origin}. Choose another `pose`.")
    qpos[root] = [0, 0, 0, *Rotation.from_euler("ZYX", [0, pitch, roll]).as_quat(scalar_first=True)]
    return qpos, origin


def root_of(file: ModelFile) -> slice:
    """The trunk's part of qpos."""
    first = file.model.jnt_qposadr[file.model.body_jntadr[file.trunk]]
    return slice(first, first + 7)


def limits(model: mujoco.MjModel, joints: Sequence[int]) -> np.ndarray:
    """[2, J]: the lowest and the highest angles."""
    return np.where(model.jnt_limited[joints], model.jnt_range[joints].T, [[-np.inf], [np.inf]])


def outside_limits(model: mujoco.MjModel, qpos: np.ndarray, joints: Sequence[int]) -> list[str]:
    (low, high), angles = limits(model, joints), qpos[model.jnt_qposadr[joints]]
    is_outside = (angles < low - 1e-3) | (angles > high + 1e-3)
    return [anatomy.joint_name(model, joint) for joint in np.compress(is_outside, joints)]


def on_the_floor(file: ModelFile, qpos: np.ndarray, feet: Sequence[Foot]) -> np.ndarray:
    data, qpos = shapes.posed(file.model, qpos), qpos.copy()
    qpos[root_of(file).start + 2] -= min(foot.centres(data)[:, 2].min() - foot.radius for foot in feet)
    return qpos


def bent(file: ModelFile, qpos: np.ndarray, feet: Sequence[Foot]) -> np.ndarray | None:
    """With its feet under its weight and its soles as they were. None if this pose will do as it is."""
    model, joints, data = file.model, anatomy.leg_joints(feet), shapes.posed(file.model, qpos)
    places = np.array([foot.centres(data).mean(axis=0) for foot in feet])
    soles = [data.xmat[foot.body].copy() for foot in feet]
    shared = set.intersection(*(set(foot.joints) for foot in feet))  # Such as a waist.
    hip = np.mean([data.xanchor[next(x for x in foot.joints if x not in shared), 2] for foot in feet])
    length = hip - places[:, 2].mean()

    def misses(drop: float, under_weight: bool) -> Callable[[mujoco.MjData], np.ndarray]:
        def of(data: mujoco.MjData) -> np.ndarray:
            shift = under_weight * (data.subtree_com[file.trunk, 0] - places[:, 0].mean())
            wanted = np.column_stack([places[:, 0] + shift, places[:, 1], np.full(len(feet), hip - drop)])
            gaps = np.array([foot.centres(data).mean(axis=0) for foot in feet]) - wanted
            turns = [
                data.xmat[foot.body] - sole for foot, sole in zip(feet, soles, strict=True) if len(foot.spheres) > 1
            ]
            return np.concatenate([gaps.ravel() / length, *turns])

        return of

    unbounded = np.outer([-np.inf, np.inf], np.ones(len(joints)))
    stretched = shapes.posed(model, _solved(model, qpos, joints, misses(1.2 * length, False), unbounded))
    longest = max(length, hip - np.mean([foot.centres(stretched)[:, 2].mean() for foot in feet]))
    straight, crouched = _LENGTHS_OF_BIPEDS if len(feet) == 2 else _LENGTHS_OF_OTHERS
    if length < straight * longest and not outside_limits(model, qpos, joints):
        return None
    first = _with_knees_bent(model, qpos, feet, hip - length / 2)
    return _solved(model, first, joints, misses(crouched * longest, True), limits(model, joints))


def _with_knees_bent(model: mujoco.MjModel, qpos: np.ndarray, feet: Sequence[Foot], middle: float) -> np.ndarray:
    """To the side that has more room, or that they lean to. Otherwise a biped's point forwards, and others' back."""
    data, qpos = shapes.posed(model, qpos), qpos.copy()
    for foot in feet:
        knee = min(foot.joints, key=lambda x: (abs(data.xaxis[x, 1]) < 0.5, abs(data.xanchor[x, 2] - middle)))
        angle, (low, high) = qpos[model.jnt_qposadr[knee]], np.clip(limits(model, [knee])[:, 0], -np.pi, np.pi)
        usual = np.sign(data.xaxis[knee, 1]) * (1 if len(feet) == 2 else -1)
        side = np.sign(low + high) if abs(low + high) > _FIRST_BEND else np.sign(round(angle, 1)) or usual
        qpos[model.jnt_qposadr[knee]] += side * _FIRST_BEND
    return qpos


def _solved(
    model: mujoco.MjModel,
    first: np.ndarray,
    joints: Sequence[int],
    misses: Callable[[mujoco.MjData], np.ndarray],
    bounds: np.ndarray,
) -> np.ndarray:
    """The pose nearest to the `first` in which the `misses` vanish."""
    data, qpos, places = mujoco.MjData(model), first.copy(), model.jnt_qposadr[joints]
    low, high = bounds + np.array([[-1e-6], [1e-6]])  # A joint may have no room at all.
    start = np.clip(first[places], low, high)

    def residuals(angles: np.ndarray) -> np.ndarray:
        qpos[places] = angles
        return np.concatenate([misses(shapes.posed(model, qpos, data)), 0.01 * (angles - start)])

    qpos[places] = optimize.least_squares(residuals, start, bounds=(low, high), max_nfev=100).x.round(3)
    return qpos
