"""Getting a function's kernel: from this process, from the compilation cache, or by compiling and checking it."""

import collections
import contextlib
import dataclasses
import functools
import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from purejaxgdpo.core import jax_helpers
from purejaxgdpo.kernels import cache, check, gpu, machine, stages
from purejaxgdpo.kernels.fingerprint import digest, fingerprint
from purejaxgdpo.kernels.graph import Unsupported
from purejaxgdpo.kernels.kernel import Kernel, translate
from purejaxgdpo.kernels.stages import Chain, Stage

# Given the kernel, as yet unchecked, as a function of rows: the inputs on which to check it.
Examples = Callable[[Callable[..., check.Arrays]], check.Arrays]


class _Draft(NamedTuple):
    """A kernel that is still to be checked."""

    kernel: Kernel
    code: Future
    reference: Future


_outcomes: dict[str, Kernel | _Draft | str] = {}  # By a stage's name. A string says why there is none.
_targets: collections.Counter[str] = collections.Counter()  # How many kernels of each signature this process has.
_FLAGS_READ = ("jax_threefry_partitionable", "jax_enable_x64")  # By the rules that are written in JAX.
_MOST_STACK = 5 * 2**20  # Bytes. Hasty code may give each value a place of its own, on a stack of 8 MB.


class Build:
    """Starts at once on each stage that no cache has. LLVM and XLA then compile in the background."""

    def __init__(self, jaxpr: core.ClosedJaxpr, output_names: Sequence[str], label: str, runs_rarely: bool) -> None:
        self.jaxpr, self.stages = jaxpr, stages.split(jaxpr, output_names)
        self.names = []
        for stage in self.stages:
            is_large = stages.is_large(stage.jaxpr.jaxpr)
            is_hasty = runs_rarely and is_large and not any(map(stages.holds_substeps, stage.jaxpr.eqns))
            self.names.append(name := digest(fingerprint(stage.jaxpr), choices(), str(is_hasty)))
            if name not in _outcomes:
                _outcomes[name] = _explained(functools.partial(_start, name, stage.jaxpr, is_hasty, label * is_large))

    def kernel(self, examples: Examples) -> Kernel | Chain:
        drafts = [name for name in self.names if isinstance(_outcomes[name], _Draft)]
        if drafts and not self._cause() and (cause := _explained(lambda: self._check(examples))):
            _outcomes.update(dict.fromkeys(drafts, cause))
        if cause := self._cause():
            raise Unsupported(cause)
        first, *rest = self._kernels()
        return Chain(first, self.stages[0], rest[0], len(self.jaxpr.in_avals)) if rest else first

    def _cause(self) -> str | None:
        return next((outcome for name in self.names if isinstance(outcome := _outcomes[name], str)), None)

    def _kernels(self) -> list[Any]:
        return [getattr(_outcomes[name], "kernel", _outcomes[name]) for name in self.names]

    @jax_helpers.nans_allowed
    def _check(self, examples: Examples) -> None:
        drafts = {name: draft for name in self.names if isinstance(draft := _outcomes[name], _Draft)}
        for draft in drafts.values():
            draft.code.result()
        calls = list(map(_on_rows, self._kernels(), self.stages))

        def all_values(inputs: Sequence[Any]) -> list[np.ndarray]:
            if [np.shape(x)[1:] for x in inputs] != [aval.shape for aval in self.jaxpr.in_avals]:
                raise Unsupported("its arguments have other shapes than those on which it can be checked")
            values = [np.asarray(x, aval.dtype) for x, aval in zip(inputs, self.jaxpr.in_avals, strict=True)]
            for call, stage in zip(calls, self.stages, strict=True):
                values += map(np.asarray, call(*(values[number] for number in stage.takes)))
            return values

        values = all_values(examples(lambda *inputs: all_values(inputs)[-len(self.jaxpr.out_avals) :]))
        end = len(self.jaxpr.in_avals)
        for name, stage in zip(self.names, self.stages, strict=True):
            start, end = end, end + len(stage.output_names)
            if name in drafts:
                (kernel, code, reference), inputs = drafts[name], [values[number] for number in stage.takes]
                problem = check.disagreement(reference.result(), inputs, values[start:end], stage.output_names)
                cache.store(name + processor().identity(), problem or dataclasses.asdict(kernel), code.result())
                _outcomes[name] = problem or kernel


def _explained(action: Callable[[], Any]) -> Any:
    """Its result, or why it failed. Whatever the cause, JAX's physics still works."""
    try:
        return action()
    except Unsupported as cause:
        return str(cause)
    except Exception as error:
        return f"compiling it failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"


def processor() -> ModuleType:
    """The module that makes code for JAX's default device."""
    return gpu if gpu.is_default() else machine


def choices() -> str:
    """All that could change a result, beside the function itself."""
    return str([_compiler(), _explained(processor().lanes), *(jax.config.values[flag] for flag in _FLAGS_READ)])


@functools.cache
def _compiler() -> str:
    sources = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".ll"))
    return digest(jax.__version__, *(path.read_bytes() for path in sources))


def _new_target(jaxpr: core.ClosedJaxpr) -> str:
    """The name by which XLA calls a kernel. Only this process knows which code stands behind it.

    It tells nothing but the shapes, so after an edit that keeps those, XLA's programs are found in its cache.
    """
    signature = digest(*(f"{x.dtype}{x.shape}" for x in (*jaxpr.in_avals, *jaxpr.out_avals)))[:16]
    _targets[signature] += 1
    return f"purejaxgdpo_kernel_{signature}_{_targets[signature]}"


def _start(name: str, jaxpr: core.ClosedJaxpr, is_hasty: bool, announced: str) -> Kernel | _Draft | str:
    target = _new_target(jaxpr)
    if found := cache.load(name + processor().identity()):
        verdict, code = found
        if isinstance(verdict, str):
            return verdict
        processor().register(target, code)
        return Kernel(**verdict | {"name": target})
    if announced:
        logging.getLogger(__name__).info("Building and checking the kernel of %s...", announced)
    reference = check.compile_reference(jaxpr)
    with _no_garbage_collection():
        kernel, text = translate(target, jaxpr, processor().lanes())

    def registered() -> bytes:
        code = processor().compile_text(text, is_hasty and 4 * kernel.lanes * kernel.instructions <= _MOST_STACK)
        processor().register(target, code)
        return code

    return _Draft(kernel, jax_helpers.in_background(registered), reference)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A graph's nodes all live to the end, and searching them again and again would double the time to build it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _on_rows(kernel: Kernel, stage: Stage) -> Callable[..., list[jax.Array]]:
    wanted = dict(enumerate(stage.jaxpr.out_avals))
    return jax.jit(lambda *inputs: kernel(len(inputs[0]), dict(enumerate(inputs)), wanted, threads=1))
