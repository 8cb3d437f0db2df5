"""Epochs of shuffled minibatches."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core import devices, policies
from purejaxgdpo.core.contract import Metrics, PyTree
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import Memory

if TYPE_CHECKING:
    from purejaxgdpo.envs.rollout.stepping import Transition

__all__ = ["Samples", "train"]

Carry = TypeVar("Carry")
Part = TypeVar("Part")


class Samples(NamedTuple):
    """What a clipped loss needs of each step."""

    observation: Array  # As the networks take it.
    action: Array
    logits: Array  # Of the collecting policy.
    log_prob: Array
    advantages: Array  # A column for each value head. Each is clipped alone.
    targets: PyTree  # The returns, in the value heads' units.
    valid: Array
    memory: Memory | None = None
    reference_logits: Array | None = None  # Of a frozen policy.

    @classmethod
    def of(
        cls,
        steps: "Transition",
        stats: Moments | None,
        advantages: Array,
        targets: Array | None = None,
        reference: Array | None = None,
        shares: Array | None = None,
    ) -> "Samples":
        """`stats` normalise the observations, and `shares` are a preference for each."""
        taken = policies.inputs(steps.observation, stats, shares), steps.action, steps.logits, steps.log_prob
        return cls(*taken, advantages, targets, steps.valid, steps.memory, reference)


def permutation(key: Array, size: int) -> Array:
    """A random permutation of range(size) that needs no sort.

    Lay the indices on a grid, then rotate each row and each column by a random amount, three times over. Every rotation
    is one-to-one, so the result is too. A size with no squarish grid, such as a prime, is shuffled by sorting.
    """
    rows = next(divisor for divisor in range(math.isqrt(size), 0, -1) if size % divisor == 0)
    columns = size // rows
    if rows < 8:
        return jax.random.permutation(key, size)
    shifts = jax.random.bits(key, (3, rows + columns))
    row_shifts, column_shifts = shifts[:, :rows] % columns, shifts[:, rows:] % rows
    row, column = jnp.indices((rows, columns), jnp.uint32)
    for row_shift, column_shift in zip(row_shifts, column_shifts, strict=True):
        column += row_shift.at[row].get(mode="promise_in_bounds")
        column = jnp.where(column < columns, column, column - columns)
        row += column_shift.at[column].get(mode="promise_in_bounds")
        row = jnp.where(row < rows, row, row - rows)
    return (row * columns + column).ravel().astype(jnp.int32)


def _rows(x: Array) -> Array:
    return x.reshape(-1, *x.shape[2:])


def train(
    step: Callable[[Carry, Part], tuple[Carry, Metrics]],
    carry: Carry,
    samples: Part,
    key: Array,
    epochs: int,
    minibatches: int,
    skip: Array | bool = False,
    sequences: bool | None = None,
) -> tuple[Carry, Metrics]:
    """Run `step` on epochs × minibatches parts of `samples`, whose leaves are [T, N, ...], and average its metrics.

    Each epoch sees each sample once. With `skip`, nothing is run and the metrics are 0. With `sequences`, a part holds
    all T steps of some environments, one environment after the other. That is the default for samples with a memory.
    """
    sequences = getattr(samples, "memory", None) is not None if sequences is None else sequences
    flat = jax.tree.map((lambda x: x.swapaxes(0, 1)) if sequences else _rows, samples)
    size = len(jax.tree.leaves(flat)[0])

    def minibatch(carry: Carry, indices: Array) -> tuple[Carry, Metrics]:
        part = jax.tree.map(lambda x: x.at[indices].get(mode="promise_in_bounds"), flat)
        return step(carry, jax.tree.map(_rows, part) if sequences else part)

    @jax.jit  # Traced once, for both the shape below and the branch.
    def run(carry: Carry) -> tuple[Carry, Metrics]:
        orders = jax.vmap(lambda key: permutation(key, size))(jax.random.split(key, epochs))
        carry, metrics = jax.lax.scan(minibatch, carry, orders.reshape(epochs * minibatches, -1))
        return carry, devices.mean(jax.tree.map(lambda x: x.mean(axis=0), metrics))

    def rest(carry: Carry) -> tuple[Carry, Metrics]:
        return carry, jax.tree.map(jnp.zeros_like, run.eval_shape(carry)[1])

    return run(carry) if skip is False else jax.lax.cond(skip, rest, run, carry)
