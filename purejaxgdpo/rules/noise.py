"""Leading the action noise down. Side terms would end the exploration too soon on one robot, and too late on others."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core.jax_helpers import path_name
from purejaxgdpo.rules.weightings import Evidence

SHAPE, BAND = 0.55, 1.2  # The noise falls fastest at first, and ends within this factor of its aim.


def led(before: Any, after: Any, first: ArrayLike, last: ArrayLike | None, evidence: Evidence, is_on: Array) -> Any:
    """`narrowed`, where there are side groups and the task is no goal to be explored for."""
    if not evidence.groups.side or last is None:
        return after
    is_dense = (evidence.falls.goals.mean < 0.5) & jnp.all(evidence.hearing.speaking | ~evidence.groups.is_task)
    return narrowed(before, after, first, last, evidence.clock.planned, is_dense & is_on)


def narrowed(before: Any, after: Any, first: ArrayLike, last: ArrayLike, progress: Array, active: Array) -> Any:
    """An actor's parameters `after` an update, with `log_std` inside a band that falls from `first` to `last`.

    A deviation that was below the band `before`, as a fine-tuned policy's is, is not raised.
    """
    share = jnp.clip(progress, 0.0, 1.0) ** SHAPE
    middle = (1 - share) * jnp.log(first) + share * jnp.log(jnp.minimum(first, last))
    low, high = middle - share * np.log(BAND), middle + share * np.log(BAND)

    def inside(path: Any, old: Array, new: Array) -> Array:
        if not path_name(path).endswith("/log_std"):
            return new
        return jnp.where(active, jnp.clip(new, jnp.minimum(old, low), high), new)

    return jax.tree.map_with_path(inside, before, after)
