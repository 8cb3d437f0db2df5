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
import optax
from jax import Array

from purejaxgdpo.core import budget, configs, devices, minibatches, moments, networks, policies, rewards, training
from purejaxgdpo.core.contract import Metrics, Policy, Train
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import Activation, Params
from purejaxgdpo.core.returns import gae
from purejaxgdpo.core.settings import Count, EnvCount, Fraction, NonNegative, Positive, Precision, Steps, Weights
from purejaxgdpo.envs import Env
from purejaxgdpo.envs.rollout import batch, stepping
from purejaxgdpo.envs.rollout.stepping import Transition
from purejaxgdpo.rules import Pass, Rule, learning_rates, term_scalings

__all__ = ["Config", "State", "init", "make_train", "policy", "update"]

PRESETS = "ppo"  # Whose tuned settings the command line starts from. A copy of this file keeps them.

# The optional rules. The first changes nothing, and a new rule is one more line.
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
    value_decay: Fraction = 0.99  # Weight of the past in the statistics that normalise the returns.
    warmup_steps: Steps | None = None  # Steps that only set statistics. None: 256 rollouts, within 5% of the run.
    matmul_precision: Precision = "highest"  # For networks and physics. Lower is faster on GPU and TPU.
    schedules: dict[str, tuple[float, ...]] = field(default_factory=dict)  # Floats' values, spread over the run.
    planned_steps: Steps | None = None  # Where schedules and ramps end. None: total_steps. Extending a run sets it.
    reward_weights: Weights = field(default_factory=dict)  # Terms' weights, over the environment's own.
    reward_normalization: Literal[*SCALINGS] = "none"  # Scales each term before the sum.
    clip_ratio: bool = True  # False leaves the importance-sampled surrogate, E ρ Â.


class State(NamedTuple):
    actor: Params
    critic: Params
    opt_states: tuple[optax.OptState, optax.OptState]
    observation_stats: Moments | None
    return_stats: Moments  # The units of each value head.
    rules: dict[str, Any]  # Each rule's state.
    envs: batch.Batch
    memory: networks.Memory | None = None  # A row for each environment.
    rate_factor: Array | None = None  # What the KL target has made of the learning rate.


class Samples(NamedTuple):
    observation: Array  # Normalised.
    action: Array
    logits: Array  # Of the collecting policy.
    log_prob: Array
    advantages: Array  # A column for each value head. Each is clipped alone.
    targets: Array  # The returns, in the value heads' units.
    valid: Array
    memory: networks.Memory | None = None


def make_networks(config: Config, env: Env) -> tuple[Any, Any]:
    """The actor and the critic. Another architecture goes here."""
    heads = 1
    stem = networks.stem(env, config.encoder, config.memory, config.memory_size)
    layers = config.hidden_sizes, config.activation, config.initial_std
    critic = networks.Critic(heads, config.critic_sizes or config.hidden_sizes, config.activation, stem=stem)
    options: Any = {"stem": stem, "state_dependent_std": config.state_dependent_std}
    return networks.Actor(env.action_space, env.actor_inputs, *layers, **options), critic


def make_optimizer(config: Config, learning_rate: Any) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(config.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.adam(learning_rate, eps=1e-5)))


def make_rules(config: Config, env: Env) -> dict[str, Rule]:
    return {"scaling": SCALINGS[config.reward_normalization]()}


def init(config: Config, env: Env, key: Array) -> State:
    actor_key, critic_key, env_key = jax.random.split(key, 3)
    actor_network, critic_network = make_networks(config, env)
    actor = actor_network.init(actor_key, jnp.zeros(env.observation_size))
    critic = critic_network.init(critic_key, jnp.zeros(env.observation_size))
    observation_stats = moments.empty(env.observation_size) if config.normalize_observations else None
    envs = batch.start(env, env_key, config.num_envs)
    return State(
        actor=actor,
        critic=critic,
        opt_states=(make_optimizer(config, 0.0).init(actor), make_optimizer(config, 0.0).init(critic)),
        observation_stats=observation_stats,
        return_stats=moments.empty(critic_network.heads),
        rules={name: rule.init(len(env.terms)) for name, rule in make_rules(config, env).items()},
        envs=envs,
        memory=actor_network.stem.fresh_memory(len(envs.observation)),
        rate_factor=learning_rates.first_factor(config.kl_target),
    )


