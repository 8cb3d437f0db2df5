"""PPO whose reward has gdpo's survival offsets. Every term here is a cost, so without them a fall would pay."""

from jax import Array

from purejaxgdpo.algorithms import gdpo, ppo
from purejaxgdpo.algorithms.ppo import Config, State, check, init, policy
from purejaxgdpo.core import jax_helpers, moments, training
from purejaxgdpo.core.contract import Metrics, Train
from purejaxgdpo.envs import Env
from purejaxgdpo.envs.rollout.stepping import Transition

__all__ = ["Config", "check", "init", "make_train", "policy", "update"]

PRESETS = "ppo"


def summed_reward(config: Config, env: Env, state: State, steps: Transition) -> tuple[State, Array]:
    as_gdpo = gdpo.Config(gamma=config.gamma, reward_weights=config.reward_weights)
    groups = gdpo.make_groups(as_gdpo, env)
    rewards = groups.rewards(steps.rewards)
    rewards += gdpo.survival_offsets(as_gdpo, env, groups, moments.measure(rewards, steps.valid), steps)
    return state, rewards.sum(axis=-1, keepdims=True)


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    with jax_helpers.patched(ppo, "summed_reward", summed_reward):
        return ppo.update(config, env, state, key, iteration)


def make_train(config: Config, env: Env) -> Train:
    return training.train_function(config, env, init, update, check)
