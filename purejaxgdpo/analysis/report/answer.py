"""What a report opens with: the best method, the seeds that failed and the limits, and then the side terms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from purejaxgdpo.analysis import failed_seeds, ranges, ranking, statistics
from purejaxgdpo.analysis.files import shown
from purejaxgdpo.analysis.ranking import Yardstick
from purejaxgdpo.analysis.report import verdicts
from purejaxgdpo.analysis.results import Method
from purejaxgdpo.analysis.statistics import FEWEST_SEEDS, Estimate
from purejaxgdpo.runner.storage.folder import gaps_text

_MOST_NAMED = 3
_OPPOSED = -0.05  # A cosine.


def sentences(methods: Sequence[Method], measure: Yardstick, unequal: Sequence[str]) -> str:
    """`unequal` names what differs between the methods and makes their task or their chances differ."""
    order = ranking.ranked(methods, measure)
    winner = _winner([method for method in order if len(measure.scores(method))], measure, unequal)
    return " ".join([winner, *_failures(order, measure), *_limits(order)])


def _winner(order: Sequence[Method], measure: Yardstick, unequal: Sequence[str]) -> str:
    if not order:
        return "No run has a result yet."
    best, score = order[0], f"a {measure.title} of {shown(measure.estimate(order[0]).value)}"
    so_far = " so far" * any(not method.finished for method in order)
    if len(order) == 1:
        return f"{best.label} has {score}{so_far}, and there is no other method to compare it with."
    gap = statistics.difference(*(measure.scores(method).to_numpy() for method in order[:2]))
    if np.isnan(gap.low):
        noise = f"but it takes {FEWEST_SEEDS} seeds of each to tell that from the seeds' noise"
    else:
        noise = "and that is beyond the seeds' noise" if gap.low > 0 else "but that is within the seeds' noise"
    against = f"against {shown(measure.estimate(order[1]).value)} for {order[1].label}"
    caveat = f" (the methods also differ in {_listed(unequal)})" * bool(unequal)
    return f"{best.label} did the task best{so_far}, with {score} {against}, {noise}{caveat}."


def _failures(order: Sequence[Method], measure: Yardstick) -> list[str]:
    """The figures are means of the middle half, in which a failed seed leaves no trace."""
    found = []
    for method in order:
        seeds, failed = len(method.runs), failed_seeds.find(method, measure)
        if method.diverged == seeds:
            found.append(f"Every seed of {method.label} diverged.")
        elif failed:
            fates = _listed([f"{method.seed_name(run)} {fate}" for run, fate in failed.items()])
            found.append(f"The result of {method.label} holds for {seeds - len(failed)} of {seeds} seeds: {fates}.")
    if len(found) > _MOST_NAMED + 1:
        return [*found[:_MOST_NAMED], f"Seeds failed in {len(found) - _MOST_NAMED} more methods."]
    return found


def _limits(order: Sequence[Method]) -> list[str]:
    names = dict.fromkeys(name for method in order for name in method.targets)
    if not names:
        return ["The limits are judged when training ends." if any(x.bounds for x in order) else "No limit was set."]
    found = []
    for name in names:
        met, missed = [], []
        for method in (method for method in order if name in method.targets):
            targets = method.targets[name]
            worst = verdicts.worst_text(targets, method.unit(method.limited_column(name)))
            if misses := sum(not target["met"] for target in targets):
                worst = "; ".join(filter(None, [worst, gaps_text(targets)]))
                missed.append(f"{method.label} in {misses} of {len(targets)} seeds ({worst})")
            else:
                met.append(f"{method.label} ({worst})")
        clauses = [f"missed by {_listed(missed)}"] if missed else []
        clauses += [f"met by every seed of {_listed(met)}"] if met else []
        found.append(f"The limit on {name} was {', and '.join(clauses)}.")
    return found


def _listed(words: Sequence[str], most: int = _MOST_NAMED) -> str:
    words = [*words[:most], f"{len(words) - most} more"] if len(words) > most + 1 else words
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def costs(methods: Sequence[Method], trained: Sequence[Method]) -> list[dict[str, Any]]:
    """A row for each side term that paid or charged anything, and a column for each method."""
    rows = []
    for term in next((method.side_terms for method in trained if method.side_terms), ()):
        column = f"per_step/{term}"
        scores = [method.measured.get(column, pd.Series(dtype=float)) for method in methods]
        if any(own.any() for own in scores):
            row: dict[str, Any] = {"side term": term}
            for method, own in zip(methods, scores, strict=True):
                row[method.label] = statistics.interquartile_mean(own, ranges.of(method, column))
            rows.append(row)
    return rows


def pulls(method: Method) -> list[dict[str, Any]]:
    """Of the side groups whose gradients were measured. Those that oppose the task most come first."""
    steps = method.curves.index.get_level_values("env_steps")
    late = method.curves[steps >= steps.max() / 2]
    means = late.groupby("run").mean()
    rows = []
    for group, terms in method.program["value_heads"].items():
        pull, agreement = f"groups/{group}/pull", f"groups/{group}/agreement"
        if agreement not in late or not method.curves[pull].any() or set(terms) & set(method.task_terms):
            continue
        undone = (-late[pull] * late[agreement]).groupby("run").mean()
        estimates = {
            "pull": statistics.interquartile_mean(means[pull], ranges.of(method, pull)),
            "agreement": statistics.interquartile_mean(means[agreement], ranges.of(method, agreement)),
            "share undone": statistics.interquartile_mean(undone),
        }
        rows.append({"side term": group} | {x: Estimate(*np.round(estimates[x], 3).tolist()) for x in estimates})
    return sorted(rows, key=lambda row: row["agreement"].value)


def opposition(method: Method, rows: Sequence[dict[str, Any]]) -> str:
    against = [x["side term"] for x in rows if x["agreement"].value < _OPPOSED and not x["agreement"].high >= 0]
    return f"In {method.label}, {_listed(against, len(against)) or 'no side term'} pulled against the task."
