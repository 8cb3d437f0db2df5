"""Checks shared by the adapters: an environment's options, and the terms that it reports."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from purejaxgdpo.core.errors import match_keys, plain
from purejaxgdpo.core.values import Count, coerce
from purejaxgdpo.envs.protocol import Env

COMMON = ("action_repeat", "max_steps")


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def matched(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """`options` under their proper names, each converted to the type of its default."""
    options = match_keys(options, [*defaults, *(name for name in COMMON if name not in defaults)], "environment option")
    return {name: _like(defaults.get(name), value, f"env_options.{name}") for name, value in options.items()}


def common(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that every environment takes, checked."""
    return {plain(name): coerce(Count, value, f"env_options.{name}") for name, value in options.items()}


def _like(default: Any, value: Any, key: str) -> Any:
    if type(default) is int:  # A default of 1 often stands for 1.0.
        number = coerce(float, value, key)
        return int(number) if number.is_integer() else number
    return coerce(type(default), value, key) if type(default) in (bool, float) else value


def term_names(env: Env) -> list[str]:
    """The terms that a step reports, in its own order. Found by tracing, so nothing is compiled."""
    names: list[str] = []

    def one_step(key: jax.Array) -> None:
        names.extend(env.step(key, env.reset(key)[0], env.action_space.random(key)).rewards)

    jax.eval_shape(one_step, jax.eval_shape(jax.random.key, 0))
    return names
