"""GDPO for a whole front: one policy that takes the trade-off between its objectives as an input.

Each episode draws a preference p, a share for each objective, which actor and critic both see. With
ρ = π(a|s, p) / π_old(a|s, p), and for each reward group g:

    A_g = GAE(r_g, V_g(s, p))
    Â_g = (A_g − mean A_g) / S_g                  S_g is the deviation of g's returns, over all preferences
    L_g = min(ρ Â_g, clip(ρ, 1 − ε, 1 + ε) Â_g)

    maximise E[Σ_g p_g L_g / Z(p)] − β KL(π ‖ π_old) + c H(π)

S_g grows with how far apart the front's ends lie in g, so equal shares ask for the middle of the front, in any units.
A limit is one more group, whose share keeps it at every preference.
Z(p) gives every preference's advantage a deviation of about 1. A group that is no objective has a fixed p_g.
"""

from dataclasses import field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxgdpo.core import (
    budget,
    configs,
    devices,
    minibatches,
    moments,
    networks,
    policies,
    preferences,
    rewards,
    training,
)
from purejaxgdpo.core.contract import Metrics, Policy, Train
from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import Activation, Params
from purejaxgdpo.core.returns import gae
from purejaxgdpo.core.settings import Count, EnvCount, Fraction, NonNegative, Positive, Precision, Steps, Weights
from purejaxgdpo.core.spaces import Box
from purejaxgdpo.envs import Env, limits
from purejaxgdpo.envs.rollout import batch, stepping
from purejaxgdpo.envs.rollout.stepping import Transition
from purejaxgdpo.rules import Rule, front_limits, gradients, learning_rates, silence

__all__ = ["Config", "State", "check", "init", "make_train", "policy", "preference_space", "update"]

PRESETS = "gdpo-front"  # Whose tuned settings the command line starts from. A copy of this file keeps them.
FIXED_SHARE = 0.5  # p_g of a group that is no objective.
DISCRETE_ENTROPY = 0.3  # A discrete policy settles on a few points of the front without it.


@configs.pytree
class Config:
    total_steps: Steps = 3_000_000  # Environment steps in the run, warm-up included.
    num_envs: EnvCount = 128  # Environments stepped side by side, each with its own preference.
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
    entropy_coef: NonNegative | None = None  # c at first; it fades. None: 0.3 for discrete actions, and otherwise 0.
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
    value_decay: Fraction = 0.99  # Weight of the past in the returns' statistics, and so in S_g.
    warmup_steps: Steps | None = None  # Steps that only set statistics. None: 256 rollouts, within 5% of the run.
    matmul_precision: Precision = "highest"  # For networks and physics. Lower is faster on GPU and TPU.
    schedules: dict[str, tuple[float, ...]] = field(default_factory=dict)  # Floats' values, spread over the run.
    planned_steps: Steps | None = None  # Where schedules and ramps end. None: total_steps. Extending a run sets it.
    reward_weights: Weights = field(default_factory=dict)  # Terms' weights, over the environment's own.
    objectives: tuple[str, ...] = ()  # Two to six groups or terms. Empty: each group, or else each term.
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)  # Each group's terms. The others are `rest`.
    group_weights: Weights = field(default_factory=dict)  # p_g of a group that is no objective; 0.5 if not named.
    at_most: dict[str, float] = field(default_factory=dict)  # Limits on a mean per step, at every preference.
    at_least: dict[str, float] = field(default_factory=dict)  # The same, from below.
    corner_share: Fraction = 0.2  # Of the episodes that pursue one objective alone.
    concentration: Positive = 1.0  # At 1 the others draw from all preferences alike; higher favours even ones.
    kl_coef: NonNegative = 0.01  # β: weight of the KL penalty.
    silence_updates: Count = 20  # A group falls silent after this many updates without a signal.


class State(NamedTuple):
    actor: Params
    critic: Params
    opt_states: tuple[optax.OptState, optax.OptState]
    observation_stats: Moments | None
    return_stats: Moments  # The units of each value head, and S_g.
    silence: silence.SilenceState
    preferences: Array  # Of each environment's episode; zeros until its first step.
    envs: batch.Batch
    memory: networks.Memory | None = None  # A row for each environment.
    rate_factor: Array | None = None  # What the KL target has made of the learning rate.
    holding: tuple[gradients.GramState, front_limits.RegionsState] | None = None  # With limits.


class Samples(NamedTuple):
    inputs: Array  # The preference and the observation, as the networks take them.
    action: Array
    logits: Array  # Of the collecting policy.
    log_prob: Array
    advantages: Array  # p_g Â_g / Z(p): a column for each value head. Each is clipped alone.
    targets: Array  # The returns, in the value heads' units.
    valid: Array
    memory: networks.Memory | None = None


