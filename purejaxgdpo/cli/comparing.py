"""The commands that compare run folders."""

import contextlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from purejaxgdpo.cli import flags, paths
from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.core.settings import NonNegative, Positive, Range
from purejaxgdpo.runner.storage.folder import Folder

_Delay = Annotated[int, Range(0, 1000)]


@dataclass
class Report:
    """Write one page that compares run folders, with its figures and tables also as files."""

    folders: tyro.conf.Positional[tuple[Path, ...]]  # Run folders, finished or not. NAME=FOLDER names one.
    out: Path | None = None
    """An .html or .pdf file, or a folder. A .tex, .md or .csv file gets the first table. None: the first folder."""
    columns: tuple[str, ...] = ()  # Of the first table, as in task tracking_error power falls.
    objectives: tuple[str, ...] = ()  # The terms or metrics of a Pareto front, as in speed min:power.
    reference: tuple[float, ...] = ()  # The hypervolume's reference point, a value for each objective.
    figures: tuple[str, ...] = ()  # Also save each figure in these formats: pdf, svg.
    baseline: tuple[Path, ...] = ()  # CSV files of other libraries' results.
    greedy: bool = False  # Play the policies with greedy actions too, and show both results.
    checkpoint: flags.Checkpoint = "last"

    def __call__(self) -> None:
        folders = paths.named_folders(self.folders)
        formats = [match(name.lstrip("."), ("png", "pdf", "svg"), "figure format") for name in self.figures]
        endings, hint = (".pdf", ".tex", ".md", ".csv"), "For single figures, add --figures."
        path = paths.target(self.out, next(iter(folders)), "report.html", *endings, hint=hint)
        from purejaxgdpo.analysis import baselines, results
        from purejaxgdpo.analysis.report import page

        has_front = any(x["objectives"] for folder in folders for x in Folder(folder).read_record()["programs"])
        if has_front or self.greedy or self.checkpoint != "last":  # Only playing policies needs JAX.
            from purejaxgdpo.runner.training import hosts

            hosts.configure()
        methods = results.load(folders, self.checkpoint, self.greedy)
        methods += [method for path in self.baseline for method in baselines.read(path, methods)]
        with paths.writing(path, "report", not self.out) as draft:
            page.write(
                methods, draft, page.Choices(self.objectives, self.reference, formats, self.checkpoint, self.columns)
            )
        print(f"Report: {path}")


@dataclass
class Robustness:
    """Show how policies bear a changed robot. With no quantity named, it tries mass, friction, delay and push."""

    folders: tyro.conf.Positional[tuple[Path, ...]]  # Run folders, to show side by side. NAME=FOLDER names one.
    mass: tuple[Positive, ...] = ()  # Factors on the mass and inertia of all bodies.
    friction: tuple[Positive, ...] = ()  # Factors on the friction of all contacts.
    delay: tuple[_Delay, ...] = ()  # Action delays, in steps.
    push: tuple[NonNegative, ...] = ()  # Speeds that a push adds, in m/s.
    noise: tuple[NonNegative, ...] = ()  # Deviations of the observation noise.
    episodes: Annotated[int, Range(1, 16_384)] = 32  # For each run and value.
    greedy: bool = False  # Take the most likely action, instead of sampling.
    out: Path | None = None  # A .png, .pdf, .svg, .csv or .tex file, or a folder. None: the first run folder.
    env_options: flags.Options = None
    checkpoint: flags.Checkpoint = "last"
    preference: flags.Pairs = None  # For gdpo-front, as in forward=3 control=1. None: equal shares.

    def __call__(self) -> None:
        folders = paths.named_folders(self.folders)
        asked = {name: getattr(self, name) for name in ("mass", "friction", "delay", "push", "noise")}
        changes, count = {name: sorted(set(values)) for name, values in asked.items() if values}, self.episodes
        how = self.greedy, self.checkpoint, self.preference, self.env_options or {}
        from purejaxgdpo.analysis import files, results, robustness
        from purejaxgdpo.runner.evaluation import under_conditions
        from purejaxgdpo.runner.training import hosts

        path = paths.target(self.out, next(iter(folders)), "robustness.png", *files.FIGURES, *files.TABLES)
        hosts.configure()
        methods = results.load(folders)
        with contextlib.redirect_stdout(sys.stderr):  # What a user's code prints is no part of the result.
            opened = dict.fromkeys(method.folder for method in methods if method.folder)
            rows = robustness.estimates(methods, {x: under_conditions.measure(x, changes, count, *how) for x in opened})
        if not rows:
            raise InputError("Every run diverged, so there is no policy to try.")
        plot = path if path.suffix.lower() in files.FIGURES else path.with_suffix(".png")
        with paths.writing(path, "robustness", not self.out) as draft:
            files.write_figure(robustness.plot(rows), draft.with_suffix(plot.suffix))
            for suffix in files.TABLES:
                files.write_table(rows, draft if draft.suffix.lower() == suffix else draft.with_suffix(suffix))
        print(files.as_text(rows).to_string(index=False))
        print("Means over seeds, with intervals from three seeds on: 95% if the seeds scatter around one value.")
        print(f"Plot: {plot}\nTable: {path.with_suffix('.csv')}, and as .md and .tex")
