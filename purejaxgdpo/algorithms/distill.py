"""Distillation: a student learns to act as a teacher does, on its own rollouts (Ross et al., arXiv 1011.0686).

The student sees only the actor's part of the observation, o. The teacher may see all of it, s. Its greedy action is a*.

    continuous   minimise E ‖μ(o) − a*(s)‖²       the student acts with a fixed noise around μ
    discrete     minimise E −log π(a*(s) | o)

The student does the acting, so it also learns the way back from its own mistakes. Rewards are only reported.
"""

from dataclasses import field
from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from purejaxgdpo.core import budget, configs, minibatches, moments, networks, optimizers, policies, training
from purejaxgdpo.core.contract import Metrics, Policy, Train
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import Activation, Params
from purejaxgdpo.core.settings import Count, EnvCount, NonNegative, Positive, Precision, Steps
from purejaxgdpo.envs import Box, Env, EnvLike, as_env, teaching
from purejaxgdpo.envs.rollout import batch, stepping
from purejaxgdpo.envs.rollout.stepping import Transition

__all__ = ["Config", "State", "init", "make_train", "policy", "update"]

PRESETS = "distill"  # Whose tuned settings the command line starts from. A copy of this file keeps them.


@configs.pytree
class Config:
    teacher: str | None = None  # The run folder to learn from. from_run and from_checkpoint choose its policy.
    total_steps: Steps = 1_000_000  # Environment steps in the run, warm-up included.
    num_envs: EnvCount = 128  # Environments stepped side by side.
    rollout_steps: Count = 16  # Steps of each environment in a batch.
    epochs: Count = 2  # Passes over each batch.
    minibatches: Count = 8  # Gradient steps in each pass.
    learning_rate: NonNegative = 3e-3  # Adam's step size.
    anneal_learning_rate: bool = True  # Lower it linearly to 0 over the run.
    max_grad_norm: Positive = 0.5  # Clips the gradient.
    hidden_sizes: tuple[Count, ...] = (64, 64)  # The student's layers.
    activation: Activation = "tanh"  # Their nonlinearity.
    encoder: networks.Encoder = "none"  # conv: convolve the observation's pictures first.
    memory: networks.Recurrence = "none"  # gru: the student remembers the episode so far.
    memory_size: Count = 64  # Of the GRU.
    action_std: Positive = 0.1  # The deviation of a continuous student's noise; the action bounds are at ±1.
    squash_actions: bool = False  # Bring continuous actions into bounds by tanh instead of clipping.
    normalize_observations: bool = True  # Standardise them by running statistics.
    warmup_steps: Steps | None = None  # Steps that only set statistics. None: 256 rollouts, within 5% of the run.
    matmul_precision: Precision = "highest"  # For networks and physics. Lower is faster on GPU and TPU.
    schedules: dict[str, tuple[float, ...]] = field(default_factory=dict)  # Floats' values, spread over the run.
    planned_steps: Steps | None = None  # Where schedules and ramps end. None: total_steps. Extending a run sets it.
    task: tuple[str, ...] = ()  # The terms that are reported as the task. Empty: the environment's.


Memories = tuple[networks.Memory | None, chex.ArrayTree]  # The student's and the teacher's.


class State(struct.PyTreeNode):
    actor: Params
    opt_states: tuple[optax.OptState, ...]
    observation_stats: Moments | None
    envs: batch.Batch
    memory: Memories  # With a row for each environment.


class Lessons(NamedTuple):
    observation: Array  # As the student takes it.
    answer: Array  # a*, as the environment takes it.
    valid: Array
    memory: networks.Memory | None


def make_actor(config: Config, env: Env) -> networks.Actor:
    stem = networks.stem(env, config.encoder, config.memory, config.memory_size)
    return networks.Actor(
        space=env.action_space,
        inputs=env.actor_inputs,
        hidden_sizes=config.hidden_sizes,
        activation=config.activation,
        initial_std=config.action_std,
        stem=stem,
    )


def check(config: Config, env: Env) -> None:
    if not (config.teacher or hasattr(env, "teacher")):
        raise InputError("distill needs a teacher: the run folder of a trained policy, as in --teacher runs/first.")


def fresh_memory(config: Config, env: Env, count: int) -> Memories:
    own = make_actor(config, env).stem.fresh_memory(count)
    teachers = jax.vmap(lambda: teaching.teacher_of(env).memory, axis_size=count)()
    return own._replace(critic=None) if own else None, teachers


