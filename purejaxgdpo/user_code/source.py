"""Running one Python file, and reporting its failures as wrong input."""

import ast
import contextlib
import dataclasses
import importlib.util
import itertools
import sys
import traceback
import uuid
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.user_code.opened_files import is_library
from purejaxgdpo.user_code.project import Project

_projects: dict[Path, Project] = {}


@dataclasses.dataclass(frozen=True)
class Source:
    """A file where the user keeps it, or a copy, with what the copy needs to behave as the original did."""

    path: Path
    project: Project
    home: Path | None = None  # Its `__file__`, if that is not `path`.
    working_folder: Path | None = None

    @contextlib.contextmanager
    def running(self, doing: str) -> Iterator[None]:
        """Run the file's code. Any exception becomes an `InputError` with the file's line where it arose."""
        moved = contextlib.chdir(self.working_folder) if self.working_folder else contextlib.nullcontext()
        try:
            with self.project.active(), moved:
                yield
        except (InputError, MemoryError):
            raise
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self.path)]
            line = f", line {frames[-1].lineno}" if frames else ""
            raise InputError(f"{self.path}{line}: {doing} failed with {type(error).__name__}: {error}") from error

    def module(self) -> ModuleType:
        if self.path not in self.project.scripts:
            if not self.path.is_file():
                raise InputError(f"There is no file {self.path}.")
            module = ModuleType(f"purejaxgdpo_file_{uuid.uuid4().hex}")
            module.__file__ = str(file := self.home or self.path)
            sys.modules[module.__name__] = module  # Dataclasses look their module up by its name.
            with self.running("running it"):
                root = _root_of_package(file, self.path)
                module.__package__ = ".".join(file.parent.relative_to(root).parts)
                self.project.roots += [root] * (root != file.parent and root not in self.project.roots)
                self.project.execute(self.path, module)
            self.project.scripts[self.path] = module
        return self.project.scripts[self.path]


def _root_of_package(file: Path, code: Path) -> Path:
    """The folder from which the file would be imported: above every __init__.py, and above all that it imports."""
    nodes = ast.walk(ast.parse(code.read_bytes(), str(code)))
    reach = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    above = itertools.dropwhile(lambda folder: (folder / "__init__.py").is_file(), file.parents[reach:])
    return next(above, file.parents[-1])


def module_file(name: str, base: Path) -> Path | None:
    """The file of `package.module`, sought from `base` and then as Python would. None if it is installed."""
    top, *inner = name.split(".")
    spec = PathFinder.find_spec(top, [str(base.absolute())])
    if not spec or not spec.has_location:  # A folder with no __init__.py comes after a real package, as in Python.
        usual = importlib.util.find_spec(top)
        spec = usual if usual and (usual.has_location or not spec) else spec
    if spec is None:
        raise InputError(f"There is no module {top!r} in {base} or among the installed ones, and no file {name}.")
    places = [Path(place, *inner) for place in spec.submodule_search_locations or ()]
    files = [file for place in places for file in (place / "__init__.py", place.with_suffix(".py"))]
    file = next(filter(Path.is_file, files or [Path(str(spec.origin))] * (not inner)), None)
    if file is None:
        raise InputError(f"There is no module {name!r}: {top} has no {'.'.join(inner) or '__init__'}.py.")
    return None if is_library(file) else file.resolve()


def original(path: Path) -> Source:
    """The file as it is now. Files of one folder share their helpers, which are run again once any is edited."""
    path = path.expanduser().resolve()
    if path.parent not in _projects or _projects[path.parent].reads.changed():
        _projects[path.parent] = Project(path.parent)
    return Source(path, _projects[path.parent])
