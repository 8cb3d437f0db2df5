"""Action spaces, each with the distribution that a policy puts on it.

An actor's output is called `logits`: a score for each action, or a Gaussian's means followed by its log deviations. It
is a plain array, so it passes through `vmap` and `scan`, which distrax's distributions do not all survive.
"""

import math
from dataclasses import dataclass
from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core.errors import InputError

__all__ = ["Box", "Discrete"]

_NODES = 16


@dataclass(frozen=True)
class Discrete:
    """The actions 0 to size − 1, under a categorical policy."""

    size: int

    @property
    def num_logits(self) -> int:
        return self.size

    def distribution(self, logits: Array, squash: bool = False) -> distrax.Distribution:
        return distrax.Categorical(logits=logits)

    def noise(self, key: Array, *shape: int) -> Array:
        return jax.random.gumbel(key, (*shape, self.size), jnp.float32)

    def sample(self, logits: Array, noise: ArrayLike) -> Array:
        """The action that `noise` selects. Noise 0 selects the most likely one."""
        return jnp.argmax(logits + noise, axis=-1)

    def scores(self, logits: Array, action: Array) -> tuple[Array, Array]:
        """The gradient of log π(action) by the logits, and zeros, since there is no deviation."""
        score = jax.nn.one_hot(action, self.size) - jax.nn.softmax(logits)
        return score, jnp.zeros_like(score[..., :1])

    def saturation(self, logits: Array) -> Array:
        """0, since no action is ever clipped."""
        return jnp.zeros(logits.shape[:-1], logits.dtype)

    def to_env(self, action: Array, squash: bool = False) -> Array:
        return action

    def random(self, key: Array) -> Array:
        """A uniformly random action, as the environment takes it."""
        return jax.random.randint(key, (), 0, self.size)


class _Gaussian(distrax.Independent):
    """A diagonal one. Its formulas start from the log deviations, which saves a CPU a slow log and expm1 for each."""

    def __init__(self, mean: Array, log_std: Array, is_squashed: np.ndarray) -> None:
        super().__init__(distrax.Normal(mean, jnp.exp(log_std)), 1)
        self.center, self.log_std, self.is_squashed = mean, log_std, is_squashed

    def log_prob(self, value: Any) -> Array:
        distance = (value - self.center) * jnp.exp(-self.log_std)
        return -jnp.sum(0.5 * distance**2 + self.log_std + 0.5 * math.log(2 * math.pi), axis=-1)

    def entropy(self) -> Array:
        each = self.log_std + 0.5 * math.log(2 * math.pi * math.e)
        if self.is_squashed.any():  # Add the mean of the log of tanh's slope, by Gauss–Hermite quadrature.
            nodes, weights = (x.astype(np.float32) for x in np.polynomial.hermite_e.hermegauss(_NODES))
            size = jnp.abs(self.center[..., None] + jnp.exp(self.log_std)[..., None] * nodes)
            log_slopes = 2 * (math.log(2) - size - jnp.log1p(jnp.exp(-2 * size)))
            each += self.is_squashed * jnp.sum(log_slopes * (weights / weights.sum()), axis=-1)
        return jnp.sum(each, axis=-1)

    def kl_divergence(self, other_dist: Any, **options: Any) -> Any:
        if not isinstance(other_dist, _Gaussian):
            return super().kl_divergence(other_dist, **options)
        widening, distance = (
            self.log_std - other_dist.log_std,
            (self.center - other_dist.center) * jnp.exp(-other_dist.log_std),
        )
        return jnp.sum(0.5 * (distance**2 + (jnp.exp(2 * widening) - 1)) - widening, axis=-1)


class Box:
    """Real actions between `low` and `high`, under a diagonal Gaussian policy whose −1 and 1 are those bounds.

    With `integer`, actions are rounded, and each whole number gets an equal part of that range.
    """

    def __init__(
        self, low: ArrayLike, high: ArrayLike, shape: tuple[int, ...] | None = None, integer: bool = False
    ) -> None:
        self.shape = np.broadcast_shapes(np.shape(low), np.shape(high)) if shape is None else tuple(shape)
        self.size, self.integer = math.prod(self.shape), integer
        self.num_logits = 2 * self.size
        self.low, self.high = (np.broadcast_to(np.asarray(bound, np.float32), self.shape) for bound in (low, high))
        if integer:
            self.low, self.high = np.ceil(self.low), np.floor(self.high)
        if not np.all(self.low <= self.high):
            raise InputError(f"The action space's lower bounds {self.low} must not pass its upper bounds {self.high}.")
        # An unbounded dimension, which gymnax writes as the largest float, keeps the policy's own units.
        self.bounded = (np.abs(self.low) < 1e30) & (np.abs(self.high) < 1e30)
        low, high = np.where(self.bounded, self.low, -1), np.where(self.bounded, self.high, 1)
        self.center, self.radius = (high + low) / 2, (high - low + integer) / 2

    def __repr__(self) -> str:
        return f"Box({self.low.tolist()}, {self.high.tolist()}{', integer=True' * self.integer})"

    def distribution(self, logits: Array, squash: bool = False) -> distrax.Distribution:
        """Of actions as `sample` gives them. With `squash`, its entropy is that of the actions after their tanh."""
        return _Gaussian(logits[..., : self.size], logits[..., self.size :], self.bounded.ravel() & squash)

    def noise(self, key: Array, *shape: int) -> Array:
        return jax.random.normal(key, (*shape, self.size), jnp.float32)

    def sample(self, logits: Array, noise: ArrayLike) -> Array:
        """The action that `noise` selects, before clipping or squashing. Noise 0 selects the mean.

        Ratios and KL terms are the same before and after a tanh, and before it they cannot overflow.
        """
        return logits[..., : self.size] + jnp.exp(logits[..., self.size :]) * noise

    def scores(self, logits: Array, action: Array) -> tuple[Array, Array]:
        """The gradient of log π(action) by the means and by the log deviations, each scaled to a variance of 1."""
        noise = (action - logits[..., : self.size]) * jnp.exp(-logits[..., self.size :])
        return noise, (noise**2 - 1) / math.sqrt(2)

    def saturation(self, logits: Array) -> Array:
        """The squared distance by which the means lie so far out that hardly a sample is within the bounds."""
        mean, std = logits[..., : self.size], jax.lax.stop_gradient(jnp.exp(logits[..., self.size :]))
        return jnp.sum(self.bounded.ravel() * jnp.maximum(jnp.abs(mean) - 1 - 1.5 * std, 0.0) ** 2, axis=-1)

    def to_env(self, action: Array, squash: bool = False) -> Array:
        action = action.reshape(*action.shape[:-1], *self.shape)
        if squash:
            action = jnp.where(self.bounded, jnp.tanh(action), action)
        action = jnp.clip(self.center + self.radius * action, self.low, self.high)
        return jnp.round(action).astype(jnp.int32) if self.integer else action

    def random(self, key: Array) -> Array:
        """A uniformly random action, as the environment takes it."""
        return self.to_env(jax.random.uniform(key, (self.size,), jnp.float32, -1.0, 1.0))


Space = Discrete | Box
