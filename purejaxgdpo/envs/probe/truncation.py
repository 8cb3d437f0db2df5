"""How a source marks its step limit, so that it is a truncation and has its true last observation."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs.adapters import logs
from purejaxgdpo.envs.probe import formula, trial
from purejaxgdpo.envs.probe.formula import Formula
from purejaxgdpo.envs.probe.reading import Reading
from purejaxgdpo.envs.probe.trial import Samples


def with_time_limit(reading: Reading, env: Any, samples: Samples, declared: int | None, as_is: bool) -> Reading:
    """Find out how the source marks its limit. `declared` is the one that it has when no option changes it."""
    traced = formula.trace(env)
    ends = samples.length[samples.terminated > 0]
    marks = [mark for mark in logs.DOUBTFUL_MARKS if _means_a_time_limit(mark, traced, samples)]
    clocks = _clocks(traced.truncated, None) | _clocks(traced.terminated, env.max_steps)
    clocks |= _clocks(traced.terminated, declared, getattr(env.source, "dt", None))
    clocks |= {node for mark in marks for node in _clocks(traced.logged[mark], None)}
    resets_itself = formula.is_switched_by(traced.observation, clocks) and not env.gives_final_observation
    reading = dataclasses.replace(reading, marks=marks)
    reaching = np.sum(samples.length == declared)
    always_ends = bool(reaching) and np.sum(ends == declared) == reaching
    if env.can_ask_again and (resets_itself or always_ends or _clocks(traced.terminated, env.max_steps)):
        env.asks_again, env.resets_itself = True, resets_itself
        reading = dataclasses.replace(reading, asks_again=True, resets_itself=resets_itself)
        # The second step's comparison is with a larger number, unless the limit is written into the code.
        is_fixed = len(_clocks(formula.trace(env).terminated, declared)) > len(_clocks(traced.terminated, declared))
        folded = is_fixed if env.max_steps == declared else bool(_clocks(traced.terminated, declared))
        resets_itself &= folded
    else:
        folded = always_ends or bool(_clocks(traced.terminated, declared, getattr(env.source, "dt", None)))
    if as_is:
        return reading
    if resets_itself:
        raise InputError(
            f"{type(env.source).__name__}.step resets by itself at its step limit, which hides the last observation. "
            "Leave the reset to us, or give that observation as info['final_observation']."
        )
    if folded and declared and not env.tells_falls_apart:
        return dataclasses.replace(reading, own_clock=declared)
    if not (declared or marks or env.tells_falls_apart) and traced.truncated == 0.0:
        return dataclasses.replace(reading, own_clock=min(_unmarked_limits(env, samples), default=None))
    return reading


def _means_a_time_limit(mark: str, traced: Formula, samples: Samples) -> bool:
    """A label is believed, unless it is a copy of `done` that the actions bring about, as in Brax's pendulums.

    `discount` is no label, so it counts only if it never comes at two different times.
    """
    if formula.is_idle(traced.logged.get(mark, 0.0)):
        return False
    ended = samples.terminated > 0
    marked = ended & (samples.logged[mark] > 0)
    if len(set(samples.length[marked])) < 2:
        return True
    marks_falls = np.array_equal(marked, ended) and formula.depends_on([traced.logged[mark]], traced.action)
    return mark != "info.discount" and not marks_falls


def _unmarked_limits(env: Any, samples: Samples) -> Iterator[int]:
    """The steps from which on a count of steps or of seconds ends every episode.

    Where the task shows the time and pays at its end, that end is a part of the task, and no limit.
    """
    traced = formula.trace(env, shared=True)
    counts = _counts(traced, samples, getattr(env.source, "dt", None))
    for node, number in formula.comparisons(traced.terminated).items():
        compared = next(x for x in node.inputs if isinstance(x, formula.Node))
        if node.operation in ("eq", "ne") or not (line := formula.as_line(compared, counts)):
            continue
        (at, first, tick), (_, factor, constant) = counts[line[0]], line
        crossing = ((number - constant) / factor - first) / tick
        is_rising = (node.inputs[0] is compared) == (factor * tick > 0)
        must_pass = node.operation in (("gt", "le") if is_rising else ("lt", "ge")) and abs(tick) == 1
        limit = math.floor(crossing) + 1 if must_pass else math.ceil(crossing - 0.02)  # Seconds add up inexactly.
        shows_time = formula.depends_on(traced.observation, traced.before[at])
        if not 2 <= limit < 2**31 - 2 or (shows_time and formula.depends_on([traced.reward], node)):
            continue
        if samples.length.max() >= min(limit, 4) and trial.samples(env, {at: tick * (limit - 2)}).length.max() <= 3:
            yield limit


def _counts(traced: Formula, samples: Samples, dt: Any) -> dict[formula.Value, tuple[int, float, float]]:
    """The state's counts, before and after a step. Each has its place, its value at step 0, and its tick."""
    counts: dict[formula.Value, tuple[int, float, float]] = {}
    ticks = [1.0, -1.0, *([float(dt)] if isinstance(dt, float | jax.Array | np.floating) and np.ndim(dt) == 0 else [])]
    for (at, values), tick in itertools.product(samples.scalars.items(), ticks):
        if samples.length.max(initial=0) > 1 and np.ptp(first := values - tick * samples.length) < 1e-2 * abs(tick):
            counts |= {traced.after[at]: (at, first[0] + tick, tick), traced.before[at]: (at, first[0], tick)}
    return counts


def _clocks(flag: formula.Value, limit: int | None, dt: Any = None) -> set[formula.Node]:
    """The comparisons in `flag` with this limit, in steps or in seconds. With none, those with any count."""

    def is_limit(number: float) -> bool:
        if limit is None:
            return number >= 2 and number.is_integer()
        in_seconds = dt is not None and np.ndim(dt) == 0 and math.isclose(number, limit * float(dt), rel_tol=1e-5)
        return number >= 2 and (number in (limit, limit - 1) or in_seconds)

    return {node for node, number in formula.comparisons(flag).items() if is_limit(number)}
