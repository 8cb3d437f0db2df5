"""How a run's steps divide into updates."""

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core.contract import RunConfig, shared_fields
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.settings import StepLimit, coerce

if TYPE_CHECKING:
    from purejaxgdpo.envs import Env

__all__ = ["Clock", "clock"]

MAX_UPDATES = 2**31 - 1
MAX_BATCH = 2**30


class Clock(NamedTuple):
    """Where an update stands in its run."""

    progress: Array  # The share of the learning updates before this one, at most 1. Negative in the warm-up.
    planned: Array  # The same, but it stays at 1 after `planned_steps`, so that extending a run undoes no ramp.
    pace: float  # How far `planned` moves in an update.

    @property
    def warming_up(self) -> Array:
        """The warm-up takes the same steps, but its batches count alike and no gradient step is taken."""
        return self.progress < 0


def steps_per_update(config: RunConfig, env: "Env") -> int:
    return config.num_envs * (shared_fields(config).rollout_steps or int(env.max_steps))


def num_updates(config: RunConfig, env: "Env") -> int:
    """Calls of `update` in a run, warm-up included."""
    return config.total_steps // steps_per_update(config, env)


def _planned_updates(config: RunConfig, env: "Env") -> int:
    return (shared_fields(config).planned_steps or config.total_steps) // steps_per_update(config, env)


def warmup_updates(config: RunConfig, env: "Env") -> int:
    """How many first updates only set statistics. By default 256 rollouts, within 5% of the run, or one batch."""
    steps = shared_fields(config).warmup_steps
    if steps is None:
        return max(1, min(256 // config.num_envs, _planned_updates(config, env) // 20))
    return -(-steps // steps_per_update(config, env))


def clock(config: RunConfig, env: "Env", iteration: ArrayLike) -> Clock:
    warmup = warmup_updates(config, env)
    learned, planned = jnp.asarray(iteration) - warmup, max(1, _planned_updates(config, env) - warmup)
    progress = jnp.asarray(learned / (num_updates(config, env) - warmup), jnp.float32)
    return Clock(jnp.minimum(progress, 1.0), jnp.minimum(jnp.asarray(learned / planned, jnp.float32), 1.0), 1 / planned)


def schedule_share(config: RunConfig, env: "Env", iteration: ArrayLike) -> Array:
    """From 0 at the first learning update to 1 at the last planned one."""
    warmup = warmup_updates(config, env)
    length = max(1, _planned_updates(config, env) - warmup - 1)
    return jnp.clip(jnp.asarray((jnp.asarray(iteration) - warmup) / length, jnp.float32), 0.0, 1.0)


def check(config: RunConfig, env: "Env") -> None:
    coerce(StepLimit, env.max_steps, "The environment's max_steps")
    fields, batch = shared_fields(config), steps_per_update(config, env)
    length = "rollout_steps" if fields.rollout_steps else "the step limit"
    described = f"batch of {batch:_} steps (num_envs {config.num_envs} × {length} {batch // config.num_envs})"
    if batch > MAX_BATCH:
        raise InputError(f"The {described} is past the limit of {MAX_BATCH:_}.")
    parts = fields.minibatches
    if batch % parts:
        nearest = min((n for n in range(1, 2 * parts) if batch % n == 0), key=lambda n: abs(n - parts))
        raise InputError(f"minibatches = {parts} does not divide the {described}. The nearest that does is {nearest}.")
    if fields.memory == "gru" and config.num_envs % parts:
        raise InputError(
            f"A GRU learns from whole rollouts, so minibatches = {parts} must divide num_envs = {config.num_envs}."
        )
    warmup = warmup_updates(config, env)
    if num_updates(config, env) <= warmup:
        raise InputError(
            f"total_steps = {config.total_steps:_} is too few for {'the warm-up and ' if warmup else ''}one "
            f"{described}. Raise it to at least {(warmup + 1) * batch:_}, or lower num_envs."
        )
    if num_updates(config, env) > MAX_UPDATES:
        raise InputError(f"total_steps needs more than {MAX_UPDATES:_} updates with a {described}. Enlarge the batch.")
