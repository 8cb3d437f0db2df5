"""Run folders as methods to compare. A method is one setting of the grid, with all of its seeds."""

import contextlib
import functools
import io
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from purejaxgdpo.analysis import labels, spreadsheets
from purejaxgdpo.core.errors import InputError, plain
from purejaxgdpo.core.settings import Point, Target, dotted
from purejaxgdpo.legged import is_model
from purejaxgdpo.runner.storage import stored_settings
from purejaxgdpo.runner.storage.folder import Folder, figures
from purejaxgdpo.runner.storage.schema import Program, Record, Result, RunEntry
from purejaxgdpo.user_code import aliases

_BINS = 100
_LINES_AT_ONCE = 5_000
_OF_EPISODES = ("return", "episode_length", "fall_rate", "goal_rate", "rewards", "per_step", "metrics")


@dataclass
class Method:
    sweep: str  # What its run folder, or its method of that folder, is called.
    label: str
    env: str
    grid: Point
    config: Point  # With the grid's values.
    program: Program  # Its entry in run.json.
    runs: list[int]
    curves: pd.DataFrame  # Indexed by (run, env_steps): each metric's mean over a stretch of updates.
    final: pd.DataFrame  # Indexed by run: `return` and `rewards/TERM`. Diverged runs are left out.
    finished: bool  # Otherwise `final` holds the latest training episodes, not an evaluation.
    diverged: int
    measured: pd.DataFrame  # As `final`: `episode_length`, `fall_rate`, `metrics/NAME` and `per_step/TERM`.
    invalid: pd.DataFrame  # Indexed by run: how many episodes of the evaluation `went_nan`, and how many `ended`.
    targets: dict[str, list[Target]]  # By limited quantity: each run's entry in summary.json.
    fine_tuned: bool  # It began with another run's weights.
    entries: Sequence[Result] = ()  # Its runs' in summary.json, once it has finished.
    folder: Folder | None = None
    env_options: Mapping[str, Any] = field(default_factory=dict)  # Without the grid's.
    seeds: Mapping[int, int] = field(default_factory=dict)  # By run, where they are known.
    stands_beside: "Method | None" = None  # Set for what is no training's own result, such as another library's.

    def beside(self, sweep: str, label: str) -> "Method":
        """Another row for the same task, with no curves, limits or lost episodes yet."""
        nothing: Any = {"curves": self.curves.iloc[:0, :0], "invalid": self.invalid.iloc[:0], "targets": {}}
        nothing |= {"entries": (), "seeds": {}}
        return replace(self, sweep=sweep, label=label, finished=True, diverged=0, stands_beside=self, **nothing)

    @property
    def is_trained(self) -> bool:
        return self.stands_beside is None

    def seed_name(self, run: int) -> str:
        return f"seed {self.seeds[run]}" if run in self.seeds else "one seed"

    @property
    def task(self) -> str:
        """The environment's name, with a user's file shown without its folders."""
        return Path(self.env).name if ":" in self.env or is_model(self.env) else self.env

    @property
    def returns(self) -> list[str]:
        """The metrics for the native return and for each term. A named task's terms lead, and the return is last."""
        terms = [f"rewards/{term}" for term in sorted(self.program["terms"], key=lambda x: x not in self.task_terms)]
        return [*terms, "return"] if self.side_terms else ["return", *terms]

    @property
    def task_terms(self) -> list[str]:
        return list(self.program["task"])

    @property
    def side_terms(self) -> list[str]:
        return [term for term in self.objectives if term not in self.task_terms]

    @property
    def has_automatic_sides(self) -> bool:
        return bool(self.side_terms) and self.config.get("weighting") == "auto"

    @property
    def weights(self) -> dict[str, float]:
        """Each term's, as it was trained on."""
        prefix = "reward_weights."
        own = {key.removeprefix(prefix): x for key, x in self.config.items() if key.startswith(prefix)}
        given = {plain(name): x for name, x in {**self.config.get("reward_weights", {}), **own}.items()}
        return {term: own.get(term, given.get(plain(term), x)) for term, x in self.program["terms"].items()}

    @property
    def task_returns(self) -> pd.Series:
        """Each sound run's, from the final evaluation."""
        return pd.Series({x["id"]: x["task"]["return"] for x in self.entries}, dtype=float).dropna()

    def task_curve(self, table: pd.DataFrame) -> pd.Series:
        """The task's weighted terms, summed, from a table that has the columns `returns`."""
        weights, terms = self.weights, self.task_terms if self.side_terms else self.program["terms"]
        return sum(weights[term] * table[f"rewards/{term}"] for term in terms)

    @property
    def objectives(self) -> dict[str, float]:
        """The terms and their weights, without a remainder that only makes the sum come out."""
        return {term: x for term, x in self.program["terms"].items() if term != self.program["remainder"]}

    @functools.cached_property
    def bounds(self) -> dict[str, dict[str, float]]:
        """Each limited column of `curves`, with its bound on each side. They are known before training ends."""
        found: dict[str, dict[str, float]] = {}
        for key, bound in dotted(self.config) if self.is_trained else ():
            side, _, name = key.partition(".")
            if side in ("at_most", "at_least") and (column := self.limited_column(name)):
                found.setdefault(column, {})[side] = bound
        return found

    def limited_column(self, name: str) -> str | None:
        """The one that a limit of this name is on."""
        columns = [f"metrics/{x}" for x in self.program["metrics"]] + [f"per_step/{x}" for x in self.program["terms"]]
        names = {column.partition("/")[2]: column for column in columns} | {column: column for column in columns}
        return names.get(name) or {plain(x): column for x, column in names.items()}.get(plain(name))

    def unit(self, column: str | None) -> str:
        """Empty unless it is a metric that has one."""
        kind, _, name = (column or "").partition("/")
        return self.program["metrics"].get(name) or "" if kind == "metrics" else ""

    def title(self, name: str) -> str:
        """A column of `curves` in words, with its unit."""
        kind, _, rest = name.partition("/")
        if kind == "metrics" and (unit := self.program["metrics"].get(rest)):
            return f"{rest} ({unit})"
        if kind == "metrics" and rest in self.program["terms"]:
            return f"{rest} (metric)"
        if kind == "groups":
            return "{2} of {0}".format(*rest.rpartition("/"))
        falls = "falls" if "goal_rate" in self.curves or self.curves.empty else "falls or goals"
        words = {"episode_length": "episode length", "fall_rate": falls, "goal_rate": "goals"}
        words["per_step"] = f"{rest} per step"
        return words.get(kind, rest or name)


