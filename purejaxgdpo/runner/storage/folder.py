"""The run folder: its files, its format version, and the lock that gives it one writer."""

import contextlib
import itertools
import json
import os
import re
import shlex
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import filelock

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.settings import Target
from purejaxgdpo.runner.storage import schema
from purejaxgdpo.runner.storage.migration import records as migration
from purejaxgdpo.runner.storage.schema import FrontPoint, Record, Result, Summary

FORMAT = migration.FORMAT


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[str]]:
    """Write a text file so that a crash or a full disk leaves the old one whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_url(path: Path) -> bool:
    """Such as gs://bucket/x, which `Path` takes for a local folder called `gs:`."""
    return bool(re.match(r"[A-Za-z][\w+.-]+:(/|$)", path.as_posix()))


def json_text(content: object) -> str:
    return json.dumps(content, indent=1, ensure_ascii=False, default=str) + "\n"


def write_json(path: Path, content: object) -> None:
    with replacing(path) as file:
        file.write(json_text(content))


def figures(result: Result | FrontPoint) -> dict[str, float | None]:
    """A run's entry in summary.json under the names of metrics.csv."""
    tables = {"rewards": result["rewards"], "per_step": result["rewards_per_step"], "metrics": result["metrics"]}
    return {
        **{name: result[name] for name in ("return", "episode_length", "fall_rate", "goal_rate")},
        **{f"{prefix}/{name}": x for prefix, table in tables.items() for name, x in table.items()},
    }


def gaps_text(targets: Sequence[Target]) -> str:
    """What the means behind some runs' `targets` leave out, in words. Mostly nothing."""
    left_out = sum(target.get("left_out", 0) for target in targets) / len(targets)
    infinite = sum(target.get("infinite", 0) for target in targets) / len(targets)
    notes = [f"{100 * left_out:.3g}% of steps are left out"] * bool(left_out)
    return ", ".join(notes + [f"{100 * infinite:.3g}% were infinite"] * bool(infinite))


def bounds_text(target: Target) -> str:
    """One of a run's `targets` in words, such as "at most 25"."""
    sides = [side for side in ("at_least", "at_most") if side in target]
    return " and ".join(f"{side.replace('_', ' ')} {target[side]:g}" for side in sides)


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def experiment(self) -> Path:
        return self.path / "experiment.toml"

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def algorithm(self) -> Path:
        return self.path / "algorithm.py"

    @property
    def sources(self) -> Path:
        return self.path / "sources"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def evaluations(self) -> Path:
        return self.path / "evaluations.csv"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def policies(self) -> Path:
        return self.path / "policies"

    @property
    def kept(self) -> Path:
        return self.path / "kept"

    @property
    def wandb_ledger(self) -> Path:
        return self.path / "wandb-sent.txt"

    @property
    def borrowed(self) -> Path:
        """The weights taken from other run folders, kept so that this one stands alone."""
        return self.path / "borrowed"

    @property
    def teachers(self) -> Path:
        return self.path / "teachers"

    @property
    def resume_command(self) -> str:
        return shlex.join(["purejaxgdpo", "resume", str(self.path)])

    @property
    def sweep_command(self) -> str:
        return shlex.join(["purejaxgdpo", "sweep", str(self.experiment), "--out", "NEW"])

    def founding_files(self) -> dict[Path, bytes]:
        """All that is needed to rebuild its runs, by their paths inside the folder."""
        paths = [self.record, self.experiment, *self.path.glob("*.py"), *self.sources.rglob("*")]
        return {path.relative_to(self.path): path.read_bytes() for path in paths if path.is_file()}

    def units(self) -> dict[str, str]:
        """Of the metrics that have one."""
        return {name: unit for x in self.read_record()["programs"] for name, unit in x["metrics"].items() if unit}

    def read_summary(self) -> Summary:
        summary = json.loads(self.summary.read_text("utf-8-sig"))
        summary["runs"] = list(map(migration.result, summary["runs"]))
        schema.check(Summary, summary)
        return summary

    def read_record(self) -> Record:
        """run.json, after checking that this is a run folder in a format that we know."""
        if not self.record.is_file():
            state = "is no run folder: it has no run.json" if self.path.is_dir() else "does not exist"
            raise InputError(f"{self.path} {state}. Give the folder that `train` or `sweep` wrote (their --out).")
        try:
            record = json.loads(self.record.read_text("utf-8-sig"))
            if (version := record["format"]) <= FORMAT:
                return schema.checked_record(migration.record(record, self.path))
        except (ValueError, LookupError, TypeError, AttributeError, FileNotFoundError) as error:
            raise InputError(f"{self.record} is damaged: {error}") from error
        raise InputError(f"{self.path} has format {version}; this release reads up to {FORMAT}. Upgrade.")

    def place_aside(self, path: Path) -> Path:
        """A new name under set-aside/ for one of the folder's files. What would be lost goes there."""
        places = (self.path / "set-aside" / str(n) / path.relative_to(self.path) for n in itertools.count(1))
        place = next(place for place in places if not place.exists())
        place.parent.mkdir(parents=True, exist_ok=True)
        return place

    def set_aside(self, path: Path) -> Path:
        return path.rename(self.place_aside(path))

    def refuse_if_used(self) -> None:
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            hint = f", or continue it with `{self.resume_command}`" if self.record.exists() else ""
            raise InputError(f"{self.path} already exists, and is never overwritten. Choose another --out{hint}.")

    def discard(self, keep_folder: bool) -> None:
        """Undo `create`, and touch nothing else."""
        for part in (self.borrowed, self.teachers, self.sources):
            shutil.rmtree(part, ignore_errors=True)
        for file in (self.record, self.experiment, *self.path.glob("algorithm*.py"), self.path / ".lock"):
            file.unlink(missing_ok=True)
        if not keep_folder:
            with contextlib.suppress(OSError):
                self.path.rmdir()

    def lock(self) -> filelock.BaseFileLock:
        """The system releases it when the process ends, however that happens."""
        lock = filelock.FileLock(self.path / ".lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another process is writing to {self.path}. Wait for it, or stop it first.") from None
        return lock

    def create(self, fill: Callable[["Folder"], None]) -> filelock.BaseFileLock:
        """Make the folder and lock it. `fill` writes its first files out of sight, so it never appears half made."""
        self.refuse_if_used()
        existed = self.path.exists()
        draft = Folder((self.path if existed else self.path.parent) / f".draft-{uuid.uuid4().hex}")
        try:
            draft.path.mkdir(parents=True)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise InputError(f"Can't make the folder {self.path}: {error.strerror}.") from error
        try:
            fill(draft)
            if not existed:
                try:
                    draft.path.rename(self.path)
                except OSError:
                    self.refuse_if_used()  # Another process got there first.
                    raise
                return self.lock()
            # An empty folder may be a mount point or someone's working folder, so it is filled, not replaced.
            lock = self.lock()
            if self.record.exists():
                lock.release()
                self.refuse_if_used()
            for file in sorted(draft.path.iterdir(), key=lambda file: file == draft.record):
                file.rename(self.path / file.name)
            return lock
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)
