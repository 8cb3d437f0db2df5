"""How much each reward group counts in the loss.

`update(state, weights, evidence)` takes the configured weights, which are 0 for a silent group, and gives those to use.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core import moments
from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.rewards import RewardGroups
from purejaxgdpo.rules.rule import Rule, stateless

__all__ = ["AdaptiveState", "AutoState", "ConstrainedState", "Evidence", "adaptive", "auto", "constrained", "fixed"]


class Evidence(NamedTuple):
    """What a batch showed. Up to `pays`, all but `progress` have an entry for each group."""

    speaking: Array
    fresh: Array  # Its statistics have just started over.
    scale: Array  # What divided its advantage, in the reward's units.
    strength: Array  # The mean of |Â_g|.
    episode_return: Array  # The mean over the episodes that ended; NaN if none did.
    progress: Array  # From 0 to 1 over the run, and negative in the warm-up.
    deviation: Array | float = 1.0  # Of Â_g in this batch. It is 1 when σ_g is up to date.
    pays: Array | bool = True  # Its reward was above 0 on some step.
    levels: Sequence[Moments] = ()  # Of each limited quantity.
    gram: Array | None = None  # [G, G]: the inner products of the groups' gradients, if there are side terms or limits.
    ramp: Array | float = 1.0  # From 0 to 1: how much of their pull the side terms have earned.
    pace: Array | float = 1.0  # How far `progress` moves in an update.


def fixed() -> Rule:
    return stateless(lambda weights, evidence: weights)


class AutoState(NamedTuple):
    has_paid: Array


def auto(floor: float = 0.1, first_costs: float = 0.2, fade: float = 0.5) -> Rule:
    """The weights inside the task: the reward's own ratios, w_g ∝ σ_g, with two changes.

    A group quieter than `floor` times the loudest is raised to that; more than two such groups share twice the floor.
    Costs, the groups that have never paid, start with at most `first_costs` of the others' weight between them, and
    rise to their full weight over the first `fade` of the run. Together they give the batch's advantage a
    deviation of about 1, as PPO's has.
    """

    def update(state: AutoState, weights: Array, evidence: Evidence) -> tuple[Array, AutoState]:
        loudness = weights * evidence.scale
        shares = moments.divide(loudness, loudness.max())
        quiet = (shares > 0) & (shares < floor)
        shares = jnp.where(quiet, jnp.maximum(shares, 2 * floor / jnp.maximum(2, quiet.sum())), shares)

        has_paid = state.has_paid | evidence.pays
        gains, costs = jnp.sum(shares * has_paid), jnp.sum(shares * ~has_paid)
        first = jnp.where(gains > 0, jnp.minimum(1.0, moments.divide(first_costs * gains, costs)), 1.0)
        shares *= jnp.where(has_paid, 1.0, first + (1 - first) * jnp.clip(evidence.progress / fade, 0, 1))
        return moments.divide(shares, jnp.linalg.norm(shares * evidence.deviation)), AutoState(has_paid)

    return Rule(lambda groups: AutoState(jnp.zeros(groups, bool)), update)


class AdaptiveState(NamedTuple):
    strengths: Moments


def adaptive(temperature: ArrayLike, decay: ArrayLike) -> Rule:
    """w_g ∝ weight_g · softmax(−s_g / temperature), with the sum kept.

    s_g is a moving average of the group's strength. It is low for a sparse or fading group, which so gains weight.
    """

    def update(state: AdaptiveState, weights: Array, evidence: Evidence) -> tuple[Array, AdaptiveState]:
        now = Moments(evidence.strength, jnp.zeros_like(weights), evidence.speaking.astype(jnp.float32))
        strengths = moments.fold(moments.forget(state.strengths, evidence.fresh), now, decay)
        tilted = weights * jax.nn.softmax(-strengths.mean / temperature, where=weights > 0)
        return moments.divide(tilted * weights.sum(), tilted.sum()), AdaptiveState(strengths)

    return Rule(lambda groups: AdaptiveState(moments.empty(groups)), update)


class ConstrainedState(NamedTuple):
    multipliers: Array


def constrained(
    groups: RewardGroups,
    primary: str | None,
    first_multipliers: Mapping[str, ArrayLike],
    bounds: Mapping[str, ArrayLike],
    rate: ArrayLike,
) -> Rule:
    """(L_primary + Σ λ_g L_g) / (1 + Σ λ_g), where dual ascent holds a group's episode return J_g above its bound b_g:

        λ_g ← max(0, λ_g + rate · (b_g − J_g) / max(|b_g|, |J_g|))

    A group with no bound keeps its first λ_g.
    """
    if primary is None:
        raise InputError(f"weighting = 'constrained' needs a primary group, one of: {', '.join(groups.names)}.")
    if match(primary, groups.names, "reward group") in [match(name, groups.names, "reward group") for name in bounds]:
        raise InputError(f"The primary group {primary!r} is maximised, so it can't also be in bounds.")
    is_primary, least = groups.vector({primary: 1.0}, 0.0), groups.vector(bounds, jnp.nan)

    def update(state: ConstrainedState, weights: Array, evidence: Evidence) -> tuple[Array, ConstrainedState]:
        known = ~jnp.isnan(least) & ~jnp.isnan(evidence.episode_return) & (evidence.progress >= 0)
        bound, achieved = (jnp.where(known, x, 0.0) for x in (least, evidence.episode_return))
        shortfall = moments.divide(bound - achieved, jnp.maximum(jnp.abs(bound), jnp.abs(achieved)))
        multipliers = jnp.maximum(0.0, state.multipliers + rate * shortfall)
        shares = jnp.where(is_primary, 1.0, multipliers)
        return shares / shares.sum() * evidence.speaking, ConstrainedState(multipliers)

    return Rule(lambda _: ConstrainedState(groups.vector(first_multipliers, 1.0)), update)
