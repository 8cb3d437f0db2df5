"""The rows of a report's tables."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from purejaxgdpo.analysis import ranking, statistics
from purejaxgdpo.analysis.ranking import Yardstick
from purejaxgdpo.analysis.results import Method
from purejaxgdpo.core.errors import match
from purejaxgdpo.runner.storage.folder import bounds_text, gaps_text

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
    estimates = {name: statistics.interquartile_mean(x.to_numpy()) for name, x in _scores(method, measure).items()}
    return {"method": method.label, "seeds": len(method.final), "diverged": method.diverged, **estimates}


def metrics(method: Method) -> Row:
    row: Row = {"method": method.label}
    for name, scores in method.measured.items():
        title = method.title(str(name))
        estimate = statistics.interquartile_mean(scores.dropna().to_numpy())
        row[str(name) if title in row else title] = estimate.as_share() if name == "fall_rate" else estimate
    return row


def chosen(methods: Sequence[Method], measure: Yardstick, columns: Sequence[str]) -> list[Row]:
    """By default the task's return, the first metrics in physical units, and the falls."""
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
    return [{key: row.get(key) for key in ("method", *titles)} for row in rows]


def limit(method: Method, name: str) -> Row:
    targets = method.targets[name]
    gaps = gaps_text(targets)
    values = pd.Series([target["value"] for target in targets], dtype=float).dropna()
    return {
        "method": method.label,
        "quantity": name,
        "limit": bounds_text(targets[0]),
        "reached": statistics.interquartile_mean(values.to_numpy()),
        "met": f"{sum(target['met'] for target in targets)} of {len(targets)} seeds" + f"; {gaps}" * bool(gaps),
    }


def improvement(method: Method, other: Method, measure: Yardstick) -> Row:
    ours, theirs = _scores(method, measure), _scores(other, measure)
    names = [name for name in ours if name in theirs and name != method.program["remainder"]]
    chances = {x: statistics.probability_of_improvement(ours[x].to_numpy(), theirs[x].to_numpy()) for x in names}
    return {"method": method.label, "against": other.label, **chances}
