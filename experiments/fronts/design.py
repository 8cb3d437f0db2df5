"""The runs of `gdpo-front`, and PPO's sweeps beside them."""

import json
from collections.abc import Iterator
from typing import Any

import pandas as pd
from fronts.tasks import FRUIT, ROBOT, SCALES, SEA, SEEDS, TASKS, WALKER_POINTS, WALKER_STEPS, scores, short

from purejaxgdpo.analysis.fronts import measuring
from purejaxgdpo.runner.evaluation.under_preferences import Explorer
from purejaxgdpo.runner.storage.folder import Folder

FRONTS = {f"{short(task)}-front": task for task in TASKS}


def experiments() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, task in FRONTS.items():
        known, table = TASKS[task], {"env": task, "seeds": SEEDS, "preset_size": "cpu"}
        config = {"objectives": list(known.reference)} | ({"total_steps": WALKER_STEPS} if known.sweep else {})
        grid = {"reward_weights.collision": [1.0, *SCALES]} if task == ROBOT else {}
        yield name, table | {"algorithm": "gdpo-front", "config": config, "grid": grid}
        if known.sweep:
            table |= {"algorithm": "ppo", "eval_episodes": known.episodes}
            table |= {"config": {"total_steps": WALKER_STEPS // len(known.sweep)}}
            yield f"{short(task)}-sweep", table | {"grid": {"reward_weights.control": list(known.sweep)}}


def more_columns(name: str, folder: Folder) -> pd.DataFrame:
    """Each run's front. Where the true one is known the actions are greedy, since sampled ones can lie beyond it."""
    if name not in FRONTS:
        return pd.DataFrame()
    task, summary = FRONTS[name], json.loads(folder.summary.read_text("utf-8"))
    runs, count = range(len(summary["runs"])), WALKER_POINTS if TASKS[task].sweep else None
    measured = measuring.measure(Explorer(folder), runs, count, TASKS[task].episodes, greedy=task in (SEA, FRUIT))
    rows = (scores(task, pd.DataFrame([point["rewards"] for point in run["points"]])) for run in measured["runs"])
    return pd.DataFrame(rows).assign(seconds=(summary["train_seconds"] + summary["compile_seconds"]) / len(runs))
