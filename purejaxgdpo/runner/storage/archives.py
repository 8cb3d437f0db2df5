"""Named arrays and some notes on disk: a folder that appears whole or not at all, with a checksum."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax.numpy as jnp
import numpy as np

from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.storage.folder import FORMAT, write_json
from purejaxgdpo.runner.storage.migration import arrays as migration

_ARRAYS = "arrays.npz"
DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError)  # What reading a damaged one raises.


def write(path: Path, arrays: Arrays, notes: Any = None) -> None:
    partial = _out_of_sight(path).absolute()
    try:
        partial.mkdir(parents=True)
        with (partial / _ARRAYS).open("wb") as file:
            np.savez(file, **{_key(name): x for name, x in arrays.items()})
            file.flush()
            os.fsync(file.fileno())
        shapes = {name: [str(x.dtype), x.shape] for name, x in arrays.items()}
        _write_contents(partial, {"format": FORMAT, "notes": notes, "arrays": shapes, "files": [_ARRAYS]})
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def read(path: Path) -> tuple[Arrays, Any]:
    contents = _read_contents(path)
    is_numpy = contents["files"] == [_ARRAYS]
    with np.load(path / _ARRAYS) if is_numpy else contextlib.nullcontext(migration.read_orbax(path)) as stored:
        # NumPy alone would give bfloat16 back as raw bytes.
        arrays = {name: np.asarray(stored[_key(name)]).view(jnp.dtype(x[0])) for name, x in contents["arrays"].items()}
    return migration.renamed(arrays, contents.get("format")), migration.notes(contents["notes"])


def read_notes(path: Path) -> Any:
    return migration.notes(_read_contents(path)["notes"])


def replace_notes(path: Path, notes: Any) -> None:
    _write_contents(path, _read_contents(path) | {"notes": notes})


def remove(path: Path) -> None:
    shutil.rmtree(path.rename(_out_of_sight(path)))  # Never half of one in sight.


def _out_of_sight(path: Path) -> Path:
    return path.with_name(f".partial-{uuid.uuid4().hex}")


def _key(name: str) -> str:
    return ".".join(quote(part, safe="").replace(".", "%2E") for part in name.split("/")) or "state"


def _digest(path: Path, contents: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(contents, sort_keys=True, default=str).encode())
    for name in contents["files"]:
        with (path / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _write_contents(path: Path, contents: dict[str, Any]) -> None:
    contents = json.loads(json.dumps(contents, default=str))  # As it will be read, so that the checksum holds.
    write_json(path / "contents.json", {**contents, "sha256": _digest(path, contents)})


def _read_contents(path: Path) -> dict[str, Any]:
    contents = json.loads((path / "contents.json").read_text("utf-8"))
    if contents.pop("sha256") != _digest(path, contents):
        raise ValueError("its checksum is wrong")
    return contents
