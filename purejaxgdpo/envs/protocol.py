"""What an environment is."""

import abc
import difflib
import functools
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.jax_helpers import path_name
from purejaxgdpo.core.networks.layers import Image
from purejaxgdpo.core.networks.mirrors import Symmetry
from purejaxgdpo.core.spaces import Space

__all__ = ["Env", "Step"]

Observation = Any  # An array, or a dict of arrays.
EnvLike = object  # An `Env`, or anything that `make` turns into one.


class Step(NamedTuple):
    state: PyTree
    observation: Observation
    rewards: Mapping[str, ArrayLike]  # A scalar for each term; higher is better.
    terminated: ArrayLike  # Nothing follows: a fall, a goal.
    truncated: ArrayLike = False  # Cut short from outside. `max_steps` is applied for you.
    native_reward: ArrayLike | None = None  # An adapted environment's own reward; otherwise the weighted terms.
    metrics: Mapping[str, ArrayLike] | None = None  # Scalar measurements that are not rewards. NaN for "none now".


class Runtime(NamedTuple):
    """How the library runs an environment. Its author need not know of this, so `runtime` and `run_with` reach it."""

    kernel: bool | None = None  # The option `kernel`.
    precision: str | None = None  # The option `physics_precision`.
    on_warp: bool = False
    dials: Any = None  # See sim2real/dials.py.
    curriculum: Any = None
    kept: tuple[str, ...] = ()  # The arrays of the innermost state that go on from one episode into the next.
    latest_only: tuple[str, ...] = ()  # Keys of the observation that get no history.
    mirror: bool | None = None  # The option `mirror`.
    symmetry: Symmetry | None = None
    menagerie: str | None = None  # The folder that its meshes came from.
    name: str | None = None  # What `make` was given, if that was a name.
    options: Mapping[str, Any] | None = None  # With these, the name builds it again. None once it has been changed.


class Env(abc.ABC):
    """One environment: pure, unbatched, with no auto-reset and no normalisation."""

    action_space: Space
    max_steps: int
    task: Sequence[str] | None = None  # The terms that are the task, by name or pattern. None: the reward as written.
    endings: str | None = None  # What a termination is: "falls", "goals", or the term or metric that marks a goal.
    critic_only: tuple[str, ...] = ("privileged_state",)  # Keys of a dict observation that the actor may not see.
    metric_units: Mapping[str, str] = {}  # Such as {"power": "W"}, for tables and plots.
    observation_categories: Mapping[str, int] = {}  # How many values a discrete key has; "" is the whole observation.
    remainder_term: str | None = None  # A term that only makes the sum come out, such as what a clip adds.
    mirror: Any = None  # {"observation": names, "action": names}, if left and right are alike.
    _runtime: Runtime = Runtime()

    @functools.cached_property
    def reward_weights(self) -> Mapping[str, float]:
        """Each term's name and native weight. Unless you set it, each term that `step` gives has the weight 1."""
        return dict.fromkeys(self._step_shapes.rewards, 1.0)

    @abc.abstractmethod
    def reset(self, key: Array) -> tuple[PyTree, Observation]:
        """A fresh state and its observation."""

    @abc.abstractmethod
    def step(self, key: Array, state: PyTree, action: Array) -> Step:
        """One step. The action is inside the bounds of `action_space`."""

    def with_params(self, params: PyTree) -> "Env":
        """The same environment with another `params`: its gymnax parameters, or its MJX or Brax model.

        They may be traced. The spaces and the step limit stay as they are.
        """
        from purejaxgdpo.envs.sim2real import parameters  # Late, since that builds on this class.

        return parameters.replaced(self, params)

    @property
    def terms(self) -> tuple[str, ...]:
        return tuple(self.reward_weights)

    @property
    def policy_mirror(self) -> Symmetry | None:
        """The mirror that policies commute with, if it is switched on."""
        return self._runtime.symmetry

    @functools.cached_property
    def _step_shapes(self) -> Step:
        return traced_step(self)

    @functools.cached_property
    def metric_names(self) -> tuple[str, ...]:
        """Those with a unit come first, in the order of `metric_units`."""
        names = self._step_shapes.metrics or {}
        return (*(name for name in self.metric_units if name in names), *sorted(set(names) - set(self.metric_units)))

    @functools.cached_property
    def observation_shapes(self) -> Observation:
        return jax.eval_shape(lambda: jax.tree.map(jnp.asarray, self.reset(jax.random.key(0))[1]))

    @property
    def observation_size(self) -> int:
        return sum(self._widths(self._split(self.observation_shapes)))

    @property
    def actor_inputs(self) -> int:
        """How many leading features of a flat observation the actor sees."""
        return sum(self._widths((self._split(self.observation_shapes)[0], {})))

    def flatten(self, observation: Observation) -> Array:
        """One float vector: the actor's features, then those for the critic alone; dict entries sorted by key.

        A discrete entry becomes one-hot.
        """
        parts = (jax.nn.one_hot(part, size) if size else part for part, size in self._parts(self._split(observation)))
        return jnp.concatenate([jnp.ravel(jnp.asarray(part, jnp.float32)) for part in parts])

    def unflatten(self, flat: Array) -> Observation:
        shapes = self._split(self.observation_shapes)
        pieces = jnp.split(flat, list(itertools.accumulate(self._widths(shapes)))[:-1])
        parts = [
            piece.reshape(*like.shape, size).argmax(axis=-1) if size else piece.reshape(like.shape)
            for piece, (like, size) in zip(pieces, self._parts(shapes), strict=True)
        ]
        public, private = jax.tree.unflatten(jax.tree.structure(shapes), parts)
        return {**public, **private} if private else public

    def observation_images(self) -> list[Image]:
        """The parts with two or three axes, and their places in a flat observation."""
        shapes = self._split(self.observation_shapes)
        parts = zip(itertools.accumulate(self._widths(shapes), initial=0), self._parts(shapes), strict=False)
        return [
            Image(start, (*x.shape[:2], math.prod(x.shape[2:]) * (categories or 1)))  # type: ignore[arg-type]
            for start, (x, categories) in parts
            if x.ndim in (2, 3)
        ]

    def _parts(self, split: tuple[Observation, Observation]) -> list[tuple[Any, int | None]]:
        """Each array, and its number of categories if it is discrete."""
        return [
            (part, self.observation_categories.get(path_name(path[1:])))
            for path, part in jax.tree.leaves_with_path(split)
        ]

    def _widths(self, split: tuple[Observation, Observation]) -> list[int]:
        return [math.prod(part.shape) * (size or 1) for part, size in self._parts(split)]

    def _split(self, observation: Observation) -> tuple[Observation, Observation]:
        hidden = hidden_keys(self, observation)
        if not isinstance(observation, Mapping):
            return observation, {}
        public = {name: part for name, part in observation.items() if name not in hidden}
        return public, {name: part for name, part in observation.items() if name in hidden}