def load(
    paths: Sequence[Path] | Mapping[Path, str | None], checkpoint: str = "last", greedy: bool = False
) -> list[Method]:
    """Finished or not. A folder that is given no name is called by its algorithm, if that tells it from the others."""
    given = {path.resolve(): paths[path] if isinstance(paths, Mapping) else None for path in paths}
    records, names = [Folder(path).read_record() for path in given], labels.folder_names(given)
    kinds = Counter((Path(record["algorithm"]).stem, aliases.reveal(record["env"])) for record in records)
    methods: list[Method] = []
    for folder, record in zip(map(Folder, given), records, strict=True):
        name = Path(record["algorithm"]).stem
        if given[folder.path] or kinds[name, aliases.reveal(record["env"])] > 1 or name in given.values():
            name = names[folder.path]
        if "method" in record["runs"][0]:  # Its methods have names of their own.
            name = names[folder.path] if given[folder.path] or len(given) > 1 else ""
        methods += _methods(folder, record, name, final_runs(folder, False, checkpoint))
        for x in _methods(folder, record, name, final_runs(folder, True, checkpoint)) if greedy else ():
            extra = x.beside(f"{x.sweep} (greedy)", x.label.replace(x.sweep, f"{x.sweep} (greedy)", 1))
            extra = replace(extra, diverged=x.diverged, invalid=x.invalid, targets=x.targets, entries=x.entries)
            methods.append(replace(extra, seeds=x.seeds))
    return methods


def final_runs(folder: Folder, greedy: bool, checkpoint: str | float) -> list[Result] | None:
    """Those of summary.json, or None before the end. For other actions or policies they are played again."""
    if greedy or checkpoint != "last":
        from purejaxgdpo.runner.evaluation import trained  # Late, since reading tables needs no JAX.

        return trained.evaluate(folder, greedy=greedy, checkpoint=checkpoint)
    with readable(folder.summary, _rewrite_hint(folder)):
        return folder.read_summary()["runs"] if folder.summary.exists() else None


def _rewrite_hint(folder: Folder) -> str:
    return f"`{folder.resume_command}` writes it again."


def _methods(folder: Folder, record: Record, name: str, summary: list[Result] | None) -> Iterator[Method]:
    with readable(folder.metrics, "Move it away to see the final results alone."):
        curves = _binned(folder, record)
    experiment = stored_settings.read(folder, record)
    if summary and not folder.summary.exists() and len(summary) < len(record["runs"]):
        raise InputError(f"Some runs of {folder.path} have no policy yet, so they can't be played. Wait, or resume it.")
    with readable(folder.summary, _rewrite_hint(folder)):
        results = _final_results(summary, record, experiment.eval_episodes)
        limited = [run["targets"] for run in summary or ()]
    for (method, grid), members in itertools.groupby(record["runs"], key=lambda run: (run.get("method"), run["grid"])):
        runs, settings, sweep = list(members), experiment.of_method(method), " ".join(filter(None, [name, method]))
        ids, program = [run["id"] for run in runs], record["programs"][runs[0]["program"]]
        own = curves[curves.index.get_level_values("run").isin(ids)]
        unlogged = own.columns[own.isna().all()]
        own = own.drop(columns=[x for x in unlogged if x.partition("/")[0] not in _OF_EPISODES])
        sums = ["return", *(f"rewards/{term}" for term in program["terms"])]
        others = ["episode_length", "fall_rate", *(f"metrics/{name}" for name in program["metrics"])]
        others += [f"per_step/{term}" for term in program["terms"]]
        if finished := len(results) > 0:
            last = results.loc[ids].query("not diverged")
        else:
            last = own.reindex(columns=[*sums, *others]).dropna(subset=sums).groupby("run").last()
        final, measured = last[sums], last.reindex(columns=others).dropna(axis=1, how="all")
        invalid = results.reindex(ids, columns=["went_nan", "ended"]).dropna()
        label = f"{sweep} {labels.point(grid, settings.grid, settings.names)}".rstrip()
        yield Method(
            sweep=sweep,
            label=label,
            env=aliases.reveal(record["env"]),
            grid=grid,
            config={**settings.config, **grid},
            program=program,
            runs=ids,
            curves=own,
            final=final,
            finished=finished,
            diverged=len(ids) - len(final) if finished else 0,
            measured=measured,
            invalid=invalid,
            targets={key: [limited[run][key] for run in ids] for key in limited[ids[0]]} if finished else {},
            fine_tuned=settings.init_from is not None,
            entries=[summary[run] for run in ids] if summary else (),
            folder=folder,
            env_options=settings.env_options,
            seeds={run["id"]: run["seed"] for run in runs},
        )