def init(config: Config, env: Env, key: Array) -> State:
    actor_key, env_key = jax.random.split(key)
    actor = make_actor(config, env).init(actor_key, jnp.zeros(env.observation_size))
    envs = batch.start(env, env_key, config.num_envs)
    return State(
        actor=actor,
        opt_states=optimizers.start(actor),
        observation_stats=moments.empty(env.observation_size) if config.normalize_observations else None,
        envs=envs,
        memory=fresh_memory(config, env, len(envs.observation)),
    )


def roll_out(config: Config, env: Env, state: State, key: Array) -> tuple[State, Transition, Lessons]:
    """The student acts, and at each step the teacher says what it would have done."""
    noise_key, env_key = jax.random.split(key)
    actor, space, count = make_actor(config, env), env.action_space, len(state.envs.observation)

    def act(memory: Memories, observation: Array, noise: Array) -> tuple[Memories, Array, tuple[Array, Array]]:
        seen = moments.normalize_observation(observation, state.observation_stats)
        action = space.sample(actor.apply(state.actor, seen, memory[0]), noise)
        own = networks.remember((actor,), (state.actor,), seen, memory[0])
        theirs, answer = jax.vmap(teaching.teacher_of(env).act, in_axes=(0, 0, None))(memory[1], observation, None)
        return (own, theirs), space.to_env(action, config.squash_actions), (seen, answer)

    noise, fresh = space.noise(noise_key, config.rollout_steps, count), fresh_memory(config, env, count)
    envs, memory, records, steps = batch.collect(env, state.envs, state.memory, act, noise, env_key, fresh)
    seen, answers = records
    return state.replace(envs=envs, memory=memory), steps, Lessons(seen, answers, steps.valid, steps.memory[0])


def actor_loss(actor: Params, config: Config, env: Env, lessons: Lessons) -> tuple[Array, Metrics]:
    space = env.action_space
    logits = make_actor(config, env).apply(actor, lessons.observation, lessons.memory, config.rollout_steps)
    if not isinstance(space, Box):
        loss = -jnp.mean(lessons.valid * space.distribution(logits).log_prob(lessons.answer))
        return loss, {"imitation_error": jnp.mean(logits.argmax(axis=-1) != lessons.answer)}
    mean, bounded = space.sample(logits, 0.0), space.bounded.ravel()
    wanted = moments.divide(lessons.answer - space.center, space.radius).reshape(mean.shape)
    error = jnp.where(bounded & config.squash_actions, jnp.tanh(mean), mean) - wanted
    is_clipped_to_it = bounded & (jnp.abs(wanted) > 1 - 1e-6) & (error * wanted > 0)
    loss = jnp.mean(lessons.valid[:, None] * jnp.where(is_clipped_to_it, 0.0, error) ** 2)
    return loss, {"imitation_error": jnp.sqrt(loss)}


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    rollout_key, shuffle_key = jax.random.split(key)
    clock = budget.clock(config, env, iteration)
    state, steps, lessons = roll_out(config, env, state, rollout_key)
    rate = optimizers.rate(config.learning_rate, config.anneal_learning_rate, clock.progress)
    step = partial(optimizers.step, (actor_loss,), (config, env), rate, config.max_grad_norm)
    learner = (state.actor,), state.opt_states
    learner, losses = minibatches.train(
        step, learner, lessons, shuffle_key, config.epochs, config.minibatches, skip=clock.warming_up
    )
    (actor,), opt_states = learner
    observation_stats = moments.observe(state.observation_stats, steps.observation, steps.valid, env.policy_mirror)
    state = state.replace(actor=actor, opt_states=opt_states, observation_stats=observation_stats)
    return state, stepping.episode_metrics(env, steps) | losses | {"learning_rate": rate}


def policy(config: Config, env: EnvLike, state: State) -> Policy:
    env = as_env(env)
    return policies.actor_policy(make_actor(config, env), state.actor, state.observation_stats, config.squash_actions)


def make_train(config: Config, env: EnvLike) -> Train:
    """A pure `train(key)`, for an environment from `envs.with_teacher`. Jit it; vmap it over keys."""
    configs.require(config, Config)
    return training.train_function(config, as_env(env), init, update, check)
