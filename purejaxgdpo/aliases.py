"""Names that earlier releases offered, and where each lives now. The package itself uses only today's.

They are attached as their modules are imported, so the modules themselves show only today's names.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


def _from(module: str, names: str) -> dict[str, str]:
    return {name: f"purejaxgdpo.{module}:{name}" for name in names.split()}


_MOVED = {
    "purejaxgdpo.core.values": _from(
        "core.settings", "Count EnvCount Fraction NonNegative Positive Precision Range Steps Weights"
    ),
    "purejaxgdpo.core.contract": {
        **_from("core.budget", "num_updates progress steps_per_update warmup_updates"),
        **_from("core.training", "evaluation_key init_key precision train_function update_key"),
        **_from("core.policies", "actor_policy"),
        "reference_heads": "purejaxgdpo.core.policies:reference_logits",
    },
    "purejaxgdpo.runner.sweep": _from("runner.memory", "is_out_of_memory"),
}
_STATE_FIELDS = {
    "observations": "observation_stats",
    "returns": "return_stats",
    "advantages": "advantage_stats",
    "terms": "rules/scaling",
    "last_reward": "rules/silence/last_reward",
    "quiet_updates": "rules/silence/quiet_updates",
    "strengths": "rules/weighting/strengths",
    "multipliers": "rules/weighting/multipliers",
}


def current_name(name: str) -> str:
    """The name of an array of an older State, such as `returns/mean`, in today's."""
    field, slash, rest = name.partition("/")
    return _STATE_FIELDS.get(field, field) + slash + rest


def add_state_fields(module: ModuleType) -> None:
    """Let an algorithm's State be read and `_replace`d by the old names. A rule that isn't in use reads as None."""
    state = module.State
    paths = {old: new.split("/") for old, new in _STATE_FIELDS.items() if new.partition("/")[0] in state._fields}
    replace = state._replace

    def replace_by_any_name(self: Any, **changes: Any) -> Any:
        for old in paths.keys() & changes.keys():
            field, *rest = paths[old]
            changes[field] = _with(changes.get(field, getattr(self, field)), rest, changes.pop(old))
        return replace(self, **changes)

    for old, path in paths.items():
        setattr(state, old, property(functools.partial(functools.reduce, _part, path)))
    state._replace = replace_by_any_name


def _part(whole: Any, name: str) -> Any:
    return whole.get(name) if isinstance(whole, Mapping) else getattr(whole, name, None)


def _with(whole: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    if _part(whole, path[0]) is None:
        return whole
    change = {path[0]: _with(_part(whole, path[0]), path[1:], value)}
    return {**whole, **change} if isinstance(whole, Mapping) else whole._replace(**change)


def _add_moved_names(module: ModuleType) -> None:
    moved = _MOVED[module.__name__]

    def look_up(name: str) -> Any:
        if name not in moved:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        home, _, new_name = moved[name].partition(":")
        return getattr(importlib.import_module(home), new_name)

    vars(module).update(__getattr__=look_up, __all__=[*getattr(module, "__all__", ()), *moved])


def _add_head(module: ModuleType) -> None:
    """An actor's `logits` were its `head`."""

    def taking_head(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def either(*arguments: Any, **named: Any) -> Any:
            return method(*arguments, **{"logits" if name == "head" else name: x for name, x in named.items()})

        return either

    for space in (module.Box, module.Discrete):
        space.head_size = property(lambda self: self.num_logits)
        space.distribution, space.sample = taking_head(space.distribution), taking_head(space.sample)


_ADDITIONS: dict[str, Callable[[ModuleType], None]] = {
    **dict.fromkeys(_MOVED, _add_moved_names),
    **{f"purejaxgdpo.algorithms.{name}": add_state_fields for name in ("gdpo", "ppo", "a2c", "reinforce", "grpo")},
    "purejaxgdpo.core.spaces": _add_head,
}


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.path:  # A module that is gone has nothing but its aliases.
            super().exec_module(module)
        _ADDITIONS[self.name](module)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _ADDITIONS:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _Loader(name, spec.origin or "")
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
