"""A Go1 that can't sense its own velocity: taught by one that sees everything, and trained directly for as long.

Each stage needs the folder of the one before, so this is a script. Give it the seeds to run, by default 0.
"""

import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import recording

from purejaxgdpo.runner.storage.folder import Folder

HERE, RUNS = Path(__file__).resolve().parent, Path("runs/experiments/distill")
BLIND = ("--env-options", "critic_only=state[0:3]")
WITH_HISTORY = (*BLIND, "history=3")


def train(stage: str, seed: int, algorithm: str, *words: object) -> dict:
    folder = Folder(RUNS / f"{stage}-{seed}")
    if not folder.summary.exists():
        start = ["train", algorithm, "--env", "playground/Go1JoystickFlatTerrain", "--eval-episodes", 128, *words]
        words = ["resume", folder.path] if folder.record.exists() else [*start, "--seed", seed, "--out", folder.path]
        subprocess.run([sys.executable, "-m", "purejaxgdpo", *map(str, words)], check=True)
    summary = folder.read_summary()
    (run,) = summary["runs"]
    more = {"task": run["task"]["return"], "env_steps": run["env_steps"], "seconds": summary["train_seconds"]}
    recording.store(recording.run_table(summary).assign(**more), f"{stage}.0.{seed}", HERE / "results.csv")
    return summary


for seed in map(int, sys.argv[1:] or [0]):
    teacher = train("teacher", seed, "gdpo", "--env-options", "critic_only=none")
    student = train("history", seed, "distill", "--teacher", RUNS / f"teacher-{seed}", *WITH_HISTORY)
    train("gru", seed, "distill", "--teacher", RUNS / f"teacher-{seed}", *BLIND, "--memory", "gru")
    tuned = train("on", seed, "gdpo", "--init-from", RUNS / f"history-{seed}", *WITH_HISTORY, "--total-steps", 10**6)
    steps = tuned["steps_per_second"] * (teacher["train_seconds"] + student["train_seconds"])
    train("direct", seed, "gdpo", *WITH_HISTORY, "--total-steps", int(round(steps, -5)))
