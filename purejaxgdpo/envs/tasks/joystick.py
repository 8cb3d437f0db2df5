"""A legged robot follows a joystick. All that is particular to the robot comes from its model file.

Each reward term is a small function of one `Moment`, in its own units. To add or drop one, pass other `terms`:

    def make():
        return Joystick("my_robot.urdf", terms=TERMS | {"heat": lambda now: -jnp.sum(now.torques**4)})
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs.tasks import terrain_levels
from purejaxgdpo.envs.tasks.legged import Body, Legged, Physics, State
from purejaxgdpo.legged import episodes, robot
from purejaxgdpo.legged.light_model import PERIOD
from purejaxgdpo.legged.terrain import SCAN

__all__ = ["Joystick", "Moment"]

REACH, REACH_ON_TERRAIN = 0.6, 1.0  # How far an action of 1 moves a servo's target from the standing pose, in radians.
ON_THE_GROUND = 0.002  # In metres.
SCAN_NOISE = 0.03  # As a share of the robot's height.


@dataclasses.dataclass(frozen=True)
class Moment(Body):
    """All of a `Body`, such as its `velocity`, `torques` and `foot_heights`, and what it was asked for."""

    command: Array  # Forwards and to the left in m/s, and turning left in rad/s.
    planned_heights: Array  # Where the gait wants the feet.


# The task. Its terms have like sizes, since their ratios count.


def track_velocity(now: Moment) -> Array:
    return -jnp.linalg.norm(now.velocity[:2] - now.command[:2]) / now.robot.top_speed


def track_turning(now: Moment) -> Array:
    return -0.2 * jnp.abs(now.spin[2] - now.command[2])


def gait(now: Moment) -> Array:
    """As a side term, it would leave the feet a centimetre above the floor."""
    errors = now.foot_heights - now.planned_heights
    if not now.robot.terrain.is_flat:  # On the way down, a foot can't help being too high.
        errors = jnp.where(errors > 0, 0.4 * errors, errors)
    error = jnp.mean(jnp.abs(errors)) / now.robot.gait.flat_lift
    if len(now.robot.feet) > 2:
        return -0.75 * error
    return -2.0 * error - crowding(now)  # A biped would rather shuffle.


def crowding(now: Body) -> Array:
    """How much too close a biped's feet are. It would cross its legs, which pass through each other in training."""
    sides = now.robot.gait.sides
    width = np.sign(sides) @ now.foot_places @ now.rotation[:2, 1]
    least_width = max(min(0.85 * np.ptp(sides), 0.3 * now.robot.height), 1.35 * now.robot.foot_width)
    return 4.0 * jnp.maximum(least_width - width, 0.0) / now.robot.height


def upright(now: Moment) -> Array:
    return -0.25 * (jnp.linalg.norm(now.down - now.robot.down) + jnp.abs(now.height / now.robot.height - 1))


# The side terms. Their units don't matter.


def energy(now: Body) -> Array:
    return -jnp.sum(jnp.abs(now.torques * now.joint_speeds))


def torque(now: Body) -> Array:
    return -jnp.sum(now.torques**2)


def action_change(now: Body) -> Array:
    return -jnp.sum((now.action - now.last_action) ** 2)


def bounce(now: Body) -> Array:
    return -(now.velocity[2] ** 2)


def wobble(now: Body) -> Array:
    return -jnp.sum(now.spin[:2] ** 2)


def posture(now: Body) -> Array:
    return -jnp.sum(now.angles**2)


def foot_slip(now: Body) -> Array:
    return -jnp.sum((now.foot_heights < ON_THE_GROUND) * now.foot_speeds)


Term = Callable[[Moment], Array]
_OF_THE_TASK = (track_velocity, track_turning, gait, upright)
_OF_THE_SIDE = (energy, torque, action_change, bounce, wobble, posture, foot_slip)
TERMS: dict[str, Term] = {term.__name__: term for term in (*_OF_THE_TASK, *_OF_THE_SIDE)}
TASK = tuple(term.__name__ for term in _OF_THE_TASK)


