"""Recognising a MuJoCo or Brax robot, and the settings that follow from its model."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.spaces import Box
from purejaxgdpo.envs.adapters import legged_adapter
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.envs.sim2real.randomization import unwrapped
from purejaxgdpo.envs.wrappers import innermost, repeats

_USUAL_STEP = 0.02  # Seconds, for an environment that doesn't say.
_DISCOUNT_SECONDS, _TRACE_SECONDS = 1.0, 0.15
_STEPS_FOR_EACH_ACTUATOR = 400_000


class Robot(NamedTuple):
    actuators: int
    dt: float  # Seconds between two actions.
    has_servos: bool  # Its actions are positions to go to, and not forces.


def robot(env: Env) -> Robot | None:
    """None unless the environment holds a MuJoCo, MJX or Brax model, or its states hold their data."""
    inner = innermost(env)
    source = getattr(inner, "source", inner)
    if not (any(map(is_physics, attributes(source))) or _holds_physics(inner._step_shapes.state)):
        return None
    seconds: Any = getattr(source, "dt", None)
    is_known = isinstance(seconds, float) or (hasattr(seconds, "dtype") and np.ndim(seconds) == 0)
    repeat = math.prod(repeats(env))
    gains = [part.actuator_biasprm for part in attributes(source) if is_physics(part) and hasattr(part, "nu")]
    has_servos = any(np.any(np.asarray(bias)[:, 1] < 0) for bias in gains)  # MuJoCo keeps −Kp there.
    return Robot(env.action_space.size, repeat * (float(seconds) if is_known else _USUAL_STEP), has_servos)


def attributes(source: Any) -> list[Any]:
    return list(getattr(unwrapped(source), "__dict__", {}).values())


def mujoco_model(source: Any) -> Any:
    """The `mujoco.MjModel` that it holds, if it has one."""
    parts = (getattr(part, "mj_model", part) for part in attributes(source) if is_physics(part))
    return next((part for part in parts if type(part).__name__ == "MjModel"), None)


def is_physics(part: object) -> bool:
    """A model or a simulator's state, by the package that defines its class."""
    package, name = type(part).__module__.partition(".")[0], type(part).__name__
    if package == "brax":
        return name == "System" or hasattr(part, "qd")
    return package == "mujoco" and name in ("MjModel", "Model", "Data")


def _holds_physics(state: PyTree) -> bool:
    return any(map(is_physics, jax.tree.leaves(state, is_leaf=is_physics)))


def robot_settings(env: Env) -> dict[str, Any]:
    """Settings of `gdpo` and `ppo` that suit a robot, for `Config(**robot_settings(env))`. Empty for other tasks.

    The discount looks one second ahead, and the budget grows with the number of actuators. A servo's action soon shows
    its effect, so it learns from short traces and few epochs. With those, a robot that acts by forces learns far less.
    """
    if not (found := robot(env)):
        return {}
    settings: dict[str, Any] = {
        "total_steps": 1_000_000 * math.ceil(found.actuators * _STEPS_FOR_EACH_ACTUATOR / 1e6),
        "gamma": round(min(max(1 - found.dt / _DISCOUNT_SECONDS, 0.95), 0.995), 4),
    }
    if isinstance(env.action_space, Box):
        settings["initial_std"] = 0.7
    if not found.has_servos:
        return settings
    trace = round(min(max(1 - found.dt / _TRACE_SECONDS, 0.85), 0.95), 2)
    batch = {"num_envs": 256, "rollout_steps": 20, "minibatches": 8, "epochs": 2}
    settings |= batch | {"hidden_sizes": (128, 128), "activation": "swish", "gae_lambda": trace, "learning_rate": 2e-3}
    legged = legged_adapter.task_of(env)
    return settings | (legged.settings if legged else {})
