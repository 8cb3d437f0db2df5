"""Primitives that only move elements, to places that are known beforehand. They add no node to the graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from purejaxgdpo.kernels.interpreter import Interpreter, Scalars, rule


def _broadcast(x: Scalars, *, shape: tuple[int, ...], broadcast_dimensions: tuple[int, ...], **_: object) -> Scalars:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x: Scalars, *, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Any) -> Scalars:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(x: Scalars, filling: Scalars, *, padding_config: Any) -> Scalars:
    for axis, (low, high, between) in enumerate(padding_config):
        size = x.shape[axis]
        spread = np.arange(-low, size + max(size - 1, 0) * between + high)
        is_own = (spread >= 0) & (spread % (between + 1) == 0) & (spread // (between + 1) < size)
        filler = np.broadcast_to(filling, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        x = np.concatenate([x, filler], axis).take(np.where(is_own, spread // (between + 1), size), axis)
    return x


# Each takes the operands and the primitive's parameters. The interpreter gives the result its shape.
MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("copy", "stop_gradient", "squeeze", "name", "sharding_constraint", "reshard"), lambda x, **_: x),
    **dict.fromkeys(("device_put", "optimization_barrier"), lambda *arrays, **_: arrays),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "pad": _pad,
    "reshape": lambda x, *, dimensions, **_: x if dimensions is None else x.transpose(dimensions),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
}


@rule(*MOVES)
def _move(_: Interpreter, equation: JaxprEqn, *operands: Scalars) -> Any:
    return MOVES[equation.primitive.name](*operands, **equation.params)


@rule("iota")
def _iota(interpreter: Interpreter, equation: Any) -> Scalars:
    shape, axis, dtype = (equation.params[name] for name in ("shape", "dimension", "dtype"))
    return _broadcast(interpreter.constants(np.arange(shape[axis]), dtype), shape=shape, broadcast_dimensions=(axis,))


@rule("empty")
def _empty(interpreter: Interpreter, equation: Any) -> Scalars:
    return interpreter.constants(np.zeros(equation.outvars[0].aval.shape), equation.outvars[0].aval.dtype)
