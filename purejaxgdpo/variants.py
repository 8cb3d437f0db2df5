"""GDPO's ablations and finer settings, as a short fork of gdpo.py. With its defaults, it trains as that file does.

`train gdpo` takes this file when one of its settings is named. From Python, use it in place of `gdpo`.
"""

import warnings
from dataclasses import field, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.algorithms.gdpo import State, policy
from purejaxgdpo.core import budget, configs, moments, training
from purejaxgdpo.core.contract import Metrics, Train
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.minibatches import Samples
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.settings import Count, Fraction, NonNegative, Positive
from purejaxgdpo.envs import Env
from purejaxgdpo.rules import Rule, multipliers, silence, weightings
from purejaxgdpo.rules.weightings import Evidence

__all__ = ["Config", "State", "init", "make_train", "policy", "update"]

PRESETS = "gdpo"


@configs.pytree
class Config(gdpo.Config):
    weighting: Literal["auto", "fixed", "adaptive", "constrained"] = "auto"  # How w_g is set.
    value_decay: Fraction = 0.99  # Weight of the past in the statistics that normalise the returns.
    final_std: Positive | None = gdpo.FINAL_STD  # Where side groups lead the action noise. None: it is learned.
    normalization: Literal["per_group", "shared", "none"] = "per_group"  # What divides each group's advantage.
    fold_after_update: bool = False  # Normalise a batch by the statistics from before it.
    combination: Literal["clip_then_sum", "sum_then_clip"] = "clip_then_sum"  # A clip per group, or one for all.
    temperature: Positive = 0.5  # Adaptive: the lower, the more a weak group is strengthened.
    primary: str | None = None  # Constrained: the group to maximise. The others' group_weights are their first λ_g.
    bounds: dict[str, float] = field(default_factory=dict)  # Constrained: least episode returns. Others keep λ_g.
    dual_rate: NonNegative = 0.05  # Constrained: step size of λ_g.
    silence_updates: Count = 20  # A group falls silent after this many updates without a signal.
    mute_silent_groups: bool = True  # False lets their critic error act.
    drift_ratio: Positive | None = 3.0  # Re-estimate when a batch's deviation is off by this factor. None: never.
    reestimate: bool = True  # When starting from another run's weights, drop its reward statistics.


def make_weighting(config: Config, groups: Any) -> Rule:
    if config.weighting == "constrained":
        rule = weightings.constrained(groups, config.primary, config.group_weights, config.bounds, config.dual_rate)
    elif config.weighting == "adaptive":
        rule = weightings.adaptive(config.temperature, gdpo.decay(config))
    else:
        return gdpo.make_weighting(config, groups)
    return multipliers.holding(groups.limits, rule)


def check(config: Config, env: Env) -> None:
    gdpo.check(config, env)
    make_weighting(config, gdpo.make_groups(config, env))  # It checks its settings.
    if config.weighting != "constrained" and (config.primary is not None or config.bounds):
        raise InputError("primary and bounds take effect only with weighting = 'constrained'. Set that too.")
    if config.normalization != "per_group" and (config.at_most or config.at_least):
        raise InputError("at_most and at_least need normalization = 'per_group'.")
    if config.normalization != "per_group" and config.weighting == "auto":
        notice = "Automatic weights undo any normalization. To see its effect, set weighting = 'fixed'."
        warnings.warn(notice, stacklevel=2)


def init(config: Config, env: Env, key: Array) -> State:
    state, groups = gdpo.init(replace(config, weighting="fixed"), env, key), gdpo.make_groups(config, env)
    return state._replace(rules=state.rules | {"weighting": make_weighting(config, groups).init(len(groups.names))})


def renormalize(config: Config, state: State, past: Moments, evidence: Evidence) -> Evidence:
    """Â_g by the `past` statistics, by one scale that keeps the reward's own ratios, or by none."""
    stats = moments.select(config.fold_after_update & (past.weight > 0), past, evidence.stats)
    center = evidence.estimates.advantage_stats.mean if config.weighting == "auto" else stats.mean
    scale = (stats.std + 1e-6 * state.return_stats.magnitude) * evidence.hearing.speaking
    if config.normalization == "shared":
        scale = jnp.linalg.norm(scale) * (scale > 0)
    elif config.normalization == "none":
        center, scale = jnp.zeros_like(center), 1.0 * (scale > 0)
    advantages = moments.divide(evidence.estimates.advantages - center, scale)
    return evidence._replace(advantages=advantages, stats=stats, scale=scale)


def actor_loss(actor: Any, config: Config, env: Env, samples: Samples) -> tuple[Array, Metrics]:
    if config.combination == "clip_then_sum":
        return gdpo.actor_loss(actor, config, env, samples)
    summed = samples._replace(advantages=samples.advantages.sum(axis=1, keepdims=True))
    return gdpo.actor_loss(actor, config, env, summed)[0], gdpo.actor_loss(actor, config, env, samples)[1]


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    rollout_key, shuffle_key = jax.random.split(key)
    clock = budget.clock(config, env, iteration)
    listener = silence.Listener(config.silence_updates, config.mute_silent_groups, config.drift_ratio)
    state, steps = gdpo.roll_out(config, env, state, rollout_key)
    state, evidence = gdpo.estimate(config, env, state, steps, clock, listener)
    before = gdpo.rescale_critic(state, evidence.estimates, clock, config.value_decay)
    state, evidence = gdpo.normalize(config, before, evidence)
    evidence = renormalize(config, state, before.advantage_stats, evidence)
    state, evidence = gdpo.weigh(config, env, state, evidence, make_weighting(config, evidence.groups))
    state, losses = gdpo.learn(config, env, state, evidence, shuffle_key, actor_loss, config.final_std)
    return state, gdpo.report(env, state, evidence, losses)


def make_train(config: Config, env: Env) -> Train:
    """As `gdpo.make_train`."""
    return training.train_function(config, env, init, update, check)
