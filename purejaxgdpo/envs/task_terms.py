"""Which reward terms are the task. All others are side terms."""

import difflib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from purejaxgdpo.core import rewards
from purejaxgdpo.core.errors import InputError, plain

AS_WRITTEN = ("*",)

# Beginnings of words. A bare `speed` or `velocity` is as often a cost, and a wrong guess is worse than none.
_AIMS = re.compile("track|task|goal|success|complet|progress|forward|reach|correct|distance|follow|target|command")
_SHORT_AIMS = {"dist", "cmd", "fwd"}
_GAITS = ("run", "walk", "linvel", "lin_vel")  # Whole names, which count only where nothing else does.
# These make a term about how the robot does its task, as in `feet_distance`.
_MANNER = {"foot", "feet", "knee", "knees", "joint", "joints", "dof", "qpos", "torque", "torques", "action", "contact"}
_MANNER |= {"contacts", "collision", "obstacle", "hazard", "lean", "tilt", "gait", "swing", "posture", "ctrl", "energy"}


def guess(names: Sequence[str]) -> tuple[str, ...]:
    """The terms whose names say that they are the task, such as `tracking_lin_vel` or `goalReached`. Maybe none."""
    words = {name: _words(name) for name in names if not _words(name) & _MANNER}
    aims = [name for name, own in words.items() if own & _SHORT_AIMS or any(map(_AIMS.match, own))]
    return tuple(aims or [name for name in names if plain(name) in _GAITS])


def _words(name: str) -> set[str]:
    return {word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def declared(env: Any) -> tuple[str, ...]:
    """An environment's own `task`. The attribute may also mean something else there, as in task = "flat_terrain"."""
    if isinstance(env.task, str):
        return matching([env.task], env.terms)
    is_list_of_names = isinstance(env.task, list | tuple) and all(isinstance(name, str) for name in env.task)
    return tuple(env.task) if is_list_of_names else ()


def patterns(env: Any, chosen: Sequence[str] = ()) -> tuple[str, ...]:
    """The task as the user has `chosen` it, or as the environment declares it, or as guessed, or the whole reward."""
    rewarded = [term for term, weight in env.reward_weights.items() if weight and term != env.remainder_term]
    named = tuple(chosen) if isinstance(chosen, list | tuple) else ()  # A fork's `task` may be something else.
    return named or declared(env) or guess(rewarded) or AS_WRITTEN


def matching(patterns: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    """Those of the patterns that name some term."""
    return tuple(pattern for pattern in patterns if rewards.matches(pattern, names))


def terms(env: Any, chosen: Sequence[str] = ()) -> tuple[str, ...]:
    """The task's terms, in the environment's order. A remainder is never one of them."""
    names, found = [term for term in env.terms if term != env.remainder_term], set()
    for pattern in patterns(env, chosen):
        if not (matched := rewards.matches(pattern, names)):
            hint = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(pattern, names, n=1))
            raise InputError(f"task: no term matches {pattern!r}.{hint} The terms are: {', '.join(names)}.")
        found.update(matched)
    return tuple(term for term in names if term in found)


def mask(env: Any, chosen: Sequence[str] = ()) -> np.ndarray:
    """[K]: whether each term is one of the task's."""
    return np.isin(env.terms, terms(env, chosen))
