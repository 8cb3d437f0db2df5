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

import itertools
import math
from dataclasses import field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from purejaxgdpo.core import (
    budget,
    configs,
    gradients,
    jax_helpers,
    lagrangian,
    minibatches,
    moments,
    networks,
    optimizers,
    policies,
    preferences,
    returns,
    training,
)
from purejaxgdpo.core.budget import Clock
from purejaxgdpo.core.contract import Metrics, Policy, Train
from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.core.minibatches import Samples
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import Activation, Memory, Networks, Params
from purejaxgdpo.core.returns import Estimates
from purejaxgdpo.core.rewards import RewardGroups
from purejaxgdpo.core.settings import Count, EnvCount, Fraction, NonNegative, Positive, Precision, Steps, Weights
from purejaxgdpo.core.spaces import Box
from purejaxgdpo.envs import Env, EnvLike, as_env, grouping, limits
from purejaxgdpo.envs.rollout import batch, stepping
from purejaxgdpo.envs.rollout.stepping import Transition

__all__ = ["Config", "State", "init", "make_train", "policy", "preference_space", "update"]

PRESETS = "gdpo-front"  # Whose tuned settings the command line starts from. A copy of this file keeps them.
FIXED_SHARE = 0.5  # p_g of a group that is no objective.
DISCRETE_ENTROPY = 0.3  # A discrete policy settles on a few points of the front without it.
GRADIENT_DECAY = 0.9  # Weight of the past in the gradients' inner products.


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


class State(struct.PyTreeNode):
    actor: Params
    critic: Params
    opt_states: tuple[optax.OptState, ...]
    rate_factor: Array | None  # What the KL target has made of the learning rate.
    head_start: Array  # 1 if a new critic must first catch up with a trained actor.
    observation_stats: Moments | None
    return_stats: Moments  # The units of each value head, and S_g.
    envs: batch.Batch
    memory: Memory | None  # A row for each environment.

    preferences: Array  # Of each environment's episode; zeros until its first step.
    signal_lasts: Array  # For how many more updates each group counts as having a signal.
    gram: gradients.Gram  # The inner products of the groups' policy gradients.
    limit_controller: lagrangian.Controller  # With a row for each region of the preferences.


# What each environment carries from one step to the next: its preference, and its networks' memory.
Carried = tuple[Array, Memory | None]


def preference_space(config: Config, env: Env) -> preferences.Space:
    space = preferences.space(env.terms, config.groups, config.objectives, env.remainder_term)
    groups = grouping.completed(space.groups, env, config.reward_weights, config.at_most, config.at_least)
    return space._replace(groups=groups)


def make_networks(config: Config, env: Env, space: preferences.Space) -> Networks:
    """The actor's deviation follows the preference: a thrifty gait must be quiet while a fast one still explores."""
    objectives = len(space.objectives)
    stem = networks.stem(env, config.encoder, config.memory, config.memory_size, lead=objectives)
    actor = networks.Actor(
        space=env.action_space,
        inputs=objectives + env.actor_inputs,
        hidden_sizes=config.hidden_sizes,
        activation=config.activation,
        initial_std=config.initial_std,
        stem=stem,
        state_dependent_std=config.state_dependent_std,
        std_inputs=objectives,
    )
    heads = len(space.groups.names)
    critic = networks.Critic(heads, config.critic_sizes or config.hidden_sizes, config.activation, stem)
    return Networks(actor, critic, env.action_space)


def region_centers(objectives: int) -> np.ndarray:
    """Evenly spread preferences, with the corners. A limit needs a multiplier of its own around each."""
    if objectives > 3:
        return np.vstack([np.eye(objectives), np.full(objectives, 1 / objectives)]).astype(np.float32)
    parts = 4 if objectives == 2 else 2
    counts = [x for x in itertools.product(range(parts + 1), repeat=objectives) if sum(x) == parts]
    return np.array(counts, np.float32) / parts


def check(config: Config, env: Env) -> None:
    space = preference_space(config, env)
    for name in config.group_weights:
        if match(name, space.groups.names, "reward group") in space.objectives:
            raise InputError(f"{name!r} is an objective, so the preference weighs it. Take it out of group_weights.")


