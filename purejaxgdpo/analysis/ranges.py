"""What a logged quantity can be at least and at most, so that no interval reaches past that."""

from collections.abc import Mapping

import numpy as np

from purejaxgdpo.analysis.results import Method
from purejaxgdpo.analysis.statistics import ANY_VALUE, Range

SHARE: Range = (0.0, 1.0)
_OFTEN = 5
_OF_GROUPS = {"clip_fraction": SHARE, "explained_variance": (-np.inf, 1.0), "agreement": (-1.0, 1.0)}


def of(method: Method, column: str) -> Range:
    """Of a column of its curves or its results.

    No environment declares the range of a term or a metric, so all of the training and the evaluation is the evidence.
    One that never changed its sign is taken to keep it. One that reached exactly 1, and never more, is a share. And an
    extreme that was reached again and again, such as a goal's whole bonus, is a bound.
    """
    if column in ("fall_rate", "goal_rate"):
        return SHARE
    if column.startswith("groups/") and (known := _OF_GROUPS.get(column.rpartition("/")[2])):
        return known
    seen = _values(method, column)
    if not len(seen):
        return ANY_VALUE
    least, most = float(seen.min()), float(seen.max())
    if column == "episode_length":
        limit = (method.program["environment"] or {}).get("max_steps") or np.inf
        return min(1.0, least), max(limit, most)
    is_share = least >= 0 and most == 1
    low = least if _is_repeated(least, seen) else 0.0 if least >= 0 else -np.inf
    high = most if is_share or _is_repeated(most, seen) else 0.0 if most <= 0 else np.inf
    return low, high


def _is_repeated(value: float, seen: np.ndarray) -> bool:
    return bool(np.sum(np.abs(seen - value) <= 1e-6 * abs(value)) >= _OFTEN)


def of_sum(method: Method, weights: Mapping[str, float]) -> Range:
    """Of a weighted sum of columns."""
    ends = [sorted(weight * end for end in of(method, column)) for column, weight in weights.items() if weight]
    return sum(low for low, _ in ends), sum(high for _, high in ends)


def _values(method: Method, column: str) -> np.ndarray:
    witnesses = [method, method.stands_beside] if method.stands_beside else [method]
    tables = [table for x in witnesses for table in (x.curves, x.final, x.measured) if column in table.columns]
    values = np.concatenate([[], *(table[column].to_numpy(float) for table in tables)])
    return values[np.isfinite(values)]
