"""A puck that is paid for its speed. Only the critic sees its position."""

import common
import jax
import jax.numpy as jnp

from purejaxgdpo.envs import Box, Env, Step


class Slide(Env):
    reward_weights = {"speed": 1.0, "effort": 0.1}
    action_space = Box(-2.0, 2.0, (1,))
    max_steps = 12

    def reset(self, key):
        state = jax.random.normal(key, (2,))
        return state, {"state": state[1:], "privileged_state": state[:1]}

    def step(self, key, state, action):
        state = state + common.PUSH * jnp.array([state[1], action[0]])
        rewards = {"speed": state[1], "effort": -(action[0] ** 2)}
        return Step(state, {"state": state[1:], "privileged_state": state[:1]}, rewards, False)
