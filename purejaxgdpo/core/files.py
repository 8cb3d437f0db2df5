"""Running a user's Python file, and reporting its failures as wrong input."""

import contextlib
import hashlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from purejaxgdpo.core.errors import InputError


@contextlib.contextmanager
def blame(path: Path, doing: str) -> Iterator[None]:
    """Turn any exception into an `InputError` that gives the line of `path` where it arose."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise InputError(f"{path}{line}: {doing} failed with {type(error).__name__}: {error}") from error


def run_file(path: Path, home: Path | None = None) -> ModuleType:
    """Run `path` as a module. A copy is given its original's place as `home`, to find its imports and assets there."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    home = (home or path).resolve()
    source = path.read_bytes()
    name = "purejaxgdpo_file_" + hashlib.sha256(bytes(path.resolve()) + source).hexdigest()[:16]
    if name not in sys.modules:
        if str(home.parent) not in sys.path:
            sys.path.append(str(home.parent))
        module = ModuleType(name)
        module.__file__ = str(home)
        sys.modules[name] = module  # Dataclasses look their module up while it runs.
        try:
            with blame(path, "running it"):
                exec(compile(source, str(path), "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