def preference_space(config: Config, env: Env) -> preferences.Space:
    space = preferences.space(env.terms, config.groups, config.objectives, env.remainder_term)
    return space._replace(groups=space.groups.plus([limit.head for limit in limited(config, env)]))


def limited(config: Config, env: Env) -> Any:
    return limits.resolve(env, config.at_most, config.at_least)


def limit_rules(config: Config, env: Env) -> tuple[Rule, Rule]:
    objectives = len(preference_space(config, env).objectives)
    return gradients.averaged_gram(), front_limits.by_region(limited(config, env), objectives)


def make_networks(config: Config, env: Env) -> tuple[Any, Any]:
    """The actor's deviation follows the preference: a thrifty gait must be quiet while a fast one still explores."""
    space = preference_space(config, env)
    shares, heads = len(space.objectives), len(space.groups.names)
    stem = networks.stem(env, config.encoder, config.memory, config.memory_size, lead=shares)
    layers = config.hidden_sizes, config.activation, config.initial_std
    critic = networks.Critic(heads, config.critic_sizes or config.hidden_sizes, config.activation, stem=stem)
    deviation: Any = {"state_dependent_std": config.state_dependent_std, "std_inputs": shares}
    return networks.Actor(env.action_space, shares + env.actor_inputs, *layers, stem=stem, **deviation), critic


def make_optimizer(config: Config, learning_rate: Any) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(config.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.adam(learning_rate, eps=1e-5)))


def check(config: Config, env: Env) -> None:
    space = preference_space(config, env)
    for name in config.group_weights:
        if match(name, space.groups.names, "reward group") in space.objectives:
            raise InputError(f"{name!r} is an objective, so the preference weighs it. Take it out of group_weights.")


def init(config: Config, env: Env, key: Array) -> State:
    actor_key, critic_key, env_key = jax.random.split(key, 3)
    actor_network, critic_network = make_networks(config, env)
    actor = actor_network.init(actor_key, jnp.zeros(actor_network.std_inputs + env.observation_size))
    critic = critic_network.init(critic_key, jnp.zeros(actor_network.std_inputs + env.observation_size))
    envs = batch.start(env, env_key, config.num_envs)
    holding: Any = tuple(rule.init(critic_network.heads) for rule in limit_rules(config, env))
    return State(
        actor=actor,
        critic=critic,
        opt_states=(make_optimizer(config, 0.0).init(actor), make_optimizer(config, 0.0).init(critic)),
        observation_stats=moments.empty(env.observation_size) if config.normalize_observations else None,
        return_stats=moments.empty(critic_network.heads),
        silence=silence.after_quiet_updates(config.silence_updates).init(critic_network.heads),
        preferences=jnp.zeros((len(envs.observation), actor_network.std_inputs), jnp.float32),
        envs=envs,
        memory=actor_network.stem.fresh_memory(len(envs.observation)),
        rate_factor=learning_rates.first_factor(config.kl_target),
        holding=holding if limited(config, env) else None,
    )


def draw(config: Config, key: Array, shape: tuple[int, ...]) -> Array:
    """Preferences along the last axis. Even draws alone never ask for the very ends of the front."""
    share_key, corner_key = jax.random.split(key)
    logits = jnp.log(jax.random.exponential(share_key, shape, jnp.float32) + 1e-30) / config.concentration
    corners = jax.nn.one_hot(logits.argmax(axis=-1), shape[-1], dtype=jnp.float32)
    is_corner = jax.random.bernoulli(corner_key, config.corner_share, shape[:-1])
    return stepping.where(is_corner, corners, jax.nn.softmax(logits))


def inputs(state: State, preference: Array, observation: Array) -> Array:
    normalized = moments.normalize_observation(observation, state.observation_stats)
    return jnp.concatenate([preferences.features(preference), normalized], axis=-1)


def rollout(config: Config, env: Env, state: State, key: Array) -> tuple[State, Array, Array, Array, Transition]:
    """The preferences, the policy's logits, its actions and their transitions, all [T, N, ...]."""
    draw_key, noise_key, env_key = jax.random.split(key, 3)
    space, (actor, critic) = env.action_space, make_networks(config, env)

    def act(held: Any, observation: Array, luck: tuple[Array, Array]) -> tuple[Any, Array, Any]:
        (preference, memory), (drawn, noise) = held, luck
        preference = stepping.where(preference.any(axis=-1), preference, drawn)  # An episode's end clears it.
        seen = inputs(state, preference, observation)
        logits = actor.apply(state.actor, seen, memory)
        action = space.sample(logits, noise)
        memory = networks.remember((actor, critic), (state.actor, state.critic), seen, memory)
        return (preference, memory), space.to_env(action, config.squash_actions), (logits, action)

    shape = (config.rollout_steps, *state.preferences.shape)
    luck, held = (draw(config, draw_key, shape), space.noise(noise_key, *shape[:2])), (state.preferences, state.memory)
    envs, held, (logits, actions), steps = batch.collect_with_memory(env, state.envs, held, None, act, luck, env_key)
    preference, steps = steps.next_memory[0], steps._replace(memory=steps.memory[1], next_memory=steps.next_memory[1])
    return state._replace(envs=envs, preferences=held[0], memory=held[1]), preference, logits, actions, steps


