"""Measure the floors from which results are judged: a random policy's return, and what a standing Go1 gets."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import measured
import pandas as pd
from jax import Array
from no_tuning.design import DEVELOPMENT, HELD_OUT
from rule.design import GO1

from purejaxgdpo import envs
from purejaxgdpo.core.contract import Policy

EPISODES = 256
STANDING = {"return": "return", "error": "metrics/tracking_error", "tracking": "rewards/tracking_lin_vel"}


def evaluated(env: envs.Env, act: Callable[[Array], Array]) -> dict[str, Array]:
    policy = Policy(lambda memory, observation, key: (memory, act(key)))
    return jax.jit(lambda key: envs.evaluate(env, policy, key, EPISODES))(jax.random.key(0))


def random_return(task: str) -> float:
    env = envs.make(task)
    return float(evaluated(env, env.action_space.random)["return"])


def standing(task: str) -> dict[str, float]:
    """For Go1, whose actions are offsets from its standing pose."""
    env = envs.make(task)
    found = evaluated(env, lambda key: jnp.zeros_like(env.action_space.random(key)))
    return {f"standing_{column}": float(found[name]) for column, name in STANDING.items()}


if __name__ == "__main__":
    rows = {task: {"return": random_return(task)} for task in sorted((*DEVELOPMENT, *HELD_OUT))}
    rows[GO1] = standing(GO1)
    table = pd.DataFrame.from_dict(rows, orient="index")
    table.to_csv(measured.CHANCE, index_label="task", float_format="%.5g", lineterminator="\n")
