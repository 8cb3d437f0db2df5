"""Short names for run folders and for the points of a grid. None holds a whole path of this machine."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from purejaxgdpo.core.settings import dotted

LONGEST_VALUE = 32
_WHOLE_PATH = re.compile(r"""(?<![\w.~)\]])(?:[A-Za-z]:)?[/\\](?:[^/\\\n'"`]+[/\\])+(?=[^/\\\s])""")


def without_folders(text: str) -> str:
    """Each whole path in it is cut to its last part."""
    return _WHOLE_PATH.sub("", text)


def folder_names(given: Mapping[Path, str | None]) -> dict[Path, str]:
    """The given name, or else as few of a path's last parts as tell it from the others."""
    parts = {path: path.resolve().parts[1:] for path in given}

    def shortest(path: Path) -> str:
        others = [own for other, own in parts.items() if other != path]
        ends = (parts[path][-count:] for count in range(1, len(parts[path]) + 1))
        free = (end for end in ends if "/".join(end) not in given.values())
        return "/".join(next((x for x in free if all(own[-len(x) :] != x for own in others)), parts[path]))

    return {path: name or shortest(path) for path, name in given.items()}


def point(values: Mapping[str, Any], grid: Mapping[str, Sequence[Any]], names: Mapping[str, Sequence[str]]) -> str:
    """The settings that vary: by the user's name for the value, as they are if that is short, or else by number."""

    def text(key: str, value: object) -> str:
        if not isinstance(value, Mapping):
            return f"{key}={without_folders(str(value))}"
        tables = [dict(dotted(other)) for other in grid[key]]
        varied = {name: x for name, x in dotted(value) if any(other.get(name) != x for other in tables)}
        return " ".join(f"{name}={without_folders(str(x))}" for name, x in varied.items()) or f"{key}={{}}"

    def word(key: str, value: object) -> str:
        place, texts = list(map(repr, grid[key])).index(repr(value)), [text(key, other) for other in grid[key]]
        if key in names:
            return names[key][place]
        is_clear = len(set(texts)) == len(texts) and all(len(x.removeprefix(key)) <= LONGEST_VALUE for x in texts)
        return texts[place] if is_clear else f"{key} #{place + 1}"

    return " ".join(word(key, value) for key, value in values.items() if len(grid[key]) > 1 or key in names)
