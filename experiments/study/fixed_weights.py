"""The original GDPO, whose w_g are `group_weights`. Unlike weighting = "fixed", it keeps the offsets and the noise."""

from jax import Array

from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.algorithms.gdpo import Config, State, check, init, policy
from purejaxgdpo.core import jax_helpers, training
from purejaxgdpo.core.contract import Metrics, Train
from purejaxgdpo.core.rewards import RewardGroups
from purejaxgdpo.envs import Env

__all__ = ["Config", "check", "init", "make_train", "policy", "update"]

PRESETS = "gdpo"


def given_weights(config: Config, env: Env, groups: RewardGroups, state: State, *_: object) -> tuple[State, Array]:
    return state, groups.vector(config.group_weights, 1.0) * (state.signal_lasts > 0)


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    with jax_helpers.patched(gdpo, "group_weights", given_weights):
        return gdpo.update(config, env, state, key, iteration)


def make_train(config: Config, env: Env) -> Train:
    return training.train_function(config, env, init, update, check)
