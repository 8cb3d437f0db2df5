"""A term's factor may be a parameter of its environment, as a cost's weight is. It must then follow that parameter."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import wrappers
from purejaxgdpo.envs.options import Options
from purejaxgdpo.envs.probe import reading, terms
from purejaxgdpo.envs.protocol import Env

Numbers = Mapping[str, Any]  # By name: factors, or parameters. They may be traced.

_ADVICE = "Return the reward as a dict of its terms, or log each term with its factor."


def _stored(env: Env) -> Numbers:
    read = reading.layer_of(env)
    return read.reading.factors if read and hasattr(read.inner, "declares_terms") else {}


def _found(env: Env) -> Numbers:
    """From the traced arithmetic alone."""
    return terms.terms_of(wrappers.innermost(env), None, Options()).factors


def _agree(some: Numbers, others: Numbers) -> bool:
    return some.keys() == others.keys() and all(math.isclose(some[x], others[x], rel_tol=1e-4) for x in some)


def _are_steady(env: Env, found: Numbers) -> bool:
    """Factors that were fitted or given stay, since a residual then keeps the sum exact."""
    return _agree(found, _stored(env)) or not _agree(_found(env), _stored(env))


def with_factors(env: Env, factors: Numbers | None) -> Env:
    """Changes `env` itself, which is a copy. None keeps its own."""
    if factors is not None and (read := reading.layer_of(env)):
        read.reading = dataclasses.replace(read.reading, factors={name: factors[name] for name in _stored(env)})
    return env


def refitted(env: Env, changed: Env) -> Env:
    """`changed`, which is `env` with other parameters, with the factors that those give."""
    if not _stored(env) or _are_steady(env, found := _found(changed)):
        return changed
    if found.keys() != _stored(env).keys():
        raise InputError(f"With these parameters, the reward is no longer a sum of the same logged terms. {_ADVICE}")
    return with_factors(changed, found)


def law(env: Env, build: Callable[[Numbers], Env], usual: Numbers) -> Callable[[Numbers], Numbers | None]:
    """The factors for any values of the parameters, where each is a product of their powers. None if all are steady."""
    floats = [name for name, x in usual.items() if np.asarray(x).dtype.kind == "f"]
    other = {**usual, **{name: 1.3 * usual[name] + 0.01 * (1 + place % 7) for place, name in enumerate(floats)}}
    if not _stored(env) or _are_steady(env, at_other := _found(build(other))):
        return lambda values: None

    first = _stored(env)
    powers: dict[tuple[str, str], int] = {}
    for name in (name for name in floats if np.ndim(usual[name]) == 0 and usual[name]):
        doubled = _found(build({**usual, name: 2 * usual[name]}))
        ratios = {term: doubled.get(term, 0) / factor for term, factor in first.items() if factor}
        powers |= {(term, name): round(math.log2(ratio)) for term, ratio in ratios.items() if ratio > 0}

    def factors(values: Numbers) -> dict[str, ArrayLike]:
        scaled: dict[str, Any] = dict(first)
        for (term, name), power in powers.items():
            scaled[term] *= (values[name] / usual[name]) ** power if power else 1
        return scaled

    if not _agree(factors(other), at_other):
        raise InputError(f"A traced parameter changes the factor of a logged term, and not as a multiple. {_ADVICE}")
    return factors