def runtime(env: Env) -> Runtime:
    return env._runtime


def run_with(env: Env, **changes: Any) -> None:
    vars(env)["_runtime"] = env._runtime._replace(**changes)  # A user's class may be frozen.


def hidden_keys(env: Env, observation: Observation) -> list[str]:
    """The keys of `observation` that only the critic sees. One name in brackets with no comma is that name."""
    names = [env.critic_only] if isinstance(env.critic_only, str) else env.critic_only or ()
    return [key for key in observation if key in names] if isinstance(observation, Mapping) else []


def check_critic_only(env: Env) -> None:
    shapes = env.observation_shapes
    names = [env.critic_only] if isinstance(env.critic_only, str) else env.critic_only or ()
    keys = list(shapes) if isinstance(shapes, Mapping) else []
    for name in names:
        near = difflib.get_close_matches(str(name), map(str, keys), cutoff=0.85)
        if name not in keys and name not in Env.critic_only:
            hint = f"Did you mean {near[0]!r}?" if near else f"Its keys are {keys}." if keys else "It is not a dict."
            raise InputError(f"critic_only names {name!r}, which is no key of the observation. {hint}")
        if name not in keys and near:
            notice = f"The actor sees {near[0]!r}. If it is for the critic alone, name it in critic_only."
            warnings.warn(notice, stacklevel=2)
    if keys and len(hidden_keys(env, shapes)) == len(keys):
        raise InputError(f"critic_only hides the whole observation, {keys}, so the actor would see nothing.")


def settled(env: Env, state: PyTree) -> PyTree:
    """A first state with the types that a loop can carry: none weak, and a float where a step makes one of a 0."""
    leaves, layout = jax.tree.flatten(jax.tree.map(jnp.asarray, state))
    later = jax.tree.leaves(env._step_shapes.state)

    def dtype(now: Array, then: Any) -> Any:
        becomes_float = jnp.issubdtype(now.dtype, jnp.integer) and jnp.issubdtype(then.dtype, jnp.floating)
        return then.dtype if becomes_float else now.dtype

    pairs = zip(leaves, later if len(later) == len(leaves) else leaves, strict=True)
    return jax.tree.unflatten(layout, [jnp.asarray(now, dtype(now, then)) for now, then in pairs])


def traced_step(env: Env) -> Step:
    """A step's shapes, with its terms in their own order. Nothing is compiled."""
    order: list[str] = []

    def one_step(key: Array) -> Step:
        step = env.step(key, env.reset(key)[0], env.action_space.random(key))
        order.extend(step.rewards)
        return step

    step = jax.eval_shape(one_step, jax.eval_shape(jax.random.key, 0))
    return step._replace(rewards={name: step.rewards[name] for name in order})
