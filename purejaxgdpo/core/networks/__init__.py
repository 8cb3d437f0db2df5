"""The actor and the critic: separate multilayer perceptrons, each with an optional encoder and memory before it."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core import moments
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.jax_helpers import path_name
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import layers, mirrors
from purejaxgdpo.core.networks.layers import Activation, Image
from purejaxgdpo.core.networks.mirrors import Mirror, Symmetry
from purejaxgdpo.core.spaces import Box, Space

if TYPE_CHECKING:
    from purejaxgdpo.envs import Env

__all__ = ["Actor", "Critic", "Networks"]

Params = dict[str, Any]
Encoder = Literal["none", "conv"]
Recurrence = Literal["none", "gru"]
_LOG_STD_RANGE = -7.0, 2.0  # Where it follows the state, one odd observation must not make it overflow.


class Memory(NamedTuple):
    """Each network's GRU state. Feed-forward networks have None in place of the whole."""

    actor: Array
    critic: Array | None = None


class Stem(NamedTuple):
    """What comes before a network's hidden layers."""

    images: tuple[Image, ...] = ()  # Those to convolve.
    memory_size: int = 0  # Of the GRU, whose state the hidden layers see beside its input.
    symmetry: Symmetry | None = None  # The network commutes with this mirror.

    def fresh_memory(self, count: int) -> Memory | None:
        return Memory(*jnp.zeros((2, count, self.memory_size), jnp.float32)) if self.memory_size else None


NO_STEM = Stem()


def stem(
    env: "Env",
    encoder: Encoder = "none",
    memory: Recurrence = "none",
    memory_size: int = 0,
    lead: int = 0,
    trail: int = 0,
) -> Stem:
    """`lead` features stand before the observation, and `trail` features after it."""
    images = tuple(x._replace(start=x.start + lead) for x in env.observation_images()) if encoder == "conv" else ()
    if encoder == "conv" and not images:
        raise InputError("encoder = 'conv' needs an observation with a picture in it: an array of 2 or 3 axes.")
    if images and env.policy_mirror:
        raise InputError("encoder = 'conv' can't be made symmetric. Set the environment's option mirror = false.")
    symmetry = env.policy_mirror and replace(
        env.policy_mirror, observation=Mirror.identity(lead) + env.policy_mirror.observation + Mirror.identity(trail)
    )
    return Stem(images, memory_size if memory == "gru" else 0, symmetry)


class _Tied(nn.Module):
    """A network whose weights equal their mirror images, if it has the `mirrors` of its inputs and its outputs."""

    @nn.nowrap
    def mirrors(self) -> tuple[Mirror, Mirror] | None:
        raise NotImplementedError

    @nn.nowrap
    def init(self, *arguments: Any, **options: Any) -> Any:
        params = super().init(*arguments, **options)
        return mirrors.at_start(params, *both) if (both := self.mirrors()) else params

    @nn.nowrap
    def apply(self, variables: Any, *arguments: Any, **options: Any) -> Any:
        tied = mirrors.with_tied_gradient(variables, *both) if (both := self.mirrors()) else variables
        return super().apply(tied, *arguments, **options)


def _features(network: "Actor | Critic", x: Array, memory: Array | None, steps: int) -> Array:
    x = layers.encode(x, [image for image in network.stem.images if image.end <= x.shape[-1]], network.activation)
    if size := network.stem.memory_size:
        memory = layers.recall(x, jnp.zeros((*x.shape[:-1], size), jnp.float32) if memory is None else memory, steps)
        network.sow("intermediates", "memory", memory)
        x = jnp.concatenate([x, memory], axis=-1)
    return layers.hidden(x, network.hidden_sizes, network.activation)


