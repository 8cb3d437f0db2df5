"""A hash of what a jaxpr computes, which is the same in every process."""

import functools
import hashlib
import weakref
from typing import Any

import jax
import numpy as np
from jax.extend import core

from purejaxgdpo.core.jax_helpers import is_key

_known: "weakref.WeakKeyDictionary[core.Jaxpr, str]" = weakref.WeakKeyDictionary()
_NO_EFFECT = ("sharding", "mesh", "precision")  # On a CPU.


def fingerprint(part: object) -> str:
    if part is None or type(part) in (int, bool, str):  # Most parameters are, and the tests below are slow.
        return repr(part)
    if isinstance(part, core.Jaxpr | core.ClosedJaxpr):
        jaxpr: Any = getattr(part, "jaxpr", part)
        if jaxpr not in _known:
            _known[jaxpr] = _of_equations(jaxpr)
        return digest(_known[jaxpr], *map(_of_array, getattr(part, "consts", ())))
    if isinstance(part, tuple | list):
        return f"({','.join(map(fingerprint, part))})"
    if isinstance(part, np.ndarray | jax.Array):
        return _of_array(part)
    return "" if callable(part) or hasattr(part, "call_wrapped") else repr(part)  # Functions only serve derivatives.


def digest(*parts: str | bytes) -> str:
    return hashlib.sha256(b"\0".join(x if isinstance(x, bytes) else x.encode() for x in parts)).hexdigest()


def _of_array(array: Any) -> str:
    array = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    return digest(array.dtype.str, str(array.shape), array.tobytes())


@functools.cache
def _type_name(dtype: np.dtype) -> str:
    return repr(dtype)


@functools.cache
def _has_effect(parameter: str) -> bool:
    return not any(word in parameter for word in _NO_EFFECT)


def _of_equations(jaxpr: core.Jaxpr) -> str:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Any:
        aval = atom.aval
        if isinstance(atom, core.Literal):
            return _of_array(atom.val), _type_name(aval.dtype)
        if atom in numbers:
            return numbers[atom]
        numbers[atom] = len(numbers)
        return numbers[atom], aval.shape, _type_name(aval.dtype)

    lines = [list(map(name, [*jaxpr.constvars, *jaxpr.invars]))]
    for equation in jaxpr.eqns:
        params = {key: fingerprint(x) for key, x in equation.params.items() if _has_effect(key)}
        lines.append([equation.primitive.name, params, *map(name, equation.invars), "→", *map(name, equation.outvars)])
    return digest(repr([*lines, list(map(name, jaxpr.outvars))]))
