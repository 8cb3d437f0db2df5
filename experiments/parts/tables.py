"""The tables of the method's parts, and of terms in any units."""

import measured
import pandas as pd
from measured import cell, count, frame
from parts import design
from parts.design import ERROR
from scipy import stats

RESCALED = {"ppo": "PPO", "auto": "`gdpo`, no weights", "fixed": "`gdpo`, fixed weights"}
RULE_PARTS = {
    "score": "Full pull from the start",
    "gradients": "Advantages in place of gradients",
    "offsets": "No survival bonus",
    "noise": "Learned noise",
}
ORIGINAL_PARTS = {
    "whole": "Nothing",
    "shared-scale": "One scale for all groups",
    "one-clip": "One clip for all groups",
    "no-warm-up": "No warm-up",
    "no-average": "No moving average",
    "no-kl": "No KL term",
    "adaptive": "Adaptive weights",
    "equal": "Equal weights",
    "adaptive-alone": "Adaptive, from equal weights",
}


def _runs(experiment: str) -> pd.DataFrame:
    return measured.runs("parts", experiment)


def rescaled() -> pd.DataFrame:
    def row(runs: pd.DataFrame) -> dict[str, str]:
        done, errors = measured.does_the_task(runs, design.standing_error("halfcheetah")), runs[ERROR]
        low, high = stats.binomtest(int(done.sum()), len(done)).proportion_ci(method="wilson")
        return {
            "Runs that do the task": f"{count(done)} ({low:.0%} to {high:.0%})",
            "Error, m/s": f"{errors.min():.2f} to {errors.max():.2f}",
        }

    return frame({title: row(_runs(f"rescaled-halfcheetah-{x}")) for x, title in RESCALED.items()}, "Method")


def rule_ablations() -> pd.DataFrame:
    changed = {RULE_PARTS[design.PARTS[point]]: runs for point, runs in _runs("ant-parts").groupby("point")}
    rows = {
        title: {"Error, m/s": cell(runs[ERROR]), "Power, W": cell(runs["metrics/power"])}
        for title, runs in ({"Nothing": _runs("ant-gdpo")} | changed).items()
    }
    return frame(rows, "Change")


def original_ablations() -> pd.DataFrame:
    def row(dense: pd.DataFrame, sparse: pd.DataFrame) -> dict[str, str]:
        reached = sparse["goal"] > 50  # A goal pays 100.
        return {"Halfcheetah's error, m/s": cell(dense[ERROR]), "MountainCar's goal": count(reached)}

    rows = {title: row(_runs(f"ablation-{x}"), _runs(f"sparse-{x}")) for x, title in ORIGINAL_PARTS.items()}
    return frame(rows | {"Automatic weights": row(_runs("halfcheetah-gdpo"), _runs("sparse-auto"))}, "Change")
