"""The mirrors of Playground's robots, in the order of their observations. Tests check each against its simulator."""

from collections.abc import Sequence
from typing import Any

_COMMAND = ["command/x", "-command/y", "-command/turn"]


def of(name: str, source: Any) -> dict[str, Any] | None:
    actuators = [source.mj_model.actuator(index).name for index in range(source.mj_model.nu)]
    if name.startswith("Go1Joystick"):
        return _go1(["-" * joint.endswith("_hip") + joint for joint in actuators])
    if name.startswith("BerkeleyHumanoidJoystick"):
        return _berkeley(["-" * joint.endswith(("_HR", "_HAA", "_FAA")) + joint for joint in actuators])
    return None


def _each(names: Sequence[str], *quantities: str) -> list[str]:
    return [f"{name}/{quantity}" for quantity in quantities for name in names]


def _vectors(*names: str) -> list[str]:
    return [entry for name in names for entry in (f"{name}/x", f"-{name}/y", f"{name}/z")]


def _spin(name: str) -> list[str]:
    return [f"-{name}/x", f"{name}/y", f"-{name}/z"]


def _sensed_trunk() -> list[str]:
    return [*_vectors("sensed_velocity"), *_spin("sensed_gyro"), *_vectors("sensed_gravity")]


def _true_state(joints: Sequence[str]) -> list[str]:
    trunk = [*_spin("gyro"), *_vectors("acceleration", "gravity", "velocity"), *_spin("spin")]
    return trunk + _each(joints, "angle", "speed")


def _go1(joints: list[str]) -> dict[str, Any]:
    feet = ["FR", "FL", "RR", "RL"]
    state = _sensed_trunk() + _each(joints, "sensed_angle", "sensed_speed", "last_action") + _COMMAND
    private = _true_state(joints) + _each(joints, "torque") + _each(feet, "contact") + _vectors(*feet)
    private += [*_each(feet, "air_time"), *_vectors("push"), "is_pushed"]
    return {"observation": {"state": state, "privileged_state": state + private}, "action": joints}


def _berkeley(joints: list[str]) -> dict[str, Any]:
    feet = ["left_foot", "right_foot"]
    state = _sensed_trunk() + _COMMAND + _each(joints, "sensed_angle", "sensed_speed", "last_action")
    state += _each(feet, "phase_cos", "phase_sin")
    private = [*_true_state(joints), "height", *_each(joints, "torque"), *_each(feet, "contact"), *_vectors(*feet)]
    private += _each(feet, "air_time")
    return {"observation": {"state": state, "privileged_state": state + private}, "action": joints}
