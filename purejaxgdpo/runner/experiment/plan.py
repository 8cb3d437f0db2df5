"""From an experiment as typed to the `Plan` that all the rest reads."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from purejaxgdpo.core import budget, contract, rewards, schedules, training
from purejaxgdpo.core.contract import RunConfig
from purejaxgdpo.core.errors import InputError, UnusedSettings, plain
from purejaxgdpo.core.lagrangian import Limit
from purejaxgdpo.core.settings import Point, dotted, field_types
from purejaxgdpo.envs import Env, limits, registry, task_terms
from purejaxgdpo.envs.sim2real import parameters
from purejaxgdpo.runner.experiment import MAX_RUNS, Experiment, Method, algorithm_files, layers, sharing
from purejaxgdpo.runner.experiment import grid as grids
from purejaxgdpo.runner.experiment.algorithm_files import Algorithm
from purejaxgdpo.runner.storage.schema import Identity

EnvAt = Callable[[str | None, Point], Env]  # From a method's name and a point of its grid.
Algorithms = Mapping[str | None, Algorithm]  # By method.


class Run(NamedTuple):
    id: int
    seed: int
    grid: Point
    config: Any
    env: Env
    program: int  # Runs that differ only in floats and seeds share one.
    task: tuple[str, ...]  # Its terms.
    method: str | None = None
    env_floats: parameters.Values = parameters.NONE  # Those in which the environments of its program differ.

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

    @property
    def setting(self) -> str:
        """Its method and its point of the grid, in words."""
        return " ".join(filter(None, [self.method, *(f"{key}={value}" for key, value in self.grid.items())]))

    @property
    def label(self) -> str:
        return f"{self.setting} seed={self.seed}".lstrip()

    def identity(self) -> Identity:
        identity: Identity = {"id": self.id, "seed": self.seed, "grid": self.grid}
        if self.method is not None:
            identity["method"] = self.method
        return identity

    def program_env(self) -> Callable[[parameters.Values], Env]:
        """The environment of any run of its program, from that run's `env_floats`, which may be traced."""
        return parameters.opened(self.env, self.env_floats).at if self.env_floats else lambda floats: self.env


class Plan(NamedTuple):
    experiment: Experiment  # Resolved: it needs no preset and no default.
    algorithms: Algorithms
    runs: list[Run]

    @property
    def algorithm(self) -> Algorithm:
        """The first method's."""
        return self.algorithms[self.runs[0].method]

    @property
    def programs(self) -> list[list[Run]]:
        ordered = sorted(self.runs, key=lambda run: run.program)
        return [list(runs) for _, runs in itertools.groupby(ordered, key=lambda run: run.program)]


def make(experiment: Experiment, algorithms: Algorithms | None = None, env_at: EnvAt | None = None) -> Plan:
    """Checks all that can be checked without compiling.

    A stored run brings its own algorithms and environments, and itself says which runs share a program.
    """
    experiment = dataclasses.replace(experiment, env=registry.canonical(experiment.env))
    names = experiment.method_names
    algorithms = algorithms or {x: algorithm_files.load(experiment.of_method(x).algorithm) for x in names}
    methods = {name: _of_method(experiment, name, algorithms) for name in names}
    whole_grid = {key: values for method in methods.values() for key, values in method.grid.items()}
    grid_names = grids.named(experiment.names, whole_grid)
    count = sum(math.prod(map(len, x.grid.values())) for x in methods.values()) * len(experiment.seeds)
    if count > MAX_RUNS:
        raise InputError(f"The grid and the seeds make {count:_} runs, past the limit of {MAX_RUNS:_}.")

    build = env_at or _builder(experiment.env, methods)
    runs: list[Run] = []
    unused: list[Mapping[str, str]] = []  # For each run.
    for name in names:
        with _blaming(name):
            given = {plain(key.partition(".")[0]) for key in (*methods[name].config, *methods[name].grid)}
            methods[name] = _resolved(methods[name], algorithms[name], functools.partial(build, name))
            for point in grids.points(methods[name].grid):
                run, reasons = _first_run(methods[name], algorithms[name], name, point, build(name, point))
                runs += [run._replace(id=number, seed=x) for number, x in enumerate(experiment.seeds, len(runs))]
                reasons = {key: x for key, x in reasons.items() if given & {plain(key.partition(".")[0]), "schedules"}}
                unused += [reasons] * len(experiment.seeds)
    _refuse_unused(runs, unused, is_recorded=experiment.format is not None)
    runs = _with_known_tasks(runs, methods)
    runs = runs if env_at else _with_programs(runs, algorithms)
    return Plan(dataclasses.replace(_joined(methods), names=grid_names), algorithms, runs)


