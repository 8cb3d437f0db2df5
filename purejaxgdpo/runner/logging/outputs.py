"""Where a sweep's results go. Only the writing process has an `Outputs`."""

import contextlib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from purejaxgdpo.runner.experiment.plan import Plan
from purejaxgdpo.runner.logging.csv_log import Table
from purejaxgdpo.runner.logging.wandb_log import WandbLog
from purejaxgdpo.runner.storage import checkpoints, keeping
from purejaxgdpo.runner.storage.checkpoints import Wave
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.storage.folder import Folder, json_text, write_json
from purejaxgdpo.runner.storage.schema import Result, Summary

_ONLY_IN_SUMMARY = ("left_out/", "infinite/", "not_zero/", "per_episode/", "peak/", "idle/", "greedy/", "lost_steps")


class Outputs:
    def __init__(self, plan: Plan, folder: Folder) -> None:
        self.folder = folder
        self.metrics, self.evaluations = Table(folder.metrics), Table(folder.evaluations)
        self.wandb = WandbLog(plan, folder) if plan.experiment.wandb else None
        self.settings = plan.experiment
        self.boards: dict[str, Any] = {}
        if plan.experiment.tensorboard:
            from purejaxgdpo.runner.logging.tensorboard_log import TensorBoardLog

            self.boards = {x: TensorBoardLog(plan, folder, x, x == "training") for x in ("training", "evaluation")}

    def log(self, keys: np.ndarray, names: Sequence[str], values: np.ndarray) -> None:
        self.metrics.append(keys, names, values)
        if self.wandb:
            self.wandb.log(keys, names, values)
        if self.boards:
            self.boards["training"].log(keys, names, values)

    def log_evaluation(self, keys: np.ndarray, scores: Sequence[Mapping[str, float]], wave: Wave) -> None:
        alive = np.array(wave.diverged_at) == 0
        names = [name for name in scores[0] if not name.startswith(_ONLY_IN_SUMMARY)]
        keys, values = keys[alive], np.array([[score[name] for name in names] for score in scores])[alive]
        self.evaluations.append(keys, names, values)
        if self.boards:
            self.boards["evaluation"].log(keys, names, values)

    def keep(self, wave: Wave, results: list[Result], policies: Arrays) -> None:
        if self.settings.evaluations > 1 or self.folder.kept.exists():
            keeping.add(self.folder, wave, results, policies, self.settings.keep_policies)

    def save(self, wave: Wave, state: Arrays, policy_names: Collection[str]) -> None:
        self.metrics.sync()
        self.evaluations.sync()
        checkpoints.save(self.folder, wave, state, policy_names)

    def finish(self, wave: Wave) -> None:
        self.evaluations.sync()
        checkpoints.save_results(self.folder, wave)
        if self.wandb:
            self.wandb.finish(wave.results or [])

    def rewind(self, waves: Sequence[Wave]) -> None:
        """Go back to the checkpoints. An evaluation comes after its checkpoint, so one at that update is made again."""
        checkpoints.clear_ahead(self.folder, waves)
        self.metrics.rewind({run: wave.update for wave in waves for run in wave.runs}, self.folder)
        ends = {run: end or wave.update for wave in waves for run, end in zip(wave.runs, wave.diverged_at, strict=True)}
        self.metrics.report_gaps({run: end // self.settings.log_every for run, end in ends.items()})
        evaluated = {
            run: wave.update - (wave.results is None and wave.update != wave.extended_at)
            for wave in waves
            for run in wave.runs
        }
        self.evaluations.rewind(evaluated, self.folder)
        if self.folder.summary.exists():
            self.folder.set_aside(self.folder.summary)

    def catch_up(self, waves: Sequence[Wave]) -> None:
        if self.wandb:
            self.wandb.catch_up([result for wave in waves for result in wave.results or ()])

    def backlog(self, seconds: float) -> int:
        return self.wandb.backlog(seconds) if self.wandb else 0

    def close(self) -> None:
        if self.wandb:
            self.wandb.close()


def write_summary(folder: Folder, summary: Summary) -> Summary:
    """Gives the one that the folder then has. One with other results, as it was edited or damaged, is set aside."""
    if folder.summary.exists():
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if (stored := folder.read_summary())["runs"] == json.loads(json_text(summary["runs"])):
                return summary | stored
        folder.set_aside(folder.summary)
    write_json(folder.summary, summary)
    return summary
