"""From an experiment as typed to the `Plan` that all the rest reads.

This is the one place where settings are resolved. From the bottom up, they are the Config's defaults, the task's
preset, the algorithm's name, the user's own, and a point of the grid.
"""

import dataclasses
import difflib
import functools
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from purejaxgdpo.core import budget, contract, rewards, training
from purejaxgdpo.core.errors import InputError, match_keys, plain
from purejaxgdpo.core.lagrangian import Limit
from purejaxgdpo.core.settings import Point, Schedules, coerce, field_types
from purejaxgdpo.envs import Env, limits, registry, robot_settings, task_terms
from purejaxgdpo.envs.options import Maker
from purejaxgdpo.runner.experiment import MAX_RUNS, Experiment, algorithm_files, presets
from purejaxgdpo.runner.experiment import grid as grids
from purejaxgdpo.runner.experiment.algorithm_files import Algorithm
from purejaxgdpo.runner.storage.schema import Identity

_LIMITS = ("at_most", "at_least")
_TABLES_OF_CONDITIONS = ("condition_thresholds", "condition_floors")
_MERGED_BY_NAME = ("group_weights", "reward_weights", "bounds", "schedules", *_TABLES_OF_CONDITIONS, *_LIMITS)
_TIED_TO_GROUPS = ("group_weights", "primary", "bounds")
EnvAt = Callable[[Point], Env]  # From a point of the grid.


class Run(NamedTuple):
    id: int
    seed: int
    grid: Point
    config: Any
    env: Env
    program: int  # Runs that differ only in floats and seeds share one.
    task: tuple[str, ...]  # Its terms.

    @property
    def fields(self) -> contract.SharedFields:
        return contract.shared_fields(self.config)

    @property
    def limits(self) -> tuple[Limit, ...]:
        return limits.resolve(self.env, self.fields.at_most, self.fields.at_least)

    @property
    def side_terms(self) -> tuple[str, ...]:
        return tuple(term for term in self.env.terms if term not in (*self.task, self.env.remainder_term))

    @property
    def updates(self) -> int:
        return budget.num_updates(self.config, self.env)

    @property
    def steps_per_update(self) -> int:
        return budget.steps_per_update(self.config, self.env)

    def identity(self) -> Identity:
        return {"id": self.id, "seed": self.seed, "grid": self.grid}


class Plan(NamedTuple):
    experiment: Experiment  # Resolved: it needs no preset and no default.
    algorithm: Algorithm
    runs: list[Run]

    @property
    def programs(self) -> list[list[Run]]:
        ordered = sorted(self.runs, key=lambda run: run.program)
        return [list(runs) for _, runs in itertools.groupby(ordered, key=lambda run: run.program)]


