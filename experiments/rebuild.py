"""Train the experiments whose recorded results are not from today's settings and code, and rewrite the docs' tables.

Stop it at any time: the same command goes on where it stopped.
"""

import fnmatch
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import figures
import pages
import recording
import tyro


@dataclass
class Arguments:
    paths: tyro.conf.Positional[tuple[Path, ...]] = ()  # Experiment files, folders or a script. None: only the docs.
    only: tuple[str, ...] = ("*",)  # Patterns for the experiments' names, as results.csv has them.
    again: bool = False  # Also train those whose recorded results are current, unless their run folder is here.
    check: bool = False  # Train nothing, and list those whose results are stale or missing.
    runs: Path = Path("runs/experiments")  # Where the run folders go.


def chosen(arguments: Arguments) -> Iterator[recording.Entry]:
    """One at a time, since a design may choose an experiment by the results of the one before."""
    entries = (entry for path in arguments.paths for entry in recording.entries(path, arguments.runs))
    return (x for x in entries if any(fnmatch.fnmatchcase(x.file.stem, name) for name in arguments.only))


def script_at(path: Path) -> Path | None:
    """A measurement that trains no experiment file has a script, which takes the remaining arguments."""
    return next((file for file in (path, path / "run.py") if file.suffix == ".py" and file.is_file()), None)


def rewrite_docs() -> None:
    pages.rewrite()
    figures.redraw()


def main(arguments: Arguments) -> None:
    if missing := [str(path) for path in arguments.paths if not path.exists()]:
        sys.exit(f"No such file or folder: {', '.join(missing)}.")
    if arguments.paths and not any(chosen(arguments)):
        sys.exit(f"No experiment named {' or '.join(arguments.only)} is directly in those folders.")
    due = (entry for entry in chosen(arguments) if arguments.again or not recording.is_current(entry))
    if arguments.check:
        sys.exit("\n".join(f"Stale or not run: {entry.home / entry.file.stem}" for entry in due) or None)
    for entry in due:
        recording.record(entry, arguments.runs)
    rewrite_docs()


if __name__ == "__main__":
    if sys.argv[1:] and (script := script_at(Path(sys.argv[1]))):
        sys.exit(subprocess.run([sys.executable, script, *sys.argv[2:]], check=False).returncode)
    main(tyro.cli(Arguments, description=__doc__))
