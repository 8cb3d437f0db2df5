"""Adam with clipped gradients, and its learning rate over a run: constant, falling to 0, or following a KL target."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from purejaxgdpo.core import devices
from purejaxgdpo.core.budget import Clock
from purejaxgdpo.core.contract import Metrics, PyTree

__all__ = ["start", "step"]

Loss = Callable[..., tuple[Array, Metrics]]
Learner = tuple[tuple[PyTree, ...], tuple[optax.OptState, ...]]  # For each network.
_STEP, _LOWEST, _HIGHEST = 1.5, 0.01, 10.0  # Of the KL target's factor, as in rsl_rl.
_HEAD_START_UPDATES, _LONGEST_HEAD_START = 32, 0.2  # The second is a share of the run.


def _adam(learning_rate: ArrayLike, max_grad_norm: ArrayLike) -> optax.GradientTransformation:
    return optax.flatten(optax.chain(optax.clip_by_global_norm(max_grad_norm), optax.adam(learning_rate, eps=1e-5)))


def start(*networks: optax.Params) -> tuple[optax.OptState, ...]:
    """An optimiser's state for the parameters of each."""
    return tuple(_adam(0.0, 1.0).init(params) for params in networks)


def step(
    losses: Sequence[Loss],
    arguments: Sequence[object],
    rate: ArrayLike | tuple[ArrayLike, ...],
    max_grad_norm: ArrayLike,
    learner: Learner,
    samples: PyTree,
    names: Sequence[str] | None = None,
) -> tuple[Learner, Metrics]:
    """One step for each network of the `learner`. `loss(params, *arguments, samples)` gives a loss and metrics.

    `rate` is one number, or one for each network. `names` label their metrics, and by default are actor and critic.
    """
    names = names or ("actor", "critic", *(f"network_{index}" for index in range(2, len(losses))))[: len(losses)]
    rates = rate if isinstance(rate, tuple) else (rate,) * len(losses)
    stepped = []
    metrics: Metrics = {}
    for name, loss, own_rate, params, state in zip(names, losses, rates, *learner, strict=True):
        (value, own_metrics), grads = jax.value_and_grad(loss, has_aux=True)(params, *arguments, samples)
        grads = devices.mean(grads)
        change, state = _adam(own_rate, max_grad_norm).update(grads, state)
        stepped.append((optax.apply_updates(params, change), state))
        norm = optax.tree.norm(ravel_pytree(grads)[0])  # As the clip has it, so that XLA computes it once.
        metrics |= own_metrics | {f"{name}_loss": value, f"{name}_grad_norm": norm}
    networks, states = zip(*stepped, strict=True)
    return (networks, states), metrics


def actor_share(head_start: Array, clock: Clock) -> Array:
    """The share of the learning rate that the actor has: 1, unless the critic gets a `head_start`.

    Beside a trained policy, a new critic's first advantages are noise. So for a while only the critic learns, and the
    actor's rate then rises over as long again.
    """
    length = min(_HEAD_START_UPDATES * clock.pace, _LONGEST_HEAD_START)
    return jnp.where(head_start > 0, jnp.clip(clock.planned / length - 1, 0.0, 1.0), 1.0)


def first_factor(kl_target: ArrayLike | None) -> Array | None:
    """What multiplies the configured rate. None without a target."""
    return None if kl_target is None else jnp.float32(1)


def rate(configured: ArrayLike, anneal: bool, progress: Array, factor: Array | None = None) -> Array:
    """0 in the warm-up. A KL target's `factor` takes the place of annealing."""
    return jnp.where(progress < 0, 0.0, configured * (1 - anneal * progress if factor is None else factor))


def next_factor(factor: Array | None, kl: Array, kl_target: ArrayLike | None, warming_up: Array) -> Array | None:
    """Lower after an update that moved more than twice the target, and higher after less than half of it."""
    if factor is None or kl_target is None:
        return factor
    change = jnp.select([warming_up, kl / 2 > kl_target, 2 * kl < kl_target], [1.0, 1 / _STEP, _STEP], 1.0)
    return jnp.clip(factor * change, _LOWEST, _HIGHEST)