def make(experiment: Experiment, algorithm: Algorithm | None = None, env_at: EnvAt | None = None) -> Plan:
    """Checks all that can be checked without compiling. A stored run brings its own algorithm and environments."""
    algorithm = algorithm or algorithm_files.load(experiment.algorithm)
    cls = algorithm.file.Config
    env_name = registry.canonical(experiment.env)
    grid = grids.checked(experiment.grid, cls)
    experiment = dataclasses.replace(experiment, names=grids.named(experiment.names, grid))
    count = math.prod(map(len, grid.values())) * len(experiment.seeds)
    if count > MAX_RUNS:
        raise InputError(f"The grid and the seeds make {count:_} runs, past the limit of {MAX_RUNS:_}.")

    chosen = _typed(match_keys(experiment.config, field_types(cls), "config field"), cls)
    if both := [key for key in grid if plain(key) in map(plain, _scheduled(chosen, grid))]:
        raise InputError(f'{both[0]} has a schedule, so the grid can\'t set it. Vary "schedules.{both[0]}" instead.')
    maker = functools.cache(lambda: registry.find(env_name))
    envs: dict[str, Env] = {}

    def new_env_at(point: Point) -> Env:
        options = env_options(experiment, point, maker())
        if (key := json.dumps(options, sort_keys=True, default=str)) not in envs:
            envs[key] = registry.build(env_name, maker(), options)
        return envs[key]

    env_at = env_at or new_env_at
    first_point, tuned = next(grids.points(grid)), {}
    if experiment.preset:
        given = {**chosen, **dict.fromkeys(grid)}
        robot = robot_settings(env_at(first_point)) if presets.follows_its_model(env_name) else {}
        size = experiment.preset_size or presets.size_here(algorithm.presets, env_name, given, robot)
        experiment = dataclasses.replace(experiment, preset_size=size)
        tuned = presets.preset(algorithm.presets, env_name, given, size, robot)
        tuned = _typed(_fitted(tuned, cls, given), cls)
    if "matmul_precision" in tuned.keys() - chosen.keys() - grid.keys():  # A preset lowers only the networks'.
        options = {"physics_precision": "highest", **experiment.env_options}
        experiment = dataclasses.replace(experiment, env_options=options)

    if experiment.preset:
        tuned |= _typed(_fitted(_grouping(algorithm, env_name, env_at(first_point).terms, chosen, grid), cls, {}), cls)

    over = functools.partial(_over, env=env_at(first_point))
    base = functools.reduce(over, [{**tuned, **algorithm.settings}, chosen], _typed(dataclasses.asdict(cls()), cls))
    programs: dict[Any, int] = {}
    runs: list[Run] = []
    for point in grids.points(grid):
        env = env_at(point)
        with algorithm.source.running("checking its Config"):
            config = training.checked(cls(**settings_at(base, point, env)), env, algorithm.file.check)
        shared = point, config, env, programs.setdefault((id(env), jax.tree.structure(config)), len(programs))
        task = _task(config, env)
        runs += [Run(number, seed, *shared, task) for number, seed in enumerate(experiment.seeds, len(runs))]
    if base.get("task") == () and len(found := {task_terms.patterns(run.env) for run in runs}) == 1:
        base["task"] = task = found.pop()  # So that a stored run keeps its task, whatever later releases would guess.
        runs = [run._replace(config=dataclasses.replace(run.config, task=run.config.task or task)) for run in runs]
    resolved = dataclasses.replace(
        experiment, algorithm=algorithm.name, env=env_name, config=base, grid=grid, preset=False
    )
    return Plan(resolved, algorithm, runs)


def _task(config: Any, env: Env) -> tuple[str, ...]:
    """A group that holds one of the task's terms is the task with all of its own."""
    fields = contract.shared_fields(config)
    named = task_terms.terms(env, fields.task)
    if getattr(config, "weighting", None) != "auto" or not fields.groups:
        return named
    groups = rewards.partition(env.terms, fields.groups, env.remainder_term)
    is_task = groups.with_task(task_terms.mask(env, named)).is_task
    return tuple(term for term, row in zip(env.terms, groups.membership, strict=True) if row[is_task].any())


def _scheduled(chosen: Mapping[str, Any], grid: grids.Grid) -> list[str]:
    in_grid = [key.removeprefix("schedules.") for key in grid if key.startswith("schedules.")]
    return [*in_grid, *(chosen["schedules"] if isinstance(chosen.get("schedules"), Mapping) else ())]


def _grouping(
    algorithm: Algorithm, env: str, terms: Sequence[str], chosen: Mapping[str, Any], grid: grids.Grid
) -> dict[str, Any]:
    """The task's named groups if the user names one of them, and with their weights if automatic ones are off."""
    if algorithm.presets != "gdpo" or "groups" in chosen or "groups" in grid:
        return {}
    offered = presets.grouping(env)
    usual = getattr(algorithm.file.Config(), "weighting", None)
    if "auto" not in grid.get("weighting", [chosen.get("weighting", usual)]):
        return offered
    tables = [chosen.get("group_weights", {}), *grid.get("group_weights", ())]
    entries = (key.partition(".") for key in (*grid, *_scheduled(chosen, grid)))
    named = [
        *itertools.chain(*tables),
        *(entry for key, _, entry in entries if plain(key) in ("group_weights", "groups")),
    ]
    groups = offered.get("groups", {})
    meant = (difflib.get_close_matches(plain(name), [*groups, *terms], n=1) for name in named if groups)
    return {"groups": groups} if any(name in groups for name in itertools.chain(*meant)) else {}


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
    return _over(_over(base, whole, env), entries, env, by_name=tuple(entries))


def _typed(settings: Mapping[str, Any], cls: type) -> dict[str, Any]:
    return {key: coerce(field_types(cls)[key], value, key) for key, value in settings.items()}


def _over(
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
