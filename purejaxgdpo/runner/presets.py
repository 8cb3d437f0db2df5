"""Each task's tuned settings, from presets.toml."""

import fnmatch
import functools
import tomllib
from importlib import resources
from typing import Any


@functools.cache
def _entries() -> list[dict[str, Any]]:
    return tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text("utf-8"))["preset"]


def preset(algorithm: str | None, env: str) -> dict[str, Any]:
    """The settings of every entry that names both, later entries over earlier ones."""
    settings: dict[str, Any] = {}
    for entry in _entries():
        if algorithm in entry["algorithms"] and any(fnmatch.fnmatchcase(env, name) for name in entry["envs"]):
            settings |= entry["config"]
    return settings
