"""PPO (Schulman et al., arXiv 1707.06347) on one reward: the weighted sum of the terms.

With ρ = π(a|s) / π_old(a|s):

    r = Σ_k reward_weight_k · r_k                 optionally with each r_k first scaled by running statistics
    A = GAE(r, V)
    Â = (A − mean A) / (std A + eps)              over the batch
    L = E min(ρ Â, clip(ρ, 1 − ε, 1 + ε) Â)

    maximise L + c H(π)

A run starts with a warm-up, which sets every running statistic and changes no weight. The networks, the warm-up and the
value normalisation are those of gdpo.py, so a comparison of the two isolates the grouping.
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
    minibatches,
    moments,
    networks,
    optimizers,
    policies,
    returns,
    rewards,
    training,
)
from purejaxgdpo.core.budget import Clock
from purejaxgdpo.core.contract import Metrics, Policy, Train
from purejaxgdpo.core.minibatches import Samples
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import Activation, Memory, Networks, Params
from purejaxgdpo.core.returns import Estimates
from purejaxgdpo.core.settings import Count, EnvCount, Fraction, NonNegative, Positive, Precision, Steps, Weights
from purejaxgdpo.envs import Env, EnvLike, as_env
from purejaxgdpo.envs.rollout import batch, stepping
from purejaxgdpo.envs.rollout.stepping import Transition

__all__ = ["Config", "State", "init", "make_train", "policy", "update"]

PRESETS = "ppo"  # Whose tuned settings the command line starts from. A copy of this file keeps them.


@configs.pytree
class Config:
    total_steps: Steps = 1_000_000  # Environment steps in the run, warm-up included.
    num_envs: EnvCount = 128  # Environments stepped side by side.
    rollout_steps: Count = 32  # Steps of each environment in a batch.
    epochs: Count = 4  # Passes over each batch.
    minibatches: Count = 8  # Gradient steps in each pass.
    learning_rate: NonNegative = 1e-3  # Adam's step size.
    anneal_learning_rate: bool = True  # Lower it linearly to 0 over the run.
    kl_target: Positive | None = None  # Instead, raise and lower it to keep each update's KL near this.
    max_grad_norm: Positive = 0.5  # Clips the actor's gradient and the critic's, each alone.
    gamma: Fraction = 0.99  # Discount.
    gae_lambda: Fraction = 0.95  # 0 gives the TD error, 1 the Monte Carlo return.
    clip_range: Positive = 0.2  # ε: how far the ratio may move before its gain stops counting.
    entropy_coef: NonNegative = 0.0  # c: weight of the entropy bonus.
    hidden_sizes: tuple[Count, ...] = (64, 64)  # The actor's layers.
    critic_sizes: tuple[Count, ...] = ()  # The critic's layers. Empty: as the actor's.
    activation: Activation = "tanh"  # Their nonlinearity.
    encoder: networks.Encoder = "none"  # conv: convolve the observation's pictures first.
    memory: networks.Recurrence = "none"  # gru: each network remembers the episode so far.
    memory_size: Count = 64  # Of the GRU.
    initial_std: Positive = 1.0  # A continuous policy's first deviation; the action bounds are at ±1.
    final_std: Positive | None = None  # A schedule lowers it to this, as in gdpo. None: it is learned.
    state_dependent_std: bool = False  # Let the deviation follow the observation.
    squash_actions: bool = False  # Bring continuous actions into bounds by tanh instead of clipping.
    normalize_observations: bool = True  # Standardise them by running statistics.
    value_decay: Fraction = 0.99  # Weight of the past in the statistics that normalise the returns.
    warmup_steps: Steps | None = None  # Steps that only set statistics. None: 256 rollouts, within 5% of the run.
    matmul_precision: Precision = "highest"  # For networks and physics. Lower is faster on GPU and TPU.
    schedules: dict[str, tuple[float, ...]] = field(default_factory=dict)  # Floats' values, spread over the run.
    planned_steps: Steps | None = None  # Where schedules and ramps end. None: total_steps. Extending a run sets it.
    reward_weights: Weights = field(default_factory=dict)  # Terms' weights, over the environment's own.

    reward_normalization: Literal["none", "z_score", "min_max"] = "none"  # Scales each term before the sum.
    clip_ratio: bool = True  # False leaves the importance-sampled surrogate, E ρ Â.


class State(struct.PyTreeNode):
    actor: Params
    critic: Params
    opt_states: tuple[optax.OptState, ...]
    rate_factor: Array | None  # What the KL target has made of the learning rate.
    head_start: Array  # 1 if a new critic must first catch up with a trained actor.
    observation_stats: Moments | None
    return_stats: Moments  # The units of each value head.
    envs: batch.Batch
    memory: Memory | None  # A row for each environment.

    term_stats: Moments | None  # z_score: each term's, over all batches so far.
    term_range: tuple[Array, Array] | None  # min_max: each term's lowest and highest value so far.


def make_networks(config: Config, env: Env) -> Networks:
    """Another architecture goes here."""
    stem = networks.stem(env, config.encoder, config.memory, config.memory_size)
    actor = networks.Actor(
        space=env.action_space,
        inputs=env.actor_inputs,
        hidden_sizes=config.hidden_sizes,
        activation=config.activation,
        initial_std=config.initial_std,
        stem=stem,
        state_dependent_std=config.state_dependent_std,
    )
    critic = networks.Critic(1, config.critic_sizes or config.hidden_sizes, config.activation, stem)
    return Networks(actor, critic, env.action_space)


def check(config: Config, env: Env) -> None:
    if config.final_std is not None and not config.state_dependent_std:
        policies.check_scheduled_std(env.action_space, config.entropy_coef)


def init(config: Config, env: Env, key: Array) -> State:
    actor_key, critic_key, env_key = jax.random.split(key, 3)
    nets = make_networks(config, env)
    actor = nets.actor.init(actor_key, jnp.zeros(env.observation_size))
    critic = nets.critic.init(critic_key, jnp.zeros(env.observation_size))
    observation_stats = moments.empty(env.observation_size) if config.normalize_observations else None
    envs = batch.start(env, env_key, config.num_envs)
    infinities = jnp.full(len(env.terms), jnp.inf, jnp.float32)
    return State(
        actor=actor,
        critic=critic,
        opt_states=optimizers.start(actor, critic),
        rate_factor=optimizers.first_factor(config.kl_target),
        head_start=jnp.float32(0),
        observation_stats=observation_stats,
        return_stats=moments.empty(1),
        envs=envs,
        memory=nets.actor.stem.fresh_memory(len(envs.observation)),
        term_stats=moments.empty(len(env.terms)) if config.reward_normalization == "z_score" else None,
        term_range=(infinities, -infinities) if config.reward_normalization == "min_max" else None,
    )


def roll_out(config: Config, env: Env, nets: Networks, state: State, key: Array) -> tuple[State, Transition]:
    def decide(observation: Array, memory: Memory | None) -> tuple[Array, Memory | None]:
        seen = moments.normalize_observation(observation, state.observation_stats)
        next_memory = networks.remember((nets.actor, nets.critic), (state.actor, state.critic), seen, memory)
        return nets.actor.apply(state.actor, seen, memory), next_memory

    length, squash = config.rollout_steps, config.squash_actions
    envs, memory, steps = batch.roll_out(env, state.envs, state.memory, decide, length, squash, key)
    return state.replace(envs=envs, memory=memory), steps


def summed_reward(config: Config, env: Env, state: State, steps: Transition) -> tuple[State, Array]:
    """r, as one column."""
    terms, usual_weights = steps.rewards, env.reward_weights
    if state.term_stats is not None:
        term_stats = moments.fold(state.term_stats, moments.measure(terms, steps.valid))
        state, terms = state.replace(term_stats=term_stats), moments.standardize(terms, term_stats)
    if state.term_range is not None:
        low, high = moments.extremes(terms, steps.valid)
        low, high = jnp.minimum(state.term_range[0], low), jnp.maximum(state.term_range[1], high)
        state, terms = state.replace(term_range=(low, high)), moments.divide(terms - low, high - low)
    if config.reward_normalization != "none":
        usual_weights = rewards.without(usual_weights, env.remainder_term)
    weights = rewards.term_weights(usual_weights, config.reward_weights)
    return state, rewards.weighted_sum(terms, weights[:, None])


def estimate_advantages(
    config: Config, nets: Networks, state: State, reward: Array, steps: Transition, clock: Clock
) -> Estimates:
    """A, and the returns that the critic learns."""

    def value(observation: Array, memory: Memory | None) -> Array:
        seen = moments.normalize_observation(observation, state.observation_stats)
        return networks.denormalize(nets.critic.apply(state.critic, seen, memory), state.return_stats)

    return returns.estimate(value, reward, steps, config.gamma, config.gae_lambda, clock.warming_up)


def rescale_critic(config: Config, state: State, estimates: Estimates, clock: Clock) -> State:
    """Move the value heads' units, and rescale the heads so that their values stay as they were."""
    decay = jnp.where(clock.warming_up, 1.0, config.value_decay)
    stats = moments.fold(state.return_stats, estimates.return_stats, decay)
    return state.replace(critic=networks.preserve_values(state.critic, state.return_stats, stats), return_stats=stats)


