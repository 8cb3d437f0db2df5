"""A limit on the mean per step of a term or a metric, and the reward from which its value head learns."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core import moments
from purejaxgdpo.core.rewards import RewardGroups


class Limit(NamedTuple):
    side: str  # at_most or at_least.
    name: str
    column: str  # Its quantity in metrics.csv: per_step/TERM or metrics/NAME.
    bound: Any
    place: int = 0  # Among the environment's terms, or its metrics.

    @property
    def head(self) -> str:
        return f"{self.side}:{self.name}"

    @property
    def sign(self) -> float:
        """Which way is better."""
        return 1.0 if self.side == "at_least" else -1.0


def filled_in(groups: RewardGroups, reward: Array, steps: Any, mean_values: Array, discount_rate: Array) -> Array:
    """`reward` [T, N, heads] with the limits' last columns filled in.

    A limit's reward is its quantity less the mean, so that a short episode saves nothing. A dive could still flatter
    the mean, so each step that a fall loses counts as a deviation worse than the mean. A fall is an ending that pays
    the task less than its `mean_values`, as a goal doesn't.
    """
    own = np.flatnonzero(groups.is_task)
    worth = mean_values[own].sum()
    forfeited = jnp.clip(moments.divide(worth - reward[..., own].sum(axis=-1), jnp.abs(worth)), 0, 1)
    lost_steps = steps.terminated * forfeited / discount_rate
    for head, limit in enumerate(groups.limits, -len(groups.limits)):
        value, known = quantity(limit, steps)
        level = moments.measure(value, known)
        gain = jnp.where(known, limit.sign * (value - level.mean), 0.0)
        charge = jnp.maximum(level.std, 0.25 * jnp.abs(level.mean))  # A steady quantity has no deviation.
        reward = reward.at[..., head].set(gain - charge * lost_steps)
    return reward


def quantity(limit: Limit, steps: Any) -> tuple[Array, Array]:
    """Its value at each step, and whether the step had one. An infinite one counts as well outside the bound."""
    if limit.column.startswith("per_step/"):
        return steps.rewards[..., limit.place], steps.valid
    value, count = jnp.moveaxis(steps.readings[..., limit.place], -1, 0)
    known, is_infinite = steps.valid & (count > 0), steps.valid & steps.is_infinite[..., limit.place]
    size = jnp.abs(limit.bound) + moments.measure(value, known).magnitude
    broken = limit.bound - 3 * limit.sign * jnp.where(size > 0, size, 1.0)
    return jnp.where(is_infinite, broken, value), known | is_infinite
