"""Discounted sums along the time axis, which comes first."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core import jax_helpers, moments
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import Memory

if TYPE_CHECKING:
    from purejaxgdpo.envs.rollout.stepping import Transition

__all__ = ["Estimates", "estimate", "gae"]

Value = Callable[[Array, Memory | None], Array]  # From observations and their memory to a value for each head.


class Estimates(NamedTuple):
    """A batch's advantages and returns, [T, N, heads] and in the reward's units, with their moments in that batch."""

    advantages: Array
    returns: Array
    advantage_stats: Moments
    return_stats: Moments

    def metrics(self, valid: Array) -> dict[str, Array]:
        return {
            "raw_advantage_abs": moments.mean(jnp.abs(self.advantages), valid),
            "explained_variance": moments.explained_variance(self.advantage_stats, self.return_stats),
        }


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
    is 0. Rewards and values may have a last axis, which a flag may lack: each column is then estimated alone.
    """
    chex.assert_equal_shape([rewards, values, next_values])
    chex.assert_equal_shape_prefix([rewards, terminated, truncated, valid], valid.ndim)
    terminated, truncated, valid = (
        jnp.expand_dims(flag, range(flag.ndim, rewards.ndim)) for flag in (terminated, truncated, valid)
    )
    errors = jnp.where(valid, rewards + gamma * jnp.where(terminated, 0.0, next_values) - values, 0.0)
    return discounted_sums(errors, jnp.where(terminated | truncated | ~valid, 0.0, gamma * gae_lambda))


def estimate(
    value: Value,
    reward: Array,
    steps: "Transition",
    gamma: ArrayLike,
    gae_lambda: ArrayLike,
    warming_up: Array | None = None,
    is_non_episodic: np.ndarray | None = None,
) -> Estimates:
    """`gae` for each column of `reward`. In a warm-up the values are still 0, so the returns are plain sums.

    For a column that `is_non_episodic`, a termination is only a truncation: the value after it still counts.
    """
    flags = {"terminated": steps.terminated, "truncated": steps.truncated, "valid": steps.valid}
    if is_non_episodic is not None and is_non_episodic.any():
        steps = steps._replace(truncated=steps.truncated | steps.terminated)
        flags["terminated"] = steps.terminated[..., None] & ~is_non_episodic
        flags["truncated"] = steps.truncated
    values, next_values = before_and_after(value, steps)
    with_lambda = partial(gae, reward, values, next_values, **flags, gamma=gamma)
    gains = advantages = with_lambda(gae_lambda=gae_lambda)
    if warming_up is not None:
        gains = jax.lax.cond(warming_up, lambda: with_lambda(gae_lambda=1.0), lambda: advantages)
    returns = values + gains
    return Estimates(advantages, returns, *(moments.measure(x, steps.valid) for x in (advantages, returns)))


def before_and_after(value: Value, steps: "Transition") -> tuple[Array, Array]:
    """`value` of each step's observation and of its next one, [T, N, ...], in little more than one pass.

    The next observation is that of the next step, except at the batch's end and where an episode was truncated.
    After a termination or an invalid step nothing is bootstrapped, and the second result means nothing.
    """
    before, later = value(steps.observation, steps.memory), (steps.next_observation, steps.next_memory)

    def at_cut_and_end(x: Array) -> Array:
        index = steps.truncated.argmax(axis=0).reshape(1, -1, *[1] * (x.ndim - 2))
        return jnp.concatenate([jnp.take_along_axis(x, index, axis=0), x[-1:]])

    def with_one_truncation() -> Array:
        cut, last = value(*jax.tree.map(at_cut_and_end, later))
        return jax_helpers.where(steps.truncated, cut[None], jnp.concatenate([before[1:], last[None]]))

    several = jax_helpers.in_any_run(steps.truncated.sum(axis=0) > 1)
    return before, jax.lax.cond(several, lambda: value(*later), with_one_truncation)