@contextlib.contextmanager
def readable(path: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({type(error).__name__}: {error}). {remedy}") from error


def _final_results(runs: list[Result] | None, record: Record, episodes: int) -> pd.DataFrame:
    """A row for each run, or none before the end."""
    if runs is None:
        return pd.DataFrame()

    def row(entry: RunEntry) -> dict[str, Any]:
        run, terms = runs[entry["id"]], record["programs"][entry["program"]]["terms"]
        sums = {"return": run["return"], **{f"rewards/{term}": run["rewards"][term] for term in terms}}
        counts = {"went_nan": run["invalid_episodes"], "ended": episodes - run["invalid_episodes"]}
        return {**figures(run), **sums, **counts, "diverged": run["status"] == "diverged"}

    return pd.DataFrame(map(row, record["runs"])).astype(float).astype({"diverged": bool})


def pieces(path: Path) -> Iterator[pd.DataFrame]:
    """A long table a piece at a time, so that memory stays flat. A line that is still being written is left out.

    A spreadsheet may have saved it with semicolons and decimal commas, and pandas with an index column.
    """
    with contextlib.suppress(FileNotFoundError), path.open(encoding="utf-8-sig", newline="") as file:
        separator = spreadsheets.separator_of(file.readline())
        if not {"run", "seed"} <= set(columns := pd.read_csv(path, sep=separator, nrows=0).columns):
            raise ValueError("its first line doesn't name the columns run and seed")
        for _ in range(sum(name.count("\n") for name in columns)):
            file.readline()
        while text := "".join(line for line in itertools.islice(file, _LINES_AT_ONCE) if line.endswith("\n")):
            numbers = io.StringIO(text if separator == "," else text.replace(",", "."))
            piece = pd.read_csv(numbers, sep=separator, names=columns, dtype=float).loc[:, "run":]
            values = piece.to_numpy()
            finite = pd.DataFrame(np.where(np.isinf(values), np.nan, values), columns=piece.columns)
            yield finite.dropna(how="all")


def _binned(folder: Folder, record: Record) -> pd.DataFrame:
    """Episode results are weighted by how many episodes each update finished; other metrics are plain means."""
    programs = pd.DataFrame([record["programs"][run["program"]] for run in record["runs"]])
    bins = min(_BINS, max(10, 100_000 // len(programs)))
    sums, weights = [], []
    for piece in pieces(folder.metrics):
        runs = piece["run"].astype(int)
        updates, steps = (programs[name].to_numpy()[runs] for name in ("updates", "steps_per_update"))
        stretch = -(-updates // bins)
        ends = (np.minimum(np.ceil(piece["update"] / stretch) * stretch, updates) * steps).astype(np.int64)
        values = piece.drop(columns=["run", "seed", "env_steps"])
        # How much a group's normalised deviation jumps from one update to the next, which a mean would hide.
        deviations = np.log(values.filter(regex="(?s)^groups/.*/advantage_std$").clip(lower=0.05))
        values = values.join(deviations.groupby(runs).diff().abs().add_suffix("_jump"))
        values = values.copy()  # Into one block of memory. pandas goes through a parsed table column by column.
        weight = values.notna().astype(float)
        if "episodes" in values:
            is_episodic = [name.partition("/")[0] in _OF_EPISODES for name in values]
            episodes = (values["episodes"] + values.get("invalid_steps", 0)).to_numpy()
            weight *= np.where(is_episodic, episodes[:, None], 1.0)
        by = [runs.rename("run"), ends.rename("env_steps")]
        sums.append((values * weight).groupby(by).sum())
        weights.append(weight.groupby(by).sum())
        if len(sums) > 8:
            sums, weights = [_total(sums)], [_total(weights)]
    if not sums:
        return pd.DataFrame(index=pd.MultiIndex.from_arrays([[], []], names=["run", "env_steps"]))
    return _total(sums) / _total(weights)


def _total(parts: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(parts).groupby(level=["run", "env_steps"]).sum()
