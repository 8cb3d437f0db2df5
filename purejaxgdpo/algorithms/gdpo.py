"""GDPO: PPO in which each group of reward terms has its own value head, advantage scale and clipped loss.

With ρ = π(a|s) / π_old(a|s), and for each reward group g:

    A_g = GAE(r_g, V_g)                           r_g is the weighted sum of the group's terms
    Â_g = (A_g − μ_g) / (σ_g + eps)               μ_g and σ_g are moving averages
    L_g = E min(ρ Â_g, clip(ρ, 1 − ε, 1 + ε) Â_g)
    maximise Σ_g w_g L_g − β KL(π ‖ π_ref) + c H(π)

The task's groups keep the reward's own ratios. With d_g the policy gradient of Â_g, every other group has

    w_g ∝ priority_g / ‖d_g‖, scaled so that ‖Σ_side w_g d_g‖ = pull · ‖Σ_task w_g d_g‖

A run starts with a warm-up, which sets every running statistic and changes no weight. variants.py has the ablations.
"""

from dataclasses import field
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core import budget, configs, minibatches, moments, networks, optimizers, policies, returns, training
from purejaxgdpo.core.budget import Clock
from purejaxgdpo.core.contract import Metrics, Policy, Train
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.minibatches import Samples
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import Activation, Params
from purejaxgdpo.core.settings import Count, EnvCount, Fraction, NonNegative, Positive, Precision, Steps, Weights
from purejaxgdpo.envs import Env, grouping
from purejaxgdpo.envs.rollout import batch, stepping
from purejaxgdpo.envs.rollout.stepping import Transition
from purejaxgdpo.rules import Rule, falls, gradients, head_start, limit_rewards, multipliers, noise, silence, weightings
from purejaxgdpo.rules.weightings import Evidence

__all__ = ["Config", "State", "init", "make_train", "policy", "reestimate", "update"]

PRESETS = "gdpo"  # Whose tuned settings the command line starts from. A copy of this file keeps them.

# A new rule is one more line.
WEIGHTINGS = {
    "auto": lambda c, groups: auto(c.side_pull),
    "fixed": lambda c, groups: weightings.fixed(),
    "adaptive": lambda c, groups: weightings.adaptive(temperature=0.5, decay=decay(c)),
}
LISTENER = silence.Listener(patience=20, drift_ratio=3.0)  # A group that says nothing of the actions has w_g = 0.
FINAL_STD = 0.09  # With side groups and no entropy bonus, the action noise is led down to this over the run.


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
    task: tuple[str, ...] = ()  # The terms that are the task; "*" is the reward as written. Empty: the environment's.
    side_pull: NonNegative | None = None  # Of all side groups, as a share of the task's pull. None: 0.4 √their number.
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)  # Each group's terms. Empty: one each.
    group_weights: Weights = field(default_factory=dict)  # Priorities, or w_g if weighting is fixed. 1 if not named.
    at_most: dict[str, float] = field(default_factory=dict)  # Limits on a raw term's or a metric's mean per step.
    at_least: dict[str, float] = field(default_factory=dict)  # The same, from below.
    ema_decay: Fraction | None = None  # Weight of the past in μ_g and σ_g. None: 0.99 under auto, and otherwise 0.
    kl_coef: NonNegative = 0.01  # β: weight of the KL penalty.
    kl_reference: Literal["collecting", "frozen"] = "collecting"  # π_ref: the batch's policy, or the run's first.
    weighting: Literal[*WEIGHTINGS] = "auto"  # How w_g is set.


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
    advantage_stats: Moments  # μ_g and σ_g.
    reference: tuple[Params, Moments | None] | None  # A frozen π_ref, with its own normaliser.


def make_groups(config: Config, env: Env) -> Any:
    task = config.task if config.weighting == "auto" else None
    return grouping.of(env, config.groups, task, config.reward_weights, config.at_most, config.at_least)


