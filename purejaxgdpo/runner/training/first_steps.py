"""Stopping a run whose environment gives no usable numbers from the start, and naming the culprit."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core import training
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import Env
from purejaxgdpo.envs.protocol import settled
from purejaxgdpo.envs.rollout.stepping import LARGEST
from purejaxgdpo.runner.experiment.plan import Run

_EPISODES, _STEPS = 8, 4


def stop_if_broken(run: Run, first_update: Mapping[str, np.ndarray]) -> None:
    """`first_update` has each metric for each run of a wave."""
    invalid_steps = first_update.get("invalid_steps", np.zeros(1))
    episode_slots = run.steps_per_update if run.fields.rollout_steps else run.fields.num_envs
    if (invalid_steps < episode_slots / _STEPS).any() or first_update["episodes"].any():
        return
    with training.precision(run.config):
        values = jax.jit(jax.vmap(lambda key: _largest(run.env, key)))(jax.random.split(jax.random.key(0), _EPISODES))
    for step in range(_STEPS):
        for name in (*(f"The term {term!r}" for term in run.env.terms), "The reward", "The observation"):
            if not (value := np.max(values[name][:, step])) < LARGEST:
                raise InputError(f"Nothing can be learned. {name} at step {step + 1} {_problem(value)}.")


def _problem(value: float) -> str:
    if np.isfinite(value):
        return f"is {value:.0e}, past the limit of {LARGEST:.0e}, so give it larger units"
    return "is NaN" if np.isnan(value) else "is infinite"


def _largest(env: Env, key: Array) -> dict[str, Array]:
    """The size of each quantity on an episode's first steps."""

    def one_step(state: object, key: Array) -> tuple[object, dict[str, Array]]:
        step = env.step(key, state, env.action_space.random(key))
        found = {f"The term {term!r}": value for term, value in step.rewards.items()}
        found["The reward"] = 0.0 if step.native_reward is None else step.native_reward
        found["The observation"] = env.flatten(step.observation)
        state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), step.state, state)
        return state, {name: jnp.max(jnp.abs(jnp.asarray(x, jnp.float32))) for name, x in found.items()}

    return jax.lax.scan(one_step, settled(env, env.reset(key)[0]), jax.random.split(key, _STEPS))[1]
