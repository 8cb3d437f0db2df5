"""Verdicts and machine code, kept beside JAX's compilation cache, since reaching one can take minutes."""

import contextlib
import json
import uuid
from pathlib import Path
from typing import Any

import jax

from purejaxgdpo.kernels.fingerprint import digest


def _file(key: str) -> Path | None:
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder or "://" in folder or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    return Path(folder, "kernels", digest(key))


def store(key: str, verdict: Any, code: bytes = b"") -> None:
    if file := _file(key):
        content, partial = json.dumps(verdict).encode() + b"\n" + code, file.with_name(uuid.uuid4().hex)
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(digest(content).encode() + b"\n" + content)
            partial.replace(file)


def load(key: str) -> tuple[Any, bytes] | None:
    """None for an entry that is missing or damaged."""
    if not (file := _file(key)) or not file.is_file():
        return None
    checksum, _, content = file.read_bytes().partition(b"\n")
    if checksum != digest(content).encode():
        return None
    verdict, _, code = content.partition(b"\n")
    return json.loads(verdict), code
