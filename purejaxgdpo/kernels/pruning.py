"""Loops that carry only what their next round reads. Most of a simulator's state is computed anew by each step."""

import contextvars
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from purejaxgdpo.core.contract import PyTree

_is_pruned_later = contextvars.ContextVar("is_pruned_later", default=False)


def without_unread(step: Callable[..., Any], optional: PyTree, carry: PyTree, *more: PyTree) -> Callable[..., Any]:
    """`step(carry, *more)`, which gives the next carry and a result, traced for arguments like these.

    `optional` marks leaves of the carry. Those of them that no later round needs keep their old values.
    """
    before = _is_pruned_later.set(True)
    try:
        traced, shapes = jax.make_jaxpr(step, return_shape=True)(carry, *more)
    finally:
        _is_pruned_later.reset(before)
    wanted = [not mark for mark in jax.tree.leaves(optional)]
    count, rest = len(wanted), [True] * (len(traced.out_avals) - len(wanted))
    while True:
        jaxpr, is_read = partial_eval.dce_jaxpr(traced.jaxpr, wanted + rest)
        if (grown := [a or b for a, b in zip(wanted, is_read[:count], strict=True)]) == wanted:
            break
        wanted = grown

    def pruned(*arguments: PyTree) -> Any:
        given = jax.tree.leaves(arguments)
        results = iter(jax.core.eval_jaxpr(jaxpr, traced.consts, *itertools.compress(given, is_read)))
        carried = [next(results) if is_new else old for is_new, old in zip(wanted, given[:count], strict=True)]
        return jax.tree.unflatten(jax.tree.structure(shapes), [*carried, *results])

    return pruned


def scan_without_unread(step: Callable[[Any, Any], tuple[Any, Any]], carry: PyTree, inputs: Any) -> tuple[Any, Any]:
    """As `jax.lax.scan`. The last round stands outside the loop, and alone has to give the whole carry."""
    if _is_pruned_later.get():
        return jax.lax.scan(step, carry, inputs)

    def peeled() -> tuple[Any, Any]:
        before_last, earlier = jax.lax.scan(step, carry, jax.tree.map(lambda x: x[:-1], inputs))
        final, last = step(before_last, jax.tree.map(lambda x: x[-1], inputs))
        return final, jax.tree.map(lambda rows, row: jnp.concatenate([rows, row[None]]), earlier, last)

    # XLA can't drop a kernel's unread results, and JAX wouldn't by itself inside a `while`.
    traced, shapes = jax.make_jaxpr(peeled, return_shape=True)()
    pruned, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(pruned, traced.consts))
