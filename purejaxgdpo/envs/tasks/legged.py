"""What all tasks for a robot from a model file share: its physics, its senses and a real robot's conditions."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from mujoco import mjx
from mujoco.mjx._src import math

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.legged.light_model import PERIOD, SUBSTEPS
from purejaxgdpo.legged.robot import Robot
from purejaxgdpo.legged.terrain import Terrain

__all__ = ["Body"]

# What the actor sees of itself, in this order, with the deviation of each one's noise.
NOISE = {
    "base_ang_vel": 0.1,  # The gyro, in rad/s.
    "projected_gravity": 0.03,  # Where down is, for the trunk.
    "joint_pos": 0.01,  # From the standing pose, in rad.
    "joint_vel": 0.7,  # In rad/s.
    "actions": 0.0,  # The last one.
}


class Physics(struct.PyTreeNode):
    """The few arrays of MuJoCo's data that a step needs or that are shown."""

    qpos: Array
    qvel: Array
    qacc_warmstart: Array
    qfrc_actuator: Array


class State(struct.PyTreeNode):
    """As Playground's."""

    data: Physics
    obs: dict[str, Array]
    reward: dict[str, Array]
    done: Array
    metrics: dict[str, Array]
    info: dict[str, Any]


class Ground(NamedTuple):
    """An episode's terrain."""

    which: ArrayLike = 0
    difficulty: ArrayLike = 1.0


@dataclasses.dataclass(frozen=True)
class Body:
    """The robot after a step. Directions are the trunk's: x forwards, y to the left, z up."""

    robot: Robot  # Its `height`, `mass`, `top_speed`, `gait` and so on.
    data: Physics
    before: Physics  # The step.
    rotation: Array  # [3, 3]: the trunk's, in the world.
    velocity: Array  # [3], in m/s.
    spin: Array  # [3], in rad/s.
    down: Array  # [3]: the direction of gravity.
    height: Array  # Of the trunk over the ground, in m.
    angles: Array  # [joints], from the standing pose.
    joint_speeds: Array
    torques: Array
    action: Array
    last_action: Array
    foot_places: Array  # [feet, 2], in the world.
    foot_heights: Array  # [feet], over the ground.
    foot_speeds: Array  # Along the ground, in m/s.

    @property
    def sensed(self) -> tuple[Array, ...]:
        """In the order of `NOISE`."""
        return self.spin, self.down, self.angles, self.joint_speeds, self.action

    @property
    def hidden(self) -> Array:
        """What a real robot can't sense, for the critic."""
        return jnp.concatenate([self.velocity, self.height[None], self.foot_heights])


