"""Rebuilding a run folder's runs from its own settings and its own copies of the code."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from purejaxgdpo import user_code
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import Env, registry
from purejaxgdpo.envs.description import Described, describe
from purejaxgdpo.envs.options import Maker, Options, Unsure, resolve
from purejaxgdpo.envs.wrappers import with_kernel
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import algorithm_files, grid, plan
from purejaxgdpo.runner.experiment.algorithm_files import Algorithm
from purejaxgdpo.runner.experiment.plan import Plan, Run
from purejaxgdpo.runner.storage import code_copies, stored_settings
from purejaxgdpo.runner.storage.folder import Folder


class Stored:
    """Nothing is run until it is asked for, so a policy can be had without its environment."""

    def __init__(self, folder: Folder, to_train: bool = False, overrides: Mapping[str, Any] = {}) -> None:
        """`overrides` are environment options that go over the stored ones."""
        self.overrides = overrides
        self.folder, self.to_train, self.record = folder, to_train, folder.read_record()
        self.settings = stored_settings.read(folder, self.record, to_train)
        self.copies = code_copies.Copies(folder, self.record["sources"]) if self.record["format"] > 1 else None
        if not self.copies:
            self._mark_lost_nulls()

    @functools.cached_property
    def algorithm(self) -> Algorithm:
        name = self.settings.algorithm
        if name in algorithm_files.BUILT_IN:
            return algorithm_files.from_source(name, user_code.original(self.folder.algorithm))
        return algorithm_files.from_source(name, self._open(Path(name), "algorithm.py"))

    @functools.cached_property
    def maker(self) -> Maker:
        """Builds environments on the physics that the run began with, where this machine has that."""
        maker = registry.find(self.settings.env, lambda original: self._open(original, "environment.py"))
        maker = maker._replace(overrides=self.overrides)
        any_kernel = any(program.get("kernel") for program in self.record["programs"])

        def build(options: Options) -> Env:
            wanted = None if any_kernel and options.kernel is not False else False
            return maker.build(options._replace(kernel=wanted, stored=self._program_with(options, maker)))

        if self.record.get("x64"):
            jax.config.update("jax_enable_x64", True)
        return maker._replace(build=build)

    def _points(self) -> Iterator[Mapping[str, Any]]:
        return grid.points(grid.checked(self.settings.grid, self.algorithm.file.Config))

    def _program_with(self, options: Options, maker: Maker) -> Mapping[str, Any]:
        """The record of the first program whose environment has these options."""
        for point, run in zip(self._points(), self.record["runs"][:: len(self.settings.seeds)], strict=False):
            if resolve(plan.env_options(self.settings, point, maker), maker) == options:
                return self.record["programs"][run["program"]]
        return self.record["programs"][0]  # The settings were edited, which `plan` reports.

    def plan(self) -> Plan:
        try:
            made = plan.make(self.settings, self.algorithm, self.maker)
        finally:
            self._report_changes()
        if self.overrides:
            for run in made.runs[:: len(self.settings.seeds)]:
                self._check_fit(run.env, self.record["runs"][run.id])
        elif not self.copies:
            self._compare_with_record(made)
        for runs, program in zip(made.programs, self.record["programs"], strict=False):
            if not program.get("kernel") and not self.overrides:
                with_kernel(runs[0].env, False)
        return made

    def run(self, number: int) -> Run:
        """One run. Its environment is only `Described`, where the folder has the description."""
        entry = self.record["runs"][number]
        described = self.record["programs"][entry["program"]].get("environment")
        if not described:
            return self.plan().runs[number]
        point = next(itertools.islice(self._points(), number // len(self.settings.seeds), None))

        @functools.cache
        def real() -> Env:
            try:
                env = registry.build(self.settings.env, self.maker, plan.env_options(self.settings, point, self.maker))
            finally:
                self._report_changes()
            if self.overrides:
                self._check_fit(env, entry)
            return env

        env = Described(described, real)
        config = plan.config_at(self.algorithm, self.settings.config, point, env)
        return Run(number, entry["seed"], point, config, env, entry["program"])

    def _check_fit(self, env: Env, entry: Mapping[str, Any]) -> None:
        trained = self.record["programs"][entry["program"]].get("environment") or describe(self._as_trained(entry))
        now = describe(env)
        for part in ("observation", "critic_only", "actions", "terms") if trained and now else ():
            before, after = (list(x[part]) if part == "terms" else x[part] for x in (trained or {}, now or {}))
            if before != after:
                raise InputError(
                    f"With the options {dict(self.overrides)}, the environment's {part} would be {after}, and the "
                    f"policy was trained with {before}."
                )

    def _as_trained(self, entry: Mapping[str, Any]) -> Env:
        return Stored(self.folder).plan().runs[entry["id"]].env

    def _open(self, original: Path, format_1_name: str) -> user_code.Source:
        if self.copies:
            return self.copies.open(original)
        copy = self.folder.path.absolute() / format_1_name  # Its helpers and assets are still the originals.
        if original.is_file() and copy.is_file() and original.read_bytes() != copy.read_bytes():
            warnings.warn(f"{original} has changed since the run began. The run uses its own copy.", stacklevel=2)
        return dataclasses.replace(user_code.original(original), path=copy, home=original)

    def _report_changes(self) -> None:
        if self.copies:
            self.copies.report_changes()

    def _mark_lost_nulls(self) -> None:
        """Format 1 wrote an option's None as "none". Its run.json has the true values of a grid."""
        options = {name: Unsure(x) if x == "none" else x for name, x in self.settings.env_options.items()}
        grid = dict(self.settings.grid)
        for key in grid.keys() & self.record["runs"][0]["grid"].keys():
            if any(run["grid"][key] is None for run in self.record["runs"]):
                grid[key] = experiment.replaced(grid[key], "none", None)
        self.settings = dataclasses.replace(self.settings, env_options=options, grid=grid)

    def _compare_with_record(self, made: Plan) -> None:
        """In format 1, only run.json can tell that experiment.toml was edited."""
        entries, programs = self.record["runs"], self.record["programs"]
        points = [experiment.replaced(run.grid, None, None) for run in made.runs]  # With lists for tuples, as in JSON.
        same_runs = [(x["seed"], x["grid"]) for x in entries] == list(
            zip((r.seed for r in made.runs), points, strict=True)
        )
        if not same_runs:
            seeds = list(dict.fromkeys(entry["seed"] for entry in entries))
            edit = f"it had {len(entries)} runs, with the seeds {seeds}; {self.folder.record} lists them"
            stored_settings.object_to_edit(self.folder, edit, self.to_train or len(made.runs) < len(entries))
        for run, entry in zip(made.runs, entries, strict=False):
            updates, steps = (programs[entry["program"]][key] for key in ("updates", "steps_per_update"))
            if (run.updates, run.steps_per_update) != (updates, steps):
                edit = f"it had {updates} updates of {steps} steps, or total_steps = {updates * steps}"
                return stored_settings.object_to_edit(self.folder, edit, self.to_train)
