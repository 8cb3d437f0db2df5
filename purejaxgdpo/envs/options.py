"""Checks shared by the adapters: an environment's options, and the terms that it reports."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from purejaxgdpo.core.errors import match_keys, plain
from purejaxgdpo.core.values import Count, coerce
from purejaxgdpo.envs import randomization
from purejaxgdpo.envs.protocol import Env


class Common(NamedTuple):
    """The options that are ours to apply, whatever the environment."""

    action_repeat: int | None = None
    max_steps: int | None = None
    randomize: randomization.Ranges | None = None


def dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Tables inside tables as `outer.inner` keys, which is how TOML lets people write them."""
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def split(options: Mapping[str, Any], taken: Mapping[str, Any] | None = None) -> tuple[Common, dict[str, Any]]:
    """The common options, checked, and the environment's own. A name in `taken` is the environment's own."""
    names = set(Common._fields) - set(taken or ())
    own = {key: value for key, value in options.items() if plain(key.partition(".")[0]) not in names}
    common: dict[str, Any] = {}
    for key, value in dotted({key: value for key, value in options.items() if key not in own}):
        name, dot, entry = key.partition(".")
        common[plain(name)] = {**common.get(plain(name), {}), entry: value} if dot else value
    randomize = randomization.ranges(common.pop("randomize", {}))
    counts = {name: coerce(Count, value, f"env_options.{name}") for name, value in common.items()}
    return Common(**counts, randomize=randomize or None), own


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def matched(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """`options` under their proper names, each converted to the type of its default."""
    options = match_keys(options, {**defaults, **dict.fromkeys(Common._fields)}, "environment option")
    return {name: _like(defaults.get(name), value, f"env_options.{name}") for name, value in options.items()}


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
