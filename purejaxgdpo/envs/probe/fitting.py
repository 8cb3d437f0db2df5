"""Which logged scalars add up to the reward, and by what factors.

The formula gives those that it can. The others are fitted to the samples, and are taken only if the sum is then exact
at most steps: a product, or a log that merely moves with the reward, is never exact.
"""

import math
import statistics
from collections.abc import Collection, Mapping

import numpy as np

from purejaxgdpo.envs.probe import formula as formulas
from purejaxgdpo.envs.probe import reading
from purejaxgdpo.envs.probe.formula import Sum, Value
from purejaxgdpo.envs.probe.reading import Reading
from purejaxgdpo.envs.probe.trial import Samples

Columns = Mapping[str, np.ndarray]

TOLERANCE = 1e-4  # Of the sizes that are added up.
_EXACT_SHARE = 0.7  # A part that isn't logged may show at the other steps.


def fit(
    reward: Value, logged: Mapping[str, Value], offered: Collection[str], samples: Samples | None, dt: float = 1.0
) -> Reading:
    """`logged` is in the order of preference. `dt` is the one factor but 1 that constants alone can be given."""
    found = formulas.as_sum(reward, logged, offered)
    if not found.factors and samples is not None and (inner := formulas.unguarded(reward)) is not reward:
        found = formulas.as_sum(inner, logged, offered) + Sum(unlogged=True)  # The samples tell how often it holds.
    if len(found.factors) == 1 and not found.unlogged and len(logged) > 2:  # A logged total may hide its parts.
        parts = fit(reward, {name: x for name, x in logged.items() if name not in found.factors}, offered, samples, dt)
        if len(parts.factors) > 1 and (parts.dormant or not parts.residual):
            return parts
    constants, is_proven = {name: x for name, x in logged.items() if isinstance(x, float)}, not found.unlogged
    if samples is not None and len(samples.reward):
        columns = {name: samples.logged[name] for name in logged if np.isfinite(samples.logged[name]).all()}
        found.factors = {name: factor for name, factor in found.factors.items() if name in columns}
        steady = {name: float(x[0]) for name, x in columns.items() if not _varies(x) and name not in found.factors}
        constants = {name: x for name, x in steady.items() if found.unlogged or formulas.is_idle(logged[name])}
        if found.unlogged:
            found = _completed(found, columns, samples.reward, offered)
    elif samples is None:
        constants |= {name: 0.0 for name, x in logged.items() if name not in constants and formulas.is_idle(x)}
    if found.unlogged and not found.factors:
        return Reading()
    factors, constant = _with_constants(found, {k: x for k, x in constants.items() if k in offered}, offered, dt)
    sizes = [abs(found.constant), *(abs(factors[name] * x) for name, x in constants.items() if name in factors)]
    residual = found.unlogged or abs(constant) > TOLERANCE * sum(sizes)
    is_lone = len(factors) == 1 and not (set(factors) & set(offered) and min(factors.values()) > 0)
    if not factors or is_lone:  # The reward under another name is no decomposition.
        return Reading()
    outside = [name for name in found.factors if found.inside_clip and name not in found.inside_clip]
    ordered = {name: float(f"{factors[name]:.7g}") for name in logged if name in factors}
    is_dormant = not (is_proven or residual)  # No trial can rule out a part that only a trained policy earns.
    return Reading(ordered, residual or is_dormant, reading.bounds(found.low, found.high), outside, dormant=is_dormant)


def _with_constants(
    found: Sum, constants: Mapping[str, float], offered: Collection[str], dt: float
) -> tuple[dict[str, float], float]:
    """No data tells the factors of constants apart, so they get that of the other terms. Also gives what is left."""
    usual = [float(f"{factor:.5g}") for name, factor in found.factors.items() if name in offered]
    total, paid = sum(constants.values()), [name for name, x in constants.items() if x]
    common = statistics.mode(usual) if usual else min(1.0, dt, key=lambda x: abs(found.constant - x * total))
    factors = dict.fromkeys(constants, common)
    if total and abs(found.constant) <= TOLERANCE * abs(common * total) and not found.unlogged:
        factors = {name: common for name in constants if name not in paid}  # They are only logged.
    elif len(paid) == 1 and len(set(usual)) > 1 and found.constant:  # The logs are unweighted.
        factors[paid[0]] = found.constant / total
    return found.factors | factors, found.constant - sum(factors[name] * constants[name] for name in factors)


def _varies(column: np.ndarray) -> bool:
    return bool(np.ptp(column) > 1e-6 * np.abs(column).max())


def _total(factors: Mapping[str, float], columns: Columns, like: np.ndarray) -> np.ndarray:
    return sum((factor * columns[name] for name, factor in factors.items()), np.zeros_like(like))


