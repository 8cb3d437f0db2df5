"""A recorded motion for one robot: checked against its model, and with a frame for each action."""

import math
from os import PathLike
from pathlib import Path

import numpy as np
from scipy import interpolate
from scipy.spatial.transform import Rotation, Slerp

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.settings import Positive, coerce
from purejaxgdpo.legged import anatomy, clip_files, model_files, poses, shapes
from purejaxgdpo.legged.clip_files import Frames
from purejaxgdpo.legged.gaits import GRAVITY
from purejaxgdpo.legged.light_model import PERIOD
from purejaxgdpo.legged.robot import Robot

SHORTEST, LONGEST = 0.2, 300.0  # In seconds.
_BEYOND_LIMITS, _MOVING = 0.05, 0.02  # In radians: what is put down to rounding, and a joint's least motion.
_OFF_THE_FLOOR, _LOWEST_PART, _OFF_ITS_BODY = 0.25, 0.1, 0.02  # As shares of the robot's height.
_SAMPLES = 200  # Frames that are checked.


def read(path: str | PathLike, robot: Robot, fps: float | None = None) -> np.ndarray:
    """The qpos of the file's model at each frame, [T, nq]. It starts over the origin, with its feet on the floor."""
    model, joints = robot.file.model, robot.joints
    with model_files.blaming(path := Path(path).expanduser()):
        frames = clip_files.read(path, robot.names(joints))
        frames = frames._replace(fps=coerce(Positive, frames.fps if fps is None else fps, "motion_fps"))
        if not SHORTEST <= (seconds := (len(frames.angles) - 1) / frames.fps) <= LONGEST:
            raise InputError(f"It lasts {max(seconds, 0):.3g} s, and a clip may last {SHORTEST:g} to {LONGEST:g} s.")
        _check_limits(robot, frames)
        _check_quaternions(robot, frames)
        _check_bodies(robot, frames)
        floor = _floor(robot, frames)

    times, wanted = np.arange(len(frames.angles)) / frames.fps, np.arange(math.floor(seconds / PERIOD + 1e-6) + 1)
    wanted = np.minimum(wanted * PERIOD, times[-1])
    turns = Slerp(times, Rotation.from_quat(frames.quaternions, scalar_first=frames.is_scalar_first))(wanted)
    positions = interpolate.CubicSpline(times, frames.positions - [*frames.positions[0, :2], floor])(wanted)
    angles = np.clip(interpolate.CubicSpline(times, frames.angles)(wanted), *poses.limits(model, joints))
    return _qpos(robot, Frames(positions, turns.as_quat(scalar_first=True), True, angles, 1 / PERIOD))


def moving_joints(robot: Robot, qpos: np.ndarray) -> list[int]:
    return [joint for joint in robot.joints if np.ptp(qpos[:, robot.file.model.jnt_qposadr[joint]]) > _MOVING]


def _qpos(robot: Robot, frames: Frames) -> np.ndarray:
    qpos = np.tile(robot.full_pose, (len(frames.angles), 1))
    turns = Rotation.from_quat(frames.quaternions, scalar_first=frames.is_scalar_first).as_quat(scalar_first=True)
    qpos[:, poses.root_of(robot.file)] = np.hstack([frames.positions, turns])
    qpos[:, robot.file.model.jnt_qposadr[robot.joints]] = frames.angles
    return qpos


def _sampled(frames: Frames) -> np.ndarray:
    """Numbers of frames that each have a next one."""
    return np.arange(0, len(frames.angles) - 1, math.ceil(len(frames.angles) / _SAMPLES))


def _soles(robot: Robot, qpos: np.ndarray) -> np.ndarray:
    """[T, spheres, 3]: the lowest point of each of the feet's spheres."""
    data, points = None, []
    for row in qpos:
        data = shapes.posed(robot.file.model, row, data)
        points.append(np.vstack([foot.centres(data) - [0, 0, foot.radius] for foot in robot.feet]))
    return np.array(points)


