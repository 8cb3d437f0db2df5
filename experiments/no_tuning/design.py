"""The runs on which the weights inside a task, and the limits, are judged. The study has those with side terms."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

QUIET = str(Path(__file__).with_name("quiet_term.py:QuietTerm"))
DEVELOPMENT = (
    "task/point-robot",
    "gymnax/Pendulum-v1",
    "gymnax/MountainCarContinuous-v0",
    "brax/hopper",
    "brax/ant",
    "brax/reacher",
)
HELD_OUT = ("task/verifier", "brax/walker2d", "brax/halfcheetah", "brax/humanoid", "brax/pusher")
METHODS = {"auto": ("gdpo", {"weighting": "auto"}), "ppo": ("ppo", {})}
SEEDS, EPISODES, SWEPT = 8, 256, 16


class Limited(NamedTuple):
    term: str  # A cost, so that PPO has a weight to sweep.
    bound: float  # Its least mean per step: about half of the cost that a run with no limit ends at.
    heaviest: float  # The last weight of PPO's sweep.


LIMITED = {
    "brax/hopper": Limited("control", -0.0007, 1000.0),
    "brax/ant": Limited("control", -0.35, 10.0),
}


def short(task: str) -> str:
    return "quiet-term" if task == QUIET else task.partition("/")[2]


def _table(task: str, algorithm: str, config: dict[str, Any], **more: Any) -> dict[str, Any]:
    settings = {"seeds": SEEDS, "eval_episodes": EPISODES, "preset_size": "cpu", **more}
    return {"algorithm": algorithm, "env": task, **settings, "config": config}


def experiments() -> Iterator[tuple[str, dict[str, Any]]]:
    for task in (*DEVELOPMENT, *HELD_OUT, QUIET):
        yield from ((f"{short(task)}-{method}", _table(task, *METHODS[method])) for method in METHODS)
    for task, (term, bound, heaviest) in LIMITED.items():
        yield f"{short(task)}-limits", _table(task, "gdpo", {"weighting": "auto", "at_least": {term: bound}})
        grid = {f"reward_weights.{term}": np.geomspace(1, heaviest, SWEPT).round(3).tolist()}
        yield f"{short(task)}-sweep", _table(task, "ppo", {}, seeds=1, grid=grid)
