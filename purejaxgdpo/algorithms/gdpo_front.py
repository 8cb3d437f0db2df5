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
from jax import Array

from purejaxgdpo.core import (
    budget,
    configs,
    jax_helpers,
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
from purejaxgdpo.core.networks import Activation, Params
from purejaxgdpo.core.returns import Estimates
from purejaxgdpo.core.settings import Count, EnvCount, Fraction, NonNegative, Positive, Precision, Steps, Weights
from purejaxgdpo.core.spaces import Box
from purejaxgdpo.envs import Env, grouping
from purejaxgdpo.envs.rollout import batch, stepping
from purejaxgdpo.envs.rollout.stepping import Transition
from purejaxgdpo.rules import (
    Rule,
    front_limits,
    gradients,
    head_start,
    limit_rewards,
    silence,
)

__all__ = ["Config", "State", "init", "make_train", "policy", "preference_space", "update"]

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
    opt_states: tuple[Any, ...]
    rate_factor: Array | None  # What the KL target has made of the learning rate.
    observation_stats: Moments | None
    return_stats: Moments  # The units of each value head, and S_g.
    envs: batch.Batch
    memory: networks.Memory | None  # A row for each environment.
    rules: dict[str, Any]  # Each rule's state.
    preferences: Array  # Of each environment's episode; zeros until its first step.


def preference_space(config: Config, env: Env) -> preferences.Space:
    space = preferences.space(env.terms, config.groups, config.objectives, env.remainder_term)
    groups = grouping.completed(space.groups, env, config.reward_weights, config.at_most, config.at_least)
    return space._replace(groups=groups)


def make_networks(config: Config, env: Env) -> tuple[Any, Any]:
    """The actor's deviation follows the preference: a thrifty gait must be quiet while a fast one still explores."""
    space = preference_space(config, env)
    shares, heads = len(space.objectives), len(space.groups.names)
    stem = networks.stem(env, config.encoder, config.memory, config.memory_size, lead=shares)
    layers = config.hidden_sizes, config.activation, config.initial_std, stem
    actor = networks.Actor(env.action_space, shares + env.actor_inputs, *layers, config.state_dependent_std, shares)
    return actor, networks.Critic(heads, config.critic_sizes or config.hidden_sizes, config.activation, stem)


def make_steering(space: preferences.Space) -> Rule:
    return front_limits.by_region(space.groups.limits, len(space.objectives))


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
    heads, space = critic_network.heads, preference_space(config, env)
    rules = {
        "silence": silence.start(heads),
        "gram": gradients.start(heads),
        "limits": make_steering(space).init(heads),
    }
    return State(
        actor=actor,
        critic=critic,
        opt_states=optimizers.start(actor, critic),
        rate_factor=optimizers.first_factor(config.kl_target),
        observation_stats=moments.empty(env.observation_size) if config.normalize_observations else None,
        return_stats=moments.empty(heads),
        envs=envs,
        memory=actor_network.stem.fresh_memory(len(envs.observation)),
        rules=rules | head_start.none(),
        preferences=jnp.zeros((len(envs.observation), len(space.objectives)), jnp.float32),
    )


def draw(config: Config, key: Array, shape: tuple[int, ...]) -> Array:
    """Preferences along the last axis. Even draws alone never ask for the very ends of the front."""
    share_key, corner_key = jax.random.split(key)
    logits = jnp.log(jax.random.exponential(share_key, shape, jnp.float32) + 1e-30) / config.concentration
    corners = jax.nn.one_hot(logits.argmax(axis=-1), shape[-1], dtype=jnp.float32)
    is_corner = jax.random.bernoulli(corner_key, config.corner_share, shape[:-1])
    return jax_helpers.where(is_corner, corners, jax.nn.softmax(logits))


def roll_out(config: Config, env: Env, state: State, key: Array) -> tuple[State, Array, Transition]:
    """Each step's preference, and the transitions."""
    draw_key, noise_key, env_key = jax.random.split(key, 3)
    space, (actor, critic) = env.action_space, make_networks(config, env)

    def act(held: Any, observation: Array, luck: tuple[Array, Array]) -> tuple[Any, Array, Any]:
        (preference, memory), (drawn, noise) = held, luck
        preference = jax_helpers.where(preference.any(axis=-1), preference, drawn)  # An episode's end clears it.
        seen = policies.inputs(observation, state.observation_stats, preference)
        logits = actor.apply(state.actor, seen, memory)
        action = space.sample(logits, noise)
        memory = networks.remember((actor, critic), (state.actor, state.critic), seen, memory)
        return (preference, memory), space.to_env(action, config.squash_actions), (logits, action)

    shape = (config.rollout_steps, *state.preferences.shape)
    luck, held = (draw(config, draw_key, shape), space.noise(noise_key, *shape[:2])), (state.preferences, state.memory)
    envs, held, records, steps = batch.collect(env, state.envs, held, act, luck, env_key)
    preference, steps = steps.next_memory[0], steps._replace(memory=steps.memory[1], next_memory=steps.next_memory[1])
    steps = steps.taken(space, records[0], records[1], config.squash_actions)
    return state._replace(envs=envs, preferences=held[0], memory=held[1]), preference, steps


def estimate(
    config: Config, env: Env, state: State, preference: Array, steps: Transition, clock: Clock
) -> tuple[State, Estimates]:
    """A_g. A step's next value is under the same preference, also where its episode was cut."""
    groups, rate = preference_space(config, env).groups, stepping.discount_rate(env, config.gamma)
    reward = limit_rewards.filled_in(groups, groups.rewards(steps.rewards), steps, state.return_stats.mean, rate)
    hearing = silence.Listener(config.silence_updates).hear(state.rules["silence"], reward, steps, groups.is_task)

    def value(seen: Array, memory: Any) -> Array:
        return networks.denormalize(make_networks(config, env)[1].apply(state.critic, seen, memory), state.return_stats)

    inputs = partial(policies.inputs, stats=state.observation_stats, preference=preference)
    seen = steps._replace(observation=inputs(steps.observation), next_observation=inputs(steps.next_observation))
    estimates = returns.estimate(value, reward, seen, config.gamma, config.gae_lambda, clock.warming_up)
    return state._replace(rules=state.rules | {"silence": hearing}), estimates


def rescale_critic(state: State, estimates: Estimates, clock: Clock, value_decay: Any) -> State:
    """Move the value heads' units, and rescale the heads so that their values stay as they were."""
    stats = moments.fold(state.return_stats, estimates.return_stats, jnp.where(clock.warming_up, 1.0, value_decay))
    return state._replace(critic=networks.preserve_values(state.critic, state.return_stats, stats), return_stats=stats)


def weigh(
    config: Config, env: Env, state: State, preference: Array, steps: Transition, estimates: Estimates, clock: Clock
) -> tuple[State, Samples, Metrics]:
    """Samples whose advantages are p_g Â_g / Z(p). A limit pulls λ(p) times as hard as the preference does."""
    space, rules, speaking = preference_space(config, env), state.rules, state.rules["silence"].speaking
    scale = (state.return_stats.std + 1e-6 * state.return_stats.magnitude) * speaking
    advantages = moments.divide(estimates.advantages - estimates.advantage_stats.mean, scale)
    targets = networks.value_targets(estimates.returns, state.return_stats)
    samples = Samples.of(steps, state.observation_stats, advantages, targets, shares=preference)

    fixed = space.groups.vector(config.group_weights, FIXED_SHARE) * ~space.groups.is_limit
    shares = jnp.broadcast_to(fixed, advantages.shape).at[..., space.heads].set(preference)
    if count := len(space.groups.limits):
        found = gradients.of_groups(make_networks(config, env)[0], state.actor, env.action_space, samples)
        gram = gradients.averaged(rules["gram"], found, scale)
        lengths = jnp.sqrt(jnp.diag(gram.matrix))
        multipliers, steered = make_steering(space).update(rules["limits"], preference, steps, clock)
        pulls = multipliers * jnp.linalg.norm(shares * lengths, axis=-1, keepdims=True)
        shares = shares.at[..., -count:].set(moments.divide(pulls, lengths[-count:]))
        rules = rules | {"gram": gram, "limits": steered}

    deviation = moments.divide(estimates.advantage_stats.std, scale)
    weights = moments.divide(shares, jnp.linalg.norm(shares * deviation, axis=-1, keepdims=True))
    weighing = {"advantage_std": deviation, "sigma": state.return_stats.std, "silent": 1.0 - speaking}
    weighing["weight"] = moments.mean(weights, steps.valid) * speaking
    return state._replace(rules=rules), samples._replace(advantages=weights * advantages), weighing


def actor_loss(actor: Params, config: Config, env: Env, samples: Samples) -> tuple[Array, Metrics]:
    distribution = partial(env.action_space.distribution, squash=config.squash_actions)
    logits = make_networks(config, env)[0].apply(actor, samples.observation, samples.memory, config.rollout_steps)
    now = distribution(logits)
    ratio = jnp.exp(now.log_prob(samples.action) - samples.log_prob)[:, None]
    clipped = jnp.clip(ratio, 1 - config.clip_range, 1 + config.clip_range)
    surrogate = jnp.minimum(ratio * samples.advantages, clipped * samples.advantages).sum(axis=1)
    kl = now.kl_divergence(distribution(samples.logits))
    loss = -jnp.mean(samples.valid * (surrogate - config.kl_coef * kl + config.entropy_coef * now.entropy()))
    clip_fraction = jnp.mean((ratio - 1) * jnp.sign(samples.advantages) > config.clip_range, axis=0)
    return loss, {"kl": kl.mean(), "clip_fraction": clip_fraction}


def critic_loss(critic: Params, config: Config, env: Env, samples: Samples) -> tuple[Array, Metrics]:
    values = make_networks(config, env)[1].apply(critic, samples.observation, samples.memory, config.rollout_steps)
    errors = (values - samples.targets) ** 2
    return 0.5 * jnp.mean(samples.valid * jnp.sum(errors, axis=1)), {}


def learn(
    config: Config, env: Env, state: State, steps: Transition, samples: Samples, clock: Clock, key: Array
) -> tuple[State, Metrics]:
    """Improve the policy and fit the values. The entropy bonus fades, since it blurs the front."""
    usual = 0.0 if isinstance(env.action_space, Box) else DISCRETE_ENTROPY
    first: Any = usual if config.entropy_coef is None else config.entropy_coef
    config = replace(config, entropy_coef=first * jnp.clip(1 - 1.25 * clock.planned, 0, 1))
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


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    rollout_key, shuffle_key = jax.random.split(key)
    clock = budget.clock(config, env, iteration)
    state, preference, steps = roll_out(config, env, state, rollout_key)
    state, estimates = estimate(config, env, state, preference, steps, clock)
    state = rescale_critic(state, estimates, clock, config.value_decay)
    state, samples, per_head = weigh(config, env, state, preference, steps, estimates, clock)
    state, losses = learn(config, env, state, steps, samples, clock, shuffle_key)
    per_head |= estimates.metrics(steps.valid) | {"clip_fraction": losses.pop("clip_fraction")}
    return state, stepping.episode_metrics(env, steps) | losses | preference_space(config, env).groups.label(per_head)


def policy(config: Config, env: Env, state: State, preference: Array | None = None) -> Policy:
    """`preference` has a share for each of `preference_space(config, env).objectives`. None gives equal ones."""
    actor, _ = make_networks(config, env)
    shares = jnp.asarray(preference_space(config, env).vector(None) if preference is None else preference)
    return policies.actor_policy(actor, state.actor, state.observation_stats, config.squash_actions, shares)


def make_train(config: Config, env: Env) -> Train:
    """A pure `train(key)` that gives the last state and each update's metrics. Jit it; vmap it over keys."""
    return training.train_function(config, env, init, update, check)