def init(config: Config, env: Env, key: Array) -> State:
    actor_key, critic_key, env_key = jax.random.split(key, 3)
    space = preference_space(config, env)
    nets = make_networks(config, env, space)
    heads, objectives = len(space.groups.names), len(space.objectives)
    actor = nets.actor.init(actor_key, jnp.zeros(objectives + env.observation_size))
    critic = nets.critic.init(critic_key, jnp.zeros(objectives + env.observation_size))
    envs = batch.start(env, env_key, config.num_envs)
    return State(
        actor=actor,
        critic=critic,
        opt_states=optimizers.start(actor, critic),
        rate_factor=optimizers.first_factor(config.kl_target),
        head_start=jnp.float32(0),
        observation_stats=moments.empty(env.observation_size) if config.normalize_observations else None,
        return_stats=moments.empty(heads),
        envs=envs,
        memory=nets.actor.stem.fresh_memory(len(envs.observation)),
        preferences=jnp.zeros((len(envs.observation), objectives), jnp.float32),
        signal_lasts=jnp.zeros(heads, jnp.int32),
        gram=gradients.start(heads),
        limit_controller=lagrangian.start(len(region_centers(objectives)), len(space.groups.limits)),
    )


def draw(config: Config, key: Array, shape: tuple[int, ...]) -> Array:
    """Preferences along the last axis. Even draws alone never ask for the very ends of the front."""
    share_key, corner_key = jax.random.split(key)
    logits = jnp.log(jax.random.exponential(share_key, shape, jnp.float32) + 1e-30) / config.concentration
    corners = jax.nn.one_hot(logits.argmax(axis=-1), shape[-1], dtype=jnp.float32)
    is_corner = jax.random.bernoulli(corner_key, config.corner_share, shape[:-1])
    return jax_helpers.where(is_corner, corners, jax.nn.softmax(logits))


def roll_out(config: Config, env: Env, nets: Networks, state: State, key: Array) -> tuple[State, Array, Transition]:
    """Each step's preference, and the transitions."""
    draw_key, noise_key, env_key = jax.random.split(key, 3)

    def act(
        carried: Carried, observation: Array, luck: tuple[Array, Array]
    ) -> tuple[Carried, Array, tuple[Array, Array]]:
        (preference, memory), (drawn, noise) = carried, luck
        preference = jax_helpers.where(preference.any(axis=-1), preference, drawn)  # An episode's end clears it.
        seen = policies.inputs(observation, state.observation_stats, preference)
        logits = nets.actor.apply(state.actor, seen, memory)
        action = nets.space.sample(logits, noise)
        memory = networks.remember((nets.actor, nets.critic), (state.actor, state.critic), seen, memory)
        return (preference, memory), nets.space.to_env(action, config.squash_actions), (logits, action)

    shape = (config.rollout_steps, *state.preferences.shape)
    luck = draw(config, draw_key, shape), nets.space.noise(noise_key, *shape[:2])
    carried = state.preferences, state.memory
    envs, carried, taken, steps = batch.collect(env, state.envs, carried, act, luck, env_key)
    preference, next_memory = steps.next_memory
    steps = steps._replace(memory=steps.memory[1], next_memory=next_memory)
    steps = steps.taken(nets.space, taken[0], taken[1], config.squash_actions)
    return state.replace(envs=envs, preferences=carried[0], memory=carried[1]), preference, steps


def group_rewards(config: Config, env: Env, groups: RewardGroups, steps: Transition) -> Array:
    """r_g. A limit's reward is its quantity."""
    rewards = groups.rewards(steps.rewards)
    if groups.limits:
        values, known, levels = limits.measure(groups.limits, steps)
        lost_steps = steps.fell * stepping.horizon(env, config.gamma)
        of_limits = lagrangian.rewards(groups.limits, values, known, levels, lost_steps)
        rewards = rewards.at[..., groups.limit_columns].set(of_limits)
    return rewards


def active_groups(
    config: Config, groups: RewardGroups, state: State, rewards: Array, steps: Transition
) -> tuple[State, Array]:
    """Those that count in the loss, as in gdpo.py. The advantage of a constant reward is only the critic's error."""
    stats = moments.measure(rewards, steps.valid)
    has_signal = stats.varies | ((stats.mean != 0) & (moments.mean(steps.terminated, steps.valid) > 0))
    signal_lasts = jnp.where(has_signal, config.silence_updates, jnp.maximum(state.signal_lasts - 1, 0))
    all_are_silent = ~jnp.any((signal_lasts > 0) & groups.is_task)
    explores = all_are_silent & groups.is_task & (stats.mean < 0)
    return state.replace(signal_lasts=signal_lasts), (signal_lasts > 0) | explores


