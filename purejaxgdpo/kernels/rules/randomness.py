"""Random keys and bits, exactly as JAX draws them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry_prng_impl as threefry

from purejaxgdpo.kernels.graph import Node
from purejaxgdpo.kernels.interpreter import KEY, Interpreter, Scalars, each, rule, scalar_type

# Threefry-2x32 with 20 rounds: Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def _hash(first_key: Node, second_key: Node, x: Node, y: Node) -> tuple[Node, Node]:
    keys = first_key, second_key, first_key ^ second_key ^ _PARITY
    x, y = x + keys[0], y + keys[1]
    for stage in range(5):
        for bits in _ROTATIONS[stage % 2]:
            x += y
            y = ((y << bits) | (y >> (32 - bits))) ^ x
        x, y = x + keys[(stage + 1) % 3], y + keys[(stage + 2) % 3] + (stage + 1)
    return x, y


@rule("threefry2x32")
def _threefry(_: Interpreter, equation: JaxprEqn, *operands: Scalars) -> Any:
    return np.frompyfunc(_hash, 4, 2)(*operands)


@rule("iota_2x32_shape")
def _counters(interpreter: Interpreter, equation: Any) -> list[Scalars]:
    counts = np.arange(equation.outvars[0].aval.size)
    return [interpreter.constants(half, np.dtype(np.uint32)) for half in divmod(counts, 2**32)]


def _packed(words: Scalars) -> Scalars:
    return each(lambda high, low: (high.to(KEY) << 32) | low.to(KEY), words[..., 0], words[..., 1])


def _words(keys: Scalars) -> Scalars:
    return np.stack([each(lambda key: (key >> bits).to(np.uint32), keys) for bits in (32, 0)], axis=-1)  # noqa: B023


@rule("random_wrap")
def _wrap(_: Interpreter, equation: Any, words: Scalars) -> Scalars:
    scalar_type(equation.outvars[0].aval.dtype)  # Refuses another generator's keys.
    return _packed(words)


@rule("random_unwrap")
def _unwrap(_: Interpreter, equation: JaxprEqn, keys: Scalars) -> Scalars:
    return _words(keys)


@rule("random_clone")
def _clone(_: Interpreter, equation: JaxprEqn, keys: Scalars) -> Scalars:
    return keys


def _mapped(interpreter: Interpreter, function: Callable[..., Any], *operands: Scalars) -> Scalars:
    """JAX's own function of one key, over the first axis."""
    return interpreter.run_function(jax.vmap(function), *operands)[0]


@rule("random_seed")
def _seed(interpreter: Interpreter, equation: Any, seeds: Scalars) -> Scalars:
    scalar_type(equation.outvars[0].aval.dtype)
    return _packed(_mapped(interpreter, threefry.seed, seeds.ravel()))


@rule("random_split")
def _split(interpreter: Interpreter, equation: JaxprEqn, keys: Scalars) -> Scalars:
    return _packed(
        _mapped(interpreter, functools.partial(threefry.split, shape=equation.params["shape"]), _words(keys.ravel()))
    )


@rule("random_fold_in")
def _fold_in(interpreter: Interpreter, _: JaxprEqn, keys: Scalars, numbers: Scalars) -> Scalars:
    keys, numbers = np.broadcast_arrays(keys, numbers)
    return _packed(_mapped(interpreter, threefry.fold_in, _words(keys.ravel()), numbers.ravel()))


@rule("random_bits")
def _bits(interpreter: Interpreter, equation: JaxprEqn, keys: Scalars) -> Scalars:
    width, shape = equation.params["bit_width"], equation.params["shape"]
    return _mapped(interpreter, lambda key: threefry.random_bits(key, width, shape), _words(keys.ravel()))
