"""A fork of GDPO that projects out the conflict between the groups' gradients (PCGrad, arXiv 2001.06782).

With d_g = ∇ w_g L_g, and for each other group h in turn: if d_g · d_h < 0, then d_g ← d_g − (d_g · d_h / |d_h|²) d_h.
PCGrad draws the order of h at random; here it is that of the groups' names. Only the loss differs from gdpo.py's.

purejaxgdpo train examples/pcgrad.py --env task/point-robot
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.algorithms.gdpo import State, check, init, policy
from purejaxgdpo.core import budget, configs, devices, moments, training
from purejaxgdpo.core.contract import Metrics, Train
from purejaxgdpo.core.minibatches import Samples
from purejaxgdpo.core.networks import Networks, Params
from purejaxgdpo.core.settings import Fraction
from purejaxgdpo.envs import Env, EnvLike, as_env

__all__ = ["Config", "check", "init", "make_train", "policy", "update"]

PRESETS = "gdpo"


@configs.pytree
class Config(gdpo.Config):
    projection: Fraction = 1.0  # How much of the conflict to take out. 0 is GDPO.


def project(gradients: Array) -> Array:
    """Rid each row of [G, P] gradients of its parts that oppose the other rows."""
    projected = gradients
    for group, other in enumerate(gradients):
        along_other = moments.divide(projected @ other, other @ other)
        opposed = jnp.minimum(along_other, 0.0).at[group].set(0.0)
        projected -= opposed[:, None] * other
    return projected


def actor_loss(actor: Params, config: Config, nets: Networks, samples: Samples) -> tuple[Array, Metrics]:
    """GDPO's loss, with a term of value 0 whose gradient takes the conflict out."""
    flat, unflatten = ravel_pytree(actor)
    fixed = jax.lax.stop_gradient(flat)
    surrogate_only = config.replace(kl_coef=0.0, entropy_coef=0.0, at_most={}, at_least={})

    def group_loss(flat: Array, advantages: Array) -> Array:
        of_group = samples._replace(advantages=advantages[:, None])
        return gdpo.actor_loss(unflatten(flat), surrogate_only, nets, of_group)[0]

    gradients = jax.vmap(jax.grad(group_loss), in_axes=(None, 1))(fixed, samples.advantages)
    gradients = devices.mean(gradients)
    opposed = jnp.sum(gradients - project(gradients), axis=0)

    loss, metrics = gdpo.actor_loss(actor, config, nets, samples)
    metrics["conflict"] = moments.divide(jnp.linalg.norm(opposed), jnp.linalg.norm(gradients.sum(axis=0)))
    return loss - config.projection * opposed @ (flat - fixed), metrics


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    rollout_key, shuffle_key = jax.random.split(key)
    clock = budget.clock(config, env, iteration)
    groups = gdpo.make_groups(config, env)
    state, steps = gdpo.roll_out(config, env, gdpo.make_networks(config, env, groups), state, rollout_key)
    rewards = gdpo.group_rewards(config, env, groups, steps)
    return gdpo.learn(config, env, groups, state, steps, rewards, clock, shuffle_key, loss=actor_loss)


def make_train(config: Config, env: EnvLike) -> Train:
    configs.require(config, Config)
    return training.train_function(config, as_env(env), init, update, check)
