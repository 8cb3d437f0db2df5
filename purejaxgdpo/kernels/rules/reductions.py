"""Primitives that combine or order the elements along an axis."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn
from numpy.typing import DTypeLike

from purejaxgdpo.kernels import functions
from purejaxgdpo.kernels.graph import Graph, Node, Routine
from purejaxgdpo.kernels.interpreter import Interpreter, Scalars, each, rule, scalar_type

Entry = Sequence[Node]  # An element of each array that is sorted together.
Precedes = Callable[[Entry, Entry], Node]

_MANY_COMPARISONS, _BLOCK = 400, 8

# How to combine two elements, and what no element at all gives.
_REDUCTIONS: dict[str, tuple[Callable[[Node, Node], Node], Any]] = {
    "sum": (operator.add, 0),
    "prod": (operator.mul, 1),
    "max": (functions.maximum, -math.inf),
    "min": (functions.minimum, math.inf),
    "and": (operator.and_, True),
    "or": (operator.or_, False),
    "xor": (operator.xor, False),
}


def _along(function: Callable[..., Any], axis: int, *arrays: Scalars) -> list[Scalars]:
    """`function` of each line of the arrays. It gives a line for each of its results."""
    arrays = tuple(np.moveaxis(x, axis, -1) for x in arrays)
    lines = np.array([function(*(x[at] for x in arrays)) for at in np.ndindex(arrays[0].shape[:-1])], object)
    return [np.moveaxis(x.reshape(*arrays[0].shape[:-1], -1), -1, axis) for x in lines.swapaxes(0, 1)]


@rule(*(f"reduce_{name}" for name in _REDUCTIONS))
def _reduce(interpreter: Interpreter, equation: Any, x: Scalars) -> Scalars:
    (combine, nothing), axes = _REDUCTIONS[equation.primitive.name.removeprefix("reduce_")], equation.params["axes"]
    aval = equation.outvars[0].aval
    if not x.size:
        return interpreter.constants(np.full(aval.shape, nothing), aval.dtype)
    return [
        functools.reduce(combine, line) for line in np.moveaxis(x, axes, range(-len(axes), 0)).reshape(aval.size, -1)
    ]


@rule("cumsum", "cumprod", "cummax", "cummin")
def _cumulative(_: Interpreter, equation: JaxprEqn, x: Scalars) -> Scalars:
    combine, way = _REDUCTIONS[equation.primitive.name.removeprefix("cum")][0], -1 if equation.params["reverse"] else 1
    return _along(lambda line: [list(itertools.accumulate(line[::way], combine))[::way]], equation.params["axis"], x)[0]


def _is_below(a: Node, b: Node) -> Node:
    """NaN is above everything, as in a sort."""
    return (a < b) | (functions.is_nan(b) & ~functions.is_nan(a))


def _first(entries: Sequence[Entry], count: int, precedes: Precedes) -> list[Entry]:
    """The first `count` entries in order. Ties keep their order. A routine inserts most of a long list, by blocks."""
    blocks = (len(entries) - count) // _BLOCK
    if blocks < 2 or blocks * _BLOCK * count < _MANY_COMPARISONS:
        return _inserted([], entries, count, precedes)
    start = len(entries) - blocks * _BLOCK
    kept = _inserted([], entries[:start], count, precedes)
    own = Graph(fold_zeros=False)
    inputs = [[own.input(x.dtype, None) for x in entries[0]] for _ in range(count + _BLOCK)]
    routine = Routine(_flat(inputs), _flat(_inserted(inputs[:count], inputs[count:], count, precedes)))
    for at in range(start, len(entries), _BLOCK):
        results = entries[0][0].graph.call(routine, _flat([*kept, *entries[at : at + _BLOCK]]))
        kept = list(np.array(results, object).reshape(count, -1))
    return kept


def _flat(entries: Sequence[Entry]) -> list[Node]:
    return [x for entry in entries for x in entry]


def _inserted(kept: Sequence[Entry], entries: Sequence[Entry], count: int, precedes: Precedes) -> list[Entry]:
    kept = list(kept)
    for entry in entries:
        goes_before = [precedes(entry, other) for other in kept]
        pushed = [entry, *(each(before.select, other, entry) for before, other in zip(goes_before, kept, strict=True))]
        kept = [
            *(each(before.select, x, other) for before, x, other in zip(goes_before, pushed, kept, strict=False)),
            pushed[-1],
        ]
        del kept[count:]
    return kept


def _numbered(line: Scalars, dtype: DTypeLike) -> list[Entry]:
    return [(x, x.graph.constant(index, scalar_type(dtype))) for index, x in enumerate(line)]


@rule("argmax", "argmin")
def _arg_extreme(_: Interpreter, equation: JaxprEqn, x: Scalars) -> Scalars:
    def precedes(a: Entry, b: Entry) -> Node:
        better = a[0] > b[0] if equation.primitive.name == "argmax" else a[0] < b[0]
        return better | (functions.is_nan(a[0]) & ~functions.is_nan(b[0]))

    (axis,), dtype = equation.params["axes"], equation.params["index_dtype"]
    return _along(lambda line: [[_first(_numbered(line, dtype), 1, precedes)[0][1]]], axis, x)[0]


@rule("top_k")
def _top_k(_: Interpreter, equation: Any, x: Scalars) -> list[Scalars]:
    def largest(line: Scalars) -> Any:
        entries = _numbered(line, equation.outvars[1].aval.dtype)
        return list(zip(*_first(entries, equation.params["k"], lambda a, b: _is_below(b[0], a[0])), strict=True))

    return _along(largest, equation.params.get("axis", -1), x)


@rule("sort")
def _sort(_: Interpreter, equation: JaxprEqn, *arrays: Scalars) -> list[Scalars]:
    def precedes(a: Entry, b: Entry, key: int = 0) -> Node:
        if key + 1 == equation.params["num_keys"]:
            return _is_below(a[key], b[key])
        return _is_below(a[key], b[key]) | (~_is_below(b[key], a[key]) & precedes(a, b, key + 1))

    def in_order(*lines: Scalars) -> Any:
        return list(zip(*_first(list(zip(*lines, strict=True)), len(lines[0]), precedes), strict=True))

    return _along(in_order, equation.params["dimension"], *arrays)
