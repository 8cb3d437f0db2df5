"""The position servo of each joint: τ = stiffness · (target − angle) − damping · speed, within a torque limit."""

from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.legged import anatomy

STIFFNESS = 1.1  # In weight × height for each radian.
STIFFNESS_PER_TORQUE = 2.6  # So that a weak motor is not always at its limit.
DAMPING, SLOWEST = 0.03, 0.05  # In seconds: damping over stiffness, as we set it, and at most with the joint's own.
ARMATURE = 3e-4  # The least inertia of a rotor, over the stiffness. With less, a step of 5 ms is unstable.
_PLACEHOLDER = 4.0  # In weight × height. No real motor has such a torque.


class Servos(NamedTuple):
    joints: list[int]
    stiffness: np.ndarray
    damping: np.ndarray
    torque_limit: np.ndarray
    armature: np.ndarray


def torque_limits(model: mujoco.MjModel, joints: Sequence[int], load: float) -> np.ndarray:
    """The model's own. NaN where it has none, or a placeholder. `load` is the robot's weight times its height."""
    found = np.where(model.jnt_actfrclimited, np.abs(model.jnt_actfrcrange).max(axis=1), np.inf)
    for motor in np.flatnonzero(model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT):
        actuator = model.actuator(motor)
        force = np.abs(actuator.forcerange).max() if actuator.forcelimited[0] else np.inf
        if actuator.ctrllimited[0] and not actuator.biasprm.any():  # Its control is a force.
            force = min(force, np.abs(actuator.ctrlrange * actuator.gainprm[0]).max())
        found[actuator.trnid[0]] = min(found[actuator.trnid[0]], force * abs(actuator.gear[0]))
    return np.where((found > 0) & (found < _PLACEHOLDER * load), found, np.nan)[joints]


def check_motors(model: mujoco.MjModel, joints: Sequence[int]) -> None:
    """A model with no actuator at all, as a URDF is, gets one for each joint."""
    driven = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT, 0]
    for joint in (joint for joint in joints if model.nu and joint not in driven):
        name = anatomy.joint_name(model, joint)
        raise InputError(f"The joint {name} must be driven, and has no actuator. Give it one, or take it out.")


def usual_stiffness(model: mujoco.MjModel, joints: Sequence[int], load: float) -> np.ndarray:
    limits = np.nan_to_num(torque_limits(model, joints, load), nan=load)
    own_damping = model.dof_damping[model.jnt_dofadr[joints]]
    return np.maximum(np.minimum(STIFFNESS * load, STIFFNESS_PER_TORQUE * limits), own_damping / SLOWEST)


def of(model: mujoco.MjModel, joints: Sequence[int], load: float, stiffness: np.ndarray) -> Servos:
    dofs = model.jnt_dofadr[joints]
    damping = np.maximum(DAMPING * stiffness - model.dof_damping[dofs], 0.0)
    least_armature = ARMATURE * np.maximum(stiffness, model.dof_damping[dofs] / SLOWEST)
    limits = np.nan_to_num(torque_limits(model, joints, load), nan=load)
    return Servos(list(joints), stiffness, damping, limits, np.maximum(model.dof_armature[dofs], least_armature))


def add(spec: mujoco.MjSpec, joint: mujoco.MjsJoint, servos: Servos, place: int) -> None:
    """As the actuator of a `joint`, whose control is its target."""
    joint.armature, limit = servos.armature[place], servos.torque_limit[place]
    joint.actfrclimited = mujoco.mjtLimited.mjLIMITED_FALSE
    actuator = spec.add_actuator(name=joint.name, target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
    actuator.set_to_position(kp=servos.stiffness[place], kv=servos.damping[place])
    actuator.ctrllimited, actuator.gear = mujoco.mjtLimited.mjLIMITED_FALSE, np.eye(6)[0]
    actuator.forcelimited, actuator.forcerange = mujoco.mjtLimited.mjLIMITED_TRUE, [-limit, limit]
