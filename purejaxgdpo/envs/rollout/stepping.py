"""One environment's episode in array form: a flat observation, a clock, running totals, and no NaN let out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core import devices, moments
from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.spaces import Space
from purejaxgdpo.envs import endings
from purejaxgdpo.envs.backends import physics
from purejaxgdpo.envs.protocol import Env, check_critic_only, settled

__all__ = ["Transition", "episode_metrics", "horizon"]

LARGEST = 1e15  # Beyond this a value is as bad as infinity, because the sum of its squares overflows.


class Episode(NamedTuple):
    state: PyTree
    observation: Array
    sound: Array  # Whether everything so far was finite.
    length: Array
    totals: Array  # [K + 1]: each term's sum so far, then the native return.
    measured: Array  # [2, M]: each metric's sum so far, and the number of steps that had it.
    infinities_measured: Array  # [M]: the number of steps on which each metric was infinite.


class Transition(NamedTuple):
    observation: Array
    next_observation: Array  # Before any reset.
    rewards: Array  # [K], unweighted, in the order of `env.terms`.
    terminated: Array  # By a fall, or at a goal.
    at_goal: Array
    truncated: Array  # By a time limit.
    valid: Array  # False for a step that must be left out. Its rewards are 0.
    broken: Array  # The environment went non-finite here.
    finished: Array  # A whole episode ended here, so its `totals` and `length` may be reported.
    totals: Array
    length: Array
    measured: Array
    readings: Array  # [2, M]: each metric at this step, and whether the step had it.
    infinities: Array  # [M]: on how many of the episode's steps so far each metric was infinite.
    is_infinite: Array  # [M]: whether it is at this step.
    # A rollout fills in the rest, if its policy has them.
    memory: PyTree = None  # A recurrent policy's, from before the observation.
    next_memory: Any = None  # After it, and before any reset.
    logits: Any = None
    action: Any = None  # As it was drawn, before the environment's bounds.
    log_prob: Any = None
    entropy: Any = None

    def taken(self, space: Space, logits: Array, action: Array, squash: bool = False) -> "Transition":
        policy = space.distribution(logits, squash)
        return self._replace(logits=logits, action=action, log_prob=policy.log_prob(action), entropy=policy.entropy())

    @property
    def fell(self) -> Array:
        return self.terminated & ~self.at_goal

    @property
    def done(self) -> Array:
        return self.terminated | self.truncated | self.broken


def _is_sound(x: Array) -> Array:
    return jnp.all(jnp.abs(x) < LARGEST)


def begin(env: Env, key: Array, dials: Mapping[str, Array] | None = None) -> Episode:
    check_critic_only(env)
    state, observation = physics.of(env).reset(key, dials)
    observation = env.flatten(observation)
    sound = _is_sound(observation)
    totals, measured = jnp.zeros(len(env.terms) + 1, jnp.float32), jnp.zeros((2, len(env.metric_names)), jnp.float32)
    observation = jnp.where(sound, observation, 0.0)
    return Episode(settled(env, state), observation, sound, jnp.int32(0), totals, measured, measured[0])


def advance(env: Env, episode: Episode, action: Array, key: Array, limit: Array | int) -> tuple[Episode, Transition]:
    """One step, truncated after `limit` of them. An episode that a shortened limit cuts is not `finished`."""
    step = physics.of(env).step(key, episode.state, action)
    terms = [_scalar(step.rewards[term], f"The term {term!r}") for term in env.terms]
    weighted = sum(weight * term for weight, term in zip(env.reward_weights.values(), terms, strict=True))
    earned = jnp.stack([*terms, _scalar(weighted if step.native_reward is None else step.native_reward, "The reward")])
    reported = [_scalar((step.metrics or {})[name], f"The metric {name!r}") for name in env.metric_names]
    observation = env.flatten(step.observation)
    if observation.shape != episode.observation.shape:
        sizes = f"{episode.observation.size} numbers after a reset, and {observation.size} after a step"
        raise InputError(f"The observation has {sizes}. It must keep its shape.")

    sound = episode.sound & _is_sound(observation) & _is_sound(earned)
    observation, earned = jnp.where(sound, observation, episode.observation), jnp.where(sound, earned, 0.0)
    length, totals = episode.length + 1, episode.totals + earned
    # XLA in JAX 0.11 crashes on an empty constant under shard_map, which jnp.array([]) is.
    metrics = jnp.stack(reported) if reported else jnp.zeros(0, jnp.float32)
    known = sound & (jnp.abs(metrics) < LARGEST)
    readings = jnp.stack([jnp.where(known, metrics, 0.0), known.astype(jnp.float32)])
    measured = readings + episode.measured
    is_infinite = sound & (jnp.abs(metrics) >= LARGEST)
    infinities = is_infinite + episode.infinities_measured
    terminated = sound & jnp.asarray(step.terminated, bool).reshape(())
    timed_out = jnp.asarray(step.truncated, bool).reshape(()) | (length >= step_limit(env))
    transition = Transition(
        observation=episode.observation,
        next_observation=observation,
        rewards=earned[:-1],
        terminated=terminated,
        at_goal=terminated & endings.is_goal(env, earned[:-1], readings[0], episode.totals[:-1], length),
        truncated=sound & ~terminated & (timed_out | (length >= limit)),
        valid=sound,
        broken=~sound,
        finished=sound & (terminated | timed_out),
        totals=totals,
        length=length,
        measured=measured,
        readings=readings,
        infinities=infinities,
        is_infinite=is_infinite,
    )
    forms: list[Any] = [jax.tree.structure(state) for state in (episode.state, step.state)]
    if forms[0] != forms[1]:
        raise InputError(
            f"The state must keep its form, but it is {forms[0]} after a reset, and {forms[1]} after a step."
        )
    state = jax.tree.map(_as_before, step.state, episode.state)
    return Episode(state, observation, sound, length, totals, measured, infinities), transition


def trace_first_step(env: Env) -> None:
    """It compiles nothing, and finds most faults of an environment."""

    def first_step(key: Array) -> Any:
        return advance(env, begin(env, key), env.action_space.random(key), key, 1)

    jax.eval_shape(first_step, jax.eval_shape(jax.random.key, 0))


def step_limit(env: Env) -> int:
    """`max_steps` as a number that an episode's clock can hold, also if it was written as 1e3."""
    return min(int(env.max_steps), 2**31 - 2)


