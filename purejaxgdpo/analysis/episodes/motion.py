"""A recorded robot in MuJoCo's own terms: where its bodies were, what they touched, and its joints by name."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np
from scipy import ndimage

from purejaxgdpo.envs import bodies
from purejaxgdpo.envs.adapters import legged_adapter
from purejaxgdpo.legged import shapes
from purejaxgdpo.legged.terrain import Terrain
from purejaxgdpo.runner.evaluation.recorder import Recording

TOUCHING = 0.001  # Metres. A resting contact hovers around a distance of 0.
_FARTHEST = 5.0
_Shape = mujoco.mjtGeom
_FREE, _BALL = mujoco.mjtJoint.mjJNT_FREE, mujoco.mjtJoint.mjJNT_BALL
_POSITIONS = {_FREE: ("x", "y", "z", "qw", "qx", "qy", "qz"), _BALL: ("qw", "qx", "qy", "qz")}
_SPEEDS = {_FREE: ("x", "y", "z", "rx", "ry", "rz"), _BALL: ("rx", "ry", "rz")}


class Motion(NamedTuple):
    model: mujoco.MjModel
    poses: np.ndarray  # [T, bodies, 7]: a position and a quaternion.
    touching: dict[int, np.ndarray]  # For each moving geom that can collide.
    on_ground: dict[int, np.ndarray]  # For those that touched the ground at some time.
    clearance: dict[int, np.ndarray]  # Their distances from it.
    terrain: Terrain = Terrain()  # Of one kind. The model has its shapes too.
    ghost: np.ndarray | None = None  # The poses of the clip that it follows.


def of(recording: Recording) -> Motion | None:
    which = int(recording.physics.get("terrain", [0])[0])
    model, positions = bodies.model(recording.env, which), recording.physics.get("qpos")
    if model is None or positions is None or positions.shape[1:] != (model.nq,):
        return None
    model = _with_geometry(model, recording.start.geometry)
    is_ground = (model.body_weldid == 0)[model.geom_bodyid] & (model.body_mocapid < 0)[model.geom_bodyid]
    padded = copy.copy(model)
    padded.opt.enableflags |= mujoco.mjtEnableBit.mjENBL_OVERRIDE
    padded.opt.o_margin = TOUCHING
    poses, touched = [], np.zeros((2, len(recording.actions), model.ngeom), bool)
    grounds: dict[int, set[int]] = {}
    for step, data in enumerate(_posed(model, recording.physics)):
        poses.append(np.hstack([data.xpos, data.xquat]))
        mujoco.mj_collision(model, data)
        pairs = data.contact.geom[data.contact.dist < data.contact.includemargin].tolist()  # These exert a force.
        mujoco.mj_collision(padded, data)
        for pair in pairs + data.contact.geom[data.contact.dist < TOUCHING].tolist():
            for geom, other in (pair, pair[::-1]):
                touched[0, step, geom] = True
                if is_ground[other]:
                    touched[1, step, geom] = True
                    grounds.setdefault(geom, set()).add(other)
    surfaces = {geom: shapes.surface(model, geom) for geom in grounds}
    gaps = [
        [min(_gap(model, data, geom, surfaces[geom], ground) for ground in grounds[geom]) for geom in grounds]
        for data in _posed(model, recording.physics)
    ]
    clearance = dict(sorted(zip(grounds, np.maximum(gaps, 0.0).T, strict=True), key=lambda item: item[0]))
    touching = {int(geom): touched[0, :, geom] for geom in np.flatnonzero(shapes.colliding(model) & ~is_ground)}
    moved = Motion(model, np.array(poses), touching, {geom: touched[1, :, geom] for geom in clearance}, clearance)
    if task := legged_adapter.task_of(recording.env):
        moved = moved._replace(
            terrain=dataclasses.replace(task.robot.terrain, kinds=(task.robot.terrain.kinds[which],))
        )
    if (ghost := recording.physics.get("ghost")) is not None:
        moved = moved._replace(ghost=np.array([np.hstack([x.xpos, x.xquat]) for x in _posed(model, {"qpos": ghost})]))
    return moved


def _with_geometry(model: mujoco.MjModel, geometry: Mapping[str, np.ndarray]) -> mujoco.MjModel:
    own = copy.copy(model)
    for name, (array,) in geometry.items():
        getattr(own, name)[:] = array
    if geometry:  # MuJoCo's shortcuts were worked out for the shapes as they were.
        own.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_MIDPHASE
        own.geom_rbound[own.geom_rbound > 0] += np.abs(own.geom_size - model.geom_size).sum(axis=1)[own.geom_rbound > 0]
        own.body_sameframe[:], own.geom_sameframe[:] = 0, 0
    return own


def _gap(model: mujoco.MjModel, data: mujoco.MjData, geom: int, points: np.ndarray, ground: int) -> float:
    """Over a height field it is the height, since MuJoCo's distance to one gives up after 50 of its cells."""
    if model.geom_type[ground] != _Shape.mjGEOM_HFIELD:
        return mujoco.mj_geomDistance(model, data, geom, ground, _FARTHEST, None)
    points = data.geom_xpos[geom] + points @ data.geom_xmat[geom].reshape(3, 3).T
    return np.min(heights_over(model, data, ground, points))


