"""A URDF as MuJoCo can compile it. MuJoCo reads the links and joints, and trimesh the meshes, in any format."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import mujoco
import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

from purejaxgdpo.core.errors import InputError

NEGLIGIBLE_MASS = 0.02  # As a share of the robot's. A link under this may have its inertia mended.
_MESH_SUFFIXES = (".stl", ".obj", ".dae", ".ply", ".glb", ".gltf", ".off")
_MOMENTS = ("ixx", "ixy", "ixz", "ixy", "iyy", "iyz", "ixz", "iyz", "izz")
_TINY = 1e-6  # In kg, and in kg m².
_UNSEEN, _SEEN = 3, 2  # MuJoCo's groups of shapes.


class Urdf(NamedTuple):
    spec: mujoco.MjSpec
    notes: list[str]
    lost_meshes: dict[str, str]  # By link: a mesh that it would collide by.
    couplings: list[tuple[str, str]]  # Each joint that mimics another, with that one.


def read(path: Path, robot: Element, with_looks: bool) -> Urdf:
    """`robot` is the file's root, and is changed. Without `with_looks`, the meshes that are only for show stay out."""
    for other in [part for part in robot if part.tag not in ("link", "joint", "material")]:
        robot.remove(other)
    notes = _mend_inertias(robot)
    mimics = ((joint.get("name", ""), joint.find("mimic")) for joint in robot.findall("joint"))
    couplings = [(name, mimic.get("joint", "")) for name, mimic in mimics if mimic is not None]
    meshes = list(_take_meshes(robot))
    options = {"fusestatic": "false", "discardvisual": "false", "boundmass": str(_TINY), "boundinertia": str(_TINY**2)}
    options["inertiafromgeom"] = "false"  # A link with no <inertial> has no mass.
    ElementTree.SubElement(ElementTree.SubElement(robot, "mujoco"), "compiler", options)
    spec = mujoco.MjSpec.from_string(ElementTree.tostring(robot, "unicode"))
    for geom in spec.geoms:
        geom.group = _UNSEEN if geom.contype else _SEEN

    lost: dict[str, str] = {}
    missing = []
    for link, part, mesh in meshes:
        file, collides = _located(mesh.get("filename", ""), path.parent), part.tag == "collision"
        if file:
            file.open("rb").close()  # So that a run folder keeps a copy, also of one that is not needed yet.
        if not file or ((collides or with_looks) and not _add_mesh(spec, link, part, mesh, file)):
            missing.append(mesh.get("filename", ""))
            lost |= {link: missing[-1]} if collides else {}
    if missing:
        notes.append(f"{len(set(missing))} meshes can't be found or read, such as {missing[0]}, and are left out")
    return Urdf(spec, notes, lost, couplings)


def _numbers(element: Element | None, name: str, default: str) -> np.ndarray:
    return np.array(("" if element is None else element.get(name, "")).split() or default.split(), float)


def _mend_inertias(robot: Element) -> list[str]:
    """No body's moments are negative, and none is more than the other two together."""
    inertials = {link.get("name"): link.find("inertial") for link in robot.findall("link")}
    masses = {link: _numbers(x.find("mass"), "value", "0")[0] for link, x in inertials.items() if x is not None}
    if sum(masses.values()) <= 0:
        raise InputError("No link has a mass. Give each an <inertial>.")
    mended = []
    for link, inertial in ((link, x) for link, x in inertials.items() if x is not None):
        matrix = np.array([_numbers(inertial.find("inertia"), name, "0")[0] for name in _MOMENTS]).reshape(3, 3)
        (low, middle, high), axes = np.linalg.eigh(matrix)
        if low > _TINY**2 and low + middle > high:
            continue
        is_rounding = low > 0 and high < 1.05 * (low + middle)
        if masses[link] > NEGLIGIBLE_MASS * sum(masses.values()) and not is_rounding:
            raise InputError(
                f"The link {link} has {masses[link]:g} kg and an inertia that no body can have, with the moments "
                f"{low:.3g}, {middle:.3g} and {high:.3g}. Each must be above 0, and under the sum of the other two."
            )
        low, middle = np.maximum([low, middle], max(0.01 * high, _TINY * masses[link], _TINY**2) * 2)
        matrix = axes @ np.diag([low, middle, np.clip(high, middle, 0.999 * (low + middle))]) @ axes.T
        for old in inertial.findall("inertia"):
            inertial.remove(old)
        ElementTree.SubElement(inertial, "inertia", dict(zip(_MOMENTS, map(str, matrix.ravel()), strict=True)))
        mended += [str(link)] * bool(masses[link])
    return [f"the impossible inertia of {', '.join(mended)} was mended"] if mended else []


def _take_meshes(robot: Element) -> Iterator[tuple[str, Element, Element]]:
    for link in robot.findall("link"):
        for part in [*link.findall("visual"), *link.findall("collision")]:
            part.attrib.pop("name", None)  # MuJoCo wants no two alike.
            if (mesh := part.find("geometry/mesh")) is not None:
                link.remove(part)
                yield link.get("name", ""), part, mesh


def _located(address: str, folder: Path) -> Path | None:
    """A package's folder may have any name, so the longest end of the path is sought in each folder above the file."""
    path = Path(re.sub(r"^\w+://|^\$\(find [^)]*\)/", "", address.replace("\\", "/")))
    if path.suffix.lower() not in _MESH_SUFFIXES:
        return None
    ends = [Path(*path.parts[first:]) for first in range(max(1, len(path.parts) - 1))]
    places = [home / end for end in ends for home in (folder, *folder.parents[:3])]
    return next((place for place in (*places, folder / path.name) if place.is_file()), None)


def _add_mesh(spec: mujoco.MjSpec, link: str, part: Element, mesh: Element, file: Path) -> bool:
    logging.getLogger("trimesh").setLevel(logging.ERROR)
    collides = part.tag == "collision"
    try:
        shape = trimesh.load_mesh(file).apply_scale(_numbers(mesh, "scale", "1 1 1"))
        shape = shape.convex_hull if collides else shape
    except Exception:  # Each format's reader has errors of its own.
        return False
    if len(shape.vertices) < 4 or (collides and shape.volume < _TINY**2):
        return False
    asset = spec.add_mesh(name=f"mesh{len(spec.meshes)}", uservert=shape.vertices.ravel(), userface=shape.faces.ravel())
    asset.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL  # Which any surface has.
    origin = part.find("origin")
    spec.body(link).add_geom(
        type=mujoco.mjtGeom.mjGEOM_MESH,
        meshname=asset.name,
        pos=_numbers(origin, "xyz", "0 0 0"),
        quat=Rotation.from_euler("xyz", _numbers(origin, "rpy", "0 0 0")).as_quat(scalar_first=True),
        rgba=_numbers(part.find("material/color"), "rgba", "0.6 0.62 0.66 1"),
        contype=collides,
        conaffinity=collides,
        group=_UNSEEN if collides else _SEEN,
        density=0,
    )
    return True