def horizon(env: Env, gamma: float) -> Array:
    """How many steps ahead a reward still counts."""
    return 1 / jnp.maximum(1 - gamma, 1 / step_limit(env))


def _scalar(value: Any, what: str) -> Array:
    if jnp.size(value) != 1:
        raise InputError(f"{what} must be one number, but it has the shape {jnp.shape(value)}.")
    return jnp.asarray(value, jnp.float32).reshape(())


def _as_before(new: Any, old: Array) -> Array:
    if jnp.issubdtype(jnp.asarray(new).dtype, jnp.floating) and not jnp.issubdtype(old.dtype, jnp.floating):
        raise InputError(f"The environment's state has {old.dtype} values at reset that `step` makes floats.")
    return jnp.asarray(new, old.dtype)


def episode_metrics(env: Env, transitions: Transition) -> dict[str, Array]:
    """Means over the whole episodes that ended in a batch, NaN if there were none, and the policy's entropy."""
    metrics = summarize(
        env, transitions, transitions.finished, transitions.broken, transitions.fell, transitions.at_goal
    )
    if transitions.entropy is not None:
        metrics["entropy"] = moments.mean(transitions.entropy, transitions.valid)
    return metrics


def summarize(
    env: Env, ends: Episode | Transition, finished: Array, broken: Array, fell: Array, at_goal: Array
) -> dict[str, Array]:
    """A mean per step weighs all steps alike. An episode that went non-finite counts as one that fell there."""
    episodes, invalid = devices.mean((finished.sum(dtype=jnp.float32), broken.sum(dtype=jnp.float32)))
    ended = finished | broken
    totals, length, falls, goals = (moments.mean(x, ended) for x in (ends.totals, ends.length, fell | broken, at_goal))
    per_step = moments.divide(totals, length)
    unknown = 0.0 if jax.config.values["jax_debug_nans"] else jnp.nan
    totals, per_step, length, falls, goals = (
        jnp.where(episodes + invalid > 0, mean, unknown) for mean in (totals, per_step, length, falls, goals)
    )
    means = {
        "return": totals[-1],
        **{f"rewards/{term}": totals[index] for index, term in enumerate(env.terms)},
        **{f"per_step/{term}": per_step[index] for index, term in enumerate(env.terms)},
        "episode_length": length,
        "fall_rate": falls,
        "goal_rate": goals,
    }
    if env.metric_names:
        sums, counts = moments.mean(ends.measured, ended)
        metrics = jnp.where(counts > 0, moments.divide(sums, counts), unknown)
        means |= {f"metrics/{name}": metrics[index] for index, name in enumerate(env.metric_names)}
    count = devices.count()
    return means | {"episodes": jnp.round(episodes * count), "invalid_steps": jnp.round(invalid * count)}
