"""Dividing a plan's runs into waves that fit the memory, and training those in turn."""

import contextlib
import functools
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax

from purejaxgdpo.core import preferences
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.runner.evaluation.player import Case, Player
from purejaxgdpo.runner.experiment import Experiment
from purejaxgdpo.runner.experiment.plan import Plan, Run
from purejaxgdpo.runner.logging.outputs import Outputs, write_summary
from purejaxgdpo.runner.storage import checkpoints, flat_state, migration
from purejaxgdpo.runner.storage.checkpoints import Wave
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.schema import Summary
from purejaxgdpo.runner.training import audit, borrowing, hosts, memory, placement, program
from purejaxgdpo.runner.training.policy_state import PolicyState
from purejaxgdpo.runner.training.wave_loop import WaveLoop
from purejaxgdpo.user_code import aliases


class Sweep:
    """Sizes the waves of each program, compiles it, and trains them in turn."""

    def __init__(self, plan: Plan, folder: Folder, borrowed: tuple[flat_state.Arrays, Any], is_new: bool) -> None:
        self.plan, self.folder = plan, folder
        firsts = [runs[0] for runs in plan.programs]
        self.templates = [program.state_template(plan.algorithms[run.method], run) for run in firsts]
        for run, template in zip(firsts, self.templates, strict=True):
            if is_new and not plan.algorithms[run.method].is_built_in:
                audit.check_steps(plan.algorithms[run.method], run, template)
        self.policies = [PolicyState(plan.algorithms[run.method], run) for run in firsts]
        self.splits = [self._split(runs, is_new) for runs in plan.programs]
        self.borrowed = [
            borrowing.fitting(plan, run, jax.eval_shape(flat_state.flatten, like), *borrowed) if borrowed[0] else {}
            for run, like in zip(firsts, self.templates, strict=True)
        ]
        self.needs = [memory.estimate(run, like) for run, like in zip(firsts, self.templates, strict=True)]
        available = hosts.on_writer(memory.available)
        if max(self.needs) > 3 * available:
            raise InputError(
                f"One run needs about {memory.describe(max(self.needs))}, and {memory.describe(available)} is free. "
                "Lower num_envs, rollout_steps or hidden_sizes."
            )
        self.budget = int(self.settings.max_memory_gb * 1e9) if self.settings.max_memory_gb else available
        if self.settings.max_memory_gb and max(self.needs) > self.budget:
            warnings.warn(
                f"One run alone needs about {memory.describe(max(self.needs))}, which is more than max_memory_gb. "
                "To stay under it, lower num_envs, rollout_steps or hidden_sizes.",
                stacklevel=2,
            )
        self.sizes = [
            memory.wave_size(len(runs), need, self.budget, jax.device_count() // split)
            for runs, need, split in zip(plan.programs, self.needs, self.splits, strict=True)
        ]
        for index, most in enumerate(map(memory.most_runs_for_warp, firsts, self.splits)):
            self.sizes[index] = hosts.smallest(min(self.sizes[index], most or self.sizes[index]))
        self.compiled: dict[tuple[int, int], tuple[program.Trainer, Callable[[], Player]]] = {}

    @property
    def settings(self) -> Experiment:
        return self.plan.experiment

    def _split(self, runs: list[Run], is_new: bool) -> int:
        wanted, algorithm = self.settings.devices_per_run, self.plan.algorithms[runs[0].method]
        if not is_new and wanted and placement.split_problem(runs[0], wanted):
            wanted = None  # Resumed on other devices.
        split = placement.choose_split(runs[0], len(runs), wanted)
        if split == 1 or algorithm.is_built_in:
            return split
        problem = audit.split_problem(algorithm, runs[0], self.templates[runs[0].program], split)
        if problem and wanted and is_new:
            raise InputError(f"{problem}, or set devices_per_run = 1.")
        if problem:
            warnings.warn(f"{problem}. Until then each run stays on one device.", stacklevel=2)
        return 1 if problem else split

    def run(self, waves: list[Wave]) -> Summary:
        for wave in waves:  # As the runs before, since a wave's size can change their rounding.
            self.sizes[self.plan.runs[wave.runs[0]].program] = len(wave.runs)
            if wave.results and wave.update < self.plan.runs[wave.runs[0]].updates and not all(wave.diverged_at):
                wave.results, wave.extended_at = None, wave.update
        self._announce(waves)
        is_over = sum(len(wave.results or ()) for wave in waves) == len(self.plan.runs)
        if is_over and not (self.settings.wandb and hosts.on_writer(self.folder.wandb_ledger.exists)):
            return self._conclude(waves)
        with self._outputs() as outputs:
            hosts.on_writer(lambda: outputs.catch_up(waves))
            if not is_over:
                self._train_the_rest(waves, outputs)
            concluded = self._conclude(waves)
            while left := hosts.on_writer(lambda: outputs.backlog(seconds=30)):
                hosts.say(
                    f"All is saved. Weights & Biases has {counted(left, 'run')} to go; `resume` can send them too."
                )
        return concluded

    def _conclude(self, waves: list[Wave]) -> Summary:
        return hosts.on_writer(lambda: write_summary(self.folder, summary(self.plan, waves)))

    def _train_the_rest(self, waves: list[Wave], outputs: Outputs) -> None:
        hosts.on_writer(lambda: migration.commit(self.folder))
        hosts.on_writer(lambda: outputs.rewind(waves))
        for wave in waves:
            if wave.results is None:
                self._train(wave, outputs)
        for index, runs in enumerate(self.plan.programs):
            taken = {run for wave in waves for run in wave.runs}
            waiting = [run.id for run in runs if run.id not in taken]
            while waiting:
                waves.append(self._new_wave(index, waiting, waves, outputs))
                waiting = waiting[len(waves[-1].runs) :]

    @contextlib.contextmanager
    def _outputs(self) -> Iterator[Any]:
        opened: list[Outputs] = []
        hosts.on_writer(lambda: opened.append(Outputs(self.plan, self.folder)))  # Every host hears of a refusal.
        try:
            yield opened[0] if opened else None
        finally:
            for outputs in opened:
                outputs.close()

    def _announce(self, saved: list[Wave]) -> None:
        waves = sum(-(-len(runs) // size) for runs, size in zip(self.plan.programs, self.sizes, strict=True))
        peak = max(need * size for need, size in zip(self.needs, self.sizes, strict=True))
        facts = [
            counted(len(self.plan.runs), "run"),
            counted(len(self.sizes), "program"),
            *([counted(waves, "wave")] if waves > len(self.sizes) else []),
            f"estimated memory {memory.describe(peak)}",
            counted(jax.device_count(), f"{jax.devices()[0].device_kind} device"),
            *([f"each run split over {max(self.splits)}"] if max(self.splits) > 1 else []),
        ]
        algorithm, env = aliases.reveal((self.settings.algorithm, self.settings.env))
        algorithm = counted(len(self.settings.methods), "method") if self.settings.methods else algorithm
        hosts.say(f"{algorithm} on {env}: {', '.join(facts)}. Writing to {self.folder.path}")
        for wave in saved:
            if wave.results is None:
                hosts.say(f"Resuming {counted(len(wave.runs), 'run')} from update {wave.update}.")

    def _new_wave(self, index: int, waiting: list[int], waves: list[Wave], outputs: Outputs) -> Wave:
        """Train the next runs of a program. If they don't fit after all, try half as many."""
        number = next(n for n in itertools.count() if all(wave.number != n for wave in waves))
        while True:
            runs = waiting[: self.sizes[index]]
            wave = Wave(number, runs, diverged_at=[0] * len(runs))
            try:
                self._train(wave, outputs)
                return wave
            except (MemoryError, jax.errors.JaxRuntimeError) as error:
                if not memory.is_out_of_memory(error) or wave.update or self.sizes[index] == 1:
                    raise
            self.sizes[index] = (self.sizes[index] + 1) // 2
            hosts.say(f"That is too much for the memory. Going on in waves of {self.sizes[index]}.")

    def _train(self, wave: Wave, outputs: Outputs) -> None:
        index = self.plan.runs[wave.runs[0]].program
        began = time.monotonic()
        size = wave.width or self.sizes[index]
        trainer, player = self._compile(self.plan.runs[wave.runs[0]], size)
        used = trainer.placement.run_devices * trainer.placement.split
        is_crowded = jax.default_backend() == "cpu" and used == jax.device_count()
        if is_crowded:
            player()
        if trainer.wait() * used > self.budget and size > 1 and not wave.update:
            raise MemoryError  # By the compiler's own count.
        if is_crowded:
            player().wait()  # With no idle core to finish on, it would slow training down.
        loop = WaveLoop(self.plan, wave, trainer, player, self.policies[index], outputs)
        if wave.update:
            state = loop.resume(hosts.on_writer(lambda: checkpoints.load(self.folder, wave)))
        else:
            state = jax.block_until_ready(loop.start(self.borrowed[index]))
        wave.width = trainer.placement.width
        wave.compile_seconds += time.monotonic() - began
        loop.train(state)

    def _compile(self, run: Run, size: int) -> tuple[program.Trainer, Callable[[], Player]]:
        algorithm, where = self.plan.algorithms[run.method], placement.place(size, self.splits[run.program])
        if (run.program, where.width) not in self.compiled:
            which = f" program {run.program + 1} of {len(self.sizes)}" if len(self.sizes) > 1 else ""
            hosts.say(f"Compiling{which}...")
            trainer = program.Trainer(algorithm, run, self.templates[run.program], where)
            policies = self.policies[run.program]
            example = Case.of(run, policies.saved, policies.shapes, preferences.shares(policies.preference_space, None))
            episodes = self.settings.eval_episodes
            player = functools.cache(lambda: Player(run, policies.saved, example, size, episodes, greedy=False))
            self.compiled = {(run.program, where.width): (trainer, player)}  # Earlier programs are done with.
        return self.compiled[run.program, where.width]


def summary(plan: Plan, waves: list[Wave]) -> Summary:
    runs = sorted((result for wave in waves for result in wave.results or []), key=lambda result: result["id"])
    train_seconds = sum(wave.train_seconds for wave in waves)
    return {
        "format": migration.FORMAT,
        "algorithm": plan.experiment.algorithm,
        "env": plan.experiment.env,
        "compilations": len({(plan.runs[wave.runs[0]].program, wave.width) for wave in waves}),
        "compile_seconds": round(sum(wave.compile_seconds for wave in waves), 3),
        "train_seconds": round(train_seconds, 3),
        "steps_per_second": round(sum(result["env_steps"] for result in runs) / train_seconds) if train_seconds else 0,
        "runs": runs,
    }


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
