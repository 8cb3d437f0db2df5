"""Advantage actor-critic (Mnih et al., arXiv 1602.01783): one gradient step on each batch.

With r = Σ_k reward_weight_k · r_k:

    monte_carlo   A = G_t − V(s_t)                G_t = Σ_l γ^l r_{t+l}
    td            A = r + γ V(s') − V(s)

    maximise E[Â log π(a|s)] + c H(π)             Â is A in the units that normalise the returns

Where the step limit or the end of the batch cuts an episode short, V stands in for the rest of G_t.
"""

from dataclasses import field
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from purejaxgdpo.core import (
    budget,
    configs,
    devices,
    moments,
    networks,
    optimizers,
    policies,
    returns,
    rewards,
    training,
)
from purejaxgdpo.core.contract import Metrics, Policy, Train
from purejaxgdpo.core.minibatches import Samples
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import Activation, Params
from purejaxgdpo.core.settings import Count, EnvCount, Fraction, NonNegative, Positive, Precision, Steps, Weights
from purejaxgdpo.envs import Env, EnvLike, as_env
from purejaxgdpo.envs.rollout import batch
from purejaxgdpo.envs.rollout.stepping import Transition, episode_metrics

__all__ = ["Config", "State", "init", "make_train", "policy", "update"]

PRESETS = "a2c"  # Whose tuned settings the command line starts from. A copy of this file keeps them.


@configs.pytree
class Config:
    total_steps: Steps = 1_000_000  # Environment steps in the run.
    num_envs: EnvCount = 32  # Environments stepped side by side.
    rollout_steps: Count = 32  # Steps of each environment in a batch.
    learning_rate: NonNegative = 3e-3  # Adam's step size.
    anneal_learning_rate: bool = True  # Lower it linearly to 0 over the run.
    max_grad_norm: Positive = 0.5  # Clips the actor's gradient and the critic's, each alone.
    gamma: Fraction = 0.99  # Discount.
    entropy_coef: NonNegative = 0.0  # c: weight of the entropy bonus.
    hidden_sizes: tuple[Count, ...] = (64, 64)  # Layers of the actor, and of the critic.
    activation: Activation = "tanh"  # Their nonlinearity.
    initial_std: Positive = 1.0  # A continuous policy's first deviation; the action bounds are at ±1.
    squash_actions: bool = False  # Bring continuous actions into bounds by tanh instead of clipping.
    normalize_observations: bool = True  # Standardise them by running statistics.
    value_decay: Fraction = 0.99  # Weight of the past in the statistics that normalise the returns.
    matmul_precision: Precision = "highest"  # For networks and physics. Lower is faster on GPU and TPU.
    schedules: dict[str, tuple[float, ...]] = field(default_factory=dict)  # Floats' values, spread over the run.
    planned_steps: Steps | None = None  # Where schedules and ramps end. None: total_steps. Extending a run sets it.
    reward_weights: Weights = field(default_factory=dict)  # Terms' weights, over the environment's own.
    estimator: Literal["monte_carlo", "td"] = "monte_carlo"  # The advantage.


class State(struct.PyTreeNode):
    actor: Params
    critic: Params
    opt_states: tuple[optax.OptState, ...]
    observation_stats: Moments | None
    return_stats: Moments
    envs: batch.Batch


def make_actor(config: Config, env: Env) -> networks.Actor:
    return networks.Actor(
        space=env.action_space,
        inputs=env.actor_inputs,
        hidden_sizes=config.hidden_sizes,
        activation=config.activation,
        initial_std=config.initial_std,
        stem=networks.stem(env),
    )


def make_critic(config: Config, env: Env) -> networks.Critic:
    return networks.Critic(1, config.hidden_sizes, config.activation, networks.stem(env))


