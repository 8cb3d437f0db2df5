"""An MJCF or URDF file as a MuJoCo model of a free robot on a floor."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import mujoco
import numpy as np

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.legged import urdf

MOST_BYTES, MOST_BODIES = 20_000_000, 500
FREE = mujoco.mjtJoint.mjJNT_FREE


class ModelFile(NamedTuple):
    path: Path
    spec: mujoco.MjSpec
    model: mujoco.MjModel
    trunk: int  # The body that has the robot's free joint.
    poses: dict[str, np.ndarray]  # Each one that is declared, as qpos.
    notes: list[str]  # What had to be changed.
    lost_meshes: dict[str, str]  # By body: a mesh that it would collide by.
    couplings: list[tuple[str, str]]  # Pairs of joints that move together.


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Name the file in any refusal, MuJoCo's too. Its warnings would go to a file in the working folder."""
    previous = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    except ValueError as error:
        raise InputError(f"{path}: {' '.join(str(error).removeprefix('Error: ').split())}") from error
    finally:
        mujoco.set_mju_user_warning(previous)


def load(path: Path, with_looks: bool = False) -> ModelFile:
    """Without `with_looks`, the meshes that are only for show stay out."""
    root = _parsed(path)
    if root.tag == "robot":
        spec, notes, lost, couplings = urdf.read(path, root, with_looks)
    else:
        spec, couplings = mujoco.MjSpec.from_file(str(path)), []
        _check_size(len(spec.bodies) - 1)
        lost = _drop_meshes(spec, path, with_looks)
        notes = [f"meshes can't be found, such as {name}, and are left out" for name in [*lost.values()][:1]]

    trunk = max(spec.worldbody.bodies, key=lambda body: len(body.find_all("joint")), default=None)
    if trunk is None or not trunk.find_all("joint"):
        raise InputError("It has no joint, so there is no robot in it.")
    if others := [joint.name or trunk.name for joint in trunk.joints if joint.type != FREE]:
        raise InputError(
            f"The joint {others[0]} ties the robot to the world. A robot that walks needs a free joint there, or none."
        )
    if not trunk.joints:
        _set_free(spec, trunk)
    _add_floor(spec)
    model = spec.compile()
    poses = {key.name or str(key.id): key.qpos.copy() for key in map(model.key, range(model.nkey))}
    poses = poses or _poses_of_scenes(path, model) or _poses_of_srdf(path, model)
    return ModelFile(path, spec, model, trunk.id, poses, notes, lost, couplings)


def _parsed(path: Path) -> Element:
    if not path.is_file():
        raise InputError("There is no such file.")
    if (size := path.stat().st_size) > MOST_BYTES:
        raise InputError(f"It has {size / 1e6:.0f} MB, which is past the limit of {MOST_BYTES / 1e6:.0f} MB.")
    content = path.read_bytes()
    if path.suffix.lower() == ".xacro" or b"<xacro:" in _without_comments(content):
        raise InputError(f"It is a template. Make a URDF of it first, with ROS's tool: xacro {path.name} > robot.urdf")
    try:
        root = ElementTree.fromstring(content.lstrip())
    except ElementTree.ParseError as error:
        if b"<mujoco" not in content:
            raise InputError(f"It is no MJCF or URDF file, since it is not valid XML: {error}.") from error
        return Element("mujoco")  # MuJoCo's own reader is more lenient.
    if root.tag not in ("robot", "mujoco"):
        raise InputError(f"It begins with <{root.tag}>. Give an MJCF file (<mujoco>) or a URDF (<robot>).")
    _check_size(len(root.findall("link")) + len(root.findall(".//body")))
    return root


def _without_comments(content: bytes) -> bytes:
    return b"".join(part.rpartition(b"-->")[2] for part in content.split(b"<!--"))


def _check_size(bodies: int) -> None:
    if bodies > MOST_BODIES:
        raise InputError(f"It has {bodies:,} bodies, which is past the limit of {MOST_BODIES}.")


def _drop_meshes(spec: mujoco.MjSpec, path: Path, with_looks: bool) -> dict[str, str]:
    """Those that are missing or not needed, where no mass comes from them. Gives the missing ones that collide."""
    folder = path.parent / spec.meshdir
    meshes = {mesh.name or Path(mesh.file).stem: mesh for mesh in spec.meshes}
    paired = {name for pair in spec.pairs for name in (pair.geomname1, pair.geomname2)}
    lost: dict[str, str] = {}
    for geom in [geom for geom in spec.geoms if geom.meshname in meshes]:
        file = meshes[geom.meshname].file
        is_missing, collides = bool(file) and not (folder / file).is_file(), geom.contype or geom.conaffinity
        has_no_mass = geom.parent.explicitinertial or geom.mass == 0 or geom.density == 0
        if has_no_mass and geom.name not in paired and (is_missing or not (collides or with_looks)):
            lost |= {geom.parent.name: file} if collides else {}
            spec.delete(geom)
    for name in meshes.keys() - {geom.meshname for geom in spec.geoms}:
        spec.delete(meshes[name])
    return lost


def _set_free(spec: mujoco.MjSpec, trunk: mujoco.MjsBody) -> None:
    for key in spec.keys:
        key.qpos = [*trunk.pos, *trunk.quat, *key.qpos] if len(key.qpos) else []
        key.qvel = []
    trunk.add_freejoint()


def _add_floor(spec: mujoco.MjSpec) -> None:
    """A level one at the height 0, which all that can collide does collide with."""
    plane = mujoco.mjtGeom.mjGEOM_PLANE
    floors = [geom for geom in spec.worldbody.geoms if geom.type == plane]
    for floor in floors or [spec.worldbody.add_geom(type=plane, size=[0, 0, 0.1], rgba=[0.8, 0.82, 0.85, 1], group=0)]:
        floor.pos, floor.quat = [0, 0, 0], [1, 0, 0, 0]
        floor.contype = floor.conaffinity = 2**31 - 1


def _poses_of_scenes(path: Path, model: mujoco.MjModel) -> dict[str, np.ndarray]:
    """Menagerie keeps some keyframes in a scene beside the robot's file, which includes that."""
    for scene in filter(Path.is_file, [path.with_name("scene.xml")]):
        with contextlib.suppress(ElementTree.ParseError):
            root = ElementTree.fromstring(scene.read_bytes())
            if path.name in [include.get("file") for include in root.iter("include")]:
                keys = {key.get("name", ""): np.array(key.get("qpos", "").split(), float) for key in root.iter("key")}
                return {name: qpos for name, qpos in keys.items() if len(qpos) == model.nq}
    return {}


def _poses_of_srdf(path: Path, model: mujoco.MjModel) -> dict[str, np.ndarray]:
    """ROS keeps named poses in a file of the same name. Those that sound like standing come first."""
    poses: dict[str, np.ndarray] = {}
    name = path.with_suffix(".srdf").name
    for file in filter(Path.is_file, (path.with_name(name), path.parent.parent / "srdf" / name)):
        with contextlib.suppress(ElementTree.ParseError):
            for state in ElementTree.fromstring(file.read_bytes()).iter("group_state"):
                qpos = poses.setdefault(state.get("name", ""), model.qpos0.copy())
                for joint in state.iter("joint"):
                    number = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_JOINT, joint.get("name", ""))
                    if number >= 0 and len(values := joint.get("value", "").split()) == 1:
                        qpos[model.jnt_qposadr[number]] = float(values[0])
    return {x: poses[x] for x in sorted(poses, key=lambda x: not x.startswith(("stand", "half_sitting", "home")))}
