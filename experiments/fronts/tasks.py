"""How a front is judged. The reference points were fixed before any run.

This needs none of purejaxgdpo, so that a peer's environment can use it.
"""

from pathlib import Path
from typing import NamedTuple

import moocore
import pandas as pd


class Task(NamedTuple):
    reference: dict[str, float]  # The objectives, and the corner from which the hypervolume is measured.
    episodes: int  # For each preference.
    sweep: tuple[float, ...] = ()  # PPO's weights on `control`. Together its runs take as many steps as the front.


SEA, FRUIT, ROBOT = "task/deep-sea-treasure", "task/fruit-tree", "task/point-robot"
# A walker's reference point is no progress, and the most that its actions can cost in an episode.
TASKS = {
    SEA: Task({"treasure": 0.0, "time": -25.0}, 1),
    FRUIT: Task(dict.fromkeys(("protein", "carbs", "fats", "vitamins", "minerals", "water"), 0.0), 1),
    ROBOT: Task({"completion": 0.0, "collision": -10.0, "energy": -2.0}, 128),
    "brax/halfcheetah": Task({"forward": 0.0, "control": -600.0}, 16, (1.0, 3.0, 8.0, 30.0)),
    "brax/hopper": Task({"forward": 0.0, "control": -3.0}, 16, (1.0, 100.0, 400.0, 2000.0)),
    "brax/ant": Task({"forward": 0.0, "control": -4000.0}, 16, (0.5, 1.5, 4.0, 12.0)),
}
SEEDS, WALKER_STEPS, WALKER_POINTS = 5, 3_000_000, 51
SCALES = (1e-3, 1e3)  # Of the point robot's collisions.
PEER = Path(__file__).with_name("peer.csv")


def short(task: str) -> str:
    return task.partition("/")[2]


def scores(task: str, points: pd.DataFrame) -> dict[str, float]:
    """The hypervolume of one seed's points, and a walker's best sums of `forward` and of `control`."""
    reference = pd.Series(TASKS[task].reference)
    values = points[reference.index].astype(float).dropna()
    ends = {"fastest": values["forward"].max(), "thriftiest": values["control"].max()} if TASKS[task].sweep else {}
    return {"hypervolume": moocore.hypervolume(values.to_numpy(), ref=reference.to_numpy(), maximise=True), **ends}
