"""A user's own environment, from `file.py:function`."""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core import files
from purejaxgdpo.core.errors import InputError, match, plain
from purejaxgdpo.core.rewards import RESIDUAL
from purejaxgdpo.core.spaces import Box, Discrete
from purejaxgdpo.envs import batch
from purejaxgdpo.envs import options as env_options
from purejaxgdpo.envs.protocol import Env, Step
from purejaxgdpo.envs.wrappers import Wrapper

_TOLERANCE = 1e-4


class WithResidual(Wrapper):
    """Adds what the terms miss of the source's reward to the term `residual`."""

    def __init__(self, inner: Env) -> None:
        super().__init__(inner)
        self.reward_weights = {**inner.reward_weights, RESIDUAL: 1.0}

    def step(self, key: Array, state: Any, action: Array) -> Step:
        step = self.inner.step(key, state, action)
        terms = jnp.stack([jnp.ravel(step.rewards[name])[0] for name in self.inner.terms if name != RESIDUAL])
        rest = jnp.asarray(step.native_reward) - terms.sum()
        # Rounding error is no signal, and a group's normalisation would blow it up.
        rest = jnp.where(jnp.abs(rest) <= 1e-6 * jnp.abs(terms).sum(), 0.0, rest)
        return step._replace(rewards={**step.rewards, RESIDUAL: rest})


def make(path: Path, function: str, options: Mapping[str, Any], home: Path | None) -> tuple[Env, dict[str, Any]]:
    """The environment, and those of the common options that its function does not take itself."""
    with contextlib.redirect_stdout(sys.stderr):  # Keeps what the file prints out of machine-readable output.
        module = files.run_file(path, home)
        public = [name for name, value in vars(module).items() if callable(value) and not name.startswith("__")]
        own = [name for name in public if getattr(getattr(module, name), "__module__", None) == module.__name__]
        factory = getattr(module, function if function in public else match(function, own, f"function in {path.name}:"))
        with files.blame(path, f"building the environment with {function}()"):
            defaults = env_options.defaults_of(factory)
            if inspect.getfullargspec(factory).varkw:
                known = {plain(name) for name in (*defaults, *env_options.COMMON)}
                defaults |= {name: None for name in options if plain(name) not in known}
            options = env_options.matched(options, defaults)
            common = env_options.common({name: options.pop(name) for name in list(options) if name not in defaults})
            source = factory(**options)
            env = _adapt(source, common)
            if env is source or env.terms == ("reward",):  # Its terms are its reward, so a trace finds any fault.
                jax.eval_shape(lambda: _terms_miss_reward(env))
            elif jax.jit(lambda: _terms_miss_reward(env))():
                notice = f"{path.name}: the terms don't sum to the reward, so the rest is the term 'residual'."
                warnings.warn(notice, stacklevel=2)
                env = WithResidual(env)
            return env, common


def _adapt(source: Any, common: dict[str, Any]) -> Env:
    params = None
    if isinstance(source, tuple) and len(source) == 2:  # What gymnax.make returns.
        source, params = source
    if isinstance(source, Env):
        _check_protocol(source)
        return source
    if hasattr(source, "step_env"):
        from purejaxgdpo.envs import gymnax_adapter

        params = source.default_params if params is None else params
        return gymnax_adapter.GymnaxEnv(source, gymnax_adapter.with_limit(params, common.get("max_steps")))
    if all(hasattr(source, name) for name in ("reset", "step", "action_size")):
        from purejaxgdpo.envs import brax_adapter

        env, repeat = brax_adapter.adapt(source, common.get("max_steps"))
        common.setdefault("action_repeat", repeat)
        return env
    raise InputError(
        f"The function returned {type(source).__name__}. It must return a gymnax environment, a Brax or Playground "
        "environment, or a purejaxgdpo.envs.Env."
    )


def _check_protocol(env: Env) -> None:
    if missing := [name for name in ("reward_weights", "action_space", "max_steps") if not hasattr(env, name)]:
        raise InputError(f"{type(env).__name__} lacks the attribute {', '.join(missing)}.")
    if not isinstance(env.action_space, Box | Discrete):
        raise InputError(f"{type(env).__name__}.action_space must be a purejaxgdpo.envs.Box or Discrete.")
    if set(reported := env_options.term_names(env)) != set(env.terms):
        raise InputError(f"{type(env).__name__} declares the terms {list(env.terms)}, but its step gives {reported}.")


def _terms_miss_reward(env: Env, count: int = 16, steps: int = 64) -> Array:
    """A short probe with random actions."""

    def one_step(envs: batch.Batch, key: Array) -> tuple[batch.Batch, Array]:
        action = jax.vmap(env.action_space.random)(jax.random.split(key, count))
        # With its totals cleared, an episode's totals are those of this one step.
        envs = envs._replace(episode=envs.episode._replace(totals=jnp.zeros_like(envs.episode.totals)))
        envs, transition = batch.step(env, envs, action, key)
        terms, reward = transition.totals[:, :-1], transition.totals[:, -1]
        return envs, jnp.abs(reward - terms.sum(axis=1)) > _TOLERANCE * jnp.abs(terms).sum(axis=1)

    envs = batch.start(env, jax.random.key(0), count, stagger=False)
    return jax.lax.scan(one_step, envs, jax.random.split(jax.random.key(1), steps))[1].any()
