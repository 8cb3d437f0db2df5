"""Holding limits: each has a reward of its own, and a Lagrange multiplier λ that weighs it against the rest.

The last axis of each array is that of the limits.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core import moments
from purejaxgdpo.core.budget import Clock
from purejaxgdpo.core.moments import Moments

__all__ = ["Controller", "Limit", "rewards", "start", "update"]

PROPORTIONAL, INTEGRAL, LEAST_GAIN = 0.5, 30.0, 0.2  # The controller's gains. The integral's is for a whole run.
MARGIN = 0.1  # It aims this many units inside a bound, so that noise leaves it on the right side.
# In shares of the run, τ = max((DEADLINE − progress) / CURVE, LEAST_TIME).
DEADLINE, CURVE, LEAST_TIME = 0.8, 1.5, 0.03
FIRST_PULL, MOST_PULL = 0.2, 20.0  # The most that all λ may add up to: at the start, and from the deadline on.
DECAY = 0.9  # Of each quantity's moving average.


Side = Literal["at_most", "at_least"]


class Limit(NamedTuple):
    """A bound on the mean per step of a term or a metric."""

    side: Side
    name: str
    column: str  # Its quantity in metrics.csv: per_step/TERM or metrics/NAME.
    bound: Any  # A float, which may be traced.
    place: int = 0  # Among the environment's terms, or its metrics.

    @property
    def head(self) -> str:
        return f"{self.side}:{self.name}"

    @property
    def sign(self) -> float:
        """Which way is better."""
        return 1.0 if self.side == "at_least" else -1.0

    def is_met_by(self, value: float | None) -> bool:
        return value is not None and self.sign * (value - self.bound) >= 0


class Controller(NamedTuple):
    levels: Moments  # A moving average of each limited quantity.
    integral: Array


def start(*shape: int) -> Controller:
    return Controller(moments.empty(*shape), jnp.zeros(shape, jnp.float32))


def rewards(limits: Sequence[Limit], values: Array, known: Array, levels: Moments, lost_steps: Array) -> Array:
    """[T, N, L]: each quantity less its mean in the batch, so that a short episode saves nothing.

    A dive could still flatter the mean, so each of the `lost_steps` of a fall counts as a deviation worse than it.
    """
    signs = jnp.array([limit.sign for limit in limits], jnp.float32)
    gains = jnp.where(known, signs * (values - levels.mean), 0.0)
    charges = jnp.maximum(levels.std, 0.25 * jnp.abs(levels.mean))  # A steady quantity has no deviation.
    return gains - charges * lost_steps[..., None]


def update(limits: Sequence[Limit], controller: Controller, now: Moments, clock: Clock) -> tuple[Array, Controller]:
    """λ, by one step of a PI controller for each limit (Stooke et al., arXiv 2007.03964). `now` is the batch's level.

        e = (s + τ · ds/dt) / max(unit, s), clipped to ±1, where s is how far the quantity falls short of the aim
        I ← clip(I + gain · (I + 0.2) · e, 0, most)
        λ = clip(I + 0.5 · (I + 0.2) · e, 0, most)

    A flailing robot breaks most limits, and would meet them at once by standing still. So e only asks a shortfall to
    close within the time τ, which shrinks as the deadline nears. The unit is the bound's size, kept between 0.1 and 1
    deviations of the quantity. A slack limit has λ = 0.
    """
    signs = jnp.array([limit.sign for limit in limits], jnp.float32)
    bounds = jnp.array([limit.bound for limit in limits], jnp.float32)
    levels = moments.fold(controller.levels, now, DECAY)
    unit = jnp.clip(jnp.abs(bounds), 0.1 * levels.std, levels.std)
    aim = bounds + signs * jnp.minimum(MARGIN * unit, _room(limits, bounds))

    shortfall = signs * (aim - levels.mean)
    latest_shortfall = signs * (aim - now.mean)
    time_to_close = jnp.maximum((DEADLINE - clock.planned) / CURVE, LEAST_TIME)
    lag = clock.pace * DECAY / (1 - DECAY)  # Of the moving average.
    expected = shortfall + (latest_shortfall - shortfall) * jnp.maximum(time_to_close / lag, 1.0)
    error = jnp.clip(moments.divide(expected, jnp.maximum(unit, shortfall)), -1, 1)
    error *= (now.weight > 0) * (clock.planned >= 0)

    most = FIRST_PULL * (MOST_PULL / FIRST_PULL) ** jnp.clip(clock.planned / DEADLINE, 0, 1)
    gain = jnp.clip(INTEGRAL * clock.pace, 0.01, 0.3)
    integral = jnp.clip(controller.integral + gain * (controller.integral + LEAST_GAIN) * error, 0, most)
    multipliers = jnp.clip(integral + PROPORTIONAL * (integral + LEAST_GAIN) * error, 0, most)
    total = multipliers.sum(axis=-1, keepdims=True)
    return multipliers * most / jnp.maximum(most, total), Controller(levels, integral)


def _room(limits: Sequence[Limit], bounds: Array) -> Array:
    """Half of the way to the same quantity's other bound, since two margins must not cross."""
    others = [[y.bound for y in limits if y.name == x.name and y.side != x.side] or [jnp.inf] for x in limits]
    return jnp.abs(bounds - jnp.array(others, jnp.float32)[:, 0]) / 2
