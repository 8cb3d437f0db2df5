"""Running an experiment from start to summary, or from wherever it was stopped."""

import contextlib
import itertools
import platform
import re
import shutil
import time
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from purejaxgdpo.core import contract
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import registry
from purejaxgdpo.runner import (
    borrowing,
    checkpoints,
    experiment,
    flat_state,
    hosts,
    memory,
    placement,
    program,
    trained,
)
from purejaxgdpo.runner import plan as plans
from purejaxgdpo.runner.checkpoints import Wave
from purejaxgdpo.runner.experiment import Experiment
from purejaxgdpo.runner.folder import FORMAT, Folder, versions, write_json
from purejaxgdpo.runner.plan import Plan, Run
from purejaxgdpo.runner.wave_loop import Outputs, WaveLoop


def start(wanted: Experiment, folder: Folder) -> dict[str, Any]:
    """Train a new experiment into `folder`, and give its summary."""
    hosts.on_writer(folder.refuse_if_used)
    plan = plans.make(wanted)
    borrowed = hosts.on_writer(lambda: borrowing.read(plan))
    existed = folder.path.exists()
    sweep = Sweep(plan, folder, borrowed, strict_split=True)
    with contextlib.ExitStack() as cleanup:

        def create() -> None:
            cleanup.callback(folder.create(lambda draft: _fill(draft, plan, borrowed)).release)

        hosts.on_writer(create)
        try:
            return sweep.run([])
        except InputError:
            if hosts.is_writer() and not folder.metrics.exists():  # Nothing ran, so the name is free for another try.
                folder.discard(keep_folder=existed)
            raise


def resume(folder: Folder) -> dict[str, Any]:
    """Continue from the last sound checkpoints, to the same end as an unbroken run."""
    record = folder.read_record()
    with contextlib.ExitStack() as cleanup:

        def reopen() -> list[Wave]:
            cleanup.callback(folder.lock().release)
            return [wave for wave, _ in checkpoints.latest(folder, tidy=True)]

        waves = hosts.on_writer(reopen)
        if record["versions"]["jax"] != jax.__version__:
            notice = f"This run began on JAX {record['versions']['jax']}, so it will not match an unbroken one exactly."
            warnings.warn(notice, stacklevel=2)
        borrowed = hosts.on_writer(lambda: borrowing.stored(folder))
        return Sweep(trained.stored_plan(folder), folder, borrowed, strict_split=False).run(waves)


def _fill(folder: Folder, plan: Plan, borrowed: tuple[flat_state.Arrays, Any]) -> None:
    folder.experiment.write_text(experiment.dumps(plan.experiment), encoding="utf-8")
    shutil.copyfile(plan.algorithm.source, folder.algorithm)
    if user_file := registry.file_and_function(plan.experiment.env):
        shutil.copyfile(user_file[0], folder.environment)
    if borrowed[0]:
        checkpoints.write(folder.borrowed, *borrowed)
    record = {
        "format": FORMAT,
        "id": uuid.uuid4().hex[:16],
        "algorithm": plan.experiment.algorithm,
        "env": plan.experiment.env,
        "versions": versions(),
        "hardware": {
            "device": jax.devices()[0].device_kind,
            "devices": jax.device_count(),
            "processes": jax.process_count(),
            "system": f"{platform.system()} {platform.machine()}",
        },
        "programs": [
            {
                "terms": dict(run.env.reward_weights),
                "value_heads": borrowing.value_heads(run),
                "matmul_precision": getattr(run.config, "matmul_precision", "highest"),
                "updates": contract.num_updates(run.config, run.env),
                "warmup_updates": contract.warmup_updates(run.config, run.env),
                "steps_per_update": contract.steps_per_update(run.config, run.env),
            }
            for run, *_ in plan.programs
        ],
        "runs": [{**run.identity(), "program": run.program} for run in plan.runs],
    }
    write_json(folder.record, record)