def estimate(
    config: Config, env: Env, state: State, reward: Array, steps: Transition, warming_up: Array
) -> tuple[Array, Array]:
    """The advantages and the returns of each column of `reward`, in its own units. `steps` holds networks' inputs."""
    _, critic = make_networks(config, env)

    def value(seen: Array, memory: Any) -> Array:
        return networks.denormalize(critic.apply(state.critic, seen, memory), state.return_stats)

    values, next_values = batch.before_and_after(value, steps, with_memory=True)
    flags = {"terminated": steps.terminated, "truncated": steps.truncated, "valid": steps.valid}
    with_lambda = partial(gae, reward, values, next_values, **flags, gamma=config.gamma)
    advantages = with_lambda(gae_lambda=config.gae_lambda)
    # In the warm-up the values are still 0, so λ = 1 gives plain discounted sums.
    return advantages, values + jax.lax.cond(warming_up, lambda: with_lambda(gae_lambda=1.0), lambda: advantages)


def limit_shares(
    config: Config,
    env: Env,
    state: Any,
    shares: Array,
    scale: Array,
    samples: Samples,
    steps: Transition,
    iteration: Array,
) -> tuple[State, Array]:
    """`shares` with each limit's set, so that it pulls λ(p) times as hard as the sample's preference does."""
    (averaging, steering), bounds, space = limit_rules(config, env), limited(config, env), preference_space(config, env)
    part = jax.tree.map(gradients.sample, samples)
    features = networks.last_features(make_networks(config, env)[0], state.actor, part.inputs, part.memory)
    found = gradients.last_layer(
        part.advantages, features, env.action_space.scores(part.logits, part.action), part.valid
    )
    gram, averaged = averaging.update(state.holding[0], found, scale)

    values, known = (jnp.stack(x, axis=-1) for x in zip(*limits.quantities(env, bounds, steps), strict=True))
    clock = budget.planned_progress(config, env, iteration), budget.pace(config, env)
    multipliers, steered = steering.update(state.holding[1], shares[..., space.heads], values, known, *clock)

    shares = shares.at[..., -len(bounds) :].set(0.0)
    pulls = multipliers * jnp.linalg.norm(shares * jnp.sqrt(jnp.diag(gram)), axis=-1, keepdims=True)
    shares = shares.at[..., -len(bounds) :].set(moments.divide(pulls, jnp.sqrt(jnp.diag(gram))[-len(bounds) :]))
    return state._replace(holding=(averaged, steered)), shares


def actor_loss(actor: Params, config: Config, env: Env, samples: Samples) -> tuple[Array, Metrics]:
    distribution = env.action_space.distribution
    now = distribution(make_networks(config, env)[0].apply(actor, samples.inputs, samples.memory, config.rollout_steps))
    ratio = jnp.exp(now.log_prob(samples.action) - samples.log_prob)[:, None]
    clipped = jnp.clip(ratio, 1 - config.clip_range, 1 + config.clip_range)
    surrogate = jnp.minimum(ratio * samples.advantages, clipped * samples.advantages).sum(axis=1)
    metrics = {"clip_fraction": jnp.mean((ratio - 1) * jnp.sign(samples.advantages) > config.clip_range, axis=0)}
    kl = now.kl_divergence(distribution(samples.logits))
    loss = -jnp.mean(samples.valid * (surrogate - config.kl_coef * kl + config.entropy_coef * now.entropy()))
    return loss, metrics | {"actor_loss": loss, "kl": kl.mean()}


