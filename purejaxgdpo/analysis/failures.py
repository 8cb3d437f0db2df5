"""Signs that a run has failed at its task, however healthy its optimisation looks.

A rule on curves gives (where, step) for each time it fires. A rule on a run's final evaluation gives a `Hit`.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from purejaxgdpo.analysis.results import Method

Hits = Iterator[tuple[str, int]]
Entry = Mapping[str, Any]  # A run's in summary.json.
_EPISODES = 30  # In a stretch: enough that luck can't halve their mean.
_FEWEST_STRETCHES = 4


class Hit(NamedTuple):
    where: str
    figures: str  # What shows it.


def _step_limit(method: Method) -> int:
    return (method.program["environment"] or {}).get("max_steps", 0)


def falls(entry: Entry, method: Method) -> Iterator[Hit]:
    """A reward as written may pay for a fast gait that falls in the end, so there only an early fall counts."""
    if entry["goal_rate"] is None or not (method.program["robot"] or len(method.objectives) > 1):
        return
    share, length = entry["fall_rate"], entry["episode_length"]
    if (share >= 0.6 and method.side_terms) or (share >= 0.9 and length < 0.25 * _step_limit(method)):
        yield Hit("the robot", f"{share:.0%} of them, which last {length:.0f} steps")


def meets_limit_by_falling(entry: Entry, method: Method) -> Iterator[Hit]:
    """A fall late in an episode may have any cause, and does little for a mean per step."""
    is_early = entry["episode_length"] < 0.5 * _step_limit(method)
    if entry["goal_rate"] is not None and entry["fall_rate"] >= 0.6 and is_early:
        figures = f"{entry['fall_rate']:.0%} fall, and they last {entry['episode_length']:.0f} steps"
        yield from (Hit(f"limit {name}", figures) for name, target in entry["targets"].items() if target["met"])


def _has_paid(term: str, method: Method) -> tuple[bool, bool]:
    """Whether it was ever above 0 in training, and whether it was ever below."""
    seen = method.curves.reindex(columns=[f"rewards/{term}"]).to_numpy()
    return bool((seen > 0).any()), bool((seen < 0).any())


def is_unfound(method: Method) -> bool:
    """Whether no term of the task was ever other than 0, so that the side terms were the only guide."""
    return not any(any(_has_paid(term, method)) for term in method.task_terms)


def _sounds_like_an_aim(term: str) -> bool:
    from purejaxgdpo.envs import task_terms  # Late, since reading tables needs no JAX.

    return task_terms.sounds_like_an_aim(term)


def never_pays(entry: Entry, method: Method) -> Iterator[Hit]:
    """A term of a named task that ends at 0. One that was ever below 0 is a cost that is now avoided."""
    for term in entry["task"]["terms"] if method.side_terms else ():
        if method.weights[term] > 0 and entry["rewards"][term] == 0:
            was_bonus, was_cost = _has_paid(term, method)
            if not was_cost and (was_bonus or is_unfound(method) or _sounds_like_an_aim(term)):
                yield Hit(f"term {term}", f"it is 0 in all {entry['episodes']} episodes")


def _is_unmoved(entry: Entry, term: str) -> bool | None:
    """Whether a term is about as it is for a policy that does nothing, though single steps do far better.

    None where the two can't differ.
    """
    mean, peak, idle = entry["rewards_per_step"][term], entry["task"]["peak"][term], entry["task"]["idle"].get(term)
    if not idle or peak - idle < 0.1 * abs(idle):
        return None
    return mean - idle < min(0.25 * abs(idle), 0.5 * (peak - idle))


def _asking_for_action(entry: Entry, method: Method, terms: list[str]) -> list[str]:
    """Those on which doing nothing loses much. It loses little on an upright trunk, which no gait keeps as still."""
    peak, idle = entry["task"]["peak"], entry["task"]["idle"]
    losses = {term: method.weights[term] * (peak[term] - idle[term]) for term in terms if idle.get(term)}
    return [term for term, loss in losses.items() if loss >= 0.1 * max(losses.values())]


def stands_still(entry: Entry, method: Method) -> Iterator[Hit]:
    """Each term of a named task is judged. A reward as written is judged only on a robot, by all of its bonuses."""
    if not entry["task"]["peak"] or len(method.objectives) < 2 or entry["fall_rate"] >= 0.5:
        return
    terms = [term for term in entry["task"]["terms"] if method.weights[term] > 0]
    if not method.side_terms:
        terms = [term for term in terms if entry["task"]["peak"][term] > 0 and method.program["robot"]]
        terms = [] if any(_is_unmoved(entry, term) is False for term in terms) else terms
    for term in (term for term in _asking_for_action(entry, method, terms) if _is_unmoved(entry, term)):
        mean, idle = entry["rewards_per_step"][term], entry["task"]["idle"][term]
        yield Hit(f"term {term}", f"{mean:.3g} per step, where doing nothing gets {idle:.3g}")


def _stretches(run: pd.DataFrame, method: Method) -> pd.DataFrame:
    """Episodes pooled into stretches: the mean `task`, length, falls and weighted terms, by each one's last step."""
    ended = run.reindex(columns=[*method.returns, "episode_length", "fall_rate", "episodes"]).dropna()
    ended["task"] = method.task_curve(ended)
    weights = {f"rewards/{term}": x for term, x in method.weights.items() if term != method.program["remainder"]}
    return _pooled(ended * [weights.get(column, 1.0) for column in ended])


def _pooled(ended: pd.DataFrame) -> pd.DataFrame:
    ended = ended[ended["episodes"] > 0]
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


class Course(NamedTuple):
    """A term's mean per step in training."""

    worst: float
    best: float
    last: float
    best_at: int  # The step.
    noise: float  # How much it usually changes from one stretch to the next.


def course(run: pd.DataFrame, term: str) -> Course | None:
    """None if too few episodes ended. Only stretches of whole episodes can be the best, since a dive earns much."""
    ended = run.reindex(columns=[f"per_step/{term}", "episode_length", "episodes"]).dropna()
    stretches = _pooled(ended)
    if len(stretches) < _FEWEST_STRETCHES:
        return None
    curve, lengths = stretches[f"per_step/{term}"], stretches["episode_length"]
    smooth = curve.rolling(max(2, len(curve) // 10)).mean()
    comparable = smooth[lengths.rolling(max(2, len(curve) // 10)).min() >= 0.5 * _end(lengths)].dropna()
    best_at = comparable.idxmax() if len(comparable) else smooth.index[-1]
    return Course(curve.loc[:best_at].min(), smooth[best_at], smooth.iloc[-1], best_at, curve.diff().abs().median())


def lost_terms(run: pd.DataFrame, method: Method) -> Iterator[tuple[Hit, int]]:
    """Each term of a named task that ends over a quarter of its gain below its own best."""
    for term in method.task_terms if method.side_terms and not method.targets else ():
        found = course(run, term)
        if not found or method.weights[term] <= 0:
            continue
        gain, loss = found.best - found.worst, found.best - found.last
        if min(gain, loss) > max(3 * found.noise, 0.01 * abs(found.best)) and loss > 0.25 * gain:
            yield Hit(f"term {term}", f"{found.last:.3g} per step, after {found.best:.3g} at its best"), found.best_at
