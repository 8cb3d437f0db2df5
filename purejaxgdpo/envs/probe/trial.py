"""A short trial with random actions: data for fitting the terms, and a comparison with the source's own step."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core import jax_helpers
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs.protocol import Env, settled

_ENVS, _STEPS, _LONGEST_COMPARISON = 16, 64, 1000


class Samples(NamedTuple):
    """One entry for each step that was finite."""

    reward: np.ndarray
    logged: dict[str, np.ndarray]
    terminated: np.ndarray
    length: np.ndarray  # Of the episode so far.


def _keys(seed: int, steps: int) -> Array:
    return jax.random.split(jax.random.key(seed), (steps, _ENVS))


def _steady(state: Any, like: Any) -> Any:
    return jax.tree.map(lambda new, old: jnp.asarray(new, jnp.asarray(old).dtype), state, like)


@jax_helpers.nans_allowed
def samples(env: Env) -> Samples:
    def episodes(start_key: Array, keys: Array) -> Any:
        start = settled(env, env.reset(start_key)[0]), jnp.int32(1)

        def one_step(carry: tuple[Any, Array], key: Array) -> tuple[Any, Any]:
            action_key, step_key = jax.random.split(key)
            step: Any = env.step(step_key, carry[0], env.action_space.random(action_key))
            done = step.terminated | step.truncated | (carry[1] >= env.max_steps) | jnp.isnan(step.native_reward)
            after = jax_helpers.where(done, start, (_steady(step.state, carry[0]), carry[1] + 1))
            return after, (step.native_reward, {**(step.metrics or {}), **step.rewards}, step.terminated, carry[1])

        return jax.lax.scan(one_step, start, keys)[1]

    results = jax.device_get(jax.jit(jax.vmap(episodes, (0, 1)))(_keys(0, 1)[0], _keys(1, _STEPS)))
    return Samples(*jax.tree.map(lambda x: x[np.isfinite(results[0])].astype(float), results))


@jax_helpers.nans_allowed
def compare(ours: Env, public: Env, steps: int) -> None:
    """Refuse unless, on the same keys and actions, first episodes pay, look and end alike.

    `public` may reset by itself, so the last observation is not compared.
    """

    def differences(start_key: Array, keys: Array) -> dict[str, Array]:
        def one_step(carry: tuple[Any, Array], inputs: tuple[Array, Array]) -> tuple[Any, dict[str, Array]]:
            (states, running), (key, time) = carry, inputs
            action = ours.action_space.random(jax.random.fold_in(key, 1))
            own, other = ours.step(key, states[0], action), public.step(key, states[1], action)
            own_end, other_end = (jnp.logical_or(x.terminated, x.truncated) | (time >= steps) for x in (own, other))
            differs = {
                "reward": _differs(own.native_reward, other.native_reward),
                "observation": _differs(ours.flatten(own.observation), ours.flatten(other.observation)) & ~other_end,
                "end of an episode": own_end != other_end,
            }
            after = _steady((own.state, other.state), states), running & ~own_end & ~other_end
            return after, jax.tree.map(functools.partial(jnp.logical_and, running), differs)

        starts = tuple(settled(env, env.reset(start_key)[0]) for env in (ours, public))
        return jax.lax.scan(one_step, (starts, jnp.array(True)), (keys, 1 + jnp.arange(len(keys))))[1]

    keys = _keys(3, min(steps, _LONGEST_COMPARISON))
    for what, differs in jax.device_get(jax.jit(jax.vmap(differences, (0, 1)))(_keys(2, 1)[0], keys)).items():
        if differs.any(axis=1).mean() > 0.25:  # A few may part by rounding, where the dynamics are chaotic.
            step = 1 + int(differs.any(axis=0).argmax())
            raise InputError(
                f"The {what} of {type(public.source).__name__}.step changes, first at step {step} of an episode, when "  # type: ignore[attr-defined]
                "its automatic reset is taken out. So a wrapper or an override depends on that reset, or on the "
                "wrappers that end its episodes. Move that part into the environment's own step, or leave it out."
            )


def _differs(ours: Any, theirs: Any) -> Array:
    return ~jnp.allclose(ours, theirs, rtol=1e-3, atol=1e-3 * jnp.nanmax(jnp.abs(jnp.asarray(theirs))), equal_nan=True)
