"""Statistics of masked batches, agreed between devices, and their running averages."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core import devices

if TYPE_CHECKING:
    from purejaxgdpo.core.networks.mirrors import Symmetry

__all__ = ["Moments", "fold", "mean", "measure"]


class Moments(NamedTuple):
    mean: Array
    variance: Array
    weight: Array  # How many batches it remembers; 0 until it has seen one.

    @property
    def std(self) -> Array:
        return jnp.sqrt(self.variance)

    @property
    def magnitude(self) -> Array:
        """The root mean square: a scale that stays positive for a constant."""
        return jnp.hypot(self.mean, self.std)

    @property
    def varies(self) -> Array:
        """By more than rounding."""
        return self.std > 1e-6 * self.magnitude


def empty(*shape: int) -> Moments:
    return Moments(*(jnp.full(shape, value, jnp.float32) for value in (0, 1, 0)))


def divide(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    """The quotient, or 0 where the denominator is 0. It takes the place of an absolute eps, which has units."""
    nothing = jnp.equal(denominator, 0)
    return jnp.where(nothing, 0.0, numerator / jnp.where(nothing, 1.0, denominator))


def mean(x: Array, valid: Array) -> Array:
    """The mean of the valid samples. `valid` has the leading axes of `x`; the other axes are kept."""
    # As a matrix product, because XLA's CPU reductions over a leading axis are many times slower.
    weights = valid.astype(jnp.float32)
    total = jnp.tensordot(weights, x.astype(jnp.float32), valid.ndim, precision="highest")
    return divide(*devices.mean((total, weights.sum())))


def measure(x: Array, valid: Array) -> Moments:
    """One batch's moments. The second pass removes the first one's rounding, so a constant has variance 0."""
    center = mean(x, valid)
    center += mean(x - center, valid)
    seen = devices.maximum(valid.any().astype(jnp.float32))
    return Moments(center, mean(jnp.square(x - center), valid), jnp.full(center.shape, seen))


def extremes(x: Array, valid: Array) -> tuple[Array, Array]:
    """The lowest and the highest of the valid samples."""
    mask = jnp.expand_dims(valid, range(valid.ndim, x.ndim))
    axes = range(valid.ndim)
    negated_low, high = devices.maximum([jnp.where(mask, y, -jnp.inf).max(axes) for y in (-x, x)])
    return -negated_low, high


def fold(running: Moments, batch: Moments, decay: ArrayLike = 1.0) -> Moments:
    """Add a batch to a debiased moving average, in which the past has weight `decay`.

    0 keeps the batch alone, and 1 weighs all batches alike. The variance is that of the pooled samples.
    """
    weight = decay * running.weight + batch.weight
    rate = divide(batch.weight, weight)
    between = rate * (1 - rate) * jnp.square(batch.mean - running.mean)
    variance = (1 - rate) * running.variance + rate * batch.variance + between
    return Moments(running.mean + rate * (batch.mean - running.mean), variance, weight)


def forget(running: Moments, where: ArrayLike = True) -> Moments:
    """Let the next batch replace these statistics. Until then they stay in use."""
    return running._replace(weight=jnp.where(where, 0.0, running.weight))


def select(condition: ArrayLike, if_true: Moments, if_false: Moments) -> Moments:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def standardize(x: Array, moments: Moments) -> Array:
    """(x − mean) / (std + eps), with eps relative to the size of x."""
    return divide(x - moments.mean, moments.std + 1e-6 * moments.magnitude)


def normalize_observation(observation: Array, moments: Moments | None) -> Array:
    """Standardise and clip to ±10, so that a feature that first moves late can't swamp the rest."""
    if moments is None:
        return observation
    return jnp.clip((observation - moments.mean) * jax.lax.rsqrt(moments.variance + 1e-8), -10.0, 10.0)


def observe(
    running: Moments | None, observations: Array, valid: Array, symmetry: "Symmetry | None" = None
) -> Moments | None:
    """The observation normaliser after one more batch, and its mirror image. None, for no normaliser, stays None."""
    if running is None:
        return None
    seen = fold(running, measure(observations, valid))
    if symmetry is None:
        return seen
    mean, variance = symmetry.observation(seen.mean), symmetry.observation.unsigned(seen.variance)
    between = jnp.square((seen.mean - mean) / 2)
    return Moments((seen.mean + mean) / 2, (seen.variance + variance) / 2 + between, seen.weight)


def explained_variance(errors: Moments, targets: Moments) -> Array:
    """1 − Var(error) / Var(target), and 0 for a constant target."""
    return divide(targets.variance - errors.variance, targets.variance)
