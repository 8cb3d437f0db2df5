"""Discounted sums along the time axis, which comes first."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

__all__ = ["discounted_sums", "gae"]


def discounted_sums(x: Array, discounts: ArrayLike) -> Array:
    """y_t = x_t + discount_t · y_{t+1}, with y = 0 after the last step."""

    def step(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        total = now[0] + now[1] * later
        return total, total

    return jax.lax.scan(step, jnp.zeros_like(x[0]), (x, jnp.broadcast_to(discounts, x.shape)), reverse=True)[1]


def gae(
    rewards: Array,
    values: Array,
    next_values: Array,
    *,
    terminated: Array,
    truncated: Array,
    valid: Array,
    gamma: ArrayLike,
    gae_lambda: ArrayLike,
) -> Array:
    """A_t = Σ_l (γλ)^l δ_{t+l}, where δ_t = r_t + γ V(s'_t) − V(s_t) and s'_t is the observation before any reset.

    A termination drops V(s'); a truncation keeps it. Both end the sum, as does an invalid step, whose own advantage
    is 0. Rewards and values may have a last axis that the flags lack: each column is then estimated alone.
    """
    chex.assert_equal_shape([rewards, values, next_values])
    chex.assert_equal_shape_prefix([rewards, terminated, truncated, valid], valid.ndim)
    terminated, truncated, valid = (
        jnp.expand_dims(flag, range(flag.ndim, rewards.ndim)) for flag in (terminated, truncated, valid)
    )
    errors = jnp.where(valid, rewards + gamma * jnp.where(terminated, 0.0, next_values) - values, 0.0)
    return discounted_sums(errors, jnp.where(terminated | truncated | ~valid, 0.0, gamma * gae_lambda))
