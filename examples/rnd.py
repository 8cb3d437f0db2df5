"""A fork of GDPO that explores by random network distillation (RND; Burda et al., arXiv 1810.12894).

A predictor learns to copy a fixed random network on the observations that the policy visits. Its error is high on
unfamiliar ones, and is the reward of one more group, `novelty`. That is a side group, so it needs no weight: it leads
while the task has never paid, and after that takes what the task can spare.

purejaxgdpo train examples/rnd.py --env playground/CartpoleSwingupSparse
"""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.algorithms.gdpo import policy
from purejaxgdpo.core import budget, configs, minibatches, moments, optimizers, training
from purejaxgdpo.core.contract import Metrics, Train
from purejaxgdpo.core.networks import Params
from purejaxgdpo.core.rewards import RewardGroups
from purejaxgdpo.core.settings import Count, NonNegative, Positive
from purejaxgdpo.envs import Env, EnvLike, as_env

__all__ = ["Config", "check", "init", "make_groups", "make_train", "policy", "update"]

PRESETS = "gdpo"
NOVELTY = "novelty"


@configs.pytree
class Config(gdpo.Config):
    embedding_size: Count = 32  # Outputs of the random network and of its predictor.
    predictor_rate: NonNegative = 1e-3  # Adam's step size for the predictor.
    final_std: Positive | None = None  # The deviation is learned, since a sparse task may be found late.


class State(gdpo.State):
    target: Params  # The random network. It is never trained.
    predictor: Params
    predictor_opt_state: optax.OptState


class Embedding(nn.Module):
    size: int

    @nn.compact
    def __call__(self, observation: Array) -> Array:
        hidden = nn.relu(nn.Dense(64)(observation))
        hidden = nn.relu(nn.Dense(64)(hidden))
        return nn.Dense(self.size)(hidden)


def make_groups(config: Config, env: Env) -> RewardGroups:
    """Novelty's return doesn't end with the episode, or the policy would fear a fall for the novelty that it loses."""
    return gdpo.make_groups(config, env).with_group(NOVELTY, is_task=False, is_episodic=False)


def check(config: Config, env: Env) -> None:
    gdpo.check(config, env, make_groups(config, env))


def init(config: Config, env: Env, key: Array) -> State:
    gdpo_key, target_key, predictor_key = jax.random.split(key, 3)
    network, observation = Embedding(config.embedding_size), jnp.zeros(env.observation_size)
    predictor = network.init(predictor_key, observation)
    return State(
        **vars(gdpo.init(config, env, gdpo_key, make_groups(config, env))),
        target=network.init(target_key, observation),
        predictor=predictor,
        predictor_opt_state=optimizers.start(predictor)[0],
    )


def novelty(config: Config, predictor: Params, target: Params, seen: Array) -> Array:
    network = Embedding(config.embedding_size)
    return jnp.mean((network.apply(predictor, seen) - network.apply(target, seen)) ** 2, axis=-1)


def predictor_loss(
    predictor: Params, config: Config, target: Params, samples: tuple[Array, Array]
) -> tuple[Array, Metrics]:
    seen, valid = samples
    return jnp.mean(valid * novelty(config, predictor, target, seen)), {}


def fit_predictor(config: Config, state: State, seen: Array, valid: Array, key: Array) -> tuple[State, Metrics]:
    """One pass over the batch."""
    arguments, rate = (config, state.target), config.predictor_rate
    step = partial(optimizers.step, (predictor_loss,), arguments, rate, config.max_grad_norm, names=("predictor",))
    learner = (state.predictor,), (state.predictor_opt_state,)
    learner, metrics = minibatches.train(step, learner, (seen, valid), key, epochs=1, minibatches=config.minibatches)
    (predictor,), (opt_state,) = learner
    return state.replace(predictor=predictor, predictor_opt_state=opt_state), metrics


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    rollout_key, predictor_key, shuffle_key = jax.random.split(key, 3)
    clock = budget.clock(config, env, iteration)
    groups = make_groups(config, env)
    state, steps = gdpo.roll_out(config, env, gdpo.make_networks(config, env, groups), state, rollout_key)

    seen = moments.normalize_observation(steps.next_observation, state.observation_stats)
    bonus = steps.valid * novelty(config, state.predictor, state.target, seen)
    rewards = gdpo.group_rewards(config, env, groups, steps).at[..., groups.names.index(NOVELTY)].set(bonus)

    state, predictor_metrics = fit_predictor(config, state, seen, steps.valid, predictor_key)
    state, metrics = gdpo.learn(config, env, groups, state, steps, rewards, clock, shuffle_key)
    return state, metrics | predictor_metrics


def make_train(config: Config, env: EnvLike) -> Train:
    configs.require(config, Config)
    return training.train_function(config, as_env(env), init, update, check)
