"""Products and factorisations, written out. A zero in a matrix folds away all that it would have cost."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from purejaxgdpo.kernels import functions
from purejaxgdpo.kernels.graph import INT, Graph, Node, Routine
from purejaxgdpo.kernels.interpreter import Interpreter, Scalars, each, rule, scalar_type

_LARGE_PRODUCT = 16_000  # Multiplications.
_DENSE = 0.25  # The share of a term's products that are not known to be 0.
_TILE = 4  # So that a tile's sums stay in registers.


@rule("dot_general")
def _dot_general(interpreter: Interpreter, equation: Any, a: Scalars, b: Scalars) -> Scalars:
    summed, batch = equation.params["dimension_numbers"]
    aval, dtype = equation.outvars[0].aval, scalar_type(equation.outvars[0].aval.dtype)
    if not a.size or not b.size:
        return interpreter.constants(np.zeros(aval.shape), dtype)

    def as_matrices(x: Scalars, side: int) -> Scalars:
        free = [axis for axis in range(x.ndim) if axis not in (*batch[side], *summed[side])]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch[side], free, summed[side])]
        return each(lambda x: x.to(dtype), x).transpose(*batch[side], *free, *summed[side]).reshape(sizes)

    rows, columns = as_matrices(a, 0), as_matrices(b, 1)
    if rows[0].size * len(columns[0]) < _LARGE_PRODUCT:
        return rows @ columns.swapaxes(1, 2)
    return _by_matrix(_large_product, rows, columns)


def _large_product(rows: Scalars, columns: Scalars) -> Scalars:
    """`rows @ columns.T`. Its sparse terms are written out, and a routine sums the dense ones, a tile at a time."""
    counts = _nonzeros(rows) * _nonzeros(columns)
    is_dense = counts >= _DENSE * len(rows) * len(columns)
    if counts[is_dense].sum() < _LARGE_PRODUCT or is_dense.sum() < _TILE:
        return rows @ columns.T
    graph, dense_rows, dense_columns = rows.flat[0].graph, rows[:, is_dense], columns[:, is_dense]
    height, width = min(_TILE, len(rows)), min(_TILE, len(columns))
    routine = _tile_routine(height, width, int(is_dense.sum()), rows.flat[0].dtype)
    product = np.empty((len(rows), len(columns)), object)
    for down, across in itertools.product(_tiles(len(rows), height), _tiles(len(columns), width)):
        results = graph.call(routine, [*dense_rows[down].flat, *dense_columns[across].flat])
        product[down, across] = np.array(results, object).reshape(height, width)
    return product if is_dense.all() else product + rows[:, ~is_dense] @ columns[:, ~is_dense].T


def _nonzeros(matrix: Scalars) -> np.ndarray:
    """In each column."""
    return np.sum([[x.value != 0 for x in row] for row in matrix], axis=0)


def _tiles(length: int, side: int) -> list[slice]:
    """The last may overlap the one before it."""
    starts = (min(start, length - side) for start in range(0, length, side))
    return [slice(start, start + side) for start in starts]


@functools.cache
def _tile_routine(height: int, width: int, terms: int, dtype: np.dtype) -> Routine:
    """All of a tile's sums advance together, so that each factor is loaded once."""
    graph = Graph(fold_zeros=False)
    inputs = [graph.input(dtype, index) for index in range((height + width) * terms)]
    rows, columns = np.split(np.array(inputs, object).reshape(-1, terms), [height])
    sums, order = np.outer(rows[:, 0], columns[:, 0]), []
    for term in range(1, terms):
        sums = sums + np.outer(rows[:, term], columns[:, term])
        order += list(sums.flat)
    return Routine(inputs, list(sums.flat), order)


def _by_matrix(function: Callable[..., Any], *arrays: Scalars) -> list[Any]:
    return [function(*(x[at] for x in arrays)) for at in np.ndindex(arrays[0].shape[:-2])]


def _less(x: Node, products: Scalars) -> Node:
    return functools.reduce(operator.sub, products, x)


@rule("cholesky")
def _cholesky(_: Interpreter, equation: JaxprEqn, x: Scalars) -> Scalars:
    def factor(matrix: Scalars) -> Scalars:
        lower = np.full(matrix.shape, matrix[0, 0].like(0), object)
        for row, column in zip(*np.tril_indices(len(matrix)), strict=True):
            rest = _less(matrix[row, column], lower[row, :column] * lower[column, :column])
            lower[row, column] = rest.call("sqrt") if row == column else rest * (1 / lower[column, column])
        return lower

    return _by_matrix(factor, x)


@rule("triangular_solve")
def _triangular_solve(_: Interpreter, equation: JaxprEqn, a: Scalars, b: Scalars) -> Scalars:
    left, params = equation.params["left_side"], equation.params
    transposed = params["transpose_a"] == left  # X A = B is Aᵀ Xᵀ = Bᵀ.
    way = 1 if params["lower"] != transposed else -1  # An upper matrix read backwards is a lower one.

    def solve(matrix: Scalars, sides: Scalars) -> Scalars:
        lower, solved = (matrix.T if transposed else matrix)[::way, ::way], (sides if left else sides.T)[::way].copy()
        for row, column in np.ndindex(solved.shape):
            rest = _less(solved[row, column], lower[row, :row] * solved[:row, column])
            solved[row, column] = rest if params["unit_diagonal"] else rest * (1 / lower[row, row])
        return solved[::way] if left else solved[::way].T

    return _by_matrix(solve, a, b)


@rule("lu")
def _lu(interpreter: Interpreter, equation: JaxprEqn, x: Scalars) -> list[Scalars]:
    def factor(matrix: Scalars) -> tuple[Scalars, list[Node], Scalars]:
        rows, pivots = np.column_stack([matrix, interpreter.constants(np.arange(len(matrix)), INT)]), []
        for k in range(min(matrix.shape)):
            pivot, largest = interpreter.graph.constant(k, INT), abs(rows[k, k])
            for row in range(k + 1, len(rows)):
                pivot, largest = (
                    (abs(rows[row, k]) > largest).select(row, pivot),
                    functions.maximum(largest, abs(rows[row, k])),
                )
            for row in range(k + 1, len(rows)):
                rows[[k, row]] = each(pivot.equals(row).select, rows[[row, k]], rows[[k, row]])
            rows[k + 1 :, k] *= rows[k, k].equals(0).select(1, 1 / rows[k, k])
            rows[k + 1 :, k + 1 : -1] -= np.outer(rows[k + 1 :, k], rows[k, k + 1 : -1])
            pivots.append(pivot)
        return rows[:, :-1], pivots, rows[:, -1]

    return list(zip(*_by_matrix(factor, x), strict=True))


@rule("custom_linear_solve")
def _linear_solve(interpreter: Interpreter, equation: JaxprEqn, *operands: Scalars) -> list[Scalars]:
    counts = equation.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    return interpreter.run(
        equation.params["jaxprs"].solve, operands[first : first + counts.solve] + operands[sum(counts) :]
    )
