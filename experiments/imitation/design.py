"""A person's walk, and AMP's automatic weight beside three fixed ones. The formulas were chosen on seed 100."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import driven
import measured
import numpy as np
import pandas as pd
from zoo.design import ROBOTS

from purejaxgdpo.legged import clips, robot
from purejaxgdpo.legged.driving import Driver
from purejaxgdpo.runner.storage.folder import Folder

PUBLISHED = f"{Path(__file__).resolve().with_name('published.py')}:make"
AMP = measured.HERE.parent / "examples" / "amp.py"
CLIPS = {name: str(AMP.parent / "clips" / f"{name}-{gait}.csv") for name, gait in (("go2", "trot"), ("g1", "walk"))}
STYLE_WEIGHTS = [0.2, 1.0, 5.0]
CLIPS_SPEED = 0.23  # Of the trot, in m/s.


def experiments() -> Iterator[tuple[str, dict[str, Any]]]:
    def table(algorithm: object, env: object, seeds: int, **options: object) -> dict[str, Any]:
        names = {"algorithm": str(algorithm), "env": str(env)}
        return names | {"env_options": options, "seeds": list(range(seeds)), "eval_episodes": driven.EPISODES}

    go2 = {"robot": str(ROBOTS["go2"].path), "motion": CLIPS["go2"]}
    yield "g1", table("gdpo", ROBOTS["g1"].path, 1, motion=CLIPS["g1"])
    amp = table(AMP, f"{AMP}:make", 1, **go2, top_speed=0.5) | {"config": {"total_steps": 6_000_000}}
    yield "amp", amp
    yield "amp-fixed", amp | {"grid": {"style_weight": STYLE_WEIGHTS}}


def likeness(folder: Folder, run: int) -> dict[str, float]:
    """At the clip's speed, in plain MuJoCo: the distance to its nearest frame, and how far the joints swing."""
    driven.command("export", folder.path, "--run", run)
    driver, go2 = Driver(folder.path / "policy.onnx"), robot.read(ROBOTS["go2"].path)
    driver.command, clip = np.array([CLIPS_SPEED, 0, 0]), clips.read(CLIPS["go2"], go2)[:, go2.places[0][7:]]
    angles = np.array([driver.data.qpos[driver.angles] for _ in itertools.islice(driver.play(None), 50, 500)])
    distances = np.sqrt(np.mean((angles[:, None] - clip) ** 2, axis=2)).min(axis=1)
    return {"distance": distances.mean(), "swing": np.sqrt(angles.var(axis=0).sum() / clip.var(axis=0).sum())}


def more_columns(name: str, folder: Folder) -> pd.DataFrame:
    columns = driven.columns(folder)
    if not name.startswith("amp"):
        return columns
    return columns.join(pd.DataFrame([likeness(folder, run) for run in columns.index]))