def make_networks(config: Config, env: Env) -> tuple[Any, Any]:
    """The actor and the critic. Another architecture goes here."""
    heads = len(make_groups(config, env).names)
    stem = networks.stem(env, config.encoder, config.memory, config.memory_size)
    layers = config.hidden_sizes, config.activation, config.initial_std
    actor = networks.Actor(env.action_space, env.actor_inputs, *layers, stem, config.state_dependent_std)
    return actor, networks.Critic(heads, config.critic_sizes or config.hidden_sizes, config.activation, stem)


def make_weighting(config: Config, groups: Any) -> Rule:
    return multipliers.holding(groups.limits, WEIGHTINGS[config.weighting](config, groups))


def auto(side_pull: Any) -> Rule:
    """The default weighting. Its pull starts low, and rises to `side_pull` while the task can spare it."""
    inside_task = weightings.own_ratios()

    def weigh(state: Any, priorities: Array, evidence: Evidence) -> tuple[Array, Any]:
        groups, gram = evidence.groups, evidence.gram
        usual, state = inside_task.update(state, 1.0 * (priorities * groups.is_task > 0), evidence)
        weights = usual * priorities
        if groups.side:
            # By default each of n side groups gets 0.4 of the task's pull, which adds up to 0.4 √n if they disagree.
            most = 0.4 * jnp.sqrt(jnp.sum(priorities * groups.is_side > 0)) if side_pull is None else side_pull
            first = 0.33 * jnp.minimum(most, 1.0)
            pull = first + (most - first) * evidence.falls.ramp.height
            sides = moments.divide(priorities * groups.is_side, jnp.sqrt(jnp.diag(gram)))
            weights += sides * moments.divide(pull * gradients.length(weights, gram), gradients.length(sides, gram))
        return weights * moments.divide(evidence.size(usual), evidence.size(weights)), state

    return Rule(inside_task.init, weigh)


def decay(config: Config) -> Any:
    """Averages that lag a growing reward distort fixed weights. Automatic ones undo σ_g, so there they do no harm."""
    return 0.99 * (config.weighting == "auto") if config.ema_decay is None else config.ema_decay


def check(config: Config, env: Env) -> None:
    grouping.check_priorities(make_groups(config, env), config.group_weights)
    if config.kl_reference == "frozen" and config.memory != "none":
        raise InputError("kl_reference = 'frozen' needs memory = 'none', since the reference keeps no memory.")


