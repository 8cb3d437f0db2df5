"""Each task's tuned settings: ours from presets.toml, or else Playground's own from the installed package."""

import fnmatch
import functools
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any, Literal

import jax

from purejaxgdpo.envs import playground_adapter

_FROM_BRAX = {
    "num_timesteps": "total_steps",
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
# What Brax's PPO does where Playground says nothing. Its entropy bonus is only bounded for squashed actions.
_BRAX_DEFAULTS: dict[str, Any] = {
    "activation": "swish",
    "clip_range": 0.3,
    "squash_actions": True,
    "state_dependent_std": True,
}
_BATCH = ("num_envs", "rollout_steps", "minibatches")
_MOST_ON_A_CPU = {"total_steps": 20_000_000, "num_envs": 1024}
_WIDEST_ON_A_CPU = (128, 128)
FEWEST_UPDATES = 20

Size = Literal["cpu", "accelerator"]


@functools.cache
def _entries() -> list[dict[str, Any]]:
    return tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text("utf-8"))["preset"]


def size_here(algorithm: str | None, env: str, chosen: Mapping[str, Any]) -> Size:
    """An accelerator takes its own size, unless the user's budget or batch leaves no room for that."""
    if jax.default_backend() == "cpu":
        return "cpu"
    large = preset(algorithm, env, chosen, size="accelerator")
    return "accelerator" if large != preset(algorithm, env, chosen) and _fits(large | dict(chosen)) else "cpu"


def preset(
    algorithm: str | None, env: str, chosen: Mapping[str, Any] = {}, by_hand: bool = True, size: Size = "cpu"
) -> dict[str, Any]:
    """The settings of every entry that names both, later entries over earlier ones.

    `chosen` are the user's own, with None for one that a grid varies. `by_hand` adds the entries that are marked so.
    """
    settings: dict[str, Any] = {}
    for_long_runs = set(_BATCH)
    for entry in _entries():
        fits = algorithm in entry["algorithms"] and any(fnmatch.fnmatchcase(env, name) for name in entry["envs"])
        if fits and (by_hand or not entry.get("by_hand")) and entry.get("size", size) == size:
            settings |= entry["config"]
            for_long_runs -= set(entry.get("even_if_short", ()))
    family, _, task = env.partition("/")
    if family != "playground" or algorithm not in ("ppo", "gdpo", "gdpo-front"):
        return settings
    if "total_steps" not in settings:
        settings = _of_playground(task, chosen, size) | settings
    # These batches are sized for long runs. A shorter one keeps the algorithm's.
    return {name: x for name, x in settings.items() if name not in for_long_runs or _fits(settings | dict(chosen))}


def _of_playground(task: str, chosen: Mapping[str, Any], size: Size) -> dict[str, Any]:
    if not (tuned := playground_adapter.tuned_settings(task)):
        return {}
    theirs = {**tuned, **tuned.get("network_factory", {})}
    settings = _BRAX_DEFAULTS | {ours: theirs[name] for name, ours in _FROM_BRAX.items() if name in theirs}
    if size == "cpu":
        settings |= {name: min(settings[name], most) for name, most in _MOST_ON_A_CPU.items()}
        wide = [x for x in ("hidden_sizes", "critic_sizes") if max(settings.get(x, [0])) > max(_WIDEST_ON_A_CPU)]
        settings |= dict.fromkeys(wide, _WIDEST_ON_A_CPU)
    if "hidden_sizes" in chosen:  # Whoever shrinks the networks means both.
        settings.pop("critic_sizes", None)
    return settings


def _fits(settings: Mapping[str, Any]) -> bool:
    if any(settings.get(name) is None for name in ("total_steps", *_BATCH)):
        return False
    batch = settings["num_envs"] * settings["rollout_steps"]
    return batch % settings["minibatches"] == 0 and settings["total_steps"] >= FEWEST_UPDATES * batch
