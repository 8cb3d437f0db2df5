"""Many environments that run without end: each restarts, from a fresh state, as soon as its episode is over."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo import kernels
from purejaxgdpo.core import devices
from purejaxgdpo.core.jax_helpers import in_any_run
from purejaxgdpo.envs.backends import kernel_use
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.envs.rollout import restarts, stepping
from purejaxgdpo.envs.rollout.restarts import Spares
from purejaxgdpo.envs.rollout.stepping import Episode, Transition
from purejaxgdpo.envs.sim2real import curricula

__all__ = ["Batch", "before_and_after", "collect", "collect_with_memory", "start", "step"]

Record = TypeVar("Record")
Memory = TypeVar("Memory")
_LARGE_STATE = 1000  # Scalars. Below this, carrying it all costs less than compiling a step twice.


class Batch(NamedTuple):
    """Every leaf has one row per environment."""

    episode: Episode
    limit: Array  # The step at which this episode is cut.
    key: Array  # With `restarts`, it decides each start state.
    restarts: Array
    level: curricula.Level | None = None
    spares: Spares | None = None  # The next start states.

    @property
    def observation(self) -> Array:
        return self.episode.observation

    def at_progress(self, env: Env, progress: Array) -> "Batch":
        return self._replace(level=self.level and curricula.at_progress(env, self.level, progress))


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
    return _finished(env, batch, after, transition), transition


def collect(
    env: Env, batch: Batch, act: Callable[[Array, Array], tuple[Array, Record]], noise: Array, key: Array
) -> tuple[Batch, Record, Transition]:
    """One step for each row of `noise`. `act(observations, noise)` gives the actions, and anything to record."""
    batch, _, records, steps = collect_with_memory(env, batch, (), (), lambda _, *seen: ((), *act(*seen)), noise, key)
    return batch, records, steps._replace(memory=None, next_memory=None)


def collect_with_memory(
    env: Env,
    batch: Batch,
    memory: Memory,
    fresh_memory: Memory | None,
    act: Callable[[Memory, Array, Any], tuple[Memory, Array, Record]],
    noise: Any,
    key: Array,
) -> tuple[Batch, Memory, Record, Transition]:
    """`collect` for a recurrent policy: `act` also takes and gives the memory, which has a row for each environment.

    A row goes back to that of `fresh_memory`, or to zeros for None, when its episode ends.
    """
    fresh_memory = jax.tree.map(jnp.zeros_like, memory) if fresh_memory is None else fresh_memory

    def one_step(carry: tuple[Batch, Memory], inputs: tuple[Array, Array]) -> tuple[Any, Any]:
        batch, before = carry
        memory, action, record = act(before, batch.observation, inputs[0])
        batch, transition = _step(env, batch, action, inputs[1])
        transition = transition._replace(memory=before, next_memory=memory)
        return (batch, stepping.where(transition.done, fresh_memory, memory)), (record, transition)

    is_large = sum(x.size for x in jax.tree.leaves(batch.episode.state)) >= _LARGE_STATE * len(batch.limit)
    scan: Any = kernels.scan_without_unread if is_large and kernel_use.build(env) else jax.lax.scan
    keys = jax.random.split(key, len(jax.tree.leaves(noise)[0]))
    (after, memory), (records, steps) = scan(one_step, (_with_spares(batch), memory), (noise, keys))
    return _finished(env, batch, after, steps), memory, records, steps


def before_and_after(value: Callable[..., Array], steps: Transition, with_memory: bool = False) -> tuple[Array, Array]:
    """`value` of each step's observation and of its next one, [T, N, ...], in little more than one pass.

    The next observation is that of the next step, except at the batch's end and where an episode was truncated.
    After a termination or an invalid step nothing is bootstrapped, and the second result means nothing.
    `with_memory`, `value` also takes the memory that goes with the observation.
    """
    now = (steps.observation, steps.memory)[: 1 + with_memory]
    later = (steps.next_observation, steps.next_memory)[: 1 + with_memory]
    before = value(*now)

    def at_cut_and_end(x: Array) -> Array:
        index = steps.truncated.argmax(axis=0).reshape(1, -1, *[1] * (x.ndim - 2))
        return jnp.concatenate([jnp.take_along_axis(x, index, axis=0), x[-1:]])

    def with_one_truncation() -> Array:
        cut, last = value(*jax.tree.map(at_cut_and_end, later))
        return stepping.where(steps.truncated, cut[None], jnp.concatenate([before[1:], last[None]]))

    several = in_any_run(steps.truncated.sum(axis=0) > 1)
    return before, jax.lax.cond(several, lambda: value(*later), with_one_truncation)


def _start_states(env: Env, keys: Array, numbers: Array, level: curricula.Level | None) -> Episode:
    def begin(key: Array, number: Array, level: Any) -> Episode:
        return stepping.begin(env, jax.random.fold_in(jax.random.wrap_key_data(key), number), level and level._asdict())

    return jax.vmap(begin)(keys, numbers, level)


def _with_spares(batch: Batch) -> Batch:
    """A curriculum's level may have moved since the spares were computed, so there they count for nothing."""
    return batch if batch.spares and not batch.level else batch._replace(spares=restarts.none_ready(batch.episode))


def _finished(env: Env, before: Batch, after: Batch, steps: Transition) -> Batch:
    return after._replace(level=curricula.after(env, after.level, steps), spares=before.spares and after.spares)


def _step(env: Env, batch: Any, action: Array, key: Array) -> tuple[Batch, Transition]:
    keys = jax.random.split(key, len(batch.limit))
    episode, transition = jax.vmap(functools.partial(stepping.advance, env))(batch.episode, action, keys, batch.limit)

    def next_starts(rows: Array) -> Episode:
        return _start_states(env, *jax.tree.map(lambda x: x[rows], (batch.key, batch.restarts + 1, batch.level)))

    done = transition.done
    spares = restarts.supplied(batch.spares, done, batch.limit - episode.length, next_starts)
    batch = batch._replace(
        episode=stepping.where(done, spares.episode, episode),
        limit=jnp.where(done, stepping.step_limit(env), batch.limit),
        restarts=batch.restarts + done,
        spares=spares._replace(ready=spares.ready & ~done),
    )
    return batch, transition
