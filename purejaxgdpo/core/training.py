"""A whole run from `init` and `update`: its keys, its precision and its loop."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core import budget, devices, rewards, schedules, settings
from purejaxgdpo.core.contract import AnyConfig, Check, Init, Metrics, PyTree, RunConfig, Train, Update, shared_fields
from purejaxgdpo.core.jax_helpers import is_key

if TYPE_CHECKING:
    from purejaxgdpo.envs import Env

__all__ = ["train_function"]


def init_key(run_key: Array) -> Array:
    return jax.random.fold_in(run_key, 0)


def update_key(run_key: Array, iteration: ArrayLike) -> Array:
    return devices.local_key(jax.random.fold_in(jax.random.fold_in(run_key, 1), iteration))


def evaluation_key(run_key: Array) -> Array:
    return jax.random.fold_in(run_key, 2)


def precision(config: RunConfig) -> AbstractContextManager:
    """A context in which networks are traced at the configured precision, and physics that has none of its own."""
    return jax.default_matmul_precision(shared_fields(config).matmul_precision)


def checked(config: AnyConfig, env: "Env", check: Check | None = None) -> AnyConfig:
    """`config`, whose values have their types, with its schedules applied. Raises if it can't train on `env`."""
    config = schedules.checked(config)
    budget.check(config, env)
    rewards.term_weights(env.reward_weights, shared_fields(config).reward_weights)
    if check is not None:
        check(config, env)
        if schedules.of(config):
            check(schedules.at_end(config, 0), env)
    return config


def before_update(config: AnyConfig, env: "Env", state: PyTree, iteration: Array) -> tuple[AnyConfig, PyTree, Metrics]:
    """The config and the state with their schedules and curriculum at this update, and those values to log."""
    graded = list(filter(_has_curriculum, jax.tree.leaves(state, is_leaf=_has_curriculum)))
    if not schedules.of(config) and not graded:
        return config, state, {}
    share = budget.schedule_share(config, env, iteration)
    values = schedules.values_at(config, share)
    logged = {f"schedules/{key}": value for key, value in values.items()}

    # A limit must hold at full difficulty, so there a curriculum gets to it in time, whether that is earned or not.
    has_limits = bool(shared_fields(config).at_most or shared_fields(config).at_least)
    least_difficulty = has_limits * jnp.clip((share - 0.3) / 0.3, 0.0, 1.0)

    def moved(part: PyTree) -> PyTree:
        return part.at_progress(env, share, least_difficulty) if _has_curriculum(part) else part

    if graded:
        state = jax.tree.map(moved, state, is_leaf=_has_curriculum)
        logged["difficulty"] = moved(graded[0]).level.difficulty[0]
    return schedules.with_values(config, values), state, logged


def _has_curriculum(part: PyTree) -> bool:
    return hasattr(type(part), "at_progress") and part.level is not None


def train_function(config: RunConfig, env: "Env", init: Init, update: Update, check: Check | None = None) -> Train:
    """A whole run as one pure function: `train(key)` gives the last state, and each metric for every update."""
    config = checked(settings.coerced(config), env, check)

    def train(key: Array) -> tuple[PyTree, Metrics]:
        if not is_key(key):
            key = jax.random.wrap_key_data(key)

        def step(state: PyTree, iteration: Array) -> tuple[PyTree, Metrics]:
            now, state, logged = before_update(config, env, state, iteration)
            state, metrics = update(now, env, state, update_key(key, iteration), iteration)
            return state, {**metrics, **logged} if logged else metrics

        with precision(config):
            return jax.lax.scan(step, init(config, env, init_key(key)), jnp.arange(budget.num_updates(config, env)))

    return train
