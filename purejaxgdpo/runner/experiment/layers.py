"""The one place where settings are resolved.

From the bottom up, they are the Config's defaults, the task's preset, the algorithm's name, the user's own, and a point
of the grid.
"""

import dataclasses
import difflib
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from purejaxgdpo.core.errors import InputError, match_keys, plain
from purejaxgdpo.core.settings import Point, Schedules, coerce, field_types
from purejaxgdpo.envs import Env, robot_settings
from purejaxgdpo.envs.options import Maker
from purejaxgdpo.runner.experiment import Experiment, presets
from purejaxgdpo.runner.experiment import grid as grids
from purejaxgdpo.runner.experiment.algorithm_files import Algorithm

_LIMITS = ("at_most", "at_least")
_TABLES_OF_CONDITIONS = ("condition_thresholds", "condition_floors")
_MERGED_BY_NAME = ("group_weights", "reward_weights", "bounds", "schedules", *_TABLES_OF_CONDITIONS, *_LIMITS)
_TIED_TO_GROUPS = ("group_weights", "primary", "bounds")


def chosen(config: Point, grid: grids.Grid, cls: type) -> Point:
    """The user's own settings, with their proper names and types."""
    typed = _typed(match_keys(config, field_types(cls), "config field"), cls)
    if both := [key for key in grid if plain(key) in map(plain, _scheduled(typed, grid))]:
        raise InputError(f'{both[0]} has a schedule, so the grid can\'t set it. Vary "schedules.{both[0]}" instead.')
    return typed


def tuned(
    algorithm: Algorithm, name: str, env: Env, own: Point, grid: grids.Grid, size: presets.Size | None
) -> tuple[Point, presets.Size]:
    """The preset that goes under the user's `own` settings, and its size. `name` is the environment's."""
    cls, given = algorithm.file.Config, {**own, **dict.fromkeys(grid)}
    robot = robot_settings(env) if presets.follows_its_model(name) else {}
    size = size or presets.size_here(algorithm.presets, name, given, robot)
    settings = presets.preset(algorithm.presets, name, given, size, robot) | _grouping(algorithm, name, env, own, grid)
    return _typed(_fitted(settings, cls, given), cls), size


def stacked(algorithm: Algorithm, preset: Point, own: Point, env: Env) -> Point:
    """Every field of the Config, before the grid."""
    cls = algorithm.file.Config
    return over(over(_typed(dataclasses.asdict(cls()), cls), {**preset, **algorithm.settings}, env), own, env)


def _scheduled(chosen: Mapping[str, Any], grid: grids.Grid) -> list[str]:
    in_grid = [key.removeprefix("schedules.") for key in grid if key.startswith("schedules.")]
    return [*in_grid, *(chosen["schedules"] if isinstance(chosen.get("schedules"), Mapping) else ())]


def _grouping(algorithm: Algorithm, name: str, env: Env, own: Point, grid: grids.Grid) -> Point:
    """The task's named groups, if the user names one that is no term. Their weights are not for automatic ones."""
    if algorithm.presets != "gdpo" or "groups" in own or "groups" in grid:
        return {}
    tables = [table for key in ("group_weights", "bounds") for table in (own.get(key, {}), *grid.get(key, ()))]
    entries = (key.partition(".") for key in (*grid, *_scheduled(own, grid)))
    named = [
        *itertools.chain(*tables),
        *filter(None, (own.get("primary"), *grid.get("primary", ()))),
        *(entry for key, _, entry in entries if plain(key) in ("group_weights", "groups", "bounds")),
    ]
    offered = presets.grouping(name)
    groups = offered.get("groups", {})
    meant = (difflib.get_close_matches(plain(word), [*groups, *env.terms], n=1) for word in named)
    if not any(word in groups and word not in env.terms for word in itertools.chain(*meant)):
        return {}
    usual = getattr(algorithm.file.Config(), "weighting", None)
    return {"groups": groups} if "auto" in grid.get("weighting", [own.get("weighting", usual)]) else offered


def _fitted(tuned: Mapping[str, Any], cls: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that this Config has. A schedule replaces its setting's value, so it gives way to the user's."""
    kinds = field_types(cls)
    unset = kinds.keys() - given.keys() if kinds.get("schedules") == Schedules else set()
    schedules = {name: values for name, values in tuned.get("schedules", {}).items() if name in unset}
    settings = {key: value for key, value in tuned.items() if key in kinds and key != "schedules"}
    return settings | ({"schedules": schedules} if schedules else {})


def env_options(experiment: Experiment, point: Point, maker: Maker) -> dict[str, Any]:
    whole, entries = grids.as_settings(point)
    options = whole.get("env_options", experiment.env_options)
    options = _entries_over(options, entries.get("env_options", {}), maker.is_exact)
    # The last entry of a table wins, as in `randomize = false` after `randomize.mass`.
    kept = _entries_over(options, maker.overrides, maker.is_exact)
    return {name: x for name, x in kept.items() if name not in maker.overrides} | dict(maker.overrides)


def settings_at(base: Mapping[str, Any], point: Point, env: Env) -> dict[str, Any]:
    whole, entries = grids.as_settings({key: x for key, x in point.items() if key.partition(".")[0] != "env_options"})
    return over(over(base, whole, env), entries, env, by_name=tuple(entries))


def _typed(settings: Mapping[str, Any], cls: type) -> dict[str, Any]:
    return {key: coerce(field_types(cls)[key], value, key) for key, value in settings.items()}


def over(
    below: Mapping[str, Any], above: Mapping[str, Any], env: Env, by_name: tuple[str, ...] = _MERGED_BY_NAME
) -> dict[str, Any]:
    """Config fields over others. The tables in `by_name` are merged, and any other field is replaced."""
    merged = {**below, **above}
    groups = merged["groups"] if isinstance(merged.get("groups"), Mapping) else ()
    for key in above.keys() & by_name:
        if isinstance(above[key], Mapping):
            names = (groups or env.terms) if key in (*_TIED_TO_GROUPS, "groups") else env.terms
            names = (*names, *env.metric_names) if key in _LIMITS else names
            merged[key] = _entries_over(below.get(key) or {}, above[key], set(names).__contains__)
    return merged


def _entries_over(
    below: Mapping[str, Any], above: Mapping[str, Any], is_exact: Callable[[str], bool]
) -> dict[str, Any]:
    """A name replaces any other spelling of itself, but `V` and `v` may also be two names."""

    def is_respelt(old: str) -> bool:
        return any(old != new and plain(old) == plain(new) and not (is_exact(old) and is_exact(new)) for new in above)

    return {**{name: value for name, value in below.items() if not is_respelt(name)}, **above}
