"""GDPO: PPO in which each group of reward terms has its own value head, advantage scale and clipped loss.

With ρ = π(a|s) / π_old(a|s), and for each reward group g:

    A_g = GAE(r_g, V_g)                           r_g is the weighted sum of the group's terms
    Â_g = (A_g − mean A_g) / (σ_g + eps)          σ_g is a moving average of the deviation of A_g
    L_g = E min(ρ Â_g, clip(ρ, 1 − ε, 1 + ε) Â_g)

    maximise Σ_g w_g L_g − β KL(π ‖ π_ref) + c H(π)

By default the weights w_g set themselves. The task's groups keep the reward's own ratios. All others are side groups,
which are weighed by their policy gradients d_g, so that their units don't matter:

    w_g ∝ priority_g / ‖d_g‖, scaled so that ‖Σ_side w_g d_g‖ = pull · ‖Σ_task w_g d_g‖

The pull follows a score, from 0 to 1, of how well the task's weakest group is doing. So the side groups get their
weight only once every part of the task has been learned, and lose it again if one part is lost.

A run starts with a warm-up, which sets every running statistic and changes no weight. `update`, near the end of the
file, takes the steps in the order in which they stand here. Arrays are [T steps, N environments, G groups], or [G].
"""

import warnings
from dataclasses import field
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.typing import ArrayLike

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
    returns,
    training,
)
from purejaxgdpo.core.budget import Clock
from purejaxgdpo.core.contract import Metrics, Policy, Train
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.minibatches import Samples
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import Activation, Memory, Networks, Params
from purejaxgdpo.core.returns import Estimates
from purejaxgdpo.core.rewards import RewardGroups
from purejaxgdpo.core.settings import Count, EnvCount, Fraction, NonNegative, Positive, Precision, Steps, Weights
from purejaxgdpo.envs import Env, EnvLike, as_env, endings, grouping, limits
from purejaxgdpo.envs.rollout import batch, stepping
from purejaxgdpo.envs.rollout.stepping import Transition

__all__ = ["Config", "State", "init", "learn", "make_groups", "make_train", "policy", "reestimate", "update"]

PRESETS = "gdpo"  # Whose tuned settings the command line starts from. A copy of this file keeps them.

