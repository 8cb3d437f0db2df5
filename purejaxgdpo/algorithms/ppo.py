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
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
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
from purejaxgdpo.core.networks import Activation, Params
from purejaxgdpo.core.returns import Estimates
from purejaxgdpo.core.settings import Count, EnvCount, Fraction, NonNegative, Positive, Precision, Steps, Weights
from purejaxgdpo.envs import Env
from purejaxgdpo.envs.rollout import batch, stepping
from purejaxgdpo.envs.rollout.stepping import Transition
from purejaxgdpo.rules import head_start, term_scalings

__all__ = ["Config", "State", "init", "make_train", "policy", "update"]

PRESETS = "ppo"  # Whose tuned settings the command line starts from. A copy of this file keeps them.
SCALINGS = {"none": term_scalings.unscaled, "z_score": term_scalings.z_score, "min_max": term_scalings.min_max}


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
    state_dependent_std: bool = False  # Let the deviation follow the observation.
    squash_actions: bool = False  # Bring continuous actions into bounds by tanh instead of clipping.
    normalize_observations: bool = True  # Standardise them by running statistics.
    warmup_steps: Steps | None = None  # Steps that only set statistics. None: 256 rollouts, within 5% of the run.
    matmul_precision: Precision = "highest"  # For networks and physics. Lower is faster on GPU and TPU.
    schedules: dict[str, tuple[float, ...]] = field(default_factory=dict)  # Floats' values, spread over the run.
    planned_steps: Steps | None = None  # Where schedules and ramps end. None: total_steps. Extending a run sets it.
    reward_weights: Weights = field(default_factory=dict)  # Terms' weights, over the environment's own.
    reward_normalization: Literal[*SCALINGS] = "none"  # Scales each term before the sum.
    clip_ratio: bool = True  # False leaves the importance-sampled surrogate, E ρ Â.
    value_decay: Fraction = 0.99  # Weight of the past in the statistics that normalise the returns.


class State(NamedTuple):
    actor: Params
    critic: Params
    opt_states: tuple[Any, ...]
    rate_factor: Array | None  # What the KL target has made of the learning rate.
    observation_stats: Moments | None
    return_stats: Moments  # The units of each value head.
    envs: batch.Batch
    memory: networks.Memory | None  # A row for each environment.
    rules: dict[str, Any]  # Each rule's state.


def make_networks(config: Config, env: Env) -> tuple[Any, Any]:
    """The actor and the critic. Another architecture goes here."""
    heads = 1
    stem = networks.stem(env, config.encoder, config.memory, config.memory_size)
    layers = config.hidden_sizes, config.activation, config.initial_std
    actor = networks.Actor(env.action_space, env.actor_inputs, *layers, stem, config.state_dependent_std)
    return actor, networks.Critic(heads, config.critic_sizes or config.hidden_sizes, config.activation, stem)


def init(config: Config, env: Env, key: Array) -> State:
    actor_key, critic_key, env_key = jax.random.split(key, 3)
    actor_network, critic_network = make_networks(config, env)
    actor = actor_network.init(actor_key, jnp.zeros(env.observation_size))
    critic = critic_network.init(critic_key, jnp.zeros(env.observation_size))
    observation_stats = moments.empty(env.observation_size) if config.normalize_observations else None
    envs, heads = batch.start(env, env_key, config.num_envs), critic_network.heads
    return State(
        actor=actor,
        critic=critic,
        opt_states=optimizers.start(actor, critic),
        rate_factor=optimizers.first_factor(config.kl_target),
        observation_stats=observation_stats,
        return_stats=moments.empty(heads),
        envs=envs,
        memory=actor_network.stem.fresh_memory(len(envs.observation)),
        rules=head_start.none() | {"scaling": SCALINGS[config.reward_normalization]().init(len(env.terms))},
    )


def roll_out(config: Config, env: Env, state: State, key: Array) -> tuple[State, Transition]:
    actor, critic = make_networks(config, env)

    def decide(observation: Array, memory: Any) -> tuple[Array, Any]:
        seen = moments.normalize_observation(observation, state.observation_stats)
        next_memory = networks.remember((actor, critic), (state.actor, state.critic), seen, memory)
        return actor.apply(state.actor, seen, memory), next_memory

    length, squash = config.rollout_steps, config.squash_actions
    envs, memory, steps = batch.roll_out(env, state.envs, state.memory, decide, length, squash, key)
    return state._replace(envs=envs, memory=memory), steps


def estimate(config: Config, env: Env, state: State, steps: Transition, clock: Clock) -> tuple[State, Estimates]:
    """A, for the weighted sum of the terms."""
    remainder = None if config.reward_normalization == "none" else env.remainder_term
    weights = rewards.term_weights(rewards.without(env.reward_weights, remainder), config.reward_weights)
    terms, scaling = SCALINGS[config.reward_normalization]().update(state.rules["scaling"], steps.rewards, steps.valid)
    reward = rewards.weighted_sum(terms, weights[:, None])

    def value(observation: Array, memory: Any) -> Array:
        seen = moments.normalize_observation(observation, state.observation_stats)
        return networks.denormalize(make_networks(config, env)[1].apply(state.critic, seen, memory), state.return_stats)

    estimates = returns.estimate(value, reward, steps, config.gamma, config.gae_lambda, clock.warming_up)
    return state._replace(rules=state.rules | {"scaling": scaling}), estimates


