"""metrics.csv and evaluations.csv: a row for each run and update, appended as training goes."""

import csv
import itertools
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.runner.experiment.plan import Run
from purejaxgdpo.runner.storage.folder import Folder, replacing

KEYS = ("run", "seed", "update", "env_steps")


def keys(runs: Sequence[Run], updates: np.ndarray) -> np.ndarray:
    """[updates, runs, KEYS], for the runs of one program. Steps are counted here, in 64 bits."""
    ids, seeds = np.array([(run.id, run.seed) for run in runs], np.int64).T
    updates = updates.astype(np.int64)[:, None]
    return np.stack(np.broadcast_arrays(ids, seeds, updates, updates * runs[0].steps_per_update), axis=-1)


def rows_of(path: Path, strides: Mapping[int, int]) -> dict[int, list[Mapping[str, float]]]:
    """Each of these runs' rows, at every n-th update. Training may be appending to the file meanwhile."""
    found: dict[int, list[Mapping[str, float]]] = {run: [] for run in strides}
    starts = {str(run) for run in strides}
    if path.exists():
        with path.open(encoding="utf-8-sig", newline="") as file:
            columns = next(csv.reader(file))
            for row in csv.reader(line for line in file if line.partition(",")[0] in starts and line.endswith("\n")):
                if int(row[2]) % strides[int(row[0])] == 0:
                    found[int(row[0])].append({name: float(x) for name, x in zip(columns, row, strict=True) if x})
    return found


class Table:
    def __init__(self, path: Path) -> None:
        """Refuses a file that another program has saved in another form, since rows can't be added to that."""
        self.path = path
        try:
            self.columns = next(self._lines(), list(KEYS))
            if self.columns[: len(KEYS)] != list(KEYS):
                raise ValueError(f"its first line must begin with {','.join(KEYS)}")
            for number, (row, _) in enumerate(itertools.pairwise(self._rows()), 2):  # A crash may have cut the last.
                if not self._is_whole(row):
                    raise ValueError(f"row {number} is not {len(self.columns)} cells that begin with whole numbers")
        except (ValueError, csv.Error) as error:
            raise InputError(
                f"{path} is not as training wrote it: {error}. Nothing was changed. Save it as UTF-8 with commas and "
                "no index column, or move it away to go on without its rows."
            ) from error

    def append(self, keys: np.ndarray, names: Sequence[str], values: np.ndarray) -> None:
        """Add rows. A value that is NaN, or that this program doesn't have, leaves its cell empty."""
        if (new := [name for name in names if name not in self.columns]) or not self.path.exists():
            self._write(self.path, self.columns + new, lambda row: True)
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

    def rewind(self, saved: dict[int, int], folder: Folder) -> None:
        """Set aside the rows that come after each run's saved update, and one that a crash cut short."""

        def is_saved(row: list[str]) -> bool:
            return self._is_whole(row) and int(row[2]) <= saved.get(int(row[0]), 0)

        if later := sum(not is_saved(row) for row in self._rows()):
            place = folder.place_aside(self.path)
            self._write(place, self.columns, lambda row: not is_saved(row))
            notice = f"{self.path} has {later:,} rows that no checkpoint in {folder.checkpoints} covers."
            warnings.warn(f"{notice} They are kept in {place}, and will be computed again.", stacklevel=2)
        if self.path.exists():
            self._write(self.path, self.columns, is_saved)

    def report_gaps(self, expected: Mapping[int, int]) -> None:
        """`expected` is the least number of rows of each run."""
        found = Counter(int(row[0]) for row in self._rows())
        if missing := sum(max(count - found[run], 0) for run, count in expected.items()):
            notice = f"{self.path} lacks {missing:,} rows from before the last checkpoint, so its curves have a gap."
            warnings.warn(notice, stacklevel=2)

    def _is_whole(self, row: list[str]) -> bool:
        return len(row) == len(self.columns) and row[0].isdecimal() and row[2].isdecimal()

    def _lines(self) -> Iterator[list[str]]:
        if self.path.exists():
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                yield from filter(any, csv.reader(file))

    def _rows(self) -> Iterator[list[str]]:
        return itertools.islice(self._lines(), 1, None)

    def _write(self, path: Path, columns: list[str], keep: Callable[[list[str]], bool]) -> None:
        with replacing(path) as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(columns)
            writer.writerows(row + [""] * (len(columns) - len(row)) for row in self._rows() if keep(row))
        self.columns = columns
