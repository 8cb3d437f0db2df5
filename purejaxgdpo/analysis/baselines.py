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
# The words that mark what people add below their seeds.
_SUMMARY = (
    r"(?i)\b(?:totals?|sum|mean|average|avg|median|min|minimum|max|maximum|sd|sem|std\w*|standard|percentile|ci|iqm)\b"
)
_LEAST_SHARE_OF_STEPS = 0.9  # Of the longest seed's. Seeds log at different steps, so they need not end together.


def read(path: Path, ours: Sequence[Method]) -> Iterator[Method]:
    """A row for each seed, or for each seed and step. A seed's last row is its final result."""
    cells, separator = spreadsheets.read(path, lambda cell: _loose(cell) in ("return", *_SYNONYMS["return"]))
    names = _column_names(cells, ours, path)
    cells, unknown = cells[list(names)].rename(columns=names), cells.drop(columns=list(names))
    if list(unknown.get("number 1", ())) in ([str(n + first) for n in range(len(cells))] for first in (0, 1)):
        unknown = unknown.drop(columns="number 1")  # The numbers that pandas and R give their rows.
    cells = cells.drop(_no_results(cells, path))
    keys = cells.reindex(columns=["method", "env", "seed"], fill_value="").replace("", None).ffill().fillna("")
    values = spreadsheets.numbers(cells.drop(columns=list(keys), errors="ignore"), separator, path, ["env_steps"])
    values["is_blank"] = (cells["return"] == "") & values.drop(columns="env_steps", errors="ignore").notna().any(axis=1)
    _check_spellings(keys["method"], path)
    tasks = {method.task: method for method in ours}
    if "env" not in cells and len(tasks) > 1:
        raise InputError(f"The folders have several tasks, so {path} needs a column env: {', '.join(tasks)}.")
    for (name, env), rows in keys.groupby(["method", "env"], sort=False):
        known = {task.rpartition("/")[2]: method for task, method in tasks.items()}
        like = known[match(env.rpartition("/")[2], known, f"env in {path}:")] if env else ours[0]
        _check_harmless(unknown.loc[rows.index], rows["seed"], path)
        seeds = rows["seed"] if rows["seed"].any() or "env_steps" in cells else rows.index.to_series()
        own = values.loc[rows.index].assign(run=seeds.factorize()[0])
        if "env_steps" in own:
            own = _by_step(own, path, has_seeds=rows["seed"].any())
        label = name or path.stem
        label += " (baseline)" * any(label == method.sweep for method in ours)
        yield _method(label, like, own, path)
    if len(unknown.columns):
        warnings.warn(f"{path}: no term or metric is called {', '.join(unknown)}, so that is left out.", stacklevel=2)


def _loose(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.casefold())


def _column_names(cells: pd.DataFrame, ours: Sequence[Method], path: Path) -> dict[str, str]:
    """For each column that we can place, its name in metrics.csv. A term's name alone means its sum over an episode."""
    columns = [name for method in ours for name in (*method.measured, *method.returns) if "per_step/" not in name]
    known = {_loose(name.rpartition("/")[2]): name for name in columns}
    known |= {_loose(text): name for method in ours for name in method.measured for text in (name, method.title(name))}
    known |= {_loose(name): name for name in (*columns, *_SYNONYMS)}
    names = {typed: known[_loose(typed)] for typed in cells if _loose(typed) in known}
    for name, others in _SYNONYMS.items():  # A term may have such a name, and then its column holds numbers.
        free = (x for x in cells if x not in names or name == "return" or cells[x].str.match(r"[A-Za-z]{2}").all())
        if name not in names.values():
            names |= {typed: name for typed in free if _loose(typed) in others}
    if "return" not in names.values():
        raise InputError(f"{path} needs a column called return. It has: {', '.join(cells)}.")
    for name in names.values():
        if len(alike := [typed for typed in names if names[typed] == name]) > 1:
            raise InputError(f"{path} has two columns for {name}: {' and '.join(alike)}. Call only one of them {name}.")
    return names


