"""Another library's results, from a CSV file, as methods to compare with ours."""

import dataclasses
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from purejaxgdpo.analysis import spreadsheets
from purejaxgdpo.analysis.results import Method
from purejaxgdpo.core.errors import InputError, match

_SYNONYMS = {
    "method": ("algorithm", "library"),
    "env": ("task", "environment"),
    "seed": ("run",),
    "env_steps": ("step", "steps", "num_steps", "timesteps", "total_steps", "global_step"),
    "return": ("reward", "score", "episode_return", "episode_reward", "eval/episode_reward"),
}
# Rows that people add below the seeds. Only where no seed has a number must they be told by name.
_SUMMARY = (
    r"(grand )?(totals?|sum|mean|average|avg|median|min(imum)?|max(imum)?|sd|sem|st(d|andard)\W*(dev|err)?\w*)\W*"
)


def read(path: Path, ours: Sequence[Method]) -> Iterator[Method]:
    """A row for each seed, or for each seed and step. A seed's last row is its final result."""
    cells, separator = spreadsheets.read(path)
    cells = _named(cells, ours, path)
    cells = cells.drop(_no_results(cells, path))
    keys = cells.reindex(columns=["method", "env", "seed"], fill_value="").replace("", None).ffill().fillna("")
    values = spreadsheets.numbers(cells.drop(columns=list(keys), errors="ignore"), separator, path, ["env_steps"])
    values["is_blank"] = (cells["return"] == "") & values.drop(columns="env_steps", errors="ignore").notna().any(axis=1)
    tasks = {method.task: method for method in ours}
    if "env" not in cells and len(tasks) > 1:
        raise InputError(f"The folders have several tasks, so {path} needs a column env: {', '.join(tasks)}.")
    for (name, env), rows in keys.groupby(["method", "env"], sort=False):
        known = {task.rpartition("/")[2]: method for task, method in tasks.items()}
        like = known[match(env.rpartition("/")[2], known, f"env in {path}:")] if env else ours[0]
        seeds = rows["seed"] if "seed" in cells or "env_steps" in cells else rows.index.to_series()
        label = name or path.stem
        label += " (baseline)" * any(label == method.sweep for method in ours)
        yield _method(label, like, values.loc[rows.index].assign(run=seeds.factorize()[0]), path)


def _no_results(cells: pd.DataFrame, path: Path) -> list[int]:
    """The lines that people add around their seeds, such as a mean or the units. A seed is known by its number."""
    method, seed = (cells.get(name, pd.Series("", cells.index)) for name in ("method", "seed"))
    is_other = method.str.fullmatch(_SUMMARY, case=False) | ~cells.map(lambda x: bool(re.search(r"\d", x))).any(axis=1)
    if (seed != "").any():  # An empty cell repeats the one above, but a new method must begin with a seed.
        numbered = (seed.str.fullmatch(pattern) for pattern in (r"\d+([.,]0+)?", r".*\d.*"))
        is_seed = next((x for x in numbered if x.any()), (seed != "") & ~seed.str.fullmatch(_SUMMARY, case=False))
        is_new_method = (method != "") & (method != method.mask(method == "").ffill().shift())
        is_other = ~is_seed & ((seed != "") | is_other | is_new_method)
    if is_other.any():
        named = ", ".join(f"{line} ({name})" for line, name in seed.mask(seed == "", method)[is_other].items())
        warnings.warn(f"{path}: these lines are no seeds, so are left out: {named}.", stacklevel=2)
    return list(cells.index[is_other])


def _named(cells: pd.DataFrame, ours: Sequence[Method], path: Path) -> pd.DataFrame:
    """With the columns' names as in metrics.csv. A term's name alone means its sum over an episode."""

    def loose(name: str) -> str:
        return re.sub(r"[\s_-]+", "_", name.casefold())

    columns = [name for method in ours for name in (*method.measured, *method.returns) if "per_step/" not in name]
    known = {loose(name.rpartition("/")[2]): name for name in columns}
    known |= {loose(title): name for method in ours for name in method.measured for title in (name, method.title(name))}
    known |= {loose(name): name for name in (*columns, *_SYNONYMS)}
    names = {typed: known[loose(typed)] for typed in cells if loose(typed) in known}
    for name, others in _SYNONYMS.items():  # A term may have such a name, and then its column holds numbers.
        free = (x for x in cells if x not in names or name == "return" or cells[x].str.match(r"[A-Za-z]{2}").all())
        if name not in names.values() and (typed := next((x for x in free if loose(x) in others), None)):
            names[typed] = name
    if "return" not in names.values():
        raise InputError(f"{path} needs a column called return. It has: {', '.join(cells)}.")
    if len(set(names.values())) < len(names):
        raise InputError(f"{path} has two columns for {max(names.values(), key=list(names.values()).count)}.")
    if unknown := [typed for typed in cells if typed not in names]:
        warnings.warn(f"{path}: no term or metric is called {', '.join(unknown)}, so that is left out.", stacklevel=2)
    return cells[list(names)].rename(columns=names)


def _method(label: str, like: Method, rows: pd.DataFrame, path: Path) -> Method:
    curves = like.curves.iloc[:0, :0]
    if "env_steps" in rows:
        rows = rows.dropna(subset="env_steps").astype({"env_steps": int}).sort_values("env_steps")
    if (twice := rows.duplicated([key for key in ("run", "env_steps") if key in rows])).any():
        raise InputError(
            f"{path}, line {twice.idxmax()}, repeats a seed and a step. Give it a seed or method of its own."
        )
    last = rows.groupby("run").tail(1)
    if last["is_blank"].any():
        line = last["is_blank"].idxmax()
        raise InputError(
            f"{path}, line {line}, ends a seed but has no return. Fill it in, write NaN, or delete the line."
        )
    if lost := ", ".join(map(str, last.index[last["return"].isna()])):
        warnings.warn(f"{path}: a seed that ends with no return is left out, as on line {lost}.", stacklevel=2)
    last = (
        last.dropna(subset="return")
        .drop(columns=["env_steps", "is_blank"], errors="ignore")
        .set_index("run")
        .sort_index()
    )
    if last.empty:
        raise InputError(f"{path}, line {rows.index.max()}: no seed of {label} ends with a return.")
    if "env_steps" in rows:
        curves = _at_shared_steps(rows[rows["run"].isin(last.index)].drop(columns="is_blank"))
    return dataclasses.replace(
        like.beside(label, label),
        grid={},
        runs=list(last.index),
        curves=curves,
        final=last[[name for name in like.returns if name in last]],
        measured=last[[name for name in last if name not in like.returns]],
    )


def _at_shared_steps(rows: pd.DataFrame) -> pd.DataFrame:
    """Each seed is interpolated to the others' steps, where all have values. Or a mean would jump between seeds."""
    wide = rows.pivot(index="env_steps", columns="run").interpolate("index", limit_area="inside")
    is_shared = wide.notna().T.groupby(level=0).transform("all").T
    wide = wide.where(is_shared) if is_shared["return"].all(axis=1).sum() > 1 else wide
    return wide.stack("run", future_stack=True).dropna(how="all").swaplevel().sort_index()