def init(config: Config, env: Env, key: Array) -> State:
    actor_key, critic_key, env_key = jax.random.split(key, 3)
    actor_network, critic_network = make_networks(config, env)
    actor = actor_network.init(actor_key, jnp.zeros(env.observation_size))
    critic = critic_network.init(critic_key, jnp.zeros(env.observation_size))
    observation_stats = moments.empty(env.observation_size) if config.normalize_observations else None
    envs, heads = batch.start(env, env_key, config.num_envs), critic_network.heads
    rules = {"falls": falls.start(), "silence": silence.start(heads), "gram": gradients.start(heads)}
    return State(
        actor=actor,
        critic=critic,
        opt_states=optimizers.start(actor, critic),
        rate_factor=optimizers.first_factor(config.kl_target),
        observation_stats=observation_stats,
        return_stats=moments.empty(heads),
        envs=envs,
        memory=actor_network.stem.fresh_memory(len(envs.observation)),
        rules=rules | head_start.none() | {"weighting": make_weighting(config, make_groups(config, env)).init(heads)},
        advantage_stats=moments.empty(heads),
        reference=(actor, observation_stats) if config.kl_reference == "frozen" else None,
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


def estimate(
    config: Config, env: Env, state: State, steps: Transition, clock: Clock, listener: Any = LISTENER
) -> tuple[State, Evidence]:
    """A_g, from rewards under which no fall pays, and with one more column for each limit."""
    groups, rate = make_groups(config, env), stepping.discount_rate(env, config.gamma)
    written = groups.rewards(steps.rewards)
    reward, fallen = falls.charge(state.rules["falls"], groups, written, steps, 1 / rate, clock)
    reward = limit_rewards.filled_in(groups, reward, steps, state.return_stats.mean, rate)

    def value(observation: Array, memory: Any) -> Array:
        seen = moments.normalize_observation(observation, state.observation_stats)
        return networks.denormalize(make_networks(config, env)[1].apply(state.critic, seen, memory), state.return_stats)

    estimates = returns.estimate(value, reward, steps, config.gamma, config.gae_lambda, clock.warming_up)
    hearing = listener.hear(state.rules["silence"], jnp.where(groups.is_limit, reward, written), steps, groups.is_task)
    hearing = listener.with_drift(hearing, state.advantage_stats, estimates.advantage_stats, clock.warming_up)
    state = reestimate(state._replace(rules=state.rules | {"falls": fallen, "silence": hearing}), hearing.stale)
    return state, Evidence(groups, steps, clock, estimates, hearing, fallen)


def reestimate(state: State, which: Any = True) -> State:
    """Have the next batch replace the reward statistics of all groups, or of those marked in `which`."""
    return_stats, advantage_stats = (moments.forget(x, which) for x in (state.return_stats, state.advantage_stats))
    return state._replace(return_stats=return_stats, advantage_stats=advantage_stats)


def rescale_critic(state: State, estimates: returns.Estimates, clock: Clock, value_decay: Any = 0.99) -> State:
    """Move the value heads' units, and rescale the heads so that their values stay as they were."""
    stats = moments.fold(state.return_stats, estimates.return_stats, jnp.where(clock.warming_up, 1.0, value_decay))
    return state._replace(critic=networks.preserve_values(state.critic, state.return_stats, stats), return_stats=stats)


def normalize(config: Config, state: State, evidence: Evidence) -> tuple[State, Evidence]:
    """Â_g. eps is relative to the returns, so that the reward's units never matter."""
    past, now = state.advantage_stats, evidence.estimates.advantage_stats
    folded = moments.fold(past, now, jnp.where(evidence.clock.warming_up, 1.0, decay(config)))
    running = moments.select(evidence.hearing.sets_scale, folded, past)
    stats = moments.select(running.weight > 0, running, now)  # A group may speak before it has been heard.
    center = now.mean if config.weighting == "auto" else stats.mean  # μ_g lags a growing reward.
    scale = (stats.std + 1e-6 * state.return_stats.magnitude) * evidence.hearing.speaking
    advantages = moments.divide(evidence.estimates.advantages - center, scale)
    evidence = evidence._replace(advantages=advantages, stats=stats, scale=scale, fresh=past.weight == 0)
    return state._replace(advantage_stats=running), evidence


def weigh(config: Config, env: Env, state: State, evidence: Evidence, rule: Any = None) -> tuple[State, Evidence]:
    """w_g, by the configured weighting or by another `rule`."""
    groups, steps, gram = evidence.groups, evidence.steps, state.rules["gram"]
    if groups.side or groups.limits:
        samples = Samples.of(steps, state.observation_stats, evidence.advantages)
        found = gradients.of_groups(make_networks(config, env)[0], state.actor, env.action_space, samples)
        gram = gradients.averaged(gram, found, evidence.scale)
        evidence = evidence._replace(gram=gram.matrix)
    priorities = groups.vector(config.group_weights, 1.0) * evidence.hearing.speaking
    weights, weighting = (rule or make_weighting(config, groups)).update(state.rules["weighting"], priorities, evidence)
    rules = state.rules | {"gram": gram, "weighting": weighting}
    return state._replace(rules=rules), evidence._replace(weights=weights)


def actor_loss(actor: Params, config: Config, env: Env, samples: Samples) -> tuple[Array, Metrics]:
    """No w_g is negative, so the clipped loss of the samples' w_g Â_g is w_g L_g."""
    distribution = partial(env.action_space.distribution, squash=config.squash_actions)
    logits = make_networks(config, env)[0].apply(actor, samples.observation, samples.memory, config.rollout_steps)
    now = distribution(logits)
    ratio = jnp.exp(now.log_prob(samples.action) - samples.log_prob)[:, None]
    clipped = jnp.clip(ratio, 1 - config.clip_range, 1 + config.clip_range)
    surrogate = jnp.minimum(ratio * samples.advantages, clipped * samples.advantages).sum(axis=1)
    kl = now.kl_divergence(distribution(samples.logits))
    reference_kl = kl if samples.reference_logits is None else now.kl_divergence(distribution(samples.reference_logits))
    loss = -jnp.mean(samples.valid * (surrogate - config.kl_coef * reference_kl + config.entropy_coef * now.entropy()))
    clip_fraction = jnp.mean((ratio - 1) * jnp.sign(samples.advantages) > config.clip_range, axis=0)
    return loss, {"kl": kl.mean(), "reference_kl": reference_kl.mean(), "clip_fraction": clip_fraction}


def critic_loss(critic: Params, config: Config, env: Env, samples: Samples) -> tuple[Array, Metrics]:
    values = make_networks(config, env)[1].apply(critic, samples.observation, samples.memory, config.rollout_steps)
    errors = make_groups(config, env).critic_weights * (values - samples.targets) ** 2
    return 0.5 * jnp.mean(samples.valid * jnp.sum(errors, axis=1)), {}


def learn(
    config: Config, env: Env, state: State, evidence: Evidence, key: Array, loss: Any = actor_loss, std: Any = FINAL_STD
) -> tuple[State, Metrics]:
    """Improve the policy and fit the values."""
    steps, clock = evidence.steps, evidence.clock
    targets = networks.value_targets(evidence.estimates.returns, state.return_stats)
    reference = policies.reference_logits(make_networks(config, env)[0], state.reference, steps.observation)
    samples = Samples.of(steps, state.observation_stats, evidence.weights * evidence.advantages, targets, reference)
    rate = optimizers.rate(config.learning_rate, config.anneal_learning_rate, clock.progress, state.rate_factor)
    share = head_start.actor_share(state.rules, clock)  # 1, unless a new critic must catch up with a trained policy.
    step = partial(optimizers.step, (loss, critic_loss), (config, env), (share * rate, rate), config.max_grad_norm)
    learner, passes = ((state.actor, state.critic), state.opt_states), (config.epochs, config.minibatches)
    ((actor, critic), opt_states), losses = minibatches.train(step, learner, samples, key, *passes, clock.warming_up)
    is_led = (share * rate > 0) & (config.entropy_coef == 0)
    actor = noise.led(state.actor, actor, config.initial_std, std, evidence, is_led)
    factor = optimizers.next_factor(state.rate_factor, losses["kl"], config.kl_target, clock.warming_up | (share < 1))
    # Last, so that every ρ began at 1.
    seen = moments.observe(state.observation_stats, steps.observation, steps.valid, env.policy_mirror)
    state = state._replace(actor=actor, critic=critic, opt_states=opt_states, rate_factor=factor)
    return state._replace(observation_stats=seen), losses | {"learning_rate": rate}


def report(env: Env, state: State, evidence: Evidence, losses: Metrics) -> Metrics:
    of_groups = evidence.metrics(state.return_stats, losses.pop("clip_fraction"))
    return stepping.episode_metrics(env, evidence.steps) | losses | of_groups


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    rollout_key, shuffle_key = jax.random.split(key)
    clock = budget.clock(config, env, iteration)
    state, steps = roll_out(config, env, state, rollout_key)
    state, evidence = estimate(config, env, state, steps, clock)
    state = rescale_critic(state, evidence.estimates, clock)
    state, evidence = weigh(config, env, *normalize(config, state, evidence))
    state, losses = learn(config, env, state, evidence, shuffle_key)
    return state, report(env, state, evidence, losses)


def policy(config: Config, env: Env, state: State) -> Policy:
    actor, _ = make_networks(config, env)
    return policies.actor_policy(actor, state.actor, state.observation_stats, config.squash_actions)


def make_train(config: Config, env: Env) -> Train:
    """A pure `train(key)` that gives the last state and each update's metrics. Jit it; vmap it over keys."""
    return training.train_function(config, env, init, update, check)
