"""Finding the step limit in an environment's parameters, whatever kind of pytree they are, and changing it."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

_NAMES = (
    "max_steps_in_episode",
    "episode_length",
    "max_episode_steps",
    "max_episode_length",
    "max_timesteps",
    "max_steps",
    "time_limit",
)


def _entries(holder: Any) -> Mapping[Any, Any]:
    if hasattr(holder, "_asdict"):
        return holder._asdict()
    if isinstance(holder, tuple):
        return dict(enumerate(holder))
    if dataclasses.is_dataclass(holder):
        return {field.name: getattr(holder, field.name) for field in dataclasses.fields(holder)}
    return dict(holder.items()) if hasattr(holder, "items") else getattr(holder, "__dict__", {})


def _is_limit(name: str, value: Any) -> bool:
    """A float under the last name may be a time in seconds."""
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in ("iu" if name == "time_limit" else "iuf")


def name_among(entries: Mapping[Any, Any]) -> str | None:
    return next((name for name in _NAMES if _is_limit(name, entries.get(name))), None)


def _path(params: Any, depth: int = 3) -> list[Any]:
    entries = _entries(params)
    if name := name_among(entries):
        return [name]
    inner = ([name, *path] for name, entry in entries.items() if depth and (path := _path(entry, depth - 1)))
    return next(inner, [])


def of_params(params: Any) -> Any:
    path = _path(params)
    for name in path:
        params = _entries(params)[name]
    return params if path else None


def of_source(source: Any) -> Any:
    """The limit that an environment, or its Playground config, has as an attribute."""
    limits = ((name, getattr(holder, name, None)) for holder in (source, config_of(source)) for name in _NAMES)
    return next((limit for name, limit in limits if _is_limit(name, limit)), None)


def config_of(source: Any) -> Any:
    return getattr(source, "_config", None)


def replaced(params: Any, limit: int | None) -> Any:
    path = _path(params)
    return _with(params, path, limit) if path and limit else params


def _with(holder: Any, path: list[Any], value: object) -> Any:
    if not path:
        return value
    change = {path[0]: _with(_entries(holder)[path[0]], path[1:], value)}
    if hasattr(holder, "_replace"):
        return holder._replace(**change)
    if isinstance(holder, tuple):
        return tuple({**_entries(holder), **change}.values())
    if dataclasses.is_dataclass(holder) and not isinstance(holder, type):
        return dataclasses.replace(holder, **change)
    if hasattr(holder, "items"):
        return type(holder)({**holder, **change})
    changed = copy.copy(holder)
    vars(changed).update(change)
    return changed
