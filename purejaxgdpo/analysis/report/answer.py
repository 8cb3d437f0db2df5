"""What a report opens with: which method did the task best and whether limits were met, and then the side terms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from purejaxgdpo.analysis import ranking, statistics
from purejaxgdpo.analysis.files import shown
from purejaxgdpo.analysis.ranking import Yardstick
from purejaxgdpo.analysis.results import Method
from purejaxgdpo.analysis.statistics import FEWEST_SEEDS, Estimate
from purejaxgdpo.runner.storage.folder import bounds_text

_MOST_NAMED = 3
_OPPOSED = -0.05  # A cosine.


def sentences(methods: Sequence[Method], measure: Yardstick, unequal: Sequence[str]) -> str:
    """`unequal` names what differs between the methods and makes their task or their chances differ."""
    order = ranking.ranked(methods, measure)
    return f"{_winner([x for x in order if len(measure.scores(x))], measure, unequal)} {_limits(order)}"


def _winner(order: Sequence[Method], measure: Yardstick, unequal: Sequence[str]) -> str:
    if not order:
        return "No run has a result yet."
    best, score = order[0], f"a {measure.title} of {shown(measure.estimate(order[0]).value)}"
    so_far = " so far" * any(not method.finished for method in order)
    lost = f", although {best.diverged} of its seeds diverged" * bool(best.diverged)
    if len(order) == 1:
        return f"{best.label} has {score}{so_far}{lost}, and there is no other method to compare it with."
    gap = statistics.difference(*(measure.scores(method).to_numpy() for method in order[:2]))
    if np.isnan(gap.low):
        noise = f"but it takes {FEWEST_SEEDS} seeds of each to tell that from the seeds' noise"
    else:
        noise = "and that is beyond the seeds' noise" if gap.low > 0 else "but that is within the seeds' noise"
    against = f"against {shown(measure.estimate(order[1]).value)} for {order[1].label}"
    caveat = f" (the methods also differ in {_listed(unequal)})" * bool(unequal)
    return f"{best.label} did the task best{so_far}{lost}, with {score} {against}, {noise}{caveat}."


def _limits(order: Sequence[Method]) -> str:
    verdicts: dict[str, list[tuple[str, int, int]]] = {}
    for method in order:
        for name, targets in method.targets.items():
            counts = sum(target["met"] for target in targets), len(targets)
            verdicts.setdefault(f"{name} {bounds_text(targets[0])}", []).append((method.label, *counts))
    if not verdicts:
        is_pending = any(x.config.get(side) for x in order if x.is_trained for side in ("at_most", "at_least"))
        return "The limits are judged when training ends." if is_pending else "No limit was set."
    clauses = []
    for limit, own in verdicts.items():
        missed = [f"{label} in {seeds - met} of {seeds} seeds" for label, met, seeds in own if met < seeds]
        everyone = f"met by every seed of {_listed([label for label, _, _ in own])}"
        clauses.append(f"{limit} was {f'missed by {_listed(missed)}' if missed else everyone}")
    return f"The limit {'; the limit '.join(clauses)}."


def _listed(words: Sequence[str], most: int = _MOST_NAMED) -> str:
    words = [*words[:most], f"{len(words) - most} more"] if len(words) > most + 1 else words
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def costs(methods: Sequence[Method], trained: Sequence[Method]) -> list[dict[str, Any]]:
    """A row for each side term that paid or charged anything, and a column for each method."""
    rows = []
    for term in next((method.side_terms for method in trained if method.side_terms), ()):
        own = {x.label: x.measured.get(f"per_step/{term}", pd.Series(dtype=float)).dropna() for x in methods}
        if any(scores.any() for scores in own.values()):
            rows.append({"side term": term} | {x: statistics.interquartile_mean(own[x].to_numpy()) for x in own})
    return rows


def pulls(method: Method) -> list[dict[str, Any]]:
    """Of the side groups whose gradients were measured. Those that oppose the task most come first."""
    rows = []
    for group, terms in method.program["value_heads"].items():
        pull, agreement = (method.curves.get(f"groups/{group}/{name}") for name in ("pull", "agreement"))
        if agreement is not None and pull.any() and not set(terms) & set(method.task_terms):
            columns = {"pull": pull, "agreement": agreement, "share undone": -pull * agreement}
            estimates = {title: statistics.interquartile_mean(_late(x).to_numpy()) for title, x in columns.items()}
            rows.append({"side term": group} | {x: Estimate(*np.round(estimates[x], 3).tolist()) for x in estimates})
    return sorted(rows, key=lambda row: row["agreement"].value)


def _late(curve: pd.Series) -> pd.Series:
    """Each run's mean over the second half of its training."""
    steps = curve.index.get_level_values("env_steps")
    return curve[steps >= steps.max() / 2].groupby("run").mean().dropna()


def opposition(method: Method, rows: Sequence[dict[str, Any]]) -> str:
    against = [x["side term"] for x in rows if x["agreement"].value < _OPPOSED and not x["agreement"].high >= 0]
    return f"In {method.label}, {_listed(against, len(against)) or 'no side term'} pulled against the task."
