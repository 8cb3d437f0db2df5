"""Hopper with many reward terms, which add up to its own reward, for measuring what they cost."""

from typing import Any

import jax

from purejaxgdpo import envs
from purejaxgdpo.envs.wrappers import Wrapper


class ManyTerms(Wrapper):
    def __init__(self, count: int = 16) -> None:
        super().__init__(envs.make("brax/hopper"))
        self.reward_weights = {f"term{index:x}": 1.0 for index in range(count)}

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> envs.Step:
        step = self.inner.step(key, state, action)
        shares = jax.nn.softmax(0.01 * jax.numpy.resize(step.observation, len(self.terms)))
        return step._replace(rewards=dict(zip(self.terms, shares * step.native_reward, strict=True)))
