"""Finding an algorithm by name or path, and checking that it keeps the contract."""

import dataclasses
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax

from purejaxgdpo import user_code
from purejaxgdpo.core import contract, preferences
from purejaxgdpo.core.contract import RunConfig
from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.core.settings import field_types, holds_floats

# Each name's file, and the settings that make it that method.
BUILT_IN: Mapping[str, tuple[str, Mapping[str, Any]]] = {
    "gdpo": ("gdpo", {}),
    "gdpo-front": ("gdpo_front", {}),
    "ppo": ("ppo", {}),
    "a2c": ("a2c", {}),
    "reinforce": ("reinforce", {}),
    "grpo": ("grpo", {}),
    "gdpo-rollout": ("grpo", {"decoupled": True}),
    "distill": ("distill", {}),
}
IN_SCRIPT = "script"  # The name of an algorithm that a running script defines. No run keeps a copy of it.
_FUNCTIONS = {
    "init": contract.Init,
    "update": contract.Update,
    "policy": contract.MakePolicy,
    "check": contract.Check,
    "preference_space": contract.PreferenceSpace,
    "make_groups": contract.MakeGroups,
}


class Algorithm(NamedTuple):
    name: str  # A built-in name, or the path of the user's file.
    file: contract.AlgorithmFile
    source: user_code.Source
    settings: Mapping[str, Any]
    is_built_in: bool

    @property
    def presets(self) -> str | None:
        return self.name if self.name in BUILT_IN else self.file.PRESETS

    def preference_space(self, config: RunConfig, env: Any) -> preferences.Space | None:
        """None unless its policies take a preference."""
        return self.file.preference_space(config, env) if self.file.preference_space else None

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.source.path} breaks the algorithm contract: {problem}")


def load(name: str) -> Algorithm:
    if name.endswith(".py"):
        return from_source(name, user_code.original(Path(name)))
    name = match(name, BUILT_IN, "algorithm")
    module = importlib.import_module(f"purejaxgdpo.algorithms.{BUILT_IN[name][0]}")
    return _checked(name, module, user_code.original(Path(str(module.__file__))))


def of_module(module: ModuleType) -> Algorithm:
    """From one that a script has imported, or from that script itself."""
    if name := next(
        (x for x, (file, _) in BUILT_IN.items() if module.__name__ == f"purejaxgdpo.algorithms.{file}"), None
    ):
        return load(name)
    if module.__name__ != "__main__" and (path := getattr(module, "__file__", None)):
        return load(path)
    return _checked(IN_SCRIPT, module, user_code.Source(Path(IN_SCRIPT), user_code.Project(Path(sys.prefix))))


def from_source(name: str, source: user_code.Source) -> Algorithm:
    """`source` may be a run folder's copy, which later edits can't change."""
    return _checked(name, source.module(), source)


def _checked(name: str, module: ModuleType, source: user_code.Source) -> Algorithm:
    offered: Any = {key: vars(module).get(key) for key in contract.AlgorithmFile._fields}
    settings = BUILT_IN[name][1] if name in BUILT_IN else {}
    algorithm = Algorithm(name, contract.AlgorithmFile(**offered), source, settings, name in BUILT_IN)
    with source.running("checking it"):
        found = [*(_function_problem(key, offered[key]) for key in _FUNCTIONS), _config_problem(offered["Config"])]
    if problems := list(filter(None, found)):
        raise algorithm.refusal(" Also, ".join(problems))
    return algorithm


def _function_problem(name: str, function: Callable[..., Any] | None) -> str | None:
    arguments = list(inspect.signature(_FUNCTIONS[name].__call__).parameters)[1:]
    wanted = f"{name}({', '.join(arguments)})"
    if function is None and name in contract.AlgorithmFile._field_defaults:
        return None
    if not callable(function):
        return f"it has no function {wanted}."
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return f"{name} takes ({', '.join(inspect.signature(function).parameters)}), but is called as {wanted}."
    return None


def _config_problem(cls: Any) -> str | None:
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        return "it has no dataclass Config. Decorate one with @purejaxgdpo.core.configs.pytree."
    kinds = field_types(cls)
    if missing := [name for name in _required(contract.SharedFields) if name not in kinds]:
        return f"Config has no field {' or '.join(missing)}."
    plain_values = (int, float, str, tuple, dict)
    if untyped := [k for k, v in vars(cls).items() if isinstance(v, plain_values) and k not in kinds and k[0] != "_"]:
        return f"Config.{untyped[0]} needs a type to be a field, as in `{untyped[0]}: float = 0.1`."
    if required := _required(cls):
        return f"Config.{required[0]} needs a default."
    for path, _ in jax.tree.leaves_with_path(cls()):
        if not path:
            return "Config is no pytree. Decorate it with @purejaxgdpo.core.configs.pytree."
        if not holds_floats(kinds.get(getattr(path[0], "name", ""), float)):
            return f"Config{path[0]} is traced but is no float. Decorate Config with @purejaxgdpo.core.configs.pytree."
    return None


def _required(cls: type) -> list[str]:
    return [
        name for name, parameter in inspect.signature(cls).parameters.items() if parameter.default is parameter.empty
    ]
