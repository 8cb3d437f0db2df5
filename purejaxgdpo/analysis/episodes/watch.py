"""Episodes as one offline page: each robot in 3D, beside plots on the same clock. watch.js plays it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from purejaxgdpo.analysis import web
from purejaxgdpo.analysis.episodes import gait, motion, names, scene, table, trunk
from purejaxgdpo.analysis.episodes.motion import Motion
from purejaxgdpo.analysis.plots import styles
from purejaxgdpo.envs import briefing, task_terms
from purejaxgdpo.envs.rollout import stepping
from purejaxgdpo.runner.evaluation.recorder import Recording

_STEP_WITH_NO_CLOCK = 0.05  # Seconds of playing for each step.
_MOST_ROWS = 24  # Of the observation, at one time.
_LETTERS = "ABCD"  # They tell the episodes apart where colour does not.
_JOINT_UNITS = {"position": "rad or m", "speed": "rad/s or m/s", "torque": "N·m or N"}


def write(recordings: Mapping[str, Recording], steps: int, path: Path) -> None:
    """By their labels. Each was recorded for at most so many steps."""
    episodes: list[dict[str, Any]] = []
    viewers: dict[bytes, Any] = {}  # Episodes of one model share its meshes.
    for letter, (label, recording) in zip(_LETTERS, recordings.items(), strict=False):
        moved = motion.of(recording)
        episodes.append(
            {"letter": letter, "label": label, "ending": _ending(recording, steps), **_episode(recording, moved)}
        )
        if moved:
            if (signature := scene.signature(moved.model)) not in viewers:
                viewers[signature] = scene.viewer(moved.model)
            episodes[-1] |= {"viewer": list(viewers).index(signature), **_poses(moved)}
    has_clock = all(recording.seconds for recording in recordings.values())
    content: dict[str, Any] = {"episodes": episodes, "viewers": list(viewers.values()), "hasClock": has_clock}
    content["dashes"] = [style.dash for style in styles.SERIES]
    scripts = [web.plotly(), *(web.text(__package__, name) for name in ("charts.js", "views.js", "watch.js"))]
    page = web.page(__package__, "watch.html.jinja", content=content, notices=_notices(recordings), scripts=scripts)
    path.write_text(page, "utf-8")


def _episode(recording: Recording, moved: Motion | None) -> dict[str, Any]:
    env, rows, seconds = recording.env, table.of(recording, moved), recording.seconds or _STEP_WITH_NO_CLOCK
    task = task_terms.terms(env)
    metrics = [x for x in env.metric_names if x in env.metric_units] or env.metric_names
    metrics = sorted(metrics, key=lambda name: "error" not in name and "distance" not in name)
    terms = [x for x in sorted(env.terms, key=lambda name: name not in task) if x in task or rows[f"rewards/{x}"].any()]
    speeds = {f"{name} ({unit})": name for name, unit in trunk.MOTIONS.items() if f"actual/{name}" in rows}
    commands = {title: _numbers(rows[f"commanded/{x}"]) for title, x in speeds.items() if f"commanded/{x}" in rows}
    motions = {title: _numbers(rows[f"actual/{name}"]) for title, name in speeds.items()}
    if "height" in rows:
        motions["height (m)"] = _numbers(rows["height"])
    groups = {
        "The trunk's motion": motions,
        "Metrics": {briefing.labelled(name, env.metric_units): _numbers(rows[f"metrics/{name}"]) for name in metrics},
        "Terms": {name: _numbers(rows[f"rewards/{name}"]) for name in terms},
    }
    hinges = [name for name in _under(rows, "speed") if "/" not in name]
    choices = {
        f"Joint {kind}s ({unit})": {name: x for name, x in _under(rows, kind).items() if name in hinges}
        for kind, unit in _JOINT_UNITS.items()
    }
    choices["Forces of other actuators (N or N·m)"] = _under(rows, "force")
    actions = _under(rows, "action")
    choices["Actions"] = dict(zip(names.of_actions(env, list(actions)), actions.values(), strict=True))
    seen = [(name, _numbers(recording.observations[:, place])) for place, name in names.of_observation(env).items()]
    for first in range(0, len(seen), _MOST_ROWS):
        part = seen[first : first + _MOST_ROWS]
        title = f"Observation, {first + 1} to {first + len(part)}" if len(seen) > _MOST_ROWS else "Observation"
        choices[title] = dict(part)
    feet = gait.feet(moved, seconds) if moved else []
    return {
        "seconds": seconds,
        "steps": len(rows),
        "commands": commands,
        "groups": [[title, list(series.items())] for title, series in groups.items() if series],
        "choices": [[title, list(series.items())] for title, series in choices.items() if series],
        "feet": [foot._asdict() | {"on_ground": foot.on_ground.astype(int).tolist()} for foot in feet],
    }


def _under(rows: pd.DataFrame, prefix: str) -> dict[str, list[float | None]]:
    return {name.partition("/")[2]: _numbers(rows[name]) for name in rows if name.startswith(f"{prefix}/")}


def _numbers(values: Iterable[float]) -> list[float | None]:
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


def _ending(recording: Recording, steps: int) -> str:
    if recording.at_goal[-1]:
        return "reached a goal"
    if recording.terminated[-1]:
        return "fell"
    if recording.truncated[-1] or len(recording.actions) >= stepping.step_limit(recording.env):
        return "ran out of time"
    return "was cut off by --steps" if len(recording.actions) >= steps else "went NaN"
