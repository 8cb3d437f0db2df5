"""The checkpoints of earlier formats: their store, their arrays' names, and their notes."""

import logging
import re
from pathlib import Path
from typing import Any

import numpy as np

from purejaxgdpo.runner.storage.migration import records

# Each format's fields, by their names in the next. A longer name comes before one that it begins with.
_BEFORE_3 = {
    "observations": "observation_stats",
    "returns": "return_stats",
    "advantages": "advantage_stats",
    "terms": "rules/scaling",
    "silence": "rules/silence",
    "quiet_updates": "rules/silence/quiet_updates",
}
_BEFORE_4 = {
    "rules/head_start": "head_start",
    "rules/gram": "gram",
    "rules/limits": "limit_controller",
    "rules/scaling/0": "term_range/0",
    "rules/scaling/1": "term_range/1",
    "rules/scaling": "term_stats",
    "rules/weighting/levels": "limit_controller/levels",
    "rules/weighting/integral": "limit_controller/integral",
    **{f"rules/weighting/{name}": name for name in ("has_paid", "strengths", "multipliers")},
    **{f"rules/weighting/weighting/{name}": name for name in ("has_paid", "strengths", "multipliers")},
}
_USUAL_SILENCE_UPDATES = 20
# What an earlier checkpoint may lack, or hold in another form. It starts as in a new run.
_MAY_BE_NEW = re.compile(
    "(head_start|gram|limit_controller|signal_lasts|has_paid|has_fallen|worst_rewards|best_rewards|strengths|multipliers"
    "|term_stats)(/|$)"
)


def read_orbax(path: Path) -> Any:
    """Format 1's store. Synchronous and for this process alone, since the arrays are whole."""
    import jax
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Its failures come to us as exceptions too.
    me = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options).restore((path / "arrays").absolute())


def renamed(arrays: dict[str, Any], format: int | None) -> dict[str, Any]:
    """Each keeps its old name too, by which a user's algorithm file may know it."""
    if format == records.FORMAT:
        return arrays
    if format is None:  # Formats 1 and 2 didn't say.
        arrays = _renamed(arrays, _BEFORE_3)
    if (quiet := arrays.get("rules/silence/quiet_updates")) is not None:
        arrays = arrays | {"signal_lasts": np.maximum(_USUAL_SILENCE_UPDATES - quiet, 0).astype(np.int32)}
    return _renamed(arrays, _BEFORE_4)


def _renamed(arrays: dict[str, Any], fields: dict[str, str]) -> dict[str, Any]:
    def new_name(name: str) -> str:
        old = next((field for field in fields if f"{name}/".startswith(f"{field}/")), None)
        return fields[old] + name.removeprefix(old) if old else name

    return {new_name(name): array for name, array in arrays.items()} | arrays


def may_be_new(name: str) -> bool:
    return _MAY_BE_NEW.match(name) is not None


def notes(stored: Any) -> Any:
    if isinstance(stored, dict) and "runs" in stored and stored.get("results"):
        return stored | {"results": list(map(records.result, stored["results"]))}
    return stored
