"""Stairs and bumps, with nothing but the option `terrain`, beside `ppo` with legged_gym's reward."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import driven
import pandas as pd
from zoo.design import ROBOTS

from purejaxgdpo.runner.storage.folder import Folder

PUBLISHED = f"{Path(__file__).resolve().with_name('published.py')}:make"
ROWS = {  # The formulas were chosen on seed 100.
    "go2-stairs": "Go2 on stairs",
    "go2-stairs-ppo": "The same, `ppo` with legged_gym's reward",
    "berkeley-rough": "Berkeley Humanoid on bumps",
}


def experiments() -> Iterator[tuple[str, dict[str, Any]]]:
    go2, berkeley = str(ROBOTS["go2"].path), str(ROBOTS["berkeley"].path)
    one_seed, two_seeds = ({"eval_episodes": driven.EPISODES, "seeds": seeds} for seeds in ([0], [0, 1]))
    stairs, rough = {"terrain": "stairs"}, {"terrain": "rough"}
    yield "go2-stairs", one_seed | {"algorithm": "gdpo", "env": go2, "env_options": stairs}
    yield "go2-stairs-ppo", two_seeds | {"algorithm": "ppo", "env": PUBLISHED, "env_options": stairs | {"robot": go2}}
    yield "berkeley-rough", one_seed | {"algorithm": "gdpo", "env": berkeley, "env_options": rough}


def more_columns(name: str, folder: Folder) -> pd.DataFrame:
    return driven.columns(folder)
