"""A head start for a new critic beside a trained policy, whose first advantages would otherwise be noise.

For a while only the critic learns. The actor's rate then rises over as long again.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core.budget import Clock

KEY = "head_start"  # In a state's `rules`. The runner sets it to 1 when it takes over a policy without its critic.
UPDATES, LONGEST_SHARE = 32, 0.2


def none() -> dict[str, Array]:
    return {KEY: jnp.float32(0)}


def actor_share(rules: dict[str, Any], clock: Clock) -> Array:
    """The share of the learning rate that the actor has."""
    length = min(UPDATES * clock.pace, LONGEST_SHARE)
    return jnp.where(rules.get(KEY, 0) > 0, jnp.clip(clock.planned / length - 1, 0.0, 1.0), 1.0)
