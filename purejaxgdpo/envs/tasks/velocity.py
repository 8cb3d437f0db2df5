"""Brax's walkers with a robot's reward: follow a commanded speed, and do it gently."""

from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.envs.options import Maker
from purejaxgdpo.envs.protocol import Step
from purejaxgdpo.envs.wrappers import Wrapper

if TYPE_CHECKING:
    from purejaxgdpo.envs.adapters.brax_adapter import BraxEnv


class Robot(NamedTuple):
    top_speed: float  # Commands are drawn from a quarter of this up to all of it, in m/s.
    hard_impact: float  # An upward acceleration of the torso above this, in m/s², is a hard impact.
    start_height: float | None = None  # Of a torso with a free joint, in m. None: as in Brax.


ROBOTS = {
    "hopper": Robot(2.0, 60.0),
    "walker2d": Robot(2.0, 60.0),
    "halfcheetah": Robot(4.0, 30.0),
    # Brax starts it with its feet in the floor, which throws a quarter of the ants out of bounds whatever they do.
    "ant": Robot(2.0, 40.0, start_height=0.75),
    "humanoid": Robot(2.0, 60.0),
}
TERMS = ("tracking", "upright", "energy", "smoothness", "posture", "impact")


class State(NamedTuple):
    physics: Any
    command: Array
    last_action: Array


class Velocity(Wrapper):
    """The observation gains the command and the last action. Falls end an episode just as in the Brax task."""

    def __init__(self, inner: "BraxEnv", robot: Robot) -> None:
        super().__init__(inner)
        self.reward_weights = dict.fromkeys(TERMS, 1.0)
        self.task = ("tracking",)
        self.robot, self.dt = robot, float(inner.source.dt)
        system = inner.source.sys
        self.joints, self.dofs = np.asarray(system.actuator.q_id), np.asarray(system.actuator.qd_id)
        self.rest_pose = np.asarray(system.init_q)[self.joints]
        self.peak_torque = np.asarray(system.actuator.gear * system.actuator.ctrl_range[:, 1])

    def reset(self, key: Array) -> tuple[State, Array]:
        physics_key, command_key = jax.random.split(key)
        physics, observation = self.inner.reset(physics_key)
        command = self.robot.top_speed * jax.random.uniform(command_key, minval=0.25)
        state = State(physics, command, jnp.zeros(self.action_space.size))
        return state, _observe(observation, state)

    def step(self, key: Array, state: State, action: Array) -> Step:
        step = self.inner.step(key, state.physics, action)
        before, after = state.physics.pipeline_state, step.state.pipeline_state
        speed = (after.x.pos[0, 0] - before.x.pos[0, 0]) / self.dt
        jolt = (after.xd.vel[0, 2] - before.xd.vel[0, 2]) / self.dt
        cos_tilt = 1 - 2 * jnp.sum(after.x.rot[0, 1:3] ** 2)
        rewards = {
            "tracking": jnp.exp(-(((speed - state.command) / (0.5 * self.robot.top_speed)) ** 2)),
            "upright": 0.5 * jnp.maximum(cos_tilt, 0.0),
            "energy": -1e-4 * jnp.sum(jnp.abs(self.peak_torque * action * after.qd[self.dofs])),
            "smoothness": -1e-3 * jnp.mean((action - state.last_action) ** 2),
            "posture": -0.05 * jnp.mean((after.q[self.joints] - self.rest_pose) ** 2),
            "impact": -5.0 * (jolt > self.robot.hard_impact),
        }
        metrics = {**(step.metrics or {}), "tracking_error": jnp.abs(speed - state.command)}
        state = State(step.state, state.command, action)
        return Step(state, _observe(step.observation, state), rewards, step.terminated, metrics=metrics)

    def inner_state(self, state: State) -> Any:
        return state.physics


def _observe(observation: Array, state: State) -> Array:
    return jnp.concatenate([observation, state.command[None], state.last_action])


def maker(robot: str) -> Maker:
    from purejaxgdpo.envs.adapters import brax_adapter

    walker = brax_adapter.maker(robot, ROBOTS[robot].start_height)
    return walker._replace(build=lambda options: Velocity(cast("BraxEnv", walker.build(options)), ROBOTS[robot]))