def rollout(config: Config, env: Env, state: State, key: Array) -> tuple[State, Array, Array, Transition]:
    """The policy's logits, its actions and their transitions, all [T, N, ...], with every reward term kept."""
    noise_key, env_key = jax.random.split(key)
    space, (actor, critic) = env.action_space, make_networks(config, env)

    def act(memory: Any, observation: Array, noise: Array) -> tuple[Any, Array, tuple[Array, Array]]:
        seen = moments.normalize_observation(observation, state.observation_stats)
        logits = actor.apply(state.actor, seen, memory)
        action = space.sample(logits, noise)
        memory = networks.remember((actor, critic), (state.actor, state.critic), seen, memory)
        return memory, space.to_env(action, config.squash_actions), (logits, action)

    noise = space.noise(noise_key, config.rollout_steps, len(state.envs.observation))
    envs, memory, records, steps = batch.collect_with_memory(env, state.envs, state.memory, None, act, noise, env_key)
    return state._replace(envs=envs, memory=memory), records[0], records[1], steps


def estimate(
    config: Config, env: Env, state: State, reward: Array, steps: Transition, warming_up: Array
) -> tuple[Array, Array]:
    """The advantages and the returns of each column of `reward`, in its own units."""
    _, critic = make_networks(config, env)

    def value(observation: Array, memory: Any) -> Array:
        normalized = moments.normalize_observation(observation, state.observation_stats)
        return networks.denormalize(critic.apply(state.critic, normalized, memory), state.return_stats)

    values, next_values = batch.before_and_after(value, steps, with_memory=True)
    flags = {"terminated": steps.terminated, "truncated": steps.truncated, "valid": steps.valid}
    with_lambda = partial(gae, reward, values, next_values, **flags, gamma=config.gamma)
    advantages = with_lambda(gae_lambda=config.gae_lambda)
    # In the warm-up the values are still 0, so λ = 1 gives plain discounted sums.
    return advantages, values + jax.lax.cond(warming_up, lambda: with_lambda(gae_lambda=1.0), lambda: advantages)


def actor_loss(actor: Params, config: Config, env: Env, samples: Samples) -> tuple[Array, Metrics]:
    distribution = env.action_space.distribution
    now = distribution(
        make_networks(config, env)[0].apply(actor, samples.observation, samples.memory, config.rollout_steps)
    )
    ratio = jnp.exp(now.log_prob(samples.action) - samples.log_prob)[:, None]
    advantages = samples.advantages
    clipped = jnp.clip(ratio, 1 - config.clip_range, 1 + config.clip_range) if config.clip_ratio else ratio
    surrogate = jnp.minimum(ratio * advantages, clipped * advantages).sum(axis=1)
    metrics = {"clip_fraction": jnp.mean((ratio - 1) * jnp.sign(samples.advantages) > config.clip_range, axis=0)}
    kl = now.kl_divergence(distribution(samples.logits))
    loss = -jnp.mean(samples.valid * (surrogate + config.entropy_coef * now.entropy()))
    return loss, metrics | {"actor_loss": loss, "kl": kl.mean()}


def critic_loss(critic: Params, config: Config, env: Env, samples: Samples) -> Array:
    values = make_networks(config, env)[1].apply(critic, samples.observation, samples.memory, config.rollout_steps)
    return 0.5 * jnp.mean(samples.valid * jnp.sum((values - samples.targets) ** 2, axis=1))