FIRST_PULL = 0.05  # The side groups' pull while the task's score is low.
DEFAULT_PULL = 0.4  # Their pull at a high score, unless side_pull says otherwise.
LOW_SCORE, HIGH_SCORE = 0.3, 0.7  # Between these, the pull rises in a straight line to side_pull.
LEADING_PULL = 1.5  # Their pull until the task is found, since it has nothing to tell before that.
SIDE_MARGIN = 0.3  # In deviations of a side group's reward: what a fall loses of it at each step.
QUIETEST_SHARE = 0.1  # The least weight of a task group, as a share of the loudest one's.
FIRST_COST_SHARE = 0.2  # The most weight of the task's costs at the start, as a share of its bonuses'.
GRADIENT_DECAY = 0.9  # Weight of the past in the gradients' inner products.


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
    final_std: Positive | None = 0.09  # With side terms, a schedule lowers it to this. None: it is learned.
    state_dependent_std: bool = False  # Let the deviation follow the observation.
    squash_actions: bool = False  # Bring continuous actions into bounds by tanh instead of clipping.
    normalize_observations: bool = True  # Standardise them by running statistics.
    value_decay: Fraction = 0.99  # Weight of the past in the statistics that normalise the returns.
    warmup_steps: Steps | None = None  # Steps that only set statistics. None: 256 rollouts, within 5% of the run.
    matmul_precision: Precision = "highest"  # For networks and physics. Lower is faster on GPU and TPU.
    schedules: dict[str, tuple[float, ...]] = field(default_factory=dict)  # Floats' values, spread over the run.
    planned_steps: Steps | None = None  # Where schedules and ramps end. None: total_steps. Extending a run sets it.
    reward_weights: Weights = field(default_factory=dict)  # Terms' weights, over the environment's own.

    task: tuple[str, ...] = ()  # The terms that are the task; "*" is the reward as written. Empty: the environment's.
    side_pull: NonNegative | None = None  # The most that all side groups pull, as a share of the task's. None: 0.4.
    at_most: dict[str, float] = field(default_factory=dict)  # Limits on a raw term's or a metric's mean per step.
    at_least: dict[str, float] = field(default_factory=dict)  # The same, from below.
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)  # Each group's terms. Empty: one each.
    group_weights: Weights = field(default_factory=dict)  # Priorities, or w_g if weighting is fixed. 1 if not named.
    weighting: Literal["auto", "fixed", "adaptive", "constrained"] = "auto"  # How w_g is set.
    temperature: Positive = 0.5  # Adaptive: the lower, the more a weak group is strengthened.
    primary: str | None = None  # Constrained: the group to maximise. The others' group_weights are their first λ_g.
    bounds: dict[str, float] = field(default_factory=dict)  # Constrained: least episode returns. Others keep λ_g.
    dual_rate: NonNegative = 0.05  # Constrained: step size of λ_g.
    kl_coef: NonNegative = 0.01  # β: weight of the KL penalty.
    kl_reference: Literal["collecting", "frozen"] = "collecting"  # π_ref: the batch's policy, or the run's first.

    normalization: Literal["per_group", "shared", "none"] = "per_group"  # What divides each group's advantage.
    combination: Literal["clip_then_sum", "sum_then_clip"] = "clip_then_sum"  # A clip per group, or one for all.
    ema_decay: Fraction | None = None  # Weight of the past in μ_g and σ_g. None: 0.99 under auto, and otherwise 0.
    fold_after_update: bool = False  # Normalise a batch by the statistics from before it.
    drift_ratio: Positive | None = 3.0  # Re-estimate when a batch's deviation is off by this factor. None: never.
    reestimate: bool = True  # When starting from another run's weights, drop its reward statistics.
    silence_updates: Count = 20  # A group falls silent after this many updates without a signal.
    mute_silent_groups: bool = True  # False lets their critic error act.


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

    advantage_stats: Moments  # μ_g and σ_g.
    signal_lasts: Array  # For how many more updates each group counts as having a signal.
    has_paid: Array  # Whether each group's reward has ever been above 0. The others are costs.
    has_fallen: Array  # Whether any episode has ended in a fall so far.
    worst_rewards: Array  # Each group's lowest mean reward per step so far.
    best_rewards: Array  # And its highest, or 0 if that is more.
    gram: gradients.Gram  # The inner products of the groups' policy gradients.
    limit_controller: lagrangian.Controller
    strengths: Moments  # Adaptive: a moving average of mean |Â_g|.
    multipliers: Array  # Constrained: λ_g.
    reference: tuple[Params, Moments | None] | None  # A frozen π_ref, with its own normaliser.


class Activity(NamedTuple):
    """Which groups say something about the actions."""

    has_signal: Array  # In this batch.
    is_active: Array  # The group counts in the loss. Otherwise it is silent.


class Advantages(NamedTuple):
    normalized: Array  # Â_g.
    stats: Moments  # μ_g and σ_g, as they were used.
    scale: Array  # What divided A_g, in the reward's units. 0 for a silent group.
    deviation: Array  # Of Â_g in this batch. It is 1 while σ_g is up to date.
    strength: Array  # The mean of |Â_g|.
    is_fresh: Array  # The group's statistics start over with this batch.


def make_groups(config: Config, env: Env) -> RewardGroups:
    """A value head for each reward group, and then one for each limit."""
    task = config.task if config.weighting == "auto" else None
    return grouping.of(env, config.groups, task, config.reward_weights, config.at_most, config.at_least)


def make_networks(config: Config, env: Env, groups: RewardGroups) -> Networks:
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
    critic = networks.Critic(len(groups.names), config.critic_sizes or config.hidden_sizes, config.activation, stem)
    return Networks(actor, critic, env.action_space)


def check(config: Config, env: Env, groups: RewardGroups | None = None) -> None:
    groups = groups or make_groups(config, env)
    groups.vector(config.group_weights, 1.0)  # It checks each name.
    if config.weighting == "constrained":
        grouping.check_constraints(groups, config.primary, config.bounds)
    elif config.primary is not None or config.bounds:
        raise InputError("primary and bounds take effect only with weighting = 'constrained'. Set that too.")
    if config.kl_reference == "frozen" and config.memory != "none":
        raise InputError("kl_reference = 'frozen' needs memory = 'none', since the reference keeps no memory.")
    if config.normalization != "per_group" and groups.limits:
        raise InputError("at_most and at_least need normalization = 'per_group'.")
    if config.normalization != "per_group" and config.weighting == "auto":
        notice = "Automatic weights undo any normalization. To see its effect, set weighting = 'fixed'."
        warnings.warn(notice, stacklevel=2)
    if groups.side and config.final_std is not None and not config.state_dependent_std:
        policies.check_scheduled_std(env.action_space, config.entropy_coef)

    unused = grouping.unused_weights(env, groups, config.reward_weights, config.group_weights, config.schedules)
    if not groups.side:
        reason = "it needs side terms, and so weighting = 'auto' and a task that leaves some terms out"
        unused |= {"side_pull": reason, "final_std": reason}
    if config.weighting != "adaptive":
        unused["temperature"] = "it is for weighting = 'adaptive'"
    if not config.bounds:
        unused["dual_rate"] = "it is for weighting = 'constrained' with bounds"
    configs.refuse_unused(config, unused)


