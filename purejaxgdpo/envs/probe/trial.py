"""A short trial with random actions: data for fitting the terms, and for finding a step limit."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core import jax_helpers
from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.envs.protocol import Env, settled

_ENVS, _STEPS = 16, 64


class Samples(NamedTuple):
    """One entry for each step that was finite."""

    reward: np.ndarray
    logged: dict[str, np.ndarray]
    terminated: np.ndarray
    length: np.ndarray  # Of the episode so far.
    scalars: dict[int, np.ndarray]  # Those of the state before the step, by their place among its arrays.


def _keys(seed: int, steps: int) -> Array:
    return jax.random.split(jax.random.key(seed), (steps, _ENVS))


def _steady(state: PyTree, like: Any) -> Any:
    return jax.tree.map(lambda new, old: jnp.asarray(new, jnp.asarray(old).dtype), state, like)


@jax_helpers.nans_allowed
def samples(env: Env, head_starts: Mapping[int, float] = {}) -> Samples:
    """`head_starts` are added to scalars of each first state."""

    def episodes(start_key: Array, keys: Array) -> Any:
        arrays, layout = jax.tree.flatten(settled(env, env.reset(start_key)[0]))
        arrays = [x + np.asarray(head_starts[at], x.dtype) if at in head_starts else x for at, x in enumerate(arrays)]
        start = jax.tree.unflatten(layout, arrays), jnp.int32(1)

        def one_step(carry: tuple[Any, Array], key: Array) -> tuple[Any, Any]:
            action_key, step_key = jax.random.split(key)
            step: Any = env.step(step_key, carry[0], env.action_space.random(action_key))
            done = step.terminated | step.truncated | (carry[1] >= env.max_steps) | jnp.isnan(step.native_reward)
            after = jax_helpers.where(done, start, (_steady(step.state, carry[0]), carry[1] + 1))
            before = enumerate(jax.tree.leaves(carry[0]))
            scalars = {at: x.reshape(()) for at, x in before if x.size == 1 and not jax_helpers.is_key(x)}
            logged = {**(step.metrics or {}), **step.rewards}
            return after, (step.native_reward, logged, step.terminated, carry[1], scalars)

        return jax.lax.scan(one_step, start, keys)[1]

    results = jax.device_get(jax.jit(jax.vmap(episodes, (0, 1)))(_keys(0, 1)[0], _keys(1, _STEPS)))
    return Samples(*jax.tree.map(lambda x: x[np.isfinite(results[0])].astype(float), results))
