"""Settings that change over a run. A schedule's values are spread evenly over it, and joined by straight lines."""

import dataclasses
from collections.abc import Mapping
from typing import get_args, get_origin

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core.contract import AnyConfig, RunConfig
from purejaxgdpo.core.errors import InputError, match, plain
from purejaxgdpo.core.settings import Point, Schedules, coerce, field_types, holds_floats


def of(config: RunConfig) -> Schedules:
    """A fork may have a field of that name for something else."""
    return vars(config)["schedules"] if field_types(type(config)).get("schedules") == Schedules else {}


def checked(config: AnyConfig) -> AnyConfig:
    """With each scheduled setting at its last value, by which the run is evaluated and its limits are judged."""
    if not (typed := of(config)):
        return config
    kinds = field_types(type(config))
    clean: dict[str, tuple[float, ...]] = {}
    for key, values in typed.items():
        name, dot, entry = key.partition(".")
        name = match(name, kinds, "setting in schedules:")
        is_table = get_origin(kinds[name]) in (Mapping, dict)
        kind = get_args(kinds[name])[1] if is_table else kinds[name]
        if not holds_floats(kind) or get_origin(kind) in (tuple, list) or name == "initial_std":
            raise InputError(f"{name} can't follow a schedule: only a float that each update reads can.")
        if is_table != bool(dot):
            cause = f"is a table, so name an entry, as in {name}.NAME" if is_table else f"has no entry {entry!r}"
            raise InputError(f"schedules: {name} {cause}.")
        if len(values) < 2:
            raise InputError(f"The schedule of {key} needs at least a first and a last value, as in [1.0, 0.1].")
        if plain(name + dot + entry) in map(plain, clean):
            raise InputError(f"schedules gives {key!r} twice.")
        clean[name + dot + entry] = tuple(coerce(kind, value, f"schedules.{key}") for value in values)
    steady = {"anneal_learning_rate": False} if "learning_rate" in clean and "anneal_learning_rate" in kinds else {}
    return at_end(dataclasses.replace(config, **{"schedules": clean, **steady}), -1)


def at_end(config: AnyConfig, end: int) -> AnyConfig:
    """With each schedule's first value for 0, and its last for −1."""
    return with_values(config, {key: values[end] for key, values in of(config).items()})


def values_at(config: RunConfig, share: ArrayLike) -> dict[str, Array]:
    points = {key: jnp.array(values, jnp.float32) for key, values in of(config).items()}
    return {key: jnp.interp(share, jnp.linspace(0, 1, len(values)), values) for key, values in points.items()}


def last_settings(settings: Point) -> Point:
    """`at_end`, for a config as a table."""
    typed = settings["schedules"] if isinstance(settings.get("schedules"), Mapping) else {}
    return _with(settings, {key: values[-1] for key, values in typed.items() if isinstance(values, list | tuple)})


def with_values(config: AnyConfig, values: Mapping[str, ArrayLike]) -> AnyConfig:
    settings = {name: getattr(config, name) for name in field_types(type(config))}
    return dataclasses.replace(config, **_with(settings, values))


def _with(settings: Point, values: Mapping[str, ArrayLike]) -> Point:
    settings = dict(settings)
    for key, value in values.items():
        name, dot, entry = key.partition(".")
        name = match(name, settings, "setting in schedules:")
        if dot:
            table = settings[name]
            spelling = entry if entry in table else next((x for x in table if plain(x) == plain(entry)), entry)
            settings[name] = {**table, spelling: value}
        else:
            settings[name] = value
    return settings
