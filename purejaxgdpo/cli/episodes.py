"""The commands that show one episode."""

import contextlib
import itertools
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from purejaxgdpo.cli import flags, paths
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.settings import Count, Range
from purejaxgdpo.runner.experiment import Seed
from purejaxgdpo.runner.storage.folder import Folder

_MOST_SIDE_BY_SIDE = 4


@dataclass(kw_only=True)
class _Episode:
    seed: Seed = 0  # Of the start state and the actions.
    greedy: bool = False  # Take the most likely action, instead of sampling.
    preference: flags.Pairs = None  # For gdpo-front, as in forward=3 control=1. None: equal shares.
    env_options: flags.Options = None

    def policy(self, folder: Path, run: int, checkpoint: str) -> Any:
        from purejaxgdpo.runner.evaluation import trained
        from purejaxgdpo.runner.training import hosts

        hosts.configure()
        return trained.load_policy(folder, run, self.preference, checkpoint, self.env_options or {})


@dataclass
class Render(_Episode):
    """Film one episode of a trained policy. It needs no display and no OpenGL."""

    folder: tyro.conf.Positional[Path]  # The run folder.
    out: Path | None = None  # A .gif or .mp4 file, or a folder for policy.gif. None: the run folder.
    run: int = 0  # Which of its runs.
    steps: Count = 400  # Stop after this many steps, if the episode hasn't ended.
    checkpoint: flags.Checkpoint = "last"

    def __call__(self) -> None:
        Folder(self.folder).read_record()
        from purejaxgdpo.analysis.render import film

        policy = self.policy(self.folder, self.run, self.checkpoint)
        target = paths.target(self.out, self.folder, "policy.gif", ".mp4")
        with paths.writing(target, "render", not self.out) as draft:
            film.write(policy, draft, self.steps, self.seed, self.greedy)
        print(f"Wrote {target}")


@dataclass
class Trace(_Episode):
    """Write one episode as a table: for each step its actions, terms and metrics, and a robot's joints and contacts."""

    folder: tyro.conf.Positional[Path]  # The run folder.
    out: Path | None = None  # A .csv file, or a folder for trace.csv. None: the run folder.
    run: int = 0  # Which of its runs.
    steps: Count | None = None  # Stop after this many steps. None: at the episode's end.
    checkpoint: flags.Checkpoint = "last"

    def __call__(self) -> None:
        Folder(self.folder).read_record()
        target = paths.target(self.out, self.folder, "trace.csv")
        from purejaxgdpo.analysis.episodes import table
        from purejaxgdpo.runner.training import hosts

        hosts.configure()
        how = self.steps, self.seed, self.greedy, self.preference, self.checkpoint, self.env_options or {}
        rows = table.trace(self.folder, self.run, *how)
        with paths.writing(target, "trace") as draft:
            rows.to_csv(draft, index=False)
        print(f"Wrote {target}: {len(rows):,} steps, {len(rows.columns)} columns.")


@dataclass
class Watch(_Episode):
    """Write one episode as a page: the robot in 3D, beside its plots. Several play side by side, from one start."""

    folders: tyro.conf.Positional[tuple[Path, ...]]  # Run folders, finished or not. NAME=FOLDER names one.
    out: Path | None = None  # An .html file, or a folder for watch.html. None: the first run folder.
    run: tuple[int, ...] = (0,)  # Which of each folder's runs.
    checkpoint: tuple[str, ...] = ("last",)  # Which of its policies: last, best, or those from so many steps.
    steps: Annotated[int, Range(1, 20_000)] = 2000  # Stop after this many steps, if the episode hasn't ended.

    def __call__(self) -> None:
        folders = paths.named_folders(self.folders)
        chosen = list(itertools.product(folders, dict.fromkeys(self.run), dict.fromkeys(self.checkpoint)))
        for flag, values in (("--run", self.run), ("--checkpoint", self.checkpoint)):
            if len(set(values)) < len(values):
                warnings.warn(f"{flag} gives a value twice, and it is shown once.", stacklevel=2)
        if len(chosen) > _MOST_SIDE_BY_SIDE:
            raise InputError(f"That makes {len(chosen)} episodes, and a page has room for {_MOST_SIDE_BY_SIDE}.")
        target = paths.target(self.out, chosen[0][0], "watch.html")
        from purejaxgdpo.analysis.episodes import table, watch
        from purejaxgdpo.analysis.labels import folder_names
        from purejaxgdpo.runner.evaluation.recorder import Recorder

        names, recordings = folder_names(folders), {}
        recorders: dict[Any, Recorder] = {}
        with contextlib.redirect_stdout(sys.stderr):
            for folder, run, checkpoint in chosen:
                policy = self.policy(folder, run, checkpoint)
                record = Folder(folder).read_record()
                number = record["runs"][run]["program"]
                has_own_env = bool(record["programs"][number].get("varied"))
                if (program := (folder, number, run * has_own_env)) not in recorders:
                    recorders[program] = Recorder(policy, self.greedy)
                which = [f"run {run}"] * (self.run != (0,)) + [checkpoint] * (self.checkpoint != ("last",))
                recording = recorders[program].record(policy, self.steps, self.seed)
                recordings[", ".join([names[folder], *which])] = table.sound(recording)
        with paths.writing(target, "watch") as draft:
            watch.write(recordings, self.steps, draft)
        print(f"Wrote {target}. Open it in a browser.")
