"""Choosing the point of a front that does one thing best within limits, and confirming it on fresh episodes."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from purejaxgdpo.analysis.fronts import measuring
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.lagrangian import Limit
from purejaxgdpo.envs import Env, limits
from purejaxgdpo.runner.evaluation.under_preferences import Explorer

CONFIRMING_EPISODES = 128
_CONFIRMED_AT_ONCE = 8


def aim_column(env: Env, typed: str, flag: str) -> str:
    """A term alone means its sum over an episode, which is what training maximises."""
    if column := limits.whole_episode_column(env, typed):
        return column
    name, column = limits.quantity(env, typed, flag)
    return f"rewards/{name}" if name in env.terms and column != typed else column


def _shortfalls(results: pd.DataFrame, bounds: Sequence[Limit]) -> pd.Series:
    """0 for a point within every limit. Otherwise how far outside, in shares of each quantity's range."""
    total = pd.Series(np.where(results["return"].isna(), np.inf, 0.0), results.index)
    for limit in bounds:
        values = results[limit.column]
        total += (limit.sign * (limit.bound - values)).clip(lower=0).fillna(np.inf) / (values.max() - values.min() or 1)
        total[results.get(f"infinite/{limit.column}", 0 * values) > 0] = np.inf
    return total.fillna(np.inf)


def _notice_meant_sums(results: pd.DataFrame, bounds: Sequence[Limit]) -> None:
    for limit in (x for x in bounds if x.column == f"per_step/{x.name}"):
        per_step, summed = (results[x] >= limit.bound for x in (limit.column, f"rewards/{limit.name}"))
        if per_step.nunique() == 1 and summed.nunique() == 2:
            notice = (
                f"The limit on {limit.name} is on its mean per step. For an episode's sum, limit rewards/{limit.name}."
            )
            warnings.warn(notice, stacklevel=2)


def pick(
    explorer: Explorer,
    number: int,
    aim: tuple[str, str],
    at_most: Mapping[str, float],
    at_least: Mapping[str, float],
    count: int | None = None,
    episodes: int = CONFIRMING_EPISODES,
    greedy: bool = True,
) -> dict[str, Any]:
    """`aim` is ("maximize" or "minimize", a name). Where nothing fits, the answer is the nearest point."""
    run, space = explorer.run(number)
    column, bounds = aim_column(run.env, aim[1], f"--{aim[0]}"), limits.of_episodes(run.env, at_most, at_least)
    shares = measuring.spread(space, count)
    survey = explorer.play(number, shares, measuring.EPISODES, greedy)
    if survey[column].isna().all():
        raise InputError(f"No episode gave a value of {column}, under any preference.")
    _notice_meant_sums(survey, bounds)

    # The best of many noisy points was probably lucky, so only other episodes may judge it.
    cost = survey[column] * (-1 if aim[0] == "maximize" else 1)
    ranked = pd.DataFrame({"shortfall": _shortfalls(survey, bounds), "cost": cost}).sort_values(["shortfall", "cost"])
    confirmed = []
    for first in range(0, max(1, (ranked["shortfall"] == 0).sum()), _CONFIRMED_AT_ONCE):
        rows = np.resize(ranked.index[first : first + _CONFIRMED_AT_ONCE], _CONFIRMED_AT_ONCE)
        confirmed.append(explorer.play(number, shares[rows], episodes, greedy, stream=1).set_index(rows))
        if (_shortfalls(confirmed[-1], bounds) == 0).any():
            break
    fresh = pd.concat(confirmed)
    misses = _shortfalls(fresh, bounds).to_numpy()
    row, results = fresh.index[misses.argmin()], fresh.iloc[misses.argmin()]
    known = {name: None if pd.isna(value) else value for name, value in results.to_dict().items()}
    return {
        **run.identity(),
        "fits": bool(misses.min() == 0),
        aim[0]: {"name": column, "value": known[column]},
        "targets": limits.verdicts(tuple(bounds), known),
        "episodes": episodes,
        **measuring.point(run, space, shares[row], results),
    }
