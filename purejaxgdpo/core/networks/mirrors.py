"""Networks that commute with a robot's left-right mirror, because each weight equals its mirror image.

A hidden layer's mirror reverses the order of its units. The weights start out tied, and so is their gradient. So they
stay tied, and a forward pass, a checkpoint and an export are those of any other network, at no extra cost.
"""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core.contract import PyTree


@dataclass(frozen=True)
class Mirror:
    """A signed permutation: entry i of the mirror image is signs[i] × x[twins[i]]."""

    twins: tuple[int, ...]
    signs: tuple[int, ...]

    @classmethod
    def identity(cls, size: int) -> "Mirror":
        return cls(tuple(range(size)), (1,) * size)

    @classmethod
    def reversal(cls, size: int) -> "Mirror":
        return cls(tuple(reversed(range(size))), (1,) * size)

    def __call__(self, x: ArrayLike, axis: int = -1) -> Array:
        if self == self.reversal(len(self.twins)):
            return jnp.flip(x, axis)
        rows = jnp.moveaxis(jnp.asarray(x), axis, 0).at[np.array(self.twins)]
        swapped = jnp.moveaxis(rows.get(mode="promise_in_bounds", unique_indices=True), 0, -1)
        return jnp.moveaxis(swapped * np.array(self.signs, np.float32), -1, axis)

    def __add__(self, other: "Mirror") -> "Mirror":
        """Of the two vectors, joined."""
        return Mirror(self.twins + tuple(len(self.twins) + twin for twin in other.twins), self.signs + other.signs)

    def first(self, count: int) -> "Mirror":
        return Mirror(self.twins[:count], self.signs[:count])

    @property
    def unsigned(self) -> "Mirror":
        return Mirror(self.twins, (1,) * len(self.signs))


@dataclass(frozen=True)
class Symmetry:
    observation: Mirror  # Of a flat one.
    action: Mirror
    is_whole: bool = True  # False if what only the critic sees has no mirror. The critic is then not tied.


NUDGE, NEARLY_SYMMETRIC = 0.09, 0.05  # See `TieBreak`. The first is the noise with which a robot's training ends.


@dataclass(frozen=True)
class TieBreak:
    """A symmetric policy can't choose which leg goes first, so from a symmetric stand it would move both and fall.

    In training its noise chooses. For the greedy action one fixed sample of that noise does, which fades out as the
    normalised observation's mean square distance from symmetry rises to `NEARLY_SYMMETRIC`.
    """

    observation: Mirror  # Of what the actor sees.
    nudge: tuple[float, ...]  # The mirror turns it into its negative.

    @classmethod
    def of(cls, inputs: Mirror, action: Mirror) -> "TieBreak | None":
        """None without limbs: a robot with under two pairs of actuators has no gait to start."""
        pairs = [(first, twin) for first, twin in enumerate(action.twins) if first < twin]
        if len(pairs) < 2:
            return None
        nudge = np.zeros(len(action.twins))
        for count, (first, twin) in enumerate(pairs):
            nudge[first] = NUDGE * (-1) ** count
            nudge[twin] = -action.signs[twin] * nudge[first]
        return cls(inputs, tuple(nudge.tolist()))

    def __call__(self, seen: Array) -> Array:
        """What to add to the mean action."""
        own = seen[..., : len(self.observation.twins)]
        asymmetry = jnp.mean(((own - self.observation(own)) / 2) ** 2, axis=-1, keepdims=True)
        return jnp.maximum(1 - asymmetry / NEARLY_SYMMETRIC, 0.0) * np.array(self.nudge, np.float32)


def at_start(params: PyTree, inputs: Mirror, outputs: Mirror) -> PyTree:
    """Tied weights with the spread of the given ones."""
    return _tied(params, inputs, outputs, gain=math.sqrt(2))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def with_tied_gradient(params: PyTree, inputs: Mirror, outputs: Mirror) -> PyTree:
    return params


@with_tied_gradient.defjvp
def _tied_tangent(inputs: Mirror, outputs: Mirror, primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    return primals[0], _tied(tangents[0], inputs, outputs)


def _image(mirror: Mirror, x: Array, axis: int = -1) -> Array:
    """`mirror(x)`, declared as its own inverse and transpose. Its gradient is then a gather too, and not a scatter."""
    reflect = functools.partial(mirror, axis=axis)
    return jax.lax.custom_linear_solve(reflect, x, lambda _, y: reflect(y), symmetric=True)


def _tied(params: PyTree, inputs: Mirror, outputs: Mirror, gain: float = 1.0) -> PyTree:
    """The mean of an actor's or a critic's parameters and their mirror image."""

    def dense(layer: PyTree, rows: Mirror, columns: Mirror) -> PyTree:
        kernel = gain / 2 * (layer["kernel"] + _image(rows, _image(columns, layer["kernel"]), axis=0))
        return {"kernel": kernel} | ({"bias": mean(layer["bias"], columns)} if "bias" in layer else {})

    def mean(x: Array, columns: Mirror) -> Array:
        return (x + _image(columns, x)) / 2

    layers, features = dict(params["params"]), inputs
    if "gru" in layers:  # Its layers are called ir, iz and in for the input, and hr, hz and hn for the state.
        state = Mirror.reversal(len(layers["gru"]["hr"]["kernel"]))
        layers["gru"] = {x: dense(layer, inputs if x[0] == "i" else state, state) for x, layer in layers["gru"].items()}
        features = inputs + state
    for name in (f"hidden_{index}" for index in range(sum(name.startswith("hidden_") for name in layers))):
        units = Mirror.reversal(len(layers[name]["bias"]))
        layers[name], features = dense(layers[name], features, units), units
    layers["output"] = dense(layers["output"], features, outputs)
    if "log_std_output" in layers:
        layers["log_std_output"] = dense(layers["log_std_output"], features, outputs.unsigned)
    layers |= {name: mean(layers[name], outputs.unsigned) for name in layers.keys() & {"log_std", "log_std_slopes"}}
    return {**params, "params": layers}