def heights_over(model: mujoco.MjModel, data: mujoco.MjData, ground: int, points: np.ndarray) -> np.ndarray:
    """Of points in the world, over a plane or a height field."""
    points = (points - data.geom_xpos[ground]) @ data.geom_xmat[ground].reshape(3, 3)
    if model.geom_type[ground] == _Shape.mjGEOM_PLANE:
        return points[:, 2]
    field = model.hfield(model.geom_dataid[ground])
    cells = (points[:, [1, 0]] / field.size[[1, 0]] + 1) / 2 * (np.array(field.data.shape) - 1)
    return points[:, 2] - field.size[2] * ndimage.map_coordinates(field.data, cells.T, order=1, mode="nearest")


def floor(model: mujoco.MjModel) -> tuple[np.ndarray, np.ndarray] | None:
    """The position and the quaternion of its first plane."""
    planes = np.flatnonzero(model.geom_type == _Shape.mjGEOM_PLANE)
    if not len(planes):
        return None
    data, quaternion = mujoco.MjData(model), np.zeros(4)
    mujoco.mj_kinematics(model, data)
    mujoco.mju_mat2Quat(quaternion, data.geom_xmat[planes[0]])
    return data.geom_xpos[planes[0]].copy(), quaternion


def _posed(model: mujoco.MjModel, physics: Mapping[str, np.ndarray]) -> Iterator[mujoco.MjData]:
    data = mujoco.MjData(model)
    for step in range(len(physics["qpos"])):
        for name in physics.keys() & {"qpos", "mocap_pos", "mocap_quat"}:
            getattr(data, name)[:] = physics[name][step]
        mujoco.mj_kinematics(model, data)
        if "link_pos" in physics:
            place(model, data, np.hstack([physics["link_pos"][step], physics["link_quat"][step]]), first=1)
        yield data


def place(model: mujoco.MjModel, data: mujoco.MjData, poses: np.ndarray, first: int = 0) -> None:
    """Put the bodies from the `first` on at these poses, with their geoms."""
    for body, pose in enumerate(poses, first):
        data.xpos[body], data.xquat[body] = pose[:3], pose[3:]
        mujoco.mju_quat2Mat(data.xmat[body], data.xquat[body])
        inertial = model.body_ipos[body], model.body_iquat[body]
        mujoco.mj_local2Global(data, data.xipos[body], data.ximat[body], *inertial, body, 0)
    for geom, body in enumerate(model.geom_bodyid):
        local = model.geom_pos[geom], model.geom_quat[geom]
        mujoco.mj_local2Global(data, data.geom_xpos[geom], data.geom_xmat[geom], *local, body, 0)


def distinct(names: Sequence[str]) -> list[str]:
    """A name that occurs twice gets its place in the list."""
    counts = Counter(names)
    return [f"{name}#{place}" if counts[name] > 1 else name for place, name in enumerate(names)]


def body_name(model: mujoco.MjModel, body: int) -> str:
    return model.body(body).name or "body"


def geom_names(model: mujoco.MjModel, geoms: Sequence[int]) -> list[str]:
    """One with no name takes that of its body."""
    return distinct([model.geom(geom).name or body_name(model, model.geom_bodyid[geom]) for geom in geoms])


def joint_columns(model: mujoco.MjModel) -> tuple[list[str], list[str]]:
    """The names of the entries of qpos, and of qvel."""
    names = distinct([model.joint(j).name or body_name(model, model.jnt_bodyid[j]) for j in range(model.njnt)])
    kinds = list(map(mujoco.mjtJoint, model.jnt_type.tolist()))

    def columns(parts: Mapping[Any, Sequence[str]]) -> list[str]:
        pairs = zip(names, kinds, strict=True)
        return [f"{name}/{x}" if x else name for name, kind in pairs for x in parts.get(kind, [""])]

    return columns(_POSITIONS), columns(_SPEEDS)


def actuator_names(model: mujoco.MjModel) -> list[str]:
    """One with no name takes that of its joint."""

    def name(actuator: Any) -> str:
        is_on_joint = actuator.trntype[0] == mujoco.mjtTrn.mjTRN_JOINT
        return actuator.name or (model.joint(actuator.trnid[0]).name if is_on_joint else "") or str(actuator.id)

    return distinct([name(model.actuator(index)) for index in range(model.nu)])


def visible_geoms(model: mujoco.MjModel) -> list[int]:
    """Those of the groups that MuJoCo shows. Where the meshes are missing, the shapes that collide stand in."""
    shown = (model.geom_group < 3) & (colors(model)[:, 3] > 0)
    moving = model.geom_bodyid > 0
    is_bare = model.geom_rbound[shown & moving].max(initial=0) < 0.3 * model.geom_rbound[moving].max(initial=0)
    return np.flatnonzero(shown | (is_bare & moving)).tolist()


def colors(model: mujoco.MjModel) -> np.ndarray:
    """Each geom's own, unless that is MuJoCo's default and it has a material."""
    takes_material = (model.geom_matid >= 0) & (model.geom_rgba == [0.5, 0.5, 0.5, 1]).all(axis=1)
    found = model.geom_rgba.copy()
    found[takes_material] = model.mat_rgba[model.geom_matid[takes_material]]
    return found