class Actor(_Tied):
    """Maps an observation to logits (see `spaces`). A Gaussian's deviation is learned, and by default a constant.

    `memory` is that from before the observation. With several `steps` the rows are sequences, as in `layers.recall`.
    """

    space: Space
    inputs: int  # The features after these are for the critic alone.
    hidden_sizes: tuple[int, ...]
    activation: Activation = "tanh"
    initial_std: float = 1.0
    stem: Stem = NO_STEM
    state_dependent_std: bool = False
    std_inputs: int = 0  # The log deviation is linear in this many first features.

    @nn.nowrap
    def mirrors(self) -> tuple[Mirror, Mirror] | None:
        symmetry = self.stem.symmetry
        return (symmetry.observation.first(self.inputs), symmetry.action) if symmetry else None

    @nn.compact
    def __call__(self, observation: Array, memory: Memory | None = None, steps: int = 1) -> Array:
        features = _features(self, observation[..., : self.inputs], memory.actor if memory else None, steps)
        self.sow("intermediates", "features", features)
        output = layers.dense(self.space.size, layers.orthogonal(0.01), "output")(features)
        if not isinstance(self.space, Box):
            return output
        zeros, size = nn.initializers.zeros, self.space.size
        log_std = self.param("log_std", lambda _: jnp.full(size, jnp.log(self.initial_std), jnp.float32))
        if self.std_inputs:
            slopes = self.param("log_std_slopes", zeros, (self.std_inputs, size), jnp.float32)
            log_std += observation[..., : self.std_inputs] @ slopes
        if self.state_dependent_std:
            log_std = jnp.clip(log_std + layers.dense(size, zeros, "log_std_output")(features), *_LOG_STD_RANGE)
        return jnp.concatenate([output, jnp.broadcast_to(log_std, output.shape)], axis=-1)


class Critic(_Tied):
    """Maps an observation to one normalised value per head. The heads start at zero."""

    heads: int
    hidden_sizes: tuple[int, ...]
    activation: Activation = "tanh"
    stem: Stem = NO_STEM

    @nn.nowrap
    def mirrors(self) -> tuple[Mirror, Mirror] | None:
        symmetry = self.stem.symmetry
        return (symmetry.observation, Mirror.identity(self.heads)) if symmetry and symmetry.is_whole else None

    @nn.compact
    def __call__(self, observation: Array, memory: Memory | None = None, steps: int = 1) -> Array:
        features = _features(self, observation, memory.critic if memory else None, steps)
        return layers.dense(self.heads, nn.initializers.zeros, "output")(features)


class Networks(NamedTuple):
    """A fork may put any Flax modules here that are called as these are."""

    actor: Actor
    critic: Critic
    space: Space  # Of the actions.


def with_log_std(actor: Params, source: Params, change: Callable[[Array], Array]) -> Params:
    """`actor` with `change` of the `source`'s parameter `log_std`. A discrete policy has none, and stays as it is."""

    def chosen(path: jax.tree_util.KeyPath, own: Array, other: Array) -> Array:
        return change(other).astype(own.dtype) if path_name(path).endswith("/log_std") else own

    return jax.tree.map_with_path(chosen, actor, source)


def remember(
    networks: tuple[nn.Module, ...], params: tuple[Params, ...], observation: Array, memory: Memory | None
) -> Memory | None:
    """The memory after `observation`, of the actor and, if it is given, of the critic."""
    if memory is None:
        return None
    pairs = zip(networks, params, strict=True)
    sown = (network.apply(weights, observation, memory, mutable="intermediates")[1] for network, weights in pairs)
    return Memory(*(x["intermediates"]["memory"][0] for x in sown))


def last_features(actor: nn.Module, params: Params, observation: Array, memory: Memory | None) -> Array:
    """What the actor's last layer sees. For a network that sows no `features`, the observation stands in."""
    sown = actor.apply(params, observation, memory, mutable="intermediates")[1].get("intermediates", {})
    return sown.get("features", [observation])[0]


def _scale(returns: Moments) -> Array:
    return returns.std + 1e-4 * returns.magnitude


def value_targets(raw_returns: Array, returns: Moments) -> Array:
    """Returns in the critic's normalised units."""
    return moments.divide(raw_returns - returns.mean, _scale(returns))


def denormalize(outputs: Array, returns: Moments) -> Array:
    """The critic's outputs in the reward's units."""
    return returns.mean + _scale(returns) * outputs


def preserve_values(critic: Params, old: Moments, new: Moments) -> Params:
    """Rescale the heads so that the values stay the same under the `new` statistics (PopArt, van Hasselt 2016)."""
    output = critic["params"]["output"]
    rescaled = {
        "kernel": moments.divide(output["kernel"] * _scale(old), _scale(new)),
        "bias": value_targets(denormalize(output["bias"], old), new),
    }
    return {"params": {**critic["params"], "output": rescaled}}
