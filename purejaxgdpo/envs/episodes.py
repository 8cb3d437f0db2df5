"""Whole episodes, one per environment: for Monte Carlo methods, and for evaluation."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core.contract import Policy
from purejaxgdpo.envs import stepping
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.envs.stepping import Episode, Transition

__all__ = ["collect", "evaluate"]

Record = TypeVar("Record")


def collect(
    env: Env, act: Callable[[Array, Array], tuple[Array, Record]], noise: Array, key: Array, same_start: int = 1
) -> tuple[Record, Transition]:
    """Play one episode for each column of `noise`, which is [max_steps, N, ...]. `act` is as in `batch.collect`.

    Each run of `same_start` neighbouring episodes shares a start state. Steps after an episode's end are invalid,
    and so is all of an episode that went non-finite, since its return is unknown.
    """
    steps, count = noise.shape[:2]
    start_key, step_key = jax.random.split(key)
    starts = jax.vmap(lambda key: stepping.begin(env, key))(jax.random.split(start_key, count // same_start))
    starts = jax.tree.map(lambda x: jnp.repeat(x, same_start, axis=0), starts)

    def one_step(carry: tuple[Episode, Array], inputs: tuple[Array, Array]) -> tuple[Any, Any]:
        action, record = act(carry[0].observation, inputs[0])
        episodes, running, transition = _advance(env, *carry, action, inputs[1])
        return (episodes, running), (record, transition)

    inputs = noise, jax.random.split(step_key, steps)
    _, (records, transitions) = jax.lax.scan(one_step, (starts, jnp.ones(count, bool)), inputs)
    valid = transitions.valid & transitions.finished.any(axis=0)
    return records, transitions._replace(valid=valid, rewards=transitions.rewards * valid[..., None])


def evaluate(env: Env, policy: Policy, key: Array, episodes: int = 64, greedy: bool = False) -> dict[str, Array]:
    """Mean results of fresh, whole episodes, under the names that training reports them by."""
    start_key, loop_key = jax.random.split(key)

    def one_step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        time, playing, running, memory = carry
        action_key, step_key = jax.random.split(jax.random.fold_in(loop_key, time))
        action_keys = None if greedy else jax.random.split(action_key, episodes)
        memory, action = jax.vmap(policy.act)(memory, playing.observation, action_keys)
        playing, running, _ = _advance(env, playing, running, action, step_key)
        return time + 1, playing, running, memory

    starts = jax.vmap(lambda key: stepping.begin(env, key))(jax.random.split(start_key, episodes))
    memory = jax.vmap(lambda _: policy.memory)(jnp.arange(episodes))
    _, ended, _, _ = jax.lax.while_loop(
        lambda carry: carry[2].any(), one_step, (jnp.int32(0), starts, jnp.ones(episodes, bool), memory)
    )
    return stepping.summarize(env, ended.totals, ended.length, ended.sound, ~ended.sound)


def _advance(env: Env, before: Episode, running: Array, action: Array, key: Array) -> tuple[Episode, Array, Transition]:
    """Step the episodes that are still running; the others keep their last state."""
    after, transition = jax.vmap(functools.partial(stepping.advance, env, limit=env.max_steps))(
        before, action, jax.random.split(key, len(running))
    )
    flags = {
        name: getattr(transition, name) & running for name in ("terminated", "truncated", "valid", "broken", "finished")
    }
    transition = transition._replace(**flags)
    return stepping.where(running, after, before), running & ~transition.done, transition
