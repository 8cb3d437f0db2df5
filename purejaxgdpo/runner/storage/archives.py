"""Named arrays and some notes on disk: a folder that appears whole or not at all, with a checksum."""

import hashlib
import json
import logging
import os
import shutil
import uuid
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
import jax.numpy as jnp
import numpy as np

from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.storage.folder import FORMAT, write_json

DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError)  # What reading a damaged one raises.


def write(path: Path, arrays: Arrays, notes: Any = None, folder_format: int = FORMAT) -> None:
    partial = _out_of_sight(path).absolute()
    try:
        partial.mkdir(parents=True)
        (_write_orbax if folder_format == 1 else _write_numpy)(partial, arrays)
        shapes = {name: [str(x.dtype), x.shape] for name, x in arrays.items()}
        files = sorted(file.relative_to(partial).as_posix() for file in partial.rglob("*") if file.is_file())
        _write_contents(partial, {"notes": notes, "arrays": shapes, "files": files})
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def read(path: Path) -> tuple[Arrays, Any]:
    contents = _read_contents(path)
    dtypes = {name: jnp.dtype(dtype) for name, (dtype, _) in contents["arrays"].items()}
    if contents["files"] == ["arrays.npz"]:
        with np.load(path / "arrays.npz") as stored:  # NumPy alone would give bfloat16 back as raw bytes.
            return {name: stored[_key(name)].view(dtype) for name, dtype in dtypes.items()}, contents["notes"]
    stored = _orbax().restore((path / "arrays").absolute())
    return {name: np.asarray(stored[_key(name)]) for name in dtypes}, contents["notes"]


def read_notes(path: Path) -> Any:
    return _read_contents(path)["notes"]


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


def _write_numpy(path: Path, arrays: Arrays) -> None:
    with (path / "arrays.npz").open("wb") as file:
        np.savez(file, **{_key(name): x for name, x in arrays.items()})
        file.flush()
        os.fsync(file.fileno())


def _write_orbax(path: Path, arrays: Arrays) -> None:
    try:
        _orbax().save(path / "arrays", {_key(name): x for name, x in arrays.items()})
    except ValueError as error:  # How TensorStore reports a failed write.
        raise OSError(str(error).partition(" [")[0]) from error
    (path / "arrays" / "commit_success.txt").write_text("")  # Orbax puts our absolute path there.


def _orbax() -> Any:
    """Format 1's store. Synchronous and for this process alone, since the arrays are whole and in host memory."""
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Its failures come to us as exceptions too.
    me = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)
