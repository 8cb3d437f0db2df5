"""An experiment's grid: its checked values, and its points."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.core.settings import coerce, dotted, field_types

Grid = Mapping[str, list[Any]]


def checked(table: Mapping[str, Any], cls: type) -> Grid:
    """With the proper names and the types of the Config class `cls`."""
    kinds = {**field_types(cls), "env_options": Mapping[str, Any]}
    grid: dict[str, list[Any]] = {}
    for typed, values in dotted(table):  # TOML reads an unquoted `a.b` as a table in a table.
        name, dot, entry = typed.partition(".")
        name = match(name, kinds, "grid field")
        key = name + dot + entry
        if not isinstance(values, list | tuple) or not values:
            cause = "is empty" if values in ([], ()) else "must be a list"
            raise InputError(f"grid.{key} {cause}: give its values, as in [0.1, 0.3].")
        if key in grid:
            raise InputError(f"grid.{key} is given twice.")
        if dot and not isinstance(getattr(cls(), name, {}), Mapping):
            raise InputError(f"grid.{key}: {name} is no table, so it has no entry {entry!r}.")
        grid[key] = [
            coerce(kinds[name], {entry: v}, name)[entry] if dot else coerce(kinds[name], v, key) for v in values
        ]
        if len({repr(value) for value in grid[key]}) < len(values):
            raise InputError(f"grid.{key} = {values} repeats a value. If those are decimal commas, write 0.5, not 0,5.")
    return grid


def named(names: Mapping[str, Any], grid: Grid) -> dict[str, list[str]]:
    """An experiment's `names`, under the grid's own keys."""
    found = {}
    for typed, words in dotted(names):
        key = match(typed, grid, "key of the grid in [names]:")
        found[key] = list(coerce(tuple[str, ...], words, f"names.{key}"))
        if not len(set(found[key])) == len(found[key]) == len(grid[key]):
            raise InputError(f"names.{key} needs {len(grid[key])} different names, one for each value of grid.{key}.")
    return found


def points(grid: Grid) -> Iterator[dict[str, Any]]:
    return (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))


def as_settings(point: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The fields that a point sets whole, and the entries that it sets in tables, such as `group_weights.effort`."""
    entries: dict[str, dict[str, Any]] = {}
    for key, value in point.items():
        name, dot, entry = key.partition(".")
        if dot:
            entries.setdefault(name, {})[entry] = value
    return {key: value for key, value in point.items() if "." not in key}, entries
