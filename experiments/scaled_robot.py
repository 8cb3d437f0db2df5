"""The point robot with its collision cost in other units. Unlike a reward weight, no algorithm is told of the scale."""

from typing import Any

import jax

from purejaxgdpo import envs
from purejaxgdpo.envs.wrappers import Wrapper


class ScaledRobot(Wrapper):
    def __init__(self, scale: float = 1.0) -> None:
        super().__init__(envs.make("task/point-robot"))
        self.scale = scale

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> envs.Step:
        step = self.inner.step(key, state, action)
        return step._replace(rewards={**step.rewards, "collision": self.scale * step.rewards["collision"]})
