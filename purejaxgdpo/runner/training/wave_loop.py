"""Training one wave of runs: a chunk of updates at a time, with logging, evaluating and saving in between."""

import contextlib
import time
import warnings
from collections.abc import Callable

import numpy as np

from purejaxgdpo.core import preferences
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs.backends import warp
from purejaxgdpo.envs.probe import terms
from purejaxgdpo.envs.rollout import restarts
from purejaxgdpo.runner.evaluation import scoring
from purejaxgdpo.runner.evaluation.player import Player
from purejaxgdpo.runner.experiment.plan import Plan
from purejaxgdpo.runner.logging import csv_log
from purejaxgdpo.runner.logging.outputs import Outputs
from purejaxgdpo.runner.logging.progress import Progress
from purejaxgdpo.runner.storage import flat_state
from purejaxgdpo.runner.storage.checkpoints import Wave
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.storage.migration import arrays as migration
from purejaxgdpo.runner.storage.schema import Result
from purejaxgdpo.runner.training import audit, first_steps, hosts, pacing, program
from purejaxgdpo.runner.training.policy_state import PolicyState


class WaveLoop:
    def __init__(
        self,
        plan: Plan,
        wave: Wave,
        trainer: program.Trainer,
        player: Callable[[], Player],
        policies: PolicyState,
        outputs: Outputs,
    ) -> None:
        """The `player` is made at its first call, so that the first updates need not wait for it."""
        self.settings, self.wave, self.trainer = plan.experiment, wave, trainer
        self.player, self.policies, self.algorithm = player, policies, trainer.algorithm
        self.outputs = outputs
        self.runs = [plan.runs[index] for index in wave.runs]
        self.inputs = program.run_inputs(self.runs, trainer.placement)
        self.updates, self.batch = self.runs[0].updates, self.runs[0].steps_per_update
        self.signal: Callable[[], int] = lambda: 0
        self.unwritten: tuple[np.ndarray, np.ndarray] | None = None

    def start(self, borrowed: Arrays) -> Arrays:
        state = self.trainer.init(self.inputs)
        if borrowed:
            return self.trainer.put(self._fetch(state) | {name: array[None] for name, array in borrowed.items()})
        return state

    def resume(self, saved: Arrays) -> Arrays:
        """A statistic or a metric that is new since then starts from nothing, as do the spare start states."""
        had, needs = flat_state.forms(saved, leading_axes=1), flat_state.forms(self.trainer.shapes)
        kept = {name for name, form in needs.items() if had.get(name) == form}
        may_be_new = {x for x in needs if restarts.is_spare(x) or x.endswith("measured") or migration.may_be_new(x)}
        lost = [name for name in needs if name not in kept | may_be_new]
        if learned := [name for name in lost if name in self.policies.shapes]:
            raise InputError(f"The saved state has no {learned[0]} of the form that the algorithm expects.")
        if lost:
            notice = "The environment's state has another form than when it was saved, so the episodes start afresh."
            warnings.warn(notice, stacklevel=2)
            kept &= self.policies.shapes.keys()
        return self.trainer.put(self._fetch(self.trainer.init(self.inputs)) | {name: saved[name] for name in kept})

    def train(self, state: Arrays) -> None:
        """The state is saved before each evaluation, which may fail or be stopped."""
        wave, steps_per_update = self.wave, self.batch * len(self.runs)
        progress = Progress(self.updates * steps_per_update, wave.update * steps_per_update, self._leading_terms())
        chunk, last_saved = 1, time.monotonic()
        chunk_seconds = min(pacing.CHUNK_SECONDS, self.settings.checkpoint_seconds)
        with contextlib.closing(progress), pacing.deferred_signals() as self.signal:
            is_evaluated = wave.update in (0, wave.extended_at) or self._is_over()
            if not is_evaluated and wave.update == self._evaluation_after(wave.update - 1):
                self._evaluate(self._fetch(state))
            while not self._is_over():
                began, due = time.monotonic(), self._evaluation_after(wave.update)
                count = min(chunk, due - wave.update)
                state, *logs = self.trainer.advance(self.inputs, state, wave.update, count)
                self._write()  # The last chunk's rows, while the devices work on this one.
                if count > 1:
                    self.player()
                rows = self._record(count, *hosts.fetch(logs))
                by_name = dict(zip(self.trainer.metric_names, rows.T, strict=True))
                warp.stop_at_overflow(by_name)
                if wave.update == 1:
                    first_steps.stop_if_broken(self.runs[0], by_name)
                terms.report_missed(self.runs[0].env, by_name)
                progress.show(count * steps_per_update, self.trainer.metric_names, rows)
                chunk = pacing.next_chunk(count, time.monotonic() - began, self.trainer.longest_chunk, chunk_seconds)

                overdue = hosts.largest(time.monotonic() - last_saved >= self.settings.checkpoint_seconds)
                if (self.signal() or overdue or wave.update == due) and not self._is_over():
                    saved = self._save(state, began)
                    began = last_saved = time.monotonic()
                    self._stop_if_asked()
                    if wave.update == due:
                        self._evaluate(saved)
                wave.train_seconds += time.monotonic() - began
            progress.close()
            self._finish(self._save(state, time.monotonic()))
            self._stop_if_asked()

    def _leading_terms(self) -> tuple[str, ...]:
        return self.runs[0].task if self.runs[0].side_terms else ()

    def _stop_if_asked(self) -> None:
        if number := self.signal():
            raise pacing.Stopped(number)

    def _is_over(self) -> bool:
        return self.wave.update == self.updates or all(self.wave.diverged_at)

    def _evaluation_after(self, update: int) -> int:
        count = self.settings.evaluations
        return -(-(update * count // self.updates + 1) * self.updates // count)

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
        self.unwritten = csv_log.keys(self.runs, updates)[logged], metrics[logged]
        wave.update += count
        return metrics[alive]

    def _write(self) -> None:
        if self.unwritten:
            (keys, values), self.unwritten = self.unwritten, None
            hosts.on_writer(lambda: self.outputs.log(keys, self.trainer.metric_names, values))

    def _fetch(self, state: Arrays) -> Arrays:
        return {name: rows[: len(self.runs)] for name, rows in hosts.fetch(state).items()}

    def _evaluate(self, state: Arrays) -> list[Result]:
        """Gives each run's entry in summary.json."""
        shares = preferences.shares(self.policies.preference_space, None)
        wave, scores = self.wave, scoring.scores(self.player(), self.runs, state, shares, self._stop_if_asked)
        keys = csv_log.keys(self.runs, np.array([wave.update]))[0]
        hosts.on_writer(lambda: self.outputs.log_evaluation(keys, scores, wave))
        results = list(map(scoring.result, self.runs, [wave.update] * len(scores), wave.diverged_at, scores))
        hosts.on_writer(lambda: self.outputs.keep(wave, results, {x: state[x] for x in self.policies.shapes}))
        return results

    def _save(self, state: Arrays, uncounted_since: float) -> Arrays:
        saved = self._fetch({name: array for name, array in state.items() if not restarts.is_spare(name)})
        began = time.monotonic()
        self.wave.train_seconds += began - uncounted_since
        self._write()
        hosts.on_writer(lambda: self.outputs.save(self.wave, saved, self.policies.shapes))
        self.wave.train_seconds += time.monotonic() - began
        return saved

    def _finish(self, state: Arrays) -> None:
        hosts.say(f"Evaluating on {self.settings.eval_episodes} episodes...")
        self.wave.results, first = self._evaluate(state), self.runs[0]
        if first.env.policy_mirror and not self.algorithm.is_built_in:
            arrays, saved = {name: state[name][0] for name in self.policies.shapes}, self.policies.saved
            policy = saved(
                saved.select(arrays),
                saved.floats(first.config),
                preferences.shares(self.policies.preference_space, None),
            )
            audit.check_mirror(self.algorithm, first, policy, flat_state.nested(arrays).observation_stats)
        hosts.on_writer(lambda: self.outputs.finish(self.wave))
