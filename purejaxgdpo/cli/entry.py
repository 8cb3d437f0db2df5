"""Choosing the command, and turning failures into messages and exit codes."""

import contextlib
import errno
import gc
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import tyro

from purejaxgdpo.cli import comparing, doctor, driving, environments, episodes, flags, fronts, results, training
from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.core.settings import field_types

COMMANDS: dict[str, Any] = {
    "train": training.Train,
    "sweep": training.Sweep,
    "resume": training.Resume,
    "evaluate": results.Evaluate,
    "front": fronts.Front,
    "pick": fronts.Pick,
    "report": comparing.Report,
    "robustness": comparing.Robustness,
    "trace": episodes.Trace,
    "watch": episodes.Watch,
    "render": episodes.Render,
    "export": results.Export,
    "drive": driving.Drive,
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
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            print("That place is read-only for you. Use another --out, or work on a copy.", file=sys.stderr)
        elif error.errno in (errno.ENOSPC, errno.EDQUOT):
            print("The disk is full. All that was saved is kept: free some space and `resume`.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _dispatch(words: list[str]) -> int | None:
    if not words or words[0] in ("-h", "--help"):
        tyro.extras.subcommand_cli_from_dict(COMMANDS, args=["--help"], prog="purejaxgdpo", description=_DESCRIPTION)
    name = match(words[0], COMMANDS, "command")
    command, prog = COMMANDS[name], f"purejaxgdpo {name}"
    if "-h" in words or "--help" in words:
        shown = training.with_all_flags(words[1:]) if command is training.Train else command
        tyro.cli(shown, args=["--help"], prog=prog, description=command.__doc__)
    if name in ("train", "sweep", "resume", "inspect"):
        logging.getLogger(__name__).info("Loading JAX...")
    if command is not training.Train:
        return command(**flags.parse(command, words[1:], prog))()
    given = flags.parse(command, words[1:], prog, training.setting_types(words[1:]))
    return command(**{name: given.pop(name) for name in field_types(command) if name in given})(given)


def main() -> None:
    steps = logging.getLogger("purejaxgdpo")  # It tells of the long waits before training. From Python it is quiet.
    steps.addHandler(logging.StreamHandler())
    steps.setLevel(logging.INFO)
    steps.propagate = False
    gc.set_threshold(100_000)  # Imports and tracing make millions of objects that stay; don't keep searching them.
    code = run(sys.argv[1:])
    gc.freeze()  # Nor on the way out.
    if code:  # Don't wait for a compilation or a logger that is still running in the background.
        logging.shutdown()
        with contextlib.suppress(BrokenPipeError):
            sys.stderr.flush()
            sys.stdout.flush()
        os._exit(code)
