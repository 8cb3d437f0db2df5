"""Weights & Biases: a run there for each run here. It lives in a thread of its own, so it can't hold up training.

An open wandb run holds files open, so only a few are followed live. The others are sent from metrics.csv when they
end, and so is whatever an earlier process did not get through.
"""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import math
import os
import queue
import shutil
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from purejaxgdpo.runner.experiment.plan import Plan, Run
from purejaxgdpo.runner.logging import csv_log
from purejaxgdpo.runner.storage.folder import Folder, figures
from purejaxgdpo.runner.storage.schema import Result
from purejaxgdpo.user_code.aliases import Aliases

_LIVE_RUNS, _READ_TOGETHER = 8, 64
_POINTS_PER_RUN = 1000
_PATIENCE_SECONDS = 150  # Longer than wandb may take to open a run (90 s), or to finish one.

Row = Mapping[str, float]


def sent(folder: Folder) -> dict[int, tuple[int, bool]]:
    """For each run, the last update that wandb has taken, and whether it has the final results too."""
    lines = folder.wandb_ledger.read_text("utf-8").splitlines() if folder.wandb_ledger.exists() else []
    whole = (words for line in lines if len(words := line.split()) == 3)  # A crash may have cut one.
    return {int(run): (int(update), state == "finished") for run, update, state in whole}


