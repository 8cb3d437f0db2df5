"""Checkpoints: checkpoints/wave-W/update-U holds the whole state of the runs that train together."""

import dataclasses
import hashlib
import json
import logging
import shutil
import uuid
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
import numpy as np
import orbax.checkpoint as ocp

from purejaxgdpo.runner.flat_state import Arrays
from purejaxgdpo.runner.folder import Folder, write_json

_KEPT = 2


@dataclass
class Wave:
    """Runs that train together, and how far they have come."""

    number: int
    runs: list[int]
    update: int = 0
    diverged_at: list[int] = field(default_factory=list)  # For each run: the update that ended non-finite, or 0.
    results: list[dict[str, Any]] | None = None  # The final evaluation, once the wave is over.
    width: int = 0  # Of the compiled program, padding included.
    compile_seconds: float = 0.0
    train_seconds: float = 0.0


def _orbax() -> ocp.Checkpointer:
    """Synchronous and for this process alone: the arrays are whole and in host memory, so any devices can load them."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Its failures come to us as exceptions too.
    me = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    return ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(multiprocessing_options=options), multiprocessing_options=options
    )


def _digest(path: Path, contents: dict[str, Any]) -> str:
    """Of the files themselves, since Orbax would read a flipped bit without complaint."""
    digest = hashlib.sha256(json.dumps(contents, sort_keys=True).encode())
    for name in contents["files"]:
        with (path / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _stored_name(name: str) -> str:
    return ".".join(quote(part, safe="").replace(".", "%2E") for part in name.split("/")) or "state"


def write(path: Path, arrays: Arrays, notes: Any = None) -> None:
    """`path` appears whole or not at all."""
    partial = path.with_name(f".partial-{uuid.uuid4().hex}").absolute()
    try:
        partial.mkdir(parents=True)
        try:
            _orbax().save(partial / "arrays", {_stored_name(name): x for name, x in arrays.items()})
        except ValueError as error:  # How TensorStore reports a failed write.
            raise OSError(str(error).partition(" [")[0]) from error
        shapes = {name: [str(x.dtype), x.shape] for name, x in arrays.items()}
        (partial / "arrays" / "commit_success.txt").write_text("")  # Orbax puts our absolute path there.
        files = sorted(file.relative_to(partial).as_posix() for file in partial.rglob("*") if file.is_file())
        contents = {"notes": notes, "arrays": shapes, "files": files}
        write_json(partial / "contents.json", {**contents, "sha256": _digest(partial, contents)})
        if path.exists():
            _remove(path)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def read(path: Path) -> tuple[Arrays, Any]:
    contents = json.loads((path / "contents.json").read_text("utf-8"))
    if contents.pop("sha256") != _digest(path, contents):
        raise ValueError("its checksum is wrong")
    stored = _orbax().restore((path / "arrays").absolute())
    arrays = {name: np.asarray(stored[_stored_name(name)]) for name in contents["arrays"]}
    return arrays, contents["notes"]


def _remove(path: Path) -> None:
    shutil.rmtree(path.rename(path.with_name(f".partial-{uuid.uuid4().hex}")))  # Never half a checkpoint in sight.


def _numbered(parent: Path, prefix: str) -> list[Path]:
    found = [path for path in parent.glob(f"{prefix}-*") if path.name.partition("-")[2].isdigit()]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


def save(folder: Folder, wave: Wave, state: Arrays) -> None:
    home = folder.checkpoints / f"wave-{wave.number}"
    write(home / f"update-{wave.update}", state, dataclasses.asdict(wave))
    for old in _numbered(home, "update")[:-_KEPT]:
        _remove(old)


def load(folder: Folder, wave: Wave) -> Arrays:
    return read(folder.checkpoints / f"wave-{wave.number}" / f"update-{wave.update}")[0]


def latest(folder: Folder, tidy: bool = False) -> Iterator[tuple[Wave, Arrays]]:
    """Each wave's last sound checkpoint. With `tidy`, damaged ones are set aside and unfinished ones deleted."""
    for home in _numbered(folder.checkpoints, "wave"):
        for partial in home.glob(".partial-*") if tidy else ():
            shutil.rmtree(partial)
        for path in reversed(_numbered(home, "update")):
            try:
                state, notes = read(path)
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                cause = (str(error).splitlines() or [type(error).__name__])[0][:100]
                notice = f"The checkpoint {path} is damaged ({cause}). Falling back to the one before, if there is one."
                warnings.warn(notice, stacklevel=2)
                if tidy:
                    path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:8]}"))
            else:
                yield Wave(**notes), state
                break
