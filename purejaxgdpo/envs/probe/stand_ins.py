"""Layers of ours inside a Brax-style stack of wrappers, where one was taken out or something must be seen."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.jax_helpers import path_name
from purejaxgdpo.envs.adapters import logs
from purejaxgdpo.envs.sim2real import randomization


class Layer:
    def __init__(self, env: Any) -> None:
        self.env = env

    @property
    def unwrapped(self) -> Any:
        return randomization.unwrapped(self.env)

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)


class NoReset(Layer):
    """All that an automatic reset does, but for the reset: what is inside never sees the last episode's `done`."""

    def step(self, state: PyTree, action: Array) -> Any:
        return self.env.step(state.replace(done=jnp.zeros_like(state.done)), action)


class Mapped(Layer):
    def reset(self, rng: Array) -> Any:
        return jax.vmap(self.env.reset)(rng)

    def step(self, state: PyTree, action: Array) -> Any:
        return jax.vmap(self.env.step)(state, action)


class BatchOfOne(Layer):
    """One environment, from a stack that only steps batches."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.with_rows: set[str] = set()

    def reset(self, rng: Array) -> Any:
        return self._single(self.env.reset(rng[None]))

    def step(self, state: PyTree, action: Array) -> Any:
        rows = jax.tree.map_with_path(lambda path, x: x[None] if path_name(path) in self.with_rows else x, state)
        return self._single(self.env.step(rows, action[None]))

    def _single(self, state: PyTree) -> Any:
        self.with_rows |= {path_name(path) for path, x in jax.tree.leaves_with_path(state) if jnp.shape(x)[:1] == (1,)}
        return jax.tree.map(lambda x: x[0] if jnp.shape(x)[:1] == (1,) else x, state)


class Tally(Layer):
    """Adds up the logs of the steps that one action is held for. A repeating wrapper shows only the last one's."""

    def reset(self, rng: Array) -> Any:
        state = self.env.reset(rng)
        zeros = dict.fromkeys(_logged(state), jnp.zeros(jnp.shape(state.done), jnp.float32))
        return state.replace(info={**state.info, logs.TALLY: {"earlier": zeros, "last": dict(zeros)}})

    def step(self, state: PyTree, action: Array) -> Any:
        tally, after = state.info[logs.TALLY], self.env.step(state, action)
        earlier, now = jax.tree.map(jnp.add, tally["earlier"], tally["last"]), _logged(after)
        last = {name: jnp.full_like(x, now.get(name, 0)) for name, x in earlier.items()}
        return after.replace(info={**after.info, logs.TALLY: {"earlier": earlier, "last": last}})


def _logged(state: PyTree) -> Mapping[str, Any]:
    _, offered, others = logs.split(0.0, state.metrics, state.info)
    return offered | others
