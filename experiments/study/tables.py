"""The study's tables, from results.csv."""

import measured
import numpy as np
import pandas as pd
from measured import random_return
from scipy import stats
from study import design

from purejaxgdpo.analysis import statistics
from purejaxgdpo.envs.tasks import velocity

RESAMPLES = 2000
GDPO, TUNED = "`gdpo`", "PPO, tuned"
BASELINES = {"ppo": "PPO", "normalised": "Normalised PPO"}
RESCALED = {"ppo": "PPO", "auto": "`gdpo`, no weights", "fixed": "`gdpo`, fixed weights"}
PARTS = {
    "whole": "Nothing changed",
    "shared-scale": "One scale for all groups",
    "one-clip": "One clip for all groups",
    "no-warm-up": "No warm-up",
    "no-average": "No moving average",
    "no-kl": "No KL term",
    "adaptive": "Adaptive weights, from the fixed ones",
    "adaptive-alone": "Adaptive weights, from equal ones",
}
ERROR = "metrics/tracking_error"


def methods(robot: str) -> dict[str, pd.DataFrame]:
    """Each method's runs, once all are there. Where a search kept the first weights, the tuned are the untuned."""
    found = {}
    for baseline, title in BASELINES.items():
        runs, tuned = measured.runs("study", f"{robot}-{baseline}"), int(design.winner(robot, baseline) != 0)
        found |= {title: runs[runs["point"] == 0], f"{title}, tuned": runs[runs["point"] == tuned]}
    found[GDPO] = measured.runs("study", f"{robot}-gdpo")
    return {title: runs if len(runs) == design.SEEDS else runs[:0] for title, runs in found.items()}


def finished() -> list[str]:
    return [robot for robot in design.ROBOTS if all(len(runs) for runs in methods(robot).values())]


def gains(robot: str, runs: pd.DataFrame) -> np.ndarray:
    """Returns above a random policy's. A diverged run gains nothing."""
    return (runs["return"] - random_return(design.ROBOTS[robot].env)).fillna(0.0).to_numpy()


def resampled(scores: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """The interquartile mean of the seeds, and then those of resampled seeds."""
    return stats.trim_mean(np.vstack([scores, generator.choice(scores, (RESAMPLES, len(scores)))]), 0.25, axis=1)


def _cell(values: pd.Series, digits: int) -> str:
    value, low, high = (f"{x:z,.{digits}f}" for x in statistics.interquartile_mean(values.to_numpy()))
    return f"{value} ({low} to {high})".replace("-", "−")


def _return(robot: str, runs: pd.DataFrame) -> str:
    floor = random_return(design.ROBOTS[robot].env)
    return _cell(runs["return"].fillna(floor), 0 if runs["return"].abs().max() > 100 else 1)


def _frame(rows: dict[str, dict[str, str]], title: str) -> pd.DataFrame:
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(title)


def returns() -> pd.DataFrame:
    rows = {
        robot: {title: _return(robot, runs) if len(runs) else "not run" for title, runs in methods(robot).items()}
        for robot in design.ROBOTS
    }
    return _frame(rows, "Robot")


def shares() -> pd.DataFrame:
    generator, found = np.random.default_rng(0), {}
    for robot in finished():
        means = {title: resampled(gains(robot, runs), generator) for title, runs in methods(robot).items()}
        ours = means.pop(GDPO)
        found[robot] = {title: ours / theirs for title, theirs in means.items()}
    if len(found) > 1:
        titles = next(iter(found.values()))
        found["**Overall**"] = {title: stats.trim_mean([x[title] for x in found.values()], 0.25) for title in titles}
    return _frame(
        {robot: {title: measured.percent(x) for title, x in row.items()} for robot, row in found.items()}, "Robot"
    )


def _physical(runs: pd.DataFrame) -> dict[str, str]:
    return {"Tracking error, m/s": _cell(runs[ERROR], 2), "Power, W": _cell(runs["metrics/power"], 0)}


def behaviour() -> pd.DataFrame:
    rows = {}
    for robot in (robot for robot in finished() if robot in (*velocity.ROBOTS, "go1")):
        for title in ("PPO", TUNED, GDPO):
            runs = methods(robot)[title]
            rows[f"{robot}: {title}"] = _physical(runs) | {
                "Episodes with a fall, %": _cell(100 * runs["fall_rate"], 0),
                "Seeds that track": f"{tracks(robot, runs).sum()} of {len(runs)}",
            }
    return _frame(rows, "Robot and method")


def standing_error(robot: str) -> float:
    """The mean command. A walker's is drawn evenly from a quarter of the top speed to all of it."""
    if robot not in velocity.ROBOTS:
        return measured.standing_error(design.ROBOTS[robot].env)
    return 0.625 * velocity.ROBOTS[robot].top_speed


def tracks(robot: str, runs: pd.DataFrame) -> pd.Series:
    return runs[ERROR] <= standing_error(robot) / 2


def rescaled() -> pd.DataFrame:
    def cell(robot: str, runs: pd.DataFrame) -> str:
        if runs.empty:
            return "not run"
        count = int(tracks(robot, runs).sum())
        low, high = stats.binomtest(count, len(runs)).proportion_ci(method="wilson")
        return f"{count} of {len(runs)}, {count / len(runs):.0%} ({100 * low:.0f} to {100 * high:.0f})"

    rows = {
        title: {robot: cell(robot, measured.runs("study", f"rescaled-{robot}-{method}")) for robot in design.RESCALED}
        for method, title in RESCALED.items()
    }
    return _frame(rows, "Method")


def ablations() -> pd.DataFrame:
    robot, generator = design.ABLATED, np.random.default_rng(0)
    variants = {title: measured.runs("study", f"ablation-{part}") for part, title in PARTS.items()}
    variants["`auto` weights"] = methods(robot)[GDPO]
    means = {title: resampled(gains(robot, runs), generator) for title, runs in variants.items() if len(runs)}
    rows = {}
    for title, runs in variants.items():
        rows[title] = {"Return": "not run"}
        if len(runs) and PARTS["whole"] in means:
            share = "" if title == PARTS["whole"] else measured.percent(means[title] / means[PARTS["whole"]])
            rows[title] = {"Return": _return(robot, runs), "Share of the first row": share} | _physical(runs)
    return _frame(rows, "Change").fillna("")
