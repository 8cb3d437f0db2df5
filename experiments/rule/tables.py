"""The tables of the default rule under real sensors, on the walkers and at an accelerator's size."""

import measured
import pandas as pd
from rule import design
from walkers import design as study
from walkers.design import ERROR, ROBOTS

POWER = "metrics/power"


def _each(values: pd.Series, form: str) -> str:
    return ", ".join(format(x, form) for x in values)


def _conduct(runs: pd.DataFrame) -> dict[str, str]:
    return {
        "Tracking error, m/s": _each(runs[ERROR], ".2f"),
        "Power, W": _each(runs[POWER], ".0f"),
        "Episodes with a fall, %": _each(100 * runs["fall_rate"], ".0f"),
    }


def hardware() -> pd.DataFrame:
    """Each run is set against the one with its seed and no side terms."""
    rows = {}
    for name in design.HARDWARE:
        both, no_score = (measured.runs("rule", f"{name}-hardware{x}").set_index("seed") for x in ("", "-no-score"))
        standing = ROBOTS[name.partition("-")[0]].standing_error
        alone = both[both["point"] == 1]
        rows[f"{name}: the task alone"] = _conduct(alone)
        compared = {"default": both[both["point"] == 0], "full pull from the start": no_score}
        for title, runs in compared.items():
            gain = ((standing - runs[ERROR]) / (standing - alone[ERROR])).dropna()
            power = (runs[POWER] / alone[POWER]).dropna()
            shares = {"Gain kept, %": _each(100 * gain, ".0f"), "Power kept, %": _each(100 * power, ".0f")}
            rows[f"{name}: {title}"] = _conduct(runs) | shares
    return pd.DataFrame.from_dict(rows, orient="index").reindex(rows).fillna("").rename_axis("Run")


def walkers() -> pd.DataFrame:
    rows = {}
    for name in design.WALKERS:
        runs = measured.runs("walkers", f"{name}-gdpo") if name == "halfcheetah" else measured.runs("rule", name)
        rows[name] = {
            "Seeds that do the task": f"{study.does_the_task(ROBOTS[name], runs).sum()} of {len(runs)}",
            "Tracking error, m/s": measured.cell(runs[ERROR]),
            "Power, W": measured.cell(runs[POWER]),
            "Episodes with a fall, %": measured.cell(100 * runs["fall_rate"]),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("Robot")


def accelerator_size() -> pd.DataFrame:
    rows = {name: _conduct(measured.runs("rule", f"{name}-accelerator")) for name in design.ON_AN_ACCELERATOR}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("Robot")