def rescale_critic(state: State, estimates: Estimates, clock: Clock, value_decay: Any) -> State:
    """Move the value heads' units, and rescale the heads so that their values stay as they were."""
    stats = moments.fold(state.return_stats, estimates.return_stats, jnp.where(clock.warming_up, 1.0, value_decay))
    return state._replace(critic=networks.preserve_values(state.critic, state.return_stats, stats), return_stats=stats)


def normalize(state: State, estimates: Estimates) -> Array:
    """Â. eps is relative to the returns, so that the reward's units never matter."""
    stats = estimates.advantage_stats
    return moments.divide(estimates.advantages - stats.mean, stats.std + 1e-6 * state.return_stats.magnitude)


def actor_loss(actor: Params, config: Config, env: Env, samples: Samples) -> tuple[Array, Metrics]:
    distribution = partial(env.action_space.distribution, squash=config.squash_actions)
    logits = make_networks(config, env)[0].apply(actor, samples.observation, samples.memory, config.rollout_steps)
    now = distribution(logits)
    ratio = jnp.exp(now.log_prob(samples.action) - samples.log_prob)[:, None]
    clipped = jnp.clip(ratio, 1 - config.clip_range, 1 + config.clip_range) if config.clip_ratio else ratio
    surrogate = jnp.minimum(ratio * samples.advantages, clipped * samples.advantages).sum(axis=1)
    kl = now.kl_divergence(distribution(samples.logits))
    loss = -jnp.mean(samples.valid * (surrogate + config.entropy_coef * now.entropy()))
    clip_fraction = jnp.mean((ratio - 1) * jnp.sign(samples.advantages) > config.clip_range, axis=0)
    return loss, {"kl": kl.mean(), "clip_fraction": clip_fraction}


def critic_loss(critic: Params, config: Config, env: Env, samples: Samples) -> tuple[Array, Metrics]:
    values = make_networks(config, env)[1].apply(critic, samples.observation, samples.memory, config.rollout_steps)
    errors = (values - samples.targets) ** 2
    return 0.5 * jnp.mean(samples.valid * jnp.sum(errors, axis=1)), {}


def learn(
    config: Config, env: Env, state: State, steps: Transition, samples: Samples, clock: Clock, key: Array
) -> tuple[State, Metrics]:
    """Improve the policy and fit the values."""
    rate = optimizers.rate(config.learning_rate, config.anneal_learning_rate, clock.progress, state.rate_factor)
    share = head_start.actor_share(state.rules, clock)  # 1, unless a new critic must catch up with a trained policy.
    step = partial(
        optimizers.step, (actor_loss, critic_loss), (config, env), (share * rate, rate), config.max_grad_norm
    )
    learner, passes = ((state.actor, state.critic), state.opt_states), (config.epochs, config.minibatches)
    ((actor, critic), opt_states), losses = minibatches.train(step, learner, samples, key, *passes, clock.warming_up)
    factor = optimizers.next_factor(state.rate_factor, losses["kl"], config.kl_target, clock.warming_up | (share < 1))
    # Last, so that every ρ began at 1.
    seen = moments.observe(state.observation_stats, steps.observation, steps.valid, env.policy_mirror)
    state = state._replace(actor=actor, critic=critic, opt_states=opt_states, rate_factor=factor)
    return state._replace(observation_stats=seen), losses | {"learning_rate": rate}


def report(env: Env, steps: Transition, estimates: Estimates, losses: Metrics) -> Metrics:
    of_head = estimates.metrics(steps.valid) | {"clip_fraction": losses.pop("clip_fraction")}
    return stepping.episode_metrics(env, steps) | losses | {name: x[0] for name, x in of_head.items()}


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    rollout_key, shuffle_key = jax.random.split(key)
    clock = budget.clock(config, env, iteration)
    state, steps = roll_out(config, env, state, rollout_key)
    state, estimates = estimate(config, env, state, steps, clock)
    state = rescale_critic(state, estimates, clock, config.value_decay)
    targets = networks.value_targets(estimates.returns, state.return_stats)
    samples = Samples.of(steps, state.observation_stats, normalize(state, estimates), targets)
    state, losses = learn(config, env, state, steps, samples, clock, shuffle_key)
    return state, report(env, steps, estimates, losses)


def policy(config: Config, env: Env, state: State) -> Policy:
    actor, _ = make_networks(config, env)
    return policies.actor_policy(actor, state.actor, state.observation_stats, config.squash_actions)


def make_train(config: Config, env: Env) -> Train:
    """A pure `train(key)` that gives the last state and each update's metrics. Jit it; vmap it over keys."""
    return training.train_function(config, env, init, update)
