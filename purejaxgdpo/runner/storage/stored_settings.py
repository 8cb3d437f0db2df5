"""The settings that a run folder began with, and what to say when its experiment.toml has been edited since."""

import dataclasses
import warnings
from typing import Any

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.settings import dotted
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import Experiment
from purejaxgdpo.runner.experiment.grid import named
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.migration import records as migration
from purejaxgdpo.runner.storage.schema import Record

_FREE_TO_EDIT = (
    "checkpoint_seconds",
    "devices_per_run",
    "max_memory_gb",
    "tensorboard",
    "wandb",
    "wandb_project",
    "names",
)


def read(folder: Folder, record: Record, to_train: bool = False) -> Experiment:
    settings = experiment.loads("\n".join(record["experiment"]), folder.record)
    settings = dataclasses.replace(settings, algorithm=record["algorithm"], env=record["env"])
    if folder.experiment.exists():
        settings = _with_edits(folder, settings, to_train)
    methods = {name: method | {"grid": _grid(record, name)} for name, method in settings.methods.items()}
    grid = {} if methods else _grid(record, None)
    names = named(settings.names, grid | {key: x for method in methods.values() for key, x in method["grid"].items()})
    config = migration.objective(record["built_in"], settings.config) if "migrated_from" in record else settings.config
    return dataclasses.replace(
        settings, grid=grid, config=config, names=names, methods=methods, format=record["format"]
    )


def _grid(record: Record, method: str | None) -> dict[str, list[Any]]:
    """From the runs, since TOML may write a grid's keys in another order, and the runs are numbered by that order."""
    if not (points := [run["grid"] for run in record["runs"] if run.get("method") == method]):
        raise InputError(f"run.json is damaged: it has no run of the method {method}.")
    return {key: list({repr(point[key]): point[key] for point in points}.values()) for key in points[0]}


def object_to_edit(folder: Folder, edit: str, to_train: bool) -> None:
    message = (
        f"{folder.experiment} was edited after the run began ({edit}), and a run keeps its settings. Undo the edit; "
        f"to train the edited one, first run `{folder.sweep_command}`."
    )
    if to_train:
        raise InputError(message)
    warnings.warn(message, stacklevel=2)


def _with_edits(folder: Folder, settings: Experiment, to_train: bool) -> Experiment:
    try:
        edited = experiment.read(folder.experiment)
    except InputError as error:
        object_to_edit(folder, str(error), to_train)
        return settings
    # Both through the same reader, since a path may resolve differently on this machine.
    before = _flat(experiment.revealed(experiment.loads(experiment.dumps(settings), folder.record), folder.path))
    after = _flat(edited)
    changed = [key for key in before | after if repr(before.get(key)) != repr(after.get(key))]
    changed = [key for key in changed if before.get(key) != after.get(key) and key not in _FREE_TO_EDIT]
    if changed:
        object_to_edit(folder, "; ".join(f"{key} was {before.get(key, 'not set')}" for key in changed), to_train)
    return dataclasses.replace(settings, **{key: getattr(edited, key) for key in _FREE_TO_EDIT})


def _flat(settings: Experiment) -> dict[str, Any]:
    table = dataclasses.asdict(settings)
    tables = {name: table.pop(name) for name in ("config", "env_options", "grid")}
    tables |= {f"methods.{name}": dict(dotted(method)) for name, method in table.pop("methods").items()}
    del table["format"]
    return table | {f"{name}.{key}": value for name, entries in tables.items() for key, value in entries.items()}