def normalize_advantages(state: State, estimates: Estimates) -> Array:
    """Â. eps is relative to the returns, so that the reward's units never matter."""
    stats = estimates.advantage_stats
    return moments.divide(estimates.advantages - stats.mean, stats.std + 1e-6 * state.return_stats.magnitude)


def actor_loss(actor: Params, config: Config, nets: Networks, samples: Samples) -> tuple[Array, Metrics]:
    distribution = partial(nets.space.distribution, squash=config.squash_actions)
    logits = nets.actor.apply(actor, samples.observation, samples.memory, config.rollout_steps)
    now = distribution(logits)
    ratio = jnp.exp(now.log_prob(samples.action) - samples.log_prob)[:, None]
    clipped = jnp.clip(ratio, 1 - config.clip_range, 1 + config.clip_range) if config.clip_ratio else ratio
    surrogate = jnp.minimum(ratio * samples.advantages, clipped * samples.advantages).sum(axis=1)

    kl = now.kl_divergence(distribution(samples.logits))
    objective = surrogate + config.entropy_coef * now.entropy()

    clip_fraction = jnp.mean((ratio - 1) * jnp.sign(samples.advantages) > config.clip_range)
    metrics = {"kl": kl.mean(), "clip_fraction": clip_fraction}
    return -jnp.mean(samples.valid * objective), metrics


