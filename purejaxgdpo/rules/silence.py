"""Telling a group that has a signal from one whose advantage is only critic error, which normalising would amplify."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core import moments
from purejaxgdpo.core.moments import Moments

__all__ = ["Listener"]

_NEVER_HEARD = 2**30


class Hearing(NamedTuple):
    """What has been heard of each group, up to the latest batch."""

    quiet_updates: Array
    last_reward: Moments
    heard: Array  # That batch holds a signal.
    sets_scale: Array  # It may move the group's statistics.
    speaking: Array  # The group counts in the loss.
    pays: Array  # Its reward was above 0 on some step.
    stale: Array  # Its running statistics no longer describe it.


def start(groups: int) -> Hearing:
    return Hearing(jnp.full(groups, _NEVER_HEARD, jnp.int32), moments.empty(groups), *jnp.zeros((5, groups), bool))


class Listener(NamedTuple):
    patience: int = (
        20  # A group is silent until it is first heard, and again after this many updates in which it isn't.
    )
    mute: bool = True  # False lets every group speak all the same.
    drift_ratio: Any = 3.0  # Statistics are stale when a batch's deviation is off by this factor. None: never.

    def hear(self, past: Hearing, reward: Array, steps: Any, is_task: ArrayLike = False) -> Hearing:
        """While all groups that `is_task` marks are silent, its costs speak, and its bonuses if there are other heads.

        Nothing else would move the policy, and a critic's fading error leads to unfamiliar states, as it does in PPO.
        """
        now, before = moments.measure(reward, steps.valid), past.last_reward
        # A constant says something if it isn't 0, and either episodes end or the last batch held another constant.
        new_level = ~before.varies & (before.weight > 0) & (jnp.abs(now.mean - before.mean) > 1e-6 * now.magnitude)
        heard = now.varies | ((now.mean != 0) & (new_level | (moments.mean(steps.terminated, steps.valid) > 0)))
        quiet_updates = jnp.where(heard, 0, jnp.minimum(past.quiet_updates + 1, self.patience))
        speaking = (quiet_updates < self.patience) | (not self.mute)
        is_unfinished = (now.mean < 0) | ((now.mean > 0) & ~jnp.all(is_task))
        speaking |= is_task & ~jnp.any(speaking & is_task) & is_unfinished
        pays = moments.mean(reward > 0, steps.valid) > 0
        return Hearing(quiet_updates, now, heard, heard | (not self.mute), speaking, pays, jnp.zeros_like(heard))

    def with_drift(self, hearing: Hearing, running: Moments, batch: Moments, warming_up: Array) -> Hearing:
        """With `stale` set. A batch that was not heard says nothing about its group's scale."""
        if self.drift_ratio is None:
            return hearing
        larger, smaller = jnp.maximum(running.std, batch.std), jnp.minimum(running.std, batch.std)
        has_drifted = hearing.heard & (running.weight > 0) & (larger > self.drift_ratio * smaller)
        return hearing._replace(stale=has_drifted & ~warming_up)
