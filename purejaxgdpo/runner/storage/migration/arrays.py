"""The checkpoints of earlier formats: their store, their arrays' names, and their notes."""

import logging
from pathlib import Path
from typing import Any

from purejaxgdpo.runner.storage.migration import records

_RENAMED = {
    "observations": "observation_stats",
    "returns": "return_stats",
    "advantages": "advantage_stats",
    "terms": "rules/scaling",
    "silence": "rules/silence",
    "last_reward": "rules/silence/last_reward",
    "quiet_updates": "rules/silence/quiet_updates",
    "strengths": "rules/weighting/strengths",
    "multipliers": "rules/weighting/multipliers",
}


def read_orbax(path: Path) -> Any:
    """Format 1's store. Synchronous and for this process alone, since the arrays are whole."""
    import jax
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Its failures come to us as exceptions too.
    me = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options).restore((path / "arrays").absolute())


def renamed(arrays: dict[str, Any]) -> dict[str, Any]:
    """Each keeps its old name too, by which a user's algorithm file may know it."""
    parts = {name: name.partition("/") for name in arrays}
    return {_RENAMED.get(field, field) + slash + rest: arrays[x] for x, (field, slash, rest) in parts.items()} | arrays


def notes(stored: Any) -> Any:
    if isinstance(stored, dict) and "runs" in stored and stored.get("results"):
        return stored | {"results": list(map(records.result, stored["results"]))}
    return stored
