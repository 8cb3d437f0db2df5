"""The rows of a report's tables."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from purejaxgdpo.analysis import failed_seeds, ranges, ranking, statistics
from purejaxgdpo.analysis.ranking import Yardstick
from purejaxgdpo.analysis.report import verdicts
from purejaxgdpo.analysis.results import Method
from purejaxgdpo.core.errors import match
from purejaxgdpo.runner.storage.folder import gaps_text

Row = dict[str, Any]
_USUAL_METRICS = 3


def _term(metric: str) -> str:
    """A term's column. One that has the name of a column of ours keeps its prefix."""
    term = metric.removeprefix("rewards/")
    return metric if term in ("method", "seeds", "diverged", "return", "against", ranking.TASK) else term


def _scores(method: Method, measure: Yardstick) -> dict[str, pd.Series]:
    terms = {_term(name): method.final[name].dropna() for name in method.returns if name in method.final}
    return {measure.title: measure.scores(method)} | terms


def returns(method: Method, measure: Yardstick) -> Row:
    estimates = {measure.title: measure.estimate(method)}
    for name in (name for name in method.returns if name in method.final):
        estimates[_term(name)] = statistics.interquartile_mean(method.final[name], ranges.of(method, name))
    return {"method": method.label, "seeds": len(method.final), "diverged": method.diverged, **estimates}


def metrics(method: Method) -> Row:
    row: Row = {"method": method.label}
    for name, scores in method.measured.items():
        title = method.title(str(name))
        estimate = statistics.interquartile_mean(scores, ranges.of(method, str(name)))
        row[str(name) if title in row else title] = estimate
    return row


def chosen(methods: Sequence[Method], measure: Yardstick, columns: Sequence[str]) -> list[Row]:
    """By default the task's return, the first metrics in physical units, and the falls.

    Those figures hide a seed that failed, so where there is one, a last column counts the others.
    """
    rows = [metrics(method) | returns(method, measure) for method in methods]
    names = {"task": measure.title, **{title: title for row in rows for title in row if title != "method"}}
    for method in methods:
        for name in (*map(str, method.measured), *method.returns):
            title = _term(name) if name in method.returns else method.title(name)
            names = {name: title, name.removeprefix("metrics/"): title} | names
    names |= {"falls": names["fall_rate"]} if "fall_rate" in names and "falls" not in names else {}
    with_units = [f"metrics/{name}" for name, unit in methods[0].program["metrics"].items() if unit]
    usual = ["task", *sorted(with_units, key=lambda name: "error" not in name)[:_USUAL_METRICS], "fall_rate"]
    titles = [names[match(name, names, "column")] for name in columns or filter(names.__contains__, usual)]
    table = [{key: row.get(key) for key in ("method", *titles)} for row in rows]
    failed = [len(failed_seeds.find(method, measure)) for method in methods]
    if any(failed) and not columns:
        for row, method, count in zip(table, methods, failed, strict=True):
            row["seeds that did not fail"] = f"{len(method.runs) - count} of {len(method.runs)}"
    return table


def limit(method: Method, name: str) -> Row:
    targets = method.targets[name]
    gaps, column = gaps_text(targets), method.limited_column(name)
    values = pd.Series([target["value"] for target in targets], dtype=float)
    return {
        "method": method.label,
        "quantity": name,
        "verdict": verdicts.worst_text(targets, method.unit(column)),
        "limit": verdicts.limit_text(targets[0], method.unit(column)),
        "reached": statistics.interquartile_mean(values, ranges.of(method, column or name)),
        "met": f"{sum(target['met'] for target in targets)} of {len(targets)} seeds" + f"; {gaps}" * bool(gaps),
    }


def improvement(method: Method, other: Method, measure: Yardstick) -> Row:
    ours, theirs = _scores(method, measure), _scores(other, measure)
    names = [name for name in ours if name in theirs and name != method.program["remainder"]]
    chances = {x: statistics.probability_of_improvement(ours[x].to_numpy(), theirs[x].to_numpy()) for x in names}
    return {"method": method.label, "against": other.label, **chances}
