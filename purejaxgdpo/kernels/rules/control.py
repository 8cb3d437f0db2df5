"""Calls, branches and loops. Lanes can't part ways, so each branch is computed, and a loop waits for its last lane."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend import core
from jax.extend.core import JaxprEqn

from purejaxgdpo.core import jax_helpers
from purejaxgdpo.kernels.graph import INT, Graph, Node
from purejaxgdpo.kernels.interpreter import Interpreter, Scalars, each, rule, scalar_type
from purejaxgdpo.kernels.rules.elementwise import choose
from purejaxgdpo.kernels.rules.indexing import Reader, Window, write

_MOST_UNROLLED = 6_000  # Scalar operations.


@rule("jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
def _call(interpreter: Interpreter, equation: JaxprEqn, *operands: Scalars) -> list[Scalars]:
    name = next(name for name in ("jaxpr", "call_jaxpr", "call") if name in equation.params)
    return interpreter.run(equation.params[name], operands)


@rule("platform_index")
def _platform_index(interpreter: Interpreter, equation: JaxprEqn) -> Node:
    branches = equation.params["platforms"]
    return interpreter.graph.constant(next(i for i, names in enumerate(branches) if not names or "cpu" in names), INT)


@contextlib.contextmanager
def _only_where(graph: Graph, lanes: Node) -> Iterator[None]:
    """A loop inside must not wait for the other lanes, whose results are dropped and might never come."""
    outer, graph.active = graph.active, graph.active & lanes
    yield
    graph.active = outer


@rule("cond")
def _cond(interpreter: Interpreter, equation: JaxprEqn, index: Scalars, *operands: Scalars) -> list[Scalars]:
    branches, which, results = equation.params["branches"], index.item(), []
    if which.value is not None:
        return interpreter.run(branches[which.value], operands)
    for number, branch in enumerate(branches):
        with _only_where(interpreter.graph, which.equals(number)):
            results.append(interpreter.run(branch, operands))
    return [each(choose, index, *cases) for cases in zip(*results, strict=True)]


def _flat(arrays: Sequence[Scalars]) -> list[Node]:
    return [node for x in arrays for node in x.flat]


def _shaped(nodes: Sequence[Node], like: Sequence[Scalars]) -> list[Scalars]:
    remaining = iter(nodes)
    return [np.array(list(itertools.islice(remaining, x.size)), object).reshape(x.shape) for x in like]


def _parts(items: Sequence[Any], *counts: int) -> list[list[Any]]:
    ends = [0, *itertools.accumulate(counts), len(items)]
    return [list(items[start:end]) for start, end in itertools.pairwise(ends)]


@rule("while")
def _while(interpreter: Interpreter, equation: Any, *operands: Scalars) -> list[Scalars]:
    params, graph = equation.params, interpreter.graph
    for_test, for_body, first = _parts(operands, params["cond_nconsts"], params["body_nconsts"])

    def goes_on(carry: Sequence[Node]) -> Node:
        return interpreter.run(params["cond_jaxpr"], for_test + _shaped(carry, first))[0].item()

    def one_round(carries: list[Node]) -> tuple[list[Node], Node]:
        running, *before = carries
        with _only_where(graph, running):
            after = _flat(interpreter.run(params["body_jaxpr"], for_body + _shaped(before, first)))
            after = list(map(running.select, after, before))
            running &= goes_on(after)
        return [running, *after], running

    return _shaped(graph.loop([graph.active & goes_on(_flat(first)), *_flat(first)], one_round)[1:], first)


def _cost(jaxpr: core.Jaxpr) -> int:
    """Roughly the scalar operations of its text."""
    total = 0
    for equation in jaxpr.eqns:
        size = sum(var.aval.size for var in equation.outvars)  # type: ignore[attr-defined]
        if equation.primitive.name == "dot_general":
            shape = equation.invars[0].aval.shape  # type: ignore[attr-defined]
            size *= math.prod(shape[axis] for axis in equation.params["dimension_numbers"][0][0])
        total += sum(map(_cost, core.jaxprs_in_params(equation.params))) or size
    return total


@rule("scan")
def _scan(interpreter: Interpreter, equation: Any, *operands: Scalars) -> list[Scalars]:
    params, graph = equation.params, interpreter.graph
    body, length, (fixed, carried) = params["jaxpr"], params["length"], jax_helpers.scan_counts(params)
    constants, first, inputs = _parts(operands, fixed, carried)
    stacks = [var.aval for var in equation.outvars[carried:]]
    state = first + [interpreter.constants(np.zeros(aval.shape), scalar_type(aval.dtype)) for aval in stacks]

    def one_round(count: Node, state: list[Scalars]) -> list[Scalars]:
        def row(x: Scalars) -> Window:
            return Window(graph, x.shape, (1, *x.shape[1:]), {0: length - 1 - count if params["reverse"] else count})

        rows = [Reader(x).read(row(x)).reshape(x.shape[1:]) for x in inputs]
        results, stacked = (
            interpreter.run(body, constants + state[:carried] + rows),
            [x.copy() for x in state[carried:]],
        )
        for stack, result in zip(stacked, results[carried:], strict=True):
            write(stack, row(stack), result[None], row(stack).always)
        return results[:carried] + stacked

    if length < 2 or length * _cost(body.jaxpr) <= _MOST_UNROLLED:
        for count in range(length):
            state = one_round(graph.constant(count, INT), state)
        return state

    def counted_round(carries: list[Node]) -> tuple[list[Node], Node]:
        count, *before = carries
        return [count + 1, *_flat(one_round(count, _shaped(before, state)))], count + 1 < length

    return _shaped(graph.loop([graph.constant(0, INT), *_flat(state)], counted_round)[1:], state)
