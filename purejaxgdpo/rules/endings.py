"""Telling a goal from a fall. An environment reports both as a termination, so only the rewards can tell."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core import moments


def at_goal(ends: Any, last_rewards: Array, terminated: Array, weights: Array, is_task: np.ndarray) -> Array:
    """Which of the `terminated` episodes reached a goal. `ends` has their `totals` and their `length`.

    An episode did if some term paid most of its sum at the last step. All did if a term charges the same for every
    step, which asks for haste, or if a cost of the task has nearly vanished where they end, as a distance does.
    """
    last, totals = last_rewards * weights, ends.totals[..., :-1] * weights
    paid_at_the_end = (last > 0) & (jnp.abs(totals - last) <= 0.5 * last)

    at_the_end = moments.measure(last, terminated)
    before = moments.divide(moments.mean(totals - last, terminated), moments.mean(ends.length - 1, terminated))
    is_steady = (jnp.abs(at_the_end.mean - before) <= -1e-3 * before) & (at_the_end.std <= -1e-3 * before)
    has_vanished = at_the_end.mean > 0.3 * before
    all_arrive = jnp.any((before < 0) & is_task & (is_steady | has_vanished))
    return terminated & (paid_at_the_end.any(axis=-1) | all_arrive)
