"""A run folder's copy of the user's own files. Each has its alias's path under sources/, beside its neighbours."""

import contextlib
import dataclasses
import hashlib
import shutil
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

import jax
import numpy as np

from purejaxgdpo import user_code
from purejaxgdpo.core import jax_helpers
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import Env, bodies, wrappers
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.schema import ProjectEntry, Sources
from purejaxgdpo.user_code import Project, Source, aliases
from purejaxgdpo.user_code.aliases import Aliases


def draw_once(source: Source, env: Env) -> None:
    """Only what has been read is copied, and `render` will need what the environment's `draw` reads."""
    if not hasattr(bodies.source_of(env), "draw"):
        return
    from matplotlib.figure import Figure

    def blank(like: jax.ShapeDtypeStruct) -> np.ndarray:
        like = jax.eval_shape(jax.random.key_data, like) if jax_helpers.is_key(like) else like
        return np.zeros(like.shape, like.dtype)

    axis = Figure().add_subplot()
    state = jax.eval_shape(lambda key: wrappers.innermost_state(env, env.reset(key)[0]), jax.random.key(0))
    with contextlib.suppress(InputError), source.running("drawing"):  # It is no fault to fail on a blank state.
        bodies.source_of(env).draw(axis, jax.tree.map(blank, state))


def aliases_for(project: Project, options: Iterable[object] = ()) -> Aliases:
    """A file that an option names by its whole path need not stay the project's neighbour."""
    named = (aliases.whole_path(option) for option in options if isinstance(option, str))
    working_folder = project.reads.working_folder
    read = [*project.roots, *project.reads.files(), *([working_folder] if working_folder else [])]
    return Aliases.around([project.folder, *(path if path.is_dir() else path.parent for path in named if path)], read)


def store(folder: Folder, projects: Mapping[Project, Aliases]) -> Sources:
    """Copy the files that the projects have imported or opened, with their modes. Gives their entry in run.json."""
    files: dict[str, str] = {}
    entries: dict[str, ProjectEntry] = {}
    for project, names in projects.items():
        for path in project.reads.files():
            copy = _copy_of(folder, stored := names.of(path))
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not copy.exists():
                shutil.copy(path, copy)
                files[str(stored)] = _digest(copy)
        working_folder = project.reads.working_folder
        entries[str(names.of(project.folder))] = {
            "imports_from": [str(names.of(root)) for root in project.roots],
            "working_folder": str(names.of(working_folder)) if working_folder else None,
        }
    return {"files": files, "projects": entries}


class Copies:
    """Opens the copies in place of the originals."""

    def __init__(self, folder: Folder, entry: Sources) -> None:
        self.folder, self.files, self.entries = folder, entry["files"], entry["projects"]
        self.loose = entry.get("loose", {})
        self._places = {place for file in map(Path, self.files) for place in (file, *file.parents)}
        self.projects = {}
        for home, project in self.entries.items():
            roots = [_copy_of(folder, root) for root in project["imports_from"]]
            self.projects[home] = Project(_copy_of(folder, home), roots, self._relocate)

    def open(self, original: Path) -> Source:
        if name := self.loose.get(str(original)):
            copy = self.folder.path.absolute() / name
            if original.is_file() and copy.is_file() and original.read_bytes() != copy.read_bytes():
                warnings.warn(f"{original} has changed since the run began. The run uses its own copy.", stacklevel=2)
            return dataclasses.replace(user_code.original(original), path=copy, home=original)
        home = str(original.parent)
        if home not in self.projects:
            raise InputError(f"{self.folder.record} is damaged: it names no copy of {original}.")
        working_folder = None
        if stored := self.entries[home]["working_folder"]:
            working_folder = _copy_of(self.folder, stored)
            working_folder.mkdir(parents=True, exist_ok=True)
        return Source(_copy_of(self.folder, original), self.projects[home], None, working_folder)

    def _relocate(self, text: str) -> str:
        if not text.startswith(("/", "~/")) or len((path := Path(text).expanduser()).parts) < 2:
            return text
        for stored in aliases.spellings(path):
            if stored in self._places:
                return str(_copy_of(self.folder, stored)) + "/" * text.endswith("/")
        return aliases.reveal(text, self.folder.sources)

    def report_changes(self) -> None:
        """An original that is gone needs no word: the folder may just be on another machine."""
        read = {path for project in self.projects.values() for path in project.reads.stamps}
        for name, digest in self.files.items():
            original, copy = Path(aliases.reveal(name)), _copy_of(self.folder, name)
            of_copy, of_original = (_digest(path) if path.is_file() else None for path in (copy, original))
            if of_copy != digest:
                warnings.warn(f"{copy} was edited or removed, so the run may not be what it was.", stacklevel=2)
            if of_original not in (None, digest):
                if original in read and of_original != of_copy:
                    raise InputError(
                        f"{original} has changed since the run began, and the run's code works out that path by "
                        f"itself. Put the file back from {copy}, or have the copy of your code read that."
                    )
                warnings.warn(f"{original} has changed since the run began. The run uses its own copy.", stacklevel=2)


def _copy_of(folder: Folder, original: Path | str) -> Path:
    return folder.sources.absolute().joinpath(*Path(original).parts[1:])


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
