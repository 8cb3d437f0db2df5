"""MuJoCo Playground's tasks. They step as Brax's do, so only loading them is particular."""

import contextlib
import fnmatch
import functools
import importlib.util
import sys
from collections.abc import Mapping
from typing import Any

from purejaxgdpo.core import jax_helpers
from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.core.settings import dotted
from purejaxgdpo.envs import task_terms
from purejaxgdpo.envs.adapters import playground_mirrors, robot_metrics
from purejaxgdpo.envs.backends import ties, warp
from purejaxgdpo.envs.options import Maker, Options
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.envs.sim2real import randomization
from purejaxgdpo.envs.wrappers import with_action_repeat, with_runtime

_GO1_MESHES = ("trunk", "hip", "thigh", "thigh_mirror", "calf")
# The terms that are the task, by the first pattern that fits its name. Where none is there, the reward as written is.
_TASK_TERMS = {
    "*Joystick*": ("tracking*",),
    "*Getup": ("orientation", "torso_height"),
    "Go1*stand": ("height", "orientation"),
    "Panda*": ("gripper_box", "box_target", "box_orientation", "residual"),
    "AlohaSinglePegInsertion": ("*_reward", "*_z_up"),
    "LeapCubeReorient": ("orientation", "position", "success", "termination"),
    "*CubeRotateZAxis": ("angvel", "termination"),
    "*": (),
}


def is_installed() -> bool:
    return importlib.util.find_spec("mujoco_playground") is not None


def _registry() -> Any:
    if not is_installed():
        raise InputError('playground/ tasks need an extra. In the checkout, run: pip install ".[playground]"')
    with contextlib.redirect_stdout(sys.stderr):
        from mujoco_playground import registry
    return registry


def names() -> list[str]:
    return list(_registry().ALL_ENVS)


def terms(name: str) -> tuple[str, ...]:
    return ("(see `inspect`)",)


def maker(name: str) -> Maker:
    """Options are entries of the task's config, such as `reward_config.scales.pose`."""
    return Maker(dict(dotted(_registry().get_default_config(name).to_dict())), functools.partial(_build, name))


def _build(name: str, options: Options) -> Env:
    from purejaxgdpo.envs.adapters import brax_adapter
    from purejaxgdpo.envs.probe import foreign
    from purejaxgdpo.envs.probe.terms import read_by_formula

    registry = _registry()
    config = registry.get_default_config(name)
    overrides = {**options.own, "impl": _impl(options)} if "impl" in config else options.own
    with contextlib.redirect_stdout(sys.stderr), brax_adapter.quiet_loading():
        source = _load(registry, name, config, overrides)
        own_randomizer = registry.get_domain_randomizer(name) if options.randomize is True else None
    if overrides.get("impl") == "warp" and "njmax" in config:  # Only now, since some tasks set it while they load.
        source._config.njmax = overrides.get("njmax", max(source._config.njmax, warp.constraint_rows(source.mj_model)))
    randomizer = randomization.randomizer(options.randomize, own_randomizer)
    limit = options.max_steps or int(config.episode_length)
    measure, units = robot_metrics.of_playground(source, limit, options.stored)
    env: Env = _adapter()(source, limit, None, randomizer, measure)
    env.metric_units, env.mirror = units, playground_mirrors.of(name, source)
    if name in registry.dm_control_suite.ALL_ENVS and options.terms is None:  # Its logs are factors of a product.
        options = options._replace(terms={})
    env = read_by_formula(with_runtime(env, kernel=options.kernel), options)
    named = next(terms for pattern, terms in _TASK_TERMS.items() if fnmatch.fnmatchcase(name, pattern))
    env.task = (
        task_terms.matching(named, [term for term in env.terms if term != env.remainder_term]) or task_terms.AS_WRITTEN
    )
    return with_action_repeat(env, foreign.own_repeat(source, options))


@functools.cache
def _adapter() -> type:
    """Defined late, since importing Brax takes seconds."""
    from purejaxgdpo.envs.adapters.brax_adapter import BraxEnv

    class PlaygroundEnv(BraxEnv):
        reset_source = ties.settled()(BraxEnv.reset_source)
        _step_source = ties.settled()(BraxEnv._step_source)

    return PlaygroundEnv


def _impl(options: Options) -> str:
    """JAX, whose physics can be a kernel, unless Warp is asked for. A stored run keeps its own."""
    usual = "warp" if options.stored and options.stored["warp"] and warp.can_run() else "jax"
    impl = match(options.own.get("impl", usual), ("jax", "warp"), "impl")
    if impl == "warp" and not warp.can_run():
        raise InputError(
            'impl = "warp" needs a CPU or an NVIDIA GPU that Warp supports, and an extra: pip install ".[warp]"'
        )
    return impl


def tuned_settings(name: str) -> Mapping[str, Any]:
    """Playground's own settings of Brax's PPO for a task."""
    registry = _registry()
    suites = {"dm_control_suite": registry.dm_control_suite, "locomotion": registry.locomotion}
    suite = next((suite for suite, tasks in suites.items() if name in tasks.ALL_ENVS), "manipulation")
    try:
        return importlib.import_module(f"mujoco_playground.config.{suite}_params").brax_ppo_config(name).to_dict()
    except ValueError:  # A task that a user has registered.
        return {}


def _load(registry: Any, name: str, config: Any, overrides: Mapping[str, Any]) -> Any:
    import mujoco
    from mujoco_playground._src import mjx_env
    from mujoco_playground._src.locomotion.go1 import base as go1
    from mujoco_playground._src.manipulation.franka_emika_panda_robotiq import push_cube
    from mujoco_playground._src.manipulation.leap_hand import reorient

    jax_helpers.allow_old_clip(push_cube)
    jax_helpers.allow_old_clip(reorient)
    if name.startswith("Go1") and not (mjx_env.MENAGERIE_PATH / "unitree_go1").exists():
        # All that Go1 takes from the Menagerie download is five meshes, and they are only for show.
        import trimesh

        box = trimesh.creation.box((0.01,) * 3).export(file_type="stl")
        assets = {f"{mesh}.stl": box for mesh in _GO1_MESHES} | go1.get_assets()
        with jax_helpers.patched(go1, "get_assets", lambda: assets):
            return registry.locomotion._envs[name](config=config, config_overrides=overrides)
    # Reacher compares versions as text, so it takes MuJoCo 3.10 for older than 3.3, and calls this by its old name.
    mujoco.MjSpec.find_body = mujoco.MjSpec.body
    return registry.load(name, config, overrides)
