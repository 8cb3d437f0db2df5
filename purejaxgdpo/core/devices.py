"""Where one run's environments are split over devices. On one device, each function is the identity."""

from typing import TypeVar

import jax

__all__ = ["mean"]

AXIS = "purejaxgdpo_envs"

Tree = TypeVar("Tree")


def count() -> int:
    """How many devices share this run."""
    try:
        return jax.lax.axis_size(AXIS)
    except NameError:  # JAX's way of saying that nothing maps over the axis.
        return 1


def mean(tree: Tree) -> Tree:
    """The mean over the devices. Take it of gradients after `jax.grad`, not of the loss inside it."""
    return jax.lax.pmean(tree, AXIS) if count() > 1 else tree


def maximum(tree: Tree) -> Tree:
    """The largest value on any device."""
    return jax.lax.pmax(tree, AXIS) if count() > 1 else tree


def local_key(key: jax.Array) -> jax.Array:
    """A key of this device's own."""
    return jax.random.fold_in(key, jax.lax.axis_index(AXIS)) if count() > 1 else key
