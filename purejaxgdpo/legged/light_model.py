"""The model for training: the same bodies and inertias, with only the driven joints, and spheres for the feet."""

import copy
from collections.abc import Sequence

import mujoco
import numpy as np

from purejaxgdpo.legged import anatomy, poses, servos, shapes
from purejaxgdpo.legged.anatomy import Foot
from purejaxgdpo.legged.model_files import ModelFile
from purejaxgdpo.legged.servos import Servos

PERIOD, SUBSTEPS = 0.02, 4  # Seconds between two actions, and steps of the physics in each.
FRICTION = 0.9
_SOLVER_ITERATIONS = 4
_SETTLING_SECONDS, _MOST_SAG, _MOST_TILT = 1.5, 0.25, 0.3  # The sag is a share of the height, and the tilt in radians.


def build(file: ModelFile, qpos: np.ndarray, feet: Sequence[Foot], motors: Servos) -> mujoco.MjModel:
    """Its qpos is the trunk's and then the driven joints'. Its geoms are a floor for each sphere, and then those."""
    full, spec = file.model, mujoco.MjSpec()
    spec.compiler.degree, spec.compiler.fusestatic = False, True
    spec.option.timestep, spec.option.iterations, spec.option.ls_iterations = PERIOD / SUBSTEPS, _SOLVER_ITERATIONS, 5
    spec.option.disableflags = mujoco.mjtDisableBit.mjDSBL_EULERDAMP
    friction = [FRICTION, 0.005, 0.0001]

    held = qpos.copy()  # The other joints are fixed where the pose has them.
    held[full.jnt_qposadr[motors.joints]] = full.qpos0[full.jnt_qposadr[motors.joints]]
    data, bodies = shapes.posed(full, held), {0: spec.worldbody}
    for number in np.flatnonzero(full.body_rootid == file.trunk).tolist():
        own, parent = full.body(number), full.body_parentid[number]
        position, turn, back = data.xpos[number] - data.xpos[parent], np.zeros(4), data.xquat[parent] * [1, -1, -1, -1]
        mujoco.mju_mulQuat(turn, back, data.xquat[number])
        body = bodies[number] = bodies[parent].add_body(pos=position @ data.xmat[parent].reshape(3, 3), quat=turn)
        body.explicitinertial, body.mass, body.inertia = True, own.mass[0], own.inertia
        body.ipos, body.iquat = own.ipos, own.iquat
    bodies[file.trunk].add_freejoint()

    for place, number in enumerate(motors.joints):
        own = full.joint(number)
        joint = bodies[own.bodyid[0]].add_joint(name=anatomy.joint_name(full, number), pos=own.pos, axis=own.axis)
        joint.limited, joint.range, joint.ref = int(own.limited[0]), own.range, own.qpos0[0]
        joint.damping[0], joint.frictionloss = own.damping[0], own.frictionloss[0]
        joint.stiffness[0], joint.springref = own.stiffness[0], own.qpos_spring[0]
        servos.add(spec, joint, motors, place)
    spheres = [(foot, centre) for foot in feet for centre in foot.spheres]
    for number, (foot, centre) in enumerate(spheres):
        floor = spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 0.1], friction=friction)
        sphere = bodies[foot.body].add_geom(pos=centre, size=[foot.radius, 0, 0], friction=friction, density=0)
        floor.contype, floor.conaffinity, sphere.contype, sphere.conaffinity = 1 << number, 0, 0, 1 << number
    return spec.compile()


def pose_of(file: ModelFile, qpos: np.ndarray, joints: Sequence[int]) -> np.ndarray:
    return np.concatenate([qpos[poses.root_of(file)], qpos[file.model.jnt_qposadr[joints]]])


def standing_problem(light: mujoco.MjModel, pose: np.ndarray, is_biped: bool) -> str | None:
    """Why its servos can't hold the pose, in MuJoCo's C engine. A biped can't balance yet, so it is steadied."""
    light = copy.copy(light)
    if is_biped:
        light.dof_armature[[0, 1, 3, 4, 5]] = 1e4 * light.body_mass.sum()
    data = mujoco.MjData(light)
    data.qpos[:], data.ctrl[:] = pose, pose[7:]
    mujoco.mj_step(light, data, round(_SETTLING_SECONDS / light.opt.timestep))
    tilt = 2 * np.arccos(min(1.0, abs(data.qpos[3:7] @ pose[3:7])))
    if data.warning.number.any():
        return "the simulation blows up"
    if abs(data.qpos[2] / pose[2] - 1) < _MOST_SAG and tilt < _MOST_TILT:
        return None
    gives_way = light.joint(1 + int(np.abs(data.qpos[7:] - pose[7:]).argmax())).name
    how = "it tips over" if tilt > _MOST_TILT else f"it sinks from {pose[2]:.2f} m to {max(data.qpos[2], 0):.2f} m"
    return f"{how}, and {gives_way} gives way most"
