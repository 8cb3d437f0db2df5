"""The run.json, experiment files and results of earlier formats, brought up to date as plain data."""

import hashlib
import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

FORMAT = 4

# The start of the SHA-256 of each algorithm file that those formats' releases shipped.
_SHIPPED = {
    "gdpo": "078d7612bd 8352af63b5 aa230ced31 acaddc1ac6 c4623512d4 d174330fe4 d2e6e4372e "
    "481b4a31bd 64a2695c22 6794950e9b 6f5f7b1e2a 8205097fcd efd333cfa2 fe28c1db08 7b1d4ea38b",
    "gdpo-front": "38f83c44ea 627dd4f6f7 7c13d179a4 ef86961c59 21f1d73553 343549ba3f 550e9873f1 988f97b936",
    "ppo": "11d5a59811 1914268c68 299a58f901 59c7fcaa16 daf71e5425 f3e5c34758 "
    "411f6e6e76 69920c9c88 9b632c58ed d26f6a83ee",
    "a2c": "1bf9d34bc0 5cae218431 a9fc77f72d ece60deda2",
    "reinforce": "2c47eebc01 5fa889ce9e 8d3891839c e7da4d30f4",
    "grpo": "616aa36aab 6cc54d02e1 736e4d8511 d6865f18ee d9be1fe997",
}
_ALWAYS_WRITTEN = {"preset", "log_every", "from_run", "wandb_project"}
_OPTIONAL_IN_FORMAT_1 = ("warmup_steps", "primary", "drift_ratio")


def record(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    new = _as_format_3(stored, folder) if stored["format"] < 3 else dict(stored)
    for reading in filter(None, (program["reading"] for program in new["programs"])):
        for unread in ("as_format_1", "as_is"):
            reading.pop(unread, None)
    if stored["format"] == FORMAT:
        return new
    return new | {"format": FORMAT, "built_in": new["built_in"] or _built_in(new, folder), "before_format_4": True}


def _as_format_3(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    new: dict[str, Any] = {"x64": False, **stored} | {"migrated_from": stored["format"]}
    if stored["format"] == 1:
        loose = {stored["algorithm"]: "algorithm.py", stored["env"].rpartition(":")[0]: "environment.py"}
        new["sources"] = {"files": {}, "projects": {}, "loose": loose}
        new["experiment"] = _format_1_experiment(stored, folder).split("\n")
    new["built_in"] = _built_in(new, folder)
    config = tomllib.loads("\n".join(new["experiment"]))["config"]
    grids = {run["program"]: run["grid"] for run in stored["runs"]}
    new["programs"] = [
        _program(program, {**config, **grids[number]}, new["built_in"])
        for number, program in enumerate(new["programs"])
    ]
    return new


def _format_1_experiment(stored: Mapping[str, Any], folder: Path) -> str:
    """Only experiment.toml held it. What run.json can tell is put back, so that an edit of that is still noticed."""
    table, runs = tomllib.loads((folder / "experiment.toml").read_text("utf-8-sig")), stored["runs"]
    table["seeds"] = list(dict.fromkeys(run["seed"] for run in runs))
    columns = {key: dict.fromkeys(json.dumps(run["grid"][key]) for run in runs) for key in runs[0]["grid"]}
    table["grid"] = {key: [json.loads(x.replace("null", '"none"')) for x in texts] for key, texts in columns.items()}
    updates, batch = (stored["programs"][0][key] for key in ("updates", "steps_per_update"))
    if "total_steps" not in columns and table["config"]["total_steps"] // batch != updates:
        table["config"]["total_steps"] = updates * batch
    return tomli_w.dumps(table)


def _built_in(record: Mapping[str, Any], folder: Path) -> str | None:
    """Which algorithm of today goes on with the run. A user's copy that was never edited counts as its original."""
    if not record["algorithm"].endswith(".py"):
        return record["algorithm"]
    copies = folder / "algorithm.py", folder.joinpath("sources", *Path(record["algorithm"]).parts[1:])
    digests = [hashlib.sha256(copy.read_bytes()).hexdigest()[:10] for copy in copies if copy.is_file()]
    return next((name for name, known in _SHIPPED.items() if set(digests) & set(known.split())), None)


def _program(program: dict[str, Any], config: Mapping[str, Any], built_in: str | None) -> dict[str, Any]:
    usual: Any = {"objectives": [], "metrics": {}, "remainder": None, "robot": False, "kernel": False, "warp": False}
    new = usual | {"environment": None, "reading": None, "as_is": "reading" not in program} | program
    new["passes_on_conditions"] = True
    new.setdefault("task", [term for term in program["terms"] if term != new["remainder"]])
    new["policy"] = {"actor": _usual_actor(config)} if built_in else None
    if described := new["environment"]:
        new["environment"] = {"task": ["*"], "categories": {}, "remainder": None, "metrics": []} | described
    return new


def _usual_actor(config: Mapping[str, Any]) -> dict[str, Any]:
    usual = {"encoder": "none", "memory": "none", "memory_size": 0, "state_dependent_std": False}
    return usual | {
        name: config[name] for name in (*usual, "hidden_sizes", "activation", "squash_actions") if name in config
    }


def experiment(table: Mapping[str, Any]) -> Mapping[str, Any]:
    """A run folder's experiment.toml, which names no `format` and every setting, keeps the objective that it had."""
    if "format" in table or not table.keys() >= _ALWAYS_WRITTEN or "matmul_precision" not in table.get("config", ()):
        return table
    return {**table, "format": 2, "config": objective(table["algorithm"], table["config"])}


def objective(algorithm: str | None, config: Mapping[str, Any]) -> dict[str, Any]:
    """`auto` trained on the reward as written, and a conditioned term fell to 0."""
    new = dict(config) | {name: None for name in _OPTIONAL_IN_FORMAT_1 if config.get(name) == "none"}
    if algorithm == "gdpo":
        new.setdefault("task", ["*"])
    if algorithm in ("grpo", "gdpo-rollout"):
        new["condition_floors"] = dict.fromkeys(config["conditions"], 0.0) | config.get("condition_floors", {})
    return new


def env_options(record: Mapping[str, Any], options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 wrote None as "none", which is taken back unless the default is text. An earlier ant keeps its start."""
    if record.get("before_format_4") and record["env"] == "task/ant-velocity":
        options = {"start_height": 0.55, **options}
    lost = record.get("migrated_from") == 1
    return {
        name: None if lost and x == "none" and not isinstance(defaults.get(name), str) else x
        for name, x in options.items()
    }


def result(entry: dict[str, Any]) -> dict[str, Any]:
    """A run's entry in summary.json. What was not measured then is empty."""
    entry = entry | {name: entry.get(name, empty) for name, empty in (("metrics_per_episode", {}), ("events", []))}
    if "time_limit_rate" in entry:
        return entry
    ended, goals = entry.get("fall_rate"), entry.get("goal_rate")  # Its falls held its goals too.
    entry["time_limit_rate"] = None if ended is None else round(1 - ended, 6)
    if ended is not None and goals is not None:
        entry["fall_rate"] = round(ended - goals, 6)
    if "task" in entry:
        return entry
    task = {"terms": list(entry["rewards"]), "return": entry["return"], "peak": {}, "idle": {}}
    unknown = dict.fromkeys(("fall_rate", "goal_rate", "episodes"))
    return {"task": task, "rewards_per_step": {}, "metrics": {}, "targets": {}, **unknown} | entry