def critic_loss(critic: Params, config: Config, env: Env, samples: Samples) -> Array:
    values = make_networks(config, env)[1].apply(critic, samples.inputs, samples.memory, config.rollout_steps)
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
    space = preference_space(config, env)

    # Collect a batch. A step's next value is under the same preference, also where its episode was cut.
    state, preference, logits, actions, steps = rollout(config, env, state, rollout_key)
    before, after = (inputs(state, preference, x) for x in (steps.observation, steps.next_observation))
    reward = space.groups.rewards(steps.rewards, rewards.term_weights(env.reward_weights, config.reward_weights))
    reward, _ = limits.measure(env, limited(config, env), steps, reward, state.return_stats.mean, config.gamma)
    listening = silence.after_quiet_updates(config.silence_updates, is_task=space.groups.is_task)
    hearing, quiet = listening.update(state.silence, reward, steps.terminated, steps.valid)

    # Estimate the advantages, for each value head alone.
    seen = steps._replace(observation=before, next_observation=after)
    raw_advantages, raw_returns = estimate(config, env, state, reward, seen, warming_up)
    batch_advantages, batch_returns = (moments.measure(x, steps.valid) for x in (raw_advantages, raw_returns))

    # Move the value heads' units, and rescale the heads so that their values stay as they were.
    return_stats = moments.fold(state.return_stats, batch_returns, jnp.where(warming_up, 1.0, config.value_decay))
    critic = networks.preserve_values(state.critic, state.return_stats, return_stats)
    state = state._replace(critic=critic, return_stats=return_stats, silence=quiet)

    # Weigh the groups, sample by sample. No weight is negative, so the clipped loss of p_g Â_g is p_g L_g.
    fixed = space.groups.vector(config.group_weights, FIXED_SHARE)
    shares = jnp.broadcast_to(fixed, reward.shape).at[..., space.heads].set(preference)
    scale = (return_stats.std + 1e-6 * return_stats.magnitude) * hearing.speaking
    deviation = moments.divide(batch_advantages.std, scale)
    advantages = moments.divide(raw_advantages - batch_advantages.mean, scale)
    collecting = env.action_space.distribution(logits)
    targets = networks.value_targets(raw_returns, return_stats)
    log_prob = collecting.log_prob(actions)
    samples = Samples(before, actions, logits, log_prob, advantages, targets, steps.valid, steps.memory)
    if state.holding:
        state, shares = limit_shares(config, env, state, shares, scale, samples, steps, iteration)
    weights = moments.divide(shares, jnp.linalg.norm(shares * deviation, axis=-1, keepdims=True))
    samples = samples._replace(advantages=weights * advantages)

    # Improve the policy and fit the values. The entropy bonus fades, since it blurs the front.
    learning_rate = learning_rates.rate(config.learning_rate, config.anneal_learning_rate, progress, state.rate_factor)
    usual = 0.0 if isinstance(env.action_space, Box) else DISCRETE_ENTROPY
    fading = jnp.clip(1 - 1.25 * budget.planned_progress(config, env, iteration), 0, 1)
    bonus: Any = (usual if config.entropy_coef is None else config.entropy_coef) * fading
    step = partial(gradient_step, replace(config, entropy_coef=bonus), env, learning_rate)
    passes: Any = {"epochs": config.epochs, "minibatches": config.minibatches, "sequences": bool(state.memory)}
    learner = state.actor, state.critic, state.opt_states
    learner, losses = minibatches.train(step, learner, samples, shuffle_key, skip=warming_up, **passes)
    rate_factor = learning_rates.next_factor(state.rate_factor, losses["kl"], config.kl_target, warming_up)
    state = state._replace(actor=learner[0], critic=learner[1], opt_states=learner[2], rate_factor=rate_factor)

    # Only now move the observation normaliser, so that the ratios above started at 1.
    state = state._replace(observation_stats=moments.observe(state.observation_stats, steps.observation, steps.valid))

    per_head = {
        "clip_fraction": losses.pop("clip_fraction"),
        "explained_variance": moments.explained_variance(batch_advantages, batch_returns),
        "advantage_std": deviation,
        "sigma": return_stats.std,
        "weight": moments.mean(weights, steps.valid) * hearing.speaking,
        "silent": 1.0 - hearing.speaking,
    }
    overall = {"entropy": moments.mean(collecting.entropy(), steps.valid), "learning_rate": learning_rate}
    overall |= stepping.episode_metrics(env, steps) | losses
    return state, overall | space.groups.label(per_head)


def policy(config: Config, env: Env, state: State, preference: Array | None = None) -> Policy:
    """`preference` has a share for each of `preference_space(config, env).objectives`. None gives equal ones."""
    actor, _ = make_networks(config, env)
    shares = jnp.asarray(preference_space(config, env).vector(None) if preference is None else preference)
    return policies.through(actor, state.actor, partial(inputs, state, shares), config.squash_actions)


def make_train(config: Config, env: Env) -> Train:
    """A pure `train(key)` that gives the last state and each update's metrics. Jit it; vmap it over keys."""
    return training.train_function(config, env, init, update, check)
