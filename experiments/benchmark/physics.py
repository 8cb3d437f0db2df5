"""Bare physics, with no network, no reset and no learning: a kernel's, XLA's, or that of MuJoCo's C engine."""

import json
import sys
import tempfile
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import work

from purejaxgdpo import envs
from purejaxgdpo.envs import wrappers
from purejaxgdpo.envs.rollout import stepping
from purejaxgdpo.kernels import scan_without_unread
from purejaxgdpo.runner.training import program


def in_jax(env: envs.Env, actions: np.ndarray, kernel: bool) -> float:
    """The environment's whole `step`, compiled as the command line would, from states well into an episode."""
    keys = jax.random.split(jax.random.key(0), actions.shape[1])

    def step(states: object, action: jax.Array) -> tuple[object, jax.Array]:
        after = jax.vmap(env.step)(keys, states, action)
        return jax.tree.map(lambda new, old: new.astype(old.dtype), after.state, states), after.observation

    # Starts come from the kernel either way, which saves compiling XLA's reset.
    states = jax.jit(jax.vmap(lambda key: stepping.begin(env, key).state))(keys)
    wrappers.with_runtime(env, kernel=kernel)
    scan = scan_without_unread if kernel else jax.lax.scan
    lowered = jax.jit(lambda states, actions: scan(step, states, actions)).lower(states, actions)
    compiled = lowered.compile(program.CPU_OPTIONS if jax.default_backend() == "cpu" else None)
    states = compiled(states, jnp.asarray(actions))[0]
    return work.seconds(lambda: compiled(states, actions))


def in_c(source: object, actions: np.ndarray) -> float:
    """The same model and the same number of substeps, in one call. It computes no reward and no observation."""
    import mujoco
    from mujoco import rollout

    model, data = source.mj_model, mujoco.MjData(source.mj_model)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    start = np.empty(mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_FULLPHYSICS))
    mujoco.mj_getState(model, data, start, mujoco.mjtState.mjSTATE_FULLPHYSICS)
    controls = data.ctrl + source._config.action_scale * actions.swapaxes(0, 1).repeat(source.n_substeps, axis=1)
    return work.seconds(lambda: rollout.rollout(model, data, start, controls))


def described(source: object) -> str:
    """For a peer with another MuJoCo: the model as it was loaded, without the meshes that are only for show."""
    import mujoco

    with tempfile.NamedTemporaryFile(suffix=".xml") as file:
        mujoco.mj_saveLastXML(file.name, source.mj_model)
        root = ElementTree.parse(file.name).getroot()
    for parent in root.iter():
        parent[:] = [child for child in parent if child.tag != "mesh" and "mesh" not in child.attrib]
        parent.attrib.pop("input", None)  # A label of the actuators that an older MuJoCo refuses.
    steps = {"substeps": source.n_substeps, "action_scale": source._config.action_scale}
    return json.dumps({"xml": ElementTree.tostring(root, encoding="unicode"), **steps})


job, (engine, *options) = work.received(), sys.argv[2:]
env = envs.make(job.env, **dict(option.split("=") for option in options))
actions = np.random.default_rng(0).uniform(-1, 1, (job.rollout_steps, job.num_envs, env.action_space.size))
if engine == "describe":
    print(described(wrappers.innermost(env).source))
elif engine == "c":
    work.report(steps_per_second=actions[..., 0].size / in_c(wrappers.innermost(env).source, actions))
else:
    work.report(steps_per_second=actions[..., 0].size / in_jax(env, actions.astype(np.float32), engine == "kernel"))