class WandbLog:
    def __init__(self, plan: Plan, folder: Folder) -> None:
        self.plan, self.folder = plan, folder
        self.sweep_id = folder.read_record()["id"]
        folder.wandb_ledger.touch()
        self.sent = sent(folder)
        self.live: set[int] = set()
        self.open_runs: dict[int, Any] = {}
        self.logged: dict[int, int] = {}  # The last update of each open run.
        self.owed: set[int] = set()  # Runs that have ended here, and not yet there.
        self.is_stopping = self.is_idle = False
        self.tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.last_progress = time.monotonic()
        os.environ.setdefault("WANDB_SILENT", "true")
        with contextlib.suppress(Exception):  # The thread meets any failure again, and reports it.
            importlib.import_module("wandb")  # Here, since a user's project swaps modules in this thread.
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()

    def log(self, keys: np.ndarray, names: Sequence[str], values: np.ndarray) -> None:
        """Takes rows as `Table.append` does, once they are in the table."""
        waiting = (run for run in np.unique(keys[:, 0]).tolist() if run not in self.live)
        self.live.update(list(itertools.islice(waiting, _LIVE_RUNS - len(self.live))))
        for run in self.live if self.thread.is_alive() else ():
            own = (keys[:, 0] == run) & (keys[:, 2] % self._stride(run) == 0)
            pairs = zip(keys[own].tolist(), values[own].tolist(), strict=True)
            if rows := [dict(zip((*csv_log.KEYS, *names), key + row, strict=True)) for key, row in pairs]:
                self.tasks.put(functools.partial(self._follow, self.plan.runs[run], rows))

    def finish(self, results: Sequence[Result]) -> None:
        self.live -= {result["id"] for result in results}
        self.owed.update(result["id"] for result in results)
        for start in range(0, len(results), _READ_TOGETHER):
            self.tasks.put(functools.partial(self._finish, results[start : start + _READ_TOGETHER]))

    def catch_up(self, results: Sequence[Result]) -> None:
        """Send those of the runs that ended in an earlier process which wandb doesn't have yet."""
        self.finish([x for x in results if self.sent.get(x["id"]) != (self._last_update(x), True)])

    def backlog(self, seconds: float) -> int:
        """Wait this long at most. Gives the number of runs still to be sent, or 0 if waiting is of no use."""
        until = time.monotonic() + seconds
        while self.owed and self._is_working():
            if time.monotonic() > until:
                return len(self.owed)
            time.sleep(0.05)
        return 0

    def close(self) -> None:
        """Runs that have not been begun are left for `resume`."""
        self.is_stopping = True
        self.tasks.put(None)
        while self._is_working():
            self.thread.join(0.05)
        rest = f"metrics.csv has everything, and `{self.folder.resume_command}` sends the rest."
        if self.thread.is_alive():
            warnings.warn(f"Weights & Biases is not answering. {rest}", stacklevel=2)
        elif self.owed:
            warnings.warn(f"Weights & Biases lacks {len(self.owed):,} of the runs. {rest}", stacklevel=2)

    def _is_working(self) -> bool:
        if self.is_idle:
            self.last_progress = time.monotonic()
        return self.thread.is_alive() and time.monotonic() - self.last_progress < _PATIENCE_SECONDS

    def _work(self) -> None:
        try:
            self._connect()
            for task in iter(self._next_task, None):
                self._attempt(task)
            for run in list(self.open_runs):
                self.open_runs[run].mark_preempting()
                self._close_run(run, self.logged[run], is_finished=False)
            self.wandb.teardown()
        except Exception as error:
            warnings.warn(f"Weights & Biases failed, and training goes on without it: {error}", stacklevel=2)

    def _next_task(self) -> Callable[[], None] | None:
        self.is_idle = True
        task = self.tasks.get()
        self.last_progress, self.is_idle = time.monotonic(), False
        return task

    def _connect(self) -> None:
        import wandb

        self.wandb = wandb
        self.mode: Any = wandb.setup().settings.mode
        if self.mode == "online" and not wandb.login(prompt=False, verify=False):
            self._go_offline("No Weights & Biases login")

    def _attempt(self, task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:
            if self.mode != "online":
                raise
            self._go_offline(f"Weights & Biases can't be reached ({error})")
            task()

    def _go_offline(self, cause: str) -> None:
        """Open runs begin again from what is known to have arrived."""
        self.mode, self.last_progress = "offline", time.monotonic()
        notice = f"{cause}, so it logs offline. Upload {self.folder.path}/wandb with `wandb sync`."
        warnings.warn(notice, stacklevel=2)
        while self.open_runs:
            with contextlib.suppress(Exception):
                self.open_runs.popitem()[1].finish(exit_code=1)
            self.last_progress = time.monotonic()

    def _open(self, run: Run) -> None:
        experiment = self.plan.experiment.of_method(run.method)
        quiet = {"console": "off", "x_disable_stats": True, "x_disable_meta": True, "disable_git": True}
        quiet["symlink"] = False
        bounded = {"finish_timeout": 120.0, "finish_timeout_raises": True}
        self.open_runs[run.id] = opened = self.wandb.init(
            project=experiment.wandb_project,
            group=f"{self.folder.path.resolve().name}-{self.sweep_id[:6]}",
            id=f"{self.sweep_id}-{run.id}",
            name=run.label,
            config={"algorithm": experiment.algorithm, "env": experiment.env, "seed": run.seed}
            | ({"method": run.method} if run.method else {})
            | Aliases().hide(dataclasses.asdict(run.config)),
            dir=self.folder.path,
            mode=self.mode,
            resume="allow",
            reinit="create_new",  # Otherwise the runs of one process merge.
            settings=self.wandb.Settings(**quiet, **bounded),  # type: ignore[arg-type]
        )
        shutil.rmtree(Path(opened.dir).parent / "logs", ignore_errors=True)  # They are full of this machine's paths.
        opened.define_metric("*", step_metric="env_steps")
        self.logged[run.id], self.last_progress = self.sent.get(run.id, (0, False))[0], time.monotonic()

    def _follow(self, run: Run, rows: Sequence[Row]) -> None:
        if run.id not in self.open_runs:
            self._open(run)
            if (first := rows[0]["update"]) > self.logged[run.id] + self._stride(run.id):
                earlier = self._stored([run.id])[run.id]
                self._send(run.id, [row for row in earlier if self.logged[run.id] < row["update"] < first])
        self._send(run.id, rows)

    def _finish(self, results: Sequence[Result]) -> None:
        unsent = [x for x in results if x["id"] in self.owed]
        stored = {} if self.is_stopping else self._stored([x["id"] for x in unsent])
        for result in unsent:
            if self.is_stopping:
                return
            number = result["id"]
            if number not in self.open_runs:
                self._open(self.plan.runs[number])
            self._send(number, [row for row in stored[number] if row["update"] > self.logged[number]])
            final = {f"final/{name}": x for name, x in figures(result).items()}
            self.open_runs[number].summary.update({"status": result["status"], **final})
            self._close_run(number, self._last_update(result), is_finished=True)
            self.owed.remove(number)

    def _send(self, run: int, rows: Iterable[Row]) -> None:
        for row in rows:
            point = {name: x for name, x in row.items() if name not in csv_log.KEYS and not math.isnan(x)}
            # With the update as its step, wandb ignores what a resumed run logs a second time.
            self.open_runs[run].log(point | {"env_steps": int(row["env_steps"])}, step=int(row["update"]), commit=True)
            self.logged[run], self.last_progress = int(row["update"]), time.monotonic()

    def _close_run(self, run: int, update: int, is_finished: bool) -> None:
        self.open_runs.pop(run).finish(exit_code=0 if is_finished else 1)
        self.sent[run], self.last_progress = (update, is_finished), time.monotonic()
        with self.folder.wandb_ledger.open("a", encoding="utf-8") as ledger:
            ledger.write(f"{run} {update} {'finished' if is_finished else 'stopped'}\n")

    def _stored(self, runs: Sequence[int]) -> dict[int, list[Row]]:
        return csv_log.rows_of(self.folder.metrics, {run: self._stride(run) for run in runs})

    def _stride(self, run: int) -> int:
        """A long run is thinned to about a thousand points."""
        every = self.plan.experiment.log_every
        return every * math.ceil(self.plan.runs[run].updates / every / _POINTS_PER_RUN)

    def _last_update(self, result: Result) -> int:
        return result["env_steps"] // self.plan.runs[result["id"]].steps_per_update
