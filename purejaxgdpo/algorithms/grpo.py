"""GRPO (Shao et al., arXiv 2402.03300), and the critic-free GDPO of Liu et al. (arXiv 2601.05242), `gdpo-rollout`.

A rollout group is n whole episodes from one start state. R_k is term k's return, and z the z-score inside a group:

    grpo           A = z(Σ_k w_k R_k)
    gdpo-rollout   A = Σ_k w_k z(R_k), then z-scored over the batch

Every step of an episode gets its A. With ρ = π(a|s) / π_old(a|s):

    maximise E min(ρ A, clip(ρ, 1 − ε, 1 + ε) A) − β KL(π ‖ π_ref) + c H(π)
"""

from collections.abc import Mapping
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
    minibatches,
    moments,
    networks,
    optimizers,
    policies,
    rewards,
    training,
)
from purejaxgdpo.core.contract import Metrics, Policy, Train
from purejaxgdpo.core.errors import InputError, match, match_keys
from purejaxgdpo.core.minibatches import Samples
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import Activation, Params
from purejaxgdpo.core.settings import Count, EnvCount, NonNegative, Positive, Precision, Steps, Weights
from purejaxgdpo.envs import Env, EnvLike, as_env
from purejaxgdpo.envs.rollout import episodes
from purejaxgdpo.envs.rollout.stepping import Transition, episode_metrics

__all__ = ["Config", "State", "decoupled_advantages", "grpo_advantages", "init", "make_train", "policy", "update"]

PRESETS = "grpo"  # Whose tuned settings the command line starts from. A copy of this file keeps them.


@configs.pytree
class Config:
    total_steps: Steps = 1_000_000  # Simulated steps. Each episode is simulated up to the step limit.
    num_envs: EnvCount = 64  # Episodes in a batch.
    epochs: Count = 4  # Passes over each batch.
    minibatches: Count = 4  # Gradient steps in each pass.
    learning_rate: NonNegative = 1e-3  # Adam's step size.
    anneal_learning_rate: bool = True  # Lower it linearly to 0 over the run.
    max_grad_norm: Positive = 0.5  # Clips the gradient.
    clip_range: Positive = 0.2  # ε: how far the ratio may move before its gain stops counting.
    entropy_coef: NonNegative = 0.0  # c: weight of the entropy bonus.
    hidden_sizes: tuple[Count, ...] = (64, 64)  # Layers of the actor.
    activation: Activation = "tanh"  # Their nonlinearity.
    initial_std: Positive = 1.0  # A continuous policy's first deviation; the action bounds are at ±1.
    squash_actions: bool = False  # Bring continuous actions into bounds by tanh instead of clipping.
    normalize_observations: bool = True  # Standardise them by running statistics.
    matmul_precision: Precision = "highest"  # For networks and physics. Lower is faster on GPU and TPU.
    schedules: dict[str, tuple[float, ...]] = field(default_factory=dict)  # Floats' values, spread over the run.
    planned_steps: Steps | None = None  # Where schedules and ramps end. None: total_steps. Extending a run sets it.
    reward_weights: Weights = field(default_factory=dict)  # Terms' weights, over the environment's own.
    rollout_group_size: Count = 8  # n: episodes that share a start state.
    decoupled: bool = False  # Z-score each term before the sum, with w_k = 1 by default: this is gdpo-rollout.
    divide_by_std: bool = True  # False only subtracts the rollout group's mean.
    std_eps: NonNegative = 1e-4  # Added to each deviation.
    batch_statistics: Literal["episode", "step"] = "episode"  # What counts once in gdpo-rollout's batch z-score.
    kl_coef: NonNegative = 0.01  # β: weight of the KL penalty.
    kl_reference: Literal["collecting", "frozen"] = "collecting"  # π_ref: the batch's policy, or the run's first.
    conditions: Mapping[str, str] = field(default_factory=dict)  # Term k counts only if term l reaches a threshold.
    condition_thresholds: Mapping[str, float] = field(default_factory=dict)  # By k: the least R_l. Default 1.
    condition_floors: Mapping[str, float] = field(default_factory=dict)  # By k: R_k otherwise. 0, or a cost's worst.


class State(struct.PyTreeNode):
    actor: Params
    opt_state: optax.OptState
    observation_stats: Moments | None
    reference: tuple[Params, Moments | None] | None  # A frozen π_ref, with its own normaliser.


