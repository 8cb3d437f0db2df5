"""Each task's settings: ours from presets.toml, those that follow from a robot's model, or Playground's own."""

import fnmatch
import functools
import tomllib
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any, Literal

import jax

from purejaxgdpo.envs import registry
from purejaxgdpo.envs.adapters import playground_adapter

_FROM_BRAX = {
    "gae_lambda": "gae_lambda",
    "num_envs": "num_envs",
    "unroll_length": "rollout_steps",
    "num_minibatches": "minibatches",
    "num_updates_per_batch": "epochs",
    "learning_rate": "learning_rate",
    "discounting": "gamma",
    "entropy_cost": "entropy_coef",
    "clipping_epsilon": "clip_range",
    "max_grad_norm": "max_grad_norm",
    "normalize_observations": "normalize_observations",
    "policy_hidden_layer_sizes": "hidden_sizes",
    "value_hidden_layer_sizes": "critic_sizes",
}
# What Brax's PPO does where Playground says nothing, under Brax's names.
_BRAX_DEFAULTS: dict[str, Any] = {
    "action_repeat": 1,
    "clipping_epsilon": 0.3,
    "gae_lambda": 0.95,
    "max_grad_norm": 1e9,  # It clips nothing.
    "policy_hidden_layer_sizes": (32,) * 4,
    "value_hidden_layer_sizes": (256,) * 5,
}
_AS_BRAX_ALWAYS: dict[str, Any] = {
    "activation": "swish",
    "anneal_learning_rate": False,
    "initial_std": 0.694,
    "squash_actions": True,
    "state_dependent_std": True,
}
_BATCH = ("num_envs", "rollout_steps", "minibatches")
_MOST_ON_A_CPU = {"total_steps": 20_000_000, "num_envs": 1024}
_WIDEST_ON_A_CPU = (128, 128)
FEWEST_UPDATES = 20
_BATCHED = ("ppo", "gdpo", "gdpo-front")
_OF_ANY_ALGORITHM = ("total_steps", "hidden_sizes", "activation", "initial_std", "gamma")
_OF_THE_ACTOR = ("hidden_sizes", "activation", "squash_actions", "normalize_observations")
_STUDENTS_SHARE = 0.4
_ROBOT_ON_AN_ACCELERATOR = {"num_envs": 4096, "minibatches": 32, "epochs": 4, "learning_rate": 1e-3}
_USUAL_BATCH = {"num_envs": 128, "minibatches": 8}  # The algorithms' own.

Size = Literal["cpu", "accelerator"]


@functools.cache
def _entries(kind: str) -> list[dict[str, Any]]:
    return tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text("utf-8"))[kind]


def _is_for(entry: Mapping[str, Any], env: str) -> bool:
    return any(fnmatch.fnmatchcase(env, name) for name in entry["envs"])


def follows_its_model(env: str) -> bool:
    """Whether an environment has no preset of its own, and takes `envs.robot_settings` if it is a robot."""
    return not registry.is_built_in(env) or fnmatch.fnmatchcase(env, "playground/*Joystick*")


def size_here(algorithm: str | None, env: str, chosen: Mapping[str, Any], robot: Mapping[str, Any] = {}) -> Size:
    """An accelerator takes its own size, unless the user's budget or batch leaves no room for that."""
    if jax.default_backend() == "cpu":
        return "cpu"
    large, small = (preset(algorithm, env, chosen, size, robot) for size in ("accelerator", "cpu"))
    return "accelerator" if large != small and _fits(large | dict(chosen)) else "cpu"


