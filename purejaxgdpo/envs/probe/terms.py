"""An adapter's terms: as its run has stored them, as the user names them, or as they are found."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from purejaxgdpo.core.errors import match_keys
from purejaxgdpo.core.rewards import RESIDUAL
from purejaxgdpo.envs import task_terms
from purejaxgdpo.envs.adapters import logs
from purejaxgdpo.envs.options import Options
from purejaxgdpo.envs.probe import fitting, formula
from purejaxgdpo.envs.probe.formula import Formula
from purejaxgdpo.envs.probe.reading import Read, Reading, layer_of
from purejaxgdpo.envs.probe.trial import Samples
from purejaxgdpo.envs.protocol import Env


def stored_reading(options: Options) -> Reading | None:
    stored = options.stored and options.stored["reading"]
    return Reading(**stored) if stored else None


def read_by_formula(env: Env, options: Options) -> Env:
    """For Playground's own tasks, whose formulas say it all. So they load without compiling any physics."""
    return Read(env, stored_reading(options) or terms_of(env, None, options))


def terms_of(env: Any, samples: Samples | None, options: Options) -> Reading:
    reading = _found(env, formula.trace(env, shared=True), samples, options)
    return reading if options.stored else reading.with_free_names()


def _found(env: Any, traced: Formula, samples: Samples | None, options: Options) -> Reading:
    names = [name for name in (*env.terms, *env.metric_names) if name not in logs.DOUBTFUL_MARKS]
    dt = float(env.source.dt) if hasattr(env.source, "mjx_model") and hasattr(env.source, "dt") else 1.0
    if options.terms is None and env.declares_terms:
        return Reading(dict.fromkeys(env.terms, 1.0))
    if options.stored and options.as_is:
        return _of_stored_terms(env, options.stored["terms"], samples, dt)
    if options.terms is None:
        candidates = {name: traced.logged[name] for name in names if name not in env.only_metrics}
        return fitting.fit(traced.reward, candidates, env.terms, samples, dt)
    if not (named := _named(options.terms, names)):
        return Reading()
    found = fitting.fit(traced.reward, {name: traced.logged[name] for name in named}, named, samples, dt)
    factors = {name: found.factors.get(name, 1.0) if factor is None else factor for name, factor in named.items()}
    if factors.keys() == found.factors.keys() and np.allclose(list(factors.values()), list(found.factors.values())):
        return found
    if found.clip or (not found.factors and len(named) > 1):
        return Reading(factors, unrelated=True)
    return Reading(factors, residual=True)


def _named(terms: Mapping[str, float | None], logged: list[str]) -> dict[str, float | None]:
    """A log may be named with or without its prefix."""
    spellings = {logs.term_name(name): name for name in reversed(logged)} | {name: name for name in logged}
    return {spellings[name]: factor for name, factor in match_keys(terms, spellings, "logged scalar").items()}


def _of_stored_terms(env: Env, terms: Mapping[str, float], samples: Samples | None, dt: float) -> Reading:
    """For a run that stored no factors, and gave all terms one: 1 or dt, whichever missed the reward less often."""
    offered = {logs.term_name(name): name for name in env.terms} | {name: name for name in env.terms}
    names = [offered[term] for term in terms if term in offered]

    def misses(factor: float) -> int:
        if samples is None:
            return 0
        parts = factor * np.array([samples.logged[name] for name in names])
        return np.sum(np.abs(samples.reward - parts.sum(axis=0)) > fitting.TOLERANCE * np.abs(parts).sum(axis=0))

    return Reading(dict.fromkeys(names, min(dt, 1.0, key=misses)), RESIDUAL in terms)


def with_named_terms(env: Env, options: Options) -> Env:
    """The option `terms`, for an environment that declares its own."""
    if options.terms is None or layer_of(env):
        return env
    named = _named(options.terms, [*env.terms, *env.metric_names])
    factors = {name: env.reward_weights.get(name, 1.0) if x is None else x for name, x in named.items()}
    read = Read(env, Reading(factors, residual=factors != dict(env.reward_weights)).with_free_names(), keep_names=True)
    read.task = task_terms.matching(task_terms.declared(env), read.terms)
    return read


def announce(reading: Reading, env: Env, file: str, options: Options) -> None:
    if reading.residual and not reading.dormant:
        notice = f"the terms don't sum to the reward, so the rest is the term {reading.rest!r}."
    elif env.terms and not reading.factors and options.terms is None:
        notice = (
            f"the reward is no sum of {', '.join(env.terms)}, so it stays one term. The option `terms` names others."
        )
    else:
        return
    warnings.warn(f"{file}: {notice}", stacklevel=2)


def report_missed(env: Env, means: Mapping[str, ArrayLike]) -> None:
    """Takes results under the names of metrics.csv."""
    if (
        (read := layer_of(env))
        and read.reading.dormant
        and np.any(np.abs(means.get(f"rewards/{read.reading.rest}", 0)) > 0)
    ):
        warnings.warn(
            f"The reward has a part that none of its logged terms holds. It is trained on as {read.reading.rest!r}. "
            "Log it, and it gets a name of its own.",
            stacklevel=1,
        )
