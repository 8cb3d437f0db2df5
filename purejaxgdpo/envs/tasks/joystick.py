"""A legged robot follows a joystick. All that is particular to the robot comes from its model file.

Each reward term is a small function of one `Moment`, in its own units. To add or drop one, pass other `terms`:

    def make():
        return Joystick("my_robot.urdf", terms=TERMS | {"heat": lambda now: -jnp.sum(now.torques**4)})
"""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from mujoco import mjx
from mujoco.mjx._src import math

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.legged import episodes, robot
from purejaxgdpo.legged.light_model import PERIOD, SUBSTEPS
from purejaxgdpo.legged.robot import Robot

__all__ = ["Joystick", "Moment"]

REACH = 0.6  # How far an action of 1 moves a servo's target from the standing pose, in radians.
ON_THE_FLOOR = 0.002  # In metres.

# What the actor sees, in this order, with the deviation of each one's noise.
NOISE = {
    "base_ang_vel": 0.1,  # The gyro, in rad/s.
    "projected_gravity": 0.03,  # Where down is, for the trunk.
    "joint_pos": 0.01,  # From the standing pose, in rad.
    "joint_vel": 0.7,  # In rad/s.
    "actions": 0.0,  # The last one.
    "command": 0.0,  # Forwards and to the left in m/s, and turning left in rad/s.
    "clock": 0.0,  # The sine and the cosine of the gait's phase, or zeros while the command is 0.
}


class Moment(NamedTuple):
    """The robot after a step. Directions are the trunk's: x forwards, y to the left, z up."""

    robot: Robot  # Its `height`, `mass`, `top_speed`, `gait` and so on.
    command: Array  # [3].
    velocity: Array  # [3], in m/s.
    spin: Array  # [3], in rad/s.
    down: Array  # [3]: the direction of gravity.
    height: Array  # Of the trunk, in m.
    angles: Array  # [joints], from the standing pose.
    joint_speeds: Array
    torques: Array
    action: Array
    last_action: Array
    foot_heights: Array  # [feet], in m.
    planned_heights: Array  # Where the gait wants them.
    foot_speeds: Array  # Over the floor, in m/s.


# The task. Its terms have like sizes, since their ratios count.


def track_velocity(now: Moment) -> Array:
    return -jnp.linalg.norm(now.velocity[:2] - now.command[:2]) / now.robot.top_speed


def track_turning(now: Moment) -> Array:
    return -0.2 * jnp.abs(now.spin[2] - now.command[2])


def gait(now: Moment) -> Array:
    """As a side term, it would leave the feet a centimetre above the floor. A biped would rather shuffle, too."""
    weight = 2.0 if len(now.foot_heights) == 2 else 0.75
    return -weight * jnp.mean(jnp.abs(now.foot_heights - now.planned_heights)) / now.robot.gait.lift


def upright(now: Moment) -> Array:
    return -0.25 * (jnp.linalg.norm(now.down - now.robot.down) + jnp.abs(now.height / now.robot.height - 1))


# The side terms. Their units don't matter.


def energy(now: Moment) -> Array:
    return -jnp.sum(jnp.abs(now.torques * now.joint_speeds))


def torque(now: Moment) -> Array:
    return -jnp.sum(now.torques**2)


def action_change(now: Moment) -> Array:
    return -jnp.sum((now.action - now.last_action) ** 2)


def bounce(now: Moment) -> Array:
    return -(now.velocity[2] ** 2)


def wobble(now: Moment) -> Array:
    return -jnp.sum(now.spin[:2] ** 2)


def posture(now: Moment) -> Array:
    return -jnp.sum(now.angles**2)


def foot_slip(now: Moment) -> Array:
    return -jnp.sum((now.foot_heights < ON_THE_FLOOR) * now.foot_speeds)


Term = Callable[[Moment], Array]
_OF_THE_TASK = (track_velocity, track_turning, gait, upright)
_OF_THE_SIDE = (energy, torque, action_change, bounce, wobble, posture, foot_slip)
TERMS: dict[str, Term] = {term.__name__: term for term in (*_OF_THE_TASK, *_OF_THE_SIDE)}
TASK = tuple(term.__name__ for term in _OF_THE_TASK)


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


