"""The commands that show results, and what training prints at its end."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from purejaxgdpo.core.values import coerce, field_types
from purejaxgdpo.runner.experiment import Settings
from purejaxgdpo.runner.folder import Folder

_MOST_ROWS = 32


@dataclass
class Evaluate:
    """Play fresh episodes with each run's last checkpoint."""

    folder: tyro.conf.Positional[Path]  # The run folder.
    episodes: Annotated[str | None, tyro.conf.arg(metavar="INT")] = None  # None: as many as the final evaluation had.
    greedy: bool = False  # Take the most likely action, instead of sampling.
    json: bool = False  # Print {"runs": [...]}, as in summary.json.

    def run(self) -> None:
        episodes = self.episodes and coerce(field_types(Settings)["eval_episodes"], self.episodes, "--episodes")
        folder = Folder(self.folder)
        folder.read_record()
        from purejaxgdpo.runner import hosts, trained

        hosts.configure()
        runs = trained.evaluate(folder, episodes or None, self.greedy)
        print(json.dumps({"runs": runs}, indent=1) if self.json else table(runs))


@dataclass
class Envs:
    """List the built-in environments and their reward terms."""

    def run(self) -> None:
        from purejaxgdpo.envs import registry

        names = registry.names()
        for name in names:
            print(f"{name:{max(map(len, names))}}  {', '.join(registry.terms(name))}")
        print("\nFor your own, give FILE.py:FUNCTION.")


def table(runs: Sequence[dict[str, Any]]) -> str:
    """A row for each run and their mean; for a grid or many seeds, a row for each setting's mean over its seeds."""
    from pandas import DataFrame

    terms = list(dict.fromkeys(term for run in runs for term in run["rewards"]))
    settings: dict[str, list[dict[str, Any]]] = {}
    for run in runs:
        settings.setdefault(" ".join(f"{key}={value}" for key, value in run["grid"].items()), []).append(run)
    rows = {}
    if len(settings) == 1 and len(runs) <= _MOST_ROWS:
        rows = {f"seed {run['seed']}": [run] for run in runs}
    if len(runs) > len(rows) or len(runs) > 1:
        rows |= {label or "mean": members for label, members in settings.items()}

    def cells(members: list[dict[str, Any]]) -> list[str]:
        sound = [[run["return"], *map(run["rewards"].get, terms)] for run in members if run["status"] != "diverged"]
        means = ["-" if None in column else f"{statistics.fmean(column):.5g}" for column in zip(*sound, strict=True)]
        statuses = [run["status"] for run in members]
        notes = [f"{statuses.count(status)} {status}" for status in ("diverged", "unfinished") if status in statuses]
        return [*(means or ["-"] * (1 + len(terms))), ", ".join(notes)]

    frame = DataFrame([cells(members) for members in rows.values()], list(rows), ["return", *terms, ""])
    return "\n".join(line.rstrip() for line in frame.to_string().splitlines())


def show_training(summary: dict[str, Any], folder: Folder) -> None:
    from purejaxgdpo.analysis import curves, results

    print(table(summary["runs"]))
    print(
        f"{summary['steps_per_second']:,} steps/s: {summary['train_seconds']:.0f} s of training, "
        f"after {summary['compile_seconds']:.0f} s of compiling."
    )
    plot = folder.path / "curves.png"
    curves.learning_curves(results.load([folder.path])).savefig(plot)
    print(f"Learning curves: {plot}")
