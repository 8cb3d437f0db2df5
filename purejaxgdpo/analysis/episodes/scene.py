"""A MuJoCo model in trimesh's viewer, which is one offline page on three.js. views.js moves its bodies."""

import hashlib
from typing import Any

import mujoco
import numpy as np
import trimesh
from trimesh import creation, transformations
from trimesh.viewer import notebook

from purejaxgdpo.analysis.episodes import motion

_Shape = mujoco.mjtGeom


def viewer(model: mujoco.MjModel) -> dict[str, Any]:
    """The page has a node `bodyB` for each body, and in it `geomG` for each of its geoms."""
    scene, rgba, colors = trimesh.Scene(), motion.colors(model), {}
    for body in range(model.nbody):
        scene.graph.update(f"body{body}")
    for geom in motion.visible_geoms(model):
        is_mesh = model.geom_type[geom] == _Shape.mjGEOM_MESH
        name = f"mesh{model.geom_dataid[geom]}" if is_mesh else f"shape{geom}"
        if name not in scene.geometry:
            if (shape := _shape(model, geom)) is None:
                continue
            scene.geometry[name] = shape
        pose = transformations.quaternion_matrix(model.geom_quat[geom])
        pose[:3, 3] = model.geom_pos[geom]
        scene.graph.update(f"geom{geom}", f"body{model.geom_bodyid[geom]}", matrix=pose, geometry=name)
        colors[f"geom{geom}"] = rgba[geom].astype(float).round(3).tolist()
    floor = np.concatenate(plane).tolist() if (plane := motion.floor(model)) else None
    return {"page": notebook.scene_to_html(scene), "colors": colors, "floor": floor}


def signature(model: mujoco.MjModel) -> bytes:
    """Models with the same one can share a viewer."""
    shapes = ("geom_type", "geom_size", "geom_pos", "geom_quat", "geom_rgba", "mesh_vert", "hfield_size", "hfield_data")
    arrays = [*(getattr(model, name) for name in shapes), *(motion.floor(model) or ())]
    return hashlib.sha256(b"".join([model.names, *(array.tobytes() for array in arrays)])).digest()


def _shape(model: mujoco.MjModel, geom: int) -> trimesh.Trimesh | None:
    """None for a plane, which the page draws as a chequered floor."""
    size, index = model.geom_size[geom], model.geom_dataid[geom]
    match _Shape(int(model.geom_type[geom])):
        case _Shape.mjGEOM_SPHERE:
            return creation.icosphere(2, size[0])
        case _Shape.mjGEOM_ELLIPSOID:
            return creation.icosphere(2).apply_scale(size)
        case _Shape.mjGEOM_CAPSULE:
            return creation.capsule(2 * size[1], size[0], (12, 16))
        case _Shape.mjGEOM_CYLINDER:
            return creation.cylinder(size[0], 2 * size[1])
        case _Shape.mjGEOM_BOX:
            return creation.box(2 * size)
        case _Shape.mjGEOM_MESH:
            vertices = model.mesh_vert[model.mesh_vertadr[index] :][: model.mesh_vertnum[index]]
            faces = model.mesh_face[model.mesh_faceadr[index] :][: model.mesh_facenum[index]]
            return trimesh.Trimesh(vertices, faces)
        case _Shape.mjGEOM_HFIELD:
            return _terrain(model.hfield(index))
    return None


def _terrain(field: Any) -> Any:
    rows, columns = field.data.shape
    x, y = np.meshgrid(np.linspace(-1, 1, columns), np.linspace(-1, 1, rows))
    corner = np.arange(rows * columns).reshape(rows, columns)[:-1, :-1].reshape(-1, 1)
    faces = np.vstack([corner + np.array(x) for x in ([0, 1, columns + 1], [0, columns + 1, columns])])
    return trimesh.Trimesh(np.stack([x, y, field.data], axis=-1).reshape(-1, 3) * field.size[:3], faces, process=False)
