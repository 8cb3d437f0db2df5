"""Train `gdpo-front`, and PPO's sweeps beside it. Each seed's scores go to scores.csv beside this file.

Stop it at any time: the same command goes on where it stopped. `python experiments/rebuild.py` rewrites the docs.
"""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w
import tyro

from purejaxgdpo.analysis import fronts
from purejaxgdpo.runner import hosts
from purejaxgdpo.runner.exploring import Explorer
from purejaxgdpo.runner.folder import Folder

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))
import recording  # noqa: E402
from fronts.scores import record, score  # noqa: E402
from fronts.tasks import FRUIT, ROBOT, SCALES, SEA, TASKS, WALKER_POINTS, WALKER_STEPS  # noqa: E402


@dataclass
class Arguments:
    tasks: tuple[str, ...] = tuple(TASKS)
    seeds: int = 5
    runs: Path = Path("runs/experiments")  # Where the run folders go.


def train(task: str, settings: dict[str, Any], arguments: Arguments) -> tuple[Folder, dict[str, Any]]:
    file = arguments.runs / "fronts" / (re.sub(r"\W+", "-", task) + ".toml")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(tomli_w.dumps({"env": task, "seeds": arguments.seeds} | settings), "utf-8")
    folder = recording.train(file, arguments.runs)
    return folder, json.loads(folder.summary.read_text("utf-8"))


def front_scores(task: str, arguments: Arguments) -> Iterator[dict[str, Any]]:
    """Where the true front is known the actions are greedy, since a mean over sampled ones can lie beyond it."""
    known = TASKS[task]
    config = {"objectives": list(known.reference)} | ({"total_steps": WALKER_STEPS} if known.sweep else {})
    grid = {"reward_weights.collision": [1.0, *SCALES]} if task == ROBOT else {}
    folder, summary = train(task, {"algorithm": "gdpo-front", "config": config, "grid": grid}, arguments)
    runs, count = range(len(summary["runs"])), WALKER_POINTS if known.sweep else None
    measured = fronts.measure(Explorer(folder), runs, count, known.episodes, greedy=task in (SEA, FRUIT))
    seconds = (summary["train_seconds"] + summary["compile_seconds"]) / len(runs)
    for run in measured["runs"]:
        scale = run["grid"].get("reward_weights.collision", 1)
        method = "gdpo-front" if scale == 1 else f"gdpo-front x{scale:g}"
        yield score(task, method, run["seed"], [point["rewards"] for point in run["points"]], seconds)


def sweep_scores(task: str, arguments: Arguments) -> Iterator[dict[str, Any]]:
    weights = list(TASKS[task].sweep)
    settings = {"config": {"total_steps": WALKER_STEPS // len(weights)}, "grid": {"reward_weights.control": weights}}
    _, summary = train(task, {"algorithm": "ppo", "eval_episodes": TASKS[task].episodes, **settings}, arguments)
    seconds = (summary["train_seconds"] + summary["compile_seconds"]) / arguments.seeds
    for seed in range(arguments.seeds):
        yield score(task, "sweep", seed, [run["rewards"] for run in summary["runs"] if run["seed"] == seed], seconds)


def main(arguments: Arguments) -> None:
    hosts.configure()
    for task in arguments.tasks:
        record(pd.DataFrame(front_scores(task, arguments)))
        if TASKS[task].sweep:
            record(pd.DataFrame(sweep_scores(task, arguments)))


if __name__ == "__main__":
    main(tyro.cli(Arguments, description=__doc__))
