"""Deep Sea Treasure (Vamplew et al. 2011): deeper treasures are worth more, and every step costs 1."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core.errors import match
from purejaxgdpo.core.spaces import Discrete
from purejaxgdpo.envs.protocol import Env, Step

SIZE = 11
CELLS = ((1, 0), (2, 1), (3, 2), (4, 3), (4, 4), (4, 5), (7, 6), (7, 7), (9, 8), (10, 9))
VALUES = {
    "convex": (0.7, 8.2, 11.5, 14.0, 15.1, 16.1, 19.6, 20.3, 22.4, 23.7),
    "concave": (1, 2, 3, 5, 8, 16, 24, 50, 74, 124),
}
MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])  # Up, down, left, right.


class DeepSeaTreasure(Env):
    """The observation is the row and the column, each one-hot. A move into rock or off the grid stays put."""

    task = ("*",)  # Its score is the reward as written.
    endings = "goals"

    def __init__(self, front: str = "convex") -> None:
        self.reward_weights = {"treasure": 1.0, "time": 1.0}
        self.action_space = Discrete(len(MOVES))
        self.max_steps = 100
        self.treasure, self.rock = np.zeros((SIZE, SIZE), np.float32), np.zeros((SIZE, SIZE), bool)
        for (row, column), value in zip(CELLS, VALUES[match(front, VALUES, "front")], strict=True):
            self.treasure[row, column] = value
            self.rock[row + 1 :, column] = True

    @property
    def pareto_front(self) -> np.ndarray:
        """[10, 2]: the best possible (treasure, time) returns."""
        return np.array([(self.treasure[cell], -sum(cell)) for cell in CELLS])

    def reset(self, key: Array) -> tuple[Array, Array]:
        cell = jnp.zeros(2, jnp.int32)
        return cell, jax.nn.one_hot(cell, SIZE)

    def step(self, key: Array, state: Array, action: Array) -> Step:
        target = jnp.clip(state + jnp.asarray(MOVES)[action], 0, SIZE - 1)
        cell = jnp.where(jnp.asarray(self.rock)[*target], state, target)
        treasure = jnp.asarray(self.treasure)[*cell]
        return Step(cell, jax.nn.one_hot(cell, SIZE), {"treasure": treasure, "time": -1.0}, treasure > 0)
