"""Getting a jaxpr's kernel: from this process, from the compilation cache, or by compiling and checking it."""

import collections
import contextlib
import dataclasses
import functools
import json
import logging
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
from purejaxgdpo.kernels.kernel import PHYSICS_SIZE, Kernel, equation_count, translate

# Given the kernel, as yet unchecked, as a function of rows: the inputs on which to check it.
Examples = Callable[[Callable[..., check.Arrays]], check.Arrays]

_outcomes: dict[str, Kernel | str] = {}  # By name: a kernel, or why there is none.
_targets: collections.Counter[str] = collections.Counter()  # How many kernels of each signature this process has.
_FLAGS_READ = ("jax_threefry_partitionable", "jax_enable_x64")  # By the rules that are written in JAX.


def name_of(jaxpr: core.ClosedJaxpr) -> str:
    """It changes with all that could change a result."""
    try:
        width = str(machine.lanes())
    except Unsupported as cause:  # `build` meets it again, and says so.
        width = str(cause)
    return digest(fingerprint(jaxpr), _compiler(), width, *(str(jax.config.values[flag]) for flag in _FLAGS_READ))[:32]


def _new_target(jaxpr: core.ClosedJaxpr) -> str:
    """The name by which XLA calls a kernel. Only this process knows which code stands behind it.

    It tells nothing but the shapes, so after an edit that keeps those, XLA's programs are found in its cache.
    """
    signature = digest(*(f"{x.dtype}{x.shape}" for x in (*jaxpr.in_avals, *jaxpr.out_avals)))[:16]
    _targets[signature] += 1
    return f"purejaxgdpo_kernel_{signature}_{_targets[signature]}"


def build(name: str, jaxpr: core.ClosedJaxpr, examples: Examples, output_names: Sequence[str], label: str) -> Kernel:
    if name not in _outcomes:
        try:
            target = _new_target(jaxpr)
            if not (outcome := _load(name, target)):
                if equation_count(jaxpr.jaxpr) >= PHYSICS_SIZE:
                    logging.getLogger(__name__).info("Building and checking the kernel of %s...", label)
                outcome = _compile(name, target, jaxpr, examples, output_names)
            _outcomes[name] = outcome
        except Unsupported as cause:
            _outcomes[name] = str(cause)
        except Exception as error:  # Whatever it is, JAX's physics still works.
            _outcomes[name] = f"compiling it failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    if isinstance(outcome := _outcomes[name], str):
        raise Unsupported(outcome)
    return outcome


@jax_helpers.nans_allowed
def _compile(
    name: str, target: str, jaxpr: core.ClosedJaxpr, examples: Examples, output_names: Sequence[str]
) -> Kernel | str:
    reference = check.compile_reference(jaxpr)
    kernel, text = translate(target, jaxpr, machine.lanes())
    code = machine.compile_text(text)
    machine.register(target, code)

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
    problem = check.disagreement(reference.result(), typed(inputs), outputs, output_names)
    _store(name, problem or dataclasses.asdict(kernel), b"" if problem else code)
    return problem or kernel


@functools.cache
def _compiler() -> str:
    sources = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".ll"))
    return digest(jax.__version__, *(path.read_bytes() for path in sources))


def _cache_file(name: str) -> Path | None:
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder or "://" in folder or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    return Path(folder, "kernels", digest(name, machine.identity()))


def _store(name: str, verdict: Any, code: bytes) -> None:
    """A kernel that has passed its check, or why it did not, since a check can take minutes."""
    if file := _cache_file(name):
        content, partial = json.dumps(verdict).encode() + b"\n" + code, file.with_name(uuid.uuid4().hex)
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(digest(content).encode() + b"\n" + content)
            partial.replace(file)


def _load(name: str, target: str) -> Kernel | str | None:
    if not (file := _cache_file(name)) or not file.is_file():
        return None
    checksum, _, content = file.read_bytes().partition(b"\n")
    if checksum != digest(content).encode():
        return None
    verdict, _, code = content.partition(b"\n")
    if not code:
        return json.loads(verdict)
    machine.register(target, code)
    return Kernel(**json.loads(verdict) | {"name": target})