def gradient_step(config: Config, env: Env, rate: Array, learner: Any, samples: Samples) -> tuple[Any, Metrics]:
    actor, critic, (actor_opt, critic_opt) = learner
    actor_grads, metrics = jax.grad(actor_loss, has_aux=True)(actor, config, env, samples)
    metrics["critic_loss"], critic_grads = jax.value_and_grad(critic_loss)(critic, config, env, samples)
    actor_grads, critic_grads = devices.mean((actor_grads, critic_grads))
    metrics |= {"actor_grad_norm": optax.tree.norm(actor_grads), "critic_grad_norm": optax.tree.norm(critic_grads)}
    actor_change, actor_opt = make_optimizer(config, rate).update(actor_grads, actor_opt)
    critic_change, critic_opt = make_optimizer(config, rate).update(critic_grads, critic_opt)
    return (*optax.apply_updates((actor, critic), (actor_change, critic_change)), (actor_opt, critic_opt)), metrics


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    rollout_key, shuffle_key = jax.random.split(key)
    progress = budget.progress(config, env, iteration)
    warming_up = progress < 0  # The same steps, but batches count alike and no gradient step is taken.
    rules = Pass(make_rules(config, env), state.rules)
    remainder = None if config.reward_normalization == "none" else env.remainder_term
    term_weights = rewards.term_weights(rewards.without(env.reward_weights, remainder), config.reward_weights)

    # Collect a batch.
    state, logits, actions, steps = rollout(config, env, state, rollout_key)
    reward = rewards.weighted_sum(rules.apply("scaling", steps.rewards, steps.valid), term_weights[:, None])

    # Estimate the advantages, for each value head alone.
    raw_advantages, raw_returns = estimate(config, env, state, reward, steps, warming_up)
    batch_advantages, batch_returns = (moments.measure(x, steps.valid) for x in (raw_advantages, raw_returns))

    # Move the value heads' units, and rescale the heads so that their values stay as they were.
    return_stats = moments.fold(state.return_stats, batch_returns, jnp.where(warming_up, 1.0, config.value_decay))
    critic = networks.preserve_values(state.critic, state.return_stats, return_stats)
    state = state._replace(critic=critic, return_stats=return_stats)

    # Normalise the advantages. eps is relative to the returns, so that the reward's units never matter.
    stats = batch_advantages
    center, scale = stats.mean, stats.std + 1e-6 * return_stats.magnitude
    advantages = moments.divide(raw_advantages - center, scale)

    # Improve the policy and fit the values.
    collecting = env.action_space.distribution(logits)
    samples = Samples(
        observation=moments.normalize_observation(steps.observation, state.observation_stats),
        action=actions,
        logits=logits,
        log_prob=collecting.log_prob(actions),
        advantages=advantages,
        targets=networks.value_targets(raw_returns, return_stats),
        valid=steps.valid,
        memory=steps.memory,
    )
    learning_rate = learning_rates.rate(config.learning_rate, config.anneal_learning_rate, progress, state.rate_factor)
    step = partial(gradient_step, config, env, learning_rate)
    passes: Any = {"epochs": config.epochs, "minibatches": config.minibatches, "sequences": bool(state.memory)}
    learner = state.actor, state.critic, state.opt_states
    learner, losses = minibatches.train(step, learner, samples, shuffle_key, skip=warming_up, **passes)
    rate_factor = learning_rates.next_factor(state.rate_factor, losses["kl"], config.kl_target, warming_up)
    state = state._replace(actor=learner[0], critic=learner[1], opt_states=learner[2], rate_factor=rate_factor)

    # Only now move the observation normaliser, so that the ratios above started at 1.
    state = state._replace(observation_stats=moments.observe(state.observation_stats, steps.observation, steps.valid))

    per_head = {
        "raw_advantage_abs": moments.mean(jnp.abs(raw_advantages), steps.valid),
        "clip_fraction": losses.pop("clip_fraction"),
        "explained_variance": moments.explained_variance(batch_advantages, batch_returns),
    }
    overall = {"entropy": moments.mean(collecting.entropy(), steps.valid), "learning_rate": learning_rate}
    overall |= stepping.episode_metrics(env, steps) | losses
    return state._replace(rules=rules.states), overall | {name: x[0] for name, x in per_head.items()}


def policy(config: Config, env: Env, state: State) -> Policy:
    actor, _ = make_networks(config, env)
    return policies.actor_policy(actor, state.actor, state.observation_stats, config.squash_actions)


def make_train(config: Config, env: Env) -> Train:
    """A pure `train(key)` that gives the last state and each update's metrics. Jit it; vmap it over keys."""
    return training.train_function(config, env, init, update)
