"""Training one wave of runs: a chunk of updates at a time, with logging, evaluating and saving in between."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from purejaxgdpo.core import contract
from purejaxgdpo.runner import checkpoints, hosts, program, trained
from purejaxgdpo.runner.checkpoints import Wave
from purejaxgdpo.runner.flat_state import Arrays
from purejaxgdpo.runner.folder import Folder
from purejaxgdpo.runner.plan import Plan
from purejaxgdpo.runner.progress import Progress
from purejaxgdpo.runner.tables import Table
from purejaxgdpo.runner.wandb_log import WandbLog

_CHUNK_SECONDS = 1.0


class Stopped(Exception):
    """A signal asked training to stop, and it has saved."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


class Outputs:
    """Where results go. Only the writing process has one."""

    def __init__(self, plan: Plan, folder: Folder) -> None:
        self.folder = folder
        self.metrics, self.evaluations = Table(folder.metrics), Table(folder.evaluations)
        self.wandb = WandbLog(plan, folder) if plan.experiment.wandb else None

    def log(self, keys: np.ndarray, names: Sequence[str], values: np.ndarray) -> None:
        self.metrics.append(keys, names, values)
        if self.wandb:
            self.wandb.log(keys, names, values)

    def save(self, wave: Wave, state: Arrays) -> None:
        self.metrics.sync()
        self.evaluations.sync()
        checkpoints.save(self.folder, wave, state)
        if self.wandb and wave.results:
            self.wandb.finish(wave.results)

    def rewind(self, waves: Sequence[Wave]) -> None:
        saved = {run: wave.update for wave in waves for run in wave.runs}
        self.metrics.rewind(saved)
        self.evaluations.rewind(saved)


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note a first Ctrl-C or SIGTERM, so that training can save. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class WaveLoop:
    def __init__(
        self, plan: Plan, wave: Wave, trainer: program.Trainer, evaluator: program.Evaluator, outputs: Any
    ) -> None:
        self.settings, self.wave, self.trainer, self.evaluator = plan.experiment, wave, trainer, evaluator
        self.outputs: Outputs = outputs
        self.runs = [plan.runs[index] for index in wave.runs]
        self.inputs = program.run_inputs(self.runs, trainer.placement)
        self.updates = contract.num_updates(self.runs[0].config, self.runs[0].env)
        self.batch = contract.steps_per_update(self.runs[0].config, self.runs[0].env)
        self.unwritten: tuple[np.ndarray, np.ndarray] | None = None

    def start(self, borrowed: Arrays) -> Arrays:
        state = self.trainer.init(self.inputs)
        if borrowed:
            return self.trainer.put(self._fetch(state) | {name: array[None] for name, array in borrowed.items()})
        return state

    def train(self, state: Arrays) -> None:
        wave, steps_per_update = self.wave, self.batch * len(self.runs)
        progress = Progress(self.updates * steps_per_update, wave.update * steps_per_update)
        chunk, last_saved = 1, time.monotonic()
        with contextlib.closing(progress), _deferred_signals() as signals:
            while not self._is_over():
                began, due = time.monotonic(), self._next_evaluation()
                count = min(chunk, due - wave.update)
                state, *logs = self.trainer.advance(self.inputs, state, wave.update, count)
                self._write()  # The last chunk's rows, while the devices work on this one.
                rows = self._record(count, *hosts.fetch(logs))
                progress.show(count * steps_per_update, self.trainer.metric_names, rows)

                chunk = hosts.largest(self._next_chunk(count, time.monotonic() - began))
                stop = hosts.largest(signals[0] if signals else 0)
                save = stop or hosts.largest(time.monotonic() - last_saved >= self.settings.checkpoint_seconds)
                if not self._is_over() and wave.update == due:
                    self._evaluate(self._fetch(state))
                wave.train_seconds += time.monotonic() - began
                if not self._is_over() and save:
                    self._save(self._fetch(state))
                    last_saved = time.monotonic()
                    if stop:
                        raise Stopped(stop)
            progress.close()
            self._finish(self._fetch(state))
            if stop := hosts.largest(signals[0] if signals else 0):
                raise Stopped(stop)

    def _is_over(self) -> bool:
        return self.wave.update == self.updates or all(self.wave.diverged_at)

    def _next_chunk(self, count: int, seconds: float) -> int:
        """About a second's worth, so that the bar moves and a signal is heard. It changes no result."""
        wanted = min(_CHUNK_SECONDS, self.settings.checkpoint_seconds) * count / max(seconds, 1e-6)
        return int(np.clip(wanted, 1, min(8 * count, self.trainer.longest_chunk)))

    def _next_evaluation(self) -> int:
        count = self.settings.evaluations
        return -(-(self.wave.update * count // self.updates + 1) * self.updates // count)

    def _keys(self, updates: np.ndarray) -> np.ndarray:
        """[updates, runs, 4], as `tables.KEYS`. Steps are counted here, in 64 bits."""
        ids, seeds = np.array([(run.id, run.seed) for run in self.runs], np.int64).T
        updates = updates.astype(np.int64)[:, None]
        return np.stack(np.broadcast_arrays(ids, seeds, updates, updates * self.batch), axis=-1)

    def _record(self, count: int, metrics: np.ndarray, finite: np.ndarray) -> np.ndarray:
        """Note a chunk's divergences and queue its rows. A diverged run's last row is the one where it happened."""
        wave = self.wave
        metrics, finite = metrics[: len(self.runs), :count].swapaxes(0, 1), finite[: len(self.runs), :count]
        updates = wave.update + 1 + np.arange(count)
        for row in np.flatnonzero(~finite.all(axis=1)):
            wave.diverged_at[row] = wave.diverged_at[row] or int(updates[finite[row].argmin()])
        ends = np.array([update or self.updates for update in wave.diverged_at])
        alive = updates[:, None] <= ends
        logged = alive & ((updates[:, None] % self.settings.log_every == 0) | (updates[:, None] == ends))
        self.unwritten = self._keys(updates)[logged], metrics[logged]
        wave.update += count
        return metrics[alive]

    def _write(self) -> None:
        if self.unwritten:
            (keys, values), self.unwritten = self.unwritten, None
            hosts.on_writer(lambda: self.outputs.log(keys, self.trainer.metric_names, values))

    def _fetch(self, state: Arrays) -> Arrays:
        return {name: rows[: len(self.runs)] for name, rows in hosts.fetch(state).items()}

    def _evaluate(self, state: Arrays) -> list[dict[str, float]]:
        results = self.evaluator(self.runs, state)
        alive = np.array(self.wave.diverged_at) == 0
        keys, values = self._keys(np.array([self.wave.update]))[0], np.array([list(r.values()) for r in results])
        hosts.on_writer(lambda: self.outputs.evaluations.append(keys[alive], list(results[0]), values[alive]))
        return results

    def _save(self, state: Arrays) -> None:
        began = time.monotonic()
        self._write()
        hosts.on_writer(lambda: self.outputs.save(self.wave, state))
        self.wave.train_seconds += time.monotonic() - began

    def _finish(self, state: Arrays) -> None:
        self._write()
        hosts.say(f"Evaluating on {self.settings.eval_episodes} episodes...")
        outcomes = zip(self.runs, self.wave.diverged_at, self._evaluate(state), strict=True)
        self.wave.results = [trained.result(run, self.wave.update, end, scores) for run, end, scores in outcomes]
        self._save(state)
