"""One measure of how well several methods do their task, and their order by it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from purejaxgdpo.analysis import ranges, statistics
from purejaxgdpo.analysis.results import Method

TASK, NATIVE = "task's return", "return"


class Yardstick(NamedTuple):
    """A run's own task's return has the weights that it was trained with, so it can't always be compared."""

    title: str
    weights: dict[str, float] | None = None  # Set if it is summed anew, with the environment's own weights.

    def scores(self, method: Method) -> pd.Series:
        if self.title == NATIVE:
            return method.final["return"].dropna()
        if self.weights is None:
            return method.task_returns
        return sum(x * method.final[f"rewards/{term}"] for term, x in self.weights.items()).dropna()  # type: ignore[union-attr]

    def estimate(self, method: Method) -> statistics.Estimate:
        return statistics.interquartile_mean(self.scores(method), ranges.of_sum(method, self._columns(method)))

    def curve(self, method: Method) -> pd.Series:
        """Over training, by run and step."""
        weights = pd.Series(self._columns(method))
        return (method.curves.reindex(columns=weights.index) @ weights).dropna()

    def _columns(self, method: Method) -> dict[str, float]:
        """Those that it sums, with their weights."""
        if self.title == NATIVE:
            return {"return": 1.0}
        weights = self.weights or {term: x for term, x in method.weights.items() if term in method.task_terms}
        return {f"rewards/{term}": weight for term, weight in weights.items()}


def yardstick(methods: Sequence[Method]) -> Yardstick:
    """The task is the first that a method names."""
    if not (named := [method for method in methods if method.side_terms and method.is_trained]):
        return Yardstick(NATIVE)
    terms = named[0].task_terms
    if not all(f"rewards/{term}" in method.final for method in methods for term in terms):
        return Yardstick(NATIVE)
    native = {term: named[0].program["terms"][term] for term in terms}
    own = [{term: x.weights[term] for term in x.task_terms} if x.entries else None for x in methods]
    return Yardstick(TASK, None if own[0] and own.count(own[0]) == len(own) else native)


def ranked(methods: Sequence[Method], measure: Yardstick | None = None) -> list[Method]:
    """The best first, by the interquartile mean."""
    measure = measure or yardstick(methods)
    return sorted(methods, key=lambda x: np.nan_to_num(measure.estimate(x).value, nan=-np.inf), reverse=True)
