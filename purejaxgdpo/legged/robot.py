"""All that is worked out from a robot's model file."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from purejaxgdpo.core.errors import InputError, match_keys
from purejaxgdpo.core.settings import Positive, coerce
from purejaxgdpo.legged import anatomy, gaits, light_model, model_files, poses, servos, shapes
from purejaxgdpo.legged import terrain as terrains
from purejaxgdpo.legged.anatomy import Foot, Mirror
from purejaxgdpo.legged.gaits import GRAVITY, Gait
from purejaxgdpo.legged.model_files import ModelFile
from purejaxgdpo.legged.servos import Servos
from purejaxgdpo.legged.terrain import Terrain

_SPEED, _SPEED_OF_BIPEDS = 0.6, 0.36  # In √(g h), the pace that suits a leg of its length.
_STIFFENINGS = (1.0, 1.5, 2.25)  # Tried in turn, until it stands.
Stiffness = float | Mapping[str, float] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Robot:
    file: ModelFile
    full_pose: np.ndarray  # The qpos of the file's model, standing on the floor.
    pose_origin: str
    feet: list[Foot]
    servos: Servos  # Of the joints that the policy drives.
    gait: Gait
    top_speed: float
    mirror: Mirror | None
    light: mujoco.MjModel  # The model for training.
    terrain: Terrain

    @property
    def pose(self) -> np.ndarray:
        """The qpos of the light model."""
        return light_model.pose_of(self.file, self.full_pose, self.servos.joints)

    @property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Where the light model's qpos and qvel are in those of the file's."""
        model, joints = self.file.model, self.servos.joints
        root = model.body_jntadr[self.file.trunk]
        angles = np.append(model.jnt_qposadr[root] + np.arange(7), model.jnt_qposadr[joints])
        return angles, np.append(model.jnt_dofadr[root] + np.arange(6), model.jnt_dofadr[joints])

    @property
    def height(self) -> float:
        return float(self.pose[2])

    @property
    def mass(self) -> float:
        return float(self.light.body_mass.sum())

    @property
    def down(self) -> np.ndarray:
        """The direction of gravity for its trunk, while it stands."""
        return Rotation.from_quat(self.pose[3:7], scalar_first=True).inv().apply([0, 0, -1])

    @property
    def radii(self) -> np.ndarray:
        """Of the feet's spheres."""
        return np.array([foot.radius for foot in self.feet for _ in foot.spheres])

    @functools.cached_property
    def foot_width(self) -> float:
        """Of the widest one, from left to right while it stands."""
        data = shapes.posed(self.file.model, self.full_pose)
        return float(max(np.ptp(foot.centres(data)[:, 1]) + 2 * foot.radius for foot in self.feet))

    @functools.cached_property
    def joints(self) -> list[int]:
        """All its hinges and slides, in the model's order."""
        model = self.file.model
        is_single = np.isin(model.jnt_type, (mujoco.mjtJoint.mjJNT_HINGE, mujoco.mjtJoint.mjJNT_SLIDE))
        return np.flatnonzero(is_single & (model.body_rootid[model.jnt_bodyid] == self.file.trunk)).tolist()

    def names(self, joints: Sequence[int]) -> list[str]:
        return [anatomy.joint_name(self.file.model, joint) for joint in joints]

    @functools.cached_property
    def held(self) -> Servos:
        """Those of its other joints, such as an arm's, which stay as the pose has them."""
        model, load = self.file.model, self.mass * GRAVITY * self.height
        joints = [joint for joint in self.joints if joint not in self.servos.joints]
        return servos.of(model, joints, load, 2 * servos.usual_stiffness(model, joints, load))

    def also_driving(self, more: Sequence[int], qpos: np.ndarray, stiffness: Stiffness) -> "Robot":
        """With servos on `more` joints, and all that are in no leg at their angles in `qpos`."""
        legs, pose = anatomy.leg_joints(self.feet), self.full_pose.copy()
        others = self.file.model.jnt_qposadr[[joint for joint in self.joints if joint not in legs]]
        pose[others], joints = qpos[others], sorted({*legs, *more})
        with model_files.blaming(self.file.path):
            anatomy.check_drivable(self.file, joints)
            motors, light = _standing(self.file, pose, self.feet, joints, stiffness)
        return dataclasses.replace(self, full_pose=pose, servos=motors, light=light, mirror=None)

    def with_looks(self, which: int, seconds: float) -> mujoco.MjModel:
        """The file's model with all of its meshes, on as much of one kind of terrain as it can cross in that time."""
        with model_files.blaming(self.file.path):
            spec = model_files.load(self.file.path, with_looks=True).spec
            self.terrain.add_to(spec, which, self.top_speed, seconds)
            return spec.compile()

    def understood(self) -> dict[str, str]:
        """In words, each with the option that changes it."""
        model, motors, gait = self.file.model, self.servos, self.gait
        pattern = "steps" if len(self.feet) == 2 and gait.phases.any() else gait.pattern
        rows = {
            "robot": f"{self.mass:.3g} kg, and {self.height:.2f} m up to {anatomy.body_name(model, self.file.trunk)}",
            "pose": f"{self.pose_origin} (option pose)",
            "feet": f"{', '.join(foot.name for foot in self.feet)} (option feet)",
            "servos": f"{len(motors.joints)}, of {_span(motors.stiffness)} N·m/rad (option stiffness), and at most "
            f"{_span(motors.torque_limit)} N·m",
            "gait": f"{pattern} at {gait.frequency:g} Hz, with feet {100 * gait.lift:.2g} cm high (option gait)",
            "commands": f"up to {self.top_speed:g} m/s forwards, and half of that sideways (option top_speed)",
        }
        if not self.terrain.is_flat:
            rows["terrain"] = f"{self.terrain.in_words()} (option terrain_height)"
        if names := self.names(self.held.joints):
            rows["held still"] = f"{len(names)} other joints, from {names[0]} to {names[-1]}" if names[1:] else names[0]
        notes = list(self.file.notes)
        is_unknown = np.isnan(servos.torque_limits(model, motors.joints, self.mass * GRAVITY * self.height))
        if is_unknown.any():
            notes.append(f"{is_unknown.sum()} joints have no real torque limit, and get the robot's weight × height")
        if (motors.armature > model.dof_armature[model.jnt_dofadr[motors.joints]]).any():
            notes.append(f"the rotors' inertia is raised to {_span(motors.armature)} kg·m²")
        if not anatomy.find_mirror(self.file, self.full_pose, self.feet, self.height):
            notes.append("its two sides differ, so it has no mirror")
        return rows | ({"notes": "; ".join(notes)} if notes else {})


