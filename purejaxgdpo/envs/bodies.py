"""A robot's MuJoCo model, and what a simulator's state says of its joints and bodies, whichever library steps it."""

from typing import Any

import jax
from jax import Array

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.envs import robots
from purejaxgdpo.envs.adapters import legged_adapter
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.envs.sim2real import randomization
from purejaxgdpo.envs.sim2real.conditions import Conditioned
from purejaxgdpo.envs.wrappers import innermost, innermost_state

_GEOMETRY = (
    *("qpos0", "jnt_pos", "jnt_axis", "body_pos", "body_quat"),
    *("geom_pos", "geom_quat", "geom_size", "geom_margin", "hfield_size", "hfield_data"),
)


def source_of(env: Env) -> Any:
    return getattr(innermost(env), "source", innermost(env))


def model(env: Env, terrain: int = 0) -> Any:
    """The `mujoco.MjModel` that it holds, if it has one. For a robot from a file, the full one on a kind of terrain."""
    if task := legged_adapter.task_of(env):
        return task.robot.with_looks(terrain, task.dt * task.episode_length)
    return robots.mujoco_model(source_of(env))


def geometry(env: Env, state: PyTree) -> dict[str, Array]:
    """What decides where a randomised episode's shapes are, under MuJoCo's names."""
    if not (randomizer := getattr(innermost(env), "randomizer", None)) or legged_adapter.task_of(env):
        return {}
    own = randomization.model_of(randomizer.apply(source_of(env), innermost_state(env, state).info["randomization"]))
    return {name: getattr(own, name) for name in _GEOMETRY}


def physics(env: Env, state: PyTree) -> dict[str, Array]:
    """MuJoCo's arrays, under its names. Empty if the state holds no physics."""
    if task := legged_adapter.task_of(env):
        return task.shown(innermost_state(env, state))
    parts = jax.tree.leaves(innermost_state(env, state), is_leaf=robots.is_physics)
    if (data := next(filter(robots.is_physics, parts), None)) is None:
        return {}
    if hasattr(data, "qpos"):
        names = ("qpos", "qvel", "qfrc_actuator", "actuator_force", "mocap_pos", "mocap_quat")
        return {name: getattr(data, name) for name in names}
    # Brax's own pipelines let joints give a little, so its links are not quite where the angles would put them.
    return {"qpos": data.q, "qvel": data.qd, "link_pos": data.x.pos, "link_quat": data.x.rot}


def brax_torques(env: Env, before: PyTree, action: Array) -> dict[str, Array]:
    """Brax's own pipelines keep no torques. So its step is traced up to the physics, to see the controls it gives."""
    source, controls = source_of(env), []
    if "link_pos" not in (now := physics(env, before)) or not hasattr(source, "pipeline_step"):
        return {}
    from brax import actuator

    def note(state: PyTree, control: Array) -> Any:
        controls.append(control)
        return state

    applied = env.delayed(before, action)[1] if isinstance(env, Conditioned) else action
    stopped = randomization.with_attributes(source, {"pipeline_step": note})
    state = jax.tree.map(lambda x: x, innermost_state(env, before))  # A step writes into its argument's dicts.
    randomization.unwrapped(stopped).step(state, applied)
    return {"qfrc_actuator": actuator.to_tau(source.sys, controls[0], now["qpos"], now["qvel"])} if controls else {}
