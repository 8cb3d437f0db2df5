"""Choosing the command, and turning failures into messages and exit codes."""

import contextlib
import dataclasses
import gc
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tyro

from purejaxgdpo.cli import comparing, doctor, environments, flags, fronts, results, training
from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.runner.storage.folder import is_url

COMMANDS: dict[str, Any] = {
    "train": training.Train,
    "sweep": training.Sweep,
    "resume": training.Resume,
    "evaluate": results.Evaluate,
    "front": fronts.Front,
    "pick": fronts.Pick,
    "report": comparing.Report,
    "robustness": comparing.Robustness,
    "render": results.Render,
    "export": results.Export,
    "inspect": environments.Inspect,
    "envs": environments.Envs,
    "doctor": doctor.Doctor,
}
_DESCRIPTION = "Multi-reward reinforcement learning in JAX."


def run(words: Sequence[str]) -> int:
    """Run one command, and give its exit code: 2 for wrong input, 1 for a failure, 128 + N after signal N."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"Notice: {message}", file=sys.stderr)
            code = _dispatch(list(words)) or 0
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        return 141
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"Error: can't write or read a file: {error}", file=sys.stderr)
        print("All that was saved is kept. If the disk is full, free some space and `resume`.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _dispatch(words: list[str]) -> int | None:
    if not words or words[0] in ("-h", "--help"):
        tyro.extras.subcommand_cli_from_dict(COMMANDS, args=["--help"], prog="purejaxgdpo", description=_DESCRIPTION)
    name = match(words[0], COMMANDS, "command")
    command, prog = COMMANDS[name], f"purejaxgdpo {name}"
    leading, given = flags.split(words[1:])
    if "-h" in words or "--help" in words:
        shown = training.with_all_flags(leading) if command is training.Train else command
        tyro.cli(shown, args=["--help"], prog=prog, description=command.__doc__)
    own = {field.name.replace("run_id", "run") for field in dataclasses.fields(command)}
    # The commands that take settings read those flags themselves, in every spelling.
    takes_settings = command is training.Train or "env_options" in own
    others = [x for x in given if x.field == "env_options" or (command is training.Train and x.field not in own)]
    others = others if takes_settings else []
    if takes_settings and command is not training.Train:
        for flag in given:
            match(f"--{flag.field.removeprefix('no_')}", (f"--{x.replace('_', '-')}" for x in own), "option")
    fixed = leading + [word for flag in flags.gathered([x for x in given if x not in others]) for word in flag.words]
    parsed = tyro.cli(command, args=fixed, prog=prog)
    vars(parsed).update({name: _local(value) for name, value in vars(parsed).items()})
    return parsed.run(others) if takes_settings else parsed.run()


def _local(value: Any) -> Any:
    """A path on this machine. A shell leaves the ~ of --out=~/x as it is."""
    if isinstance(value, tuple):
        return tuple(map(_local, value))
    if not isinstance(value, Path):
        return value
    if is_url(value) and not value.exists():
        raise InputError(
            f"{value.as_posix().replace(':/', '://', 1)} is a bucket or a URL, and only a local path will do: a run "
            "folder needs locks, appends and atomic renames. Use a disk, and copy the folder to or from the bucket."
        )
    return Path(os.path.expanduser(value))  # noqa: PTH111 - It never raises.


def main() -> None:
    gc.set_threshold(100_000)  # Imports and tracing make millions of objects that stay; don't keep searching them.
    code = run(sys.argv[1:])
    gc.freeze()  # Nor on the way out.
    if code:  # Don't wait for a compilation or a logger that is still running in the background.
        logging.shutdown()
        with contextlib.suppress(BrokenPipeError):
            sys.stderr.flush()
            sys.stdout.flush()
        os._exit(code)
