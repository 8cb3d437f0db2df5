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
import numpy as np
from jax import Array

from purejaxgdpo.core import files
from purejaxgdpo.core.errors import InputError, match, plain
from purejaxgdpo.core.spaces import Box, Discrete
from purejaxgdpo.envs import batch
from purejaxgdpo.envs import options as env_options
from purejaxgdpo.envs.options import Common
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.envs.wrappers import WithResidual

_TOLERANCE = 1e-4


def make(path: Path, function: str, options: Mapping[str, Any], home: Path | None) -> tuple[Env, Common]:
    """The environment, and those of the common options that its function does not take itself."""
    # Keeps what the file prints out of machine-readable output.
    with contextlib.redirect_stdout(sys.stderr), files.blame(path, f"building the environment with {function}()"):
        module = files.run_file(path, home)
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        factory = vars(module).get(function) or vars(module)[match(function, own, f"function in {path.name}:")]
        defaults = env_options.defaults_of(factory)
        common, options = env_options.split(options, taken=defaults)
        if inspect.getfullargspec(factory).varkw:
            defaults |= {name: None for name in options if plain(name) not in map(plain, defaults)}
        return _adapt(factory(**env_options.matched(options, defaults)), common, path)


def _adapt(source: Any, common: Common, path: Path) -> tuple[Env, Common]:
    params = None
    if isinstance(source, tuple) and len(source) == 2:  # What gymnax.make returns.
        source, params = source
    if isinstance(source, Env):
        _check_protocol(source)
        jax.eval_shape(lambda: _probe(source))  # Its terms are its reward, so a trace is enough to find any fault.
        return source, common
    if hasattr(source, "step_env"):
        from purejaxgdpo.envs import gymnax_adapter

        params = gymnax_adapter.with_limit(source.default_params if params is None else params, common.max_steps)
        return _with_whole_reward(gymnax_adapter.GymnaxEnv(source, params), path), common
    if all(hasattr(source, name) for name in ("reset", "step", "action_size")):
        from purejaxgdpo.envs import brax_adapter

        env, repeat = brax_adapter.adapt(source, common)
        return _with_whole_reward(env, path), common._replace(action_repeat=common.action_repeat or repeat)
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


def _with_whole_reward(env: Any, path: Path) -> Env:
    """Add the term `residual` if a short probe finds that the terms miss the source's reward."""
    if env.terms == ("reward",):
        jax.eval_shape(lambda: _probe(env))
        return env
    terms, reward = map(np.asarray, jax.jit(lambda: _probe(env))())

    def misses(scale: float) -> int:
        return np.sum(np.abs(reward - scale * terms.sum(axis=-1)) > _TOLERANCE * scale * np.abs(terms).sum(axis=-1))

    scale = 1.0
    if hasattr(env.source, "mjx_model"):  # Most Playground tasks report their terms without the reward's factor dt.
        scale = env.term_scale = min(env.source.dt, 1.0, key=misses)
    if not misses(scale):
        return env
    warnings.warn(f"{path.name}: the terms don't sum to the reward, so the rest is the term 'residual'.", stacklevel=2)
    return WithResidual(env)


def _probe(env: Env, count: int = 16, steps: int = 64) -> tuple[Array, Array]:
    """The terms and the native reward of steps with random actions. A non-finite step has zeros."""

    def one_step(envs: batch.Batch, key: Array) -> tuple[batch.Batch, tuple[Array, Array]]:
        action = jax.vmap(env.action_space.random)(jax.random.split(key, count))
        # With its totals cleared, an episode's totals are those of this one step.
        envs = envs._replace(episode=envs.episode._replace(totals=jnp.zeros_like(envs.episode.totals)))
        envs, transition = batch.step(env, envs, action, key)
        return envs, (transition.rewards, transition.totals[:, -1])

    envs = batch.start(env, jax.random.key(0), count, stagger=False)
    return jax.lax.scan(one_step, envs, jax.random.split(jax.random.key(1), steps))[1]