def _no_results(cells: pd.DataFrame, path: Path) -> list[int]:
    """The lines that people add around their seeds, such as a mean or the units. A seed is known by its number."""
    method, seed = (cells.get(name, pd.Series("", cells.index)) for name in ("method", "seed"))
    is_other = method.str.fullmatch(_SUMMARY + r"[\w .]*") | ~cells.map(lambda x: bool(re.search(r"\d", x))).any(axis=1)
    if seed.any():
        is_total = is_other & method.str.contains(_SUMMARY) & ~method.duplicated(keep=False)  # It sums the seeds too.
        is_seed = seed.str.contains(r"\d") & ~seed.str.contains(_SUMMARY) & ~is_total
        if not is_seed.any():
            raise InputError(f"{path}: no seed has a number, so they can't be told from other lines. Number them.")
        forms = seed[is_seed].str.replace(r"\d+(?:[.,]0+$)?", "#", regex=True).str.casefold()
        if (is_odd := forms != forms.iloc[0]).any():
            line = is_odd.idxmax()
            raise InputError(
                f"{path}, line {line}: {seed[line]!r} is not named like the seed {seed[is_seed.idxmax()]!r}. "
                "Name all seeds alike, and delete any other line."
            )
        # An empty cell repeats the one above, but a new method must begin with a seed.
        is_new_method = (method != "") & (method != method.mask(method == "").ffill().shift())
        is_other = ~is_seed & ((seed != "") | is_other | is_new_method)
    if is_other.all():
        raise InputError(f"{path} has no line with a seed's result.")
    if is_other.any():
        named = ", ".join(f"{line} ({name})" for line, name in seed.mask(seed == "", method)[is_other].items())
        warnings.warn(f"{path}: these lines are no seeds, so are left out: {named}.", stacklevel=2)
    return list(cells.index[is_other])


def _check_spellings(methods: pd.Series, path: Path) -> None:
    names = methods.drop_duplicates()
    if (again := names.str.normalize("NFKC").str.casefold().str.rstrip(".").duplicated()).any():
        line = again.idxmax()
        raise InputError(f"{path}, line {line}: {names[line]!r} is almost another method's name. Spell them alike.")


def _check_harmless(unknown: pd.DataFrame, seeds: pd.Series, path: Path) -> None:
    """A column that we can't place is left out only if it can't be what tells one method's lines apart."""
    for name, column in unknown.mask(unknown == "").items():
        count, seeds_with_one = column.nunique(), seeds[column.notna()].nunique()
        if count and not seeds.any() and column.nunique(dropna=False) > 1:
            raise InputError(
                f"{path} has no column seed, so its column {name} may be what tells its lines apart. "
                "Call that seed, method or step, or add a column seed."
            )
        if 1 < count < seeds_with_one and column.groupby(seeds).nunique().max() == 1:
            raise InputError(f"{path}: its column {name} sorts the seeds into groups. Call it method, or delete it.")


def _by_step(rows: pd.DataFrame, path: Path, has_seeds: bool) -> pd.DataFrame:
    if (is_odd := ~rows["env_steps"].between(0, 2**53)).any():
        raise InputError(
            f"{path}, line {is_odd.idxmax()}, has no step that can be one. Fill it in, or delete the line."
        )
    if not has_seeds and (goes_back := rows["env_steps"].diff() <= 0).any():
        raise InputError(
            f"{path}, line {goes_back.idxmax()}: the steps don't rise, as one seed's do. Add a column seed."
        )
    return rows.astype({"env_steps": int}).sort_values("env_steps")


def _method(label: str, like: Method, rows: pd.DataFrame, path: Path) -> Method:
    if (twice := rows.duplicated([key for key in ("run", "env_steps") if key in rows])).any():
        raise InputError(
            f"{path}, line {twice.idxmax()}, repeats a seed and a step. Give it a seed or method of its own, "
            "or call the column that has the steps `step`."
        )
    last = rows.groupby("run").tail(1)
    if last["is_blank"].any():
        line = last["is_blank"].idxmax()
        raise InputError(
            f"{path}, line {line}, ends a seed but has no return. Fill it in, write NaN, or delete the line."
        )
    if lost := ", ".join(map(str, last.index[last["return"].isna()])):
        warnings.warn(f"{path}: a seed that ends with no return is left out, as on line {lost}.", stacklevel=2)
    last = last.dropna(subset="return")
    if last.empty:
        raise InputError(f"{path}, line {rows.index.max()}: no seed of {label} ends with a return.")
    curves = like.curves.iloc[:0, :0]
    if "env_steps" in rows:
        ends = last["env_steps"]
        if ends.min() < _LEAST_SHARE_OF_STEPS * ends.max():
            raise InputError(
                f"{path}, line {ends.idxmin()}: that seed stops at step {ends.min():_}, and another goes on to "
                f"{ends.max():_}. Delete the seed that stopped early, or cut all at one step."
            )
        curves = _at_shared_steps(rows[rows["run"].isin(last["run"])].drop(columns="is_blank"))
    last = last.drop(columns=["env_steps", "is_blank"], errors="ignore").set_index("run").sort_index()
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
