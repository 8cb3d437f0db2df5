"""Dials: numbers that change an environment and may be traced, so that one compilation serves all their values."""

import copy
import numbers
from collections.abc import Mapping
from typing import Any

from jax import Array

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs.protocol import Env, run_with
from purejaxgdpo.envs.sim2real import pushes, randomization
from purejaxgdpo.envs.wrappers import Wrapper, innermost

LEVELS, FACTORS = ("progress", "difficulty"), ("mass", "friction")
INNER = (*LEVELS, *FACTORS, "push")  # The others act on what goes in and out.


def levels_read(env: Env) -> list[str]:
    """Those that the user's environment, or its gymnax parameters, declare as a number."""
    core = innermost(env)
    home = core.params if _is_gymnax(core) else randomization.unwrapped(core.source) if is_physics(core) else core
    return [name for name in LEVELS if isinstance(getattr(home, name, None), numbers.Real)]


def turned(env: Env, dials: Mapping[str, Array], push_interval: int) -> Any:
    """A copy that holds these values. It has no kernel of its own: whoever traces it compiles the whole."""
    levels = {name: dials[name] for name in levels_read(env) if name in dials}
    factors = {name: dials[name] for name in FACTORS if name in dials}
    clone: Any = copy.copy(env)
    run_with(clone, kernel=False)
    if isinstance(env, Wrapper):
        clone.inner = turned(env.inner, dials, push_interval)
    elif is_physics(env):
        clone.source = randomization.with_attributes(clone.source, levels)
        clone.source = randomization.scaled(clone.source, factors) if factors else clone.source
    elif factors:
        raise InputError(f"Only a Brax or MJX robot has a {' and a '.join(factors)} to change.")
    elif _is_gymnax(env):
        clone.params = clone.params.replace(**levels) if levels else clone.params
    else:
        vars(clone).update(levels)
    if hasattr(type(clone), "_bind_physics"):
        clone._bind_physics()
    is_pushed = "push" in dials and not isinstance(env, Wrapper)
    return pushes.Pushed(clone, dials["push"], push_interval) if is_pushed else clone


def _is_of(adapter: str, env: Env) -> bool:
    """By module, so that neither library is imported for the other's environments."""
    return any(base.__module__ == f"purejaxgdpo.envs.adapters.{adapter}" for base in type(env).__mro__)


def is_physics(env: Env) -> bool:
    return _is_of("brax_adapter", env)


def _is_gymnax(env: Env) -> bool:
    return _is_of("gymnax_adapter", env)
