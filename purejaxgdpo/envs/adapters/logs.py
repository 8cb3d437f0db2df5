"""What another library's step reports beside its reward: scalars that it logs, and marks of a time limit."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.jax_helpers import is_key
from purejaxgdpo.core.settings import dotted

PREFIXES = ("reward/", "reward_")
# Each means a time limit in some environments, and is set at every fall in others. They travel among the metrics.
DOUBTFUL_MARKS = ("info.time_out", "info.time_outs", "info.discount")
TALLY = "_tally"  # In `info`: see `stand_ins.Tally`.
_MEASURED = re.compile(r"(\w+_)?costs?(_\w+)?|(is_)?success")
_LIMIT_MARKS = ("truncation", "TimeLimit.truncated", "timeout", "time_limit")
_FINAL_OBSERVATIONS = ("final_observation", "final_obs", "terminal_observation")
_FLAGS = ("truncated", "terminated", "time_out", "time_outs", "discount", "done")
_BOOKKEEPING = (*_LIMIT_MARKS, *_FINAL_OBSERVATIONS, *_FLAGS, "steps")
_LOGGERS = ("returned_episode", "episode_", "timestep", "first_", "metrics", "rewards", "AutoReset", "_")


def scalars(table: Mapping[str, Any]) -> dict[str, Array]:
    def is_scalar(x: Any) -> bool:
        is_array = hasattr(x, "dtype") and not is_key(x)
        return (is_array or isinstance(x, int | float)) and jnp.size(x) == 1

    return {name: jnp.asarray(x).reshape(()) for name, x in dotted(table, separator="/") if is_scalar(x)}


def measurements(info: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of gymnax's `info` that no wrapper put there for its own books."""
    return {name: x for name, x in info.items() if name not in _BOOKKEEPING and not str(name).startswith(_LOGGERS)}


def measured_in(info: Mapping[str, Any]) -> dict[str, Any]:
    """Brax's `info` is for state. But safe-RL tasks put their cost there, and others their success."""
    return {name: x for name, x in info.items() if _MEASURED.fullmatch(str(name))}


def split(
    reward: Any, logged: Mapping[str, Any], info: Mapping[str, Any]
) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """The reward as a scalar, the scalars that are offered as its terms, and all other scalars."""
    marks = scalars({name: info.get(name.removeprefix("info.")) for name in DOUBTFUL_MARKS})
    logged, named = scalars(logged), info.get("rewards", {})
    if isinstance(reward, Mapping):
        parts = _terms(reward, "A reward that is a dict")
        return sum(parts.values()), parts, {name: x for name, x in logged.items() if name not in parts} | marks
    if jnp.size(reward) > 1:
        parts = {f"reward_{index}": part for index, part in enumerate(jnp.ravel(jnp.asarray(reward)))}
        return sum(parts.values()), parts, logged | marks
    if not isinstance(named, Mapping):
        named = {f"reward_{index}": part for index, part in enumerate(jnp.ravel(jnp.asarray(named)))}
    named = _terms(named, "info['rewards']") if named else {}
    offered = {name: x for name, x in logged.items() if name.startswith(PREFIXES)}
    offered |= {name: x for name, x in named.items() if name not in map(term_name, offered)}
    others = {name: x for name, x in logged.items() if name not in offered}
    return jnp.asarray(reward).reshape(()), offered, others | marks


def _terms(table: Mapping[str, Any], what: str) -> dict[str, Array]:
    found = scalars(table)
    wrong = [name for name, _ in dotted(table, separator="/") if name not in found]
    if wrong or not found:
        problem = f"{wrong[0]!r} is something else" if wrong else "it is empty"
        raise InputError(f"{what} must hold one number for each term, and {problem}.")
    return {name: x.astype(jnp.result_type(x, float)) for name, x in found.items()}


def term_name(logged: str) -> str:
    rest = logged[len(PREFIXES[0]) :]
    return rest if logged.startswith(PREFIXES) and rest and not rest.isdecimal() else logged


def endings(done: Any, info: Mapping[str, Any]) -> tuple[Array, Array]:
    """Whether the step is a termination, and whether it is a truncation."""

    def flag(value: object) -> Array:
        return jnp.asarray(value).reshape(()) != 0

    terminated, truncated = flag(done), jnp.array(False)
    for name in (name for name in (*_LIMIT_MARKS, "truncated") if name in info):
        is_also_a_fall = flag(info.get("terminated", False)) & (name == "truncated")
        terminated, truncated = terminated & (~flag(info[name]) | is_also_a_fall), truncated | flag(info[name])
    return terminated, truncated


def final_observation(info: Mapping[str, Any]) -> Any:
    return next((info[name] for name in _FINAL_OBSERVATIONS if name in info), None)


def last_seen(done: Any, observation: Any, final: Any) -> Any:
    """The observation before any reset."""
    if final is None:
        return observation
    if jax.tree.map(jnp.shape, final) != jax.tree.map(jnp.shape, observation):
        raise InputError("A wrapper changes the observation, but not info['final_observation']. Change both alike.")
    return jax.tree.map(lambda a, b: jnp.where(done, a, b), final, observation)
