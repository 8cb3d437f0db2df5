"""Which of a user's files their code reads: modules, data, and MuJoCo models with all that those include."""

import contextlib
import functools
import importlib
import os
import site
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_INSTALLED = (sys.prefix, sys.base_prefix, site.getusersitepackages(), Path(__file__).parent.parent)
_SYSTEM = ("/dev", "/etc", "/proc", "/sys", "/usr/share")
_watchers = threading.local()


def is_library(path: Path) -> bool:
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    # A system Python's prefix is all of /usr, where a container may keep the user's project too.
    homes = (Path(home) / "lib" if str(home) in ("/usr", "/usr/local") else home for home in _INSTALLED)
    return any(map(path.is_relative_to, homes))


class Reads:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stamps: dict[Path, tuple[int, int] | None] = {}
        self.working_folder: Path | None = None  # Known if a file was named relative to it.

    def add(self, path: Path) -> None:
        if not path.is_absolute():
            self.working_folder = Path.cwd()
        path = Path(os.path.normpath(path.absolute()))
        self.stamps.setdefault(path, _stamp(path))

    def changed(self) -> bool:
        return any(_stamp(path) != stamp for path, stamp in self.stamps.items())

    def add_asset(self, path: Path) -> None:
        """Not what libraries read for themselves, nor hidden files, which hold caches and keys."""
        import jax  # Late, so that `--help` need not wait for it.

        whole = Path(os.path.normpath(path.absolute()))
        hidden = any(part.startswith(".") and part not in self.folder.parts for part in whole.parts)
        cache = Path(jax.config.values["jax_compilation_cache_dir"] or "/dev").absolute()
        foreign = is_library(whole) or whole.is_relative_to(cache) or any(map(whole.is_relative_to, _SYSTEM))
        # Path.is_file would raise on text that is too long to be a name.
        if os.path.isfile(whole) and not (hidden or foreign or whole.suffix == ".pyc"):  # noqa: PTH113
            self.add(path)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note each file that Python opens for reading in this thread."""
        importlib.import_module("jax")  # Now, since the hook needs it, and would be called again by its import.
        _add_audit_hook()
        outer, _watchers.reads = getattr(_watchers, "reads", None), self
        try:
            yield
        finally:
            _watchers.reads = outer

    @contextlib.contextmanager
    def watching_mujoco(self) -> Iterator[None]:
        """MuJoCo opens its files in C, out of Python's sight."""
        import mujoco

        from purejaxgdpo.core import jax_helpers

        def noting(load: Callable[..., Any]) -> Any:
            def load_and_note(filename: str, *arguments: Any, **named: Any) -> Any:
                loaded = load(filename, *arguments, **named)
                self.add_asset(Path(filename))
                with contextlib.suppress(mujoco.FatalError, ValueError):  # A binary model includes nothing.
                    for needed in mujoco.mju_getXMLDependencies(str(filename)):
                        self.add_asset(Path(needed))
                return loaded

            return staticmethod(load_and_note)

        loaders = (mujoco.MjModel, "from_xml_path"), (mujoco.MjModel, "from_binary_path"), (mujoco.MjSpec, "from_file")
        with contextlib.ExitStack() as patches:
            for owner, name in loaders:
                patches.enter_context(jax_helpers.patched(owner, name, noting(getattr(owner, name))))
            yield

    def files(self) -> list[Path]:
        return sorted(path for path in self.stamps if path.is_file())


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.is_file() else None


@functools.cache
def _add_audit_hook() -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (reads := getattr(_watchers, "reads", None)):
            file, _, flags = arguments
            is_for_traceback = sys._getframe(1).f_globals.get("__name__") == "tokenize"  # It reads every caller's file.
            if isinstance(file, str | os.PathLike) and not is_for_traceback and not flags & (os.O_WRONLY | os.O_RDWR):
                reads.add_asset(Path(file))

    sys.addaudithook(on_event)
