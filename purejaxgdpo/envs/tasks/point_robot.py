"""A point mass that must reach a goal. Hazards lie on the straight path, and speed costs energy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core.spaces import Box
from purejaxgdpo.envs.adapters import robot_metrics
from purejaxgdpo.envs.protocol import Env, Step

DT, THRUST, DRAG = 0.1, 2.0, 2.0  # The top speed along an axis is THRUST / DRAG.
ARENA, GOAL_RADIUS, HAZARD_RADIUS = 1.5, 0.15, 0.25
HAZARDS = np.array([(-0.35, 0.3), (0.0, -0.25), (0.4, 0.2)], np.float32)


class State(NamedTuple):
    position: Array
    velocity: Array
    last_action: Array
    goal: Array
    hazards: Array


class PointRobot(Env):
    """Hazards can be driven through, at a cost. The start, the goal and the hazards move a little each episode."""

    def __init__(self) -> None:
        self.reward_weights = dict.fromkeys(("completion", "progress", "energy", "smoothness", "collision"), 1.0)
        self.task = ("completion", "progress", "collision")
        self.endings = "goals"
        self.action_space = Box(-1.0, 1.0, (2,))
        self.max_steps = 100
        self.metric_units = robot_metrics.UNITS | {"tracking_error": "m"}

    def reset(self, key: Array) -> tuple[State, Array]:
        jitter = jax.random.uniform(key, (2 + len(HAZARDS), 2), minval=-1.0, maxval=1.0)
        start, goal = jnp.array([(-1.1, 0.0), (1.1, 0.0)]) + jnp.array([0.1, 0.4]) * jitter[:2]
        state = State(start, jnp.zeros(2), jnp.zeros(2), goal, 0.1 * jitter[2:] + HAZARDS)
        return state, _observe(state)

    def step(self, key: Array, state: State, action: Array) -> Step:
        velocity = state.velocity + DT * (THRUST * action - DRAG * state.velocity)
        position = jnp.clip(state.position + DT * velocity, -ARENA, ARENA)
        distance = jnp.linalg.norm(state.goal - position)
        arrived = distance < GOAL_RADIUS
        in_hazard = jnp.any(jnp.linalg.norm(state.hazards - position, axis=1) < HAZARD_RADIUS)
        rewards = {
            "completion": 10.0 * arrived,
            "progress": jnp.linalg.norm(state.goal - state.position) - distance,
            "energy": -0.01 * jnp.sum(action**2),
            "smoothness": -0.001 * jnp.sum((action - state.last_action) ** 2),
            "collision": -1.0 * in_hazard,
        }
        metrics = {
            "speed": jnp.linalg.norm(velocity),
            "tracking_error": distance,
            "power": robot_metrics.power(THRUST * action, velocity),  # It weighs 1 kg.
            "action_rate": robot_metrics.action_rate(action, state.last_action, DT),
        }
        after = state._replace(position=position, velocity=velocity, last_action=action)
        return Step(after, _observe(after), rewards, arrived, metrics=metrics)

    def pushed(self, state: State, velocity: Array) -> State:
        return state._replace(velocity=state.velocity + velocity)


def _observe(state: State) -> Array:
    relative = [state.goal - state.position, (state.hazards - state.position).ravel()]
    return jnp.concatenate([state.position, state.velocity, state.last_action, *relative])
