"""Rebuilding a run folder's runs from its record. Only `plan`, which is for training on, needs the algorithm's code."""

import dataclasses
import functools
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax

from purejaxgdpo.core import preferences, rewards, schedules
from purejaxgdpo.core.errors import InputError, plain
from purejaxgdpo.envs import Env, registry
from purejaxgdpo.envs.description import Described, describe
from purejaxgdpo.envs.options import Maker, resolve
from purejaxgdpo.envs.sim2real import parameters
from purejaxgdpo.envs.wrappers import with_runtime
from purejaxgdpo.runner.evaluation.saved_policy import SavedPolicy
from purejaxgdpo.runner.experiment import algorithm_files, layers, plan
from purejaxgdpo.runner.experiment.algorithm_files import Algorithm
from purejaxgdpo.runner.experiment.plan import Plan, Run
from purejaxgdpo.runner.storage import code_copies, stored_settings
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.migration import forks, records
from purejaxgdpo.runner.storage.schema import Program, RunEntry


def _text(table: Mapping[str, Any]) -> str:
    return json.dumps(table, sort_keys=True, default=str)


class Stored:
    """Nothing is run until it is asked for, so a policy can be had without its environment."""

    def __init__(self, folder: Folder, to_train: bool = False, overrides: Mapping[str, Any] = {}) -> None:
        """`overrides` are environment options that go over the stored ones."""
        self.folder, self.overrides, self.record = folder, overrides, folder.read_record()
        self.settings = stored_settings.read(folder, self.record, to_train)
        self.copies = code_copies.Copies(folder, self.record["sources"])
        self._envs: dict[str, Env] = {}

    def program(self, run: int) -> Program:
        """Its entry in run.json."""
        if not 0 <= run < (count := len(self.record["runs"])):
            raise InputError(f"{self.folder.path} has no run {run}: its runs are 0 to {count - 1}.")
        return self.record["programs"][self.record["runs"][run]["program"]]

    def run(self, number: int, with_env: bool = True) -> Run:
        """Its config is plain data. Without `with_env`, its environment is only `Described`, where it can be."""
        program, entry = self.program(number), self.record["runs"][number]
        real, method = functools.partial(self._env, entry), entry.get("method")
        env = real() if with_env or not program["environment"] else Described(program["environment"], real)
        settings = schedules.last_settings(
            layers.settings_at(self.settings.of_method(method).config, entry["grid"], env)
        )
        config = SimpleNamespace(**{name: tuple(x) if isinstance(x, list) else x for name, x in settings.items()})
        return Run(number, entry["seed"], entry["grid"], config, env, entry["program"], tuple(program["task"]), method)

    def policy(self, run: Run, arrays: Arrays) -> SavedPolicy:
        """How a program's runs act. `arrays` are one run's."""
        program = self.program(run.id)
        entry, objectives = program["policy"], len(program["objectives"])
        if not entry or not SavedPolicy(entry, run.env, objectives).is_readable():
            source = self.copies.open(Path(self.settings.of_method(run.method).algorithm))
            entry = program["policy"] = forks.policy(source, vars(run.config), run.env, arrays, objectives)
        return SavedPolicy(entry, run.env, objectives)

    def preference_space(self, run: Run) -> preferences.Space | None:
        program = self.program(run.id)
        if not program["objectives"]:
            return None
        heads = {name: terms for name, terms in program["value_heads"].items() if terms}
        groups = rewards.partition(run.env.terms, heads, program["remainder"])
        return preferences.Space(tuple(program["objectives"]), groups)

    def algorithms(self) -> plan.Algorithms:
        return {method: self._algorithm(method) for method in self.settings.method_names}

    def _algorithm(self, method: str | None) -> Algorithm:
        """Today's code for a built-in one, and otherwise the folder's copy of the user's file."""
        name = self.settings.of_method(method).algorithm
        if name == algorithm_files.IN_SCRIPT:
            raise InputError(f"The algorithm of {self.folder.path} was part of a script, so only that can train on.")
        if method is None and self.record["built_in"]:
            return algorithm_files.load(self.record["built_in"])._replace(name=name)
        if not name.endswith(".py"):
            return algorithm_files.load(name)
        try:
            return algorithm_files.from_source(name, self.copies.open(Path(name)))
        except InputError as error:
            raise InputError(
                f"{error}. If it was written for an earlier release, bring that copy up to date as CHANGELOG.md shows, "
                f"or start a new run with --init-from {shlex.quote(str(self.folder.path))}."
            ) from error

    def plan(self) -> Plan:
        entries = {(entry.get("method"), _text(entry["grid"])): entry for entry in self.record["runs"]}
        made = plan.make(
            self.settings, self.algorithms(), lambda method, point: self._env(entries[method, _text(point)])
        )
        made = made._replace(runs=list(map(self._as_recorded, made.runs)))
        for run, program in ((runs[0], self.program(runs[0].id)) for runs in made.programs):
            if (run.updates, run.steps_per_update) != (program["updates"], program["steps_per_update"]):
                edit = f"it had {program['updates']} updates of {program['steps_per_update']} steps"
                stored_settings.object_to_edit(self.folder, edit, to_train=True)
        return made

    def _as_recorded(self, run: Run) -> Run:
        program, number = self.program(run.id), self.record["runs"][run.id]["program"]
        floats = parameters.floats(run.env) if (varied := program.get("varied", ())) else {}
        return run._replace(task=tuple(program["task"]), program=number, env_floats={x: floats[x] for x in varied})

    @functools.cached_property
    def _maker(self) -> Maker:
        if self.record["x64"]:
            jax.config.update("jax_enable_x64", True)
        return registry.find(self.settings.env, self.copies.open)._replace(overrides=self.overrides)

    def _env(self, entry: RunEntry) -> Env:
        """On the physics that the run began with, where this machine has that."""
        program, maker = self.record["programs"][entry["program"]], self._maker
        if program.get("passes_on_conditions"):  # Its function got them, whether it read them or not.
            probe = maker.reads
            maker = maker._replace(reads=lambda name, own: name not in self.overrides or probe(name, own))
        base = records.env_options(
            self.record, self.settings.of_method(entry.get("method")).env_options, maker.defaults
        )
        options = layers.env_options(dataclasses.replace(self.settings, env_options=base), entry["grid"], maker)
        if (key := _text(options)) not in self._envs:
            any_kernel = any(program["kernel"] for program in self.record["programs"])

            def build(given: Any) -> Env:
                kernel = None if any_kernel and given.kernel is not False else False
                return maker.build(given._replace(kernel=kernel, stored=program))

            try:
                env = registry.build(self.settings.env, maker._replace(build=build), options, program)
            finally:
                self.copies.report_changes()
            if any(plain(name).startswith("randomize") for name in self.overrides):
                registry.check_randomizer(env, resolve(options, maker).randomize)
            if self.overrides:
                self._check_fit(env, program["environment"] or describe(Stored(self.folder).run(entry["id"]).env))
            self._envs[key] = env if program["kernel"] or self.overrides else with_runtime(env, kernel=False)
        return self._envs[key]

    def _check_fit(self, env: Env, trained: Mapping[str, Any] | None) -> None:
        now = describe(env)
        for part in ("observation", "critic_only", "actions", "terms") if trained and now else ():
            before, after = (list(x[part]) if part == "terms" else x[part] for x in (trained or {}, now or {}))
            if before != after:
                raise InputError(
                    f"With the options {dict(self.overrides)}, the environment's {part} would be {after}, and the "
                    f"policy was trained with {before}."
                )
