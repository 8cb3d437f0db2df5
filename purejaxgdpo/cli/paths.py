"""Where a command writes, and the one way in which it does."""

import contextlib
import hashlib
import json
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.runner.storage.folder import Folder, write_json

_OF_FILES = (".pdf", ".svg", ".png", ".jpg", ".eps", ".csv", ".tex", ".xlsx", ".html", ".gif", ".mp4", ".onnx", ".json")


def target(out: Path | None, folder: Path, name: str, *other_suffixes: str, hint: str = "") -> Path:
    """`--out` is the file itself if it has the right ending, and otherwise the folder to put it in."""
    suffixes = dict.fromkeys([Path(name).suffix, *other_suffixes])
    if out and out.suffix.lower() in suffixes and not out.is_dir():
        path = out
    elif out and not out.is_dir() and (out.is_file() or out.suffix.lower() in _OF_FILES):
        raise InputError(
            f"{out} is a file. Give a folder, or a name that ends in {' or '.join(suffixes)}. {hint}".strip()
        )
    else:
        path = (out or folder) / name
    if path.stem in ("metrics", "evaluations") and ".csv" in suffixes and path.with_name("run.json").exists():
        raise InputError(f"{path.with_suffix('.csv')} is a run's own record. Choose another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def named_folders(words: Sequence[Path]) -> dict[Path, str | None]:
    """Run folders, each with the name that NAME=FOLDER gave it. A folder's own name may hold a = too."""
    if not words:
        raise InputError("Give at least one run folder.")
    found: dict[Path, tuple[Path, str | None]] = {}
    for word in words:
        name, equals, rest = str(word).partition("=")
        is_named = bool(name and equals and rest) and not word.exists()
        path = Path(rest).expanduser() if is_named else word
        if path.suffix.lower() == ".csv":
            raise InputError(f"{path} is no run folder. Another library's results go after --baseline.")
        Folder(path).read_record()
        if path.resolve() in found:
            warnings.warn(f"{path} is given twice, and is shown once.", stacklevel=2)
        found.setdefault(path.resolve(), (path, name.strip() if is_named else None))
    if len(names := [name for _, name in found.values() if name]) > len(set(names)):
        raise InputError(f"Two folders are called {max(names, key=names.count)!r}. Give each a name of its own.")
    return dict(found.values())


@contextlib.contextmanager
def writing(path: Path, command: str, in_own_place: bool = False) -> Iterator[Path]:
    """Gives a draft of `path`. That, and all that is written beside it, appear only if the block ends well.

    A file beside it replaces only one that this `command` wrote, unless it is `in_own_place`: under its usual name in a
    run folder. What the command wrote there before, and does not write again, is removed. A hidden ledger tells which.
    """
    path = path.resolve()
    home, ledger = path.parent, path.with_name(f".{path.stem}.{command}.json")
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=home) as drafts:
        yield Path(drafts, path.name)
        files = {file.relative_to(drafts).as_posix(): file for file in Path(drafts).rglob("*") if file.is_file()}
        known = json.loads(ledger.read_text("utf-8")) if ledger.exists() else {}
        ours = {name: entry for name, entry in known.items() if _digest(home / name) in entry["sha256"]}
        beside = files.keys() - {path.name}
        if taken := sorted(x for x in beside if (home / x).exists() and x not in ours and not in_own_place):
            notice = f"Left as it is, since `{command}` did not write it: {', '.join(str(home / x) for x in taken)}."
            warnings.warn(f"{notice} For all of the output, choose another --out.", stacklevel=3)
        files = {name: file for name, file in files.items() if name not in taken}
        if beside or known:  # First, and with the old contents too, so that a kill disowns no file.
            written: dict = {x: {"sha256": [_digest(files[x])], "named": x == path.name} for x in files}
            for name in written.keys() & ours.keys():
                written[name]["sha256"].append(_digest(home / name))
            write_json(ledger, ours | written)
        for name in sorted(files, key=lambda name: name == path.name):
            (home / name).parent.mkdir(exist_ok=True)
            files[name].replace(home / name)
        for name in ours.keys() - files.keys():
            if not ours[name]["named"] and (home / name).resolve().is_relative_to(home):
                (home / name).unlink(missing_ok=True)


def _digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
