"""A difficulty from 0 to 1 that rises with the run's progress, or with the share of episodes that succeed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core import devices, moments
from purejaxgdpo.core.errors import match_keys
from purejaxgdpo.core.settings import Fraction, coerce, coerced, field_types
from purejaxgdpo.envs import limits
from purejaxgdpo.envs.protocol import Env, runtime
from purejaxgdpo.envs.rollout.stepping import Transition


@dataclass(frozen=True)
class Curriculum:
    """An episode succeeds if it keeps to all these bounds. With none, the difficulty reaches 1 at half of the run."""

    at_most: Mapping[str, float] = field(default_factory=dict)
    at_least: Mapping[str, float] = field(default_factory=dict)
    step: Fraction = 0.2  # The rise when each environment has had one success.


class Level(NamedTuple):
    """What new episodes start with. It has a row for each environment, and all rows agree."""

    progress: Array
    difficulty: Array


def option(typed: object) -> Curriculum | None:
    """From true, false, or a table whose keys are as in `at_most.tracking_error`."""
    if not isinstance(typed, Mapping):
        return Curriculum() if coerce(bool, typed, "env_options.curriculum, unless it is a table,") else None
    table: dict[str, Any] = {}
    for key, value in typed.items():
        name, dot, entry = key.partition(".")
        table[name] = {**table.get(name, {}), entry: value} if dot else value
    return coerced(Curriculum(**match_keys(table, field_types(Curriculum), "entry of env_options.curriculum")))


def first_level(env: Env, count: int) -> Level | None:
    return runtime(env).curriculum and Level(*jnp.zeros((2, count), jnp.float32))


def at_progress(env: Env, level: Level, progress: Array, least_difficulty: ArrayLike = 0.0) -> Level:
    progress = jnp.full_like(level.progress, progress)
    is_earned = runtime(env).curriculum.at_most or runtime(env).curriculum.at_least
    difficulty = level.difficulty if is_earned else jnp.minimum(2 * progress, 1)
    return Level(progress, jnp.maximum(difficulty, least_difficulty))


def after(env: Env, level: Level | None, steps: Transition) -> Level | None:
    """Each success raises it and each failure lowers it, so it rests where half of the episodes succeed.

    It moves by episodes, not by updates, so it can't run ahead of the long episodes that are to judge it.
    """
    curriculum = runtime(env).curriculum
    if level is None or not (bounds := limits.of_episodes(env, curriculum.at_most, curriculum.at_least)):
        return level
    passed = jnp.all(jnp.stack([x.sign * (_result(env, steps, x.column) - x.bound) >= 0 for x in bounds]), axis=0)
    balance, ended = devices.mean((jnp.sum(steps.finished * (2.0 * passed - 1)), jnp.sum(1.0 * steps.finished)))
    rise = curriculum.step * balance / jnp.maximum(ended, len(level.difficulty))
    return level._replace(difficulty=jnp.clip(level.difficulty + rise, 0, 1).astype(jnp.float32))


def _result(env: Env, steps: Any, column: str) -> Array:
    """A column of metrics.csv, for the episode that each step belongs to."""
    kind, _, name = column.partition("/")
    if kind == "metrics":
        index = env.metric_names.index(name)
        sums, counts = jnp.moveaxis(steps.measured[..., index], -1, 0)
        return jnp.where(steps.infinities[..., index] > 0, jnp.nan, moments.divide(sums, counts))  # NaN meets no bound.
    if name:
        return steps.totals[..., env.terms.index(name)] / (steps.length if kind == "per_step" else 1)
    rates = {"fall_rate": 1.0 * steps.fell, "goal_rate": 1.0 * steps.at_goal}
    return {"return": steps.totals[..., -1], "episode_length": steps.length, **rates}[kind]
