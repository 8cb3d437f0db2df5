"""Telling a group that has a signal from one whose advantage is only critic error, which normalising would amplify."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core import moments
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.rules.rule import Rule

__all__ = ["Hearing", "SilenceState", "after_quiet_updates"]


class SilenceState(NamedTuple):
    quiet_updates: Array
    last_reward: Moments


class Hearing(NamedTuple):
    """A flag for each group."""

    heard: Array  # This batch holds a signal.
    sets_scale: Array  # It may move the group's statistics.
    speaking: Array  # The group counts in the loss.


def after_quiet_updates(patience: int, mute: bool = True, is_task: ArrayLike = False) -> Rule:
    """A group is silent until it is first heard, and again after `patience` updates in which it isn't.

    `update(state, reward, terminated, valid)` gives a `Hearing`. Without `mute`, every group speaks all the same.
    While all groups that `is_task` marks are silent, those of them with a reward speak: nothing else would move the
    policy, and a critic's fading error leads to unfamiliar states, as it does in PPO.
    """

    def init(groups: int) -> SilenceState:
        return SilenceState(jnp.full(groups, patience, jnp.int32), moments.empty(groups))

    def update(state: SilenceState, reward: Array, terminated: Array, valid: Array) -> tuple[Hearing, SilenceState]:
        now, before = moments.measure(reward, valid), state.last_reward
        # A constant says something if it isn't 0, and either episodes end or the last batch held another constant.
        new_level = ~_varies(before) & (before.weight > 0) & (jnp.abs(now.mean - before.mean) > 1e-6 * now.magnitude)
        heard = _varies(now) | ((now.mean != 0) & (new_level | (moments.mean(terminated, valid) > 0)))
        quiet_updates = jnp.where(heard, 0, jnp.minimum(state.quiet_updates + 1, patience))
        speaking = (quiet_updates < patience) | (not mute)
        speaking |= is_task & ~jnp.any(speaking & is_task) & (now.mean != 0)
        return Hearing(heard, heard | (not mute), speaking), SilenceState(quiet_updates, now)

    return Rule(init, update)


def _varies(reward: Moments) -> Array:
    return reward.std > 1e-6 * reward.magnitude
