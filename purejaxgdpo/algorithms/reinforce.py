"""REINFORCE (Williams 1992): the policy gradient, estimated from whole episodes.

With r = Σ_k reward_weight_k · r_k and G_t = Σ_l γ^l r_{t+l}, the gradient is E Σ_t Ψ_t ∇log π(a_t|s_t), where

    episode_return   Ψ_t = G_0
    reward_to_go     Ψ_t = G_t
    baseline         Ψ_t = G_t − V(s_t, t)

The last two need a factor γ^t to be exactly the gradient of E G_0, which most implementations leave out.
The objective is the return up to the step limit, so the baseline sees the clock.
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
from purejaxgdpo.core.returns import discounted_sums
from purejaxgdpo.core.settings import Count, EnvCount, Fraction, NonNegative, Positive, Precision, Steps, Weights
from purejaxgdpo.envs import Env
from purejaxgdpo.envs.rollout import episodes
from purejaxgdpo.envs.rollout.stepping import Transition, episode_metrics

__all__ = ["Config", "State", "init", "make_train", "policy", "update"]

PRESETS = "reinforce"  # Whose tuned settings the command line starts from. A copy of this file keeps them.


@configs.pytree
class Config:
    total_steps: Steps = 1_000_000  # Simulated steps. Each episode is simulated up to the step limit.
    num_envs: EnvCount = 16  # Episodes in a batch.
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
    estimator: Literal["episode_return", "reward_to_go", "baseline"] = "baseline"  # Ψ_t.
    exact_discounting: bool = False  # Multiply reward_to_go's and baseline's Ψ_t by γ^t.


class State(NamedTuple):
    actor: Params
    critic: Params | None
    opt_states: tuple[optax.OptState, optax.OptState]
    observation_stats: Moments | None
    return_stats: Moments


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
    actor_key, critic_key = jax.random.split(key)
    actor = make_actor(config, env).init(actor_key, jnp.zeros(env.observation_size))
    critic = None
    if config.estimator == "baseline":
        critic = make_critic(config, env).init(critic_key, jnp.zeros(env.observation_size + 1))
    return State(
        actor=actor,
        critic=critic,
        opt_states=(make_optimizer(config, 0.0).init(actor), critic and make_optimizer(config, 0.0).init(critic)),
        observation_stats=moments.empty(env.observation_size) if config.normalize_observations else None,
        return_stats=moments.empty(),
    )


def rollout(config: Config, env: Env, state: State, key: Array) -> tuple[Array, Array, Transition]:
    """Whole episodes, one per column: the policy's logits, its actions and their transitions, all [T, N, ...]."""
    noise_key, env_key = jax.random.split(key)
    space, actor = env.action_space, make_actor(config, env)

    def act(observation: Array, noise: Array) -> tuple[Array, tuple[Array, Array]]:
        logits = actor.apply(state.actor, moments.normalize_observation(observation, state.observation_stats))
        action = space.sample(logits, noise)
        return space.to_env(action, config.squash_actions), (logits, action)

    noise = space.noise(noise_key, env.max_steps, config.num_envs // devices.count())
    (logits, actions), steps = episodes.collect(env, act, noise, env_key)
    return logits, actions, steps


def rewards_to_go(config: Config, env: Env, steps: Transition) -> Array:
    reward = rewards.weighted_sum(steps.rewards, rewards.term_weights(env.reward_weights, config.reward_weights))
    return discounted_sums(reward, config.gamma)


def baseline(critic: Params, config: Config, env: Env, observation: Array) -> Array:
    """V(s_t, t), in normalised units."""
    clock = jnp.broadcast_to(jnp.linspace(-1, 1, env.max_steps)[:, None, None], (*observation.shape[:2], 1))
    return make_critic(config, env).apply(critic, jnp.concatenate([observation, clock], axis=-1))[..., 0]


def score_weights(config: Config, env: Env, state: State, observation: Array, to_go: Array) -> Array:
    """Ψ_t. The baseline was fitted to earlier batches only, so it adds no bias."""
    if config.estimator == "episode_return":
        return jnp.broadcast_to(to_go[0], to_go.shape)
    if state.critic is not None:
        to_go -= networks.denormalize(baseline(state.critic, config, env, observation), state.return_stats)
    return to_go * config.gamma ** jnp.arange(env.max_steps)[:, None] if config.exact_discounting else to_go


def actor_loss(
    actor: Params, config: Config, env: Env, observation: Array, action: Array, weight: Array, valid: Array
) -> Array:
    """Summed over each episode and averaged over the episodes, so its gradient is minus the estimate itself."""
    now = env.action_space.distribution(make_actor(config, env).apply(actor, observation))
    return -jnp.sum(valid * (weight * now.log_prob(action) + config.entropy_coef * now.entropy()), axis=0).mean()


def critic_loss(critic: Params, config: Config, env: Env, observation: Array, target: Array, valid: Array) -> Array:
    return 0.5 * jnp.mean(valid * (baseline(critic, config, env, observation) - target) ** 2)


def fit_baseline(
    config: Config, env: Env, state: State, observation: Array, to_go: Array, valid: Array, learning_rate: Array
) -> tuple[State, Metrics]:
    """One gradient step towards this batch's returns, normalised as in ppo.py."""
    if state.critic is None:
        return state, {}
    updated = moments.fold(state.return_stats, moments.measure(to_go, valid), config.value_decay)
    critic, target = (
        networks.preserve_values(state.critic, state.return_stats, updated),
        networks.value_targets(to_go, updated),
    )
    loss, grads = devices.mean(jax.value_and_grad(critic_loss)(critic, config, env, observation, target, valid))
    change, critic_opt = make_optimizer(config, learning_rate).update(grads, state.opt_states[1])
    state = state._replace(critic=optax.apply_updates(critic, change), return_stats=updated)
    return state._replace(opt_states=(state.opt_states[0], critic_opt)), {"critic_loss": loss}


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    # 1. Play whole episodes.
    logits, actions, steps = rollout(config, env, state, key)
    observation = moments.normalize_observation(steps.observation, state.observation_stats)

    # 2. Weigh each step's score.
    to_go = rewards_to_go(config, env, steps)
    weight = score_weights(config, env, state, observation, to_go)

    # 3. One gradient step for the policy, and one for the baseline.
    learning_rate = config.learning_rate * (1 - config.anneal_learning_rate * budget.progress(config, env, iteration))
    loss, grads = devices.mean(
        jax.value_and_grad(actor_loss)(state.actor, config, env, observation, actions, weight, steps.valid)
    )
    change, actor_opt = make_optimizer(config, learning_rate).update(grads, state.opt_states[0])
    state = state._replace(actor=optax.apply_updates(state.actor, change), opt_states=(actor_opt, state.opt_states[1]))
    state, baseline_metrics = fit_baseline(config, env, state, observation, to_go, steps.valid, learning_rate)

    # 4. Move the observation normaliser.
    state = state._replace(observation_stats=moments.observe(state.observation_stats, steps.observation, steps.valid))

    overall = {
        "actor_loss": loss,
        "entropy": moments.mean(env.action_space.distribution(logits).entropy(), steps.valid),
        "learning_rate": learning_rate,
        "actor_grad_norm": optax.tree.norm(grads),
        "score_weight_std": moments.measure(weight, steps.valid).std,
    }
    return state, episode_metrics(env, steps) | baseline_metrics | overall


def policy(config: Config, env: Env, state: State) -> Policy:
    return policies.actor_policy(make_actor(config, env), state.actor, state.observation_stats, config.squash_actions)


def make_train(config: Config, env: Env) -> Train:
    """A pure `train(key)` that gives the last state and each update's metrics. Jit it; vmap it over keys."""
    return training.train_function(config, env, init, update)
