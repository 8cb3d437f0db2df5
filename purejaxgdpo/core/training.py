"""A whole run from `init` and `update`: its keys, its precision and its loop."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core import budget, devices, rewards, schedules, settings
from purejaxgdpo.core.contract import Check, Init, Metrics, Train, Update, shared_fields
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.jax_helpers import is_key
from purejaxgdpo.envs import task_terms

__all__ = ["train_function"]


def init_key(run_key: Array) -> Array:
    return jax.random.fold_in(run_key, 0)


def update_key(run_key: Array, iteration: ArrayLike) -> Array:
    return devices.local_key(jax.random.fold_in(jax.random.fold_in(run_key, 1), iteration))


def evaluation_key(run_key: Array) -> Array:
    return jax.random.fold_in(run_key, 2)


def precision(config: Any) -> Any:
    """A context in which networks are traced at the configured precision, and physics that has none of its own."""
    return jax.default_matmul_precision(shared_fields(config).matmul_precision)


def checked(config: Any, env: Any, check: Check | None = None) -> Any:
    """`config` with clean values, or an `InputError` if it can't train on `env`."""
    config = schedules.checked(settings.coerced(config))
    budget.check(config, env)
    rewards.term_weights(env.reward_weights, shared_fields(config).reward_weights)
    task_terms.terms(env, shared_fields(config).task)
    if check is not None:
        check(config, env)
        if schedules.of(config):
            check(schedules.at_end(config, 0), env)
    return config


def before_update(config: Any, env: Any, state: Any, iteration: Array) -> tuple[Any, Any, Metrics]:
    """The config and the state with their schedules and curriculum at this update, and those values to log."""
    if not schedules.of(config) and not env._curriculum:
        return config, state, {}
    share = jnp.maximum(budget.planned_progress(config, env, iteration, reaching_one=True), 0.0)
    values = schedules.values_at(config, share)
    logged = {f"schedules/{key}": value for key, value in values.items()}
    if env._curriculum:
        state = jax.tree.map(lambda x: x.at_progress(env, share) if _is_batch(x) else x, state, is_leaf=_is_batch)
        if not (batches := list(filter(_is_batch, jax.tree.leaves(state, is_leaf=_is_batch)))):
            raise InputError("A curriculum needs an algorithm whose environments run on, such as ppo or gdpo.")
        logged["difficulty"] = batches[0].level.difficulty[0]
    return schedules.with_values(config, values), state, logged


def _is_batch(part: Any) -> bool:
    return hasattr(type(part), "at_progress")


def train_function(config: Any, env: Any, init: Init, update: Update, check: Check | None = None) -> Train:
    """A whole run as one pure function: `train(key)` gives the last state, and each metric for every update."""
    config = checked(config, env, check)

    def train(key: Array) -> tuple[Any, Metrics]:
        if not is_key(key):
            key = jax.random.wrap_key_data(key)

        def step(state: Any, iteration: Array) -> tuple[Any, Metrics]:
            now, state, logged = before_update(config, env, state, iteration)
            state, metrics = update(now, env, state, update_key(key, iteration), iteration)
            return state, {**metrics, **logged} if logged else metrics

        with precision(config):
            return jax.lax.scan(step, init(config, env, init_key(key)), jnp.arange(budget.num_updates(config, env)))

    return train
