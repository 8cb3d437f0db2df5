"""Refusing an environment that draws random numbers in Python, which JAX would draw only once."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.kernels import cache, stages
from purejaxgdpo.kernels.fingerprint import fingerprint

_HOST_RANDOMNESS = (
    "The environment draws from NumPy's or Python's random numbers in reset or step. JAX runs that code only once, so "
    "every episode would get the same numbers. Draw them from the key instead, as in jax.random.uniform(key)."
)


@contextlib.contextmanager
def without_numpys_generator() -> Iterator[None]:
    before = np.random.get_state()
    yield
    if not all(map(np.array_equal, before, np.random.get_state())):
        raise InputError(_HOST_RANDOMNESS)


def check(reset: Callable[[jax.Array], Any], jitted: Any = None) -> None:
    """Two traces must be alike. Each takes seconds, so one may be `jitted`'s, and one that has passed is remembered."""

    def traced(function: Any) -> str:
        with jax.default_matmul_precision("highest"):
            return fingerprint(stages.without_dead_code(function.trace(jax.eval_shape(jax.random.key, 0)).jaxpr))

    first = traced(jitted or jax.jit(lambda key: reset(key)))
    if not cache.load(f"repeatable {first}"):
        if first != traced(jax.jit(lambda key: reset(key))):
            raise InputError(_HOST_RANDOMNESS)
        cache.store(f"repeatable {first}", True)
