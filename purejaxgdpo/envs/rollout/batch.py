"""Many environments that run without end: each restarts, from a fresh state, as soon as its episode is over."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo import kernels
from purejaxgdpo.core import devices, jax_helpers
from purejaxgdpo.envs import wrappers
from purejaxgdpo.envs.backends import kernel_use
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.envs.rollout import restarts, stepping
from purejaxgdpo.envs.rollout.restarts import Spares
from purejaxgdpo.envs.rollout.stepping import Episode, Transition
from purejaxgdpo.envs.sim2real import curricula

__all__ = ["collect", "roll_out", "start"]

Record = TypeVar("Record")
Memory = TypeVar("Memory")
_LARGE_STATE = 1000  # Scalars. Below this, carrying it all costs less than compiling a step twice.


class Batch(NamedTuple):
    """Every leaf has one row per environment."""

    episode: Episode
    limit: Array  # The step at which this episode is cut.
    key: Array  # With `restarts`, it decides each start state.
    restarts: Array
    level: Any  # A `curricula.Level`, if there is a curriculum.
    spares: Spares  # The next start states.

    @property
    def observation(self) -> Array:
        return self.episode.observation

    def at_progress(self, env: Env, progress: Array, least_difficulty: Array) -> "Batch":
        return self._replace(level=curricula.at_progress(env, self.level, progress, least_difficulty))


def start(env: Env, key: Array, num_envs: int, stagger: bool = True) -> Batch:
    """This device's share of `num_envs`. First episodes get random limits, so that they don't all end together."""
    count = num_envs // devices.count()
    limit_key, start_key = jax.random.split(devices.local_key(key))
    longest = stepping.step_limit(env)
    limit = jax.random.randint(limit_key, (count,), 1 if stagger else longest, longest + 1, jnp.int32)
    keys, numbers = jax.random.key_data(jax.random.split(start_key, count)), jnp.zeros(count, jnp.uint32)
    level = curricula.first_level(env, count)
    episode = _start_states(env, keys, numbers, level)
    return Batch(episode, limit, keys, numbers, level, restarts.none_ready(episode))


def step(env: Env, batch: Batch, action: Array, key: Array) -> tuple[Batch, Transition]:
    """One step of every environment, for a loop of your own. `collect` gives the same results."""
    after, transition = _step(env, _with_spares(batch), action, key)
    return after._replace(level=curricula.after(env, after.level, transition)), transition


def roll_out(
    env: Env, batch: Batch, memory: Memory, decide: Callable[..., Any], length: int, squash: bool, key: Array
) -> tuple[Batch, Memory, Transition]:
    """`length` steps [T, N, ...] of a policy, for which `decide(observations, memory)` gives logits and next memory."""
    noise_key, env_key = jax.random.split(key)
    space = env.action_space

    def act(memory: Memory, observation: Array, noise: Array) -> tuple[Memory, Array, tuple[Array, Array]]:
        logits, memory = decide(observation, memory)
        action = space.sample(logits, noise)
        return memory, space.to_env(action, squash), (logits, action)

    noise = space.noise(noise_key, length, len(batch.limit))
    batch, memory, records, steps = collect(env, batch, memory, act, noise, env_key)
    return batch, memory, steps.taken(space, *records, squash=squash)


def collect(
    env: Env,
    batch: Batch,
    memory: Memory,
    act: Callable[[Memory, Array, Any], tuple[Memory, Array, Record]],
    noise: Any,
    key: Array,
    fresh_memory: Memory | None = None,
) -> tuple[Batch, Memory, Record, Transition]:
    """One step for each row of `noise`. `act(memory, observations, noise)` gives memory, actions and any record.

    The memory may be None. Its row goes back to that of `fresh_memory`, or to zeros, when its episode ends.
    """
    fresh_memory = jax.tree.map(jnp.zeros_like, memory) if fresh_memory is None else fresh_memory

    def one_step(carry: tuple[Batch, Memory], inputs: tuple[Array, Array]) -> tuple[Any, Any]:
        batch, before = carry
        memory, action, record = act(before, batch.observation, inputs[0])
        batch, transition = _step(env, batch, action, inputs[1])
        transition = transition._replace(memory=before, next_memory=memory)
        return (batch, jax_helpers.where(transition.done, fresh_memory, memory)), (record, transition)

    is_large = sum(x.size for x in jax.tree.leaves(batch.episode.state)) >= _LARGE_STATE * len(batch.limit)
    scan: Any = kernels.scan_without_unread if is_large and kernel_use.build(env) else jax.lax.scan
    keys = jax.random.split(key, len(jax.tree.leaves(noise)[0]))
    (after, memory), (records, steps) = scan(one_step, (_with_spares(batch), memory), (noise, keys))
    return after._replace(level=curricula.after(env, after.level, steps)), memory, records, steps


def _start_states(env: Env, keys: Array, numbers: Array, level: curricula.Level | None) -> Episode:
    def begin(key: Array, number: Array, level: Any) -> Episode:
        return stepping.begin(env, jax.random.fold_in(jax.random.wrap_key_data(key), number), level and level._asdict())

    return jax.vmap(begin)(keys, numbers, level)


def _with_spares(batch: Batch) -> Batch:
    """A curriculum's level may have moved since the spares were computed, so there they count for nothing."""
    return batch._replace(spares=restarts.none_ready(batch.episode)) if batch.level else batch


def _step(env: Env, batch: Any, action: Array, key: Array) -> tuple[Batch, Transition]:
    keys = jax.random.split(key, len(batch.limit))
    episode, transition = jax.vmap(functools.partial(stepping.advance, env))(batch.episode, action, keys, batch.limit)

    def next_starts(rows: Array) -> Episode:
        return _start_states(env, *jax.tree.map(lambda x: x[rows], (batch.key, batch.restarts + 1, batch.level)))

    done = transition.done
    starts, spares = restarts.take(batch.spares, done, batch.limit - episode.length, next_starts)
    first = wrappers.carried_over(env, episode.state, starts.state, transition.finished)
    batch = batch._replace(
        episode=jax_helpers.where(done, starts._replace(state=first), episode),
        limit=jnp.where(done, stepping.step_limit(env), batch.limit),
        restarts=batch.restarts + done,
        spares=spares,
    )
    return batch, transition