def init(config: Config, env: Env, key: Array, groups: RewardGroups | None = None) -> State:
    actor_key, critic_key, env_key = jax.random.split(key, 3)
    groups = groups or make_groups(config, env)
    nets = make_networks(config, env, groups)
    actor = nets.actor.init(actor_key, jnp.zeros(env.observation_size))
    critic = nets.critic.init(critic_key, jnp.zeros(env.observation_size))
    observation_stats = moments.empty(env.observation_size) if config.normalize_observations else None
    envs = batch.start(env, env_key, config.num_envs)
    heads = len(groups.names)
    return State(
        actor=actor,
        critic=critic,
        opt_states=optimizers.start(actor, critic),
        rate_factor=optimizers.first_factor(config.kl_target),
        head_start=jnp.float32(0),
        observation_stats=observation_stats,
        return_stats=moments.empty(heads),
        envs=envs,
        memory=nets.actor.stem.fresh_memory(len(envs.observation)),
        advantage_stats=moments.empty(heads),
        signal_lasts=jnp.zeros(heads, jnp.int32),
        has_paid=jnp.zeros(heads, bool),
        has_fallen=jnp.array(False),
        worst_rewards=jnp.full(heads, jnp.inf, jnp.float32),
        best_rewards=jnp.zeros(heads, jnp.float32),
        gram=gradients.start(heads),
        limit_controller=lagrangian.start(len(groups.limits)),
        strengths=moments.empty(heads),
        multipliers=groups.vector(config.group_weights, 1.0),
        reference=(actor, observation_stats) if config.kl_reference == "frozen" else None,
    )


def roll_out(config: Config, env: Env, nets: Networks, state: State, key: Array) -> tuple[State, Transition]:
    def decide(observation: Array, memory: Memory | None) -> tuple[Array, Memory | None]:
        seen = moments.normalize_observation(observation, state.observation_stats)
        next_memory = networks.remember((nets.actor, nets.critic), (state.actor, state.critic), seen, memory)
        return nets.actor.apply(state.actor, seen, memory), next_memory

    length, squash = config.rollout_steps, config.squash_actions
    envs, memory, steps = batch.roll_out(env, state.envs, state.memory, decide, length, squash, key)
    return state.replace(envs=envs, memory=memory), steps


def group_rewards(config: Config, env: Env, groups: RewardGroups, steps: Transition) -> Array:
    """r_g. A limit's reward is its quantity. The column of a group that a fork has added is 0, for the fork to fill."""
    rewards = groups.rewards(steps.rewards)
    if groups.limits:
        values, known, levels = limits.measure(groups.limits, steps)
        lost_steps = steps.fell * stepping.horizon(env, config.gamma)
        of_limits = lagrangian.rewards(groups.limits, values, known, levels, lost_steps)
        rewards = rewards.at[..., groups.limit_columns].set(of_limits)
    return rewards


def active_groups(
    config: Config, groups: RewardGroups, state: State, reward_stats: Moments, steps: Transition
) -> tuple[State, Activity]:
    """The advantage of a constant reward is only the critic's error, which normalising would enlarge.

    A constant other than 0 still has a signal while episodes terminate, as a bonus for staying alive does.
    """
    episodes_terminate = moments.mean(steps.terminated, steps.valid) > 0
    has_signal = reward_stats.varies | ((reward_stats.mean != 0) & episodes_terminate)
    has_signal |= not config.mute_silent_groups
    signal_lasts = jnp.where(has_signal, config.silence_updates, jnp.maximum(state.signal_lasts - 1, 0))
    is_active = signal_lasts > 0

    # Under a constant cost, the critic's error favours unfamiliar states. So it explores for a task that is silent.
    task_is_silent = ~jnp.any(is_active & groups.is_task)
    is_active |= task_is_silent & groups.is_task & (reward_stats.mean < 0)
    return state.replace(signal_lasts=signal_lasts), Activity(has_signal, is_active)