def init(config: Config, env: Env, key: Array) -> State:
    actor_key, critic_key, env_key = jax.random.split(key, 3)
    actor = make_actor(config, env).init(actor_key, jnp.zeros(env.observation_size))
    critic = make_critic(config, env).init(critic_key, jnp.zeros(env.observation_size))
    return State(
        actor=actor,
        critic=critic,
        opt_states=optimizers.start(actor, critic),
        observation_stats=moments.empty(env.observation_size) if config.normalize_observations else None,
        return_stats=moments.empty(1),
        envs=batch.start(env, env_key, config.num_envs),
    )


def roll_out(config: Config, env: Env, state: State, key: Array) -> tuple[State, Transition]:
    def decide(observation: Array, memory: None) -> tuple[Array, None]:
        seen = moments.normalize_observation(observation, state.observation_stats)
        return make_actor(config, env).apply(state.actor, seen), memory

    envs, _, steps = batch.roll_out(env, state.envs, None, decide, config.rollout_steps, config.squash_actions, key)
    return state.replace(envs=envs), steps


def estimate_advantages(config: Config, env: Env, state: State, steps: Transition) -> returns.Estimates:
    """The two estimators are the two ends of GAE."""

    def value(observation: Array, memory: networks.Memory | None) -> Array:
        seen = moments.normalize_observation(observation, state.observation_stats)
        return networks.denormalize(make_critic(config, env).apply(state.critic, seen), state.return_stats)

    weights = rewards.term_weights(env.reward_weights, config.reward_weights)
    reward = rewards.weighted_sum(steps.rewards, weights[:, None])
    gae_lambda = 1.0 if config.estimator == "monte_carlo" else 0.0
    return returns.estimate(value, reward, steps, config.gamma, gae_lambda)


def actor_loss(actor: Params, config: Config, env: Env, samples: Samples) -> tuple[Array, Metrics]:
    logits = make_actor(config, env).apply(actor, samples.observation)
    now = env.action_space.distribution(logits, config.squash_actions)
    gain = samples.advantages[..., 0] * now.log_prob(samples.action)
    return -jnp.mean(samples.valid * (gain + config.entropy_coef * now.entropy())), {}


def critic_loss(critic: Params, config: Config, env: Env, samples: Samples) -> tuple[Array, Metrics]:
    errors = make_critic(config, env).apply(critic, samples.observation) - samples.targets
    return 0.5 * jnp.mean(samples.valid * errors[..., 0] ** 2), {}


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    state, steps = roll_out(config, env, state, key)
    estimates = estimate_advantages(config, env, state, steps)

    # Rescale the critic, and bring the advantages and the targets into the returns' running units.
    stats = moments.fold(state.return_stats, estimates.return_stats, config.value_decay)
    critic = networks.preserve_values(state.critic, state.return_stats, stats)
    advantages = networks.value_targets(stats.mean + estimates.advantages, stats)
    samples = Samples.of(steps, state.observation_stats, advantages, networks.value_targets(estimates.returns, stats))

    # Take one gradient step, and then move the observation normaliser.
    clock = budget.clock(config, env, iteration)
    rate = optimizers.rate(config.learning_rate, config.anneal_learning_rate, clock.progress)
    step = partial(optimizers.step, (actor_loss, critic_loss), (config, env), rate, config.max_grad_norm)
    learner = (state.actor, critic), state.opt_states
    learner, losses = step(learner, samples)
    (actor, critic), opt_states = learner
    observation_stats = moments.observe(state.observation_stats, steps.observation, steps.valid, env.policy_mirror)
    state = State(actor, critic, opt_states, observation_stats, stats, state.envs)

    metrics = episode_metrics(env, steps) | devices.mean(losses) | {"learning_rate": rate}
    metrics["explained_variance"] = estimates.metrics(steps.valid)["explained_variance"][0]
    return state, metrics


def policy(config: Config, env: EnvLike, state: State) -> Policy:
    env = as_env(env)
    return policies.actor_policy(make_actor(config, env), state.actor, state.observation_stats, config.squash_actions)


def make_train(config: Config, env: EnvLike) -> Train:
    """A pure `train(key)` that gives the last state and each update's metrics. Jit it; vmap it over keys."""
    configs.require(config, Config)
    return training.train_function(config, as_env(env), init, update)