def _span(values: np.ndarray) -> str:
    return " to ".join(dict.fromkeys(f"{float(f'{x:.3g}'):g}" for x in (values.min(), values.max())))


def read(
    path: str | PathLike,
    pose: str | Mapping[str, float] | None = None,
    feet: Sequence[str] | None = None,
    stiffness: Stiffness = None,
    gait: str | float | Mapping[str, str | float] | None = None,
    top_speed: float | None = None,
    terrain: str = "flat",
    terrain_height: float | None = None,
) -> Robot:
    """From an MJCF or URDF file. Each option takes the place of what would be worked out."""
    with model_files.blaming(path := Path(path).expanduser()):
        file = model_files.load(path)
        qpos, origin = poses.declared(file, pose)
        found = anatomy.find_feet(file, qpos, coerce(tuple[str, ...], feet or (), "feet"))
        joints = anatomy.leg_joints(found)
        if pose is None and (bent := poses.bent(file, qpos, found)) is not None:
            qpos, origin = bent, f"{origin}, and then with its knees bent"
        if outside := poses.outside_limits(file.model, qpos, joints):
            raise InputError(f"The pose has {outside[0]} outside its limits. Give its angle in radians, in `pose`.")
        qpos = poses.on_the_floor(file, qpos, found)

        data, height = shapes.posed(file.model, qpos), qpos[poses.root_of(file)][2]
        if height <= 0:
            raise InputError("Its trunk is not above its feet. Give a standing `pose`, or name its `feet`.")
        places = np.array([foot.centres(data).mean(axis=0) for foot in found])
        usual_speed = (_SPEED_OF_BIPEDS if len(found) == 2 else _SPEED) * math.sqrt(GRAVITY * height)
        ground = terrains.of(terrain, terrain_height, height, places)
        walk, mirror = gaits.of(places, height, ground.tallest, gait), anatomy.find_mirror(file, qpos, found, height)
        usual_speed *= math.sqrt(walk.flat_lift / walk.lift)
        speed = coerce(Positive, round(usual_speed, 2) if top_speed is None else top_speed, "top_speed")
        motors, light = _standing(file, qpos, found, joints, stiffness)
    return Robot(file, qpos, origin, found, motors, walk, speed, mirror, light, ground)


def _standing(
    file: ModelFile, qpos: np.ndarray, feet: Sequence[Foot], joints: Sequence[int], chosen: Stiffness
) -> tuple[Servos, mujoco.MjModel]:
    """Servos with which it stands, and the light model that has them."""
    model = file.model
    servos.check_motors(model, joints)
    pose = light_model.pose_of(file, qpos, joints)
    load = model.body_subtreemass[file.trunk] * GRAVITY * pose[2]
    stiffness = servos.usual_stiffness(model, joints, load)
    if isinstance(chosen, Mapping):
        names = [anatomy.joint_name(model, joint) for joint in joints]
        given = match_keys(coerce(Mapping[str, Positive], chosen, "stiffness"), names, "driven joint in stiffness:")
        stiffness = np.array([given.get(name, usual) for name, usual in zip(names, stiffness, strict=True)])
    elif chosen is not None:
        stiffness = np.full(len(joints), coerce(Positive, chosen, "stiffness"))

    for factor in _STIFFENINGS if chosen is None else (1.0,):
        motors = servos.of(model, joints, load, factor * stiffness)
        light = light_model.build(file, qpos, feet, motors)
        if not (problem := light_model.standing_problem(light, pose, is_biped=len(feet) == 2)):
            return motors, light
    raise InputError(
        f"It can't stand with servos of {_span(motors.stiffness)} N·m/rad: {problem}. Check its masses and torque "
        "limits, or give another `pose` or `stiffness`."
    )
