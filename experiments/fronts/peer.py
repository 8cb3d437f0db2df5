"""Pareto Q-learning from MORL-Baselines, which is exact on these two tasks once it has converged.

Run it in an environment of its own:

python3 -m venv morl && morl/bin/pip install morl-baselines && morl/bin/python experiments/fronts/peer.py
"""

import sys
import time
from pathlib import Path

import mo_gymnasium
import numpy as np
import pandas as pd
from morl_baselines.multi_policy.pareto_q_learning.pql import PQL

sys.path.append(str(Path(__file__).resolve().parents[1]))
from fronts.tasks import FRUIT, PEER, SEA, SEEDS, TASKS, scores

NAMES = {SEA: "deep-sea-treasure-v0", FRUIT: "fruit-tree-v0"}
CHECK_EVERY, MOST_STEPS, MOST_SECONDS = 1_000, 200_000, 75


def run(task: str, seed: int) -> dict:
    """It stops as soon as its policies earn the whole front, or its time is up. Only training is timed."""
    env, trial = mo_gymnasium.make(NAMES[task]), mo_gymnasium.make(NAMES[task])
    names, corner = list(TASKS[task].reference), np.array(list(TASKS[task].reference.values()))

    def scored(points: list, seconds: float) -> dict:
        return {
            "task": task,
            "seed": seed,
            **scores(task, pd.DataFrame(list(points), columns=names)),
            "seconds": seconds,
        }

    best = scored(env.unwrapped.pareto_front(gamma=1.0), 0)["hypervolume"]
    agent, seconds = PQL(env, corner, gamma=1.0, seed=seed, log=False), 0.0
    for steps in range(CHECK_EVERY, MOST_STEPS + 1, CHECK_EVERY):
        began = time.perf_counter()
        agent.train(steps, trial)
        seconds += time.perf_counter() - began
        row = scored(agent._eval_all_policies(trial), seconds)
        if row["hypervolume"] >= 0.9999 * best or seconds > MOST_SECONDS:
            break
    print(row, steps, flush=True)
    return row


if __name__ == "__main__":
    rows = pd.DataFrame(run(task, seed) for task in NAMES for seed in range(SEEDS))
    rows.to_csv(PEER, index=False, float_format="%.6g", lineterminator="\n")
