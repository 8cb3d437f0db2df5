"""Comparing methods over seeds, as Agarwal et al. advise (arXiv 2108.13264), and trade-offs between terms."""

from typing import NamedTuple

import moocore
import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

FEWEST_SEEDS = 3  # For an interval.


class Estimate(NamedTuple):
    value: float
    low: float = np.nan  # A 95% interval, if there are enough seeds.
    high: float = np.nan

    def as_share(self) -> "Estimate":
        """With its interval cut to what a share can be."""
        return Estimate(*map(float, np.clip(self, 0, 1)))


def interquartile_mean(scores: np.ndarray) -> Estimate:
    """The mean of the middle half, with a Student interval. A bootstrap's is far too narrow for a study's few seeds.

    The standard error is Tukey and McLaughlin's, or the plain mean's if that is larger, as it is when a seed fails.
    """
    count, cut = len(scores), len(scores) // 4
    value = float(stats.trim_mean(scores, 0.25)) if count else np.nan
    if count < FEWEST_SEEDS:
        return Estimate(value)
    middle = np.sort(scores)[cut : count - cut]
    squares = np.var(np.clip(scores, middle[0], middle[-1])) * count
    trimmed = np.sqrt(squares / (len(middle) * (len(middle) - 1)))
    half = float(half_interval(max(trimmed, np.std(scores, ddof=1) / np.sqrt(count)), count))
    return Estimate(value, value - half, value + half)


def half_interval(standard_error: ArrayLike, seeds: ArrayLike) -> np.ndarray:
    """Half the width of a mean's 95% Student interval, and NaN where there are too few seeds for one."""
    counts = np.asarray(seeds)
    return np.where(counts >= FEWEST_SEEDS, special.stdtrit(counts - 1, 0.975) * standard_error, np.nan)


def mean(scores: ArrayLike) -> Estimate:
    """With its 95% Student interval. NaNs are left out."""
    known = np.asarray(scores, float)[~np.isnan(scores)]
    if len(known) < FEWEST_SEEDS:
        return Estimate(float(known.mean()) if len(known) else np.nan)
    center, half = float(known.mean()), float(half_interval(stats.sem(known), len(known)))
    return Estimate(center, center - half, center + half)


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
