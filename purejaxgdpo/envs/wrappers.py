"""Changes that apply to any environment."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core import jax_helpers, moments
from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.envs.backends import physics, warp
from purejaxgdpo.envs.protocol import Env, Observation, Step, run_with, runtime
from purejaxgdpo.envs.rollout import stepping


class Wrapper(Env):
    """Behaves as `inner` does, until a subclass says otherwise."""

    def __init__(self, inner: Env) -> None:
        self.inner = inner
        self.reward_weights = inner.reward_weights
        self.action_space = inner.action_space
        self.max_steps = inner.max_steps
        self.task = inner.task
        self.endings = inner.endings
        self.critic_only = inner.critic_only
        self.metric_units = inner.metric_units
        self.observation_categories = inner.observation_categories
        self.remainder_term = inner.remainder_term
        self._runtime = runtime(inner)._replace(dials=None, curriculum=None, options=None)

    @property
    def source(self) -> Any:
        """The library's own environment, if there is one inside."""
        return innermost(self).source

    @property
    def params(self) -> PyTree:
        return innermost(self).params

    def reset(self, key: Array) -> tuple[PyTree, Observation]:
        return self.inner.reset(key)

    def step(self, key: Array, state: PyTree, action: Array) -> Step:
        return self.inner.step(key, state, action)

    def inner_state(self, state: PyTree) -> PyTree:
        return state


def layers(env: Env) -> list[Any]:
    """From the outside in."""
    return [env, *layers(env.inner)] if isinstance(env, Wrapper) else [env]


def innermost(env: Env) -> Any:
    return layers(env)[-1]


def with_runtime(env: Env, **options: Any) -> Env:
    """Apply `kernel` or `precision` to the environment and to all that it wraps. None leaves each as it is."""
    for layer in layers(env):
        run_with(layer, **{name: value for name, value in options.items() if value is not None})
    return env


def copied(env: Env, change: Callable[[Any], None] = lambda layer: None) -> Any:
    """A copy of each layer, on which `change` has been called, from the inside out."""
    clone: Any = copy.copy(env)
    if isinstance(env, Wrapper):
        clone.inner = copied(env.inner, change)
    change(clone)
    if hasattr(type(clone), "_bind_physics"):
        clone._bind_physics()
    return clone


def innermost_state(env: Env, state: PyTree) -> PyTree:
    return innermost_state(env.inner, env.inner_state(state)) if isinstance(env, Wrapper) else state


def is_done(name: str) -> bool:
    """Brax's flag, by which a wrapper knows that its step is an episode's first."""
    return name.rpartition("/")[2] == "done"


def carried_over(env: Env, last: PyTree, fresh: PyTree, finished: Array) -> PyTree:
    """`fresh` states, with those parts of the `last` ones that the source keeps, where an episode has `finished`."""
    if not (kept := runtime(env).kept):
        return fresh
    leaves, layout = jax.tree.flatten(fresh)
    places = jax_helpers.named_leaves(innermost_state(env, jax.tree.unflatten(layout, range(len(leaves)))))
    before = jax.tree.leaves(last)
    for name, at in ((name, places[name]) for name in kept if name in places):
        was = jnp.ones_like(before[at]) if is_done(name) else before[at]  # Also at our step limit.
        leaves[at] = jax_helpers.where(finished, was, leaves[at])
    return jax.tree.unflatten(layout, leaves)


class OnWarp(Wrapper):
    """For an `Env` whose state holds MuJoCo Warp's data."""

    def __init__(self, inner: Env) -> None:
        super().__init__(inner)
        run_with(self, on_warp=True)
        self._bind_physics()

    def _bind_physics(self) -> None:
        self._physics = physics.Physics(self, *warp.packing(self.inner.reset, self.inner.step))

    def reset(self, key: Array) -> tuple[PyTree, Observation]:
        return self._physics.reset(key)

    def step(self, key: Array, state: PyTree, action: Array) -> Step:
        return self._physics.step(key, state, action)


