"""Advantage actor-critic (Mnih et al., arXiv 1602.01783): one gradient step on each batch.

With r = Σ_k reward_weight_k · r_k:

    monte_carlo   A = G_t − V(s_t)                G_t = Σ_l γ^l r_{t+l}
    td            A = r + γ V(s') − V(s)

    maximise E[Â log π(a|s)] + c H(π)             Â is A in the units that normalise the returns

Where the step limit or the end of the batch cuts an episode short, V stands in for the rest of G_t.
"""

from dataclasses import field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxgdpo.core import budget, configs, devices, moments, networks, policies, rewards, training
from purejaxgdpo.core.contract import Metrics, Policy, Train
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import Activation, Params
from purejaxgdpo.core.returns import gae
from purejaxgdpo.core.settings import Count, EnvCount, Fraction, NonNegative, Positive, Precision, Steps, Weights
from purejaxgdpo.envs import Env
from purejaxgdpo.envs.rollout import batch
from purejaxgdpo.envs.rollout.stepping import Transition, episode_metrics

__all__ = ["Config", "State", "init", "make_train", "policy", "update"]

PRESETS = "a2c"  # Whose tuned settings the command line starts from. A copy of this file keeps them.


@configs.pytree
class Config:
    total_steps: Steps = 1_000_000  # Environment steps in the run.
    num_envs: EnvCount = 32  # Environments stepped side by side.
    rollout_steps: Count = 32  # Steps of each environment in a batch.
    learning_rate: NonNegative = 3e-3  # Adam's step size.
    anneal_learning_rate: bool = True  # Lower it linearly to 0 over the run.
    max_grad_norm: Positive = 0.5  # Clips the actor's gradient and the critic's, each alone.
    gamma: Fraction = 0.99  # Discount.
    entropy_coef: NonNegative = 0.0  # c: weight of the entropy bonus.
    hidden_sizes: tuple[Count, ...] = (64, 64)  # Layers of the actor, and of the critic.
    activation: Activation = "tanh"  # Their nonlinearity.
    initial_std: Positive = 1.0  # A continuous policy's first deviation; the action bounds are at ±1.
    squash_actions: bool = False  # Bring continuous actions into bounds by tanh instead of clipping.
    normalize_observations: bool = True  # Standardise them by running statistics.
    value_decay: Fraction = 0.99  # Weight of the past in the statistics that normalise the returns.
    matmul_precision: Precision = "highest"  # For networks and physics. Lower is faster on GPU and TPU.
    schedules: dict[str, tuple[float, ...]] = field(default_factory=dict)  # Floats' values, spread over the run.
    planned_steps: Steps | None = None  # Where schedules and ramps end. None: total_steps. Extending a run sets it.
    reward_weights: Weights = field(default_factory=dict)  # Terms' weights, over the environment's own.
    estimator: Literal["monte_carlo", "td"] = "monte_carlo"  # The advantage.


class State(NamedTuple):
    actor: Params
    critic: Params
    opt_states: tuple[optax.OptState, optax.OptState]
    observation_stats: Moments | None
    return_stats: Moments
    envs: batch.Batch


def make_actor(config: Config, env: Env) -> Any:
    return networks.Actor(
        env.action_space, env.actor_inputs, config.hidden_sizes, config.activation, config.initial_std
    )


def make_critic(config: Config, env: Env) -> Any:
    return networks.Critic(1, config.hidden_sizes, config.activation)


def make_optimizer(config: Config, learning_rate: Any) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(config.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.adam(learning_rate, eps=1e-5)))


def init(config: Config, env: Env, key: Array) -> State:
    actor_key, critic_key, env_key = jax.random.split(key, 3)
    actor = make_actor(config, env).init(actor_key, jnp.zeros(env.observation_size))
    critic = make_critic(config, env).init(critic_key, jnp.zeros(env.observation_size))
    return State(
        actor=actor,
        critic=critic,
        opt_states=(make_optimizer(config, 0.0).init(actor), make_optimizer(config, 0.0).init(critic)),
        observation_stats=moments.empty(env.observation_size) if config.normalize_observations else None,
        return_stats=moments.empty(1),
        envs=batch.start(env, env_key, config.num_envs),
    )


def rollout(config: Config, env: Env, state: State, key: Array) -> tuple[State, Array, Array, Transition]:
    """The policy's logits, its actions and their transitions, all [T, N, ...], with every reward term kept."""
    noise_key, env_key = jax.random.split(key)
    space, actor = env.action_space, make_actor(config, env)

    def act(observation: Array, noise: Array) -> tuple[Array, tuple[Array, Array]]:
        logits = actor.apply(state.actor, moments.normalize_observation(observation, state.observation_stats))
        action = space.sample(logits, noise)
        return space.to_env(action, config.squash_actions), (logits, action)

    noise = space.noise(noise_key, config.rollout_steps, len(state.envs.observation))
    envs, (logits, actions), steps = batch.collect(env, state.envs, act, noise, env_key)
    return state._replace(envs=envs), logits, actions, steps


