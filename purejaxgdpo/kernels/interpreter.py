"""Running a jaxpr on NumPy arrays of a graph's nodes, which builds the graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from numpy.typing import DTypeLike

from purejaxgdpo.kernels.graph import Graph, Node, Unsupported

Scalars = Any  # A NumPy array of nodes.
KEY = np.dtype(np.uint64)  # A random key is one scalar, so that it moves, and is selected, as any other.

# From a primitive's name to `rule(interpreter, equation, *operands)`, which gives its result or a list of them.
RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def scalar_type(dtype: DTypeLike) -> np.dtype:
    if str(dtype) == "key<fry>":
        return KEY
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf" or dtype == np.float16:
        raise Unsupported(f"it uses the type {dtype}, which a kernel can't compute with")
    return dtype


def each(function: Callable[..., Node], *arrays: Scalars) -> Scalars:
    """`function` of each element, with broadcasting."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


class Trace(NamedTuple):
    """What one run of a jaxpr made."""

    jaxpr: core.Jaxpr
    values: Mapping[core.Var, Scalars]
    counts: Sequence[int]  # The graph's nodes before each equation, and after the last.


class Interpreter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.traces: list[Trace] = []

    def constants(self, array: Any, dtype: DTypeLike) -> Scalars:
        if scalar_type(dtype) is KEY and not isinstance(dtype, np.dtype):
            array = np.asarray(jax.random.key_data(array), KEY) @ np.array([2**32, 1], KEY)
        array = np.asarray(array, scalar_type(dtype))
        return each(lambda value: self.graph.constant(value, array.dtype), array)

    def run(self, jaxpr: Any, operands: Sequence[Scalars]) -> list[Scalars]:
        constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        values = {var: self.constants(x, var.aval.dtype) for var, x in zip(jaxpr.constvars, constants, strict=True)}
        values.update(zip(jaxpr.invars, operands, strict=True))

        def read(atom: Any) -> Scalars:
            return values[atom] if isinstance(atom, core.Var) else self.constants(atom.val, atom.aval.dtype)

        counts = []
        for equation in jaxpr.eqns:
            counts.append(self.graph.count)
            if equation.outvars and not any(var.aval.size for var in equation.outvars):  # So no rule need allow for it.
                values.update({var: np.empty(var.aval.shape, object) for var in equation.outvars})
                continue
            if equation.primitive.name not in RULES:
                raise Unsupported(f"it has no rule for the operation {equation.primitive.name}")
            results = RULES[equation.primitive.name](self, equation, *map(read, equation.invars))
            for var, result in zip(
                equation.outvars, results if equation.primitive.multiple_results else [results], strict=True
            ):
                values[var] = np.asarray(result, object).reshape(var.aval.shape)
        self.traces.append(Trace(jaxpr, values, [*counts, self.graph.count]))
        return list(map(read, jaxpr.outvars))

    def run_function(self, function: Callable[..., Any], *operands: Scalars) -> list[Scalars]:
        """For a rule that is best written in JAX, with simpler primitives."""
        shapes = [jax.ShapeDtypeStruct(x.shape, x.flat[0].dtype) for x in operands]
        return self.run(jax.make_jaxpr(function)(*shapes), operands)