def task_score(
    groups: RewardGroups, state: State, rewards: Array, reward_stats: Moments, steps: Transition
) -> tuple[State, Array]:
    """How far the task's weakest group has come: 0 at its worst mean reward so far, and 1 at the best that it shows.

    That is its best single step in this batch or, for a sparse bonus, its best mean.
    """
    # A run that starts from a trained policy never does badly, except on an episode's first step.
    at_first_step = moments.measure(rewards, steps.valid & (steps.length == 1))
    is_first_batch = jnp.isinf(state.worst_rewards) & (at_first_step.weight > 0)
    worst = jnp.minimum(jnp.where(is_first_batch, at_first_step.mean, state.worst_rewards), reward_stats.mean)

    # A bonus that starts at 0, as one for a goal does, is earned on only some steps. So its 1 is its best mean so far.
    best_mean = jnp.maximum(state.best_rewards, reward_stats.mean)
    is_sparse = (worst == 0) & (best_mean > 0)
    _, best_step = moments.extremes(rewards, steps.valid)
    best = jnp.where(is_sparse, best_mean, best_step)

    scores = moments.divide(reward_stats.mean - worst, best - worst)
    score = jnp.min(jnp.where(groups.is_task & (reward_stats.varies | is_sparse), scores, 1.0))
    return state.replace(worst_rewards=worst, best_rewards=best_mean), score


def survival_offsets(config: Config, env: Env, groups: RewardGroups, reward_stats: Moments, steps: Transition) -> Array:
    """What to add to each reward, so that staying up pays. Otherwise a robot could save all its costs by falling."""
    if config.weighting == "constrained":
        gets_offset = groups.vector(dict.fromkeys(config.bounds, 1.0), 0.0) > 0
    else:  # A reward as written, with no side groups, may well mean a fall to pay.
        gets_offset = ~groups.is_limit & bool(groups.side)
    gets_offset &= ~groups.is_non_episodic & (endings.label(env) != endings.GOALS)

    # A cost becomes a bonus of the same size. A side group, whose origin means nothing, gets a mean of its own.
    mean = reward_stats.mean
    per_step = 2 * jnp.maximum(-mean, 0.0)
    per_step = jnp.where(groups.is_side & reward_stats.varies, SIDE_MARGIN * reward_stats.std - mean, per_step)

    # An episode that ends at a goal must lose nothing, so its last step gets all later offsets at once.
    horizon = stepping.horizon(env, config.gamma)
    steps_paid = jnp.where(steps.at_goal, horizon, 1.0)
    # A constant cost must stay a cost in order to explore. Charging each fall for the offsets is worth the same.
    steps_charged = steps.fell * horizon
    counts = jnp.where(reward_stats.varies, steps_paid[..., None], -steps_charged[..., None])
    return gets_offset * per_step * counts


def estimate_advantages(
    config: Config, groups: RewardGroups, nets: Networks, state: State, rewards: Array, steps: Transition, clock: Clock
) -> Estimates:
    """A_g, and the returns that the value heads learn."""

    def value(observation: Array, memory: Memory | None) -> Array:
        seen = moments.normalize_observation(observation, state.observation_stats)
        return networks.denormalize(nets.critic.apply(state.critic, seen, memory), state.return_stats)

    gamma, gae_lambda = config.gamma, config.gae_lambda
    return returns.estimate(value, rewards, steps, gamma, gae_lambda, clock.warming_up, groups.is_non_episodic)


def drifted_groups(config: Config, state: State, estimates: Estimates, activity: Activity, clock: Clock) -> Array:
    """Whose running statistics no longer describe its advantage."""
    if config.drift_ratio is None:
        return jnp.zeros_like(activity.has_signal)
    running, now = state.advantage_stats, estimates.advantage_stats
    is_far_off = jnp.maximum(running.std, now.std) > config.drift_ratio * jnp.minimum(running.std, now.std)
    return is_far_off & activity.has_signal & (running.weight > 0) & ~clock.warming_up


def reestimate(state: State, which: ArrayLike = True) -> State:
    """Have the next batch replace the reward statistics of all groups, or of those marked in `which`."""
    return state.replace(
        return_stats=moments.forget(state.return_stats, which),
        advantage_stats=moments.forget(state.advantage_stats, which),
    )


