"""Signs that a run has failed at its task, however healthy its optimisation looks.

A rule on curves gives (where, step) for each time it fires. A rule on a run's final evaluation gives only where.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from purejaxgdpo.analysis.results import Method
from purejaxgdpo.envs import task_terms

Hits = Iterator[tuple[str, int]]
Entry = Mapping[str, Any]  # A run's in summary.json.
_EPISODES = 30  # In a stretch: enough that luck can't halve their mean.
_FEWEST_STRETCHES = 4


def falls(entry: Entry, method: Method) -> Iterator[str]:
    """A reward as written may pay for a fast gait that falls in the end, so there only an early fall counts."""
    if entry["goal_rate"] is None or not (method.program["robot"] or len(method.objectives) > 1):
        return
    share = entry["fall_rate"] - entry["goal_rate"]
    limit = (method.program["environment"] or {}).get("max_steps", 0)
    if (share >= 0.6 and method.side_terms) or (share >= 0.9 and entry["episode_length"] < 0.25 * limit):
        yield "the robot"


def _is_a_goal(term: str, method: Method) -> bool:
    """Of a term that ends at 0, which may as well be a cost that the robot has learned to avoid."""
    seen = method.curves.reindex(columns=[f"rewards/{term}"]).to_numpy()
    is_the_aim = (seen > 0).any() or task_terms.guess([term]) or method.task_terms == [term]
    return bool(is_the_aim) and not (seen < 0).any()


def _is_unmoved(entry: Entry, term: str, method: Method) -> bool | None:
    """Whether a term is less than a fifth of the way from doing nothing to its best steps. None if it can't tell."""
    mean, peak, idle = entry["rewards_per_step"][term], entry["task"]["peak"][term], entry["task"]["idle"].get(term)
    if mean == 0 and not idle:
        return _is_a_goal(term, method) or None
    if not idle:  # For a cost, doing nothing is then as good as can be.
        return None if peak <= 0 else idle == 0 and mean < 0
    if max(abs(mean - idle), abs(peak - idle)) < 1e-4 * abs(idle):
        return None
    return mean - idle < 0.2 * max(peak - idle, 0.5 * abs(idle))


def stands_still(entry: Entry, method: Method) -> Iterator[str]:
    """Each of the task's terms is judged. In a reward as written, those that sound like it, or else all bonuses."""
    if not entry["task"]["peak"] or len(method.objectives) < 2 or any(falls(entry, method)):
        return
    terms = [term for term in entry["task"]["terms"] if method.weights[term] > 0]
    if named := terms if method.side_terms else task_terms.guess(terms):
        yield from (f"term {term}" for term in named if _is_unmoved(entry, term, method))
        return
    bonuses = {term: _is_unmoved(entry, term, method) for term in terms if entry["task"]["peak"][term] > 0}
    if method.program["robot"] and set(bonuses.values()) - {None} == {True}:
        yield "the robot"


def _stretches(run: pd.DataFrame, method: Method) -> pd.DataFrame:
    """Episodes pooled into stretches: the mean `task`, length, falls and weighted terms, by each one's last step."""
    ended = run.reindex(columns=[*method.returns, "episode_length", "fall_rate", "episodes"]).dropna()
    ended["task"] = method.task_curve(ended)
    for term in method.objectives:
        ended[f"rewards/{term}"] *= method.weights[term]
    stretch = (ended["episodes"].cumsum() - ended["episodes"]).to_numpy() // _EPISODES
    counts = ended["episodes"].groupby(stretch).sum()
    means = ended.mul(ended["episodes"], axis=0).groupby(stretch).sum().div(counts, axis=0)
    return means.set_index(ended.index.to_series().groupby(stretch).max().to_numpy())


def _end(stretches: pd.DataFrame | pd.Series) -> Any:
    return stretches.tail(max(2, len(stretches) // 10)).mean()


def falls_on_purpose(run: pd.DataFrame, method: Method) -> Hits:
    """Episodes shorten and costs shrink with them. Reaching a goal sooner does that too, but it gains something."""
    stretches = _stretches(run, method)
    if len(stretches) < _FEWEST_STRETCHES or len(method.objectives) < 2 or method.has_automatic_sides:
        return
    early = stretches.iloc[: max(1, len(stretches) // 5)]
    first, last = early.loc[early["episode_length"].idxmax()], _end(stretches)
    if last["fall_rate"] < 0.9 or last["episode_length"] > 0.7 * first["episode_length"]:
        return
    before, after = (x[[f"rewards/{term}" for term in method.objectives]] for x in (first, last))
    costs_shrank = after.clip(upper=0).sum() > 0.7 * before.clip(upper=0).sum()
    if (before > 0).any() or (after > 0).any():
        gained_nothing = after.clip(lower=0).sum() < 0.7 * before.clip(lower=0).sum()
    else:  # With costs alone, a constant one is a clock that asks for haste, and a smaller one is progress.
        rates = (after / last["episode_length"]) / (before / first["episode_length"])
        gained_nothing = not ((rates - 1).abs() < 1e-3).any() and rates[before.idxmin()] > 0.9
    if costs_shrank and gained_nothing:
        yield "the robot", stretches.index[stretches["episode_length"] > 0.7 * first["episode_length"]].max()


def no_better(run: pd.DataFrame, method: Method) -> Hits:
    """A named task that is a cost has a worse sum once the robot stays up, so its mean per step counts too."""
    stretches = _stretches(run, method)
    if len(stretches) < _FEWEST_STRETCHES or method.fine_tuned or method.targets:
        return

    def has_gained(curve: pd.Series) -> bool:
        noise = curve.diff().tail(max(2, len(curve) // 2)).abs().median()
        return _end(curve) - curve.iloc[0] > max(2 * noise, 0.02 * abs(curve.iloc[0]))

    sums = stretches["task"]
    if not has_gained(sums) and not (method.side_terms and has_gained(sums / stretches["episode_length"])):
        yield "the task" if method.side_terms else "the return", stretches.index[0]


def task_lost(run: pd.DataFrame, method: Method) -> Hits:
    """The task ends with less than half of what it had gained, both per episode and per step."""
    stretches = _stretches(run, method)
    if len(stretches) < 2 * _FEWEST_STRETCHES or not method.side_terms or method.targets:
        return
    curves = [
        x.rolling(3).mean().dropna() for x in (stretches["task"], stretches["task"] / stretches["episode_length"])
    ]
    lost = [x.max() - _end(x) > max(0.5 * (x.max() - x.iloc[0]), 0.25 * abs(x.max())) for x in curves]
    if all(lost) and curves[1].idxmax() > curves[1].index[0]:
        yield "the task", curves[1].idxmax()
