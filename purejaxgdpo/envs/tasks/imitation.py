"""A legged robot follows a recorded motion. Terms are added and dropped as in joystick.py."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from mujoco.mjx._src import math

from purejaxgdpo.envs.tasks.joystick import REACH, action_change, crowding, energy, foot_slip, torque
from purejaxgdpo.envs.tasks.legged import Body, Ground, Legged, Physics, State
from purejaxgdpo.legged import clips, robot
from purejaxgdpo.legged.gaits import GRAVITY
from purejaxgdpo.legged.light_model import PERIOD
from purejaxgdpo.legged.reference import Reference

__all__ = ["Imitation", "Moment"]

JITTER = 0.05  # How far an episode starts from the clip, in radians.
TURN_NOISE = 0.03  # In what the actor sees of its turn away from the clip.
GHOST_DISTANCE = 1.3  # To the robot's left, as a share of its height.


@dataclasses.dataclass(frozen=True)
class Moment(Body):
    """All of a `Body`, and as `wanted` the same for the clip's frame."""

    wanted: Body


# The task. Its terms have like sizes, since their ratios count. None needs the place on the floor, which a real
# robot doesn't know.


def follow_joints(now: Moment) -> Array:
    return -jnp.sqrt(jnp.mean((now.angles - now.wanted.angles) ** 2))


def follow_feet(now: Moment) -> Array:
    ours, wanted = (
        jnp.column_stack([body.foot_places - body.data.qpos[:2], body.foot_heights]) for body in (now, now.wanted)
    )
    error = jnp.mean(jnp.linalg.norm(ours - wanted, axis=1)) / now.robot.height
    if len(now.robot.feet) > 2:
        return -error
    return -error - jnp.maximum(crowding(now) - crowding(now.wanted), 0.0)


def follow_trunk(now: Moment) -> Array:
    turn = jnp.linalg.norm(now.rotation - now.wanted.rotation) / np.sqrt(2)  # In radians, while it is small.
    return -0.5 * turn - jnp.abs(now.height - now.wanted.height) / now.robot.height


def follow_velocity(now: Moment) -> Array:
    return -jnp.linalg.norm(now.data.qvel[:3] - now.wanted.data.qvel[:3]) / np.sqrt(GRAVITY * now.robot.height)


Term = Callable[[Moment], Array]
_OF_THE_TASK = (follow_joints, follow_feet, follow_trunk, follow_velocity)
_OF_THE_SIDE = (energy, torque, action_change, foot_slip)
TERMS: dict[str, Term] = {term.__name__: term for term in (*_OF_THE_TASK, *_OF_THE_SIDE)}
TASK = tuple(term.__name__ for term in _OF_THE_TASK)


