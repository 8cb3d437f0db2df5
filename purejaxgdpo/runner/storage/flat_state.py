"""A training state as plain arrays by name, such as `actor/params/output/kernel`: what is sharded and saved."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.tree_util import KeyPath

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.jax_helpers import is_key, named_leaves, path_name
from purejaxgdpo.core.moments import Moments

Arrays = dict[str, Any]


def shapes(state: PyTree) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.asarray(x).dtype), state)


def size(template: Any) -> int:
    """In bytes."""
    return sum(x.size * x.dtype.itemsize for x in jax.eval_shape(flatten, template).values())


def forms(arrays: Mapping[str, Any], leading_axes: int = 0) -> dict[str, str]:
    return {name: f"{x.dtype}{list(x.shape[leading_axes:])}" for name, x in arrays.items()}


def flatten(state: PyTree) -> Arrays:
    """Without empty arrays, of which MJX has many, since XLA drops their sharding."""
    leaves = {name: jnp.asarray(leaf) for name, leaf in named_leaves(state).items()}
    return {
        name: jax.random.key_data(x) if is_key(x) else jnp.asarray(x, x.dtype) for name, x in leaves.items() if x.size
    }


def unflatten(template: Any, arrays: Mapping[str, Any]) -> Any:
    def restore(path: KeyPath, like: Any) -> Any:
        array = arrays[path_name(path)] if like.size else jnp.zeros(like.shape, like.dtype)
        return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array

    return jax.tree.map_with_path(restore, template)


class _Fields(SimpleNamespace):
    def __getattr__(self, name: str) -> None:
        """A field that holds None has no arrays."""
        if name.startswith("_"):
            raise AttributeError(name)


def nested(arrays: Mapping[str, Any]) -> Any:
    """A state without its class: its fields are attributes, with tables and `Moments` inside."""

    def typed(part: object) -> Any:
        if not isinstance(part, dict):
            return part
        return Moments(**part) if part.keys() == set(Moments._fields) else {name: typed(x) for name, x in part.items()}

    return _Fields(**typed(traverse_util.unflatten_dict(dict(arrays), sep="/")))


def under(arrays: Mapping[str, Any], field: str) -> Arrays:
    """The arrays of one field of the state, by the rest of their names."""
    return {name.removeprefix(field): x for name, x in arrays.items() if name == field or name.startswith(field + "/")}