def preset(
    algorithm: str | None, env: str, chosen: Mapping[str, Any] = {}, size: Size = "cpu", robot: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """The settings of every entry that names both, later entries over earlier ones.

    `chosen` are the user's own, with None for one that a grid varies. `robot` are those that follow from its model.
    """
    if algorithm == "distill":
        return _of_student(preset("gdpo", env, {}, size, robot), chosen, size)
    family, _, task = env.partition("/")
    # On an accelerator the others keep Playground's own settings, which were tuned together with its reward weights.
    if robot and algorithm and (size == "cpu" or family != "playground" or algorithm == "gdpo"):
        return _of_robot(algorithm, robot, chosen, size)
    settings: dict[str, Any] = {}
    for entry in _entries("preset"):
        if algorithm in entry["algorithms"] and _is_for(entry, env) and entry.get("size", size) == size:
            settings |= entry["config"]
    if family != "playground" or algorithm not in _BATCHED:
        return settings
    if "total_steps" not in settings:
        settings = _of_playground(task, chosen, size) | settings
    return settings if _fits(settings | dict(chosen)) else _without(settings, _BATCH)


def grouping(env: str) -> dict[str, Any]:
    """A built-in task's named `groups`, and its `group_weights` for a run without automatic weights."""
    entries = (entry for entry in _entries("grouping") if _is_for(entry, env))
    return {name: x for entry in entries for name, x in entry.items() if name != "envs"}


def _without(settings: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: x for name, x in settings.items() if name not in names}


def _of_student(teacher: Mapping[str, Any], chosen: Mapping[str, Any], size: Size) -> dict[str, Any]:
    """It has the actor of `gdpo`, so that this can go on from it, and a part of its budget."""
    settings = {name: teacher[name] for name in _OF_THE_ACTOR if name in teacher}
    settings["total_steps"] = int(_STUDENTS_SHARE * teacher.get("total_steps", 1_000_000))
    if size == "accelerator" and "num_envs" in teacher:
        settings |= {"num_envs": teacher["num_envs"], "rollout_steps": 16, "minibatches": 8}
    return settings if _fits(settings | dict(chosen)) else _without(settings, _BATCH)


def _of_robot(algorithm: str, robot: Mapping[str, Any], chosen: Mapping[str, Any], size: Size) -> dict[str, Any]:
    """A robot's batch is sized for a long run. A shorter one keeps what it can of it."""
    if algorithm not in _BATCHED:
        return {name: robot[name] for name in _OF_ANY_ALGORITHM if name in robot}
    settings = dict(robot)
    if size == "accelerator":
        settings |= _ROBOT_ON_AN_ACCELERATOR | {"total_steps": 10 * robot["total_steps"], "hidden_sizes": (256, 256)}
        settings.setdefault("rollout_steps", 32)
    if _fits(settings | dict(chosen)):
        return settings
    short = _without(settings, list(_USUAL_BATCH))
    return short if _fits(_USUAL_BATCH | short | dict(chosen), updates=0) else _without(settings, _BATCH)


def _of_playground(task: str, chosen: Mapping[str, Any], size: Size) -> dict[str, Any]:
    if not (tuned := playground_adapter.tuned_settings(task)):
        return {}
    theirs = {**_BRAX_DEFAULTS, **tuned, **tuned.get("network_factory", {})}
    settings = _AS_BRAX_ALWAYS | {ours: theirs[name] for name, ours in _FROM_BRAX.items() if name in theirs}
    settings["total_steps"] = theirs["num_timesteps"] // theirs["action_repeat"]  # Brax counts the simulator's steps.
    if size == "accelerator":  # Brax unrolls again and again, until it has a batch_size for each minibatch.
        settings["rollout_steps"] *= theirs["batch_size"] * theirs["num_minibatches"] // theirs["num_envs"]
    else:
        settings |= {name: min(settings[name], most) for name, most in _MOST_ON_A_CPU.items()}
        settings["anneal_learning_rate"] = True  # At the full rate, so small a batch never lets the policy settle.
        wide = [x for x in ("hidden_sizes", "critic_sizes") if max(settings.get(x, [0])) > max(_WIDEST_ON_A_CPU)]
        settings |= dict.fromkeys(wide, _WIDEST_ON_A_CPU)
    if "hidden_sizes" in chosen:  # Whoever shrinks the networks means both.
        settings.pop("critic_sizes", None)
    return settings


def _fits(settings: Mapping[str, Any], updates: int = FEWEST_UPDATES) -> bool:
    if any(settings.get(name) is None for name in ("total_steps", *_BATCH)):
        return False
    batch = settings["num_envs"] * settings["rollout_steps"]
    return batch % settings["minibatches"] == 0 and settings["total_steps"] >= updates * batch