class Sweep:
    """Sizes the waves of each program, compiles it, and trains them in turn."""

    def __init__(self, plan: Plan, folder: Folder, borrowed: tuple[flat_state.Arrays, Any], strict_split: bool) -> None:
        self.plan, self.folder, self.settings = plan, folder, plan.experiment
        firsts = [runs[0] for runs in plan.programs]
        self.splits = [self._split(runs, strict_split) for runs in plan.programs]
        self.templates = [program.state_template(plan.algorithm, run) for run in firsts]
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
        self.sizes = [
            memory.wave_size(len(runs), need, self.budget, jax.device_count() // split)
            for runs, need, split in zip(plan.programs, self.needs, self.splits, strict=True)
        ]
        self.compiled: dict[tuple[int, int], tuple[program.Trainer, program.Evaluator]] = {}

    def _split(self, runs: list[Run], strict: bool) -> int:
        wanted = self.settings.devices_per_run
        if not strict and wanted and placement.split_problem(runs[0], wanted):
            wanted = None  # Resumed on other devices.
        return placement.choose_split(runs[0], len(runs), wanted)

    def run(self, waves: list[Wave]) -> dict[str, Any]:
        self._announce(waves)
        with self._outputs() as outputs:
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
            summary = self._summary(waves)
            hosts.on_writer(lambda: write_json(self.folder.summary, summary))
        return summary

    @contextlib.contextmanager
    def _outputs(self) -> Iterator[Any]:
        outputs = Outputs(self.plan, self.folder) if hosts.is_writer() else None
        try:
            yield outputs
        finally:
            if outputs and outputs.wandb:
                outputs.wandb.close()

    def _announce(self, saved: list[Wave]) -> None:
        waves = sum(-(-len(runs) // size) for runs, size in zip(self.plan.programs, self.sizes, strict=True))
        peak = max(need * size for need, size in zip(self.needs, self.sizes, strict=True))
        facts = [
            _counted(len(self.plan.runs), "run"),
            _counted(len(self.sizes), "program"),
            *([_counted(waves, "wave")] if waves > len(self.sizes) else []),
            f"estimated memory {memory.describe(peak)}",
            _counted(jax.device_count(), f"{jax.devices()[0].device_kind} device"),
            *([f"each run split over {max(self.splits)}"] if max(self.splits) > 1 else []),
        ]
        hosts.say(
            f"{self.settings.algorithm} on {self.settings.env}: {', '.join(facts)}. Writing to {self.folder.path}"
        )
        for wave in saved:
            if wave.results is None:
                hosts.say(f"Resuming {_counted(len(wave.runs), 'run')} from update {wave.update}.")

    def _new_wave(self, index: int, waiting: list[int], waves: list[Wave], outputs: Any) -> Wave:
        """Train the next runs of a program. If they don't fit after all, try half as many."""
        number = next(n for n in itertools.count() if all(wave.number != n for wave in waves))
        while True:
            runs = waiting[: self.sizes[index]]
            wave = Wave(number, runs, diverged_at=[0] * len(runs))
            try:
                self._train(wave, outputs)
                return wave
            except (MemoryError, jax.errors.JaxRuntimeError) as error:
                if not is_out_of_memory(error) or wave.update or self.sizes[index] == 1:
                    raise
            self.sizes[index] = (self.sizes[index] + 1) // 2
            hosts.say(f"That is too much for the memory. Going on in waves of {self.sizes[index]}.")

    def _train(self, wave: Wave, outputs: Any) -> None:
        index = self.plan.runs[wave.runs[0]].program
        began = time.monotonic()
        size = max(len(wave.runs), self.sizes[index])
        trainer, evaluator = self._compile(self.plan.runs[wave.runs[0]], size)
        used = trainer.placement.run_devices * trainer.placement.split
        if trainer.wait() * used > self.budget and size > 1 and not wave.update:
            raise MemoryError  # By the compiler's own count.
        if jax.default_backend() == "cpu" and used == jax.device_count():
            evaluator.compiled.result()  # With no idle core to finish on, it would slow training down.
        loop = WaveLoop(self.plan, wave, trainer, evaluator, outputs)
        if wave.update:
            state = trainer.put(hosts.on_writer(lambda: checkpoints.load(self.folder, wave)))
        else:
            state = jax.block_until_ready(loop.start(self.borrowed[index]))
        wave.width = trainer.placement.width
        wave.compile_seconds += time.monotonic() - began
        loop.train(state)

    def _compile(self, run: Run, size: int) -> tuple[program.Trainer, program.Evaluator]:
        if (run.program, size) not in self.compiled:
            which = f" program {run.program + 1} of {len(self.sizes)}" if len(self.sizes) > 1 else ""
            hosts.say(f"Compiling{which}...")
            shared = self.plan.algorithm, run, self.templates[run.program]
            trainer = program.Trainer(*shared, placement.place(size, self.splits[run.program]))
            evaluator = program.Evaluator(*shared, placement.place(size), self.settings.eval_episodes)
            self.compiled = {(run.program, size): (trainer, evaluator)}  # Earlier programs are done with.
        return self.compiled[run.program, size]

    def _summary(self, waves: list[Wave]) -> dict[str, Any]:
        runs = sorted((result for wave in waves for result in wave.results or []), key=lambda result: result["id"])
        train_seconds = sum(wave.train_seconds for wave in waves)
        return {
            "format": FORMAT,
            "algorithm": self.settings.algorithm,
            "env": self.settings.env,
            "compilations": len({(self.plan.runs[wave.runs[0]].program, wave.width) for wave in waves}),
            "compile_seconds": round(sum(wave.compile_seconds for wave in waves), 3),
            "train_seconds": round(train_seconds, 3),
            "steps_per_second": round(sum(result["env_steps"] for result in runs) / train_seconds),
            "runs": runs,
        }


def is_out_of_memory(error: Exception) -> bool:
    on_device = isinstance(error, jax.errors.JaxRuntimeError) and re.search(
        "RESOURCE_EXHAUSTED|Out of memory", str(error)
    )
    return isinstance(error, MemoryError) or bool(on_device)


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
