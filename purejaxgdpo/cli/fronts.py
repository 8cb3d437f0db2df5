"""The commands that choose a trade-off after training."""

import contextlib
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from purejaxgdpo.cli import flags, paths, tables
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.settings import Range, coerce, listed
from purejaxgdpo.runner.storage.folder import Folder, figures

_Points = Annotated[int, Range(2, 100_000)]
_Episodes = Annotated[int, Range(1, 16_384)]


@dataclass
class Front:
    """Play a gdpo-front policy under many preferences, and show the trade-offs that it offers."""

    folder: tyro.conf.Positional[Path]  # The run folder.
    run: int | None = None  # Which of its runs. None: all.
    points: _Points | None = None  # At least this many preferences. None: 101 for two objectives, and more for more.
    episodes: _Episodes = 16  # For each preference.
    greedy: bool = True  # Take the most likely action, as an export does. --no-greedy samples it.
    reference: flags.Words | None = None  # The hypervolume's reference point. None: just below the worst values.
    checkpoint: flags.Checkpoint = "last"
    json: bool = False  # Print {"runs": [{"id": 0, "points": [...]}]}, with every point.
    out: Path | None = None  # Also write every point to this .csv, .md or .tex file.

    def __call__(self) -> None:
        reference, folder = _reference(self.reference or []), Folder(self.folder)
        numbers = range(len(folder.read_record()["runs"])) if self.run is None else [self.run]
        from purejaxgdpo.analysis import files
        from purejaxgdpo.analysis.fronts import measuring
        from purejaxgdpo.runner.evaluation import under_preferences
        from purejaxgdpo.runner.training import hosts

        hosts.configure()
        with contextlib.redirect_stdout(sys.stderr):  # What a user's code prints is no part of the result.
            explorer = under_preferences.Explorer(folder, self.checkpoint)
            measured = measuring.measure(explorer, numbers, self.points, self.episodes, self.greedy, reference)
        print(json.dumps(measured, indent=1) if self.json else tables.fronts(measured, folder.units()))
        if self.out:
            rows = [
                {"run": run["id"], **{f"preference/{name}": x for name, x in point["preference"].items()}}
                | {**figures(point), "non_dominated": point["non_dominated"]}
                for run in measured["runs"]
                for point in run["points"]
            ]
            with paths.writing(paths.target(self.out, self.folder, "front.csv", *files.TABLES), "front") as draft:
                files.write_table(rows, draft)


@dataclass
class Pick:
    """Find the preference that does one thing best within limits, such as the fastest under 25 W."""

    folder: tyro.conf.Positional[Path]  # The run folder.
    maximize: str | None = None  # A metric's mean per step, a term's sum over an episode, or `return`.
    minimize: str | None = None  # The same, for a quantity that should be small.
    at_most: flags.Pairs = None  # Limits on a metric's or a term's mean per step, or on a sum: rewards/TERM.
    at_least: flags.Pairs = None  # The same, from below.
    run: int = 0  # Which of its runs.
    points: _Points | None = None  # Choose among at least this many preferences. None: as `front` does.
    episodes: _Episodes = 128  # The fresh episodes that confirm the answer.
    greedy: bool = True  # Take the most likely action, as an export does. --no-greedy samples it.
    checkpoint: flags.Checkpoint = "last"
    json: bool = False  # Print the answer as JSON.

    def __call__(self) -> int:
        """Exits with 1 if nothing fits."""
        aims = [(way, name) for way, name in (("maximize", self.maximize), ("minimize", self.minimize)) if name]
        if len(aims) != 1:
            raise InputError("Give one of --maximize NAME and --minimize NAME.")
        bounds = self.at_most or {}, self.at_least or {}
        folder = Folder(self.folder)
        folder.read_record()
        from purejaxgdpo.analysis.fronts import picking
        from purejaxgdpo.analysis.report import front_plot
        from purejaxgdpo.runner.evaluation import under_preferences
        from purejaxgdpo.runner.training import hosts

        hosts.configure()
        with contextlib.redirect_stdout(sys.stderr):
            explorer = under_preferences.Explorer(folder, self.checkpoint)
            answer = picking.pick(explorer, self.run, aims[0], *bounds, self.points, self.episodes, self.greedy)
        if self.json:
            print(json.dumps(answer, indent=1))
        else:
            print(tables.answer(answer, folder.units()))
            if answer["fits"]:
                command = front_plot.export_command(self.folder, self.run, answer["preference"], self.checkpoint)
                print(f"To export it: {command}")
        return 0 if answer["fits"] else 1


def _reference(words: Sequence[str]) -> Any:
    """By name, or a value for each objective in the order shown."""
    if any("=" in word for word in words):
        return coerce(dict[str, float], flags.entries("--reference", float, words), "--reference")
    return coerce(tuple[float, ...], listed(" ".join(words), "--reference", numeric=True), "--reference")
