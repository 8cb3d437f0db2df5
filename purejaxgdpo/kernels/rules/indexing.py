"""Reading and writing a window at an index. An index that depends on the data selects among all its places."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from purejaxgdpo.kernels import functions
from purejaxgdpo.kernels.graph import BOOL, INT, Graph, Node, Unsupported
from purejaxgdpo.kernels.instructions import Table
from purejaxgdpo.kernels.interpreter import Interpreter, Scalars, each, rule

_LONGEST_SELECTION = 16  # Among more constants than this, a lookup in memory is quicker.
_COMBINE: dict[str, Callable[[Node, Node], Node]] = {
    "scatter": lambda old, new: new,
    "scatter-add": operator.add,
    "scatter-sub": operator.sub,
    "scatter-mul": operator.mul,
    "scatter-min": functions.minimum,
    "scatter-max": functions.maximum,
}


class Window:
    """A box of `sizes` in an array of `shape`, which starts at `starts` on some axes and is moved to lie inside."""

    def __init__(self, graph: Graph, shape: Sequence[int], sizes: Sequence[int], starts: Mapping[int, Node]) -> None:
        self.sizes, self.always = sizes, graph.constant(True, BOOL)
        self.lasts = [whole - size for whole, size in zip(shape, sizes, strict=True)]
        self.starts, self.fitted = [graph.constant(0, INT)] * len(shape), self.always
        for axis, start in starts.items():
            start, last = (
                start.to(np.int64 if start.dtype.itemsize > 4 or start.dtype == np.uint32 else INT),
                self.lasts[axis],
            )
            self.fitted &= (start >= 0) & (start <= last)
            if last:
                self.starts[axis] = functions.minimum(functions.maximum(start, start.like(0)), start.like(last)).to(INT)

    def places(self) -> Iterator[tuple[Node, Any]]:
        """Each place that it may have: whether it is there, and the index."""
        choices = (
            range(last + 1) if x.value is None else [x.value] for x, last in zip(self.starts, self.lasts, strict=True)
        )
        for place in itertools.product(*choices):
            is_here = functools.reduce(operator.and_, map(Node.equals, self.starts, place), self.always)
            yield is_here, (*(slice(at, at + size) for at, size in zip(place, self.sizes, strict=True)), ...)


class Reader:
    def __init__(self, array: Scalars) -> None:
        self.array = array

    @functools.cached_property
    def table(self) -> Table | None:
        if self.array.size <= _LONGEST_SELECTION or any(x.value is None for x in self.array.flat):
            return None
        values = np.array([x.value for x in self.array.flat])
        return Table(values.astype(np.uint8) if values.dtype == BOOL else values)

    def read(self, window: Window) -> Scalars:
        if any(start.value is None for start in window.starts) and (table := self.table):
            dtype, first = self.array.flat[0].dtype, window.starts[0].like(0)
            for start, size in zip(window.starts, self.array.shape, strict=True):
                first = first * size + start
            offsets = np.ravel_multi_index(tuple(np.indices(window.sizes)), self.array.shape)
            return each(lambda offset: first.graph.apply("lookup", first + offset, detail=table).to(dtype), offsets)
        (_, index), *others = window.places()
        found = self.array[index]
        for is_here, index in others:
            found = each(is_here.select, self.array[index], found)
        return found


def write(array: Scalars, window: Window, update: Scalars, allowed: Node, kind: str = "scatter") -> None:
    for is_here, index in window.places():
        if (condition := is_here & allowed).value is None or condition.value:
            array[index] = each(condition.select, each(_COMBINE[kind], array[index], update), array[index])


@rule("dynamic_slice")
def _dynamic_slice(interpreter: Interpreter, equation: JaxprEqn, x: Scalars, *starts: Scalars) -> Scalars:
    places = {axis: start.item() for axis, start in enumerate(starts)}
    return Reader(x).read(Window(interpreter.graph, x.shape, equation.params["slice_sizes"], places))


@rule("dynamic_update_slice")
def _dynamic_update_slice(interpreter: Interpreter, _: Any, x: Scalars, update: Scalars, *starts: Scalars) -> Scalars:
    window = Window(interpreter.graph, x.shape, update.shape, {axis: start.item() for axis, start in enumerate(starts)})
    write(x := x.copy(), window, update, window.always)
    return x


def _starts(graph: Graph, indices: Scalars, axes: Any, batch_axes: Any, index_batch_axes: Any) -> Iterator[Any]:
    """For each index vector: its position, and where it starts on each axis of the operand."""
    for position in np.ndindex(indices.shape[:-1]):
        batch = (graph.constant(position[axis], INT) for axis in index_batch_axes)
        yield position, dict(zip((*axes, *batch_axes), (*indices[position], *batch), strict=True))


@rule("gather")
def _gather(interpreter: Interpreter, equation: Any, x: Scalars, indices: Scalars) -> Scalars:
    axes, sizes, aval = equation.params["dimension_numbers"], equation.params["slice_sizes"], equation.outvars[0].aval
    result, reader = np.empty(aval.shape, object), Reader(x)
    by_position = np.moveaxis(result, axes.offset_dims, range(-len(axes.offset_dims), 0))
    mapping = axes.start_index_map, axes.operand_batching_dims, axes.start_indices_batching_dims
    for position, starts in _starts(interpreter.graph, indices, *mapping):
        window = Window(interpreter.graph, x.shape, sizes, starts)
        found = reader.read(window)
        if equation.params["mode"] == GatherScatterMode.FILL_OR_DROP and not window.fitted.value:
            found = each(window.fitted.select, found, interpreter.constants(equation.params["fill_value"], aval.dtype))
        by_position[(*position, ...)] = found.reshape(by_position.shape[len(position) :])
    return result


@rule(*_COMBINE)
def _scatter(interpreter: Interpreter, equation: JaxprEqn, x: Scalars, indices: Scalars, updates: Scalars) -> Scalars:
    axes, result = equation.params["dimension_numbers"], x.copy()
    if equation.primitive.name == "scatter" and equation.params["update_jaxpr"] is not None:
        raise Unsupported("it has no rule for a scatter that applies a function")
    by_position = np.moveaxis(updates, axes.update_window_dims, range(-len(axes.update_window_dims), 0))
    lengths = iter(by_position.shape[indices.ndim - 1 :])
    sizes = [
        1 if axis in (*axes.inserted_window_dims, *axes.operand_batching_dims) else next(lengths)
        for axis in range(x.ndim)
    ]
    mapping = axes.scatter_dims_to_operand_dims, axes.operand_batching_dims, axes.scatter_indices_batching_dims
    for position, starts in _starts(interpreter.graph, indices, *mapping):
        window = Window(interpreter.graph, x.shape, sizes, starts)
        allowed = window.always if equation.params["mode"] == GatherScatterMode.CLIP else window.fitted
        write(result, window, by_position[(*position, ...)].reshape(sizes), allowed, equation.primitive.name)
    return result