def make_actor(config: Config, env: Env) -> networks.Actor:
    return networks.Actor(
        space=env.action_space,
        inputs=env.actor_inputs,
        hidden_sizes=config.hidden_sizes,
        activation=config.activation,
        initial_std=config.initial_std,
        stem=networks.stem(env),
    )


def check(config: Config, env: Env) -> None:
    size = config.rollout_group_size
    if size < 2:
        raise InputError("rollout_group_size must be at least 2: an episode alone has nothing to be compared with.")
    if config.num_envs // devices.count() % size:
        nearest = max(1, round(config.num_envs / size / devices.count())) * size * devices.count()
        raise InputError(f"rollout_group_size = {size} does not divide num_envs = {config.num_envs}. Try {nearest}.")
    jax.eval_shape(lambda: conditioned(config, env, jnp.zeros((1, len(env.terms)))))  # It checks each name.


def init(config: Config, env: Env, key: Array) -> State:
    actor = make_actor(config, env).init(key, jnp.zeros(env.observation_size))
    observation_stats = moments.empty(env.observation_size) if config.normalize_observations else None
    reference = (actor, observation_stats) if config.kl_reference == "frozen" else None
    return State(actor, optimizers.start(actor)[0], observation_stats, reference)


def roll_out(config: Config, env: Env, state: State, key: Array) -> Transition:
    """Whole episodes, one in each column."""

    def decide(observation: Array) -> Array:
        seen = moments.normalize_observation(observation, state.observation_stats)
        return make_actor(config, env).apply(state.actor, seen)

    return episodes.roll_out(env, decide, config.num_envs, config.squash_actions, key, config.rollout_group_size)


def conditioned(config: Config, env: Env, term_returns: Array) -> Array:
    """R_k counts only if R_l ≥ t, which stops an easy term from crowding out a hard one."""
    conditions = match_keys(config.conditions, env.terms, "reward term")
    thresholds = match_keys(config.condition_thresholds, conditions, "conditioned term")
    floors = match_keys(config.condition_floors, conditions, "conditioned term")
    earned = dict(zip(env.terms, term_returns.T, strict=True))
    lowest, _ = moments.extremes(term_returns, jnp.ones(len(term_returns), bool))
    worst = dict(zip(env.terms, jnp.minimum(lowest, 0.0), strict=True))  # With a higher floor, failing would pay.
    counted = {
        term: jnp.where(
            earned[match(gate, env.terms, "reward term")] >= thresholds.get(term, 1.0),
            earned[term],
            floors.get(term, worst[term]),
        )
        for term, gate in conditions.items()
    }
    return jnp.stack(list((earned | counted).values()), axis=-1)


def z_score(x: Array, valid: Array, divide: bool, eps: float) -> Array:
    """Along axis 1, over the valid episodes, with the sample deviation."""
    valid = jnp.expand_dims(valid, range(2, x.ndim))
    count = valid.sum(axis=1, keepdims=True)
    for _ in range(2):  # The second pass removes the first one's rounding, so equal returns give exactly 0.
        x = valid * (x - moments.divide(jnp.sum(valid * x, axis=1, keepdims=True), count))
    std = jnp.sqrt(jnp.sum(x**2, axis=1, keepdims=True) / jnp.maximum(count - 1, 1))
    return moments.divide(x, std + eps) if divide else x


def grpo_advantages(term_returns: Array, weights: Array, valid: Array, divide: bool = True, eps: float = 0.0) -> Array:
    """z(Σ_k w_k R_k), from returns of shape [rollout groups, n, K]."""
    return z_score(rewards.weighted_sum(term_returns, weights), valid, divide, eps)


def decoupled_advantages(
    term_returns: Array, weights: Array, valid: Array, divide: bool = True, eps: float = 0.0
) -> Array:
    """Σ_k w_k z(R_k), before the batch step."""
    return rewards.weighted_sum(z_score(term_returns, valid, divide, eps), weights)


def over_batch(config: Config, advantages: Array, steps: Transition) -> Array:
    """Z-score again, so that the step size doesn't grow with the number of terms."""
    counted = steps.valid if config.batch_statistics == "step" else steps.valid[:1]
    statistics = moments.measure(jnp.broadcast_to(advantages, counted.shape), counted)
    count = devices.mean(counted.sum(dtype=jnp.float32)) * devices.count()
    std = statistics.std * jnp.sqrt(count / jnp.maximum(count - 1, 1))
    return moments.divide(advantages - statistics.mean, std + config.std_eps)