class OwnClock(Wrapper):
    """For a source that reports its step limit as it does a fall: an end at that very step is a truncation."""

    def __init__(self, inner: Env, limit: int) -> None:
        super().__init__(inner)
        self.limit = limit

    def reset(self, key: Array) -> tuple[PyTree, Observation]:
        state, observation = self.inner.reset(key)
        return (state, jnp.int32(0)), observation

    def step(self, key: Array, state: tuple[PyTree, Array], action: Array) -> Step:
        step, time = self.inner.step(key, state[0], action), state[1] + 1
        is_late = time >= self.limit
        terminated, truncated = jnp.logical_and(step.terminated, ~is_late), jnp.logical_or(step.truncated, is_late)
        return step._replace(state=(step.state, time), terminated=terminated, truncated=truncated)

    def inner_state(self, state: tuple[PyTree, Array]) -> PyTree:
        return state[0]


class ActionRepeat(Wrapper):
    """Holds each action for `repeat` steps, or until the episode ends. Terms are summed, and metrics averaged."""

    def __init__(self, inner: Env, repeat: int) -> None:
        super().__init__(inner)
        self.repeat = repeat
        self.max_steps = -(-int(inner.max_steps) // repeat)

    def reset(self, key: Array) -> tuple[PyTree, Observation]:
        episode = stepping.begin(self.inner, key)
        return episode, self._observation(episode)

    def step(self, key: Array, state: stepping.Episode, action: Array) -> Step:
        def inner_step(carry: tuple[Any, ...], key: Array) -> tuple[tuple[Any, ...], None]:
            episode, terminated, truncated = carry
            after, transition = stepping.advance(self.inner, episode, action, key, stepping.step_limit(self.inner))
            return jax_helpers.where(
                terminated | truncated, carry, (after, transition.terminated, transition.truncated)
            ), None

        tallies = {name: jnp.zeros_like(getattr(state, name)) for name in ("totals", "measured", "infinities_measured")}
        start = state._replace(**tallies), jnp.array(False), jnp.array(False)
        (episode, terminated, truncated), _ = jax.lax.scan(inner_step, start, jax.random.split(key, self.repeat))
        rewards = dict(zip(self.terms, episode.totals[:-1], strict=True))
        sums, counts = jnp.asarray(episode.measured)
        means = jnp.where(counts > 0, moments.divide(sums, counts), jnp.nan)
        means = jnp.where(jnp.asarray(episode.infinities_measured) > 0, jnp.inf, means)
        metrics = dict(zip(self.inner.metric_names, means, strict=True))
        reward = jnp.where(episode.sound, episode.totals[-1], jnp.nan)
        return Step(episode, self._observation(episode), rewards, terminated, truncated, reward, metrics)

    def inner_state(self, state: stepping.Episode) -> PyTree:
        return state.state

    def _observation(self, episode: stepping.Episode) -> Observation:
        """In the inner environment's own form, and NaN if that went non-finite."""
        return self.inner.unflatten(jnp.where(episode.sound, episode.observation, jnp.nan))


def repeats(env: Env) -> list[int]:
    """For how many steps an action is held, by us and by the source's own wrappers."""
    counts = (layer.repeat if isinstance(layer, ActionRepeat) else getattr(layer, "held", 1) for layer in layers(env))
    return [count for count in counts if isinstance(count, int) and count > 1]


def with_action_repeat(env: Env, repeat: int | None) -> Env:
    return env if repeat in (None, 1) else ActionRepeat(env, repeat)


def with_attributes(env: Env, **attributes: Any) -> Env:
    """`env` itself, unless it needs other values of these. None leaves one as it is."""
    changes = {name: x for name, x in attributes.items() if x is not None and repr(x) != repr(getattr(env, name))}
    if not changes:
        return env
    changed = Wrapper(env)
    vars(changed).update(changes)
    return changed
