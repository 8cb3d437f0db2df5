"""The policy of an edited algorithm file in a folder that doesn't describe it. Only the file can say how it acts.

Most of what such a file imports is for training, and may be gone. So an import of ours never fails here: it gives
whatever has that name today, or a stand-in that fails if it is ever used as an array.
"""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from purejaxgdpo.core import policies, settings
from purejaxgdpo.core.contract import Policy
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import Env
from purejaxgdpo.runner.evaluation import saved_policy
from purejaxgdpo.runner.storage import flat_state
from purejaxgdpo.runner.storage.schema import PolicyEntry
from purejaxgdpo.user_code import Project, Source


@functools.cache
def _modules() -> dict[str, ModuleType]:
    homes = (importlib.import_module(f"purejaxgdpo.{x}") for x in ("envs", "envs.rollout", "algorithms", "core"))
    names = (f"{home.__name__}.{part.name}" for home in homes for part in pkgutil.iter_modules(home.__path__))
    return {name.rpartition(".")[2]: importlib.import_module(name) for name in names}


def _through(network: Any, params: Any, inputs: Any, squash: bool) -> Policy:
    act, memory = policies.actor_policy(network, params, None, squash)
    return Policy(lambda memory, observation, key: act(memory, inputs(observation), key), memory)


class _Name:
    """One of our modules, or something that is gone."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        own = [_modules()[self._name]] if self._name in _modules() else []
        found = (vars(module).get(name) for module in (own if name in _modules() else [*own, *_modules().values()]))
        usable = (x for x in found if x is not None and not isinstance(x, ModuleType))
        return _through if name == "through" else next(usable, _Name(name))

    def __call__(self, *_: Any, **__: Any) -> Any:
        return _Name(f"{self._name}()")

    def __or__(self, other: Any) -> Any:
        return Any


class _OldProject(Project):
    def _import(self, name: str, *arguments: Any, **named: Any) -> Any:
        if name.partition(".")[0] != "purejaxgdpo":
            return super()._import(name, *arguments, **named)
        return _Name(name.rpartition(".")[2])

    def code(self, path: Path) -> bytes:
        return super().code(path).replace(b".head_size", b".num_logits")


def policy(
    source: Source, config: Mapping[str, Any], env: Env, arrays: flat_state.Arrays, objectives: int
) -> PolicyEntry:
    """Its entry in run.json."""
    source = dataclasses.replace(
        source, project=_OldProject(source.project.folder, source.project.roots, source.project.relocate)
    )
    shapes = flat_state.shapes({name: x for name, x in arrays.items() if not name.startswith("envs/")})
    try:
        module = source.module()

        def make(config: Any, arrays: Any, *preference: Any) -> Policy:
            return module.policy(config, env, flat_state.nested(arrays), *preference)

        with source.running("reading its policy"):
            typed = settings.coerced(module.Config(**config))
            entry = saved_policy.describe(make, typed, env, shapes, objectives)
        return entry | {"newer_settings": {name: x for name, x in vars(typed).items() if name not in config}}
    except InputError as error:
        raise InputError(f"{error}. Bring that copy up to date, as CHANGELOG.md shows.") from error