class Joystick:
    """The options are those of `--env FILE`. `task` names the terms that are the task, by default those in `TASK`."""

    dt = PERIOD
    episode_length = episodes.EPISODE_STEPS
    endings = "falls"

    def __init__(
        self,
        file: str | PathLike,
        pose: str | Mapping[str, float] | None = None,
        feet: Sequence[str] | None = None,
        stiffness: float | Mapping[str, float] | None = None,
        gait: str | float | Mapping[str, str | float] | None = None,
        top_speed: float | None = None,
        terms: Mapping[str, Term] = TERMS,
        task: Sequence[str] | None = None,
    ) -> None:
        self.robot = robot.read(file, pose, feet, stiffness, gait, top_speed)
        self.mj_model, self.mjx_model = self.robot.light, mjx.put_model(self.robot.light, impl="jax")
        self.action_size = joints = len(self.robot.servos.joints)
        self.terms, self.task = dict(terms), task or [name for name in TASK if name in terms]
        if not self.task:
            raise InputError(f"None of {', '.join(TASK)} is left, so say which terms are the `task`.")
        self.metric_units = {"tracking_error": "m/s", "turning_error": "rad/s", "power": "W", "foot_clearance": "m"}
        self.metric_units["speed"] = "m/s"
        self.mirror = self._mirror()

        # Over a robot's usual settings. Balancing takes longer to learn.
        self.settings = {"total_steps": 20_000_000 if len(self.robot.feet) == 2 else 9_000_000, "final_std": 0.05}

        # A real robot's conditions. An option of the same name replaces each.
        self.conditions = {
            "history": 3,
            "observation_noise": np.repeat(list(NOISE.values()), (3, 3, joints, joints, joints, 3, 2)).tolist(),
            "action_delay": (0, 1),
            "push": round(0.4 * self.robot.top_speed, 2),
            "push_interval": 250,
            "randomize": {"mass": (0.85, 1.15), "gains": (0.85, 1.15), "friction": (0.5, 1.3)},
        }

    def reset(self, rng: Array) -> State:
        pose_key, phase_key, command_key, rng = jax.random.split(rng, 4)
        jitter = jax.random.uniform(pose_key, (self.action_size,), minval=-0.05, maxval=0.05)
        qpos = jnp.asarray(self.robot.pose).at[7:].add(jitter).at[2].add(0.01 * self.robot.height)
        data = Physics(qpos, *jnp.zeros((3, self.mj_model.nv)))
        info = {
            "rng": rng,
            "command": self._command(command_key),
            "phase": jax.random.uniform(phase_key),
            "last_action": jnp.zeros(self.action_size),
            "peaks": jnp.zeros(len(self.robot.feet)),  # Each foot's greatest height in this swing.
        }
        now = self._moment(data, data, info, info["last_action"])
        return State(data, self._observe(now, info), dict.fromkeys(self.terms, jnp.zeros(())), jnp.zeros(()), {}, info)

    def step(self, state: State, action: Array) -> State:
        data = simulate(self.mjx_model, state.data, self.robot.pose[7:] + REACH * action)
        info = state.info | {"phase": (state.info["phase"] + self.robot.gait.frequency * PERIOD) % 1}
        now = self._moment(state.data, data, info, action)
        reward = {name: term(now) for name, term in self.terms.items()}

        is_swinging = now.planned_heights > 0
        has_landed = ~is_swinging & (self._planned_heights(state.info) > 0)
        metrics = {
            "tracking_error": jnp.linalg.norm(now.velocity[:2] - now.command[:2]),
            "turning_error": jnp.abs(now.spin[2] - now.command[2]),
            "power": -energy(now),
            "foot_clearance": jnp.mean(info["peaks"], where=has_landed),  # NaN while no swing ends.
            "speed": jnp.linalg.norm(now.velocity[:2]),
        }

        rng, change_key, command_key = jax.random.split(info["rng"], 3)
        changes = jax.random.uniform(change_key) < episodes.CHANGE_CHANCE
        info |= {
            "rng": rng,
            "command": jnp.where(changes, self._command(command_key), info["command"]),
            "last_action": action,
            "peaks": jnp.maximum(info["peaks"], now.foot_heights) * is_swinging,
        }
        fell = episodes.has_fallen(now.height / self.robot.height, now.down)
        return State(data, self._observe(now, info), reward, 1.0 * fell, metrics, info)

    def with_chosen_action(self, observation: dict[str, Array], action: Array) -> dict[str, Array]:
        """Under a delay, a controller knows the action that it chose last, and not the one that has arrived."""
        return observation | {"obs": observation["obs"].at[-5 - self.action_size : -5].set(action)}

    def shown(self, state: State) -> dict[str, Array]:
        """For `trace` and `watch`: the arrays of the file's own model, and the command beside what the robot does."""
        full, (angles, speeds), data = self.robot.file.model, self.robot.places, state.data
        now = self._moment(data, data, state.info, state.info["last_action"])
        return {
            "qpos": jnp.asarray(self.robot.full_pose).at[angles].set(data.qpos),
            "qvel": jnp.zeros(full.nv).at[speeds].set(data.qvel),
            "qfrc_actuator": jnp.zeros(full.nv).at[speeds].set(data.qfrc_actuator),
            "commanded": now.command,
            "actual": jnp.append(now.velocity[:2], now.spin[2]),
        }

    def _command(self, key: Array) -> Array:
        return episodes.command(jax.random.uniform(key, (4,)), self.robot.top_speed)

    def _planned_heights(self, info: Mapping[str, Array]) -> Array:
        """A half sine for each swing. With no command, all feet stay down."""
        swing = jnp.sin(2 * jnp.pi * (info["phase"] - self.robot.gait.phases))
        return self.robot.gait.lift * jnp.maximum(swing, 0.0) * info["command"].any()

    def _moment(self, before: Physics, data: Physics, info: Mapping[str, Array], action: Array) -> Moment:
        to_trunk = math.quat_inv(data.qpos[3:7])
        (old_places, _), (places, heights) = self._feet(before), self._feet(data)
        return Moment(
            robot=self.robot,
            command=info["command"],
            velocity=math.rotate(data.qvel[:3], to_trunk),
            spin=data.qvel[3:6],
            down=math.rotate(jnp.array([0, 0, -1.0]), to_trunk),
            height=data.qpos[2],
            angles=data.qpos[7:] - self.robot.pose[7:],
            joint_speeds=data.qvel[6:],
            torques=data.qfrc_actuator[6:],
            action=action,
            last_action=info["last_action"],
            foot_heights=heights,
            planned_heights=self._planned_heights(info),
            foot_speeds=jnp.linalg.norm(places - old_places, axis=1) / PERIOD,
        )

    def _feet(self, data: Physics) -> tuple[Array, Array]:
        """Where each is over the floor, and how high its lowest sphere is."""
        centres = sphere_centres(self.mjx_model, data.qpos)
        feet = jnp.split(centres, np.cumsum([len(foot.spheres) for foot in self.robot.feet])[:-1])
        lowest = jnp.stack([spheres[:, 2].min() for spheres in feet])
        places = jnp.stack([spheres[:, :2].mean(axis=0) for spheres in feet])
        return places, jnp.maximum(lowest - np.array([foot.radius for foot in self.robot.feet]), 0.0)

    def _observe(self, now: Moment, info: Mapping[str, Array]) -> dict[str, Array]:
        """The actor has only what a real robot can sense."""
        turn = 2 * jnp.pi * info["phase"]
        clock = jnp.stack([jnp.sin(turn), jnp.cos(turn)]) * info["command"].any()
        sensed = now.spin, now.down, now.angles, now.joint_speeds, now.action, info["command"], clock
        hidden = now.velocity, now.height[None], now.foot_heights
        return {"obs": jnp.concatenate(sensed), "privileged_state": jnp.concatenate(hidden)}

    def _mirror(self) -> dict[str, Any] | None:
        """Twins and signs, in the order of `_observe`."""
        if not (sides := self.robot.mirror):
            return None

        def own(*signs: int) -> tuple[Sequence[int], Sequence[int]]:
            return range(len(signs)), signs

        def joined(*parts: tuple[Sequence[int], Sequence[int]]) -> list[list[int]]:
            starts = np.cumsum([0, *(len(twins) for twins, _ in parts)])
            twins = [start + twin for start, part in zip(starts, parts, strict=False) for twin in part[0]]
            return [twins, [sign for _, signs in parts for sign in signs]]

        phases = self.robot.gait.phases
        clock = own(1, 1) if np.array_equal(phases, phases[sides.feet]) else own(-1, -1)  # Half a stride later.
        joints, feet = (sides.joints, sides.signs), (sides.feet, [1] * len(sides.feet))
        sensed = joined(own(-1, 1, -1), own(1, -1, 1), joints, joints, joints, own(1, -1, -1), clock)
        hidden = joined(own(1, -1, 1), own(1), feet)
        return {"observation": {"obs": sensed, "privileged_state": hidden}, "action": joined(joints)}


@jax.jit
def simulate(model: mjx.Model, physics: Physics, targets: Array) -> Physics:
    def substep(physics: Physics, _: None) -> tuple[Physics, None]:
        data = mjx.step(model, mjx.make_data(model).replace(ctrl=targets, **vars(physics)))
        return Physics(data.qpos, data.qvel, data.qacc_warmstart, data.qfrc_actuator), None

    return jax.lax.scan(substep, physics, length=SUBSTEPS)[0]


@jax.jit
def sphere_centres(model: mjx.Model, qpos: Array) -> Array:
    return mjx.kinematics(model, mjx.make_data(model).replace(qpos=qpos)).geom_xpos[1:]