def rescale_critic(config: Config, state: State, estimates: Estimates, clock: Clock) -> State:
    """Move the value heads' units, and rescale the heads so that their values stay as they were."""
    decay = jnp.where(clock.warming_up, 1.0, config.value_decay)
    stats = moments.fold(state.return_stats, estimates.return_stats, decay)
    return state.replace(critic=networks.preserve_values(state.critic, state.return_stats, stats), return_stats=stats)


def advantage_decay(config: Config) -> float:
    """Averages that lag a growing reward distort given weights. Automatic ones undo σ_g, so there they do no harm."""
    if config.ema_decay is not None:
        return config.ema_decay
    return 0.99 if config.weighting == "auto" else 0.0


def normalize_advantages(
    config: Config, state: State, estimates: Estimates, activity: Activity, steps: Transition, clock: Clock
) -> tuple[State, Advantages]:
    """Â_g. eps is relative to the returns, so that the reward's units never matter."""
    past, now = state.advantage_stats, estimates.advantage_stats
    folded = moments.fold(past, now, jnp.where(clock.warming_up, 1.0, advantage_decay(config)))
    running = moments.select(activity.has_signal, folded, past)  # So a rare goal keeps its scale.
    stats = moments.select(running.weight > 0, running, now)
    if config.fold_after_update:
        stats = moments.select(past.weight > 0, past, stats)

    center = now.mean if config.weighting == "auto" else stats.mean  # μ_g lags a growing reward.
    scale = (stats.std + 1e-6 * state.return_stats.magnitude) * activity.is_active
    if config.normalization == "shared":
        scale = jnp.linalg.norm(scale) * (scale > 0)
    elif config.normalization == "none":
        center, scale = jnp.zeros_like(center), (scale > 0).astype(jnp.float32)

    normalized = moments.divide(estimates.advantages - center, scale)
    deviation = moments.divide(now.std, scale)
    strength = moments.mean(jnp.abs(normalized), steps.valid)
    advantages = Advantages(normalized, stats, scale, deviation, strength, is_fresh=past.weight == 0)
    return state.replace(advantage_stats=running), advantages


def measure_gradients(nets: Networks, state: State, steps: Transition, advantages: Advantages) -> State:
    """d_g, for the actor's last layer. Only the inner products are kept."""
    samples = Samples.of(steps, state.observation_stats, advantages.normalized)
    found = gradients.of_groups(nets.actor, state.actor, nets.space, samples)
    return state.replace(gram=gradients.averaged(state.gram, found, advantages.scale, GRADIENT_DECAY))


def task_weights(state: State, priorities: Array, advantages: Advantages, clock: Clock) -> Array:
    """The reward's own ratios, w_g ∝ σ_g, with two changes. Only the task's groups have `priorities` here."""
    loudness = advantages.scale * (priorities > 0)
    shares = moments.divide(loudness, loudness.max())

    # A quiet group would be lost in the others' noise. Many of them share twice the floor.
    is_quiet = (shares > 0) & (shares < QUIETEST_SHARE)
    floor = 2 * QUIETEST_SHARE / jnp.maximum(2, is_quiet.sum())
    shares = jnp.where(is_quiet, jnp.maximum(shares, floor), shares)

    # A loud cost would stop the robot before it finds the bonuses. Costs get their full weight by the run's middle.
    bonuses, costs = jnp.sum(shares * state.has_paid), jnp.sum(shares * ~state.has_paid)
    first_factor = jnp.where(bonuses > 0, jnp.minimum(1.0, moments.divide(FIRST_COST_SHARE * bonuses, costs)), 1.0)
    cost_factor = first_factor + (1 - first_factor) * jnp.clip(2 * clock.planned, 0, 1)
    return priorities * shares * jnp.where(state.has_paid, 1.0, cost_factor)


def side_pull(config: Config, score: Array, is_task_found: Array) -> Array:
    """How hard all side groups pull, as a share of the task's pull."""
    most = DEFAULT_PULL if config.side_pull is None else config.side_pull
    first = jnp.minimum(FIRST_PULL, most)
    earned = jnp.clip((score - LOW_SCORE) / (HIGH_SCORE - LOW_SCORE), 0.0, 1.0)
    return jnp.where(is_task_found, first + (most - first) * earned, LEADING_PULL * (most > 0))


def side_weights(state: State, priorities: Array, of_task: Array, pull: Array) -> Array:
    """Each side group pulls by its priority, and all together `pull` times as hard as the weights `of_task` do."""
    gram = state.gram.matrix
    weights = moments.divide(priorities, jnp.sqrt(jnp.diag(gram)))
    task_length = gradients.length(of_task, gram)
    task_length = jnp.where(task_length > 0, task_length, 1.0)  # A silent task leaves them to lead alone.
    return weights * moments.divide(pull * task_length, gradients.length(weights, gram))


