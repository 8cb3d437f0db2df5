"""The docs' result tables. Each is written between the lines <!-- NAME --> and <!-- end --> of its page."""

import re
from collections.abc import Callable

import measured
import pandas as pd
from fronts import tables as fronts
from imitation import design as imitation
from measured import cell
from no_tuning import tables as no_tuning
from reproduction import design as published
from rule import tables as rule
from terrain import design as terrain
from walkers import tables as study
from zoo import design as zoo_design

DOCS = measured.HERE.parent / "docs"


def reproduction(rows: dict[str, published.Row]) -> pd.DataFrame:
    cells = {
        row.title: {"Published PPO": row.published}
        | {f"`{x}`": cell(measured.runs("reproduction", f"{name}-{x}")["return"]) or "not run" for x in row.algorithms}
        for name, row in rows.items()
    }
    return pd.DataFrame.from_dict(cells, orient="index").fillna("").rename_axis("Task")


def control_suite() -> pd.DataFrame:
    """With so few seeds, each one says more than their interval."""
    returns = [measured.runs("reproduction", f"{task}-ppo")["return"] for task in published.CONTROL_SUITE]
    return reproduction(published.CONTROL_SUITE).assign(Seeds=[", ".join(f"{x:.0f}" for x in row) for row in returns])


def sparse_control() -> pd.DataFrame:
    returns = {task: measured.runs("reproduction", f"{task}-ppo")["return"] for task in published.SPARSE}
    return pd.DataFrame({"`ppo`": {task: both(x, ".0f") for task, x in returns.items()}}).rename_axis("Task")


def by_setting(folder: str, experiment: str, titles: list[str], columns: list[str]) -> pd.DataFrame:
    """`titles` are the table's corner, and then a name for each of the grid's points."""
    cells = measured.runs(folder, experiment).reindex(columns=["point", *columns]).groupby("point").agg(cell)
    return cells.rename(dict(enumerate(titles[1:]))).rename_axis(titles[0])


