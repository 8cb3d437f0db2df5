"""Playing a run's policy under many preferences at once."""

import math
from typing import Any

import numpy as np
import pandas as pd

from purejaxgdpo.core import jax_helpers
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.runner.evaluation import trained
from purejaxgdpo.runner.evaluation.player import Case, Player, rows_that_fit
from purejaxgdpo.runner.experiment.plan import Run
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.stored import Stored


class Explorer:
    """The fronts of one run folder. Runs that share a program share a compilation."""

    def __init__(self, folder: Folder, checkpoint: str = "last") -> None:
        self.folder, self.checkpoint, self.stored = folder, checkpoint, Stored(folder)
        if not any(entry["objectives"] for entry in self.stored.record["programs"]):
            raise InputError(
                f"{folder.path} was trained with {self.stored.settings.algorithm}, whose policies take no "
                "preference. Train gdpo-front for a front, or see a weight sweep's in `purejaxgdpo report`."
            )
        self._players: dict[tuple[int, int, int, int, bool], Player] = {}

    def run(self, number: int) -> tuple[Run, Any]:
        """With its `preferences.Space`."""
        run = self.stored.run(number)
        return run, self.stored.preference_space(run)

    @jax_helpers.nans_allowed
    def play(self, number: int, shares: np.ndarray, count: int, greedy: bool = False, stream: int = 0) -> pd.DataFrame:
        """A row of mean results over `count` episodes for each row of `shares`, named as in metrics.csv.

        All preferences meet the same starts, which keeps luck out of their differences. Each `stream` has others.
        """
        run, arrays = self.stored.run(number), trained.saved_state(self.folder, number, self.checkpoint)
        policy = self.stored.policy(run, arrays)
        usual = Case.of(run, policy, arrays)._replace(stream=np.uint32(stream))
        cases = [usual._replace(preference=(row / row.sum()).astype(np.float32)) for row in shares]
        rows = math.ceil(len(cases) / math.ceil(len(cases) / rows_that_fit(run, count)))
        if (shape := (run.program, id(run.env), rows, count, greedy)) not in self._players:
            self._players[shape] = Player(run, policy, cases[0], rows, count, greedy)
        return pd.DataFrame(self._players[shape].play(cases))
