"""A fork of GDPO in which each part of the automatic rule can be left out. With all of them kept, it is gdpo.py."""

import contextlib
from collections.abc import Callable
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.algorithms.gdpo import State, check, init, policy
from purejaxgdpo.core import configs, jax_helpers, training
from purejaxgdpo.core.contract import Metrics, Train
from purejaxgdpo.core.settings import Weights
from purejaxgdpo.envs import Env

__all__ = ["Config", "check", "init", "make_train", "policy", "update"]

PRESETS = "gdpo"
PARTS = ("score", "gradients", "offsets", "noise")


@configs.pytree
class Config(gdpo.Config):
    kept: Weights = field(default_factory=dict)  # 0 leaves a part out. They are numbers, so that one program has all.


def without_gradients(measured: State, nets: Any, state: State, steps: Any, advantages: gdpo.Advantages) -> State:
    """A group's pull is the deviation of its advantage, and no two groups agree."""
    ones = jnp.ones_like(measured.gram.weight)
    return measured.replace(gram=measured.gram._replace(total=jnp.diag(advantages.deviation**2), weight=ones))


# The step of gdpo.py that each part is, and what it gives without that part, from its usual result and its arguments.
STEPS: dict[str, tuple[str, Callable[..., Any]]] = {
    "score": ("task_score", lambda usual, *_: (usual[0], 1.0)),
    "gradients": ("measure_gradients", without_gradients),
    "offsets": ("survival_offsets", lambda usual, *_: 0 * usual),
    "noise": ("lower_action_noise", lambda usual, final_std, state, *_: state),
}


def optional(step: Callable[..., Any], instead: Callable[..., Any], is_kept: Array) -> Callable[..., Any]:
    def chosen(*arguments: Any) -> Any:
        usual = step(*arguments)
        return jax.tree.map(lambda a, b: a if a is b else jnp.where(is_kept, a, b), usual, instead(usual, *arguments))

    return chosen


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    with contextlib.ExitStack() as patches:
        for part, (name, instead) in STEPS.items():
            is_kept = jnp.asarray(config.kept.get(part, 1.0)) > 0
            patches.enter_context(jax_helpers.patched(gdpo, name, optional(getattr(gdpo, name), instead, is_kept)))
        return gdpo.update(config, env, state, key, iteration)


def make_train(config: Config, env: Env) -> Train:
    return training.train_function(config, env, init, update, check)
