"""How much each reward group counts in the loss.

`update(state, weights, evidence)` takes the configured weights, which are 0 for a silent group, and gives those to use.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core import moments, networks
from purejaxgdpo.core.budget import Clock
from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.returns import Estimates
from purejaxgdpo.core.rewards import RewardGroups
from purejaxgdpo.rules import gradients
from purejaxgdpo.rules.falls import Falls
from purejaxgdpo.rules.rule import Rule, stateless
from purejaxgdpo.rules.silence import Hearing

__all__ = ["Evidence", "adaptive", "constrained", "fixed", "own_ratios"]


class Evidence(NamedTuple):
    """What a batch showed. The last axis of each array is that of the groups."""

    groups: RewardGroups
    steps: Any  # Its transitions.
    clock: Clock
    estimates: Estimates
    hearing: Hearing
    falls: Falls
    advantages: Any = None  # Â_g. This and all below are None until the step that finds them.
    stats: Any = None  # μ_g and σ_g, as they were used.
    scale: Any = None  # What divided A_g, in the reward's units. 0 for a silent group.
    fresh: Any = None  # Its statistics have just started over.
    gram: Any = None  # [G, G]: the inner products of the groups' gradients, if there are side groups or limits.
    weights: Any = None  # w_g.

    @property
    def deviation(self) -> Array:
        """Of Â_g in this batch. It is 1 when σ_g is up to date."""
        return moments.divide(self.estimates.advantage_stats.std, self.scale)

    @property
    def strength(self) -> Array:
        return moments.mean(jnp.abs(self.advantages), self.steps.valid)

    def size(self, weights: Array) -> Array:
        """The deviation of the weighted advantages' sum, if they were independent."""
        return jnp.linalg.norm(weights * self.deviation)

    def metrics(self, return_stats: Moments, clip_fraction: Array) -> dict[str, Array]:
        """Each group's, and the pull of the side groups together."""
        overall, spread = {}, return_stats.mean + self.estimates.return_stats.std
        per_head = self.estimates.metrics(self.steps.valid) | {
            "clip_fraction": clip_fraction,
            "advantage_abs": self.strength,
            "advantage_std": self.deviation,
            "return_std": networks.value_targets(spread, return_stats),
            "mu": self.stats.mean,
            "sigma": self.stats.std,
            "weight": self.weights,
            "silent": 1.0 - self.hearing.speaking,
            "reestimated": 1.0 * self.hearing.stale,
        }
        if self.gram is not None:
            of_task = gradients.length(self.weights * self.groups.is_task, self.gram)
            of_sides = gradients.length(self.weights * self.groups.is_side, self.gram)
            per_head["pull"] = moments.divide(self.weights * jnp.sqrt(jnp.diag(self.gram)), of_task)
            with_task = self.gram @ (self.weights * self.groups.is_task)
            per_head["agreement"] = moments.divide(with_task, jnp.sqrt(jnp.diag(self.gram)) * of_task)
            overall["side_pull"] = moments.divide(of_sides, of_task)
        return overall | self.groups.label(per_head)


def fixed() -> Rule:
    return stateless(lambda weights, evidence: weights)


class RatiosState(NamedTuple):
    has_paid: Array


def own_ratios(floor: float = 0.1, first_costs: float = 0.2, fade: float = 0.5) -> Rule:
    """The weights inside the task: the reward's own ratios, w_g ∝ σ_g, with two changes.

    A group quieter than `floor` times the loudest is raised to that; more than two such groups share twice the floor.
    Costs, the groups that have never paid, start with at most `first_costs` of the others' weight between them, and
    rise to their full weight over the first `fade` of the run. Together they give the batch's advantage a
    deviation of about 1, as PPO's has.
    """

    def update(state: RatiosState, weights: Array, evidence: Evidence) -> tuple[Array, RatiosState]:
        loudness = weights * evidence.scale
        shares = moments.divide(loudness, loudness.max())
        quiet = (shares > 0) & (shares < floor)
        shares = jnp.where(quiet, jnp.maximum(shares, 2 * floor / jnp.maximum(2, quiet.sum())), shares)

        has_paid = state.has_paid | evidence.hearing.pays
        gains, costs = jnp.sum(shares * has_paid), jnp.sum(shares * ~has_paid)
        first = jnp.where(gains > 0, jnp.minimum(1.0, moments.divide(first_costs * gains, costs)), 1.0)
        shares *= jnp.where(has_paid, 1.0, first + (1 - first) * jnp.clip(evidence.clock.planned / fade, 0, 1))

        # A steady bonus and no fall leave nothing to learn. At full size, the critic's error would undo it all.
        is_solved = jnp.all((weights == 0) | (evidence.hearing.pays & ~evidence.hearing.heard))
        is_solved &= evidence.gram is None  # Side groups and limits pull only as hard as the task does.
        size = jnp.maximum(evidence.size(shares), is_solved * jnp.linalg.norm(shares))
        return moments.divide(shares, size), RatiosState(has_paid)

    return Rule(lambda groups: RatiosState(jnp.zeros(groups, bool)), update)


class AdaptiveState(NamedTuple):
    strengths: Moments


def adaptive(temperature: ArrayLike, decay: ArrayLike) -> Rule:
    """w_g ∝ weight_g · softmax(−s_g / temperature), with the sum kept.

    s_g is a moving average of the group's strength. It is low for a sparse or fading group, which so gains weight.
    """

    def update(state: AdaptiveState, weights: Array, evidence: Evidence) -> tuple[Array, AdaptiveState]:
        now = Moments(evidence.strength, jnp.zeros_like(weights), evidence.hearing.speaking.astype(jnp.float32))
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
        steps = evidence.steps
        known = ~jnp.isnan(least) & (moments.mean(steps.finished, steps.valid) > 0) & ~evidence.clock.warming_up
        returns = groups.rewards(moments.mean(steps.totals[..., :-1], steps.finished))
        bound, achieved = (jnp.where(known, x, 0.0) for x in (least, returns))
        shortfall = moments.divide(bound - achieved, jnp.maximum(jnp.abs(bound), jnp.abs(achieved)))
        multipliers = jnp.maximum(0.0, state.multipliers + rate * shortfall)
        shares = jnp.where(is_primary, 1.0, multipliers)
        return shares / shares.sum() * evidence.hearing.speaking, ConstrainedState(multipliers)

    return Rule(lambda _: ConstrainedState(groups.vector(first_multipliers, 1.0)), update)
