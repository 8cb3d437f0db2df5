"""Preferences: how much each objective counts, as shares that add up to 1."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from purejaxgdpo.core import rewards
from purejaxgdpo.core.errors import InputError, match, match_keys
from purejaxgdpo.core.settings import Weights, coerce

__all__ = ["Space"]

FEWEST, MOST = 2, 6  # Objectives.
REST = "rest"
FEATURE_GAIN = 2.0  # A few shares must be heard among many observations.


class Space(NamedTuple):
    objectives: tuple[str, ...]  # In the order of a preference's entries.
    groups: rewards.RewardGroups  # Those, and the groups that keep a fixed weight.

    @property
    def heads(self) -> np.ndarray:
        """Each objective's place among the groups."""
        return np.array([self.groups.names.index(name) for name in self.objectives])

    def vector(self, preference: Mapping[str, float] | None) -> np.ndarray:
        """Shares from a table of names, in which a missing objective has 0. None gives equal shares."""
        if preference is None:
            preference = dict.fromkeys(self.objectives, 1.0)
        given = match_keys(coerce(Weights, preference, "preference"), self.objectives, "objective")
        weights = np.array([given.get(name, 0.0) for name in self.objectives], np.float64)
        if not weights.any():
            raise InputError(f"The preference is all zeros. Give some weight to one of: {', '.join(self.objectives)}.")
        return (weights / weights.sum()).astype(np.float32)

    def spread(self, count: int | None = None) -> np.ndarray:
        """At least `count` evenly spread preferences, with the corners. By default 100 for each free share, and one."""
        from scipy.stats import qmc  # Late, since training doesn't need it.

        free = len(self.objectives) - 1
        count = count or 100 * free + 1
        if free == 1:
            cuts = np.linspace(0, 1, count)[:, None]
        else:  # Most points of a grid would lie on the simplex's faces.
            corners = np.triu(np.ones((free + 1, free)))
            cuts = np.vstack([corners, np.sort(qmc.Halton(free, rng=0).random(max(0, count - free - 1)))])
        return np.unique(np.diff(cuts, prepend=0, append=1), axis=0)


def shares(space: Space | None, preference: Mapping[str, float] | None) -> np.ndarray | None:
    """A preference as a policy takes it. One with no `space` takes none."""
    if space is None and preference is not None:
        raise InputError("This policy takes no preference. Train gdpo-front for one that does.")
    return space.vector(preference) if space else None


def features(preference: Array) -> Array:
    """Shares as a network's inputs: 0 where they are equal."""
    return FEATURE_GAIN * (preference.shape[-1] * preference - 1)


def space(
    terms: Sequence[str], groups: Mapping[str, Sequence[str]], objectives: Sequence[str], remainder: str | None = None
) -> Space:
    """An objective is a group, or a term outside the groups. By default each group is one, or else each term.

    The terms that are in no group and no objective form one more group, `rest`.
    """
    grouped = {term for patterns in groups.values() for pattern in patterns for term in rewards.expand(pattern, terms)}
    loose = [term for term in terms if term not in grouped and term != remainder]
    names = [match(name, dict.fromkeys([*groups, *loose]), "objective") for name in objectives]
    names = names or list(groups) or [term for term in loose if not isinstance(term, rewards.Rest)]
    if len(set(names)) < len(names):
        raise InputError(f"objectives names {max(names, key=names.count)!r} twice.")
    if not FEWEST <= len(names) <= MOST:
        raise InputError(
            f"A front needs {FEWEST} to {MOST} objectives, and this has {len(names)}: {', '.join(names)}. "
            f"Name them in objectives, or gather terms in groups. The terms are: {', '.join(terms)}."
        )
    own = {name: [name] for name in names if name not in groups}
    every = {**groups, **own}
    if rest := [term for term in loose if term not in own]:
        every[next(name for n in itertools.count() if (name := REST + "_" * n) not in every)] = rest
    return Space(tuple(sorted(names)), rewards.partition(terms, every, remainder))
