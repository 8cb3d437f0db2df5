"""Holding limits along a whole front: a multiplier for each region of the preferences, since each needs its own."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core import moments
from purejaxgdpo.core.budget import Clock
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.rules import limit_rewards, multipliers
from purejaxgdpo.rules.limit_rewards import Limit
from purejaxgdpo.rules.rule import Rule


class RegionsState(NamedTuple):
    levels: Moments  # [regions, limits].
    integral: Array


def _anchors(objectives: int) -> np.ndarray:
    """Evenly spread preferences, with the corners: five for two objectives, and otherwise the middle and the edges'."""
    if objectives > 3:
        return np.vstack([np.eye(objectives), np.full(objectives, 1 / objectives)]).astype(np.float32)
    parts = 4 if objectives == 2 else 2
    counts = [x for x in itertools.product(range(parts + 1), repeat=objectives) if sum(x) == parts]
    return np.array(counts, np.float32) / parts


def by_region(limits: Sequence[Limit], objectives: int) -> Rule:
    """`update(state, preference, steps, clock)` gives each sample's λ, mostly that of its nearest anchor's region."""
    anchors = _anchors(objectives)
    spacing = min(math.dist(a, b) for a, b in itertools.combinations(anchors.tolist(), 2))
    shape = len(anchors), len(limits)

    def update(state: RegionsState, preference: Array, steps: Any, clock: Clock) -> tuple[Array, RegionsState]:
        quantities = (limit_rewards.quantity(limit, steps) for limit in limits)
        values, known = (jnp.stack(parts, axis=-1) for parts in zip(*quantities, strict=True))
        distances = jnp.sum((preference[..., None, :] - anchors) ** 2, axis=-1) / spacing**2
        belonging = jax.nn.softmax(-4 * distances)
        over_limits = jax.vmap(lambda x, has, near: moments.measure(x, has * near), (-1, -1, None))
        now = jax.vmap(over_limits, (None, None, -1))(values, known, belonging)
        found, levels, integral = multipliers.steer(
            limits, state.levels, state.integral, now, clock.planned, clock.pace
        )
        return belonging @ found, RegionsState(levels, integral)

    return Rule(lambda _: RegionsState(moments.empty(*shape), jnp.zeros(shape, jnp.float32)), update)