def _check_limits(robot: Robot, frames: Frames) -> None:
    low, high = poses.limits(robot.file.model, robot.joints)
    excess = np.maximum(low - frames.angles, frames.angles - high)
    if excess.max() <= _BEYOND_LIMITS:
        return
    frame, joint = np.unravel_index(excess.argmax(), excess.shape)
    is_large = np.abs(frames.angles).max() > 2 * np.pi
    cause = (
        "Angles must be in radians." if is_large else "Are its joints in the model's order, and is it for this robot?"
    )
    raise InputError(
        f"In frame {frame + 1}, {robot.names(robot.joints)[joint]} is at {frames.angles[frame, joint]:.3g}, outside "
        f"its limits of {low[joint]:.3g} to {high[joint]:.3g}. {cause}"
    )


def _check_quaternions(robot: Robot, frames: Frames) -> None:
    lengths = np.linalg.norm(frames.quaternions, axis=1)
    for frame in np.flatnonzero(np.abs(lengths - 1) > 0.05)[:1]:
        raise InputError(
            f"In frame {frame + 1}, the trunk's quaternion has the length {lengths[frame]:.3g}. It must be a unit "
            "quaternion, after the trunk's x, y and z."
        )

    def misfit(frames: Frames) -> float:
        """A wrong order tilts the trunk or, at some headings, turns it round, so that its feet slide."""
        qpos, some = _qpos(robot, frames), _sampled(frames)
        turns = Rotation.from_quat(frames.quaternions, scalar_first=frames.is_scalar_first)
        tilt = np.linalg.norm(turns.inv().apply([0, 0, -1]) - robot.down, axis=1)
        before, after = _soles(robot, qpos[some]), _soles(robot, qpos[some + 1])
        slips = np.linalg.norm(after - before, axis=2)[np.arange(len(some)), (before + after)[..., 2].argmin(axis=1)]
        return tilt.mean() + slips.mean() * frames.fps / math.sqrt(GRAVITY * robot.height)

    if misfit(frames) > 0.02 + 1.5 * misfit(frames._replace(is_scalar_first=not frames.is_scalar_first)):
        right, wrong = ("w, x, y, z", "x, y, z, w")[:: 1 if frames.is_scalar_first else -1]
        raise InputError(
            f"The trunk's quaternion seems to be in the order {wrong}, since the robot only stays on its feet that "
            f"way. This format has the order {right}."
        )


def _check_bodies(robot: Robot, frames: Frames) -> None:
    """Isaac Lab writes the same arrays as mjlab, with the joints in another order."""
    if frames.bodies is None or frames.bodies.shape[1] <= len(robot.joints):
        return
    model, qpos = robot.file.model, _qpos(robot, frames)
    for frame in _sampled(frames):
        ours = shapes.posed(model, qpos[frame]).xpos[[foot.body for foot in robot.feet]]
        gaps = np.linalg.norm(ours[:, None] - frames.bodies[frame], axis=2).min(axis=1)
        if gaps.max() > _OFF_ITS_BODY * robot.height:
            raise InputError(
                f"In frame {frame + 1}, joint_pos puts {robot.feet[gaps.argmax()].name} {gaps.max():.2f} m from every "
                "body of body_pos_w. Its joints must be in the model's order, and its first body must be the trunk."
            )


def _floor(robot: Robot, frames: Frames) -> float:
    """The height at which its feet stand."""
    model, some = robot.file.model, _sampled(frames)
    qpos = _qpos(robot, frames)[some]
    floor = float(np.quantile(_soles(robot, qpos)[..., 2].min(axis=1), 0.25))
    if abs(floor) > _OFF_THE_FLOOR * robot.height:
        raise InputError(
            f"Its feet stand at the height {floor:.3g}. Positions must be in metres, with z up from the floor."
        )

    feet = [foot.body for foot in robot.feet]
    ankles = model.body_parentid[feet]
    parts = np.flatnonzero((model.body_rootid == robot.file.trunk) & ~np.isin(model.body_weldid, [*feet, *ankles]))
    for frame, row in zip(some, qpos, strict=True):
        heights = shapes.posed(model, row).xpos[parts, 2] - floor
        if heights.min() < _LOWEST_PART * robot.height:
            name = anatomy.body_name(model, parts[heights.argmin()])
            raise InputError(
                f"In frame {frame + 1}, {name} is on the floor, and in training only the feet can touch it."
            )
    return floor
