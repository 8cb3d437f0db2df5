"""A raft with two pairs of paddles, whose left and right are alike."""

import jax
import jax.numpy as jnp

from purejaxgdpo.envs import Box, Env, Step

PADDLES = ["front_left", "front_right", "rear_left", "rear_right"]


class Raft(Env):
    reward_weights = {"forward": 1.0, "effort": 1.0}
    action_space, max_steps, task = Box(-1.0, 1.0, (4,)), 12, ("forward",)
    mirror = {"observation": ["speed", "-turn"], "action": PADDLES}

    def reset(self, key):
        state = 0.1 * jax.random.normal(key, (2,))
        return state, state

    def step(self, key, state, action):
        state = 0.8 * state + 0.1 * jnp.array([action.sum(), action[0] - action[1] + action[2] - action[3]])
        return Step(state, state, {"forward": state[0] - state[1] ** 2, "effort": -jnp.sum(action**2)}, False)
