"""Earlier policies. kept/wave-W/update-U holds those of one evaluation, with its results."""

import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from purejaxgdpo.core.errors import InputError, plain
from purejaxgdpo.core.settings import Steps, coerce
from purejaxgdpo.runner.storage import archives, checkpoints
from purejaxgdpo.runner.storage.checkpoints import Wave
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.schema import Result

LAST, BEST = "last", "best"


class Chosen(NamedTuple):
    """One policy for each run of a wave."""

    runs: list[int]
    updates: list[int]
    diverged_at: list[int]
    arrays: Arrays
    is_earlier: list[bool]

    def of_row(self, row: int) -> Arrays:
        return {name: rows[row] for name, rows in self.arrays.items()}

    def of_rows(self, rows: list[int]) -> "Chosen":
        def some(entries: list) -> list:
            return [entries[row] for row in rows]

        arrays = {name: x[rows] for name, x in self.arrays.items()}
        return Chosen(some(self.runs), some(self.updates), some(self.diverged_at), arrays, some(self.is_earlier))


def choice(typed: str | float) -> str | int:
    """`last`, `best`, or a number of environment steps."""
    if plain(str(typed)) in (LAST, BEST):
        return plain(str(typed))
    return coerce(Steps, typed, "A checkpoint that is neither last nor best")


def add(folder: Folder, wave: Wave, results: list[Result], arrays: Arrays, keep_all: bool) -> None:
    """Unless all are kept, only those stay that are some run's best, or the end of a run that was extended."""
    if not wave.path(folder.kept).exists():
        archives.write(wave.path(folder.kept), arrays, dataclasses.asdict(dataclasses.replace(wave, results=results)))
    if not keep_all:
        kept = _kept(folder, wave.number)
        best = [_best(kept, row) for row in range(len(wave.runs))]
        for old in (x for x in kept if x not in best and all(run["status"] != "finished" for run in x.results or ())):
            archives.remove(old.path(folder.kept))


def policies(folder: Folder, checkpoint: str | float = LAST) -> Iterator[Chosen]:
    wanted, record = choice(checkpoint), folder.read_record()
    for last, arrays in checkpoints.latest_policies(folder):
        kept = _kept(folder, last.number) if wanted != LAST else []
        if isinstance(wanted, int):
            batch = record["programs"][record["runs"][last.runs[0]]["program"]]["steps_per_update"]
            waves = [_at_or_before([*kept, last], wanted, batch, folder)] * len(last.runs)
        else:
            if wanted == BEST and not kept:
                notice = (
                    f"{folder.path} has no earlier policy, so its last is its best. Train with evaluations above 1."
                )
                warnings.warn(notice, stacklevel=2)
            waves = [_best(kept, row) if kept else last for row in range(len(last.runs))]
        earlier = {wave.update: wave.path(folder.kept) for wave in waves if wave.update != last.update}
        if earlier:
            stored = {last.update: arrays} | {update: archives.read(path)[0] for update, path in earlier.items()}
            names = set.intersection(*map(set, stored.values()))
            arrays = {x: np.stack([stored[wave.update][x][row] for row, wave in enumerate(waves)]) for x in names}
        updates, ends = [wave.update for wave in waves], [wave.diverged_at[row] for row, wave in enumerate(waves)]
        yield Chosen(last.runs, updates, ends, arrays, [update < last.update for update in updates])


def _kept(folder: Folder, number: int) -> list[Wave]:
    def sound(path: Path) -> Wave | None:
        try:
            return Wave(**archives.read_notes(path))
        except archives.DAMAGE as error:
            warnings.warn(f"{path} is damaged ({error}), and is left out.", stacklevel=2)
            return None

    return list(filter(None, map(sound, checkpoints.numbered(folder.kept / f"wave-{number}", "update"))))


def _merit(result: Result) -> tuple[int, float]:
    """Limits come before the task's return, which is highest where they are broken."""
    if (earned := result["task"]["return"]) is None:
        return -1, -math.inf
    return sum(target["met"] for target in result["targets"].values()), earned


def _best(kept: Sequence[Wave], row: int) -> Wave:
    return max(kept, key=lambda wave: (_merit((wave.results or [])[row]), wave.update))


def _at_or_before(waves: Sequence[Wave], steps: int, batch: int, folder: Folder) -> Wave:
    """A run's steps come in whole batches, so the one that passes a round number counts as being at it."""
    known = ", ".join(f"{update * batch:_}" for update in sorted({wave.update for wave in waves}))
    if not (early := [wave for wave in waves if wave.update * batch < steps + batch]):
        raise InputError(
            f"{folder.path} has no policy from {steps:_} steps or before. It has these: {known}. "
            "To keep more, train with keep_policies and evaluations."
        )
    nearest = min(early, key=lambda wave: abs(wave.update * batch - steps))
    if steps - nearest.update * batch >= batch:
        warnings.warn(f"Using the policy from {nearest.update * batch:_} steps. There are: {known}.", stacklevel=2)
    return nearest
