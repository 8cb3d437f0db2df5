"""The docs' result tables. Each is written between the lines <!-- NAME --> and <!-- end --> of its page."""

import re
from collections.abc import Callable

import measured
import pandas as pd
from fronts import tables as fronts
from imitation import design as imitation
from measured import by_seed, cell, frame
from no_tuning import tables as no_tuning
from parts import tables as parts
from reproduction import design as published
from rule import tables as rule
from study import tables as study
from terrain import design as terrain
from zoo import design as zoo_design

DOCS = measured.HERE.parent / "docs"


def reproduction(rows: dict[str, published.Row]) -> pd.DataFrame:
    cells = {
        row.title: {"Published PPO": row.published}
        | {f"`{x}`": cell(measured.runs("reproduction", f"{name}-{x}")["return"]) or "not run" for x in row.algorithms}
        for name, row in rows.items()
    }
    return frame(cells, "Task")


def control_suite() -> pd.DataFrame:
    """With so few seeds, each one says more than their interval."""
    returns = [measured.runs("reproduction", f"{task}-ppo")["return"] for task in published.CONTROL_SUITE]
    return reproduction(published.CONTROL_SUITE).assign(**{"`ppo`": [by_seed(row, ".0f") for row in returns]})


def sparse_control() -> pd.DataFrame:
    returns = {task: measured.runs("reproduction", f"{task}-ppo")["return"] for task in published.SPARSE}
    return pd.DataFrame({"`ppo`": {task: by_seed(x, ".0f") for task, x in returns.items()}}).rename_axis("Task")


def by_setting(folder: str, experiment: str, titles: list[str], columns: list[str]) -> pd.DataFrame:
    """`titles` are the table's corner, and then a name for each of the grid's points."""
    cells = measured.runs(folder, experiment).reindex(columns=["point", *columns]).groupby("point").agg(cell)
    return cells.rename(dict(enumerate(titles[1:]))).rename_axis(titles[0])


def on_playground() -> pd.DataFrame:
    places = {"Go1, at most 58 W": ("go1", "limited")}
    places |= {f"Humanoid, `{x}`": ("robots", f"humanoid-{x}") for x in ("gdpo", "ppo")}
    forms = {"Error, m/s": ("metrics/tracking_error", ".2f"), "Power, W": ("metrics/power", ".0f")}
    forms["Falls"] = "fall_rate", ".0%"
    rows = {
        title: {column: by_seed(measured.runs(*place)[name], form) for column, (name, form) in forms.items()}
        for title, place in places.items()
    }
    return frame(rows, "Each seed of")


def conduct(runs: pd.DataFrame) -> dict[str, str]:
    return {
        "Error, m/s": cell(runs["metrics/tracking_error"]),
        "Power, W": cell(runs["metrics/power"]),
    }


def ablation() -> pd.DataFrame:
    runs = measured.runs("ablation", "point-robot")
    terms = ["completion", "collision"]
    return runs.groupby("setting", sort=False)[["return", *terms]].agg(cell).rename_axis("Method")


def zoo() -> pd.DataFrame:
    rows = {}
    for name, robot in zoo_design.TRAINED.items():
        (run,) = measured.runs("zoo", name).to_dict("records")
        error = run["metrics/tracking_error"]
        rows[robot.title + " (held out)" * (robot.use == zoo_design.HELD_OUT)] = {
            "Seconds": f"{run['seconds']:.0f}",
            "Error, m/s": f"{error:.2f}",
            "Of standing still's": f"{error / run['standing_error']:.2f}",
            "Falls": f"{run['fall_rate']:.0%}",
            "Power, W": f"{run['metrics/power']:.0f}",
            "In `drive`": f"{run['drive/tracking_error']:.2f} m/s, {run['drive/fall_rate']:.0%}",
        }
    return frame(rows, "Robot")


def terrain_and_clip() -> pd.DataFrame:
    found = {title: measured.runs("terrain", name) for name, title in terrain.ROWS.items()}
    rows = {
        title: {
            "Seconds": f"{runs['seconds'].mean():.0f}",
            "Error, m/s": by_seed(runs["metrics/tracking_error"], ".2f"),
            "Power, W": by_seed(runs["metrics/power"], ".0f"),
            "Falls": by_seed(runs["fall_rate"], ".0%"),
            "Falls in `drive`": by_seed(runs["drive/fall_rate"], ".0%"),
        }
        for title, runs in (found | {"G1 follows a person's walk": measured.runs("imitation", "g1")}).items()
    }
    return frame(rows, "Task")


