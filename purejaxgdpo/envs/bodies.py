"""A robot's MuJoCo model, and what a simulator's state says of its joints and bodies, whichever library steps it."""

from typing import Any

import jax
from jax import Array

from purejaxgdpo.envs import robots
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.envs.sim2real import randomization
from purejaxgdpo.envs.sim2real.conditions import Conditioned
from purejaxgdpo.envs.wrappers import innermost, innermost_state


def source_of(env: Env) -> Any:
    return getattr(innermost(env), "source", innermost(env))


def model(env: Env) -> Any:
    """The `mujoco.MjModel` that the environment holds, if it has one."""
    parts = (getattr(part, "mj_model", part) for part in robots.attributes(source_of(env)) if robots.is_physics(part))
    return next((part for part in parts if type(part).__name__ == "MjModel"), None)


def physics(env: Env, state: Any) -> dict[str, Array]:
    """MuJoCo's arrays, under its names. Empty if the state holds no physics."""
    parts = jax.tree.leaves(innermost_state(env, state), is_leaf=robots.is_physics)
    if (data := next(filter(robots.is_physics, parts), None)) is None:
        return {}
    if hasattr(data, "qpos"):
        return {name: getattr(data, name) for name in ("qpos", "qvel", "qfrc_actuator", "mocap_pos", "mocap_quat")}
    # Brax's own pipelines let joints give a little, so its links are not quite where the angles would put them.
    return {"qpos": data.q, "qvel": data.qd, "link_pos": data.x.pos, "link_quat": data.x.rot}


def brax_torques(env: Env, before: Any, action: Array) -> dict[str, Array]:
    """Brax's own pipelines keep no torques. So its step is traced up to the physics, to see the controls it gives."""
    source, controls = source_of(env), []
    if "link_pos" not in (now := physics(env, before)) or not hasattr(source, "pipeline_step"):
        return {}
    from brax import actuator

    def note(state: Any, control: Array) -> Any:
        controls.append(control)
        return state

    applied = env.delayed(before, action)[1] if isinstance(env, Conditioned) else action
    stopped = randomization.with_attributes(source, {"pipeline_step": note})
    state = jax.tree.map(lambda x: x, innermost_state(env, before))  # A step writes into its argument's dicts.
    randomization.unwrapped(stopped).step(state, applied)
    return {"qfrc_actuator": actuator.to_tau(source.sys, controls[0], now["qpos"], now["qvel"])} if controls else {}
