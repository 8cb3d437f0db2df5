"""A fork of GDPO that projects out the conflict between the groups' gradients (PCGrad, arXiv 2001.06782).

With d_g = ∇ w_g L_g, and for each other group h in turn: if d_g · d_h < 0, then d_g ← d_g − (d_g · d_h / |d_h|²) d_h.
PCGrad draws the order of h at random; here it is that of the groups' names. The rest is gdpo.py's own steps.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.algorithms.gdpo import State, check, init, policy
from purejaxgdpo.core import budget, configs, devices, moments, training
from purejaxgdpo.core.contract import Metrics, Train
from purejaxgdpo.core.minibatches import Samples
from purejaxgdpo.core.settings import Fraction
from purejaxgdpo.envs import Env

__all__ = ["Config", "check", "init", "make_train", "policy", "update"]

PRESETS = "gdpo"


@configs.pytree
class Config(gdpo.Config):
    projection: Fraction = 1.0  # How much of the conflict to take out. 0 is GDPO.


def project(gradients: Array) -> Array:
    """Rid each row of [G, P] gradients of its parts that oppose the other rows."""
    projected = gradients
    for group, other in enumerate(gradients):
        opposed = jnp.minimum(moments.divide(projected @ other, other @ other), 0.0).at[group].set(0.0)
        projected -= opposed[:, None] * other
    return projected


def actor_loss(actor: Any, config: Config, env: Env, samples: Samples) -> tuple[Array, Metrics]:
    """GDPO's loss, with a term of value 0 whose gradient takes the conflict out."""
    flat, unflatten = ravel_pytree(actor)
    fixed, plain = jax.lax.stop_gradient(flat), config.replace(kl_coef=0.0, entropy_coef=0.0)

    def group_loss(flat: Array, advantages: Array) -> Array:
        return gdpo.actor_loss(unflatten(flat), plain, env, samples._replace(advantages=advantages[:, None]))[0]

    gradients = devices.mean(jax.vmap(jax.grad(group_loss), (None, 1))(fixed, samples.advantages))
    opposed = jnp.sum(gradients - project(gradients), axis=0)
    loss, metrics = gdpo.actor_loss(actor, config, env, samples)
    metrics["conflict"] = moments.divide(jnp.linalg.norm(opposed), jnp.linalg.norm(gradients.sum(axis=0)))
    return loss - config.projection * opposed @ (flat - fixed), metrics


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    rollout_key, shuffle_key = jax.random.split(key)
    clock = budget.clock(config, env, iteration)
    state, steps = gdpo.roll_out(config, env, state, rollout_key)
    state, evidence = gdpo.estimate(config, env, state, steps, clock)
    state = gdpo.rescale_critic(state, evidence.estimates, clock)
    state, evidence = gdpo.weigh(config, env, *gdpo.normalize(config, state, evidence))
    state, losses = gdpo.learn(config, env, state, evidence, shuffle_key, actor_loss)
    return state, gdpo.report(env, state, evidence, losses)


def make_train(config: Config, env: Env) -> Train:
    return training.train_function(config, env, init, update, check)
