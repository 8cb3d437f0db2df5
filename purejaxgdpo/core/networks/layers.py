"""The layers that the actor and the critic are made of. Each function is for use inside a Flax module."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from numpy.typing import DTypeLike

Activation = Literal["tanh", "relu", "elu", "swish"]
CHANNELS = 16
_LARGE_SIDE = 20  # Pixels. A larger picture is halved first.


class Image(NamedTuple):
    """A picture inside a flat observation."""

    start: int
    shape: tuple[int, int, int]  # Height, width, channels.

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape)

    def convolutions(self) -> list[tuple[tuple[int, int], int]]:
        """Each layer's window and stride. There is no padding."""
        (height, width, _), found = self.shape, []
        while min(height, width) >= _LARGE_SIDE:
            found.append(((4, 4), 2))
            height, width = height // 2 - 1, width // 2 - 1
        return [*found, ((min(3, height), min(3, width)), 1)]


def orthogonal(gain: float) -> Callable[..., Array]:
    def initialize(key: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Array:
        def draw(key: Array) -> Array:
            return nn.initializers.orthogonal(gain)(key, shape, dtype)

        # On a CPU, one seed at a time under vmap: a batched QR decomposition deadlocks small ones on JAX 0.10.
        return jax.lax.platform_dependent(key, cpu=jax.custom_batching.sequential_vmap(draw), default=draw)

    return initialize


def dense(size: int, kernel_init: Callable[..., Array], name: str) -> nn.Dense:
    def dot(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
        is_large = math.prod(x.shape[:-1]) >= 64  # A small batch gains nothing.
        return product(x, kernel) if is_large else x @ kernel

    return nn.Dense(size, kernel_init=kernel_init, dot_general=dot, name=name)


def hidden(x: Array, sizes: Sequence[int], activation: Activation) -> Array:
    for index, size in enumerate(sizes):
        x = getattr(nn, activation)(dense(size, orthogonal(math.sqrt(2)), f"hidden_{index}")(x))
    return x


def encode(x: Array, images: Sequence[Image], activation: Activation) -> Array:
    """`x` with each picture replaced by its convolved features."""
    parts, end = [], 0
    for number, image in enumerate(images):
        picture = x[..., image.start : image.end].reshape(*x.shape[:-1], *image.shape)
        for depth, (window, stride) in enumerate(image.convolutions()):
            layer = dense(CHANNELS, orthogonal(math.sqrt(2)), f"conv_{number}_{depth}")
            picture = getattr(nn, activation)(layer(_patches(picture, window, stride)))
        parts += [x[..., end : image.start], picture.reshape(*x.shape[:-1], -1)]
        end = image.end
    return jnp.concatenate([*parts, x[..., end:]], axis=-1) if parts else x


def _patches(picture: Array, window: tuple[int, int], stride: int) -> Array:
    """A convolution is a dense layer on these. XLA's own becomes a slow, grouped one under a vmap over seeds."""
    rows, columns = (side - size + 1 for side, size in zip(picture.shape[-3:-1], window, strict=True))
    corners = [(top, left) for top in range(window[0]) for left in range(window[1])]
    shifted = [picture[..., top : top + rows : stride, left : left + columns : stride, :] for top, left in corners]
    return jnp.concatenate(shifted, axis=-1)


def recall(x: Array, memory: Array, steps: int) -> Array:
    """A GRU's state after `x`, from the `memory` before it.

    With several `steps`, the rows are sequences of that length. Each is replayed from its first stored memory, so that
    gradients flow through time. A stored memory of zeros marks an episode's start.
    """
    cell = nn.GRUCell(memory.shape[-1], recurrent_kernel_init=orthogonal(1.0), name="gru")
    if steps == 1:
        return cell(memory, x)[0]

    def replay(cell: nn.GRUCell, state: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        return cell(state * step[1], step[0])

    sequences, stored = (part.reshape(-1, steps, part.shape[-1]) for part in (x, memory))
    scan = nn.scan(replay, variable_broadcast="params", split_rngs={"params": False}, in_axes=1, out_axes=1)
    return scan(cell, stored[:, 0], (sequences, stored.any(axis=-1, keepdims=True)))[1].reshape(memory.shape)


@jax.custom_jvp
def product(x: Array, weights: Array) -> Array:
    """A layer's matrix product, with a quicker gradient for its weights on a CPU."""
    return x @ weights


def _weights_gradient(cotangent: Array, x: Array, weights: object) -> Array:
    """The usual one. On a CPU it is much faster if the narrower factor is transposed in a step of its own."""
    inputs, outputs = x.reshape(-1, x.shape[-1]), cotangent.reshape(-1, cotangent.shape[-1])

    def on_cpu(a: Array, b: Array) -> Array:
        return jax.lax.optimization_barrier(a.T) @ b if a.shape[1] <= b.shape[1] else on_cpu(b, a).T

    return jax.lax.platform_dependent(inputs, outputs, cpu=on_cpu, default=lambda a, b: a.T @ b)


def _matmul(x: Array, weights: Array) -> Array:
    return jnp.matmul(x, weights, precision="highest")


# A `custom_vjp` would rule out forward mode. So the tangent is a primitive, whose transpose is that gradient.
_tangent = core.Primitive("weights_tangent")
_tangent.def_impl(_matmul)
_tangent.def_abstract_eval(lambda x, weights: x.update(shape=x.shape[:-1] + weights.shape[1:]))
mlir.register_lowering(_tangent, mlir.lower_fun(_matmul, multiple_results=False))
batching.primitive_batchers[_tangent] = lambda operands, axes: (jax.vmap(_matmul, axes)(*operands), 0)
ad.defbilinear(_tangent, lambda cotangent, x, weights: cotangent @ weights.T, _weights_gradient)
product.defjvps(lambda change, _, x, weights: change @ weights, lambda change, _, x, weights: _tangent.bind(x, change))