def episode_advantages(config: Config, env: Env, steps: Transition) -> Array:
    """[N]: one for each episode."""
    size = config.rollout_group_size
    term_returns = conditioned(config, env, steps.rewards.sum(axis=0)).reshape(-1, size, len(env.terms))
    alike = rewards.without(dict.fromkeys(env.terms, 1.0), env.remainder_term)
    weights = rewards.term_weights(alike if config.decoupled else env.reward_weights, config.reward_weights)
    method = decoupled_advantages if config.decoupled else grpo_advantages
    valid = steps.valid[0].reshape(-1, size)
    advantages = method(term_returns, weights, valid, config.divide_by_std, config.std_eps).ravel()
    return over_batch(config, advantages, steps) if config.decoupled else advantages


def actor_loss(actor: Params, config: Config, env: Env, samples: Samples) -> tuple[Array, Metrics]:
    distribution = env.action_space.distribution
    now = distribution(make_actor(config, env).apply(actor, samples.observation), config.squash_actions)
    ratio = jnp.exp(now.log_prob(samples.action) - samples.log_prob)
    clipped = jnp.clip(ratio, 1 - config.clip_range, 1 + config.clip_range)
    surrogate = jnp.minimum(ratio * samples.advantages, clipped * samples.advantages)
    kl = now.kl_divergence(distribution(samples.logits))
    reference_kl = kl if samples.reference_logits is None else now.kl_divergence(distribution(samples.reference_logits))
    objective = surrogate - config.kl_coef * reference_kl + config.entropy_coef * now.entropy()
    loss = -jnp.mean(samples.valid * objective)
    is_clipped = (ratio - 1) * jnp.sign(samples.advantages) > config.clip_range
    per_step = {"kl": kl, "reference_kl": reference_kl, "clip_fraction": is_clipped}
    return loss, {name: jnp.mean(samples.valid * values) for name, values in per_step.items()}


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    rollout_key, shuffle_key = jax.random.split(key)
    steps = roll_out(config, env, state, rollout_key)
    advantages = episode_advantages(config, env, steps)

    # Improve the policy. Steps after an episode's end have no weight, and the mean weight is 1.
    reference = policies.reference_logits(make_actor(config, env), state.reference, steps.observation)
    step_advantages = jnp.broadcast_to(advantages, steps.valid.shape)
    samples = Samples.of(steps, state.observation_stats, step_advantages, reference=reference)
    samples = samples._replace(valid=moments.divide(steps.valid, devices.mean(steps.valid.mean())))
    clock = budget.clock(config, env, iteration)
    rate = optimizers.rate(config.learning_rate, config.anneal_learning_rate, clock.progress)
    step = partial(optimizers.step, (actor_loss,), (config, env), rate, config.max_grad_norm)
    learner = (state.actor,), (state.opt_state,)
    learner, losses = minibatches.train(step, learner, samples, shuffle_key, config.epochs, config.minibatches)
    (actor,), (opt_state,) = learner
    # The normaliser moves last, so that every ratio starts at 1.
    observation_stats = moments.observe(state.observation_stats, steps.observation, steps.valid, env.policy_mirror)

    is_tied = jnp.ptp(advantages.reshape(-1, config.rollout_group_size), axis=1) == 0
    metrics = episode_metrics(env, steps) | losses | {"learning_rate": rate}
    metrics["advantage_abs"] = moments.mean(jnp.abs(advantages), steps.valid[0])
    metrics["tied_groups"] = devices.mean(is_tied.mean())
    return State(actor, opt_state, observation_stats, state.reference), metrics


def policy(config: Config, env: EnvLike, state: State) -> Policy:
    env = as_env(env)
    return policies.actor_policy(make_actor(config, env), state.actor, state.observation_stats, config.squash_actions)


def make_train(config: Config, env: EnvLike) -> Train:
    """A pure `train(key)` that gives the last state and each update's metrics. Jit it; vmap it over keys."""
    configs.require(config, Config)
    return training.train_function(config, as_env(env), init, update, check)
