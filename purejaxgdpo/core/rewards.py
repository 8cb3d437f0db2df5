"""From names to arrays: the weights of reward terms, and their partition into reward groups."""

import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core.errors import InputError, match, match_keys, plain
from purejaxgdpo.core.lagrangian import Limit

__all__ = ["RewardGroups"]

RESIDUAL = "residual"


class Rest(str):
    """The name of a term that we have added, for what the others leave of the reward. A user's may be spelt alike."""


def term_weights(defaults: Mapping[str, float], chosen: Mapping[str, ArrayLike]) -> Array:
    """[K] weights in the order of `defaults`, with the `chosen` ones put in by name."""
    given = match_keys(
        {name: x for name, x in chosen.items() if not _is_absent(name, defaults)}, defaults, "reward term"
    )
    return jnp.array(list({**defaults, **given}.values()), jnp.float32)


def _is_absent(name: str, terms: Collection[str]) -> bool:
    """A residual may be named where the terms turn out to need none."""
    return name == RESIDUAL and name not in terms


def without(weights: Mapping[str, float], remainder: str | None) -> dict[str, float]:
    """Default weights for a method that scales each term alone, which would make an objective of the `remainder`."""
    return {term: 0.0 if term == remainder else weight for term, weight in weights.items()}


def weighted_sum(terms: Array, weights: Array | np.ndarray) -> Array:
    """[..., K] terms times [K] or [K, G] weights, in full precision whatever the networks use."""
    return jnp.matmul(terms, weights, precision="highest")


@dataclass(frozen=True)
class RewardGroups:
    """The value heads of a critic, with the terms and the role of each."""

    names: tuple[str, ...]  # Sorted, so that the order in which they were written changes nothing.
    membership: np.ndarray  # [K, G]: whether term k is in group g.
    left_out: tuple[str, ...] = ()  # A remainder that no group holds.
    side: tuple[str, ...] = ()  # The groups that hold no term of the task.
    limits: tuple[Limit, ...] = ()  # Each has a value head too, which holds no term.
    non_episodic: tuple[str, ...] = ()  # The groups whose return goes on past a termination.
    term_weights: Array | np.ndarray = field(default_factory=lambda: np.ones(1, np.float32))  # [K].

    @property
    def is_side(self) -> np.ndarray:
        return np.isin(self.names, self.side)

    @property
    def is_limit(self) -> np.ndarray:
        return np.isin(self.names, [limit.head for limit in self.limits])

    @property
    def is_task(self) -> np.ndarray:
        return ~self.is_side & ~self.is_limit

    @property
    def is_non_episodic(self) -> np.ndarray:
        return np.isin(self.names, self.non_episodic)

    @property
    def limit_columns(self) -> np.ndarray:
        return np.flatnonzero(self.is_limit)

    def with_task(self, is_task_term: np.ndarray) -> "RewardGroups":
        """A group that holds any term of the task belongs to the task, with all of its terms."""
        holds_one = self.membership[is_task_term].any(axis=0)
        return replace(self, side=tuple(name for name, held in zip(self.names, holds_one, strict=True) if not held))

    def with_limits(self, limits: tuple[Limit, ...]) -> "RewardGroups":
        return replace(self.plus([limit.head for limit in limits]), limits=limits)

    def with_group(self, name: str, *, is_task: bool, is_episodic: bool = True) -> "RewardGroups":
        """With a last group whose reward the algorithm makes itself, as a part of the task or as a side group."""
        side = self.side if is_task else (*self.side, name)
        non_episodic = self.non_episodic if is_episodic else (*self.non_episodic, name)
        return replace(self.plus([name]), side=side, non_episodic=non_episodic)

    def plus(self, names: Sequence[str]) -> "RewardGroups":
        """With more value heads at the end."""
        if taken := [name for name in names if name in self.names]:
            raise InputError(f"There already is a reward group called {taken[0]!r}. Rename it.")
        return replace(self, names=(*self.names, *names), membership=np.pad(self.membership, ((0, 0), (0, len(names)))))

    def rewards(self, terms: Array) -> Array:
        """[..., K] terms to [..., G] group rewards: each the weighted sum of its terms."""
        return weighted_sum(terms, self.term_weights[:, None] * self.membership)

    def vector(self, by_name: Mapping[str, ArrayLike], default: float) -> Array:
        """[G] values from a table of group names."""
        given = match_keys(by_name, (*self.names, *self.left_out), "reward group")
        return jnp.array([given.get(name, default) for name in self.names], jnp.float32)

    def label(self, metrics: Mapping[str, Array]) -> dict[str, Array]:
        """Split [G] metrics into scalars called groups/GROUP/METRIC."""
        return {
            f"groups/{name}/{metric}": values[index]
            for metric, values in metrics.items()
            for index, name in enumerate(self.names)
        }


def partition(terms: Sequence[str], groups: Mapping[str, Sequence[str]], remainder: str | None = None) -> RewardGroups:
    """Check that `groups` holds each term once, by name or glob. With no groups, each term is its own.

    The `remainder` of a clip would hand the penalties back, so it is in no group unless `groups` puts it in one.
    """
    groups = groups or {term: [term] for term in terms if term != remainder}
    home: dict[str, str] = {}
    for group, patterns in groups.items():
        if not patterns:
            raise InputError(f"The reward group {group!r} has no terms. The terms are: {', '.join(terms)}.")
        for term in (term for pattern in patterns for term in expand(pattern, terms)):
            if home.setdefault(term, group) != group:
                raise InputError(f"The term {term!r} is in two groups, {home[term]!r} and {group!r}. Keep it in one.")
    if (rest := next((term for term in terms if isinstance(term, Rest)), RESIDUAL)) != remainder:
        home.setdefault(rest, next(iter(groups)))
    if missing := [term for term in terms if term not in home and term != remainder]:
        raise InputError(
            f"No group holds the term {', '.join(map(repr, missing))}. Add it to one of {', '.join(groups)}, "
            "or to a new group. To ignore a term, also give it 0 in reward_weights."
        )
    names = tuple(sorted(groups))
    membership = np.array([[home.get(term) == name for name in names] for term in terms])
    return RewardGroups(names, membership, tuple(term for term in terms if term not in home and term not in names))


def matches(pattern: str, terms: Sequence[str]) -> list[str]:
    """The terms that a name or a glob stands for. Maybe none."""
    if pattern in terms:
        return [pattern]
    glob = re.sub(r"-(?![^[]*])", "_", pattern.strip().casefold())  # As `plain`, but [0-3] stays a range.
    return [term for term in terms if fnmatch.fnmatchcase(plain(term), glob)]


def expand(pattern: str, terms: Sequence[str]) -> list[str]:
    if _is_absent(pattern, terms):
        return [pattern]
    return matches(pattern, terms) or [match(pattern, terms, "reward term")]
