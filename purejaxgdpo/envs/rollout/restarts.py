"""Start states at a cost that follows the episodes that end.

Each environment holds its next start state ready. When one is needed and missing, a small block of them is computed:
those that are needed, and those that will be soonest. A start state depends only on its environment's key and on how
often that has restarted, so when it is computed changes no result.

A branch makes a GPU wait for its host. So on an accelerator, a reset of few operations is computed at every step.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from purejaxgdpo.core.jax_helpers import equations, in_any_run
from purejaxgdpo.envs.rollout.stepping import Episode

# Smaller blocks would waste fewer resets, but an accelerator takes about as long for a few as for hundreds.
_BLOCKS, _SMALLEST_BLOCK = 8, 16
_FEW_OPERATIONS, _FEW_NUMBERS = 400, 10_000  # The second is of one operation's result, for each environment.
_OF_UNKNOWN_COST = ("while", "scan", "sort", "kernel_call", "ffi_call", "pure_callback", "io_callback")


class Spares(NamedTuple):
    """A row for each environment."""

    episode: Episode
    ready: Array


def none_ready(like: Episode) -> Spares:
    return Spares(jax.tree.map(jnp.zeros_like, like), jnp.zeros_like(like.sound))


def is_spare(name: str) -> bool:
    """Of an array's name in a flat state. These can be computed again, so no checkpoint holds them."""
    return "spares/episode/" in name or name.endswith("spares/ready")


def take(
    spares: Spares, needed: Array, steps_left: Array, compute: Callable[[Array], Episode]
) -> tuple[Episode, Spares]:
    """Start states, of which the `needed` rows are right, and the spares that are left.

    `compute(rows)` gives those environments' next start states.
    """
    everyone = jnp.arange(len(needed))
    if jax.default_backend() != "cpu" and _is_cheap(jax.make_jaxpr(compute)(everyone).jaxpr, len(needed)):
        starts = compute(everyone)
    else:
        spares = _supplied(spares, needed, steps_left, compute)
        starts = spares.episode
    return starts, spares._replace(ready=spares.ready & ~needed)


def _is_cheap(jaxpr: core.Jaxpr, rows: int) -> bool:
    """With few operations, none of which may take long."""
    found = list(equations(jaxpr))
    sizes = (getattr(x.aval, "size", 0) for equation in found for x in equation.outvars)
    is_known = all(equation.primitive.name not in _OF_UNKNOWN_COST for equation in found)
    return is_known and len(found) <= _FEW_OPERATIONS and max(sizes, default=0) <= _FEW_NUMBERS * rows


def _supplied(spares: Spares, needed: Array, steps_left: Array, compute: Callable[[Array], Episode]) -> Spares:
    """`spares` with every `needed` one ready."""
    count = len(needed)
    block = min(count, max(_SMALLEST_BLOCK, count // _BLOCKS))

    def is_short(spares: Spares) -> Array:
        return in_any_run(needed & ~spares.ready)

    def with_another_block(spares: Spares) -> Spares:
        if block == count:
            return Spares(compute(jnp.arange(count)), jnp.ones_like(needed))
        wait = jnp.where(spares.ready, jnp.inf, jnp.where(needed, -1, steps_left))
        rows = jax.lax.top_k(-wait.astype(jnp.float32), block)[1]
        fresh = Spares(compute(rows), jnp.ones(block, bool))
        return jax.tree.map(lambda old, new: old.at[rows].set(new, unique_indices=True), spares, fresh)

    # A `while_loop` would be shorter, but has no reverse derivative.
    def if_short(change: Callable[[Spares], Spares], spares: Spares) -> Spares:
        return jax.lax.cond(is_short(spares), change, lambda same: same, spares)

    def with_enough(spares: Spares) -> Spares:
        return jax.lax.fori_loop(0, -(-count // block), lambda _, x: if_short(with_another_block, x), spares)

    return if_short(with_another_block if block == count else with_enough, spares)
