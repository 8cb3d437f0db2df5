"""Finding an algorithm by name or path, and checking that it keeps the contract."""

import dataclasses
import importlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax

from purejaxgdpo.core import files
from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.core.values import field_types, holds_floats

# Each name's file, and the settings that make it that method.
BUILT_IN: Mapping[str, tuple[str, Mapping[str, Any]]] = {
    "gdpo": ("gdpo", {}),
    "ppo": ("ppo", {}),
    "a2c": ("a2c", {}),
    "reinforce": ("reinforce", {}),
    "grpo": ("grpo", {}),
    "gdpo-rollout": ("grpo", {"decoupled": True}),
}
_FUNCTIONS = {
    "init": ("config", "env", "key"),
    "update": ("config", "env", "state", "key", "iteration"),
    "policy": ("config", "env", "state"),
}


class Algorithm(NamedTuple):
    name: str  # A built-in name, or the path of the user's file.
    module: Any
    source: Path
    settings: Mapping[str, Any]

    @property
    def presets(self) -> str | None:
        return self.name if self.name in BUILT_IN else getattr(self.module, "PRESETS", None)


def load(name: str, stored_copy: Path | None = None) -> Algorithm:
    """A run folder's `stored_copy` takes the place of the file, so that later edits and releases can't change a run."""
    if name.endswith(".py"):
        source = stored_copy or Path(name)
        algorithm = Algorithm(name, files.run_file(source, home=Path(name)), source, {})
    else:
        name = match(name, BUILT_IN, "algorithm")
        file, settings = BUILT_IN[name]
        module = (
            files.run_file(stored_copy) if stored_copy else importlib.import_module(f"purejaxgdpo.algorithms.{file}")
        )
        algorithm = Algorithm(name, module, Path(str(module.__file__)), settings)
    if problem := _problem(algorithm.module):
        raise InputError(f"{algorithm.source} breaks the algorithm contract: {problem}")
    return algorithm


def _problem(module: ModuleType) -> str | None:
    for name, arguments in _FUNCTIONS.items():
        wanted = f"{name}({', '.join(arguments)})"
        if not callable(function := getattr(module, name, None)):
            return f"it has no function {wanted}."
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError:
            return f"{name} takes ({', '.join(inspect.signature(function).parameters)}), but is called as {wanted}."
    cls = getattr(module, "Config", None)
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        return "it has no dataclass Config. Decorate one with @purejaxgdpo.core.configs.pytree."
    kinds = field_types(cls)
    if missing := [name for name in ("total_steps", "num_envs") if name not in kinds]:
        return f"Config has no field {' or '.join(missing)}."
    plain_values = (int, float, str, tuple, dict)
    if untyped := [k for k, v in vars(cls).items() if isinstance(v, plain_values) and k not in kinds and k[0] != "_"]:
        return f"Config.{untyped[0]} needs a type to be a field, as in `{untyped[0]}: float = 0.1`."
    if required := [name for name, p in inspect.signature(cls).parameters.items() if p.default is p.empty]:
        return f"Config.{required[0]} needs a default."
    for path, _ in jax.tree.leaves_with_path(cls()):
        if not path:
            return "Config is no pytree. Decorate it with @purejaxgdpo.core.configs.pytree."
        if not holds_floats(kinds.get(getattr(path[0], "name", ""), float)):
            return f"Config{path[0]} is traced but is no float. Decorate Config with @purejaxgdpo.core.configs.pytree."
    return None
