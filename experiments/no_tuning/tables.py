"""The tables of automatic weights and of limits."""

import measured
import numpy as np
import pandas as pd
from measured import cell, frame, percent, random_return
from no_tuning.design import DEVELOPMENT, HELD_OUT, LIMITED, METHODS, QUIET, short
from scipy import stats

RESAMPLES, SHARE = 2000, "`gdpo`'s share of it"
# The term that shows whether a task was learned, and the least of it that counts.
LEARNED = {"task/point-robot": ("completion", 9.0), QUIET: ("quiet", -5.0)}


def _runs(task: str, method: str) -> pd.DataFrame:
    return measured.runs("no_tuning", f"{short(task)}-{method}")


def _shares(task: str, generator: np.random.Generator) -> np.ndarray:
    """`auto`'s score over PPO's, both measured up from a random policy's: as it is, and then with resampled seeds."""
    floor = random_return(task)

    def means(method: str) -> np.ndarray:
        scores = _runs(task, method)["return"].to_numpy() - floor
        return np.append(scores.mean(), generator.choice(scores, (RESAMPLES, len(scores))).mean(axis=1))

    return means("auto") / means("ppo")


def returns() -> pd.DataFrame:
    generator = np.random.default_rng(0)
    finished = [task for task in (*DEVELOPMENT, *HELD_OUT) if all(len(_runs(task, method)) for method in METHODS)]
    shares = {task: _shares(task, generator) for task in finished}
    rows = {}
    for title, tasks in {"Development": DEVELOPMENT, "Held-out": HELD_OUT, "All": finished}.items():
        compared = [task for task in tasks if task in shares]
        for task in compared if title != "All" else ():
            rows[short(task)] = {"`ppo`'s return": cell(_runs(task, "ppo")["return"]), SHARE: percent(shares[task])}
        mean = stats.trim_mean([shares[task] for task in compared], 0.25)
        rows[f"**{title} tasks**"] = {SHARE: f"**{percent(mean)}**"}
    return frame(rows, "Task")


def stalls() -> pd.DataFrame:
    rows = {}
    for task, (term, least) in LEARNED.items():
        row = {"Seeds with": f"`{term}` ≥ {least:g}".replace("-", "−")}
        for method, (algorithm, _) in METHODS.items():
            row[f"`{algorithm}`"] = measured.count(_runs(task, method)[term] >= least)
        rows[short(task)] = row
    return frame(rows, "Task")


def _used(task: str, runs: pd.DataFrame) -> pd.Series:
    """Each run's cost per step, as a share of the limit."""
    return runs[LIMITED[task].term] / runs["episode_length"] / LIMITED[task].bound


def limits() -> pd.DataFrame:
    rows = {}
    for task, limited in LIMITED.items():
        runs, sweep = _runs(task, "limits"), _runs(task, "sweep")
        used, best = _used(task, runs), sweep.loc[_used(task, sweep) <= 1, "return"].max()
        rows[short(task)] = {
            "Limit": f"`{limited.term}` ≥ {limited.bound:g}".replace("-", "−"),
            "Cost with no limit": f"{_used(task, _runs(task, 'auto')).mean():.0%}",
            "Cost with it": f"{used.min():.0%} to {used.max():.0%}",
            "Met": f"{(used <= 1).sum()} of {len(runs)}",
            "Return": cell(runs["return"]),
            "The sweep's best": f"{best:,.0f}",
        }
    return frame(rows, "Task")
