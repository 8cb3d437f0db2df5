"""From an experiment to its runs: presets, the grid and the seeds, all checked before anything is compiled."""

import dataclasses
import itertools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from purejaxgdpo.core import contract, files
from purejaxgdpo.core.errors import InputError, match, match_keys, plain
from purejaxgdpo.core.values import coerce, field_types
from purejaxgdpo.envs import Env, options, registry
from purejaxgdpo.runner import algorithm_files, presets
from purejaxgdpo.runner.algorithm_files import Algorithm
from purejaxgdpo.runner.experiment import MAX_RUNS, Experiment

_MERGED_BY_NAME = ("group_weights", "reward_weights", "bounds", "condition_thresholds", "condition_floors")
_TIED_TO_GROUPS = ("group_weights", "primary", "bounds")


class Run(NamedTuple):
    id: int
    seed: int
    grid: Mapping[str, Any]
    config: Any
    env: Env
    program: int  # Runs that differ only in floats and seeds share one.

    def identity(self) -> dict[str, Any]:
        return {"id": self.id, "seed": self.seed, "grid": self.grid}


class Plan(NamedTuple):
    experiment: Experiment  # Resolved: it needs no preset and no default.
    algorithm: Algorithm
    runs: list[Run]

    @property
    def programs(self) -> list[list[Run]]:
        ordered = sorted(self.runs, key=lambda run: run.program)
        return [list(runs) for _, runs in itertools.groupby(ordered, key=lambda run: run.program)]


def make(experiment: Experiment, algorithm_copy: Path | None = None, env_copy: Path | None = None) -> Plan:
    algorithm = algorithm_files.load(experiment.algorithm, algorithm_copy)
    cls = algorithm.module.Config
    env_name = experiment.env if registry.file_and_function(experiment.env) else registry.canonical(experiment.env)
    grid = _grid(experiment.grid, cls)
    count = math.prod(map(len, grid.values())) * len(experiment.seeds)
    if count > MAX_RUNS:
        raise InputError(f"The grid and the seeds make {count:_} runs, past the limit of {MAX_RUNS:_}.")

    chosen = _typed(match_keys(experiment.config, field_types(cls), "config field"), cls)
    tuned = presets.preset(algorithm.presets, env_name) if experiment.preset else {}
    dropped = _TIED_TO_GROUPS if "groups" in chosen or "groups" in grid else ()
    tuned = _typed({key: value for key, value in tuned.items() if key in field_types(cls) and key not in dropped}, cls)
    base = _merged(_merged(dataclasses.asdict(cls()), {**tuned, **algorithm.settings}), chosen)

    envs: dict[str, Env] = {}
    programs: dict[Any, int] = {}
    runs: list[Run] = []
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        settings = {**base, "env_options": experiment.env_options}
        for key, value in point.items():
            name, dot, entry = key.partition(".")
            settings = _merged(settings, {name: _merged(settings[name], {entry: value}) if dot else value})
        env_options = settings.pop("env_options")
        if (env_key := json.dumps(env_options, sort_keys=True, default=str)) not in envs:
            envs[env_key] = registry.build(env_name, env_options, env_copy)
        with files.blame(algorithm.source, "checking its Config"):
            config = contract.checked(cls(**settings), envs[env_key], getattr(algorithm.module, "check", None))
        program = programs.setdefault((env_key, jax.tree.structure(config)), len(programs))
        first = len(runs)
        runs += [Run(first + i, seed, point, config, envs[env_key], program) for i, seed in enumerate(experiment.seeds)]
    resolved = dataclasses.replace(
        experiment, algorithm=algorithm.name, env=env_name, config=base, grid=grid, preset=False
    )
    return Plan(resolved, algorithm, runs)


def _typed(settings: Mapping[str, Any], cls: type) -> dict[str, Any]:
    return {key: coerce(field_types(cls)[key], value, key) for key, value in settings.items()}


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """`above` over `below`, where a name replaces any other spelling of itself."""
    respelt = {plain(key) for key in above if key not in below}
    merged = {key: value for key, value in below.items() if plain(key) not in respelt}
    for key, value in above.items():
        by_name = key in _MERGED_BY_NAME and isinstance(value, Mapping)
        merged[key] = _merged(below.get(key) or {}, value) if by_name else value
    return merged


def _grid(table: Mapping[str, Any], cls: type) -> dict[str, list[Any]]:
    kinds = {**field_types(cls), "env_options": Mapping[str, Any]}
    grid: dict[str, list[Any]] = {}
    for typed, values in options.dotted(table):  # TOML reads an unquoted `a.b` as a table in a table.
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
