"""Multi-reward reinforcement learning in JAX. Start at `purejaxgdpo.envs` and `purejaxgdpo.algorithms`."""

import importlib
from typing import TYPE_CHECKING, Any

from purejaxgdpo.core.errors import InputError

if TYPE_CHECKING:
    from purejaxgdpo.analysis.episodes.table import trace
    from purejaxgdpo.analysis.tidy import load_results
    from purejaxgdpo.runner.evaluation.trained import load_policy
    from purejaxgdpo.runner.scripts import preset, save
    from purejaxgdpo.runner.training.hosts import use_all_cores
    from purejaxgdpo.runner.training.spreading import spread

__all__ = ["InputError", "load_policy", "load_results", "preset", "save", "spread", "trace", "use_all_cores"]

# Imported late, so that `--help` need not wait for JAX.
_LATE = {
    "load_policy": "runner.evaluation.trained",
    "load_results": "analysis.tidy",
    "preset": "runner.scripts",
    "save": "runner.scripts",
    "spread": "runner.training.spreading",
    "trace": "analysis.episodes.table",
    "use_all_cores": "runner.training.hosts",
}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LATE[name]}"), name)
