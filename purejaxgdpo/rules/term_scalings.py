"""Scaling each reward term before the weighted sum: PPO's normalised baselines.

`update(state, terms, valid)` takes [T, N, K] terms, adds them to its statistics, and gives them scaled.
"""

import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core import moments
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.rules.rule import Rule, stateless

Extremes = tuple[Array, Array]


def unscaled() -> Rule:
    return stateless(lambda terms, valid: terms)


def z_score() -> Rule:
    """By the mean and the deviation of all batches so far."""

    def update(state: Moments, terms: Array, valid: Array) -> tuple[Array, Moments]:
        state = moments.fold(state, moments.measure(terms, valid))
        return moments.standardize(terms, state), state

    return Rule(moments.empty, update)


def min_max() -> Rule:
    """To between 0 and 1, by the lowest and the highest value so far."""

    def init(terms: int) -> Extremes:
        return jnp.full(terms, jnp.inf, jnp.float32), jnp.full(terms, -jnp.inf, jnp.float32)

    def update(state: Extremes, terms: Array, valid: Array) -> tuple[Array, Extremes]:
        low, high = moments.extremes(terms, valid)
        low, high = jnp.minimum(state[0], low), jnp.maximum(state[1], high)
        return moments.divide(terms - low, high - low), (low, high)

    return Rule(init, update)