def estimate_advantages(
    config: Config, nets: Networks, state: State, rewards: Array, preference: Array, steps: Transition, clock: Clock
) -> Estimates:
    """A_g. A step's next value is under the same preference, also where its episode was cut."""

    def value(seen: Array, memory: Memory | None) -> Array:
        return networks.denormalize(nets.critic.apply(state.critic, seen, memory), state.return_stats)

    inputs = partial(policies.inputs, stats=state.observation_stats, preference=preference)
    seen = steps._replace(observation=inputs(steps.observation), next_observation=inputs(steps.next_observation))
    return returns.estimate(value, rewards, seen, config.gamma, config.gae_lambda, clock.warming_up)


def rescale_critic(config: Config, state: State, estimates: Estimates, clock: Clock) -> State:
    """Move the value heads' units, and rescale the heads so that their values stay as they were."""
    decay = jnp.where(clock.warming_up, 1.0, config.value_decay)
    stats = moments.fold(state.return_stats, estimates.return_stats, decay)
    return state.replace(critic=networks.preserve_values(state.critic, state.return_stats, stats), return_stats=stats)


def limit_multipliers(
    groups: RewardGroups, state: State, preference: Array, steps: Transition, clock: Clock
) -> tuple[State, Array]:
    """λ(p) for each sample: mostly that of the nearest region, whose controller sees mostly that region's samples."""
    centers = region_centers(preference.shape[-1])
    spacing = min(math.dist(a, b) for a, b in itertools.combinations(centers.tolist(), 2))
    distances = jnp.sum((preference[..., None, :] - centers) ** 2, axis=-1) / spacing**2
    belonging = jax.nn.softmax(-4 * distances)

    values, known, _ = limits.measure(groups.limits, steps)

    def levels_in(region: Array) -> Moments:
        return jax.vmap(moments.measure, in_axes=-1)(values, known * region[..., None])

    levels = jax.vmap(levels_in, in_axes=-1)(belonging)
    multipliers, controller = lagrangian.update(groups.limits, state.limit_controller, levels, clock)
    return state.replace(limit_controller=controller), belonging @ multipliers


def group_shares(
    config: Config, space: preferences.Space, state: State, preference: Array, steps: Transition, clock: Clock
) -> tuple[State, Array]:
    """p_g for each sample. A limit pulls λ(p) times as hard as the preference does."""
    groups = space.groups
    fixed = groups.vector(config.group_weights, FIXED_SHARE) * ~groups.is_limit
    shares = jnp.broadcast_to(fixed, (*preference.shape[:-1], len(fixed))).at[..., space.heads].set(preference)
    if not groups.limits:
        return state, shares
    state, multipliers = limit_multipliers(groups, state, preference, steps, clock)
    lengths = jnp.sqrt(jnp.diag(state.gram.matrix))
    pulls = multipliers * jnp.linalg.norm(shares * lengths, axis=-1, keepdims=True)
    return state, shares.at[..., groups.limit_columns].set(moments.divide(pulls, lengths[groups.limit_columns]))


def entropy_coef(config: Config, env: Env, clock: Clock) -> Array:
    """It fades, since it blurs the front."""
    usual = 0.0 if isinstance(env.action_space, Box) else DISCRETE_ENTROPY
    first = usual if config.entropy_coef is None else config.entropy_coef
    return first * jnp.clip(1 - 1.25 * clock.planned, 0, 1)


def actor_loss(actor: Params, config: Config, nets: Networks, samples: Samples, bonus: Array) -> tuple[Array, Metrics]:
    """`bonus` is the entropy's weight."""
    distribution = partial(nets.space.distribution, squash=config.squash_actions)
    logits = nets.actor.apply(actor, samples.observation, samples.memory, config.rollout_steps)
    now = distribution(logits)
    ratio = jnp.exp(now.log_prob(samples.action) - samples.log_prob)[:, None]
    clipped = jnp.clip(ratio, 1 - config.clip_range, 1 + config.clip_range)
    surrogate = jnp.minimum(ratio * samples.advantages, clipped * samples.advantages).sum(axis=1)

    kl = now.kl_divergence(distribution(samples.logits))
    objective = surrogate - config.kl_coef * kl + bonus * now.entropy()
    if config.at_most or config.at_least:  # A limit can't steer an action that is always clipped.
        objective -= nets.space.saturation(logits)

    clip_fraction = jnp.mean((ratio - 1) * jnp.sign(samples.advantages) > config.clip_range, axis=0)
    return -jnp.mean(samples.valid * objective), {"kl": kl.mean(), "clip_fraction": clip_fraction}