def adaptive_weights(
    config: Config, state: State, priorities: Array, advantages: Advantages, activity: Activity
) -> tuple[State, Array]:
    """w_g ∝ priority_g · softmax(−strength_g / temperature), with the sum kept. A sparse or fading group gains."""
    now = Moments(advantages.strength, jnp.zeros_like(priorities), activity.is_active.astype(jnp.float32))
    strengths = moments.fold(moments.forget(state.strengths, advantages.is_fresh), now, advantage_decay(config))
    tilted = priorities * jax.nn.softmax(-strengths.mean / config.temperature, where=priorities > 0)
    return state.replace(strengths=strengths), moments.divide(tilted * priorities.sum(), tilted.sum())


def constrained_weights(
    config: Config, env: Env, groups: RewardGroups, state: State, steps: Transition, clock: Clock
) -> tuple[State, Array]:
    """(L_primary + Σ λ_g L_g) / (1 + Σ λ_g), where dual ascent holds a group's episode return J_g above its bound b_g:

    λ_g ← max(0, λ_g + dual_rate · (b_g − J_g) / max(|b_g|, |J_g|))
    """
    # A fall must meet no bound, so its episode's costs count as if they had gone on to the step limit.
    sums = groups.rewards(steps.totals[..., :-1])
    stretch = jnp.where(steps.fell, stepping.step_limit(env) / steps.length, 1.0)
    achieved = moments.measure(jnp.minimum(sums, sums * stretch[..., None]), steps.finished)

    bounds = groups.vector(config.bounds, 0.0)
    has_bound = groups.vector(dict.fromkeys(config.bounds, 1.0), 0.0)
    shortfall = moments.divide(bounds - achieved.mean, jnp.maximum(jnp.abs(bounds), jnp.abs(achieved.mean)))
    step = config.dual_rate * has_bound * achieved.weight * ~clock.warming_up
    multipliers = jnp.maximum(0.0, state.multipliers + step * shortfall)

    is_primary = groups.vector({str(config.primary): 1.0}, 0.0) > 0
    shares = jnp.where(is_primary, 1.0, multipliers) * ~groups.is_limit
    return state.replace(multipliers=multipliers), shares / shares.sum()


def group_weights(
    config: Config,
    env: Env,
    groups: RewardGroups,
    state: State,
    steps: Transition,
    advantages: Advantages,
    activity: Activity,
    pull: Array,
    clock: Clock,
) -> tuple[State, Array]:
    """w_g of the reward groups. A silent one has 0. Another weighting is one more branch."""
    priorities = groups.vector(config.group_weights, 1.0) * activity.is_active * ~groups.is_limit
    if config.weighting == "fixed":
        return state, priorities
    if config.weighting == "adaptive":
        return adaptive_weights(config, state, priorities, advantages, activity)
    if config.weighting == "constrained":
        state, weights = constrained_weights(config, env, groups, state, steps, clock)
        return state, weights * activity.is_active

    weights = task_weights(state, priorities * groups.is_task, advantages, clock)
    if groups.side:
        weights += side_weights(state, priorities * groups.is_side, weights, pull)
    # Together the advantages get a deviation of about 1, as PPO's has. A steady bonus leaves nothing to learn, so its
    # critic's error is not enlarged to that.
    is_steady_bonus = state.has_paid & ~activity.has_signal
    deviation = jnp.where(is_steady_bonus, jnp.maximum(advantages.deviation, 1.0), advantages.deviation)
    return state, moments.divide(weights, jnp.linalg.norm(weights * deviation))


def add_limit_weights(
    groups: RewardGroups, state: State, steps: Transition, advantages: Advantages, weights: Array, clock: Clock
) -> tuple[State, Array]:
    """A limit's gradient is λ times as long as that of all reward groups together."""
    _, _, levels = limits.measure(groups.limits, steps)
    multipliers, controller = lagrangian.update(groups.limits, state.limit_controller, levels, clock)

    gram = state.gram.matrix
    limit_lengths = jnp.sqrt(jnp.diag(gram))[groups.limit_columns]
    reward_length = gradients.length(weights, gram)
    pulls = multipliers * jnp.where(reward_length > 0, reward_length, limit_lengths)
    with_limits = weights.at[groups.limit_columns].set(moments.divide(pulls, limit_lengths))

    # The size of all weights together stays as it was.
    before = jnp.linalg.norm(weights * advantages.deviation)
    after = jnp.linalg.norm(with_limits * advantages.deviation)
    with_limits *= jnp.where(before > 0, moments.divide(before, after), 1.0)
    return state.replace(limit_controller=controller), with_limits


