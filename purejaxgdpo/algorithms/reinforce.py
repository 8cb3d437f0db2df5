"""REINFORCE (Williams 1992): the policy gradient, estimated from whole episodes.

With r = Σ_k reward_weight_k · r_k and G_t = Σ_l γ^l r_{t+l}, the gradient is E Σ_t Ψ_t ∇log π(a_t|s_t), where

    episode_return   Ψ_t = G_0
    reward_to_go     Ψ_t = G_t
    baseline         Ψ_t = G_t − V(s_t, t)

The last two need a factor γ^t to be exactly the gradient of E G_0, which most implementations leave out.
The objective is the return up to the step limit, so the baseline sees the clock.
"""

from dataclasses import field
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
    rewards,
    training,
)
from purejaxgdpo.core.contract import Metrics, Policy, Train
from purejaxgdpo.core.minibatches import Samples
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import Activation, Params
from purejaxgdpo.core.returns import discounted_sums
from purejaxgdpo.core.settings import Count, EnvCount, Fraction, NonNegative, Positive, Precision, Steps, Weights
from purejaxgdpo.envs import Env, EnvLike, as_env
from purejaxgdpo.envs.rollout import episodes
from purejaxgdpo.envs.rollout.stepping import Transition, episode_metrics

__all__ = ["Config", "State", "init", "make_train", "policy", "update"]

PRESETS = "reinforce"  # Whose tuned settings the command line starts from. A copy of this file keeps them.


@configs.pytree
class Config:
    total_steps: Steps = 1_000_000  # Simulated steps. Each episode is simulated up to the step limit.
    num_envs: EnvCount = 16  # Episodes in a batch.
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
    estimator: Literal["episode_return", "reward_to_go", "baseline"] = "baseline"  # Ψ_t.
    exact_discounting: bool = False  # Multiply reward_to_go's and baseline's Ψ_t by γ^t.


class State(struct.PyTreeNode):
    actor: Params
    critic: Params | None
    opt_states: tuple[optax.OptState, ...]
    observation_stats: Moments | None
    return_stats: Moments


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
    return networks.Critic(1, config.hidden_sizes, config.activation, networks.stem(env, trail=1))


def init(config: Config, env: Env, key: Array) -> State:
    actor_key, critic_key = jax.random.split(key)
    actor = make_actor(config, env).init(actor_key, jnp.zeros(env.observation_size))
    critic = None
    if config.estimator == "baseline":
        critic = make_critic(config, env).init(critic_key, jnp.zeros(env.observation_size + 1))
    return State(
        actor=actor,
        critic=critic,
        opt_states=optimizers.start(actor, critic) if critic else optimizers.start(actor),
        observation_stats=moments.empty(env.observation_size) if config.normalize_observations else None,
        return_stats=moments.empty(),
    )


def roll_out(config: Config, env: Env, state: State, key: Array) -> Transition:
    """Whole episodes, one in each column."""

    def decide(observation: Array) -> Array:
        seen = moments.normalize_observation(observation, state.observation_stats)
        return make_actor(config, env).apply(state.actor, seen)

    return episodes.roll_out(env, decide, config.num_envs, config.squash_actions, key)


def rewards_to_go(config: Config, env: Env, steps: Transition) -> Array:
    reward = rewards.weighted_sum(steps.rewards, rewards.term_weights(env.reward_weights, config.reward_weights))
    return discounted_sums(reward, config.gamma)


def baseline(critic: Params, config: Config, env: Env, observation: Array) -> Array:
    """V(s_t, t), in normalised units."""
    clock = jnp.broadcast_to(jnp.linspace(-1, 1, env.max_steps)[:, None, None], (*observation.shape[:2], 1))
    return make_critic(config, env).apply(critic, jnp.concatenate([observation, clock], axis=-1))[..., 0]


def score_weights(config: Config, env: Env, state: State, observation: Array, to_go: Array) -> Array:
    """Ψ_t. The baseline was fitted to earlier batches only, so it adds no bias."""
    if config.estimator == "episode_return":
        return jnp.broadcast_to(to_go[0], to_go.shape)
    if state.critic is not None:
        to_go -= networks.denormalize(baseline(state.critic, config, env, observation), state.return_stats)
    return to_go * config.gamma ** jnp.arange(env.max_steps)[:, None] if config.exact_discounting else to_go


def actor_loss(actor: Params, config: Config, env: Env, samples: Samples) -> tuple[Array, Metrics]:
    """Summed over each episode and averaged over the episodes, so its gradient is minus the estimate itself."""
    logits = make_actor(config, env).apply(actor, samples.observation)
    now = env.action_space.distribution(logits, config.squash_actions)
    gain = samples.advantages * now.log_prob(samples.action) + config.entropy_coef * now.entropy()
    return -jnp.sum(samples.valid * gain, axis=0).mean(), {}


def critic_loss(critic: Params, config: Config, env: Env, samples: Samples) -> tuple[Array, Metrics]:
    errors = baseline(critic, config, env, samples.observation) - samples.targets
    return 0.5 * jnp.mean(samples.valid * errors**2), {}


def optimize(config: Config, env: Env, state: State, samples: Samples, rate: Array) -> tuple[State, Metrics]:
    losses = (actor_loss,) if state.critic is None else (actor_loss, critic_loss)
    params = (state.actor,) if state.critic is None else (state.actor, state.critic)
    learner = params, state.opt_states
    (stepped, opt_states), metrics = optimizers.step(
        losses, (config, env), rate, config.max_grad_norm, learner, samples
    )
    critic = None if state.critic is None else stepped[1]
    return state.replace(actor=stepped[0], critic=critic, opt_states=opt_states), metrics


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    steps = roll_out(config, env, state, key)
    to_go = rewards_to_go(config, env, steps)
    observation = moments.normalize_observation(steps.observation, state.observation_stats)
    weights = score_weights(config, env, state, observation, to_go)

    # A baseline learns this batch's returns, normalised as in ppo.py.
    if state.critic is not None:
        stats = moments.fold(state.return_stats, moments.measure(to_go, steps.valid), config.value_decay)
        critic = networks.preserve_values(state.critic, state.return_stats, stats)
        state = state.replace(critic=critic, return_stats=stats)
    targets = networks.value_targets(to_go, state.return_stats)
    samples = Samples.of(steps, state.observation_stats, weights, targets)

    # Take one gradient step, and then move the observation normaliser.
    clock = budget.clock(config, env, iteration)
    rate = optimizers.rate(config.learning_rate, config.anneal_learning_rate, clock.progress)
    state, losses = optimize(config, env, state, samples, rate)
    observation_stats = moments.observe(state.observation_stats, steps.observation, steps.valid, env.policy_mirror)

    metrics = episode_metrics(env, steps) | devices.mean(losses) | {"learning_rate": rate}
    metrics["score_weight_std"] = moments.measure(weights, steps.valid).std
    return state.replace(observation_stats=observation_stats), metrics


def policy(config: Config, env: EnvLike, state: State) -> Policy:
    env = as_env(env)
    return policies.actor_policy(make_actor(config, env), state.actor, state.observation_stats, config.squash_actions)


def make_train(config: Config, env: EnvLike) -> Train:
    """A pure `train(key)` that gives the last state and each update's metrics. Jit it; vmap it over keys."""
    configs.require(config, Config)
    return training.train_function(config, as_env(env), init, update)
