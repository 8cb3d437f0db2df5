"""metrics.csv and evaluations.csv: a row for each run and update, appended as training goes."""

import csv
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from purejaxgdpo.runner.folder import replacing

KEYS = ("run", "seed", "update", "env_steps")


class Table:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns = list(KEYS)
        if path.exists():
            with path.open(encoding="utf-8-sig", newline="") as file:
                self.columns = next(csv.reader(file), self.columns)

    def append(self, keys: np.ndarray, names: Sequence[str], values: np.ndarray) -> None:
        """Add rows. A value that is NaN, or that this program doesn't have, leaves its cell empty."""
        if (new := [name for name in names if name not in self.columns]) or not self.path.exists():
            self._rewrite(self.columns + new, lambda row: True)
        place = {name: index for index, name in enumerate(names)}
        metrics = self.columns[len(KEYS) :]
        # One format string for a whole row is several times faster than the csv module, and numbers need no quoting.
        layout = ",".join(["%d"] * len(KEYS) + ["%.7g" if name in place else "" for name in metrics]) + "\n"
        values = values[:, [place[name] for name in metrics if name in place]]
        with self.path.open("a", encoding="utf-8", newline="") as file:
            for start in range(0, len(keys), 1024):
                rows = zip(keys[start : start + 1024].tolist(), values[start : start + 1024].tolist(), strict=True)
                file.write("".join(layout % (*key, *row) for key, row in rows).replace("nan", ""))

    def sync(self) -> None:
        """Put the rows on disk before a checkpoint says that they exist."""
        if self.path.exists():
            with self.path.open("ab") as file:
                os.fsync(file.fileno())

    def rewind(self, saved: dict[int, int]) -> None:
        """Drop the rows that come after each run's saved update, and any that a crash cut short."""

        def is_saved(row: list[str]) -> bool:
            whole = len(row) == len(self.columns) and row[0].isdigit() and row[2].isdigit()
            return whole and int(row[2]) <= saved.get(int(row[0]), 0)

        if self.path.exists():
            self._rewrite(self.columns, is_saved)

    def _rewrite(self, columns: list[str], keep: Callable[[list[str]], bool]) -> None:
        with replacing(self.path) as new:
            writer = csv.writer(new, lineterminator="\n")
            writer.writerow(columns)
            if self.path.exists():
                with self.path.open(encoding="utf-8-sig", newline="") as old:
                    rows = csv.reader(old)
                    next(rows, None)
                    writer.writerows(row + [""] * (len(columns) - len(row)) for row in rows if keep(row))
        self.columns = columns
