"""Train `gdpo` with no weights, and under limits, against `ppo`. Each run's results go to scores.csv beside this file.

Stop it at any time: the same command goes on where it stopped. `python experiments/rebuild.py` rewrites the docs.
"""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import tomli_w
import tyro

from purejaxgdpo import envs
from purejaxgdpo.analysis import diagnosis, results
from purejaxgdpo.core.contract import Policy
from purejaxgdpo.runner.folder import figures

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))
import recording  # noqa: E402
from no_tuning.tasks import DEVELOPMENT, HELD_OUT, LIMITED, QUIET  # noqa: E402

EPISODES = 256
METHODS = {"auto": ("gdpo", {"weighting": "auto"}), "ppo": ("ppo", {}), "by-hand": ("gdpo", {"weighting": "fixed"})}


@dataclass
class Arguments:
    tasks: tuple[str, ...] = (*DEVELOPMENT, *HELD_OUT, QUIET)
    methods: tuple[str, ...] = ("random", *METHODS, "limits", "sweep")  # The last two are for the tasks with limits.
    seeds: int = 8  # A sweep has 16 weights of one seed each, whatever this is.
    runs: Path = Path("runs/experiments")  # Where the run folders go.


def located(task: str) -> str:
    return str(HERE / task) if ":" in task else task


def random_scores(task: str) -> pd.DataFrame:
    env = envs.make(located(task))
    policy = Policy(lambda memory, observation, key: (memory, env.action_space.random(key)))
    scores = jax.jit(lambda key: envs.evaluate(env, policy, key, EPISODES))(jax.random.key(0))
    return pd.DataFrame([{"seed": 0} | {name: float(x) for name, x in scores.items()}])


def trained_scores(task: str, settings: dict[str, Any], runs: Path) -> pd.DataFrame:
    file = runs / "no-tuning" / (re.sub(r"\W+", "-", task) + ".toml")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(tomli_w.dumps({"env": located(task), "eval_episodes": EPISODES} | settings), "utf-8")
    folder = recording.train(file, runs)
    symptoms = "; ".join(f"{x.where}: {x.symptom}" for x in diagnosis.diagnose(results.load([folder.path])))
    summary = json.loads(folder.summary.read_text("utf-8"))["runs"]
    print(task, settings["algorithm"], symptoms or "no symptom")
    return pd.DataFrame(
        {"seed": x["seed"], "weight": next(iter(x["grid"].values()), None)} | figures(x) for x in summary
    )


def scores(task: str, method: str, arguments: Arguments) -> pd.DataFrame:
    if method == "random":
        return random_scores(task)
    settings: dict[str, Any] = {"seeds": arguments.seeds}
    if method in METHODS:
        settings |= dict(zip(("algorithm", "config"), METHODS[method], strict=True))
    elif method == "limits":
        limited = LIMITED[task]
        settings |= {"algorithm": "gdpo", "config": {"weighting": "auto", "at_least": {limited.term: limited.bound}}}
    else:
        weights = np.geomspace(1, LIMITED[task].heaviest, 16).round(3).tolist()
        settings = {"algorithm": "ppo", "grid": {f"reward_weights.{LIMITED[task].term}": weights}}
    return trained_scores(task, settings, arguments.runs)


def main(arguments: Arguments) -> None:
    path = HERE / "scores.csv"
    for task in arguments.tasks:
        for method in (x for x in arguments.methods if x not in ("limits", "sweep") or task in LIMITED):
            table = scores(task, method, arguments).assign(task=task, method=method)
            term = {**DEVELOPMENT, **HELD_OUT, QUIET: "quiet"}.get(task)
            table["term"] = table.get(f"rewards/{term}")
            table["limited"] = table[f"per_step/{LIMITED[task].term}"] if task in LIMITED else None
            table = table.reindex(columns=["task", "method", "seed", "weight", "return", "term", "limited"])
            others = [pd.read_csv(path).query("task != @task or method != @method")] if path.exists() else []
            table = pd.concat([*others, table.dropna(axis=1, how="all")]).reindex(columns=table.columns)
            table.sort_values(["task", "method"], kind="stable").to_csv(path, index=False, float_format="%.5g")


if __name__ == "__main__":
    main(tyro.cli(Arguments, description=__doc__))
