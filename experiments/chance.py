"""Measure a random policy's return on each task whose results are given as shares. They go to chance.csv."""

import jax
import measured
import pandas as pd
from no_tuning.design import DEVELOPMENT, HELD_OUT

from purejaxgdpo import envs
from purejaxgdpo.core.contract import Policy

EPISODES = 256


def random_return(task: str) -> float:
    env = envs.make(task)
    policy = Policy(lambda memory, observation, key: (memory, env.action_space.random(key)))
    return float(jax.jit(lambda key: envs.evaluate(env, policy, key, EPISODES))(jax.random.key(0))["return"])


if __name__ == "__main__":
    returns = pd.Series({task: random_return(task) for task in sorted((*DEVELOPMENT, *HELD_OUT))}, name="return")
    returns.to_csv(measured.CHANCE, index_label="task", float_format="%.5g", lineterminator="\n")
