"""A folder of a user's code. Its helper modules are its own, so two projects may each have a `common.py`."""

import ast
import builtins
import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from purejaxgdpo.user_code.opened_files import Reads, is_library

# Shared with us even when they are checked out beside the user's files, or their classes would exist twice.
_SHARED = {"purejaxgdpo", "brax", "chex", "distrax", "flax", "gymnax", "jax", "mujoco", "mujoco_playground", "optax"}
_lock = threading.RLock()
_active: list["Project"] = []


class Project:
    """Its modules are in `sys.modules` only while it is `active`, which any `import` in its code makes it."""

    def __init__(self, folder: Path, roots: Sequence[Path] = (), relocate: Callable[[str], str] = str) -> None:
        """For a run's copy of a project, `relocate` leads from a text that names a file to that file's copy."""
        self.folder, self.relocate = folder, relocate
        self.roots = list(roots)  # The folders in which its imports were found.
        self.reads = Reads(folder)
        self.scripts: dict[Path, ModuleType] = {}  # The files that were run by their path.
        self._helpers: dict[str, Any] = {}
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._outer_path: list[str] = []

    def execute(self, path: Path, module: ModuleType) -> None:
        """From the source itself: bytecode could be stale, and has no place in a run folder."""
        vars(module)["__builtins__"] = self._builtins
        self.reads.add(path)
        tree = ast.parse(self.code(path), str(path))
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                node.value = self.relocate(node.value)
        exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))

    def code(self, path: Path) -> bytes:
        return path.read_bytes()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _lock:
            if _active and _active[-1] is self:
                yield
                return
            hidden = {name: sys.modules.pop(name) for name in self._namesakes()}
            sys.modules.update({name: module for name, module in self._helpers.items() if module})
            sys.meta_path.insert(0, self)
            self._outer_path = list(sys.path)
            _active.append(self)
            try:
                with self.reads.watching():
                    yield
            finally:
                _active.pop()
                added = self._added_paths()
                self.roots += [Path(entry).absolute() for entry in added if Path(entry).absolute() not in self.roots]
                sys.path[:] = [entry for entry in sys.path if entry not in added]
                sys.meta_path.remove(self)
                self._helpers = {name: sys.modules.pop(name, None) for name in self._helpers}
                sys.modules.update(hidden)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """An installed library comes first, then the project's folders, then whatever else Python would find."""
        top = name.partition(".")[0]
        if _active[-1] is not self or top in _SHARED or top in sys.stdlib_module_names:
            return None
        if path is not None:
            spec = PathFinder.find_spec(name, path) if top in self._helpers else None
        else:
            others = (finder.find_spec(name, None) for finder in sys.meta_path if not isinstance(finder, Project))
            usual = next(filter(None, others), None)
            if usual and is_library(_location(usual)):
                return None
            spec = PathFinder.find_spec(name, self._search_path()) or usual
            if spec and (root := _location(spec).parent) not in self.roots:
                self.roots.append(root)
        if spec:
            self._helpers.setdefault(name, None)
            if isinstance(spec.loader, SourceFileLoader):
                spec.loader = _Loader(name, spec.loader.path, self)
            elif spec.has_location:
                self.reads.add(Path(str(spec.origin)))
        return spec

    def _import(self, name: str, *arguments: Any, **named: Any) -> ModuleType:
        with self.active():
            return builtins.__import__(name, *arguments, **named)

    def _added_paths(self) -> list[str]:
        return [entry for entry in sys.path if entry not in self._outer_path and not is_library(Path(entry))]

    def _search_path(self) -> list[str]:
        """What its code has put at the front of sys.path comes first, as in plain Python."""
        added = self._added_paths()
        in_front = itertools.takewhile(added.__contains__, sys.path)
        return [str(entry) for entry in (*in_front, *self.roots, *added, self.folder, Path.cwd())]

    def _namesakes(self) -> list[str]:
        """The loaded modules that would stand in for one of the project's own."""
        folders = [folder for folder in {*self.roots, self.folder} if folder.is_dir()]
        own = {entry.stem: entry for folder in folders for entry in folder.iterdir() if entry.suffix in ("", ".py")}
        loaded = sys.modules.copy()  # Another thread may be importing.
        specs = {top: getattr(loaded[top], "__spec__", None) for top in own.keys() & loaded.keys() - _SHARED}
        places = {top: _location(spec) for top, spec in specs.items() if spec and top not in sys.stdlib_module_names}
        clashing = {top for top, place in places.items() if place != own[top] and not is_library(place)}
        return [name for name in loaded if name in self._helpers or name.partition(".")[0] in clashing]


def _location(spec: ModuleSpec) -> Path:
    """A module's file, or a package's folder."""
    return Path(
        next(iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else sys.prefix) or ""
    )


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, project: Project) -> None:
        super().__init__(name, path)
        self.project = project

    def exec_module(self, module: ModuleType) -> None:
        self.project.execute(Path(self.path), module)
