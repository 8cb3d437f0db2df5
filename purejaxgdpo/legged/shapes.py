"""A MuJoCo model's shapes as points."""

import itertools

import mujoco
import numpy as np

Shape = mujoco.mjtGeom


def surface(model: mujoco.MjModel, geom: int) -> np.ndarray:
    """Points on a shape, in its own frame."""
    size = model.geom_size[geom]
    turn, tilt = np.meshgrid(np.linspace(0, 2 * np.pi, 17), np.linspace(-np.pi / 2, np.pi / 2, 10))
    ball = np.stack([np.cos(turn) * np.cos(tilt), np.sin(turn) * np.cos(tilt), np.sin(tilt)], -1).reshape(-1, 3)
    ends = np.sign(ball) * [0, 0, size[1]]
    match Shape(int(model.geom_type[geom])):
        case Shape.mjGEOM_SPHERE:
            return ball * size[0]
        case Shape.mjGEOM_CAPSULE:
            return ball * size[0] + ends
        case Shape.mjGEOM_ELLIPSOID:
            return ball * size
        case Shape.mjGEOM_CYLINDER:
            return ball * [size[0], size[0], 0] + ends
        case Shape.mjGEOM_MESH:
            start, count = model.mesh_vertadr[model.geom_dataid[geom]], model.mesh_vertnum[model.geom_dataid[geom]]
            return model.mesh_vert[start : start + count : 1 + count // 500]
    return np.array(list(itertools.product((-1, 1), repeat=3))) * size


def colliding(model: mujoco.MjModel) -> np.ndarray:
    """Whether each shape can touch anything."""
    collides = (model.geom_contype | model.geom_conaffinity) > 0
    collides[[*model.pair_geom1, *model.pair_geom2]] = True
    return collides


def undersides(model: mujoco.MjModel, data: mujoco.MjData, geom: int) -> np.ndarray:
    """Points in the world, among which are the shape's lowest. Those of a sphere or a capsule are exact."""
    turned, (radius, half, _) = data.geom_xmat[geom].reshape(3, 3).T, model.geom_size[geom]
    if model.geom_type[geom] == Shape.mjGEOM_SPHERE:
        return data.geom_xpos[geom] - [[0, 0, radius]]
    if model.geom_type[geom] == Shape.mjGEOM_CAPSULE:
        return data.geom_xpos[geom] + np.outer([-half, half], turned[2]) - [0, 0, radius]
    return data.geom_xpos[geom] + surface(model, geom) @ turned


def posed(model: mujoco.MjModel, qpos: np.ndarray, data: mujoco.MjData | None = None) -> mujoco.MjData:
    data = data or mujoco.MjData(model)
    data.qpos[:] = qpos
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    return data
