"""The seeds of a method that did far worse than its others. An interquartile mean leaves just those out."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from purejaxgdpo.analysis.files import shown
from purejaxgdpo.analysis.ranking import Yardstick
from purejaxgdpo.analysis.results import Method

_LEAST_GAIN = 1 / 3  # Of what the better half of the seeds gained in training.
_WIDE_GAP = 4  # In deviations of the seeds above it, or in a curve's usual steps.
_LARGE_SHORTFALL = 0.25  # Of the return.
_MORE_FALLS = 0.5  # Of the episodes, beyond those of the steadiest seed.


def find(method: Method, measure: Yardstick) -> dict[int, str]:
    """By run, what became of each. Seeds that are still training have come unequally far, so they are not judged."""
    if not method.finished:
        return {}
    scores = measure.scores(method).sort_values()
    found = {run: "diverged" for run in method.runs if run not in method.final.index}
    for run in _falling(method):
        found[run] = f"fell in {method.measured['fall_rate'][run]:.0%} of its episodes"
    for run in (*_far_below(scores), *_unlearned(scores, measure.curve(method))):
        found[run] = f"ended at {shown(float(scores[run]))}"
    return dict(sorted(found.items()))


def _far_below(scores: pd.Series) -> Iterable[int]:
    """Those under a wide gap, with at least two seeds above it. `scores` rise."""
    values = scores.to_numpy()
    for first_above in reversed(range(1, len(values) - 1)):
        below, above = values[first_above - 1], values[first_above:]
        gap = above[0] - below
        if gap > _WIDE_GAP * above.std(ddof=1) and gap > _LARGE_SHORTFALL * max(abs(below), abs(above[0])):
            return scores.index[:first_above]
    return ()


def _unlearned(scores: pd.Series, curve: pd.Series) -> Iterable[int]:
    """Those that end near where training began, though others gained clearly."""
    if len(scores) < 2 or curve.empty:
        return ()
    start = curve.groupby("run").head(3).median()
    noise = curve.groupby("run").diff().abs().median()
    gain = np.median(scores.to_numpy()[len(scores) // 2 :]) - start
    return scores.index[scores < start + _LEAST_GAIN * gain] if gain > _WIDE_GAP * noise else ()


def _falling(method: Method) -> Iterable[int]:
    """Where the task is a cost, a seed that falls at once has the best return. Older results count goals as falls."""
    if "fall_rate" not in method.measured or method.title("fall_rate") != "falls":
        return ()
    rates = method.measured["fall_rate"]
    return rates.index[rates >= rates.min() + _MORE_FALLS]
