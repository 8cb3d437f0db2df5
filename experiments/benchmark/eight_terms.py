"""CartPole with eight reward terms. Its steps cost almost nothing, so the cost of reward groups shows in full."""

from typing import Any

import jax
import jax.numpy as jnp

from purejaxgdpo import envs
from purejaxgdpo.envs.wrappers import Wrapper


class EightTerms(Wrapper):
    def __init__(self) -> None:
        super().__init__(envs.make("gymnax/CartPole-v1"))
        self.reward_weights = {f"term{index}": 1.0 for index in range(8)}

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> envs.Step:
        step = self.inner.step(key, state, action)
        terms = jnp.concatenate([1 - jnp.abs(step.observation), 1 - step.observation**2]) / 8
        return step._replace(rewards=dict(zip(self.terms, terms, strict=True)), native_reward=None)
