"""Compiling a jaxpr into a kernel, and calling it on rows of arguments."""

import dataclasses
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from purejaxgdpo.kernels import functions, gpu, handler, machine, repeats, rules  # noqa: F401 - Importing the rules lists them.
from purejaxgdpo.kernels.graph import BOOL, Graph, Node, Routine, Unsupported, needed
from purejaxgdpo.kernels.interpreter import Interpreter, Scalars, each, scalar_type

PHYSICS_SIZE = 1000  # Equations. A function with fewer is no simulation, and is compiled with no shortcut.
_MOST_WRITTEN_OUT = 400_000  # Operations. With more, what repeats is written once, at some cost in speed.
_MOST_INSTRUCTIONS = 500_000  # Bounds the time to compile.
_ALWAYS_WORTH_IT, _MOST_PER_EQUATION = 30_000, 100  # XLA is quicker on a few large arrays.
_OPERATIONS_WORTH_A_THREAD = 20_000  # Over all the blocks that it would take: tens of microseconds.
_BYTE = np.dtype(np.uint8)

_equation_counts: "weakref.WeakKeyDictionary[core.Jaxpr, int]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Inputs and outputs are numbered as in the jaxpr."""

    name: str
    lanes: int
    operations: int  # Of a pass through its code.
    instructions: int  # Fewer than that, where routines are called many times.
    reads: Sequence[int]  # The inputs that it computes from.
    writes: Sequence[int]  # The outputs that it computes. Each other one is empty, or an input as it came.
    passes_on: Sequence[int | None]  # For each output, that input.

    def needs(self, wanted: Sequence[int]) -> set[int]:
        passed = {self.passes_on[index] for index in wanted}
        return {index for index in passed if index is not None} | set(self.reads)

    def __call__(self, rows: int, inputs: Mapping[int, Array], wanted: Mapping[int, Any], threads: int) -> list[Array]:
        """Each input has a leading axis of `rows`. `wanted` has the unbatched shape and type of some outputs."""
        shapes = {index: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype) for index, x in wanted.items()}
        found = {index: inputs[source] for index in wanted if (source := self.passes_on[index]) is not None}
        if rows and wanted.keys() & self.writes:
            results = [shapes.get(index, jax.ShapeDtypeStruct((0,), _BYTE)) for index in self.writes]
            written = self._launch(rows, [inputs[index] for index in self.reads], results, threads)
            found |= dict(zip(self.writes, written, strict=True))
        return [found[index] if index in found else jnp.zeros(x.shape, x.dtype) for index, x in shapes.items()]

    def _launch(self, rows: int, operands: Sequence[Array], results: Sequence[Any], threads: int) -> Sequence[Array]:
        if self.lanes == gpu.LANES:
            return gpu.launch(self.name, rows, operands, results)
        blocks = math.ceil(rows / self.lanes)
        helpers = max(0, min(threads, blocks, blocks * self.operations // _OPERATIONS_WORTH_A_THREAD) - 1)
        return jax.ffi.ffi_call(self.name, results)(np.array([rows, helpers], np.int32), *operands)


def equation_count(jaxpr: core.Jaxpr) -> int:
    if jaxpr not in _equation_counts:
        inner = (x for equation in jaxpr.eqns for x in core.jaxprs_in_params(equation.params))
        _equation_counts[jaxpr] = len(jaxpr.eqns) + sum(map(equation_count, inner))
    return _equation_counts[jaxpr]


def translate(name: str, jaxpr: core.ClosedJaxpr, lanes: int) -> tuple[Kernel, str]:
    """The kernel, and the LLVM IR that must be compiled and registered under its name."""
    equations = equation_count(jaxpr.jaxpr)
    graph = Graph(fold_zeros=equations >= PHYSICS_SIZE)
    inputs = [_inputs(graph, index, aval) for index, aval in enumerate(jaxpr.in_avals)]
    with np.errstate(all="ignore"):
        given = [
            each(lambda x: x.differs(0), x) if aval.dtype == BOOL else x
            for x, aval in zip(inputs, jaxpr.in_avals, strict=True)
        ]
        outputs = (interpreter := Interpreter(graph)).run(jaxpr, given)
        known = {tuple(x.flat): index for index, x in enumerate(given) if x.size}
        passes_on = [known.get(tuple(x.flat)) for x in outputs]
        passes_on = [
            i if i is None or given[i].shape == x.shape else None for i, x in zip(passes_on, outputs, strict=True)
        ]
        computed = {index: x for index, x in enumerate(outputs) if x.size and passes_on[index] is None}
        finish = _finisher(graph)
        results = [handler.Buffer(x.size, list(enumerate(map(finish, x.flat)))) for x in computed.values()]
    roots = [node for result in results for _, node in result.scalars]
    live = needed(roots)
    operations = len(live) + sum(routine.size for routine in _called(live))
    if operations > (limit := _ALWAYS_WORTH_IT + _MOST_PER_EQUATION * equations):
        raise Unsupported(f"its arrays make {operations:,} scalar operations, past the limit of {limit:,}")
    if operations > _MOST_WRITTEN_OUT:
        repeats.share_code(graph, interpreter.traces, live)
        live = needed(roots)
    instructions = len(live) + sum(routine.size for routine in set(_called(live)))
    if instructions > (limit := gpu.MOST_INSTRUCTIONS if lanes == gpu.LANES else _MOST_INSTRUCTIONS):
        raise Unsupported(f"its code has {instructions:,} scalar operations, past the limit of {limit:,}")
    used = [handler.Buffer(x.size, [(at, node) for at, node in enumerate(x.flat) if node in live]) for x in inputs]
    reads = [index for index, buffer in enumerate(used) if buffer.scalars]
    kernel = Kernel(name, lanes, operations, instructions, reads, list(computed), passes_on)
    operands = [used[index] for index in reads]
    text = gpu.module_text(operands, results) if lanes == gpu.LANES else handler.module_text(operands, results, lanes)
    return kernel, text


def _called(live: set[Node]) -> list[Routine]:
    return [node.detail.routine for node in live if node.op == "call"]


def _inputs(graph: Graph, index: int, aval: Any) -> Scalars:
    dtype = _BYTE if aval.dtype == BOOL else scalar_type(aval.dtype)
    return np.array([graph.input(dtype, (index, at)) for at in range(aval.size)], object).reshape(aval.shape)


def _finisher(graph: Graph) -> Any:
    """Makes an output ready to store. Folding x · 0 could hide a NaN that came in, so one makes all results NaN."""
    suspects = [node for node in needed(list(graph.zeroed)) if node.op == "input" and node.dtype.kind == "f"]
    blew_up = graph.constant(False, BOOL)
    for node in sorted(suspects, key=lambda node: node.number):
        blew_up |= functions.is_nan(node)

    def finish(node: Node) -> Node:
        if node.dtype.kind == "f" and node.op not in ("constant", "input"):
            return blew_up.select(math.nan, node)
        return node.to(_BYTE) if node.dtype == BOOL else node

    return finish
