"""Episodes as one offline page: each robot in 3D, beside plots on the same clock. watch.js plays it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from purejaxgdpo.analysis import web
from purejaxgdpo.analysis.episodes import gait, motion, scene, table
from purejaxgdpo.analysis.episodes.motion import Motion
from purejaxgdpo.envs import briefing, task_terms
from purejaxgdpo.runner.evaluation.recorder import Recording

_STEP_WITH_NO_CLOCK = 0.05  # Seconds of playing for each step.
_JOINT_UNITS = {"position": "rad or m", "speed": "rad/s or m/s", "torque": "N·m or N"}


def write(recordings: Mapping[str, Recording], path: Path) -> None:
    """By their labels."""
    episodes: list[dict[str, Any]] = []
    viewers: dict[bytes, Any] = {}  # Episodes of one model share its meshes.
    for label, recording in recordings.items():
        moved = motion.of(recording)
        episodes.append({"label": label, **_episode(recording, moved)})
        if moved:
            if (signature := scene.signature(moved.model)) not in viewers:
                viewers[signature] = scene.viewer(moved.model)
            episodes[-1] |= {"viewer": list(viewers).index(signature), **_poses(moved)}
    has_clock = all(recording.seconds for recording in recordings.values())
    content = {"episodes": episodes, "viewers": list(viewers.values()), "hasClock": has_clock}
    scripts = [web.plotly(), web.text(__package__, "watch.js")]
    page = web.page(__package__, "watch.html.jinja", content=content, notices=_notices(recordings), scripts=scripts)
    path.write_text(page, "utf-8")


def _episode(recording: Recording, moved: Motion | None) -> dict[str, Any]:
    env, rows, seconds = recording.env, table.of(recording, moved), recording.seconds or _STEP_WITH_NO_CLOCK
    task = task_terms.terms(env)
    metrics = [x for x in env.metric_names if x in env.metric_units] or env.metric_names
    metrics = sorted(metrics, key=lambda name: "error" not in name and "distance" not in name)
    terms = [x for x in sorted(env.terms, key=lambda name: name not in task) if x in task or rows[f"rewards/{x}"].any()]
    speeds = {f"{name} ({unit})": name for name, unit in table.MOTIONS.items() if f"commanded/{name}" in rows}
    groups = {
        "Speed, with its command dotted": {title: _numbers(rows[f"actual/{name}"]) for title, name in speeds.items()},
        "Metrics": {briefing.labelled(name, env.metric_units): _numbers(rows[f"metrics/{name}"]) for name in metrics},
        "Terms": {name: _numbers(rows[f"rewards/{name}"]) for name in terms},
    }
    hinges = [name for name in _under(rows, "speed") if "/" not in name]
    choices = {
        f"Joint {kind}s ({unit})": {name: x for name, x in _under(rows, kind).items() if name in hinges}
        for kind, unit in _JOINT_UNITS.items()
    }
    choices["Forces of other actuators (N or N·m)"] = _under(rows, "force")
    choices |= {"Actions": _under(rows, "action"), "Observation": {} if moved else _under(rows, "observation")}
    feet = gait.feet(moved, seconds) if moved else []
    return {
        "seconds": seconds,
        "steps": len(rows),
        "ending": _ending(recording),
        "commands": {title: _numbers(rows[f"commanded/{name}"]) for title, name in speeds.items()},
        "groups": [[title, list(series.items())] for title, series in groups.items() if series],
        "choices": [[title, list(series.items())] for title, series in choices.items() if series],
        "feet": [foot._asdict() | {"on_ground": foot.on_ground.astype(int).tolist()} for foot in feet],
    }


def _under(rows: pd.DataFrame, prefix: str) -> dict[str, list[float | None]]:
    return {name.partition("/")[2]: _numbers(rows[name]) for name in rows if name.startswith(f"{prefix}/")}


def _numbers(values: pd.Series) -> list[float | None]:
    return [float(f"{x:.4g}") if np.isfinite(x) else None for x in values]


def _poses(moved: Motion) -> dict[str, Any]:
    """The camera follows the middle of the moving bodies, smoothly, and on flat ground it keeps its height."""
    figures = {"poses": moved.poses} | ({} if moved.ghost is None else {"ghost": moved.ghost})
    places = np.hstack([poses[:, moved.model.body_weldid > 0, :3] for poses in figures.values()])
    middle = pd.DataFrame((places.min(axis=1) + places.max(axis=1)) / 2).rolling(31, 1, center=True).mean()
    if moved.terrain.is_flat:
        middle[2] = middle[2].median()
    size = np.median(np.linalg.norm(np.ptp(places, axis=1), axis=1)) + 2 * np.median(
        moved.model.geom_rbound[moved.model.geom_bodyid > 0]
    )
    rows = {name: poses.round(4).reshape(len(places), -1).tolist() for name, poses in figures.items()}
    return rows | {"middle": middle.round(4).to_numpy().tolist(), "size": float(size)}


def _notices(recordings: Mapping[str, Recording]) -> Sequence[str]:
    first, *others = recordings.values()
    notices = []
    if not any(x.physics for x in recordings.values()):
        notices.append("This environment has no MuJoCo model to show in 3D. `purejaxgdpo render` films it.")
    if any(x.env.terms != first.env.terms or x.actions.shape[1:] != first.actions.shape[1:] for x in others):
        notices.append("These are different environments, so they don't share a start.")
    return notices


def _ending(recording: Recording) -> str:
    if recording.at_goal[-1]:
        return "ends at a goal"
    return "ends in a fall" if recording.terminated[-1] else ""