def actor_loss(actor: Params, config: Config, nets: Networks, samples: Samples) -> tuple[Array, Metrics]:
    """No w_g is negative, so the clipped loss of the samples' w_g Â_g is w_g L_g."""
    distribution = partial(nets.space.distribution, squash=config.squash_actions)
    logits = nets.actor.apply(actor, samples.observation, samples.memory, config.rollout_steps)
    now = distribution(logits)
    ratio = jnp.exp(now.log_prob(samples.action) - samples.log_prob)[:, None]
    clipped = jnp.clip(ratio, 1 - config.clip_range, 1 + config.clip_range)
    advantages = samples.advantages
    if config.combination == "sum_then_clip":
        advantages = advantages.sum(axis=1, keepdims=True)
    surrogate = jnp.minimum(ratio * advantages, clipped * advantages).sum(axis=1)

    kl = now.kl_divergence(distribution(samples.logits))
    reference_kl = kl if samples.reference_logits is None else now.kl_divergence(distribution(samples.reference_logits))
    objective = surrogate - config.kl_coef * reference_kl + config.entropy_coef * now.entropy()
    if config.at_most or config.at_least:  # A limit can't steer an action that is always clipped.
        objective -= nets.space.saturation(logits)

    clip_fraction = jnp.mean((ratio - 1) * jnp.sign(samples.advantages) > config.clip_range, axis=0)
    metrics = {"kl": kl.mean(), "reference_kl": reference_kl.mean(), "clip_fraction": clip_fraction}
    return -jnp.mean(samples.valid * objective), metrics


def critic_loss(
    critic: Params, config: Config, nets: Networks, samples: Samples, head_weights: ArrayLike = 1.0
) -> tuple[Array, Metrics]:
    values = nets.critic.apply(critic, samples.observation, samples.memory, config.rollout_steps)
    errors = head_weights * (values - samples.targets) ** 2
    return 0.5 * jnp.mean(samples.valid * errors.sum(axis=1)), {}


def optimize(
    config: Config,
    groups: RewardGroups,
    nets: Networks,
    state: State,
    samples: Samples,
    clock: Clock,
    key: Array,
    loss: optimizers.Loss,
) -> tuple[State, Metrics]:
    """Improve the policy and fit the values."""
    rate = optimizers.rate(config.learning_rate, config.anneal_learning_rate, clock.progress, state.rate_factor)
    actor_share = optimizers.actor_share(state.head_start, clock)
    # In the critic's shared layers, the task's heads count at least as much as the side groups' together.
    head_weights = jnp.where(groups.is_task, max(1.0, len(groups.side) / int(groups.is_task.sum())), 1.0)
    losses = loss, partial(critic_loss, head_weights=head_weights)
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


def lower_action_noise(
    final_std: float, state: State, actor_before: Params, steps: Transition, clock: Clock, is_due: Array
) -> State:
    """Side terms would end the exploration too soon on one robot and too late on another, so it follows a schedule.

    Where most episodes end at a goal, the task itself shows how much noise it needs, and the learned deviation stays.
    """
    is_due &= optimizers.actor_share(state.head_start, clock) > 0
    scheduled = policies.scheduled_std(final_std, actor_before, state.actor, clock, is_due)
    reaches_goals = moments.mean(steps.at_goal, steps.finished) > 0.5
    return state.replace(actor=jax_helpers.where(reaches_goals, state.actor, scheduled))


def report(
    groups: RewardGroups,
    state: State,
    steps: Transition,
    estimates: Estimates,
    advantages: Advantages,
    weights: Array,
    more_per_group: Metrics,
) -> Metrics:
    """Each group's metrics, and the pull of the side groups together."""
    one_deviation_up = state.return_stats.mean + estimates.return_stats.std
    per_group = {
        **estimates.metrics(steps.valid),
        **more_per_group,
        "advantage_abs": advantages.strength,
        "advantage_std": advantages.deviation,
        "return_std": networks.value_targets(one_deviation_up, state.return_stats),
        "mu": advantages.stats.mean,
        "sigma": advantages.stats.std,
        "weight": weights,
    }
    if not (groups.side or groups.limits):
        return groups.label(per_group)

    gram = state.gram.matrix
    lengths = jnp.sqrt(jnp.diag(gram))
    task_length = gradients.length(weights * groups.is_task, gram)
    per_group["pull"] = moments.divide(weights * lengths, task_length)
    per_group["agreement"] = moments.divide(gram @ (weights * groups.is_task), lengths * task_length)
    side_pull = moments.divide(gradients.length(weights * groups.is_side, gram), task_length)
    return groups.label(per_group) | {"side_pull": side_pull}


