"""Getting a jaxpr's kernel: from this process, from the compilation cache, or by compiling and checking it."""

import contextlib
import dataclasses
import functools
import json
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

from purejaxgdpo.core import jax_helpers
from purejaxgdpo.kernels import check, machine
from purejaxgdpo.kernels.fingerprint import digest, fingerprint
from purejaxgdpo.kernels.graph import Unsupported
from purejaxgdpo.kernels.kernel import Kernel, translate

# Given the kernel, as yet unchecked, as a function of rows: the inputs on which to check it.
Examples = Callable[[Callable[..., check.Arrays]], check.Arrays]

_outcomes: dict[str, Kernel | str] = {}  # By name: a kernel, or why there is none.


def name_of(jaxpr: core.ClosedJaxpr) -> str:
    """XLA's own cache keys hold this name, so it changes with all that could change a result."""
    try:
        width = str(machine.lanes())
    except Unsupported as cause:  # `build` meets it again, and says so.
        width = str(cause)
    return f"purejaxgdpo_kernel_{digest(fingerprint(jaxpr), _compiler(), width)[:32]}"


def build(name: str, jaxpr: core.ClosedJaxpr, examples: Examples, output_names: Sequence[str]) -> Kernel:
    if name not in _outcomes:
        try:
            _outcomes[name] = _load(name) or _compile(name, jaxpr, examples, output_names)
        except Unsupported as cause:
            _outcomes[name] = str(cause)
        except Exception as error:  # Whatever it is, JAX's physics still works.
            _outcomes[name] = f"compiling it failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    if isinstance(outcome := _outcomes[name], str):
        raise Unsupported(outcome)
    return outcome


@jax_helpers.nans_allowed
def _compile(name: str, jaxpr: core.ClosedJaxpr, examples: Examples, output_names: Sequence[str]) -> Kernel:
    reference = check.compile_reference(jaxpr)
    kernel, text = translate(name, jaxpr, machine.lanes())
    code = machine.compile_text(text)
    machine.register(name, code)

    @jax.jit
    def on_rows(*inputs: Any) -> list[jax.Array]:
        return kernel(len(inputs[0]), dict(enumerate(inputs)), dict(enumerate(jaxpr.out_avals)), threads=1)

    def trial(*inputs: Any) -> list[np.ndarray]:
        if [np.shape(x)[1:] for x in inputs] != [aval.shape for aval in jaxpr.in_avals]:
            raise Unsupported("its arguments have other shapes than those on which it can be checked")
        return list(map(np.asarray, on_rows(*typed(inputs))))

    def typed(inputs: Sequence[Any]) -> list[np.ndarray]:
        return [np.asarray(x, aval.dtype) for x, aval in zip(inputs, jaxpr.in_avals, strict=True)]

    outputs = trial(*(inputs := examples(trial)))
    if problem := check.disagreement(reference.result(), typed(inputs), outputs, output_names):
        raise Unsupported(problem)
    _store(kernel, code)
    return kernel


@functools.cache
def _compiler() -> str:
    sources = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".ll"))
    return digest(jax.__version__, *(path.read_bytes() for path in sources))


def _cache_file(name: str) -> Path | None:
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder or "://" in folder or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    return Path(folder, "kernels", digest(name, machine.identity()))


def _store(kernel: Kernel, code: bytes) -> None:
    """Only a kernel that has passed its check."""
    if file := _cache_file(kernel.name):
        content, partial = (
            json.dumps(dataclasses.asdict(kernel)).encode() + b"\n" + code,
            file.with_name(uuid.uuid4().hex),
        )
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(digest(content).encode() + b"\n" + content)
            partial.replace(file)


def _load(name: str) -> Kernel | None:
    if not (file := _cache_file(name)) or not file.is_file():
        return None
    checksum, _, content = file.read_bytes().partition(b"\n")
    if checksum != digest(content).encode():
        return None
    layout, _, code = content.partition(b"\n")
    machine.register(name, code)
    return Kernel(**json.loads(layout))
