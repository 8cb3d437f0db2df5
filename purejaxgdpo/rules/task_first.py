"""Learning the task first, and giving the side terms what it can spare. Nothing here depends on a side term's units."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core import moments
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.rules import gradients
from purejaxgdpo.rules.rule import Rule

__all__ = [
    "RampState",
    "critic_weights",
    "fall_offsets",
    "goal_share",
    "narrowed",
    "pulling",
    "pulls",
    "ramp",
    "side_weights",
    "worth",
]

PULL_OF_ONE = 0.4  # With no `side_pull`, n side groups get √n times this: as much each, if they pull different ways.
FIRST_PULL = 0.33  # Where the ramp starts, unless `side_pull` is below 1: then it is a share of that.
RAMP_START, RAMP_LENGTH = 0.1, 0.5  # Shares of the run.
SPARE = 0.05  # The share of its gain that the task may lose before the side terms retreat.
SIDE_MARGIN, TASK_MARGIN = 0.3, 0.7  # See `fall_offsets`.
NOISE_SHAPE, NOISE_BAND = 0.55, 1.2  # The noise falls fastest at first, and ends within this factor of its aim.


def side_weights(task_weights: Array, priorities: Array, gram: Array, pull: ArrayLike) -> Array:
    """Each side group's gradient is as long as its priority says, and their sum is `pull` times the task's."""
    weights = moments.divide(priorities, jnp.sqrt(jnp.diag(gram)))
    return weights * moments.divide(pull * gradients.length(task_weights, gram), gradients.length(weights, gram))


def pulling(is_task: np.ndarray, is_side: np.ndarray, side_pull: ArrayLike | None, inside_task: Rule) -> Rule:
    """The weighting `inside_task` for the task's groups, and `side_weights` for the others, as far as the ramp allows.

    The configured weights are factors on the former, and priorities among the latter.
    """

    def update(state: Any, configured: Array, evidence: Any) -> tuple[Array, Any]:
        usual, state = inside_task.update(state, 1.0 * (configured * is_task > 0), evidence)
        weights = usual * configured
        if is_side.any():
            most = PULL_OF_ONE * jnp.sqrt(jnp.sum(configured * is_side > 0)) if side_pull is None else side_pull
            first = FIRST_PULL * jnp.minimum(most, 1.0)
            pull = first + (most - first) * evidence.ramp
            weights += side_weights(weights, configured * is_side, evidence.gram, pull)
        size, usual_size = (jnp.linalg.norm(x * evidence.deviation) for x in (weights, usual))
        return weights * moments.divide(usual_size, size), state

    return Rule(inside_task.init, update)


def pulls(weights: Array, gram: Array, is_task: np.ndarray, is_side: np.ndarray) -> tuple[Array, Array]:
    """The length of each group's weighted gradient, and that of the side groups' sum, as shares of the task's."""
    of_task = gradients.length(weights * is_task, gram)
    of_each, of_sides = weights * jnp.sqrt(jnp.diag(gram)), gradients.length(weights * is_side, gram)
    return moments.divide(of_each, of_task), moments.divide(of_sides, of_task)


def worth(mean_reward: Array, fall_rate: Array, end_rate: Array, horizon: ArrayLike) -> Array:
    """The task's discounted return, from rates per step. For a cost, a fall counts as going on twice as badly."""
    lost = 2 * jnp.minimum(mean_reward, 0.0) * fall_rate * horizon
    return (mean_reward + lost) / (1 / horizon + end_rate)


class RampState(NamedTuple):
    height: Array  # From 0 to 1.
    level: Array  # The task's worth, smoothed.
    lowest: Array
    best: Array
    progress: Array


def ramp() -> Rule:
    """`update(state, worth, progress)` gives a height that rises while the task is near its best, and else falls."""

    def update(state: RampState, worth: Array, progress: Array) -> tuple[Array, RampState]:
        has_begun = progress > 0
        level = jnp.where(has_begun, 0.8 * state.level + 0.2 * worth, worth)
        lowest = jnp.where(has_begun, jnp.minimum(state.lowest, level), level)
        best = jnp.where(has_begun, jnp.maximum(state.best, level), level)
        is_near_best = best - level <= SPARE * (best - lowest)
        step = jnp.maximum(progress - jnp.maximum(state.progress, RAMP_START), 0.0) / RAMP_LENGTH
        height = jnp.clip(state.height + jnp.where(is_near_best, step, -step), 0.0, 1.0)
        return height, RampState(height, level, lowest, best, progress)

    return Rule(lambda _: RampState(*jnp.zeros(5, jnp.float32)), update)


def goal_share() -> Rule:
    """`update(state, terminated, at_goal)` gives the shares of recent terminations that were goals, and falls."""

    def update(state: Moments, terminated: Array, at_goal: Array) -> tuple[tuple[Array, Array], Moments]:
        now = moments.measure(at_goal.astype(jnp.float32), terminated)
        state = moments.fold(state, now, jnp.where(now.weight > 0, 0.9, 1.0))
        return (state.mean, (1 - state.mean) * (state.weight > 0)), state

    return Rule(lambda _: moments.empty(), update)


def fall_offsets(reward: Moments, is_task: np.ndarray, is_side: np.ndarray, height: Array) -> Array:
    """What to add to each group's reward at every step, so that a fall escapes no cost and loses something.

    A side group then pays 0.3 of its deviation on average. A cost of the task pays as much as it cost. And once the
    task has been learned, as the ramp's `height` tells, a fall loses more of it. A constant bonus is left as it is.
    """
    varies = reward.std > 1e-6 * reward.magnitude
    side = jnp.where(varies, SIDE_MARGIN * reward.std - reward.mean, 2 * jnp.maximum(-reward.mean, 0.0))
    task = 2 * jnp.maximum(-reward.mean, 0.0) + TASK_MARGIN * height**2 * jnp.abs(reward.mean)
    return is_side * side + is_task * task


def critic_weights(is_task: np.ndarray, is_side: np.ndarray) -> np.ndarray:
    """Of the value heads' losses. The task's heads count at least as much as the side groups' together."""
    return np.where(is_task, max(1.0, is_side.sum() / is_task.sum()), 1.0).astype(np.float32)


def narrowed(before: Any, after: Any, first: ArrayLike, last: ArrayLike, progress: Array, active: Array) -> Any:
    """An actor's parameters `after` an update, with `log_std` inside a band that falls from `first` to `last`.

    Left alone, the side terms would end the exploration too soon on one robot, and too late on another. A deviation
    that was below the band `before`, as a fine-tuned policy's is, is not raised.
    """
    share = jnp.clip(progress, 0.0, 1.0) ** NOISE_SHAPE
    middle = (1 - share) * jnp.log(first) + share * jnp.log(jnp.minimum(first, last))
    low, high = middle - share * np.log(NOISE_BAND), middle + share * np.log(NOISE_BAND)

    def inside(path: Any, old: Array, new: Array) -> Array:
        if not jax.tree_util.keystr(path, simple=True, separator="/").endswith("/log_std"):
            return new
        return jnp.where(active, jnp.clip(new, jnp.minimum(old, low), high), new)

    return jax.tree.map_with_path(inside, before, after)
