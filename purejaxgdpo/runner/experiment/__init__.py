"""Experiment files: what to train, read from and written to TOML."""

import dataclasses
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import tomli_w

from purejaxgdpo.core.errors import InputError, match_keys, plain
from purejaxgdpo.core.settings import (
    Count,
    NonNegative,
    Positive,
    Range,
    coerce,
    coerced,
    dotted,
    field_types,
    refuse_decimal_commas,
)
from purejaxgdpo.legged import is_model
from purejaxgdpo.runner.storage.migration import records as migration
from purejaxgdpo.user_code import aliases, env_names

MAX_RUNS = 100_000
NULL = "<null>"  # TOML has no null of its own.
Episodes = Annotated[int, Range(1, 100_000)]
Seed = Annotated[int, Range(0, 2**32 - 1)]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to run, whatever the algorithm."""

    preset: bool = True  # Start from the task's tuned settings, if it has any.
    preset_size: Literal["cpu", "accelerator"] | None = None  # Of a robot's preset. None: that of this device.
    eval_episodes: Episodes = 64  # Whole episodes in an evaluation.
    evaluations: Count = 1  # Evenly spaced; the last is the final one. With several, each run's best policy is kept.
    keep_policies: bool = False  # Keep the policy of every evaluation.
    log_every: Count = 1  # Write every n-th update to metrics.csv.
    checkpoint_seconds: NonNegative = 60.0  # Time between checkpoints.
    devices_per_run: Count | None = None  # Split each run's environments over this many devices. None: if it pays.
    max_memory_gb: Positive | None = None  # Train in waves to stay under this. None: most of what is free.
    init_from: str | None = None  # A run folder whose weights to start from.
    reference_from: str | None = None  # A run folder whose policy is the frozen reference of the KL penalty.
    from_run: Annotated[int, Range(0, MAX_RUNS)] = 0  # Which run of that folder, or of a teacher's.
    from_checkpoint: str = "last"  # Which of its policies: last, best, or that from this many steps.
    tensorboard: bool = False  # Log to TensorBoard, in the run folder.
    wandb: bool = False  # Log to Weights & Biases.
    wandb_project: str = "purejaxgdpo"  # The project to log to.


class Method(TypedDict):
    algorithm: str
    config: dict[str, Any]
    env_options: dict[str, Any]
    grid: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Experiment(Settings):
    algorithm: str
    env: str
    seeds: tuple[Seed, ...] = (0,)
    env_options: Mapping[str, Any] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    grid: Mapping[str, Any] = field(default_factory=dict)
    names: Mapping[str, Any] = field(default_factory=dict)  # For a key of the grid, what to call each of its values.
    methods: Mapping[str, Method] = field(default_factory=dict)  # The arms of a comparison.
    format: Count | None = None  # Only a file that a run has written names one.

    @property
    def method_names(self) -> list[str | None]:
        """An experiment without [methods] has the one method None."""
        return list(self.methods) if self.methods else [None]

    def of_method(self, name: str | None) -> "Experiment":
        """One method as an experiment of its own. Its settings replace the file's, in the file's grid too."""
        if name is None:
            return self
        own = self.methods[name]
        fixed = [*own["config"], *(f"env_options.{key}" for key in own["env_options"])]
        grid = _without(dict(dotted(self.grid)), [*fixed, *own["grid"]]) | own["grid"]
        return dataclasses.replace(
            self,
            algorithm=own["algorithm"],
            config=_without(self.config, own["config"]) | own["config"],
            env_options=_without(self.env_options, own["env_options"]) | own["env_options"],
            grid=grid,
            names={key: words for key, words in dotted(self.names) if plain(key) in map(plain, grid)},
            methods={},
        )


def _without(table: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Without these keys in any spelling, or entries of them."""
    gone = set(map(plain, names))
    return {key: x for key, x in table.items() if not gone & {plain(key), plain(key.partition(".")[0])}}


def from_table(table: Mapping[str, Any], base: Path) -> Experiment:
    """Check an experiment as typed. Its paths are taken relative to `base`."""
    table = replaced(migration.experiment(table), NULL, None)
    if coerce(Count, table.get("format", 1), "format") > migration.FORMAT:
        raise InputError(f"The experiment is from a later release. This one reads formats up to {migration.FORMAT}.")
    teacher = {"teacher": table.pop("teacher")} if "teacher" in table else {}  # It may stand beside init_from.
    table = match_keys(table, field_types(Experiment), "experiment key")
    table |= {key: str(table[key]) for key in table.keys() & {"from_checkpoint"}}  # It may be a number.
    methods = _methods(table.pop("methods", {}), table.get("algorithm"), base)
    if methods:
        table.setdefault("algorithm", next(iter(methods.values()))["algorithm"])
    if missing := [key for key in ("algorithm", "env") if key not in table]:
        raise InputError(f"The experiment needs {' and '.join(missing)}, above its first [table].")
    experiment = coerced(Experiment(**{**table, "seeds": _seeds(table.get("seeds", 1))}))
    if experiment.keep_policies and experiment.evaluations == 1:
        raise InputError("keep_policies keeps the policy of each evaluation, so set evaluations above 1 too.")
    paths: dict[str, Any] = {
        key: getattr(experiment, key) for key in ("init_from", "reference_from") if getattr(experiment, key)
    }
    paths = {key: str(_absolute(path, base)) for key, path in paths.items()}
    paths["algorithm"] = _located_algorithm(experiment.algorithm, base)
    if ":" in experiment.env or is_model(experiment.env):
        paths["env"] = env_names.located(experiment.env, base)
    tables = {
        "config": {**experiment.config, **teacher},
        "env_options": experiment.env_options,
        "grid": experiment.grid,
    }
    return dataclasses.replace(experiment, **paths, **_with_folders(tables, base), methods=methods)


