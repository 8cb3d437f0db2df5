"""How hard each reward group pulls on the policy: the size of its policy gradient, and its angle to the others'."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core import devices, moments, networks
from purejaxgdpo.core.minibatches import Samples
from purejaxgdpo.core.spaces import Space

__all__ = ["Gram", "averaged", "length", "of_groups"]

SAMPLES = 4096  # A gradient's size includes its noise, so a pull would otherwise depend on the batch size.


def sample(x: Array) -> Array:
    """Evenly spaced steps of a [T, N, ...] batch, as rows: about `SAMPLES` of them over all devices."""
    steps, envs = x.shape[0], x.shape[1] * devices.count()
    return x[:: max(1, round(steps * envs / SAMPLES))].reshape(-1, *x.shape[2:])


def of_groups(actor: nn.Module, params: networks.Params, space: Space, samples: Samples) -> Array:
    """[G, P]: the policy gradient of each column of advantages, for the actor's last layer and a part of the batch."""
    part = jax.tree.map(sample, samples)
    features = networks.last_features(actor, params, part.observation, part.memory)
    return last_layer(part.advantages, features, space.scores(part.logits, part.action), part.valid)


def last_layer(advantages: Array, features: Array, scores: tuple[Array, Array], valid: Array) -> Array:
    """[G, P]: each group's policy gradient for the actor's last layer, from rows of samples.

    `scores` are those of `space.scores`: for the outputs that follow the `features`, and for any that don't.
    """
    advantages = advantages * valid[:, None]
    features = jnp.concatenate([features, jnp.ones_like(features[:, :1])], axis=1)  # The bias's.
    features = moments.divide(features, jnp.sqrt(moments.mean(jnp.sum(features**2, axis=1), valid)))
    weighted_scores = (advantages[:, :, None] * scores[0][:, None, :]).reshape(len(valid), -1)
    of_weights = (weighted_scores.T @ features).reshape(advantages.shape[1], -1)
    return devices.mean(jnp.concatenate([of_weights, advantages.T @ scores[1]], axis=1) / len(valid))


class Gram(NamedTuple):
    """A moving average of the inner products of the groups' gradients."""

    total: Array
    weight: Array  # How many batches each group's row remembers.
    scale: Array  # What divided the advantages behind it.

    @property
    def matrix(self) -> Array:
        return moments.divide(self.total, jnp.sqrt(jnp.outer(self.weight, self.weight)))


def start(groups: int) -> Gram:
    return Gram(jnp.zeros((groups, groups), jnp.float32), *jnp.zeros((2, groups), jnp.float32))


def averaged(past: Gram, gradients: Array, scale: Array, decay: float) -> Gram:
    """`scale` divided each group's advantage. The past follows it, and a silent group's, with scale 0, is dropped."""
    units = jnp.minimum(moments.divide(past.scale, scale), 100.0)
    total = decay * past.total * jnp.outer(units, units) + gradients @ gradients.T
    return Gram(total, (decay * past.weight + 1) * (scale > 0), scale)


def length(weights: Array, gram: Array) -> Array:
    """The norm of the weighted sum of the gradients."""
    return jnp.sqrt(jnp.maximum(weights @ gram @ weights, 0.0))
