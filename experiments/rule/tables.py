"""The tables of the default rule under real sensors, and on the walkers."""

import measured
import pandas as pd
from measured import cell, count, frame
from parts.design import ERROR, STEPS, standing_error

POWER = "metrics/power"
TITLES = {
    "quadruped": "The example quadruped",
    "quadruped-laden": "With twice its mass",
    "quadruped-with-go1-body": "With Go1's body",
    "go1": "Playground's Go1",
}


def hardware() -> pd.DataFrame:
    """Means over the seeds."""
    rows = {}
    for name, title in TITLES.items():
        both, no_score = (measured.runs("rule", f"{name}-hardware{x}") for x in ("", "-no-score"))
        compared = {"No side terms": both[both["point"] == 1], "Default": both[both["point"] == 0]}
        rows[title] = {
            column: f"{runs[ERROR].mean():.2f} m/s, {runs[POWER].mean():.0f} W, {runs['fall_rate'].mean():.0%}"
            for column, runs in (compared | {"Full pull from the start": no_score}).items()
        }
    return frame(rows, "Error, power and falls")


def walkers() -> pd.DataFrame:
    rows = {}
    for name in STEPS:
        runs = measured.runs("parts", f"{name}-gdpo") if name == "halfcheetah" else measured.runs("rule", name)
        rows[name] = {
            "Do the task": count(measured.does_the_task(runs, standing_error(name))),
            "Error, m/s": cell(runs[ERROR]),
            "Power, W": cell(runs[POWER]),
            "Falls": f"{runs['fall_rate'].mean():.0%}",
        }
    return frame(rows, "Robot")
