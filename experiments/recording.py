"""Training an experiment, and keeping its results in results.csv and setup.csv of its folder."""

import importlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pandas as pd
import provenance
import tomli_w

from purejaxgdpo.runner.storage.folder import Folder, figures

METRICS = ("tracking_error", "speed", "power", "delivered", "turning_error", "foot_clearance", "joint_error")

WAITED = "seconds.txt"  # In a run folder that was trained in one go: the time from the launch to the exit.


class Entry(NamedTuple):
    file: Path  # The experiment file.
    home: Path  # The folder that keeps its results.


def design(home: Path) -> ModuleType | None:
    """A folder's design.py, which stands for files that would be near copies of each other."""
    return importlib.import_module(f"{home.resolve().name}.design") if (home / "design.py").exists() else None


def entries(path: Path, runs: Path) -> Iterator[Entry]:
    """Those of a file or a folder."""
    if path.is_file():
        yield Entry(path, path.parent)
        return
    yield from (Entry(file, path) for file in sorted(path.glob("*.toml")))
    if designed := design(path):
        for name, table in designed.experiments():
            yield Entry(written(runs / path.resolve().name / f"{name}.toml", table), path)


def written(file: Path, table: Mapping[str, Any]) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(tomli_w.dumps(table), "utf-8")
    return file


def train(file: Path, runs: Path) -> Folder:
    """Other settings or other code get a new run folder."""
    origin = provenance.Provenance(file)
    folder = Folder(runs / f"{file.parent.name}-{file.stem}-{origin.settings}-{origin.code}")
    if not folder.summary.exists():
        words = ["resume", folder.path] if folder.record.exists() else ["sweep", file, "--out", folder.path]
        began = time.monotonic()
        if code := subprocess.run([sys.executable, "-m", "purejaxgdpo", *words]).returncode:
            sys.exit(code)
        if words[0] == "sweep":
            (folder.path / WAITED).write_text(str(round(time.monotonic() - began)))
    return folder


def run_table(summary: Mapping[str, Any]) -> pd.DataFrame:
    """A row for each run. `point` counts the grid's points, and `setting` spells them. A diverged run is blank."""
    rows, points = [], {}
    for run in summary["runs"]:
        values = (f"{key}={value}" for key, value in run["grid"].items() if not isinstance(value, dict))
        point = points.setdefault(json.dumps([run.get("method"), run["grid"]]), len(points))
        row = {"point": point, "setting": " ".join(filter(None, [run.get("method"), *values])), "seed": run["seed"]}
        row |= {name: x for name, x in figures(run).items() if "/" not in name or name.startswith("rewards/")}
        rows.append(row | {f"metrics/{name}": x for name, x in run["metrics"].items() if name in METRICS})
    return pd.DataFrame(rows).rename(columns=lambda name: name.removeprefix("rewards/"))


def setup_table(summary: Mapping[str, Any], record: Mapping[str, Any]) -> pd.DataFrame:
    row = {"env": Path(record["env"]).name, "env_steps": max(run["env_steps"] for run in summary["runs"])}
    return pd.DataFrame([row | {"seconds": round(summary["train_seconds"])} | record["hardware"] | record["versions"]])


def store(table: pd.DataFrame, name: str, path: Path) -> None:
    """Replace one experiment's rows, and keep the others'."""
    others = (
        [pd.read_csv(path, dtype={"settings": str, "code": str}).query("experiment != @name")] if path.exists() else []
    )
    table = pd.concat([*others, table.assign(experiment=name)]).set_index("experiment").sort_index(kind="stable")
    floats = table.select_dtypes("float").columns
    table[floats] = table[floats].map(lambda x: f"{x:.5g}", na_action="ignore")
    table.dropna(axis=1, how="all").to_csv(path, lineterminator="\n")


def is_current(entry: Entry) -> bool:
    setup = entry.home / "setup.csv"
    recorded = pd.read_csv(setup, dtype=str).to_dict("records") if setup.exists() else []
    rows = [row for row in recorded if row["experiment"] == entry.file.stem]
    return any(provenance.Provenance(entry.file).matches(row) for row in rows)


def results(entry: Entry, folder: Folder) -> pd.DataFrame:
    table = run_table(folder.read_summary())
    more_columns = getattr(design(entry.home), "more_columns", None)
    return table.join(more_columns(entry.file.stem, folder)) if more_columns else table


def record(entry: Entry, runs: Path) -> None:
    folder = train(entry.file, runs)
    summary = folder.read_summary()
    store(results(entry, folder), entry.file.stem, entry.home / "results.csv")
    setup = setup_table(summary, folder.read_record()).assign(**provenance.Provenance(entry.file).columns())
    store(setup, entry.file.stem, entry.home / "setup.csv")
