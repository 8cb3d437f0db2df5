"""Aliases for a user's folders, so that a run folder can be shared without its owner's paths.

/home/ada/walker/env.py is stored as /alias-3f9a1c2e07/env.py. Only this machine notes what an alias stands for.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Self, TypeVar, cast

import platformdirs

Settings = TypeVar("Settings")  # Text, or tables and lists that hold some.
_ALIAS = re.compile(r"/(alias-[0-9a-f]{10})(?=/|$)")


class Aliases:
    """Files under one of the `folders` stay neighbours, so that their copies can find each other."""

    def __init__(self, folders: Iterable[Path] = ()) -> None:
        self.folders = sorted(folders, key=lambda folder: len(folder.parts))

    @classmethod
    def around(cls, folders: Iterable[Path], paths: Iterable[Path]) -> Self:
        """The nearest of the `folders` widens to hold each path, unless the home folder's name would then show."""
        widened = set(folders)
        for path in paths:
            shared = (Path(os.path.commonpath([folder, path])) for folder in widened)
            nearest = max(shared, key=lambda folder: len(folder.parts))
            if nearest in Path.home().parents:
                nearest = path if path.is_dir() else path.parent
            widened.add(nearest)
        return cls(widened)

    def of(self, path: Path) -> Path:
        """Its stored name. This also notes, on this machine, what the alias stands for."""
        folder = next((folder for folder in self.folders if path.is_relative_to(folder)), path.parent)
        name = _name(folder)
        with contextlib.suppress(OSError):  # Without the note, this machine is like any other.
            if not _note(name).exists():
                _note(name).parent.mkdir(parents=True, exist_ok=True)
                _note(name).write_bytes(os.fsencode(folder))
        return Path("/", name, path.relative_to(folder))

    def hide(self, settings: Settings) -> Settings:
        return with_texts(settings, lambda text: str(self.of(whole)) if (whole := whole_path(text)) else text)


def whole_path(text: str) -> Path | None:
    """If the text names a place on this machine, from its root. A name such as /cmd_vel doesn't."""
    path = Path(os.path.normpath(text))
    return path if path.is_absolute() and len(path.parts) > 2 and os.path.isdir(path.parent) else None  # noqa: PTH112


def reveal(settings: Settings, copies: Path | None = None) -> Settings:
    """With the real paths, where this machine knows them. What is not there is sought among a run's `copies`."""

    def real(text: str) -> str:
        if not (alias := _ALIAS.match(text)):
            return text
        folders = [copies / alias[1]] if copies and (copies / alias[1]).is_dir() else []
        if _note(alias[1]).is_file():
            original = Path(os.fsdecode(_note(alias[1]).read_bytes()))
            folders.insert(0 if original.is_dir() else 1, original)
        return str(folders[0] / text[alias.end() :].lstrip("/")) if folders else text

    return with_texts(settings, real)


def spellings(path: Path) -> list[Path]:
    """Each way in which a run may have stored a path."""
    return [path, *(Path("/", _name(folder), path.relative_to(folder)) for folder in (path, *path.parents))]


def _name(folder: Path) -> str:
    return f"alias-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:10]}"


def _note(alias: str) -> Path:
    return platformdirs.user_state_path("purejaxgdpo") / alias


def with_texts(settings: Settings, change: Callable[[str], str]) -> Settings:
    if isinstance(settings, Mapping):
        return cast(Settings, {key: with_texts(value, change) for key, value in settings.items()})
    if isinstance(settings, list | tuple):
        values = [with_texts(value, change) for value in settings]
        return cast(Settings, values if isinstance(settings, list) else tuple(values))
    return cast(Settings, change(settings)) if isinstance(settings, str) else settings
