"""Configs as pytrees: floats are traced, so a grid over them compiles once; everything else is static."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar, dataclass_transform

import jax

from purejaxgdpo.core.contract import RunConfig
from purejaxgdpo.core.errors import InputError, UnusedSettings
from purejaxgdpo.core.settings import field_types, holds_floats, is_traced

__all__ = ["pytree", "refuse_unused", "require"]

Config = TypeVar("Config")


class _HashableTable(dict):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def _hashable(value: object) -> Any:
    if isinstance(value, Mapping):
        return _HashableTable({name: _hashable(item) for name, item in value.items()})
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value


@dataclass_transform(frozen_default=True, kw_only_default=True)
def pytree(cls: type[Config]) -> type[Config]:
    """Make a frozen dataclass, with a `replace` method, whose float fields are its pytree leaves."""
    cls = dataclasses.dataclass(cls, frozen=True, kw_only=True)  # type: ignore[call-overload]
    kinds = field_types(cls)
    traced = [name for name, kind in kinds.items() if holds_floats(kind)]
    static = [name for name in kinds if name not in traced]

    def flatten(config: Config) -> tuple[list[Any], tuple[Any, ...]]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(config, name)) for name in traced]
        return leaves, tuple(_hashable(getattr(config, name)) for name in static)

    def unflatten(settings: tuple[Any, ...], leaves: Any) -> Config:
        return cls(**dict(zip(static + traced, [*settings, *leaves], strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    cls.replace = dataclasses.replace  # type: ignore[attr-defined]
    return cls


def require(config: RunConfig, cls: type) -> None:
    """Refuse another algorithm's Config, whose own fields would be ignored. A subclass may change the defaults."""
    if isinstance(config, cls) and field_types(type(config)).keys() == field_types(cls).keys():
        return
    own, given = (f"{kind.__module__}.{kind.__name__}" for kind in (cls, type(config)))
    extra = [name for name in getattr(config, "__dataclass_fields__", ()) if name not in field_types(cls)]
    ignored = f", and would ignore {', '.join(extra)}" if extra else ""
    raise InputError(f"This make_train takes a {own}, not a {given}{ignored}. Use the make_train beside that Config.")


def refuse_unused(config: RunConfig, reasons: Mapping[str, str]) -> None:
    """`reasons` says why each of some fields, or an entry `field.name` of one, would change nothing in this run."""
    floats = jax.tree.leaves(config)
    is_an_argument = all(map(is_traced, floats))  # Of a jitted function. Then a traced float may be at its default.

    def is_set(name: str) -> bool:
        if name not in config.__dataclass_fields__:
            return "." in name
        value = getattr(config, name)
        if is_traced(value):
            return not is_an_argument
        return value not in (None, config.__dataclass_fields__[name].default)

    if unused := {name: reason for name, reason in reasons.items() if is_set(name)}:
        raise UnusedSettings(unused)
