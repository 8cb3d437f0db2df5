"""How a robot's trunk moved: its speeds beside those that were commanded, and its height."""

from collections.abc import Mapping

import mujoco
import numpy as np
import pandas as pd
from scipy.spatial.transform import Rotation

from purejaxgdpo.analysis.episodes import motion
from purejaxgdpo.analysis.episodes.motion import Motion
from purejaxgdpo.runner.evaluation.recorder import Recording

MOTIONS = {"forward": "m/s", "sideways": "m/s", "turning": "rad/s"}  # Those of a joystick's command.
_FREE, _SLIDE = mujoco.mjtJoint.mjJNT_FREE.value, mujoco.mjtJoint.mjJNT_SLIDE.value
_GROUNDS = (mujoco.mjtGeom.mjGEOM_PLANE.value, mujoco.mjtGeom.mjGEOM_HFIELD.value)
_CLOSE = 0.9  # A rank correlation.
_FEWEST_STEPS = 5


def columns(recording: Recording, moved: Motion | None) -> dict[str, np.ndarray]:
    """`commanded/NAME`, `actual/NAME` and `height`, as far as they are known. A task's own figures come first."""
    known = dict(recording.physics)
    if moved and (body := _trunk(moved.model)) is not None:
        known = _measured(moved, body, recording) | known
        if "command" in known and "actual" in known and _is_joystick(recording, known):
            known["commanded"] = known["command"]
    found = {
        f"{kind}/{name}": values
        for kind in ("commanded", "actual")
        if kind in known
        for name, values in zip(MOTIONS, known[kind].T, strict=False)
    }
    return found | ({"height": known["height"]} if "height" in known else {})


def _joints(model: mujoco.MjModel, body: int) -> np.ndarray:
    return np.flatnonzero(model.jnt_bodyid == body)


def _trunk(model: mujoco.MjModel) -> int | None:
    """The first body with a joint, if it can travel. A loose object in a scene with other joints is none."""
    for body in dict.fromkeys(model.jnt_bodyid.tolist()):
        kinds = model.jnt_type[_joints(model, body)]
        in_its_tree = np.sum(model.body_rootid[model.jnt_bodyid] == model.body_rootid[body])
        if _FREE in kinds and in_its_tree == 1 and model.njnt > 1:
            continue
        return body if _FREE in kinds or _SLIDE in kinds else None
    return None


def _measured(moved: Motion, body: int, recording: Recording) -> dict[str, np.ndarray]:
    """A free trunk's speeds are in its own frame. One that slides has only a forward speed, along the world's x."""
    model, poses, joints = moved.model, moved.poses[:, body], _joints(moved.model, body)
    speeds = recording.physics["qvel"]
    if model.jnt_type[joints[0]] == _FREE:
        own = speeds[:, model.jnt_dofadr[joints[0]] :]
        velocity = Rotation.from_quat(poses[:, 3:], scalar_first=True).apply(own[:, :3], inverse=True)
        return {"actual": np.column_stack([velocity[:, :2], own[:, 5]]), "height": _heights(model, poses[:, :3])}

    slides = joints[model.jnt_type[joints] == _SLIDE]
    directions = Rotation.from_quat(model.body_quat[body], scalar_first=True).apply(model.jnt_axis[slides])
    found = {}
    if np.abs(directions[:, 0]).max() > 0.5:
        found["actual"] = speeds[:, model.jnt_dofadr[slides]] @ directions[:, :1]
    if np.abs(directions[:, 2]).max() > 0.5:
        found["height"] = _heights(model, poses[:, :3])
    return found


def _heights(model: mujoco.MjModel, places: np.ndarray) -> np.ndarray:
    """Over the highest plane or height field, or with neither, over z = 0."""
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    grounds = np.flatnonzero(np.isin(model.geom_type, _GROUNDS))
    level = [int(ground) for ground in grounds if data.geom_xmat[ground, 8] > 0.5]  # The others are walls.
    return np.min([motion.heights_over(model, data, ground, places) for ground in level] or [places[:, 2]], axis=0)


def _is_joystick(recording: Recording, known: Mapping[str, np.ndarray]) -> bool:
    """Whether a `command` is one of speeds: some term or metric then rises or falls with the gap to the trunk's."""
    if known["actual"].shape != known["command"].shape or len(known["command"]) < _FEWEST_STEPS:
        return False
    gaps = known["actual"] - known["command"]
    errors = pd.DataFrame({"planar": np.linalg.norm(gaps[:, :2], axis=1), "forward": np.abs(gaps[:, 0])})
    logged = pd.DataFrame(np.hstack([recording.rewards, recording.metrics]))
    correlations = errors.join(logged).corr("spearman", min_periods=_FEWEST_STEPS).loc[errors.columns, logged.columns]
    return bool((correlations.abs() > _CLOSE).any(axis=None))
