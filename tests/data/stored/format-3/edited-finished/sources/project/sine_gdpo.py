"""GDPO's steps with a policy of its own: a shorter reach, and actions that are smoothed over time."""

import jax.numpy as jnp

from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.algorithms.gdpo import init, update
from purejaxgdpo.core import configs
from purejaxgdpo.core.contract import Policy


@configs.pytree
class Config(gdpo.Config):
    reach: float = 0.5  # The share of its action that the policy takes.


def policy(config, env, state):
    usual = gdpo.policy(config, env, state)

    def act(memory, observation, key):
        action = 0.5 * memory["last"] + config.reach * jnp.sin(usual.act((), observation, key)[1])
        return {"last": action}, action

    return Policy(act, {"last": jnp.full(1, 0.2)})
