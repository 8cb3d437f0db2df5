"""gymnax's and Gymnasium's spaces as ours. They are told apart by their attributes, so look-alikes work too."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.jax_helpers import named_leaves
from purejaxgdpo.core.spaces import Box, Discrete, Space

_MOST_COMBINATIONS = 1024


def _tree(space: Any) -> Any:
    """A Dict or a Tuple as the pytree that its elements are."""
    parts = getattr(space, "spaces", space)
    if isinstance(parts, Mapping):
        return {name: _tree(part) for name, part in parts.items()}
    return tuple(map(_tree, parts)) if isinstance(parts, list | tuple) else space


def _is_choice(space: Any) -> bool:
    return hasattr(space, "n") or hasattr(space, "nvec")


def _as_box(space: Any) -> Box:
    if _is_choice(space):
        is_binary = type(space).__name__ == "MultiBinary"
        sizes = np.full(space.shape, 2) if is_binary else np.asarray(space.nvec if hasattr(space, "nvec") else space.n)
        first = np.asarray(getattr(space, "start", 0))
        return Box(first, first + sizes - 1, sizes.shape, integer=True)
    if not hasattr(space, "low"):
        raise InputError(f"An action space must be a Discrete, a Box or a Dict of those, not {type(space).__name__}.")
    shape = tuple(map(int, np.ravel(space.shape)))
    return Box(space.low, space.high, shape, np.dtype(getattr(space, "dtype", float)).kind in "iub")


def _flat_bounds(boxes: Collection[Box]) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate([box.low.ravel() for box in boxes]), np.concatenate([box.high.ravel() for box in boxes])


def _pieces(boxes: Collection[Box], flat: Array) -> list[Array]:
    """A flat action, or a stack of them, as an array for each box. Whole numbers are rounded into their bounds."""
    pieces = jnp.split(flat, list(itertools.accumulate(box.size for box in boxes))[:-1], axis=-1)
    shaped = ((x.reshape((*x.shape[:-1], *box.shape)), box) for x, box in zip(pieces, boxes, strict=True))
    return [jnp.clip(jnp.round(x), box.low, box.high) if box.integer else x for x, box in shaped]


def actions(space: Any) -> tuple[Space, Callable[[Array], Any]]:
    """Our space, and the function from one of its actions to the source's.

    Several choices become one choice among all their combinations. Any other mixture becomes one flat Box.
    """
    parts, layout = jax.tree.flatten(_tree(space))
    boxes = list(map(_as_box, parts))
    low, high = _flat_bounds(boxes)

    def unflatten(flat: Array) -> Any:
        pieces = zip(_pieces(boxes, flat), boxes, parts, strict=True)
        return jax.tree.unflatten(
            layout, (x.astype(_whole_type(part)) if box.integer else x for x, box, part in pieces)
        )

    if all(map(_is_choice, parts)):
        sizes = [int(size) for size in high - low + 1]
        if parts == [space] and boxes[0].shape == () and not low[0]:
            return Discrete(sizes[0]), lambda action: action
        if math.prod(sizes) <= _MOST_COMBINATIONS or len(sizes) == 1:
            return Discrete(math.prod(sizes)), lambda index: unflatten(low + jnp.stack(jnp.unravel_index(index, sizes)))
    if parts == [space]:
        return boxes[0], lambda action: action.astype(_whole_type(space)) if boxes[0].integer else action
    margin = np.concatenate([np.full(box.size, 0.5 * box.integer) for box in boxes])
    return Box(low - margin, high + margin), unflatten


def described_parts(space: Any) -> list[dict[str, Any]]:
    """As plain data, the arrays of an action that `actions` has flattened. Empty if it has kept its form."""
    parts = {name or "all": _as_box(part) for name, part in named_leaves(_tree(space)).items()}
    if _tree(space) is space and (isinstance(actions(space)[0], Box) or not (parts["all"].shape or parts["all"].low)):
        return []
    ends = {name: [getattr(box, end).astype(str).tolist() for end in ("low", "high")] for name, box in parts.items()}
    return [{"name": name, "bounds": ends[name], "integer": box.integer} for name, box in parts.items()]


def boxes_of(parts: Sequence[Mapping[str, Any]]) -> dict[str, Box]:
    bounds = (np.array(part["bounds"]).astype(np.float32) for part in parts)
    return {x["name"]: Box(low, high, integer=x["integer"]) for x, (low, high) in zip(parts, bounds, strict=True)}


def combinations(boxes: Mapping[str, Box]) -> np.ndarray:
    """The flat action that each choice stands for."""
    low, high = _flat_bounds(boxes.values())
    return np.array(list(itertools.product(*map(np.arange, low, high + 1))), np.float32)


def in_parts(parts: Sequence[Mapping[str, Any]], space: Space, action: Array) -> dict[str, Array]:
    boxes = boxes_of(parts)
    flat = jnp.asarray(combinations(boxes))[action] if isinstance(space, Discrete) else action
    pieces = zip(boxes, _pieces(boxes.values(), flat), strict=True)
    return {name: x.astype(int) if boxes[name].integer else x for name, x in pieces}


def _whole_type(space: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(getattr(space, "dtype", None) or int)


def categories(space: Any, shapes: PyTree) -> dict[str, int]:
    """The observation's discrete entries, as `Env.observation_categories`. A wrapper may have changed them since."""
    arrays = named_leaves(shapes)
    return {
        name: int(part.n)
        for name, part in named_leaves(_tree(space)).items()
        if type(part).__name__ == "Discrete" and name in arrays and arrays[name].size == 1
    }