def learn(
    config: Config,
    env: Env,
    groups: RewardGroups,
    state: State,
    steps: Transition,
    rewards: Array,
    clock: Clock,
    key: Array,
    loss: optimizers.Loss = actor_loss,
) -> tuple[State, Metrics]:
    """All that follows a rollout. A short fork calls this with groups, rewards or a loss of its own."""
    nets = make_networks(config, env, groups)

    # What the rewards say: which groups have a signal, and how well the task is going.
    reward_stats = moments.measure(rewards, steps.valid)
    state, activity = active_groups(config, groups, state, reward_stats, steps)
    state = state.replace(has_paid=state.has_paid | (moments.mean(rewards > 0, steps.valid) > 0))
    is_task_found = jnp.any(groups.is_task & (reward_stats.varies | state.has_paid))  # Not so before a first goal.
    state, score = task_score(groups, state, rewards, reward_stats, steps)

    # One advantage for each group, in its own units. Until something falls, offsets would only disturb the critic.
    state = state.replace(has_fallen=state.has_fallen | (moments.mean(steps.fell, steps.valid) > 0))
    rewards += state.has_fallen * survival_offsets(config, env, groups, reward_stats, steps)
    estimates = estimate_advantages(config, groups, nets, state, rewards, steps, clock)
    has_drifted = drifted_groups(config, state, estimates, activity, clock)
    state = rescale_critic(config, reestimate(state, has_drifted), estimates, clock)
    state, advantages = normalize_advantages(config, state, estimates, activity, steps, clock)

    # One weight for each group.
    if groups.side or groups.limits:
        state = measure_gradients(nets, state, steps, advantages)
    pull = side_pull(config, score, is_task_found)
    state, weights = group_weights(config, env, groups, state, steps, advantages, activity, pull, clock)
    if groups.limits:
        state, weights = add_limit_weights(groups, state, steps, advantages, weights, clock)

    # Learn. The normaliser moves last, so that every ratio starts at 1.
    targets = networks.value_targets(estimates.returns, state.return_stats)
    reference_logits = policies.reference_logits(nets.actor, state.reference, steps.observation)
    samples = Samples.of(steps, state.observation_stats, weights * advantages.normalized, targets, reference_logits)
    actor_before = state.actor
    state, metrics = optimize(config, groups, nets, state, samples, clock, key, loss)
    if groups.side and config.final_std is not None:
        state = lower_action_noise(
            config.final_std, state, actor_before, steps, clock, is_task_found & (metrics["learning_rate"] > 0)
        )
    observation_stats = moments.observe(state.observation_stats, steps.observation, steps.valid, env.policy_mirror)
    state = state.replace(observation_stats=observation_stats)

    per_group = {"silent": 1.0 - activity.is_active, "reestimated": 1.0 * has_drifted}
    per_group["clip_fraction"] = metrics.pop("clip_fraction")
    metrics |= report(groups, state, steps, estimates, advantages, weights, per_group)
    if groups.side:
        metrics["task_score"] = score
    return state, stepping.episode_metrics(env, steps) | metrics


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    rollout_key, shuffle_key = jax.random.split(key)
    clock = budget.clock(config, env, iteration)
    groups = make_groups(config, env)
    state, steps = roll_out(config, env, make_networks(config, env, groups), state, rollout_key)
    rewards = group_rewards(config, env, groups, steps)
    return learn(config, env, groups, state, steps, rewards, clock, shuffle_key)


def policy(config: Config, env: EnvLike, state: State) -> Policy:
    env = as_env(env)
    nets = make_networks(config, env, make_groups(config, env))
    return policies.actor_policy(nets.actor, state.actor, state.observation_stats, config.squash_actions)


def make_train(config: Config, env: EnvLike) -> Train:
    """A pure `train(key)` that gives the last state and each update's metrics. Jit it; vmap it over keys."""
    configs.require(config, Config)
    return training.train_function(config, as_env(env), init, update, check)