@contextlib.contextmanager
def _blaming(method: str | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if method is None:
            raise
        raise InputError(f"methods.{method}: {error}") from error


def _of_method(experiment: Experiment, name: str | None, algorithms: Algorithms) -> Experiment:
    """With its grid checked, and without those of the file's settings that only another method's algorithm has."""
    cls = algorithms[name].file.Config
    others = {plain(key) for x in algorithms.values() for key in field_types(x.file.Config)}
    others -= set(map(plain, field_types(cls)))

    def applicable(table: Mapping[str, Any]) -> Point:
        return {key: x for key, x in table.items() if plain(key.partition(".")[0]) not in others}

    shared = dataclasses.replace(experiment, config=applicable(experiment.config), grid=applicable(experiment.grid))
    with _blaming(name):
        method = shared.of_method(name)
        grid = grids.checked(method.grid, cls)
        return dataclasses.replace(method, grid=grid, names=grids.named(method.names, grid))


def _builder(name: str, methods: Mapping[str | None, Experiment]) -> EnvAt:
    """Each environment is built once."""
    maker = functools.cache(lambda: registry.find(name))
    envs: dict[str, Env] = {}

    def env_at(method: str | None, point: Point) -> Env:
        options = layers.env_options(methods[method], point, maker())
        if (key := json.dumps(options, sort_keys=True, default=str)) not in envs:
            envs[key] = registry.build(name, maker(), options)
        return envs[key]

    return env_at


def _resolved(method: Experiment, algorithm: Algorithm, env_at: Callable[[Point], Env]) -> Experiment:
    """With every field of its Config."""
    own = layers.chosen(dict(method.config), method.grid, algorithm.file.Config)
    env, size = env_at(next(grids.points(method.grid))), method.preset_size
    preset: Point = {}
    if method.preset:
        preset, size = layers.tuned(algorithm, method.env, env, own, method.grid, size)
    config = layers.stacked(algorithm, preset, own, env)
    return dataclasses.replace(method, algorithm=algorithm.name, config=config, preset=False, preset_size=size)


def _first_run(
    method: Experiment, algorithm: Algorithm, name: str | None, point: Point, env: Env
) -> tuple[Run, Mapping[str, str]]:
    """A run at this point, and why some of its settings would do nothing."""
    reasons: Mapping[str, str] = {}
    with algorithm.source.running("checking its Config"):
        config = schedules.checked(algorithm.file.Config(**layers.settings_at(method.config, point, env)))
        try:
            training.check_settings(config, env, algorithm.file.check)
        except UnusedSettings as error:
            reasons = error.reasons
    return Run(0, 0, point, config, env, 0, _task(config, env), name), reasons


def _refuse_unused(runs: Sequence[Run], unused: Sequence[Mapping[str, str]], is_recorded: bool) -> None:
    """A value must take effect in some run. What an earlier run has recorded is trained as it was."""

    def value(run: Run, name: str) -> object:
        return dict(dotted(vars(run.config))).get(name)

    for name in dict.fromkeys(itertools.chain(*unused)):
        used = {value(run, name) for run, reasons in zip(runs, unused, strict=True) if name not in reasons}
        idle = [x[name] for run, x in zip(runs, unused, strict=True) if name in x and value(run, name) not in used]
        if idle and not is_recorded:
            raise UnusedSettings({name: idle[0]})
        if idle:
            warnings.warn(str(UnusedSettings({name: idle[0]})), stacklevel=2)


def _with_known_tasks(runs: Sequence[Run], methods: dict[str | None, Experiment]) -> list[Run]:
    """Also notes each task in `methods`, so that a stored run keeps it, whatever later releases would guess."""
    tasks = {}
    for name, method in methods.items():
        found = {task_terms.patterns(run.env) for run in runs if run.method == name}
        if method.config.get("task") == () and len(found) == 1:
            tasks[name] = found.pop()
            methods[name] = dataclasses.replace(method, config={**method.config, "task": tasks[name]})

    def with_task(run: Run) -> Run:
        return run._replace(config=dataclasses.replace(run.config, task=run.config.task or tasks[run.method]))

    return [with_task(run) if run.method in tasks else run for run in runs]


def _with_programs(runs: Sequence[Run], algorithms: Algorithms) -> list[Run]:
    families = sharing.families([run.env for run in runs])
    keys = [(algorithms[run.method].name, families[id(run.env)].number, jax.tree.structure(run.config)) for run in runs]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return [
        run._replace(program=numbers[key], env_floats=families[id(run.env)].floats)
        for run, key in zip(runs, keys, strict=True)
    ]


def _joined(methods: Mapping[str | None, Experiment]) -> Experiment:
    if None in methods:
        return methods[None]
    tables = {
        str(name): Method(algorithm=x.algorithm, config={**x.config}, env_options={**x.env_options}, grid={**x.grid})
        for name, x in methods.items()
    }
    return dataclasses.replace(next(iter(methods.values())), config={}, env_options={}, grid={}, methods=tables)


def _task(config: RunConfig, env: Env) -> tuple[str, ...]:
    """A group that holds one of the task's terms is the task with all of its own."""
    fields = contract.shared_fields(config)
    named = task_terms.terms(env, fields.task)
    if getattr(config, "weighting", None) != "auto" or not fields.groups:
        return named
    groups = rewards.partition(env.terms, fields.groups, env.remainder_term)
    is_task = groups.with_task(task_terms.mask(env, named)).is_task
    return tuple(term for term, row in zip(env.terms, groups.membership, strict=True) if row[is_task].any())
