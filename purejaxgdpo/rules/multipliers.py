"""Holding limits: each has a value head after the reward groups', and a multiplier λ that weighs it against them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core import moments
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.rules import gradients, limit_rewards
from purejaxgdpo.rules.limit_rewards import Limit
from purejaxgdpo.rules.rule import Rule
from purejaxgdpo.rules.weightings import Evidence

__all__ = ["holding"]

PROPORTIONAL, INTEGRAL, LEAST_GAIN = 0.5, 30.0, 0.2  # The controller's gains. The integral's is for a whole run.
MARGIN = 0.1  # It aims this many units inside a bound, so that noise leaves it on the right side.
# In shares of the run, τ = max((DEADLINE − progress) / CURVE, LEAST_TIME).
DEADLINE, CURVE, LEAST_TIME = 0.8, 1.5, 0.03
FIRST_PULL, MOST_PULL = 0.2, 20.0  # The most that all λ may add up to: at the start, and from the deadline on.
_DECAY = 0.9


class HoldingState(NamedTuple):
    weighting: Any
    levels: Moments  # Of each limited quantity, for its spread.
    integral: Array


def steer(
    limits: Sequence[Limit], past: Moments, integral: Array, now: Moments, progress: Array, pace: ArrayLike
) -> tuple[Array, Moments, Array]:
    """One step of a PI controller for each limit (Stooke et al., arXiv 2007.03964): λ, and the next `past` and I.

        e = (s + τ · ds/dt) / max(unit, s), clipped to ±1, where s is how far the quantity falls short of the aim
        I ← clip(I + gain · (I + 0.2) · e, 0, most)
        λ = clip(I + 0.5 · (I + 0.2) · e, 0, most)

    A flailing robot breaks most limits, and would meet them at once by standing still. So e only asks a shortfall to
    close within the time τ, which shrinks as the deadline nears. The unit is the bound's size, kept between 0.1 and 1
    deviations of the quantity. A slack limit has λ = 0. The last axis of the arrays is that of the limits.
    """
    signs, bounds = jnp.array([x.sign for x in limits]), jnp.array([x.bound for x in limits], jnp.float32)
    others = [[y.bound for y in limits if y.name == x.name and y.side != x.side] or [jnp.inf] for x in limits]
    room = jnp.abs(bounds - jnp.array(others, jnp.float32)[:, 0]) / 2  # Two margins must not cross.

    past = moments.fold(past, now, _DECAY)
    unit = jnp.clip(jnp.abs(bounds), 0.1 * past.std, past.std)
    aim = bounds + signs * jnp.minimum(MARGIN * unit, room)
    shortfall, latest = signs * (aim - past.mean), signs * (aim - now.mean)
    time_to_close = jnp.maximum((DEADLINE - progress) / CURVE, LEAST_TIME)
    lag = pace * _DECAY / (1 - _DECAY)  # Of the moving average.
    expected = shortfall + (latest - shortfall) * jnp.maximum(time_to_close / lag, 1.0)
    unit = jnp.maximum(unit, shortfall)
    error = jnp.clip(moments.divide(expected, unit), -1, 1)
    error *= (now.weight > 0) * (progress >= 0)

    most = FIRST_PULL * (MOST_PULL / FIRST_PULL) ** jnp.clip(progress / DEADLINE, 0, 1)
    gain = jnp.clip(INTEGRAL * pace, 0.01, 0.3)
    integral = jnp.clip(integral + gain * (integral + LEAST_GAIN) * error, 0, most)
    multipliers = jnp.clip(integral + PROPORTIONAL * (integral + LEAST_GAIN) * error, 0, most)
    return multipliers * most / jnp.maximum(most, multipliers.sum(axis=-1, keepdims=True)), past, integral


def holding(limits: Sequence[Limit], weighting: Rule) -> Rule:
    """`weighting` for the reward groups. A limit's gradient is λ times as long as that of all groups together."""
    if not limits:
        return weighting
    count = len(limits)

    def init(heads: int) -> HoldingState:
        return HoldingState(weighting.init(heads), moments.empty(count), jnp.zeros(count, jnp.float32))

    def update(state: HoldingState, weights: Array, evidence: Evidence) -> tuple[Array, HoldingState]:
        weights, inner = weighting.update(state.weighting, weights.at[-count:].set(0.0), evidence)
        measured = [moments.measure(*limit_rewards.quantity(limit, evidence.steps)) for limit in limits]
        now, clock = jax.tree.map(lambda *parts: jnp.stack(parts), *measured), evidence.clock
        multipliers, levels, integral = steer(limits, state.levels, state.integral, now, clock.planned, clock.pace)

        lengths, reward_length = jnp.sqrt(jnp.diag(evidence.gram))[-count:], gradients.length(weights, evidence.gram)
        pulls = multipliers * evidence.hearing.speaking[-count:] * jnp.where(reward_length > 0, reward_length, lengths)
        held = weights.at[-count:].set(moments.divide(pulls, lengths))

        # The size of all weights together stays as it was.
        before, after = evidence.size(weights), evidence.size(held)
        return jnp.where(before > 0, held * moments.divide(before, after), held), HoldingState(inner, levels, integral)

    return Rule(init, update)
