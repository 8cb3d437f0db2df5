"""A run folder's copy of the user's own files. Each keeps its whole path under sources/, beside its neighbours."""

import dataclasses
import hashlib
import shutil
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from purejaxgdpo import user_code
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.settings import dotted
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.user_code import Project, Source


def store(folder: Folder, used: Iterable[Source], env_options: Mapping[str, Any]) -> dict[str, Any]:
    """Copy all that the `used` files need, and any file that an option names. Gives their entry in run.json."""
    files: dict[str, str] = {}
    projects = {}
    for project in {source.project for source in used}:
        for _, value in dotted(env_options):
            for name in value if isinstance(value, list) else [value]:
                if isinstance(name, str):
                    project.reads.add_asset(Path(name))
        for path in project.reads.needed(project.roots):
            copy = _copy_of(folder, path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            files[str(path)] = _digest(shutil.copyfile(path, copy))
        working_folder = project.reads.working_folder
        projects[str(project.folder)] = {
            "imports_from": list(map(str, project.roots)),
            "working_folder": working_folder and str(working_folder),
        }
    return {"files": files, "projects": projects}


class Copies:
    """Opens the copies in place of the originals."""

    def __init__(self, folder: Folder, entry: Mapping[str, Any]) -> None:
        self.folder, self.files, self.entries = folder, entry["files"], entry["projects"]
        self.loose = entry.get("loose", {})  # Copies whose helpers and assets are still the originals.
        self.projects = {
            home: Project(_copy_of(folder, home), [_copy_of(folder, root) for root in project["imports_from"]])
            for home, project in self.entries.items()
        }

    def open(self, original: Path) -> Source:
        if name := self.loose.get(str(original)):
            copy = self.folder.path.absolute() / name
            if original.is_file() and copy.is_file() and original.read_bytes() != copy.read_bytes():
                warnings.warn(f"{original} has changed since the run began. The run uses its own copy.", stacklevel=2)
            return dataclasses.replace(user_code.original(original), path=copy, home=original)
        home = str(original.parent)
        if home not in self.projects:
            raise InputError(f"{self.folder.record} is damaged: it names no copy of {original}.")
        if working_folder := self.entries[home]["working_folder"]:
            working_folder = _copy_of(self.folder, working_folder)
            working_folder.mkdir(parents=True, exist_ok=True)
        return Source(_copy_of(self.folder, original), self.projects[home], None, working_folder, self._relocate)

    def _relocate(self, option: Any) -> Any:
        if isinstance(option, list):
            return list(map(self._relocate, option))
        is_path = isinstance(option, str) and len(Path(option).parts) > 1
        is_copied = is_path and any(Path(file).is_relative_to(option) for file in self.files)
        return str(_copy_of(self.folder, option)) if is_copied else option

    def report_changes(self) -> None:
        """An original that is gone needs no word: the folder may just be on another machine."""
        read = {str(path) for project in self.projects.values() for path in project.reads.stamps}
        for name, digest in self.files.items():
            original, copy = Path(name), _copy_of(self.folder, name)
            if not copy.is_file() or _digest(copy) != digest:
                warnings.warn(f"{copy} was edited or removed, so the run may not be what it was.", stacklevel=2)
            if original.is_file() and _digest(original) != digest:
                effect = "Its code reads it by that full path" if name in read else "The run uses its own copy"
                warnings.warn(f"{original} has changed since the run began. {effect}.", stacklevel=2)


def _copy_of(folder: Folder, original: Path | str) -> Path:
    return folder.sources.absolute().joinpath(*Path(original).parts[1:])


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
