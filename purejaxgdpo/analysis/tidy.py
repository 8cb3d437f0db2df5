"""Run folders as tidy tables, for plots and statistics of your own."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from purejaxgdpo.analysis import results
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.settings import dotted
from purejaxgdpo.runner.storage import stored_settings
from purejaxgdpo.runner.storage.folder import Folder, figures
from purejaxgdpo.runner.storage.schema import Result, RunEntry

__all__ = ["Results", "load_results"]

Paths = str | PathLike | Iterable[str | PathLike]


class Results(NamedTuple):
    """Each table starts with folder, algorithm, env, run, seed, and a column for the method and for each setting."""

    final: pd.DataFrame  # A row for each run that has ended.
    curves: pd.DataFrame  # A row for each run and logged update.
    evaluations: pd.DataFrame  # A row for each run and evaluation.


def load_results(folders: Paths, greedy: bool = False, checkpoint: str | float = "last") -> Results:
    """The results of one run folder or many, finished or not, under the names of metrics.csv.

    `greedy` adds rows to `final` whose `actions` are greedy. That, and a `checkpoint` of "best" or of a number of
    steps, plays the policies again. Otherwise only the tables are read, and none of a folder's code is run.
    """
    paths = [folders] if isinstance(folders, str | PathLike) else list(folders)
    if not paths:
        raise InputError("Give at least one run folder.")
    parts = [_load(Folder(Path(path).expanduser()), greedy, checkpoint) for path in dict.fromkeys(paths)]
    settings = pd.concat([part[0] for part in parts], ignore_index=True)
    settings = settings.astype(dict.fromkeys(settings.select_dtypes(exclude=["number", "bool"]), "category"))

    def joined(place: int) -> pd.DataFrame:
        table = pd.concat([part[place] for part in parts], ignore_index=True).drop(columns="seed", errors="ignore")
        table = table.rename(columns={x: f"logged/{x}" for x in table if x in settings and x not in ("folder", "run")})
        return settings.merge(table.astype({"folder": settings["folder"].dtype, "run": int}), on=["folder", "run"])

    return Results(*map(joined, (1, 2, 3)))


def final_rows(runs: Iterable[Result], actions: str) -> list[dict[str, Any]]:
    """From entries as in summary.json."""
    return [
        {"run": run["id"], "seed": run["seed"], "actions": actions, "status": run["status"]}
        | {"env_steps": run["env_steps"], **figures(run), "invalid_episodes": run["invalid_episodes"]}
        | {f"met/{name}": target["met"] for name, target in run["targets"].items()}
        for run in runs
    ]


def _load(folder: Folder, greedy: bool, checkpoint: str | float) -> list[pd.DataFrame]:
    record = folder.read_record()
    experiment = stored_settings.read(folder, record)

    def settings(run: RunEntry) -> dict[str, Any]:
        own = experiment.of_method(run.get("method"))
        base = {**own.config, "env_options": own.env_options} | ({"method": run["method"]} if "method" in run else {})
        base = {key: x for key, x in base.items() if key not in run["grid"]}
        flat = {key: _hashable(x) for key, x in dotted(base | run["grid"]) if x != {}}
        return {"algorithm": own.algorithm, "env": record["env"], "run": run["id"], "seed": run["seed"], **flat}

    final = final_rows(results.final_runs(folder, False, checkpoint) or (), "sampled")
    final += final_rows(results.final_runs(folder, True, checkpoint) or (), "greedy") if greedy else []
    tables = [pd.DataFrame(map(settings, record["runs"])), pd.DataFrame(final or {"run": []})]
    tables += [_whole(path) for path in (folder.metrics, folder.evaluations)]
    return [pd.concat([pd.Series(str(folder.path), x.index, str, "folder"), x], axis=1) for x in tables]


def _whole(path: Path) -> pd.DataFrame:
    with results.readable(path, "Move it away to load the rest."):
        pieces = list(results.pieces(path))
    empty = pd.DataFrame(columns=["run", "update", "env_steps"])
    return (pd.concat(pieces) if pieces else empty).astype(dict.fromkeys(empty, "int64"))


def _hashable(value: object) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value
