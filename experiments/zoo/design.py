"""Real robots, each trained from its model file alone. No robot has a setting of its own."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import driven
import menagerie
import pandas as pd
import robot_data

from purejaxgdpo.runner.storage.folder import Folder

DEVELOPED, HELD_OUT, SET_ASIDE = "developed on", "held out", "set aside"


class Robot(NamedTuple):
    title: str
    legs: int
    use: str  # The task's formulas were chosen on some. Those that are set aside are only ever checked to stand.
    file: str  # Under Menagerie's folder, or for a URDF under that of example-robot-data.

    @property
    def path(self) -> Path:
        return (robot_data if self.file.endswith(".urdf") else menagerie).folder() / self.file


ROBOTS = {
    "go1": Robot("Go1", 4, DEVELOPED, "unitree_go1/go1.xml"),
    "spot": Robot("Spot", 4, DEVELOPED, "boston_dynamics_spot/spot.xml"),
    "go2": Robot("Go2", 4, DEVELOPED, "go2_description/urdf/go2.urdf"),
    "anymal-c": Robot("ANYmal C", 4, DEVELOPED, "anymal_c_simple_description/urdf/anymal.urdf"),
    "g1": Robot("G1", 2, DEVELOPED, "unitree_g1/g1.xml"),
    "berkeley": Robot("Berkeley Humanoid", 2, DEVELOPED, "berkeley_humanoid/berkeley_humanoid.xml"),
    "barkour": Robot("Barkour", 4, HELD_OUT, "google_barkour_vb/barkour_vb.xml"),
    "a1": Robot("A1", 4, HELD_OUT, "a1_description/urdf/a1.urdf"),
    "solo": Robot("Solo 12", 4, HELD_OUT, "solo_description/robots/solo12.urdf"),
    "hyq": Robot("HyQ", 4, HELD_OUT, "hyq_description/robots/hyq_no_sensors.urdf"),
    "h1": Robot("H1", 2, HELD_OUT, "unitree_h1/h1.xml"),
    "op3": Robot("OP3", 2, HELD_OUT, "robotis_op3/op3.xml"),
    "b1": Robot("B1", 4, SET_ASIDE, "b1_description/urdf/b1.urdf"),
    "anymal-b": Robot("ANYmal B", 4, SET_ASIDE, "anymal_b_simple_description/robots/anymal.urdf"),
    "laikago": Robot("Laikago", 4, SET_ASIDE, "laikago_description/urdf/laikago.urdf"),
    "t1": Robot("Booster T1", 2, SET_ASIDE, "booster_t1/t1.xml"),
}
TRAINED = {name: robot for name, robot in ROBOTS.items() if robot.use != SET_ASIDE}


def experiments() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, robot in TRAINED.items():  # The formulas were chosen on seed 100.
        yield name, {"algorithm": "gdpo", "env": str(robot.path), "seeds": [0], "eval_episodes": driven.EPISODES}


def more_columns(name: str, folder: Folder) -> pd.DataFrame:
    return driven.columns(folder)
