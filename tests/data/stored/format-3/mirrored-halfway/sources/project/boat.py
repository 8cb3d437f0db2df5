"""Small environments with a mirror, or with something that only a teacher sees."""

import jax
import jax.numpy as jnp

from purejaxgdpo.envs import Box, Env, Step

STATE = ["forward", "-sideways", "-goal", "left_motor", "right_motor", "height"]


class Boat(Env):
    """Two motors push it forward, and their difference sideways. It should drift at the speed `goal`.

    The right motor gives `lean` of the left one's thrust, and only the critic sees the `current`.
    """

    max_steps, task = 30, ("tracking",)

    def __init__(self, wrong="", lean=1.0, current=0.0):
        self.reward_weights, self.action_space = {"tracking": 1.0, "effort": 0.01}, Box(-1.0, 1.0, (2,))
        self.lean, self.current = lean, current
        names = [x.strip("-") if x == f"-{wrong}" else f"-{x}" if x == wrong else x for x in STATE]
        self.mirror = {"observation": {"state": names, "privileged_state": ["-current"]}, "action": ["left", "right"]}

    def reset(self, key):
        goal, current = jax.random.uniform(key, (2,), minval=-1) * jnp.array([0.5, self.current])
        state = jnp.array([0, 0, goal, 0, 0, 1.0, current])
        return state, self._observe(state)

    def step(self, key, state, action):
        forward, sideways, goal, left, right, height, current = state
        left, right = 0.3 * left + 0.7 * action[0], 0.3 * right + 0.7 * action[1]
        forward = 0.6 * forward + 0.2 * (left + self.lean * right)
        sideways = 0.6 * sideways + 0.3 * (left - self.lean * right) + 0.4 * current
        state = jnp.array([forward, sideways, goal, left, right, height, current])
        rewards = {"tracking": 1 - jnp.abs(sideways - goal), "effort": -jnp.sum(action**2)}
        return Step(state, self._observe(state), rewards, False)

    def _observe(self, state):
        return {"state": state[:6], "privileged_state": state[6:]}