class Joystick(Legged):
    """The options are those of `--env FILE`. `task` names the terms that are the task, by default those in `TASK`."""

    episode_length = episodes.EPISODE_STEPS
    observation_names = (*Legged.observation_names, "command", "clock")

    def __init__(
        self,
        file: str | PathLike,
        pose: str | Mapping[str, float] | None = None,
        feet: Sequence[str] | None = None,
        stiffness: float | Mapping[str, float] | None = None,
        gait: str | float | Mapping[str, str | float] | None = None,
        top_speed: float | None = None,
        terrain: str = "flat",
        terrain_height: float | None = None,
        height_scan: bool = False,
        terms: Mapping[str, Term] = TERMS,
        task: Sequence[str] | None = None,
    ) -> None:
        found = robot.read(file, pose, feet, stiffness, gait, top_speed, terrain, terrain_height)
        is_flat, is_biped = found.terrain.is_flat, len(found.feet) == 2
        if height_scan and is_flat:
            raise InputError("height_scan needs a terrain: rough, slopes, stairs or mixed.")
        scan_noise = [round(SCAN_NOISE * found.height, 3)] * len(SCAN) * height_scan
        super().__init__(found, terms, task, TASK, more_noise=[0.0] * 5 + scan_noise)

        self.reach = REACH if is_flat or is_biped else REACH_ON_TERRAIN
        self.critic_only += () if is_flat or height_scan else ("scan",)
        self.metric_units |= {"turning_error": "rad/s", "power": "W", "foot_clearance": "m", "speed": "m/s"}
        self.mirror = self._mirror()
        steps = 20_000_000 if is_biped else 9_000_000 if is_flat else 28_000_000
        self.settings = {"total_steps": steps, "initial_std": round(0.7 * REACH / self.reach, 2), "final_std": 0.05}
        if is_biped or not is_flat:  # Stumbles make the gradient noisy, and a fall begins long before it ends.
            self.settings |= {"num_envs": 512, "learning_rate": 1e-3, "gamma": 0.985}

    def reset(self, rng: Array) -> State:
        pose_key, phase_key, command_key, rng = jax.random.split(rng, 4)
        jitter = jax.random.uniform(pose_key, (self.action_size,), minval=-0.05, maxval=0.05)
        qpos = jnp.asarray(self.robot.pose).at[7:].add(jitter).at[2].add(0.01 * self.robot.height)
        qpos, levels = terrain_levels.start(self.robot.terrain, qpos, jax.random.fold_in(pose_key, 1))
        data = Physics(qpos, *jnp.zeros((3, self.mj_model.nv)))
        info = levels | {
            "rng": rng,
            "command": self._command(command_key),
            "phase": jax.random.uniform(phase_key),
            "last_action": jnp.zeros(self.action_size),
            "peaks": jnp.zeros(len(self.robot.feet)),  # Each foot's greatest height in this swing.
        }
        now = self._moment(data, data, info, info["last_action"])
        return State(data, self._observe(now, info), dict.fromkeys(self.terms, jnp.zeros(())), jnp.zeros(()), {}, info)

    def step(self, state: State, action: Array) -> State:
        data = self._simulated(state.data, self.robot.pose[7:] + self.reach * action, terrain_levels.ground(state.info))
        info = state.info | {"phase": (state.info["phase"] + self.robot.gait.frequency * PERIOD) % 1}
        now = self._moment(state.data, data, info, action)
        reward = {name: term(now) for name, term in self.terms.items()}
        fell = episodes.has_fallen(now.height / self.robot.height, now.down)

        is_swinging = now.planned_heights > 0
        has_landed = ~is_swinging & (self._planned_heights(state.info) > 0)
        metrics = {
            "tracking_error": jnp.linalg.norm(now.velocity[:2] - now.command[:2]),
            "turning_error": jnp.abs(now.spin[2] - now.command[2]),
            "power": -energy(now),
            "foot_clearance": jnp.mean(info["peaks"], where=has_landed),  # NaN while no swing ends.
            "speed": jnp.linalg.norm(now.velocity[:2]),
        }
        if not self.robot.terrain.is_flat:
            info = terrain_levels.after_step(info, metrics["tracking_error"], fell)
            metrics |= terrain_levels.metrics(
                self.robot.terrain, info, metrics["tracking_error"], fell, self.episode_length
            )

        rng, change_key, command_key = jax.random.split(info["rng"], 3)
        changes = jax.random.uniform(change_key) < episodes.CHANGE_CHANCE
        info |= {
            "rng": rng,
            "command": jnp.where(changes, self._command(command_key), info["command"]),
            "last_action": action,
            "peaks": jnp.maximum(info["peaks"], now.foot_heights) * is_swinging,
        }
        return State(data, self._observe(now, info), reward, 1.0 * fell, metrics, info)

    def shown(self, state: State) -> dict[str, Array]:
        """With the command beside what the robot does."""
        now = self._moment(state.data, state.data, state.info, state.info["last_action"])
        return super().shown(state) | {
            "commanded": now.command,
            "actual": jnp.append(now.velocity[:2], now.spin[2]),
            "height": now.height,
            "terrain": jnp.asarray(terrain_levels.ground(state.info).which),
        }

    def _command(self, key: Array) -> Array:
        return episodes.command(jax.random.uniform(key, (4,)), self.robot.top_speed)

    def _planned_heights(self, info: Mapping[str, Array]) -> Array:
        """A half sine for each swing. With no command, all feet stay down."""
        swing = jnp.sin(2 * jnp.pi * (info["phase"] - self.robot.gait.phases))
        return self.robot.gait.lift * jnp.maximum(swing, 0.0) * info["command"].any()

    def _moment(self, before: Physics, data: Physics, info: Mapping[str, Array], action: Array) -> Moment:
        body = self._body(before, data, info["last_action"], action, terrain_levels.ground(info))
        planned = self._planned_heights(info)
        if not self.robot.terrain.is_flat:  # Before a step, a foot goes up higher and sooner.
            planned += 0.5 * self._rises_ahead(body, info) * jnp.sqrt(planned / self.robot.gait.lift)
        return Moment(**vars(body), command=info["command"], planned_heights=planned)

    def _rises_ahead(self, body: Body, info: Mapping[str, Array]) -> Array:
        """Of the ground before each foot, in the command's direction."""
        terrain, ground = self.robot.terrain, terrain_levels.ground(info)
        direction = body.rotation[:2, :2] @ info["command"][:2]
        ahead = body.foot_places + 0.3 * terrain.tread * direction / (jnp.linalg.norm(direction) + 1e-6)
        return jnp.maximum(terrain.heights(ahead, *ground) - terrain.heights(body.foot_places, *ground), 0.0)

    def _observe(self, now: Moment, info: Mapping[str, Array]) -> dict[str, Array]:
        """The actor has only what a real robot can sense. The clock reads 0 while the command does."""
        turn = 2 * jnp.pi * info["phase"]
        clock = jnp.stack([jnp.sin(turn), jnp.cos(turn)]) * info["command"].any()
        observation = {"obs": jnp.concatenate([*now.sensed, info["command"], clock]), "privileged_state": now.hidden}
        if not self.robot.terrain.is_flat:
            observation["scan"] = self.robot.terrain.scan(now.data.qpos[:3], now.rotation, *terrain_levels.ground(info))
        return observation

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
        observation = {"obs": sensed, "privileged_state": hidden}
        if not self.robot.terrain.is_flat:
            observation["scan"] = joined(([SCAN.tolist().index([x, -y]) for x, y in SCAN.tolist()], [1] * len(SCAN)))
        return {"observation": observation, "action": joined(joints)}