class Legged:
    dt = PERIOD
    endings = "falls"
    episode_length: int
    reach: float  # How far an action of 1 moves a servo's target, in radians.
    settings: dict[str, object]  # Over a robot's usual ones.
    critic_only: tuple[str, ...] = ("privileged_state",)
    observation_names: tuple[str, ...] = tuple(NOISE)  # The parts of the observation "obs".

    def __init__(
        self,
        robot: Robot,
        terms: Mapping[str, Callable[[Any], Array]],
        task: Sequence[str] | None,
        usual_task: Sequence[str],
        more_noise: Sequence[float],
    ) -> None:
        """`more_noise` is for all that the actor sees after its own body."""
        self.robot = robot
        self.mj_model, self.mjx_model = robot.light, mjx.put_model(robot.light, impl="jax")
        self.action_size = joints = len(robot.servos.joints)
        self.terms, self.task = dict(terms), task or [name for name in usual_task if name in terms]
        if not self.task:
            raise InputError(f"None of {', '.join(usual_task)} is left, so say which terms are the `task`.")
        self.metric_units = {"tracking_error": "m/s"}

        # A real robot's conditions. An option of the same name replaces each.
        own_noise = np.repeat(list(NOISE.values()), (3, 3, joints, joints, joints))
        self.conditions: dict[str, Any] = {
            "history": 3,
            "observation_noise": [*own_noise.tolist(), *more_noise],
            "action_delay": (0, 1),
            "push": round(0.4 * robot.top_speed, 2),
            "push_interval": 250,
            "randomize": {"mass": (0.85, 1.15), "gains": (0.85, 1.15), "friction": (0.5, 1.3)},
        }

    def understood(self) -> dict[str, str]:
        return self.robot.understood()

    def with_chosen_action(self, observation: dict[str, Array], action: Array) -> dict[str, Array]:
        """Under a delay, a controller knows the action that it chose last, and not the one that has arrived."""
        first = 6 + 2 * self.action_size
        return observation | {"obs": observation["obs"].at[first : first + self.action_size].set(action)}

    def shown(self, state: State) -> dict[str, Array]:
        """For `trace` and `watch`: the arrays of the file's own model."""
        speeds, data = self.robot.places[1], state.data
        still = jnp.zeros(self.robot.file.model.nv)
        return {
            "qpos": self._full(data.qpos),
            "qvel": still.at[speeds].set(data.qvel),
            "qfrc_actuator": still.at[speeds].set(data.qfrc_actuator),
        }

    def _full(self, qpos: Array) -> Array:
        return jnp.asarray(self.robot.full_pose).at[self.robot.places[0]].set(qpos)

    def _simulated(self, data: Physics, targets: Array, ground: Ground) -> Physics:
        return simulate(self.mjx_model, data, targets, self.robot.terrain, ground, tuple(self.robot.radii))

    def _body(self, before: Physics, data: Physics, last_action: Array, action: Array, ground: Ground) -> Body:
        rotation = math.quat_to_mat(data.qpos[3:7])
        (old_places, _), (places, heights) = self._feet(before.qpos, ground), self._feet(data.qpos, ground)
        return Body(
            robot=self.robot,
            data=data,
            before=before,
            rotation=rotation,
            velocity=data.qvel[:3] @ rotation,
            spin=data.qvel[3:6],
            down=-rotation[2],
            height=data.qpos[2] - self.robot.terrain.under(data.qpos[:3], *ground),
            angles=data.qpos[7:] - self.robot.pose[7:],
            joint_speeds=data.qvel[6:],
            torques=data.qfrc_actuator[6:],
            action=action,
            last_action=last_action,
            foot_places=places,
            foot_heights=heights,
            foot_speeds=jnp.linalg.norm(places - old_places, axis=1) / PERIOD,
        )

    def _feet(self, qpos: Array, ground: Ground) -> tuple[Array, Array]:
        """Where each is over the ground, and how high its lowest sphere is."""
        centres = sphere_centres(self.mjx_model, qpos)
        heights = centres[:, 2] - self.robot.radii - self.robot.terrain.heights(centres[:, :2], *ground)
        firsts = np.cumsum([len(foot.spheres) for foot in self.robot.feet])[:-1]
        places = jnp.stack([foot.mean(axis=0) for foot in jnp.split(centres[:, :2], firsts)])
        return places, jnp.maximum(jnp.stack([foot.min() for foot in jnp.split(heights, firsts)]), 0.0)


@functools.partial(jax.jit, static_argnames=("terrain", "radii"))
def simulate(
    model: mjx.Model, physics: Physics, targets: Array, terrain: Terrain, ground: Ground, radii: tuple[float, ...]
) -> Physics:
    def substep(physics: Physics, _: None) -> tuple[Physics, None]:
        own = model if terrain.is_flat else on_terrain(model, physics.qpos, terrain, ground, np.array(radii))
        data = mjx.step(own, mjx.make_data(model).replace(ctrl=targets, **vars(physics)))
        return Physics(data.qpos, data.qvel, data.qacc_warmstart, data.qfrc_actuator), None

    return jax.lax.scan(substep, physics, length=SUBSTEPS)[0]


def on_terrain(model: mjx.Model, qpos: Array, terrain: Terrain, ground: Ground, radii: np.ndarray) -> mjx.Model:
    """Each sphere has a plane of its own, which goes where the terrain touches it. So steps cost no more contacts."""
    centres = sphere_centres(model, qpos)
    moves = terrain.overlaps(centres, radii, *ground)
    touches = jnp.any(moves != 0, axis=1, keepdims=True)
    moves = jnp.where(touches, moves, jnp.array([0, 0, 1.0]))
    depths = jnp.linalg.norm(moves, axis=1, keepdims=True)
    normals = moves / depths
    points = centres - normals * (radii[:, None] - jnp.where(touches, depths, -depths))

    x, y, z = normals.T
    turns = jnp.stack([1 + z, -y, x, jnp.zeros_like(z)], axis=1) / jnp.sqrt(2 + 2 * z)[:, None]  # From straight up.
    planes = slice(len(radii))
    return model.replace(
        geom_pos=model.geom_pos.at[planes].set(points), geom_quat=model.geom_quat.at[planes].set(turns)
    )


@jax.jit
def sphere_centres(model: mjx.Model, qpos: Array) -> Array:
    is_sphere = model.geom_type == mujoco.mjtGeom.mjGEOM_SPHERE
    return mjx.kinematics(model, mjx.make_data(model).replace(qpos=qpos)).geom_xpos[is_sphere]