def critic_loss(critic: Params, config: Config, nets: Networks, samples: Samples) -> tuple[Array, Metrics]:
    values = nets.critic.apply(critic, samples.observation, samples.memory, config.rollout_steps)
    errors = (values - samples.targets) ** 2
    return 0.5 * jnp.mean(samples.valid * errors.sum(axis=1)), {}


def optimize(
    config: Config, nets: Networks, state: State, samples: Samples, clock: Clock, key: Array
) -> tuple[State, Metrics]:
    """Improve the policy and fit the values."""
    rate = optimizers.rate(config.learning_rate, config.anneal_learning_rate, clock.progress, state.rate_factor)
    actor_share = optimizers.actor_share(state.head_start, clock)
    losses = actor_loss, critic_loss
    step = partial(optimizers.step, losses, (config, nets), (actor_share * rate, rate), config.max_grad_norm)

    learner = (state.actor, state.critic), state.opt_states
    learner, metrics = minibatches.train(
        step, learner, samples, key, config.epochs, config.minibatches, skip=clock.warming_up
    )
    (actor, critic), opt_states = learner

    if config.final_std is not None:
        actor = policies.scheduled_std(config.final_std, state.actor, actor, clock, is_due=actor_share * rate > 0)
    is_waiting = clock.warming_up | (actor_share < 1)
    rate_factor = optimizers.next_factor(state.rate_factor, metrics["kl"], config.kl_target, is_waiting)
    state = state.replace(actor=actor, critic=critic, opt_states=opt_states, rate_factor=rate_factor)
    return state, metrics | {"learning_rate": rate}


def report(state: State, steps: Transition, estimates: Estimates, advantages: Array) -> Metrics:
    """What gdpo.py logs for each group, for the one group here."""
    one_deviation_up = state.return_stats.mean + estimates.return_stats.std
    of_heads = {
        **estimates.metrics(steps.valid),
        "advantage_abs": moments.mean(jnp.abs(advantages), steps.valid),
        "return_std": networks.value_targets(one_deviation_up, state.return_stats),
    }
    return {name: x[0] for name, x in of_heads.items()}


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    rollout_key, shuffle_key = jax.random.split(key)
    clock = budget.clock(config, env, iteration)
    nets = make_networks(config, env)
    state, steps = roll_out(config, env, nets, state, rollout_key)
    state, reward = summed_reward(config, env, state, steps)

    # One advantage for the whole reward.
    estimates = estimate_advantages(config, nets, state, reward, steps, clock)
    state = rescale_critic(config, state, estimates, clock)
    advantages = normalize_advantages(state, estimates)

    # Learn. The normaliser moves last, so that every ratio starts at 1.
    targets = networks.value_targets(estimates.returns, state.return_stats)
    samples = Samples.of(steps, state.observation_stats, advantages, targets)
    state, metrics = optimize(config, nets, state, samples, clock, shuffle_key)
    observation_stats = moments.observe(state.observation_stats, steps.observation, steps.valid, env.policy_mirror)
    state = state.replace(observation_stats=observation_stats)

    return state, stepping.episode_metrics(env, steps) | metrics | report(state, steps, estimates, advantages)


def policy(config: Config, env: EnvLike, state: State) -> Policy:
    env = as_env(env)
    nets = make_networks(config, env)
    return policies.actor_policy(nets.actor, state.actor, state.observation_stats, config.squash_actions)


def make_train(config: Config, env: EnvLike) -> Train:
    """A pure `train(key)` that gives the last state and each update's metrics. Jit it; vmap it over keys."""
    configs.require(config, Config)
    return training.train_function(config, as_env(env), init, update, check)
