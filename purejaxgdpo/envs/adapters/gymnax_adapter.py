"""gymnax environments under our protocol."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
from gymnax.environments.classic_control.pendulum import angle_normalize
from gymnax.environments.environment import Environment
from jax import Array

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.jax_helpers import is_key, named_leaves
from purejaxgdpo.core.spaces import Box
from purejaxgdpo.envs import endings, task_terms
from purejaxgdpo.envs.adapters import episode_length, foreign_spaces, logs
from purejaxgdpo.envs.options import Maker, Options, defaults_of
from purejaxgdpo.envs.protocol import Env, Observation, Step, traced_step

# (state before the step, action, reward, params) to the terms.
Split = Callable[[Any, Array, Array, Any], Mapping[str, Array]]


def _pendulum(state: PyTree, action: Array, reward: Array, params: Any) -> dict[str, Array]:
    torque = jnp.clip(action, -params.max_torque, params.max_torque)
    return {
        "angle": -(angle_normalize(state.theta) ** 2),
        "speed": -0.1 * state.theta_dot**2,
        "control": -0.001 * jnp.sum(torque**2),
    }


def _mountain_car(state: PyTree, action: Array, reward: Array, params: Any) -> dict[str, Array]:
    control = -0.1 * jnp.sum(action**2)
    return {"goal": jnp.round(reward - control), "control": control}  # Rounded, so that it is exactly 0 or 100.


_SPLITS: dict[str, Split] = {"Pendulum-v1": _pendulum, "MountainCarContinuous-v0": _mountain_car}
_ENDINGS = {
    "CartPole-v1": endings.FALLS,
    **dict.fromkeys(("Acrobot-v1", "FourRooms-misc", "MountainCar-v0", "MountainCarContinuous-v0"), endings.GOALS),
}


def _whole(state: PyTree, action: Array, reward: Array, params: Any) -> dict[str, Array]:
    return {"reward": reward}


class WithoutReset(Environment):
    """Stands in for gymnax's base class, so that every wrapper and override above it sees the last observation.

    With `five_values`, it steps as gymnax 0.0.9 did, for wrappers that were written for that.
    """

    five_values = False

    def reset(self, key: Array, params: Any = None) -> Any:
        return self.reset_env(key, self.default_params if params is None else params)

    def step(self, key: Array, state: PyTree, action: Any, params: Any = None) -> Any:
        params = self.default_params if params is None else params
        *results, terminated, truncated, info = _bare_step(self, jax.random.split(key)[0], state, action, params)
        info = {**info, "terminated": terminated, "truncated": truncated, "final_observation": results[0], _KEPT: True}
        return *results, *([terminated | truncated] if self.five_values else [terminated, truncated]), info

    def is_terminated(self, state: PyTree, params: Any) -> Any:
        if type(self).is_terminal is Environment.is_terminal:
            return False
        return self.is_terminal(state, params)  # The hook of gymnax 0.0.9, which `discount` no longer calls.


_KEPT = "_was_not_reset"


def _bare_step(source: Any, key: Array, state: PyTree, action: Any, params: Any) -> tuple[Any, ...]:
    if type(source).step_env is Environment.step_env:
        raise InputError(f"{type(source).__name__} defines no `step_env`, which gymnax's `step` calls.")
    observation, after, reward, terminated, truncated, info = _six_values(source.step_env(key, state, action, params))
    has_clock = hasattr(after, "time") and hasattr(params, "max_steps_in_episode")
    if has_clock or type(source).is_truncated is not Environment.is_truncated:
        truncated |= source.is_truncated(after, params)
    return observation, after, reward, terminated, truncated, info


def _six_values(results: Any) -> tuple[Any, ...]:
    if not isinstance(results, tuple | list) or len(results) not in (5, 6):
        raise InputError("A gymnax step must return (obs, state, reward, done, info), or terminated and truncated.")
    observation, after, reward, done, *cut, info = results
    terminated, truncated = logs.endings(done, info or {})
    return observation, after, reward, terminated, jnp.logical_or(truncated, *cut or [False]), info or {}


def _with_params(function: Callable[..., Any], params: Any, *arguments: PyTree) -> Any:
    """Some environments have no parameters, and take none."""
    try:
        inspect.signature(function).bind(*arguments, params)
    except TypeError:
        return function(*arguments)
    return function(*arguments, params)


def _space(space: Any, params: Any) -> Any:
    return _with_params(space, params) if callable(space) else space


class GymnaxEnv(Env):
    """Its terms come from `split`. Without that, it only offers what the source logs, for `reading.Read`.

    Where the source's `done` includes its limit, it `asks_again` with the limit out of reach, to tell a fall from that.
    If the source also `resets_itself`, that second step gives the last observation too.
    """

    asks_again = resets_itself = gives_final_observation = False
    declares_terms = False  # Its reward is a dict, so there is nothing to find out.
    only_metrics: Collection[str] = ()  # Those of info["metrics"], which are never terms.

    def __init__(
        self, source: Any, params: Any, max_steps: int, split: Split | None = None, as_is: bool = False
    ) -> None:
        self.source, self.params, self.max_steps, self.split = source, params, max_steps, split
        own_space = _space(source.action_space, params)
        self.action_space, self.source_action = foreign_spaces.actions(own_space)
        self.action_parts = [] if as_is else foreign_spaces.described_parts(own_space)
        if as_is and isinstance(space := self.action_space, Box):
            self.action_space, self.source_action = Box(space.low, space.high), lambda action: action
        if not as_is:
            # Many environments leave this method out, or let it go stale.
            with contextlib.suppress(NotImplementedError, AttributeError, TypeError):
                observations = _space(source.observation_space, params)
                self.observation_categories = foreign_spaces.categories(observations, self.observation_shapes)
        self.reward_weights = dict.fromkeys(traced_step(self).rewards, 1.0)

    @staticmethod
    def is_plain(source: Any) -> bool:
        """Whether its `step` is gymnax's own, which only adds a reset to `step_env`."""
        step = "step" not in vars(source) and getattr(type(source), "step", None)
        return step in (Environment.step, WithoutReset.step)

    @property
    def can_ask_again(self) -> bool:
        return episode_length.of_params(self.params) is not None

    @property
    def tells_falls_apart(self) -> bool:
        """Whether it was written for gymnax 1, which asks for that."""
        method = getattr(getattr(self.source, "is_terminated", None), "__func__", None)
        return method not in (None, Environment.is_terminated, WithoutReset.is_terminated)

    def reset(self, key: Array) -> tuple[PyTree, Observation]:
        observation, state = _with_params(self.source.reset, self.params, self._key(key))
        return state, observation

    reset_source = reset

    def step(self, key: Array, state: PyTree, action: Array) -> Step:
        observation, after, reward, terminated, truncated, info = self._step(key, state, action, self.params)
        if self.asks_again:
            later = self._step(key, state, action, episode_length.replaced(self.params, self.max_steps + 2))
            terminated, truncated = terminated & later[3], truncated | (terminated & ~later[3])
            observation = logs.last_seen(truncated, observation, later[0] if self.resets_itself else None)
        if self.split:
            return Step(
                after, observation, self.split(state, action, reward, self.params), terminated, truncated, reward
            )
        final = None if _KEPT in info or self.resets_itself else logs.final_observation(info)
        self.gives_final_observation = final is not None
        observation = logs.last_seen(terminated | truncated, observation, final)
        self.declares_terms = isinstance(reward, Mapping)
        reward, terms, others = logs.split(reward, logs.measurements(info), info)
        if not isinstance(metrics := info.get("metrics", {}), Mapping):
            metrics = named_leaves({"metrics": metrics})  # gymnax allows any `info`, so they are numbered.
        self.only_metrics = list(metrics := logs.scalars(metrics))
        return Step(after, observation, terms, terminated, truncated, reward, others | metrics)

    def _key(self, key: Array) -> Array:
        """Users' code was written for raw keys."""
        return jax.random.key_data(key) if is_key(key) and not self.split else key

    def _step(self, key: Array, state: PyTree, action: Array, params: Any) -> tuple[Any, ...]:
        # Arrays, as gymnax's jit makes them, in new containers, since some steps change their argument's dicts.
        arguments = self._key(key), jax.tree.map(jnp.asarray, state), self.source_action(action)
        if self.is_plain(self.source):
            return _bare_step(self.source, *arguments, params)
        return _six_values(_with_params(self.source.step, params, *arguments))


def names() -> list[str]:
    return [name for name in gymnax.registered_envs if name != "MNISTBandit-bsuite"]  # That one downloads data.


def terms(name: str) -> tuple[str, ...]:
    return maker(name).build(Options()).terms if name in _SPLITS else ("reward",)


def maker(name: str) -> Maker:
    """Options go to the environment's constructor, or to its `EnvParams`."""
    usual, usual_params = gymnax.make(name)
    arguments = defaults_of(type(usual))

    def build(options: Options) -> Env:
        source, params = gymnax.make(name, **{key: value for key, value in options.own.items() if key in arguments})
        params = params.replace(**{key: value for key, value in options.own.items() if key not in arguments})
        params = episode_length.replaced(params, options.max_steps)
        limit = int(params.max_steps_in_episode)
        env = GymnaxEnv(source, params, limit, _SPLITS.get(name, _whole), options.as_is)
        env.task = task_terms.AS_WRITTEN  # It is the benchmark's score.
        env.endings = _ENDINGS.get(name)
        return env

    return Maker({**vars(usual_params), **arguments}, build)
