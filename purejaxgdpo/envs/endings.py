"""Telling a goal from a fall. A step reports both as a termination, and a time limit as a truncation."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core import rewards
from purejaxgdpo.core.errors import match
from purejaxgdpo.envs import task_terms
from purejaxgdpo.envs.protocol import Env

FALLS, GOALS = "falls", "goals"
_USUAL_LABELS = ("success", "is_success")


def label(env: Env) -> str | None:
    """`FALLS`, `GOALS`, or the term or metric that marks a goal. None if the environment doesn't say."""
    if not isinstance(env.endings, str):
        return next((name for name in _USUAL_LABELS if name in (*env.metric_names, *env.terms)), None)
    choices = dict.fromkeys((FALLS, GOALS, *env.metric_names, *env.terms))
    return match(env.endings, choices, "endings value")


def is_goal(env: Env, terms: Array, metrics: Array, earlier_sums: Array, length: Array) -> Array:
    """Whether a termination at this step would be a goal. `earlier_sums` are the terms' sums before it.

    With no label, the only evidence is a bonus of the task that is paid now, and at no earlier step of the episode.
    """
    name = label(env)
    if name in (FALLS, GOALS):
        return jnp.array(name == GOALS)
    if name in env.metric_names:
        return metrics[env.metric_names.index(name)] > 0
    if name is not None:
        return terms[env.terms.index(name)] > 0
    is_bonus = np.array(list(env.reward_weights.values())) * terms > 0
    return (length > 1) & jnp.any(_may_pay_for_a_goal(env) & is_bonus & (earlier_sums == 0))


def _may_pay_for_a_goal(env: Env) -> np.ndarray:
    patterns = task_terms.declared(env) or task_terms.AS_WRITTEN
    named = [term for pattern in patterns for term in rewards.matches(pattern, env.terms)]
    return np.array([term in named and term != env.remainder_term for term in env.terms])
