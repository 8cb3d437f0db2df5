"""The fruit tree of Yang et al. (arXiv 1908.08342): a binary tree whose leaves each hold six nutrients.

Every leaf is the best one under some preference. The values in fruit_tree.csv are theirs, as MO-Gymnasium lists them.
"""

from importlib import resources

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core.errors import match
from purejaxgdpo.core.spaces import Discrete
from purejaxgdpo.envs.protocol import Env, Step

NUTRIENTS = ("protein", "carbs", "fats", "vitamins", "minerals", "water")


class FruitTree(Env):
    """The actions are left and right. Node n has the children 2n + 1 and 2n + 2, and is observed one-hot."""

    task = ("*",)  # Its score is the reward as written.
    endings = "goals"

    def __init__(self, depth: int = 6) -> None:
        self.reward_weights = dict.fromkeys(NUTRIENTS, 1.0)
        self.action_space = Discrete(2)
        self.max_steps = depth = int(match(depth, ("5", "6", "7"), "depth"))
        lines = resources.files(__package__).joinpath("fruit_tree.csv").read_text("utf-8").splitlines()
        table = np.loadtxt(lines, np.float32, delimiter=",", skiprows=1)
        self.pareto_front = table[table[:, 0] == depth, 1:]  # [2 ** depth, 6]: the leaves, from the left.
        self.forks = 2**depth - 1

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.int32(0), jax.nn.one_hot(0, self.forks)

    def step(self, key: Array, state: Array, action: Array) -> Step:
        node = 2 * state + 1 + action
        is_leaf = node >= self.forks
        fruit = jnp.asarray(self.pareto_front)[jnp.clip(node - self.forks, 0, self.forks)] * is_leaf
        return Step(node, jax.nn.one_hot(node, self.forks), dict(zip(NUTRIENTS, fruit, strict=True)), is_leaf)