def _methods(typed: object, usual_algorithm: object, base: Path) -> dict[str, Method]:
    """An algorithm's setting may stand directly under [methods.NAME], or in its table `config`."""
    if not isinstance(typed, Mapping) or not all(isinstance(x, Mapping) for x in typed.values()):
        raise InputError("methods must hold a table for each method, which begins with a line such as [methods.ppo].")
    methods: dict[str, Method] = {}
    for name, table in typed.items():
        parts = {plain(key): x for key, x in table.items() if plain(key) in Method.__annotations__}
        direct = {key: x for key, x in table.items() if plain(key) not in parts}
        if shared := [key for key in direct if plain(key) in field_types(Experiment)]:
            raise InputError(f"methods.{name}.{shared[0]}: all methods share that. Put it above the first [table].")
        if not (algorithm := parts.pop("algorithm", usual_algorithm)):
            raise InputError(f"methods.{name} needs an algorithm, since the file names none for all.")
        if not name.strip():
            raise InputError("Each method needs a name, as in [methods.ppo].")
        tables = {key: coerce(Mapping[str, Any], x, f"methods.{name}.{key}") for key, x in parts.items()}
        if twice := [key for key in direct if plain(key) in map(plain, tables.get("config", {}))]:
            raise InputError(f"methods.{name} gives {twice[0]} twice.")
        methods[name] = Method(
            algorithm=_located_algorithm(coerce(str, algorithm, f"methods.{name}.algorithm"), base),
            config=_with_folders(tables.get("config", {}) | direct, base),
            env_options=_with_folders(tables.get("env_options", {}), base),
            grid=dict(dotted(_with_folders(tables.get("grid", {}), base))),
        )
    return methods


def _located_algorithm(name: str, base: Path) -> str:
    return str(_absolute(name, base)) if name.endswith(".py") else name


def _with_folders(value: Any, base: Path, key: str = "") -> Any:
    """With whole paths for the settings that name a folder or a clip."""
    if isinstance(value, Mapping):
        return {name: _with_folders(x, base, plain(str(name)).rpartition(".")[2]) for name, x in value.items()}
    if key not in ("teacher", "menagerie", "motion"):
        return value
    if isinstance(value, list):
        return [_with_folders(x, base, key) for x in value]
    if not (value and isinstance(value, str)):
        return value
    is_there = Path.is_file if key == "motion" else Path.is_dir
    return str(_absolute(value, base)) if is_there(_absolute(value, base)) else value


def _absolute(path: str, base: Path) -> Path:
    return (base / Path(path).expanduser()).resolve()


def _seeds(seeds: Any) -> tuple[int, ...]:
    if not isinstance(seeds, list | tuple):
        return tuple(range(coerce(Annotated[int, Range(1, MAX_RUNS)], seeds, "seeds")))
    seeds = coerce(tuple[Seed, ...], seeds, "seeds")
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError(f"seeds must be a count, or a list of different seeds, not {list(seeds)}.")
    return seeds


def read(path: Path) -> Experiment:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from error
    refuse_decimal_commas(text, str(path))
    return revealed(loads(text, path), path.parent)


def revealed(experiment: Experiment, folder: Path) -> Experiment:
    """A run folder's experiment with the real paths for its aliases, or else with those of the `folder`'s copies."""
    return Experiment(**aliases.reveal(vars(experiment), folder.absolute() / "sources"))


def loads(text: str, path: Path) -> Experiment:
    try:
        return from_table(tomllib.loads(text), path.parent)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}{_explain(error, text)}") from error


def _explain(error: Exception, text: str) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    hints = {
        "\u00a0": "It holds a no-break space, as text pasted from a page does. Retype the spaces.",
        "```": "Delete the Markdown fences around the text.",
        r"\d,\d": "Write decimals with a point, not a comma: 0.5.",
        "[\u201c\u201d\u2018\u2019]": 'Use straight quotes: "text".',
        r"\\": "Write paths with / between folders.",
        r"\b(True|False)\b": "Write true and false in lower case.",
        r"[^\d]\.\d|\d\.(?!\d)": "A decimal needs a digit on each side of its point: 0.5, 1.0.",
        r"=\s*[A-Za-z]": 'Text needs quotes: "text".',
    }
    return f"\n    {line.strip()}\n" + next((hint for pattern, hint in hints.items() if re.search(pattern, line)), "")


def dumps(experiment: Experiment) -> str:
    table = {key: value for key, value in dataclasses.asdict(experiment).items() if value is not None}
    table = {key: value for key, value in table.items() if key not in ("names", "methods") or value}
    first = {"algorithm": experiment.algorithm, "env": experiment.env, "format": migration.FORMAT}
    return tomli_w.dumps(replaced(first | table | first, None, NULL))


def replaced(value: Any, old: str | None, new: Any) -> Any:
    """`value` with `new` wherever its tables and lists held `old`."""
    if isinstance(value, Mapping):
        return {key: replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replaced(item, old, new) for item in value]
    return new if isinstance(value, str | None) and value == old else value
