"""An actor with its normaliser and its action mapping."""

import warnings
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core import moments, networks, preferences
from purejaxgdpo.core.budget import Clock
from purejaxgdpo.core.contract import Policy, PyTree
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import Actor, Params
from purejaxgdpo.core.networks.mirrors import Mirror, TieBreak
from purejaxgdpo.core.spaces import Box, Space

__all__ = ["actor_policy", "scheduled_std"]

STD_CURVE = 0.55  # Below 1, the scheduled standard deviation falls fastest at first.


class Act(NamedTuple):
    """A `Policy.act` whose parts can be read, so that a run folder can describe it as plain data."""

    network: Actor
    params: Params
    observation_stats: Moments | None
    squash: bool
    preference: Array | None
    tie_break: TieBreak | None = None

    def __call__(self, memory: PyTree, observation: Array, key: Array | None) -> tuple[PyTree, Array]:
        network, space = self.network, self.network.space
        seen = inputs(observation, self.observation_stats, self.preference)
        recalled = [networks.Memory(memory)] if _memory_size(network) else []
        logits: Any = network.apply(self.params, seen, *recalled)
        if recalled and (after := networks.remember((network,), (self.params,), seen, *recalled)):
            memory = after.actor
        action = space.sample(logits, 0.0 if key is None else space.noise(key))
        if key is None and self.tie_break:
            action += self.tie_break(moments.normalize_observation(observation, self.observation_stats))
        return memory, space.to_env(action, self.squash)


def _memory_size(network: Actor) -> int:
    return network.stem.memory_size if isinstance(network, Actor) else 0


def _tie_break(network: Actor, preference: Array | None) -> TieBreak | None:
    both = network.mirrors() if isinstance(network, Actor) and isinstance(network.space, Box) else None
    if not both:
        return None
    lead = 0 if preference is None else len(preference)  # Its features stand before the observation.
    return TieBreak.of(Mirror(tuple(twin - lead for twin in both[0].twins[lead:]), both[0].signs[lead:]), both[1])


def inputs(observation: Array, stats: Moments | None, preference: Array | None) -> Array:
    """What the networks take: the features of any `preference`, and then the normalised observation."""
    seen = moments.normalize_observation(observation, stats)
    return seen if preference is None else jnp.concatenate([preferences.features(preference), seen], axis=-1)


def actor_policy(
    network: Actor, params: Params, stats: Moments | None, squash: bool, preference: Array | None = None
) -> Policy:
    """The policy of an actor whose observations are normalised by `stats`."""
    size = _memory_size(network)
    act: Any = Act(network, params, stats, squash, preference, _tie_break(network, preference))
    return Policy(act, np.zeros(size, np.float32) if size else ())


def scheduled_std(final_std: float, before: Params, after: Params, clock: Clock, is_due: Array) -> Params:
    """The actor `after` an update, whose deviation has instead moved from where it was `before` towards `final_std`."""
    done = jnp.clip(clock.planned, 0, 1) ** STD_CURVE
    done_next = jnp.clip(clock.planned + clock.pace, 0, 1) ** STD_CURVE
    share = is_due * moments.divide(done_next - done, 1 - done)  # Of the way that is left.

    def lowered(log_std: Array) -> Array:
        return log_std + share * jnp.minimum(jnp.log(final_std) - log_std, 0.0)

    return networks.with_log_std(after, before, lowered)


def check_scheduled_std(space: Space, entropy_coef: float) -> None:
    if isinstance(space, Box) and isinstance(entropy_coef, float) and entropy_coef > 0:
        notice = "The action noise follows a schedule, which entropy_coef can't raise. final_std = none learns it."
        warnings.warn(notice, stacklevel=2)


def reference_logits(
    network: Actor, reference: tuple[Params, Moments | None] | None, observation: Array
) -> Array | None:
    """A frozen policy's logits, through its own normaliser. None if there is no such policy."""
    if reference is None:
        return None
    params, stats = reference
    return network.apply(params, moments.normalize_observation(observation, stats))
