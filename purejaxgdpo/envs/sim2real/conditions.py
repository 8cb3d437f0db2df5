"""The conditions of a real robot, for any environment: noisy sensors, late actions, pushes, and a curriculum."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.settings import Count, NonNegative, Range, coerce
from purejaxgdpo.core.spaces import Box
from purejaxgdpo.envs import limits
from purejaxgdpo.envs.backends import physics
from purejaxgdpo.envs.protocol import Env, Observation, Step, run_with, runtime, traced_step
from purejaxgdpo.envs.sim2real import curricula, dials, randomization
from purejaxgdpo.envs.wrappers import Wrapper, innermost

Delay = Annotated[int, Range(0, 1000)]


@dataclasses.dataclass(frozen=True)
class Conditions:
    history: Annotated[int, Range(1, 1000)] = 1  # The actor sees this many observations, the oldest first.
    observation_noise: tuple[NonNegative, ...] = (0.0,)  # A deviation for all that it sees, or one for each number.
    action_delay: tuple[Delay, ...] = (0,)  # In actions. Each episode draws one from a range of two.
    push: NonNegative = 0.0  # The speed that a push adds, in m/s.
    push_interval: Count = 100  # The mean number of simulated steps between two.
    curriculum: curricula.Curriculum | None = None


NAMES = tuple(field.name for field in dataclasses.fields(Conditions))


def option(typed: Mapping[str, Any]) -> Conditions:
    kinds = {field.name: field.type for field in dataclasses.fields(Conditions) if field.name != "curriculum"}
    plain = {name: coerce(kinds[name], x, f"env_options.{name}") for name, x in typed.items() if name in kinds}
    wanted = Conditions(**plain, curriculum=curricula.option(typed.get("curriculum", False)))
    if len(delay := wanted.action_delay) not in (1, 2) or delay[0] > delay[-1]:
        raise InputError("env_options.action_delay must be a number of steps, or the fewest and the most: [0, 2].")
    return wanted


def apply(env: Env, wanted: Conditions) -> Env:
    return env if wanted == Conditions() else Conditioned(env, wanted)


def adjustable(env: Env, most: Mapping[str, float]) -> "Conditioned":
    """`env` with a dial for each of these, up to its given value: mass, friction, delay, push, noise."""
    inner, wanted = (env.inner, env.conditions) if isinstance(env, Conditioned) else (env, Conditions())
    return Conditioned(inner, wanted, most)


class State(NamedTuple):
    inner: Any
    dials: dict[str, Array]  # An episode keeps those that it began with.
    actions: Array | None  # The latest first.
    frames: Any  # What the actor has seen, the oldest first.


class Conditioned(Wrapper):
    """Noise and pushes grow with the difficulty. Outside training, difficulty and progress are 1."""

    def __init__(self, inner: Env, conditions: Conditions, most: Mapping[str, float] = {}) -> None:
        super().__init__(inner)
        self.conditions = conditions
        self.longest_delay = int(max(conditions.action_delay[-1], most.get("delay", 0)))
        # A negative delay or noise stands for the conditions' own.
        usual = {"mass": 1.0, "friction": 1.0, "delay": -1.0, "noise": -1.0, "push": conditions.push}
        used = {*most, *["push"] * bool(conditions.push), *dials.LEVELS * bool(self.conditions.curriculum)}
        values = {name: np.float32(usual.get(name, 1.0)) for name in sorted(used)}
        run_with(self, dials=values, curriculum=conditions.curriculum)
        self.is_noisy = any(conditions.observation_noise) or "noise" in most
        self.turns_inner = bool(used & {*dials.FACTORS, "push", *dials.levels_read(inner)})
        self._check()
        self._bind_physics()
        traced_step(self)  # Says now what this environment can't do.
        if (factors := {name: values[name] for name in dials.FACTORS if name in used}) and not runtime(self).on_warp:
            innermost(self).check_effect(randomization.scaled, factors, f"Another {' or '.join(factors)}", each=True)

    def _check(self) -> None:
        given, seen = len(self.conditions.observation_noise), sum(x.size for x, _ in self._sensed_parts())
        if given not in (1, seen):
            raise InputError(f"observation_noise has {given} values. Give one, or one for each of the {seen} observed.")
        if self.is_noisy and all(categories for _, categories in self._sensed_parts()):
            raise InputError("observation_noise needs an observation that is not discrete.")
        if curriculum := self.conditions.curriculum:
            limits.of_episodes(self.inner, curriculum.at_most, curriculum.at_least)
            if not (self.is_noisy or self.turns_inner):
                raise InputError(
                    "A curriculum needs something to make harder: observation_noise, push, or an environment with "
                    "a number called `difficulty` or `progress` among its attributes or gymnax parameters."
                )

    def _sensed_parts(self) -> list[tuple[Any, int | None]]:
        return self.inner._parts((self.inner._split(self.inner.observation_shapes)[0], {}))

    def _bind_physics(self) -> None:
        once: Any = jax.jit if self.turns_inner else lambda function: function  # A turned copy has no trace to reuse.
        self._physics = physics.Physics(self, once(self._begin), once(self._advance))

    def reset(self, key: Array) -> tuple[State, Observation]:
        return self._physics.reset(key)

    def step(self, key: Array, state: State, action: Array) -> Step:
        return self._physics.step(key, state, action)

    def inner_state(self, state: State) -> PyTree:
        return state.inner

    def _turned(self, values: Mapping[str, Array]) -> Env:
        if not self.turns_inner:
            return self.inner
        harder = {"push": values["push"] * values.get("difficulty", 1.0)} if "push" in values else {}
        return dials.turned(self.inner, {**values, **harder}, self.conditions.push_interval)

    def _begin(self, key: Array, values: dict[str, Array]) -> tuple[State, Observation]:
        delay_key, noise_key = jax.random.split(jax.random.fold_in(key, 2))
        values, actions = jax.tree.map(jnp.asarray, values), None
        if self.longest_delay:
            fewest, most = self.conditions.action_delay[0], self.conditions.action_delay[-1]
            drawn = jnp.floor(jax.random.uniform(delay_key, (), jnp.float32, fewest, most + 0.9999))
            values["delay"] = jnp.where(values.get("delay", -1.0) < 0, drawn, values.get("delay", 0.0))
            space = self.action_space
            rest = space.to_env(jnp.zeros(space.size, jnp.float32)) if isinstance(space, Box) else jnp.int32(0)
            actions = jnp.stack([rest] * self.longest_delay)
        inner, observation = self._turned(values).reset(key)
        return self._observe(noise_key, State(inner, values, actions, None), observation)

    def delayed(self, state: State, action: Array) -> tuple[State, Array]:
        """The state with this action in its queue, and the action that is due now."""
        if state.actions is None:
            return state, action
        actions = jnp.concatenate([jnp.asarray(action, state.actions.dtype)[None], state.actions])
        return state._replace(actions=actions[:-1]), actions[state.dials["delay"].astype(jnp.int32)]

    def _advance(self, key: Array, state: State, action: Array) -> Step:
        state, due = self.delayed(state, action)
        step = self._turned(state.dials).step(key, state.inner, due)
        if observing := getattr(getattr(innermost(self), "source", None), "with_chosen_action", None):
            step = step._replace(observation=observing(step.observation, action))
        state, observation = self._observe(
            jax.random.fold_in(key, 2), state._replace(inner=step.state), step.observation
        )
        return step._replace(state=state, observation=observation)

    def _observe(self, key: Array, state: State, observation: Observation) -> tuple[State, Observation]:
        """What only the critic sees stays as it is."""
        seen, private = self.inner._split(observation)
        if self.is_noisy:
            seen = self._with_noise(key, seen, state.dials)
        if self.conditions.history > 1:
            private |= {key: seen.pop(key) for key in runtime(self).latest_only if key in seen}
            first = jax.tree.map(lambda x: jnp.stack([jnp.asarray(x)] * self.conditions.history), seen)
            frames = first if state.frames is None else jax.tree.map(_pushed_in, state.frames, seen)
            state, seen = state._replace(frames=frames), jax.tree.map(side_by_side, frames)
        return state, {**seen, **private} if private else seen

    def _with_noise(self, key: Array, seen: Observation, values: Mapping[str, Array]) -> Observation:
        parts, chosen = self.inner._parts((seen, {})), values.get("noise", -1.0)
        sizes = [math.prod(jnp.shape(part)) for part, _ in parts]
        deviation = jnp.where(chosen < 0, jnp.array(self.conditions.observation_noise, jnp.float32), chosen)
        noise = values.get("difficulty", 1.0) * deviation * jax.random.normal(key, (sum(sizes),), jnp.float32)
        pieces = zip(parts, jnp.split(noise, np.cumsum(sizes)[:-1]), strict=True)
        noisy = [x if categories else x + piece.reshape(jnp.shape(x)) for (x, categories), piece in pieces]
        return jax.tree.unflatten(jax.tree.structure(seen), noisy)


def _pushed_in(frames: Array, latest: Array) -> Array:
    return jnp.concatenate([frames[1:], jnp.asarray(latest)[None]])


def side_by_side(frames: Any) -> Any:
    """Vectors are joined end to end. Pictures stay pictures, with more channels."""
    moveaxis = frames.__array_namespace__().moveaxis
    if frames.ndim in (1, 3):
        return moveaxis(frames, 0, -1)
    return moveaxis(frames, 0, -2).reshape(*frames.shape[1:-1], -1)
