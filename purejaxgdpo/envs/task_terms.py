"""Which reward terms are the task. All others are side terms."""

import difflib
import re
from collections.abc import Sequence

import numpy as np

from purejaxgdpo.core import rewards
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs.protocol import Env

AS_WRITTEN = ("*",)

# A joystick's terms say that they track, and otherwise only which speed.
_TRACKING = {"track", "tracking"}
_SPEEDS = {"vel", "velocity", "linvel", "angvel", "speed", "turning"}
_AXES = {"lin", "linear", "ang", "angular", "x", "y", "z", "xy", "yaw", "exp"}
# Beginnings of words.
_AIMS = re.compile("track|task|goal|success|complet|progress|forward|reach|correct|dist|follow|target|command|fwd|run")


def joystick_terms(env: Env) -> tuple[str, ...]:
    """The one task that is guessed: terms such as `tracking_lin_vel`, if nothing else sounds like an aim."""
    tracking = [term for term in _rewarded(env) if _words(term) & _TRACKING]
    follow_speeds = all(_words(x) & _SPEEDS and _words(x) <= _TRACKING | _SPEEDS | _AXES for x in tracking)
    other_aims = [term for term in _rewarded(env) if _words(term) & {"goal", "success", "target"}]
    if not tracking or not follow_speeds or other_aims:
        return ()
    return tuple(tracking) if set(tracking) <= _varying(env) else ()


def suggested(env: Env) -> tuple[str, ...]:
    """Terms whose names sound like an aim. They are only shown, for the user to choose."""
    aims = [term for term in _rewarded(env) if sounds_like_an_aim(term)]
    varying = _varying(env) if aims else set()
    return tuple(term for term in aims if term in varying)


def sounds_like_an_aim(term: str) -> bool:
    return any(map(_AIMS.match, _words(term)))


def _varying(env: Env) -> set[str]:
    """The terms that a step computes. A log that is left over from another task only keeps its first value."""
    from purejaxgdpo.envs.probe import formula, reading  # Late, since they step environments, which needs this file.

    read = reading.layer_of(env)
    logged = formula.trace(read.inner if read else env).logged
    logged_as = read.logged_as if read else {}
    return {term for term in env.terms if not formula.is_idle(logged.get(logged_as.get(term, term), 0.0))}


def _rewarded(env: Env) -> list[str]:
    return [term for term, weight in env.reward_weights.items() if weight and term != env.remainder_term]


def _words(name: str) -> set[str]:
    return {word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def declared(env: Env) -> tuple[str, ...]:
    """An environment's own `task`. The attribute may also mean something else there, as in task = "flat_terrain"."""
    if isinstance(env.task, str):
        return matching([env.task], env.terms)
    if isinstance(env.task, list | tuple) and all(isinstance(name, str) for name in env.task):
        return tuple(env.task)
    return ()


def patterns(env: Env, chosen: Sequence[str] = ()) -> tuple[str, ...]:
    """The task as the user has `chosen` it, or as the environment declares it, or a joystick's, or the whole reward."""
    named = tuple(chosen) if isinstance(chosen, list | tuple) else ()  # A fork's `task` may be something else.
    return named or declared(env) or joystick_terms(env) or AS_WRITTEN


def matching(patterns: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    """Those of the patterns that name some term."""
    return tuple(pattern for pattern in patterns if rewards.matches(pattern, names))


def terms(env: Env, chosen: Sequence[str] = ()) -> tuple[str, ...]:
    """The task's terms, in the environment's order. A remainder is never one of them."""
    names, found = [term for term in env.terms if term != env.remainder_term], set()
    for pattern in patterns(env, chosen):
        if not (matched := rewards.matches(pattern, names)):
            hint = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(pattern, names, n=1))
            raise InputError(f"task: no term matches {pattern!r}.{hint} The terms are: {', '.join(names)}.")
        found.update(matched)
    return tuple(term for term in names if term in found)


def mask(env: Env, chosen: Sequence[str] = ()) -> np.ndarray:
    """[K]: whether each term is one of the task's."""
    return np.isin(env.terms, terms(env, chosen))