def _completed(found: Sum, columns: Columns, reward: np.ndarray, offered: Collection[str]) -> Sum:
    """`found` with all that the samples add to it."""
    rest = reward - _total(found.factors, columns, reward)
    size = np.abs(reward) + sum(abs(factor) * np.abs(columns[name]) for name, factor in found.factors.items())
    others = {name: x for name, x in columns.items() if name not in found.factors}
    if len(others) > 1:  # A logged total would explain everything. So does a term, if no other has paid yet.
        alone = offered if sum(map(_varies, others.values())) == 1 else ()
        others = {name: x for name, x in others.items() if name in alone or not _is_multiple(x, reward)}
    unclipped = (reward > reward.min()) & (reward < reward.max())
    for rows in (unclipped, np.ones_like(unclipped)):
        if fitted := _exact(_rows(others, rows), rest[rows], size[rows], offered):
            added, constant = fitted
            factors = found.factors | added
            total = _total(factors, columns, reward) + constant
            slack = TOLERANCE * (size + _total({k: abs(x) for k, x in added.items()}, _sizes(columns), reward))
            low = reward.min() if ((total < reward - slack) & (reward == reward.min())).any() else found.low
            high = reward.max() if ((total > reward + slack) & (reward == reward.max())).any() else found.high
            misses = (np.abs(np.clip(total, low, high) - reward) > slack).any()
            # If the samples explained nothing of what the formula couldn't, that part has not been paid yet.
            is_dormant = bool(found.factors) and not added
            if factors:
                inside = found.inside_clip | set(added) if found.inside_clip else frozenset()
                return Sum(factors, constant, bool(misses) or is_dormant, low, high, inside)
    # A part of every step's reward isn't logged. Only what was offered can be a term, and only if it is not undone.
    factors = {name: factor for name, factor in found.factors.items() if name in offered}
    total = _total(factors, columns, reward)[unclipped]
    if len(total) and _varies(total) and np.var(reward[unclipped]) < 0.1 * np.var(total):
        factors = {}
    return Sum(factors, found.constant, True, found.low, found.high, found.inside_clip)


def _rows(columns: Columns, rows: np.ndarray) -> Columns:
    return {name: x[rows] for name, x in columns.items()}


def _sizes(columns: Columns) -> Columns:
    return {name: np.abs(x) for name, x in columns.items()}


def _is_multiple(column: np.ndarray, reward: np.ndarray) -> bool:
    return _varies(column) and abs(column @ reward) >= (1 - 1e-12) * np.linalg.norm(column) * np.linalg.norm(reward)


def _exact(
    columns: Columns, target: np.ndarray, size: np.ndarray, offered: Collection[str]
) -> tuple[dict[str, float], float] | None:
    """Factors and a constant that give `target` at most steps. The simplest answer is tried first."""
    varying = {name: x for name, x in columns.items() if len(x) and _varies(x)}
    if len(target) < 2 * len(varying) + 16:
        return None
    terms = [name for name in varying if name in offered]
    alone = [[name] for name in _independent(varying)]
    for parts in ([terms] * bool(terms), [part for part in alone if part[0] in offered], alone):
        x = np.stack([*(sum(varying[name] for name in part) for part in parts), np.ones_like(target)], axis=1)
        solution, exact = _robust_solution(x, target, size)
        if exact.mean() >= _EXACT_SHARE:
            noise = 1e-6 * np.sqrt(np.mean((size + np.abs(x) @ np.abs(solution)) ** 2))
            factors = {
                name: float(f"{factor:.5g}")
                for part, factor, column in zip(parts, solution, x.T, strict=False)
                for name in part
                if abs(factor) * column.std() > noise
            }
            return factors, float(solution[-1]) * (abs(solution[-1]) > 10 * noise)
    return None


def _independent(columns: Columns) -> list[str]:
    """Without any that earlier ones already determine, such as a second name or a subtotal."""
    kept: list[str] = []
    for name in columns:
        x = np.stack([(columns[k] - columns[k].mean()) / columns[k].std() for k in (*kept, name)], axis=1)
        kept += [name] * bool(np.linalg.svd(x, compute_uv=False)[-1] > 1e-5 * math.sqrt(len(x)))
    return kept


def _robust_solution(x: np.ndarray, target: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Least absolute errors, by reweighting, so that a rare bonus bends nothing. Also gives the rows that fit."""
    units, weights = np.abs(x).max(axis=0) + 1e-300, np.ones_like(target)
    for _ in range(50):
        solution = np.linalg.lstsq(x / units * weights[:, None], target * weights)[0] / units
        errors, sizes = np.abs(x @ solution - target), size + np.abs(x) @ np.abs(solution)
        weights = 1 / np.sqrt(np.maximum(errors, 1e-7 * sizes.mean() + 1e-300))
    return solution, errors <= 0.1 * TOLERANCE * sizes
