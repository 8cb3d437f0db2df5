"""Comparing methods over seeds, as Agarwal et al. advise (arXiv 2108.13264), and trade-offs between terms."""

from typing import NamedTuple

import moocore
import numpy as np
from numpy.typing import ArrayLike
from scipy import special

FEWEST_SEEDS = 3  # For an interval.

Range = tuple[float, float]  # The least and the most that a quantity can be.
ANY_VALUE: Range = (-np.inf, np.inf)


class Estimate(NamedTuple):
    value: float
    low: float = np.nan  # A 95% interval, if there are enough seeds.
    high: float = np.nan


def interquartile_mean(scores: ArrayLike, within: Range = ANY_VALUE) -> Estimate:
    """The mean of the middle half, with its 95% interval cut to what the quantity can be. NaNs are left out."""
    (row,) = interquartile_means(np.asarray(scores, float).reshape(1, -1), within)
    return Estimate(*row.tolist())


def interquartile_means(scores: np.ndarray, within: Range = ANY_VALUE) -> np.ndarray:
    """[rows, seeds] to [rows, 3]: each row's value, and the two ends of its interval."""
    ordered = np.sort(scores, axis=1)  # NaNs go last.
    counts = np.sum(~np.isnan(scores), axis=1)
    estimates = np.full((len(scores), 3), np.nan)
    for count in np.unique(counts[counts > 0]):
        known = ordered[counts == count, :count]
        values = known[:, count // 4 : count - count // 4].mean(axis=1)
        estimates[counts == count, 0] = values
        if count >= FEWEST_SEEDS:
            estimates[counts == count, 1:] = _cut(_interval(known, values), known, within)
    return estimates


def _cut(intervals: np.ndarray, scores: np.ndarray, within: Range) -> np.ndarray:
    """A bound that one of the scores has passed, by more than rounding, is none."""
    least, most = scores.min(), scores.max()
    low = min(within[0], least) if least >= within[0] or np.isclose(least, within[0], atol=0) else -np.inf
    high = max(within[1], most) if most <= within[1] or np.isclose(most, within[1], atol=0) else np.inf
    return np.clip(intervals, low, high)


def _interval(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The wider of two intervals, on each side. A bootstrap's is far too narrow for a study's few seeds.

    Student's suits seeds that scatter around one value. Where they split into two camps, the doubt is in the camps'
    shares. So the other interval moves the middle half down and up the ranks, by the margin of a share.
    """
    count = ordered.shape[1]
    half = half_interval(_standard_error(ordered), count)
    margin = special.ndtri(0.975) * 0.5 / np.sqrt(count) + 0.25 / count  # The last part is since seeds come whole.
    low = np.minimum(values - half, ordered @ _rank_weights(count, -margin))
    high = np.maximum(values + half, ordered @ _rank_weights(count, margin))
    is_constant = ordered[:, :1] == ordered[:, -1:]  # Rounding must not give it a width.
    return np.where(is_constant, values[:, None], np.stack([low, high], axis=1))


def _standard_error(ordered: np.ndarray) -> np.ndarray:
    """Tukey and McLaughlin's, or the plain mean's if that is larger, as it is when a seed fails."""
    count = ordered.shape[1]
    middle = ordered[:, count // 4 : count - count // 4]
    kept = middle.shape[1]
    winsorized = np.clip(ordered, middle[:, :1], middle[:, -1:])
    trimmed = np.sqrt(winsorized.var(axis=1) * count / (kept * (kept - 1)))
    return np.maximum(trimmed, ordered.std(axis=1, ddof=1) / np.sqrt(count))


def _rank_weights(count: int, shift: float) -> np.ndarray:
    """Each rank's share of the quantiles from 0.25 + shift to 0.75 + shift. An end takes what lies beyond it."""
    edges = np.linspace(0, 1, count + 1)
    edges[0], edges[-1] = -np.inf, np.inf
    return 2 * np.diff(np.clip(edges, 0.25 + shift, 0.75 + shift))


def least_coverage(seeds: int) -> float:
    """How often an interval holds if the seeds split into two far camps. No interval can know of a camp with no seed.

    The worst is a camp of just over a quarter, since the interquartile mean ignores a smaller one.
    """
    return min(0.95, 1 - 0.75**seeds - 0.25**seeds)


def interval_name(seeds: int) -> str:
    return "95% interval" if least_coverage(seeds) == 0.95 else "nominal 95% interval"


def half_interval(standard_error: ArrayLike, seeds: ArrayLike) -> np.ndarray:
    """Half the width of a mean's 95% Student interval, and NaN where there are too few seeds for one."""
    counts = np.asarray(seeds)
    return np.where(counts >= FEWEST_SEEDS, special.stdtrit(counts - 1, 0.975) * standard_error, np.nan)


def mean(scores: ArrayLike, within: Range = ANY_VALUE) -> Estimate:
    """With its 95% Student interval. NaNs are left out."""
    known = np.asarray(scores, float)[~np.isnan(scores)]
    if len(known) < FEWEST_SEEDS:
        return Estimate(float(known.mean()) if len(known) else np.nan)
    center = float(known.mean())
    half = float(half_interval(known.std(ddof=1) / np.sqrt(len(known)), len(known)))
    return Estimate(center, *_cut(np.array([center - half, center + half]), known, within).tolist())


def difference(scores: np.ndarray, others: np.ndarray) -> Estimate:
    """Of the means, with Welch's 95% interval."""
    value, counts = float(np.mean(scores) - np.mean(others)), np.array([len(scores), len(others)])
    if counts.min() < FEWEST_SEEDS:
        return Estimate(value)
    variances = np.array([np.var(x, ddof=1) for x in (scores, others)]) / counts
    freedom = variances.sum() ** 2 / np.sum(variances**2 / (counts - 1)) if variances.any() else 1.0
    half = float(special.stdtrit(freedom, 0.975) * np.sqrt(variances.sum()))
    return Estimate(value, value - half, value + half)


def probability_of_improvement(scores: np.ndarray, others: np.ndarray) -> Estimate:
    """The chance that a seed of one method beats a seed of the other. A tie counts half.

    Whatever the distributions, it varies at most as a share of min(m, n) trials does (van Dantzig, 1951). So the
    interval is Wilson's for that many.
    """
    count = min(len(scores), len(others))
    value = float(np.mean(np.sign(np.subtract.outer(scores, others)) + 1) / 2) if count else np.nan
    if count < FEWEST_SEEDS:
        return Estimate(value)
    spread = special.ndtri(0.975) ** 2 / count
    center, half = value + spread / 2, np.sqrt(spread * value * (1 - value) + spread**2 / 4)
    return Estimate(value, *(float(np.clip(x / (1 + spread), 0, 1).round(12)) for x in (center - half, center + half)))


def on_front(points: np.ndarray) -> np.ndarray:
    """Which rows no other row beats in every column."""
    return moocore.is_nondominated(points, maximise=True, keep_weakly=True)


def hypervolume(points: np.ndarray, reference: np.ndarray) -> float:
    return float(moocore.hypervolume(points, ref=reference, maximise=True))
