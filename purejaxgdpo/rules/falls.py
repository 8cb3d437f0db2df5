"""Learning the task first: offsets under which no fall pays, and a ramp that gives the side terms what it can spare.

Nothing here depends on a side term's units.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core import moments
from purejaxgdpo.core.budget import Clock
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.rewards import RewardGroups
from purejaxgdpo.rules import endings

RAMP_START, RAMP_LENGTH = 0.1, 0.5  # Shares of the run.
SPARE = 0.05  # The share of its gain that the task may lose before the side terms retreat.
SIDE_MARGIN, TASK_MARGIN = 0.3, 0.7  # See `offsets`.
FALLING, PATIENCE = (0.5, 0.8), (0.4, 0.6)  # Shares of the episodes and of the run. See `unsteadiness`.


class Ramp(NamedTuple):
    height: Array  # From 0 to 1: how much of their pull the side terms have earned.
    level: Array  # The task's worth, smoothed.
    lowest: Array
    best: Array
    progress: Array


class Falls(NamedTuple):
    goals: Moments  # Of whether recent terminations were goals.
    ramp: Ramp
    falling: Moments  # Of whether recent episodes ended in a fall.


def start() -> Falls:
    return Falls(moments.empty(), Ramp(*jnp.zeros(5, jnp.float32)), moments.empty())


def charge(past: Falls, groups: RewardGroups, reward: Array, steps: Any, horizon: Array, clock: Clock) -> Any:
    """`reward` with offsets under which no fall pays, and the next `Falls`. With no side groups nothing changes."""
    if not groups.side:
        return reward, past
    at_goal = endings.at_goal(steps, steps.rewards, steps.terminated, groups.term_weights, groups.is_task_term)
    goals = _recent(past.goals, at_goal, steps.terminated)
    falling = _recent(past.falling, steps.terminated & ~at_goal, steps.finished)

    usual = moments.measure(reward, steps.valid)
    fall_rate, end_rate = (moments.mean(x, steps.valid) for x in (steps.terminated & ~at_goal, steps.terminated))
    level = worth(jnp.sum(usual.mean * groups.is_task), fall_rate, end_rate, horizon)
    ramp = climb(past.ramp, level, clock.planned, 1 - unsteadiness(falling.mean, clock.planned))

    share_of_falls = (1 - goals.mean) * (goals.weight > 0)
    per_step = share_of_falls * offsets(usual, groups.is_task, groups.is_side, ramp.height)
    steps_paid = jnp.where(at_goal, horizon, 1.0)  # A goal loses none of them.
    return reward + per_step * steps_paid[..., None], Falls(goals, ramp, falling)


def _recent(past: Moments, happened: Array, counted: Array) -> Moments:
    now = moments.measure(happened.astype(jnp.float32), counted)
    return moments.fold(past, now, jnp.where(now.weight > 0, 0.9, 1.0))


def unsteadiness(share_of_falls: Array, progress: Array) -> Array:
    """A robot that falls in most episodes has not found its gait, and heavier costs would only teach it to stand.

    So the ramp waits. The first pull stays, since a term such as posture is what keeps some robots up. One that always
    falls must still get its side terms, so the waiting ends after about half of the run.
    """
    waiting = jnp.interp(progress, jnp.array(PATIENCE), jnp.array([1.0, 0.0]))
    return waiting * jnp.interp(share_of_falls, jnp.array(FALLING), jnp.array([0.0, 1.0]))


def worth(mean_reward: Array, fall_rate: Array, end_rate: Array, horizon: ArrayLike) -> Array:
    """The task's discounted return, from rates per step. For a cost, a fall counts as going on twice as badly."""
    lost = 2 * jnp.minimum(mean_reward, 0.0) * fall_rate * horizon
    return (mean_reward + lost) / (1 / horizon + end_rate)


def climb(ramp: Ramp, worth: Array, progress: Array, pace: ArrayLike = 1.0) -> Ramp:
    """The height rises at this `pace` while the task is near its best, and else falls."""
    has_begun = progress > 0
    level = jnp.where(has_begun, 0.8 * ramp.level + 0.2 * worth, worth)
    lowest = jnp.where(has_begun, jnp.minimum(ramp.lowest, level), level)
    best = jnp.where(has_begun, jnp.maximum(ramp.best, level), level)
    is_near_best = best - level <= SPARE * (best - lowest)
    step = jnp.maximum(progress - jnp.maximum(ramp.progress, RAMP_START), 0.0) / RAMP_LENGTH
    height = jnp.clip(ramp.height + jnp.where(is_near_best, pace * step, -step), 0.0, 1.0)
    return Ramp(height, level, lowest, best, progress)


def offsets(reward: Moments, is_task: np.ndarray, is_side: np.ndarray, height: Array) -> Array:
    """What to add to each group's reward at every step, so that a fall escapes no cost and loses something.

    A side group then pays 0.3 of its deviation on average. A cost of the task pays as much as it cost. And once the
    task has been learned, as the ramp's `height` tells, a fall loses more of it. A constant bonus is left as it is.
    """
    side = jnp.where(reward.varies, SIDE_MARGIN * reward.std - reward.mean, 2 * jnp.maximum(-reward.mean, 0.0))
    task = 2 * jnp.maximum(-reward.mean, 0.0) + TASK_MARGIN * height**2 * jnp.abs(reward.mean)
    return is_side * side + is_task * task