class Imitation(Legged):
    """The options are those of `--env FILE`. The policy drives the legs, and each other joint that the clip moves."""

    reach = REACH  # Here it counts from the clip's angles.

    def __init__(
        self,
        file: str | PathLike,
        motion: str | PathLike,
        motion_fps: float | None = None,
        pose: str | Mapping[str, float] | None = None,
        feet: Sequence[str] | None = None,
        stiffness: float | Mapping[str, float] | None = None,
        terms: Mapping[str, Term] = TERMS,
        task: Sequence[str] | None = None,
    ) -> None:
        found = robot.read(file, pose, feet, None if isinstance(stiffness, Mapping) else stiffness)
        qpos = clips.read(motion, found, motion_fps)
        found = found.also_driving(clips.moving_joints(found, qpos), qpos.mean(axis=0), stiffness)
        self.clip, self.reference = Path(motion).name, Reference(qpos[:, found.places[0]], PERIOD)
        reference_noise = [0.0] * (2 * len(found.servos.joints) + 7) + [TURN_NOISE] * 6
        super().__init__(found, terms, task, TASK, reference_noise)

        self.episode_length = len(self.reference) - 1
        self.metric_units = {"joint_error": "rad", "tracking_error": "m/s", "power": "W"}
        # The clip's own angles are a good start, which large steps would lose.
        self.settings = {"initial_std": 0.4, "final_std": 0.05, "learning_rate": 7e-4, "num_envs": 512}
        self.settings["total_steps"] = 24_000_000 if len(found.feet) == 2 else 5_000_000

    def understood(self) -> dict[str, str]:
        rows = {name: text for name, text in super().understood().items() if name not in ("gait", "commands")}
        speed = np.linalg.norm(self.reference.qvel[:, :2], axis=1).mean()
        return rows | {
            "clip": f"{self.clip}, {(len(self.reference) - 1) * PERIOD:.3g} s at {speed:.2f} m/s (option motion_fps)"
        }

    def reset(self, rng: Array) -> State:
        frame_key, pose_key, turn_key = jax.random.split(rng, 3)
        frame = jax.random.randint(frame_key, (), 0, len(self.reference) - 1)
        data = self._of_the_clip(frame)
        jitter = jax.random.uniform(pose_key, (self.action_size,), minval=-JITTER, maxval=JITTER)
        turn = math.quat_integrate(data.qpos[3:7], jax.random.uniform(turn_key, (3,), minval=-1.0), jnp.array(JITTER))
        data = data.replace(qpos=data.qpos.at[7:].add(jitter).at[3:7].set(turn).at[2].add(0.01 * self.robot.height))
        info = {"frame": frame, "last_action": jnp.zeros(self.action_size), "truncation": jnp.array(False)}
        now = self._moment(data, data, info, info["last_action"])
        return State(data, self._observe(now, frame), dict.fromkeys(self.terms, jnp.zeros(())), jnp.zeros(()), {}, info)

    def step(self, state: State, action: Array) -> State:
        frame = state.info["frame"] + 1
        data = self._simulated(state.data, self._of_the_clip(frame).qpos[7:] + self.reach * action, Ground())
        now = self._moment(state.data, data, state.info | {"frame": frame}, action)
        reward = {name: term(now) for name, term in self.terms.items()}
        metrics = {
            "joint_error": -follow_joints(now),
            "tracking_error": jnp.linalg.norm(data.qvel[:2] - now.wanted.data.qvel[:2]),
            "power": -energy(now),
        }
        fell = self.reference.has_fallen(frame, now.height, now.down, self.robot.height)
        is_over = (frame >= len(self.reference) - 1) & ~fell
        info = state.info | {"frame": frame, "last_action": action, "truncation": is_over}
        return State(data, self._observe(now, frame), reward, 1.0 * fell, metrics, info)

    def shown(self, state: State) -> dict[str, Array]:
        """With the clip's speed as the command, and its pose as a ghost."""
        now = self._moment(state.data, state.data, state.info, state.info["last_action"])
        left = self.reference.rotations[0, :2, 1]
        ghost = now.wanted.data.qpos.at[:2].set(state.data.qpos[:2] + GHOST_DISTANCE * self.robot.height * left)
        commanded, actual = (jnp.append(body.velocity[:2], body.spin[2]) for body in (now.wanted, now))
        more = {"commanded": commanded, "actual": actual, "height": now.height, "ghost": self._full(ghost)}
        return super().shown(state) | more

    def _of_the_clip(self, frame: Array) -> Physics:
        qpos, qvel, _ = (x.astype(float) for x in self.reference.at(frame))
        return Physics(qpos, qvel, *jnp.zeros((2, len(qvel))))

    def _moment(self, before: Physics, data: Physics, info: Mapping[str, Array], action: Array) -> Moment:
        clip_before, clip_now = self._of_the_clip(jnp.maximum(info["frame"] - 1, 0)), self._of_the_clip(info["frame"])
        wanted = self._body(clip_before, clip_now, 0 * action, 0 * action, Ground())
        return Moment(**vars(self._body(before, data, info["last_action"], action, Ground())), wanted=wanted)

    def _observe(self, now: Moment, frame: Array) -> dict[str, Array]:
        """The actor is told the frame that its action leads to."""
        reference = self.reference.observed(frame + 1, now.rotation)
        return {"obs": jnp.concatenate(now.sensed), "reference": reference, "privileged_state": now.hidden}