def amp() -> pd.DataFrame:
    runs = pd.concat([measured.runs("imitation", name) for name in ("amp", "amp-fixed")])
    runs.index = pd.Index(["Automatic", *(f"Fixed at {x:g}" for x in imitation.STYLE_WEIGHTS)], name="Style's weight")
    columns = {
        "Error, of standing still's": (runs["metrics/tracking_error"] / runs["standing_error"]).map("{:.2f}".format),
        "Distance to the clip, rad": runs["distance"].map("{:.3f}".format),
        "Joints' swing, of the clip's": runs["swing"].map("{:.2f}".format),
    }
    return pd.DataFrame(columns)


def mirror() -> pd.DataFrame:
    titles = [f"{steps} steps, {which}" for steps in ("2M", "5M") for which in ("no mirror", "mirror")]
    rows = {titles[point]: conduct(runs) for point, runs in measured.runs("mirror", "go1").groupby("point")}
    return frame(rows, "Run")


def distill() -> pd.DataFrame:
    stages = {"teacher": "Teacher", "history": "Student with a history", "gru": "Student with a GRU"}
    stages |= {"on": "`gdpo` from the first student", "direct": "`gdpo` directly, with a history"}
    runs = {stage: measured.runs("distill", stage).set_index("seed") for stage in stages}
    rows = {
        title: {
            "Steps, millions": by_seed(runs[stage]["env_steps"] / 1e6, ".1f"),
            "Task's return, of the teacher's": by_seed(runs[stage]["task"] / runs["teacher"]["task"], ".0%"),
            "Error, m/s": by_seed(runs[stage]["metrics/tracking_error"], ".2f"),
            "Power, W": by_seed(runs[stage]["metrics/power"], ".0f"),
        }
        for stage, title in stages.items()
    }
    return frame(rows, "Policy")


def two_figures(rate: float) -> str:
    return f"{float(f'{rate:.2g}'):,.0f}"


def large_kernels() -> pd.DataFrame:
    tasks = pd.read_csv(measured.HERE / "playground" / "large.csv", index_col="name")
    columns = {
        "XLA, steps/s": tasks["xla"].map(two_figures),
        "Kernel, steps/s": tasks["kernel"].map(two_figures),
        "Build, s": tasks["build_seconds"].map(str),
    }
    return pd.DataFrame(columns).rename_axis("Task")


TABLES: dict[str, Callable[[], pd.DataFrame]] = {
    "reproduction": lambda: reproduction(published.CLASSIC),
    "control-suite": control_suite,
    "sparse-control": sparse_control,
    "playground": on_playground,
    "kernel": lambda: by_setting("kernel", "hopper", ["Physics", "JAX's", "The kernel"], ["return"]),
    "encoder": lambda: by_setting("encoder", "breakout", ["Encoder", "`conv`", "`none`"], ["return"]),
    "constraint": lambda: by_setting("constraint", "point-robot", ["Bound", "None", "−2"], ["completion", "collision"]),
    "ablation": ablation,
    "zoo": zoo,
    "terrain": terrain_and_clip,
    "amp": amp,
    "large-kernels": large_kernels,
    "mirror": mirror,
    "distill": distill,
    "hardware": rule.hardware,
    "walkers": rule.walkers,
    "auto": no_tuning.returns,
    "stalls": no_tuning.stalls,
    "limits": no_tuning.limits,
    "known-fronts": fronts.known,
    "point-robot-front": fronts.point_robot,
    "walker-fronts": fronts.walkers,
    "study": study.joystick,
    "study-summary": study.summary,
    "study-others": study.others,
    "rescalings": parts.rescaled,
    "rule-ablations": parts.rule_ablations,
    "original-ablations": parts.original_ablations,
}


def filled(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        rows = TABLES[found[1]]().reset_index()
        lines = [rows.columns, ["---"] * rows.shape[1], *rows.to_numpy()]
        return "\n".join([f"<!-- {found[1]} -->", *(f"| {' | '.join(line)} |" for line in lines), "<!-- end -->"])

    return re.sub(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", table, page, flags=re.DOTALL)


def rewrite() -> None:
    for path in DOCS.glob("*.md"):
        path.write_text(filled(path.read_text("utf-8")), "utf-8", newline="\n")