def critic_loss(critic: Params, config: Config, nets: Networks, samples: Samples) -> tuple[Array, Metrics]:
    values = nets.critic.apply(critic, samples.observation, samples.memory, config.rollout_steps)
    errors = (values - samples.targets) ** 2
    return 0.5 * jnp.mean(samples.valid * errors.sum(axis=1)), {}


def optimize(
    config: Config, env: Env, nets: Networks, state: State, samples: Samples, clock: Clock, key: Array
) -> tuple[State, Metrics]:
    """Improve the policy and fit the values."""
    rate = optimizers.rate(config.learning_rate, config.anneal_learning_rate, clock.progress, state.rate_factor)
    actor_share = optimizers.actor_share(state.head_start, clock)
    losses = partial(actor_loss, bonus=entropy_coef(config, env, clock)), critic_loss
    step = partial(optimizers.step, losses, (config, nets), (actor_share * rate, rate), config.max_grad_norm)

    learner = (state.actor, state.critic), state.opt_states
    learner, metrics = minibatches.train(
        step, learner, samples, key, config.epochs, config.minibatches, skip=clock.warming_up
    )
    (actor, critic), opt_states = learner

    is_waiting = clock.warming_up | (actor_share < 1)
    rate_factor = optimizers.next_factor(state.rate_factor, metrics["kl"], config.kl_target, is_waiting)
    state = state.replace(actor=actor, critic=critic, opt_states=opt_states, rate_factor=rate_factor)
    return state, metrics | {"learning_rate": rate}


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    rollout_key, shuffle_key = jax.random.split(key)
    clock = budget.clock(config, env, iteration)
    space = preference_space(config, env)
    groups, nets = space.groups, make_networks(config, env, space)
    state, preference, steps = roll_out(config, env, nets, state, rollout_key)
    rewards = group_rewards(config, env, groups, steps)
    state, is_active = active_groups(config, groups, state, rewards, steps)

    # One advantage for each group, in units of S_g.
    estimates = estimate_advantages(config, nets, state, rewards, preference, steps, clock)
    state = rescale_critic(config, state, estimates, clock)
    scale = (state.return_stats.std + 1e-6 * state.return_stats.magnitude) * is_active
    advantages = moments.divide(estimates.advantages - estimates.advantage_stats.mean, scale)
    targets = networks.value_targets(estimates.returns, state.return_stats)
    samples = Samples.of(steps, state.observation_stats, advantages, targets, shares=preference)

    # One weight for each group and sample: p_g / Z(p).
    if groups.limits:
        found = gradients.of_groups(nets.actor, state.actor, nets.space, samples)
        state = state.replace(gram=gradients.averaged(state.gram, found, scale, GRADIENT_DECAY))
    state, shares = group_shares(config, space, state, preference, steps, clock)
    deviation = moments.divide(estimates.advantage_stats.std, scale)
    weights = moments.divide(shares, jnp.linalg.norm(shares * deviation, axis=-1, keepdims=True))

    # Learn. The normaliser moves last, so that every ratio starts at 1.
    samples = samples._replace(advantages=weights * advantages)
    state, metrics = optimize(config, env, nets, state, samples, clock, shuffle_key)
    observation_stats = moments.observe(state.observation_stats, steps.observation, steps.valid, env.policy_mirror)
    state = state.replace(observation_stats=observation_stats)

    per_group = {
        **estimates.metrics(steps.valid),
        "advantage_std": deviation,
        "sigma": state.return_stats.std,
        "silent": 1.0 - is_active,
        "weight": moments.mean(weights, steps.valid) * is_active,
        "clip_fraction": metrics.pop("clip_fraction"),
    }
    return state, stepping.episode_metrics(env, steps) | metrics | groups.label(per_group)


def policy(config: Config, env: EnvLike, state: State, preference: Array | None = None) -> Policy:
    """`preference` has a share for each of `preference_space(config, env).objectives`. None gives equal ones."""
    env = as_env(env)
    space = preference_space(config, env)
    shares = jnp.asarray(space.vector(None) if preference is None else preference)
    actor = make_networks(config, env, space).actor
    return policies.actor_policy(actor, state.actor, state.observation_stats, config.squash_actions, shares)


def make_train(config: Config, env: EnvLike) -> Train:
    """A pure `train(key)` that gives the last state and each update's metrics. Jit it; vmap it over keys."""
    configs.require(config, Config)
    return training.train_function(config, as_env(env), init, update, check)
