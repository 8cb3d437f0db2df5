"""Hiding some entries of an observation from the actor, and telling where each number of a flat one comes from."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.core.jax_helpers import path_name
from purejaxgdpo.envs.protocol import Env, Observation, Step, hidden_keys, runtime
from purejaxgdpo.envs.sim2real import conditions
from purejaxgdpo.envs.wrappers import Wrapper, layers

WHOLE = "observation"  # The key of an observation that is one array.
_ENTRIES = re.compile(r"(.*)\[ *(-?\d+)? *(:)? *(-?\d+)? *\]")


def names_entries(name: str) -> bool:
    """As `state[0:3]` and `state[5]` do."""
    return _ENTRIES.fullmatch(name) is not None


def _by_key(observation: Observation) -> dict[str, Any]:
    return dict(observation) if isinstance(observation, Mapping) else {WHOLE: observation}


class Hiding(Wrapper):
    """Moves some entries of the observation's vectors to keys of their own, which only the critic sees."""

    def __init__(self, inner: Env, names: Sequence[str]) -> None:
        super().__init__(inner)
        shapes, private = _by_key(inner.observation_shapes), hidden_keys(inner, inner.observation_shapes)
        self.entries: dict[str, tuple[str, np.ndarray]] = {}  # For each changed key: its source, and which entries.
        for name in names:
            key, first, colon, last = next(_ENTRIES.finditer(name)).groups()
            key = match(key or WHOLE, [x for x in shapes if x not in private], "critic_only: key that the actor sees")
            if getattr(shapes[key], "ndim", 0) != 1 or {key, ""} & inner.observation_categories.keys():
                raise InputError(f"critic_only: {name} needs {key!r} to be a vector of numbers.")
            size, (start, stop) = shapes[key].size, (None if x is None else int(x) for x in (first, last))
            chosen = np.arange(size)[start:stop] if colon or start is None else np.arange(size)[start:][:1]
            if not len(chosen) or max(abs(start or 0), abs(stop or 0)) > size:
                raise InputError(f"critic_only: {name} is empty or out of range, since {key!r} has {size} entries.")
            shown = self.entries.get(key, (key, np.arange(size)))[1]
            self.entries[name] = key, np.intersect1d(shown, chosen)
            self.entries[key] = key, np.setdiff1d(shown, chosen)
            if not len(self.entries[key][1]):
                raise InputError(f"critic_only leaves nothing of {key!r}. To hide a key whole, name it with no [ ].")
        self.critic_only = (*private, *names)

    def reset(self, key: Array) -> tuple[PyTree, Observation]:
        state, observation = self.inner.reset(key)
        return state, self._parted(observation)

    def step(self, key: Array, state: PyTree, action: Array) -> Step:
        step = self.inner.step(key, state, action)
        return step._replace(observation=self._parted(step.observation))

    def _parted(self, observation: Observation) -> Observation:
        parts = _by_key(observation)
        return parts | {name: jnp.asarray(parts[key])[which] for name, (key, which) in self.entries.items()}


class Slot(NamedTuple):
    """One number of a flat observation, as the environment itself knows it."""

    key: str
    entry: int
    age: int = 0  # In steps, under the option `history`.


def slots(env: Env) -> list[Slot]:
    """In the order of `env.flatten`."""
    inner = env.inner if isinstance(env, conditions.Conditioned) else env
    history = env.conditions.history if isinstance(env, conditions.Conditioned) else 1
    moved = next((layer.entries for layer in layers(inner) if isinstance(layer, Hiding)), {})
    split, found = inner._split(inner.observation_shapes), []
    for (path, part), (_, categories) in zip(jax.tree.leaves_with_path(split), inner._parts(split), strict=True):
        name, width = path_name(path[1:]) or WHOLE, categories or 1
        key, entries = moved.get(name, (name, np.arange(part.size)))
        is_seen = path[0].idx == 0  # What only the critic sees has no history.
        frames = history if is_seen and name not in runtime(env).latest_only else 1
        places = conditions.side_by_side(np.arange(frames * part.size).reshape(frames, *part.shape)).ravel()
        for frame, place in zip(*np.divmod(places, max(1, part.size)), strict=True):
            found += [Slot(key, int(entries[place]) * width + hot, frames - 1 - int(frame)) for hot in range(width)]
    return found
