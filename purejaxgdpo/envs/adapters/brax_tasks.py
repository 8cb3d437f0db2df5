"""The terms of Brax's own tasks, under plain names. Brax stores costs as negative numbers, as we do."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core.contract import PyTree

Term = Callable[[Any], Array]  # From Brax's state after a step.


def _metric(name: str, weight: float = 1.0) -> Term:
    return lambda state: weight * state.metrics[name]


def _one(state: PyTree) -> Array:
    return jnp.float32(1)


def _tip_distance(state: PyTree) -> Array:
    from brax import math

    links = state.pipeline_state.x
    x, _, height = links.pos[2] + math.rotate(jnp.array([0.0, 0.0, 0.6]), links.rot[2])
    return -0.01 * x**2 - (height - 2) ** 2


def _hinge_speed(state: PyTree) -> Array:
    _, lower, upper = state.pipeline_state.qd
    return -0.001 * lower**2 - 0.005 * upper**2


_CONTROL = _metric("reward_ctrl")
_WALKER = {"forward": _metric("reward_forward"), "healthy": _metric("reward_healthy"), "control": _CONTROL}

TERMS: Mapping[str, Mapping[str, Term]] = {
    "ant": {**_WALKER, "healthy": _metric("reward_survive"), "contact": _metric("reward_contact")},
    "halfcheetah": {"forward": _metric("reward_run"), "control": _CONTROL},
    "hopper": _WALKER,
    "humanoid": {
        "forward": _metric("reward_linvel"),
        "healthy": _metric("reward_alive"),
        "control": _metric("reward_quadctrl"),
    },
    "humanoidstandup": {"height": _metric("reward_linup"), "healthy": _one, "control": _metric("reward_quadctrl")},
    "inverted_double_pendulum": {
        "healthy": lambda state: 10.0 * (1 - state.done),
        "distance": _tip_distance,
        "speed": _hinge_speed,
    },
    "inverted_pendulum": {"healthy": _one},
    "pusher": {
        "distance": _metric("reward_dist"),
        "near": _metric("reward_near", 0.5),
        "control": _metric("reward_ctrl", 0.1),
    },
    "reacher": {"distance": _metric("reward_dist"), "control": _CONTROL},
    "swimmer": {"forward": _metric("reward_fwd"), "control": _CONTROL},
    "walker2d": _WALKER,
}


def _fingertip(source: Any, links: Any) -> Array:
    from brax import math

    return links.pos[1] + math.rotate(jnp.array([0.11, 0.0, 0.0]), links.rot[1])


ARM_TIPS = {"reacher": _fingertip, "pusher": lambda source, links: links.pos[source._tips_arm_idx]}


def backends(task: str) -> tuple[str, ...]:
    """The default comes first."""
    return ("generalized",) if task == "swimmer" else ("positional", "spring", "generalized", "mjx")
