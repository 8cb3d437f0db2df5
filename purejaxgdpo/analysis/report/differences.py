"""The settings in which a report's methods differ."""

from collections.abc import Sequence
from typing import Any

from purejaxgdpo.analysis.labels import without_folders
from purejaxgdpo.analysis.results import Method
from purejaxgdpo.core.errors import plain
from purejaxgdpo.core.settings import dotted

STEPS, _OPTIONS = "steps", "env_options."
_HARMLESS = ("kernel", "menagerie", "mirror", "physics_precision")  # Options that leave the task as it is.


def settings(methods: Sequence[Method]) -> list[dict[str, Any]]:
    """A row for each method, with its budget and its options first. A setting that an algorithm lacks is none."""
    tables = [_flat(method) for method in methods]
    known = [{plain(key.partition(".")[0]) for key in method.config} | {STEPS, "env_options"} for method in methods]

    def differs(key: str) -> bool:
        own = [table.get(key) for table, has in zip(tables, known, strict=True) if key.partition(".")[0] in has]
        return any(value != own[0] for value in own)

    keys = [key for key in dict.fromkeys(key for table in tables for key in table) if differs(key)]
    budgets = [table[STEPS] for table in tables]
    is_level = bool(budgets) and max(budgets) - min(budgets) <= 0.05 * max(budgets)  # Batches round them differently.
    keys = sorted((x for x in keys if x != STEPS or not is_level), key=lambda x: not x.startswith((STEPS, _OPTIONS)))
    rows = [{key: without_folders(str(table.get(key, "–"))) for key in keys} for table in tables]
    return [{"method": method.label} | row for method, row in zip(methods, rows, strict=True)] if keys else []


def unequal(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Those of the differences that give the methods other tasks, or other budgets."""
    keys = [key for key in (rows[0] if rows else ()) if key == STEPS or key.startswith(_OPTIONS)]
    options = (key.removeprefix(_OPTIONS) for key in keys if key != STEPS)
    return ["their budgets"] * (STEPS in keys) + [f"the option {name}" for name in options if name not in _HARMLESS]


def _flat(method: Method) -> dict[str, Any]:
    config = {key: x for key, x in method.config.items() if key not in ("total_steps", "planned_steps")}
    options = {} if "env_options" in method.grid else {"env_options": method.env_options}
    flat = {key: list(x) if isinstance(x, tuple) else x for key, x in dotted(options | config) if x != {}}
    flat = {
        _OPTIONS + plain(key.removeprefix(_OPTIONS)) if key.startswith(_OPTIONS) else key: x for key, x in flat.items()
    }
    steps = method.program["updates"] * method.program["steps_per_update"]
    return {STEPS: steps, **flat, f"{_OPTIONS}mirror": method.program.get("mirror", False)}
