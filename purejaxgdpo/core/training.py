"""A whole run from `init` and `update`: its keys, its precision and its loop."""

import warnings
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core import budget, configs, devices, rewards, schedules, settings
from purejaxgdpo.core.contract import AnyConfig, Check, Init, Metrics, PyTree, RunConfig, Train, Update, shared_fields
from purejaxgdpo.core.jax_helpers import is_key
from purejaxgdpo.core.spaces import Discrete

if TYPE_CHECKING:
    from purejaxgdpo.envs import Env

__all__ = ["train_function"]

_FOR_CONTINUOUS_ACTIONS = ("initial_std", "final_std", "action_std", "state_dependent_std", "squash_actions")


def init_key(run_key: Array) -> Array:
    return jax.random.fold_in(run_key, 0)


def update_key(run_key: Array, iteration: ArrayLike) -> Array:
    return devices.local_key(jax.random.fold_in(jax.random.fold_in(run_key, 1), iteration))


def evaluation_key(run_key: Array) -> Array:
    return jax.random.fold_in(run_key, 2)


def precision(config: RunConfig) -> AbstractContextManager:
    """A context in which networks are traced at the configured precision, and physics that has none of its own."""
    return jax.default_matmul_precision(shared_fields(config).matmul_precision)


def check_settings(config: RunConfig, env: "Env", check: Check | None = None) -> None:
    """Raises if it can't train on `env`. Its values have their types, and its schedules have been checked."""
    budget.check(config, env)
    rewards.term_weights(env.reward_weights, shared_fields(config).reward_weights)
    if check is not None:
        check(config, env)
        if schedules.of(config):
            check(schedules.at_end(config, 0), env)

    unused = {}
    if shared_fields(config).memory == "none" and hasattr(config, "memory"):
        unused["memory_size"] = "it is for memory = 'gru'"
    if isinstance(env.action_space, Discrete):
        unused |= dict.fromkeys(_FOR_CONTINUOUS_ACTIONS, "the actions are discrete")
    configs.refuse_unused(config, unused)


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


class Training:
    """The `Train` of an algorithm file. Its config has been checked, and its floats may be traced."""

    def __init__(self, config: RunConfig, env: "Env", init: Init, update: Update) -> None:
        self.config, self.env, self._init, self._update = config, env, init, update
        self.updates = budget.num_updates(config, env)

    def __call__(self, key: Array) -> tuple[PyTree, Metrics]:
        return self.run(self.init(key), key, 0, self.updates)

    def init(self, key: Array) -> PyTree:
        with precision(self.config):
            state = self._init(self.config, self.env, init_key(_typed(key)))
        # With no weak types it has the form of every later state, so that all pieces share one compilation.
        return jax.tree.map(lambda x: x if is_key(x) else jnp.asarray(x, jnp.asarray(x).dtype), state)

    def run(self, state: PyTree, key: Array, first: ArrayLike, count: int) -> tuple[PyTree, Metrics]:
        count = self._checked_count(first, count)

        def step(state: PyTree, iteration: Array) -> tuple[PyTree, Metrics]:
            config, state, logged = before_update(self.config, self.env, state, iteration)
            state, metrics = self._update(config, self.env, state, update_key(_typed(key), iteration), iteration)
            return state, metrics | logged

        with precision(self.config):
            if count > 1:
                return jax.lax.scan(step, state, jnp.arange(count) + first)
            state, metrics = step(state, jnp.asarray(first))  # A loop around it would only take longer to compile.
            return state, jax.tree.map(lambda x: jnp.asarray(x)[None], metrics)

    def _checked_count(self, first: ArrayLike, count: int) -> int:
        count = settings.coerce(Annotated[int, settings.Range(1, budget.MAX_UPDATES)], count, "count")
        if not settings.is_traced(first) and settings.coerce(settings.Steps, first, "first") + count > self.updates:
            notice = f"total_steps gives {self.updates} updates. After those, an annealed learning rate is 0."
            warnings.warn(notice, stacklevel=3)
        return count


def _typed(key: Array) -> Array:
    return key if is_key(key) else jax.random.wrap_key_data(key)


def train_function(config: RunConfig, env: "Env", init: Init, update: Update, check: Check | None = None) -> Train:
    """A whole run as one pure function, after checking its settings."""
    config = schedules.checked(settings.coerced(config))
    check_settings(config, env, check)
    return Training(config, env, init, update)
