"""A recorded robot in MuJoCo's own terms: where its bodies were, what they touched, and its joints by name."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

from purejaxgdpo.envs import bodies
from purejaxgdpo.runner.evaluation.recorder import Recording

TOUCHING = 0.001  # Metres. A resting contact hovers around a distance of 0.
_FARTHEST = 5.0
_FREE, _BALL = mujoco.mjtJoint.mjJNT_FREE, mujoco.mjtJoint.mjJNT_BALL
_POSITIONS = {_FREE: ("x", "y", "z", "qw", "qx", "qy", "qz"), _BALL: ("qw", "qx", "qy", "qz")}
_SPEEDS = {_FREE: ("x", "y", "z", "rx", "ry", "rz"), _BALL: ("rx", "ry", "rz")}


class Motion(NamedTuple):
    model: Any
    poses: np.ndarray  # [T, bodies, 7]: a position and a quaternion.
    touching: dict[int, np.ndarray]  # For each moving geom that can collide.
    on_ground: dict[int, np.ndarray]  # For those that touched the ground at some time.
    clearance: dict[int, np.ndarray]  # Their distances from it.


def of(recording: Recording) -> Motion | None:
    if (model := bodies.model(recording.env)) is None or recording.physics.get("qpos", np.zeros(0)).shape[1:] != (
        model.nq,
    ):
        return None
    model = copy.copy(model)
    model.opt.enableflags |= mujoco.mjtEnableBit.mjENBL_OVERRIDE
    model.opt.o_margin = TOUCHING
    is_ground = (model.body_weldid == 0)[model.geom_bodyid] & (model.body_mocapid < 0)[model.geom_bodyid]
    poses, touched = [], np.zeros((2, len(recording.actions), model.ngeom), bool)
    grounds: dict[int, set[int]] = {}
    for step, data in enumerate(_posed(model, recording.physics)):
        poses.append(np.hstack([data.xpos, data.xquat]))
        mujoco.mj_collision(model, data)
        for pair in data.contact.geom[data.contact.dist < TOUCHING].tolist():
            for geom, other in (pair, pair[::-1]):
                touched[0, step, geom] = True
                if is_ground[other]:
                    touched[1, step, geom] = True
                    grounds.setdefault(geom, set()).add(other)
    collides = (model.geom_contype | model.geom_conaffinity) > 0
    collides[[*model.pair_geom1, *model.pair_geom2]] = True
    gaps = [
        [min(mujoco.mj_geomDistance(model, data, geom, x, _FARTHEST, None) for x in grounds[geom]) for geom in grounds]
        for data in _posed(model, recording.physics)
    ]
    clearance = dict(sorted(zip(grounds, np.maximum(gaps, 0.0).T, strict=True), key=lambda item: item[0]))
    touching = {int(geom): touched[0, :, geom] for geom in np.flatnonzero(collides & ~is_ground)}
    return Motion(model, np.array(poses), touching, {geom: touched[1, :, geom] for geom in clearance}, clearance)


def _posed(model: Any, physics: Mapping[str, np.ndarray]) -> Iterator[Any]:
    data = mujoco.MjData(model)
    for step in range(len(physics["qpos"])):
        for name in physics.keys() & {"qpos", "mocap_pos", "mocap_quat"}:
            getattr(data, name)[:] = physics[name][step]
        mujoco.mj_kinematics(model, data)
        if "link_pos" in physics:
            place(model, data, np.hstack([physics["link_pos"][step], physics["link_quat"][step]]), first=1)
        yield data


def place(model: Any, data: Any, poses: np.ndarray, first: int = 0) -> None:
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


def body_name(model: Any, body: int) -> str:
    return model.body(body).name or "body"


def geom_names(model: Any, geoms: Sequence[int]) -> list[str]:
    """One with no name takes that of its body."""
    return distinct([model.geom(geom).name or body_name(model, model.geom_bodyid[geom]) for geom in geoms])


def joint_columns(model: Any) -> tuple[list[str], list[str]]:
    """The names of the entries of qpos, and of qvel."""
    names = distinct([model.joint(j).name or body_name(model, model.jnt_bodyid[j]) for j in range(model.njnt)])
    kinds = list(map(mujoco.mjtJoint, model.jnt_type.tolist()))

    def columns(parts: Mapping[Any, Sequence[str]]) -> list[str]:
        pairs = zip(names, kinds, strict=True)
        return [f"{name}/{x}" if x else name for name, kind in pairs for x in parts.get(kind, [""])]

    return columns(_POSITIONS), columns(_SPEEDS)


def actuator_names(model: Any) -> list[str]:
    """One with no name takes that of its joint."""

    def name(actuator: Any) -> str:
        is_on_joint = actuator.trntype[0] == mujoco.mjtTrn.mjTRN_JOINT
        return actuator.name or (model.joint(actuator.trnid[0]).name if is_on_joint else "") or str(actuator.id)

    return distinct([name(model.actuator(index)) for index in range(model.nu)])


def visible_geoms(model: Any) -> list[int]:
    """Those of the groups that MuJoCo shows. Where the meshes are missing, the shapes that collide stand in."""
    shown = (model.geom_group < 3) & (colors(model)[:, 3] > 0)
    moving = model.geom_bodyid > 0
    is_bare = model.geom_rbound[shown & moving].max(initial=0) < 0.3 * model.geom_rbound[moving].max(initial=0)
    return np.flatnonzero(shown | (is_bare & moving)).tolist()


def colors(model: Any) -> np.ndarray:
    """Each geom's own, unless that is MuJoCo's default and it has a material."""
    takes_material = (model.geom_matid >= 0) & (model.geom_rgba == [0.5, 0.5, 0.5, 1]).all(axis=1)
    found = model.geom_rgba.copy()
    found[takes_material] = model.mat_rgba[model.geom_matid[takes_material]]
    return found
