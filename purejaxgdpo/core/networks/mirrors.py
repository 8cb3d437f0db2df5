"""Networks that commute with a robot's left-right mirror, because each weight equals its mirror image.

A hidden layer's mirror reverses the order of its units. The weights start out tied, and so is their gradient. So they
stay tied, and a forward pass, a checkpoint and an export are those of any other network, at no extra cost.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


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

    def __call__(self, x: Any, axis: int = -1) -> Array:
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


def at_start(params: Any, inputs: Mirror, outputs: Mirror) -> Any:
    """Tied weights with the spread of the given ones."""
    return _tied(params, inputs, outputs, gain=math.sqrt(2))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def with_tied_gradient(params: Any, inputs: Mirror, outputs: Mirror) -> Any:
    return params


@with_tied_gradient.defjvp
def _tied_tangent(inputs: Mirror, outputs: Mirror, primals: Any, tangents: Any) -> tuple[Any, Any]:
    return primals[0], _tied(tangents[0], inputs, outputs)


def _tied(params: Any, inputs: Mirror, outputs: Mirror, gain: float = 1.0) -> Any:
    """The mean of an actor's or a critic's parameters and their mirror image."""

    def dense(layer: Any, rows: Mirror, columns: Mirror) -> Any:
        kernel = gain / 2 * (layer["kernel"] + rows(columns(layer["kernel"]), axis=0))
        return {"kernel": kernel} | ({"bias": mean(layer["bias"], columns)} if "bias" in layer else {})

    def mean(x: Array, columns: Mirror) -> Array:
        return (x + columns(x)) / 2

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
