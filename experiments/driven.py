"""The figures of a run folder's exported policies on the robot's full model, in MuJoCo's C engine."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import recording

from purejaxgdpo.legged import controller, episodes
from purejaxgdpo.runner.storage.folder import Folder

EPISODES = 128
FIGURES = ("tracking_error", "fall_rate", "joint_error")


def command(*words: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "purejaxgdpo", *map(str, words)], text=True)


def standing_error(top_speed: float) -> float:
    """The mean speed that the joystick asks for."""
    draws = np.random.default_rng(0).uniform(size=(100_000, 4))
    return float(np.mean([np.linalg.norm(episodes.command(x, top_speed)[:2]) for x in draws]))


def columns(folder: Folder) -> pd.DataFrame:
    """A row for each run, which also has what its figures are set against."""
    record, rows = folder.read_record(), []
    for number, run in reversed(list(enumerate(record["runs"]))):  # So that the first run's export stays.
        command("export", folder.path, "--run", number)
        figures = json.loads(command("drive", folder.path, "--json", "--episodes", EPISODES))
        robot = controller.from_metadata(record["programs"][run["program"]]["controller"])
        standing = figures["standing_error"] if len(robot.motion) else standing_error(robot.top_speed)
        row = {"height": robot.default_root_pose[2], "standing_error": standing}
        if (waited := folder.path / recording.WAITED).exists():
            row["seconds"] = float(waited.read_text()) / len(record["runs"])
        rows.insert(0, row | {f"drive/{name}": figures[name] for name in FIGURES if name in figures})
    return pd.DataFrame(rows)