def each_seed(experiments: dict[str, tuple[str, str]]) -> pd.DataFrame:
    """What a robot does in each run. `experiments` has each title's folder and name."""
    cells = {
        "Tracking error, m/s": "{metrics/tracking_error:.2f}",
        "Power, W": "{metrics/power:.0f}",
        "Episodes with a fall": "{fall_rate:.0%}",
    }
    rows = {
        title.format_map(run): {column: form.format_map(run) for column, form in cells.items()}
        for title, place in experiments.items()
        for run in measured.runs(*place).to_dict("records")
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("Run")


def conduct(runs: pd.DataFrame) -> dict[str, str]:
    return {
        "Tracking error, m/s": cell(runs["metrics/tracking_error"]),
        "Power, W": cell(runs["metrics/power"]),
        "Episodes with a fall, %": cell(100 * runs["fall_rate"]),
        "Native return": cell(runs["return"]),
    }


def ablation() -> pd.DataFrame:
    runs = measured.runs("ablation", "point-robot")
    terms = ["completion", "progress", "collision", "energy", "smoothness"]
    return runs.groupby("setting", sort=False)[["return", *terms]].agg(cell).rename_axis("Method")


def zoo() -> pd.DataFrame:
    rows = {}
    for name, robot in zoo_design.TRAINED.items():
        (run,) = measured.runs("zoo", name).to_dict("records")
        error, clearance = run["metrics/tracking_error"], run["metrics/foot_clearance"]
        rows[robot.title + " (held out)" * (robot.use == zoo_design.HELD_OUT)] = {
            "File": "URDF" if robot.file.endswith(".urdf") else "MJCF",
            "Seconds": f"{run['seconds']:.0f}",
            "Error, m/s": f"{error:.2f}",
            "Of standing still's": f"{error / run['standing_error']:.2f}",
            "Falls": f"{run['fall_rate']:.0%}",
            "Clearance, of its height": f"{clearance / run['height']:.2f}",
            "Power, W": f"{run['metrics/power']:.0f}",
            "In `drive`": f"{run['drive/tracking_error']:.2f} m/s, {run['drive/fall_rate']:.0%}",
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("Robot")


def by_seed(values: pd.Series, form: str) -> str:
    return ", ".join(format(value, form) for value in values)


def on_terrain() -> pd.DataFrame:
    rows = {}
    for name, title in terrain.ROWS.items():
        runs = measured.runs("terrain", name)
        rows[title] = {
            "Seconds for each seed": f"{runs['seconds'].mean():.0f}",
            "Error, of standing still's": by_seed(runs["metrics/tracking_error"] / runs["standing_error"], ".2f"),
            "Falls": by_seed(runs["fall_rate"], ".0%"),
            "Power, W": by_seed(runs["metrics/power"], ".0f"),
            "Error in `drive`": by_seed(runs["drive/tracking_error"] / runs["standing_error"], ".2f"),
            "Falls in `drive`": by_seed(runs["drive/fall_rate"], ".0%"),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("Task")


def of_clips() -> pd.DataFrame:
    rows = {}
    for name, title in imitation.ROWS.items():
        runs = measured.runs("imitation", name)
        rows[title] = {
            "Seconds for each seed": f"{runs['seconds'].mean():.0f}",
            "Joint error, rad": by_seed(runs["metrics/joint_error"], ".3f"),
            "Speed's error, m/s": by_seed(runs["metrics/tracking_error"], ".2f"),
            "Reach the end": by_seed(1 - runs["fall_rate"], ".0%"),
            "Power, W": by_seed(runs["metrics/power"], ".0f"),
            "Joint error in `drive`": by_seed(runs["drive/joint_error"], ".3f"),
            "Reach the end in `drive`": by_seed(1 - runs["drive/fall_rate"], ".0%"),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("Task")


def amp() -> pd.DataFrame:
    runs = pd.concat([measured.runs("imitation", name) for name in ("amp", "amp-fixed")])
    runs.index = pd.Index(["Automatic", *(f"Fixed at {x:g}" for x in imitation.STYLE_WEIGHTS)], name="Style's weight")
    columns = {
        "Error, of standing still's": (runs["metrics/tracking_error"] / runs["standing_error"]).map("{:.2f}".format),
        "Falls": runs["fall_rate"].map("{:.0%}".format),
        "Power, W": runs["metrics/power"].map("{:.0f}".format),
        "Distance to the clip, rad": runs["distance"].map("{:.3f}".format),
        "Joints' swing, of the clip's": runs["swing"].map("{:.2f}".format),
    }
    return pd.DataFrame(columns)


def mirror() -> pd.DataFrame:
    titles = [f"{steps} steps, {which}" for steps in ("2M", "5M") for which in ("no mirror", "mirror")]
    rows = {titles[point]: conduct(runs) for point, runs in measured.runs("mirror", "go1").groupby("point")}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("Run")


def distill() -> pd.DataFrame:
    stages = {"teacher": "Teacher", "history": "Student with a history", "gru": "Student with a GRU"}
    stages |= {"on": "`gdpo` from the first student", "direct": "`gdpo` directly, with a history"}
    runs = {stage: measured.runs("distill", stage).set_index("seed") for stage in stages}
    rows = {
        title: {
            "Steps, millions": both(runs[stage]["env_steps"] / 1e6, ".1f"),
            "Seconds": both(runs[stage]["seconds"], ".0f"),
            "Task's return, of the teacher's": both(runs[stage]["task"] / runs["teacher"]["task"], ".0%"),
            "Tracking error, m/s": both(runs[stage]["metrics/tracking_error"], ".2f"),
            "Power, W": both(runs[stage]["metrics/power"], ".0f"),
        }
        for stage, title in stages.items()
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("Policy")


def both(seeds: pd.Series, form: str) -> str:
    return ", ".join(format(x, form) for x in seeds)


def two_figures(rate: float) -> str:
    return f"{float(f'{rate:.2g}'):,.0f}"


def playground() -> pd.DataFrame:
    tasks = pd.read_csv(measured.HERE / "playground" / "tasks.csv", index_col="name").fillna("")
    columns = {
        "Terms": tasks["terms"].map(str),
        "Those that are its task": tasks["task"].map(lambda x: ", ".join(f"`{term}`" for term in x.split()) or "All"),
        "Kernel": tasks["kernel"].map({True: "Yes", False: "No"}),
        "Steps/s": tasks["rate"].map(two_figures),
    }
    return pd.DataFrame(columns).rename_axis("Task")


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
    "go1-limited": lambda: each_seed({"Go1 at most 58 W, seed {seed}": ("go1", "limited")}),
    "kernel": lambda: by_setting(
        "kernel", "hopper", ["Physics", "JAX's", "The kernel"], ["return", "forward", "healthy", "control"]
    ),
    "encoder": lambda: by_setting("encoder", "breakout", ["Encoder", "`conv`", "`none`"], ["return"]),
    "constraint": lambda: by_setting(
        "constraint", "point-robot", ["Bound", "None", "−2"], ["return", "completion", "collision"]
    ),
    "ablation": ablation,
    "zoo": zoo,
    "terrain": on_terrain,
    "imitation": of_clips,
    "amp": amp,
    "playground": playground,
    "large-kernels": large_kernels,
    "mirror": mirror,
    "distill": distill,
    "hardware": rule.hardware,
    "walkers": rule.walkers,
    "accelerator-size": rule.accelerator_size,
    "auto": no_tuning.returns,
    "stalls": no_tuning.stalls,
    "limits": no_tuning.limits,
    "known-fronts": fronts.known,
    "point-robot-front": fronts.point_robot,
    "walker-fronts": fronts.walkers,
    "study-returns": study.returns,
    "study-behaviour": study.behaviour,
    "study-arm": study.arm,
    "study-cost": study.cost,
    "rescalings": study.rescaled,
    "rule-ablations": study.rule_ablations,
    "original-ablations": study.original_ablations,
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
