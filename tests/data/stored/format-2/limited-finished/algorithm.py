"""GDPO: PPO in which each group of reward terms has its own value head, advantage scale and clipped loss.

With ρ = π(a|s) / π_old(a|s), and for each reward group g:

    r_g = Σ_{k in g} reward_weight_k · r_k
    A_g = GAE(r_g, V_g)
    Â_g = (A_g − μ_g) / (σ_g + eps)               μ_g and σ_g are moving averages
    L_g = E min(ρ Â_g, clip(ρ, 1 − ε, 1 + ε) Â_g)

    maximise Σ_g w_g L_g − β KL(π ‖ π_ref) + c H(π)

A run starts with a warm-up, which sets every running statistic and changes no weight. A group whose reward says nothing
about the actions is silent, and has w_g = 0. The method is close to the multi-critic PPO of HoST (arXiv 2502.08378)
with the per-objective clip of GCR-PPO (arXiv 2509.14816). The critic-free method of the same name is in grpo.py.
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
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import Activation, Params
from purejaxgdpo.core.returns import gae
from purejaxgdpo.core.settings import Count, EnvCount, Fraction, NonNegative, Positive, Precision, Steps, Weights
from purejaxgdpo.envs import Env, batch, limits, stepping
from purejaxgdpo.envs.stepping import Transition
from purejaxgdpo.rules import Pass, Rule, drift, learning_rates, multipliers, normalizations, silence, weightings

__all__ = ["Config", "State", "check", "init", "make_train", "policy", "reestimate", "update"]

PRESETS = "gdpo"  # Whose tuned settings the command line starts from. A copy of this file keeps them.

# The optional rules. The first of each table changes nothing, and a new rule is one more line.
NORMALIZATIONS = {"per_group": normalizations.per_group, "shared": normalizations.shared, "none": normalizations.raw}
WEIGHTINGS = {
    "fixed": lambda c, groups: weightings.fixed(),
    "auto": lambda c, groups: weightings.auto(),
    "adaptive": lambda c, groups: weightings.adaptive(c.temperature, c.ema_decay),
    "constrained": lambda c, groups: weightings.constrained(groups, c.primary, c.group_weights, c.bounds, c.dual_rate),
}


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
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)  # Each group's terms. Empty: one each.
    group_weights: Weights = field(default_factory=dict)  # w_g; 1 for a group that is not named.
    at_most: dict[str, float] = field(default_factory=dict)  # Limits on a raw term's or a metric's mean per step.
    at_least: dict[str, float] = field(default_factory=dict)  # The same, from below.
    ema_decay: Fraction = 0.99  # Weight of the past in μ_g and σ_g. 0 is plain batch normalisation.
    kl_coef: NonNegative = 0.01  # β: weight of the KL penalty.
    kl_reference: Literal["collecting", "frozen"] = "collecting"  # π_ref: the batch's policy, or the run's first.
    normalization: Literal[*NORMALIZATIONS] = "per_group"  # What divides each group's advantage.
    fold_after_update: bool = False  # Normalise a batch by the statistics from before it.
    combination: Literal["clip_then_sum", "sum_then_clip"] = "clip_then_sum"  # A clip per group, or one for all.
    weighting: Literal[*WEIGHTINGS] = "fixed"  # How w_g is set. With no weights given, commands use auto.
    temperature: Positive = 0.5  # Adaptive: the lower, the more a weak group is strengthened.
    primary: str | None = None  # Constrained: the group to maximise. The others' group_weights are their first λ_g.
    bounds: dict[str, float] = field(default_factory=dict)  # Constrained: least episode returns. Others keep λ_g.
    dual_rate: NonNegative = 0.05  # Constrained: step size of λ_g.
    silence_updates: Count = 20  # A group falls silent after this many updates without a signal.
    mute_silent_groups: bool = True  # False lets their critic error act, which explores where no goal has been found.
    drift_ratio: Positive | None = 3.0  # Re-estimate when a batch's deviation is off by this factor. None: never.
    reestimate: bool = False  # When starting from another run's weights, drop its reward statistics.


class State(NamedTuple):
    actor: Params
    critic: Params
    opt_states: tuple[optax.OptState, optax.OptState]
    observation_stats: Moments | None
    return_stats: Moments  # The units of each value head.
    advantage_stats: Moments  # μ_g and σ_g.
    reference: tuple[Params, Moments | None] | None  # A frozen π_ref, with its own normaliser.
    rules: dict[str, Any]  # Each rule's state.
    envs: batch.Batch
    memory: networks.Memory | None = None  # A row for each environment.
    rate_factor: Array | None = None  # What the KL target has made of the learning rate.


class Samples(NamedTuple):
    observation: Array  # Normalised.
    action: Array
    logits: Array  # Of the collecting policy.
    log_prob: Array
    reference_logits: Array | None
    advantages: Array  # A column for each value head. Each is clipped alone.
    targets: Array  # The returns, in the value heads' units.
    valid: Array
    memory: networks.Memory | None = None


def make_groups(config: Config, env: Env) -> rewards.RewardGroups:
    limit_heads = [limit.head for limit in limits.resolve(env, config.at_most, config.at_least)]
    return rewards.partition(env.terms, config.groups, env.remainder_term).plus(limit_heads)


def make_networks(config: Config, env: Env) -> tuple[Any, Any]:
    """The actor and the critic. Another architecture goes here."""
    heads = len(make_groups(config, env).names)
    stem = networks.stem(env, config.encoder, config.memory, config.memory_size)
    layers = config.hidden_sizes, config.activation, config.initial_std
    critic = networks.Critic(heads, config.critic_sizes or config.hidden_sizes, config.activation, stem=stem)
    options: Any = {"stem": stem, "state_dependent_std": config.state_dependent_std}
    return networks.Actor(env.action_space, env.actor_inputs, *layers, **options), critic


def make_optimizer(config: Config, learning_rate: Any) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(config.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.adam(learning_rate, eps=1e-5)))


def make_rules(config: Config, env: Env) -> dict[str, Rule]:
    weighting = WEIGHTINGS[config.weighting](config, make_groups(config, env))
    return {
        "silence": silence.after_quiet_updates(config.silence_updates, config.mute_silent_groups),
        "drift": drift.beyond_ratio(config.drift_ratio),
        "normalization": NORMALIZATIONS[config.normalization](),
        "weighting": multipliers.holding(limits.resolve(env, config.at_most, config.at_least), weighting),
    }


def check(config: Config, env: Env) -> None:
    make_groups(config, env).vector(config.group_weights, 1.0)  # It checks each name,
    make_rules(config, env)  # and each rule its settings.
    if config.weighting != "constrained" and (config.primary is not None or config.bounds):
        raise InputError("primary and bounds take effect only with weighting = 'constrained'. Set that too.")
    if config.normalization != "per_group" and (config.weighting == "auto" or config.at_most or config.at_least):
        raise InputError("weighting = 'auto', at_most and at_least need normalization = 'per_group'.")
    if config.kl_reference == "frozen" and config.memory != "none":
        raise InputError("kl_reference = 'frozen' needs memory = 'none', since the reference keeps no memory.")


def reestimate(state: State, which: Any = True) -> State:
    """Have the next batch replace the reward statistics of all groups, or of those marked in `which`."""
    return_stats, advantage_stats = (moments.forget(x, which) for x in (state.return_stats, state.advantage_stats))
    return state._replace(return_stats=return_stats, advantage_stats=advantage_stats)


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
        advantage_stats=moments.empty(critic_network.heads),
        reference=(actor, observation_stats) if config.kl_reference == "frozen" else None,
        rules={name: rule.init(critic_network.heads) for name, rule in make_rules(config, env).items()},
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
    if config.combination == "sum_then_clip":
        advantages = advantages.sum(axis=1, keepdims=True)
    clipped = jnp.clip(ratio, 1 - config.clip_range, 1 + config.clip_range)
    surrogate = jnp.minimum(ratio * advantages, clipped * advantages).sum(axis=1)
    metrics = {"clip_fraction": jnp.mean((ratio - 1) * jnp.sign(samples.advantages) > config.clip_range, axis=0)}
    kl = now.kl_divergence(distribution(samples.logits))
    reference_kl = kl if samples.reference_logits is None else now.kl_divergence(distribution(samples.reference_logits))
    surrogate -= config.kl_coef * reference_kl
    metrics["reference_kl"] = reference_kl.mean()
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
    term_weights = rewards.term_weights(env.reward_weights, config.reward_weights)

    # Collect a batch.
    state, logits, actions, steps = rollout(config, env, state, rollout_key)
    groups, limited = make_groups(config, env), limits.resolve(env, config.at_most, config.at_least)
    reward = groups.rewards(steps.rewards, term_weights)
    reward, levels = limits.measure(env, limited, steps, reward, state.return_stats.mean, config.gamma)
    hearing = rules.apply("silence", reward, steps.terminated, steps.valid)

    # Estimate the advantages, for each value head alone.
    raw_advantages, raw_returns = estimate(config, env, state, reward, steps, warming_up)
    batch_advantages, batch_returns = (moments.measure(x, steps.valid) for x in (raw_advantages, raw_returns))
    stale = rules.apply("drift", state.advantage_stats, batch_advantages, hearing.heard) & ~warming_up
    state = reestimate(state, stale | (config.reestimate & (iteration == 0)))

    # Move the value heads' units, and rescale the heads so that their values stay as they were.
    return_stats = moments.fold(state.return_stats, batch_returns, jnp.where(warming_up, 1.0, config.value_decay))
    critic = networks.preserve_values(state.critic, state.return_stats, return_stats)
    state = state._replace(critic=critic, return_stats=return_stats)

    # Normalise the advantages. eps is relative to the returns, so that the reward's units never matter.
    before = state.advantage_stats
    folded = moments.fold(before, batch_advantages, jnp.where(warming_up, 1.0, config.ema_decay))
    state = state._replace(advantage_stats=moments.select(hearing.sets_scale, folded, before))
    stats = moments.select(config.fold_after_update & (before.weight > 0), before, state.advantage_stats)
    center = batch_advantages.mean if config.weighting == "auto" else stats.mean  # μ_g lags a growing reward.
    scale = stats.std + 1e-6 * return_stats.magnitude
    center, scale = rules.apply("normalization", center, scale * hearing.speaking)
    advantages = moments.divide(raw_advantages - center, scale)

    # Weigh the groups. No w_g is negative, so the clipped loss of w_g Â_g is w_g L_g.
    evidence = weightings.Evidence(
        speaking=hearing.speaking,
        fresh=before.weight == 0,
        scale=scale,
        strength=moments.mean(jnp.abs(advantages), steps.valid),
        episode_return=groups.rewards(stepping.episode_terms(steps), term_weights),
        progress=budget.planned_progress(config, env, iteration),
        deviation=moments.divide(batch_advantages.std, scale),
        pays=moments.mean(reward > 0, steps.valid) > 0,
        levels=levels,
    )
    weights = rules.apply("weighting", groups.vector(config.group_weights, 1.0) * hearing.speaking, evidence)
    advantages = weights * advantages

    # Improve the policy and fit the values.
    collecting = env.action_space.distribution(logits)
    samples = Samples(
        observation=moments.normalize_observation(steps.observation, state.observation_stats),
        action=actions,
        logits=logits,
        log_prob=collecting.log_prob(actions),
        reference_logits=policies.reference_logits(make_networks(config, env)[0], state.reference, steps.observation),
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
        "advantage_abs": evidence.strength,
        "advantage_std": evidence.deviation,
        "return_std": networks.value_targets(return_stats.mean + batch_returns.std, return_stats),
        "mu": stats.mean,
        "sigma": stats.std,
        "weight": weights,
        "silent": 1.0 - hearing.speaking,
        "reestimated": 1.0 * stale,
    }
    overall = {"entropy": moments.mean(collecting.entropy(), steps.valid), "learning_rate": learning_rate}
    overall |= stepping.episode_metrics(env, steps) | losses
    return state._replace(rules=rules.states), overall | groups.label(per_head)


def policy(config: Config, env: Env, state: State) -> Policy:
    actor, _ = make_networks(config, env)
    return policies.actor_policy(actor, state.actor, state.observation_stats, config.squash_actions)


def make_train(config: Config, env: Env) -> Train:
    """A pure `train(key)` that gives the last state and each update's metrics. Jit it; vmap it over keys."""
    return training.train_function(config, env, init, update, check)