def estimate(config: Config, env: Env, state: State, steps: Transition) -> tuple[Array, Array]:
    """The advantages and the critic's targets, both [T, N, 1] and in the reward's units."""

    def value(observation: Array) -> Array:
        normalized = moments.normalize_observation(observation, state.observation_stats)
        return networks.denormalize(make_critic(config, env).apply(state.critic, normalized), state.return_stats)

    values, next_values = batch.before_and_after(value, steps)

    reward = rewards.weighted_sum(
        steps.rewards, rewards.term_weights(env.reward_weights, config.reward_weights)[:, None]
    )
    flags = {"terminated": steps.terminated, "truncated": steps.truncated, "valid": steps.valid}
    # The two estimators are the two ends of GAE.
    gae_lambda = {"monte_carlo": 1.0, "td": 0.0}[config.estimator]
    advantages = gae(reward, values, next_values, **flags, gamma=config.gamma, gae_lambda=gae_lambda)
    return advantages, values + advantages


def actor_loss(
    actor: Params, config: Config, env: Env, observation: Array, action: Array, advantage: Array, valid: Array
) -> Array:
    now = env.action_space.distribution(make_actor(config, env).apply(actor, observation))
    return -jnp.mean(valid * (advantage * now.log_prob(action) + config.entropy_coef * now.entropy()))


def critic_loss(critic: Params, config: Config, env: Env, observation: Array, target: Array, valid: Array) -> Array:
    return 0.5 * jnp.mean(valid * (make_critic(config, env).apply(critic, observation) - target)[..., 0] ** 2)


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    # 1. Collect a batch.
    state, logits, actions, steps = rollout(config, env, state, key)

    # 2. Estimate the advantages, and bring them and the targets into the returns' running units.
    raw_advantages, raw_returns = estimate(config, env, state, steps)
    batch_advantages, batch_returns = (moments.measure(x, steps.valid) for x in (raw_advantages, raw_returns))
    updated = moments.fold(state.return_stats, batch_returns, config.value_decay)
    state = state._replace(
        return_stats=updated, critic=networks.preserve_values(state.critic, state.return_stats, updated)
    )
    advantage = networks.value_targets(updated.mean + raw_advantages, updated)[..., 0]
    target = networks.value_targets(raw_returns, updated)

    # 3. One gradient step.
    observation = moments.normalize_observation(steps.observation, state.observation_stats)
    losses = {}
    losses["actor_loss"], actor_grads = jax.value_and_grad(actor_loss)(
        state.actor, config, env, observation, actions, advantage, steps.valid
    )
    losses["critic_loss"], critic_grads = jax.value_and_grad(critic_loss)(
        state.critic, config, env, observation, target, steps.valid
    )
    actor_grads, critic_grads, losses = devices.mean((actor_grads, critic_grads, losses))
    learning_rate = config.learning_rate * (1 - config.anneal_learning_rate * budget.progress(config, env, iteration))
    actor_change, actor_opt = make_optimizer(config, learning_rate).update(actor_grads, state.opt_states[0])
    critic_change, critic_opt = make_optimizer(config, learning_rate).update(critic_grads, state.opt_states[1])
    actor, critic = optax.apply_updates((state.actor, state.critic), (actor_change, critic_change))
    state = state._replace(actor=actor, critic=critic, opt_states=(actor_opt, critic_opt))

    # 4. Move the observation normaliser.
    state = state._replace(observation_stats=moments.observe(state.observation_stats, steps.observation, steps.valid))

    overall = {
        "entropy": moments.mean(env.action_space.distribution(logits).entropy(), steps.valid),
        "learning_rate": learning_rate,
        "actor_grad_norm": optax.tree.norm(actor_grads),
        "critic_grad_norm": optax.tree.norm(critic_grads),
        "explained_variance": moments.explained_variance(batch_advantages, batch_returns)[0],
    }
    return state, episode_metrics(env, steps) | losses | overall


def policy(config: Config, env: Env, state: State) -> Policy:
    return policies.actor_policy(make_actor(config, env), state.actor, state.observation_stats, config.squash_actions)


def make_train(config: Config, env: Env) -> Train:
    """A pure `train(key)` that gives the last state and each update's metrics. Jit it; vmap it over keys."""
    return training.train_function(config, env, init, update)
