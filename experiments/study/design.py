"""The study's robots, baselines, searches and seeds. docs/results.md explains them."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import driven
import measured
import numpy as np
import pandas as pd
from imitation import design as imitation
from zoo.design import ROBOTS, SET_ASIDE

from purejaxgdpo.envs.tasks import joystick
from purejaxgdpo.legged import controller, robot
from purejaxgdpo.runner.storage.folder import Folder

Table = dict[str, Any]
Weights = dict[str, float]
HERE = Path(__file__).resolve().parent
PPO, ORIGINAL = str(HERE / "ppo_with_offsets.py"), str(HERE / "fixed_weights.py")
ERROR, POWER = "metrics/tracking_error", "metrics/power"

UNSEEN = [name for name, x in ROBOTS.items() if x.use == SET_ASIDE]
TUNED_ON, ON_STAIRS = "go2", "anymal-b"
SEARCH_SEED, SEEDS = 100, (40, 41, 42, 43)  # Nothing was developed or chosen on the second.
EPISODES, SETTINGS = 128, 8
ARM, ARM_STEPS = "playground/PandaPickCube", 15_000_000

# MuJoCo Playground's weights for the like terms of its Go1. The task's terms keep the weight 1, as in `gdpo`.
PUBLISHED = {"energy": 1e-3, "torque": 2e-4, "action_change": 0.01, "bounce": 0.5, "wobble": 0.05}
PUBLISHED |= {"posture": 0.5, "foot_slip": 0.1}
ORIGINAL_SETTINGS = [
    dict.fromkeys(joystick.TASK, of_task) | {"track_velocity": 1.0} | dict.fromkeys(PUBLISHED, of_side)
    for of_task in (1.0, 0.4)
    for of_side in (0.03, 0.1, 0.3)
]
# None of those both tracks and steps well, so these lean on the two terms that matter, as the automatic weights do.
ORIGINAL_SETTINGS += [
    {"track_velocity": 1.0, "track_turning": 0.3, "gait": gait, "upright": 0.15} | dict.fromkeys(PUBLISHED, of_side)
    for gait, of_side in ((1.0, 0.03), (1.0, 0.1), (0.5, 0.05))
]


@functools.cache
def model(name: str) -> robot.Robot:
    return robot.read(ROBOTS[name].path)


def _ladder(weights: Weights, lowest: float, highest: float, scatter: float) -> list[Weights]:
    """All terms get a common factor, and each is off that by up to `scatter` times."""
    factors = np.geomspace(lowest, highest, SETTINGS - 1)[:, None]
    factors = factors * scatter ** np.random.default_rng(0).uniform(-1, 1, (len(factors), len(weights)))
    rows = factors * list(weights.values())
    return [{term: float(f"{x:.3g}") for term, x in zip(weights, row, strict=True)} for row in rows]


def candidates(name: str) -> list[Weights]:
    """On a new robot, the carried weights and a ladder around them, with watts and torques scaled to its size."""
    if name == TUNED_ON:
        return [PUBLISHED, *_ladder(PUBLISHED, 0.1, 3.0, scatter=3.0)]
    carried, old, new = best_weights(TUNED_ON), model(TUNED_ON), model(name)
    power = new.mass * new.top_speed / (old.mass * old.top_speed)
    torque = new.mass * new.height / (old.mass * old.height)
    sized = carried | {"energy": carried["energy"] / power, "torque": carried["torque"] / torque**2}
    return [carried, *_ladder(sized, 0.25, 4.0, scatter=1.0)]


def task_cost(runs: pd.DataFrame) -> pd.Series:
    """Per step, of the joystick task's own terms."""
    return -runs[list(joystick.TASK)].sum(axis=1, skipna=False) / runs["episode_length"]


def winner(search: str) -> int | None:
    """The thriftiest setting whose task's cost is within a tenth of the least, of those that mostly stay up if any do.

    By tracking alone, the winner would be a robot that drags its feet, although the gait is a part of the task.
    """
    tried = measured.runs("study", search).set_index("point")
    if tried.empty:
        return None
    stays_up = tried["fall_rate"] < 0.5
    tried = tried[stays_up] if stays_up.any() else tried
    return int(tried[POWER][task_cost(tried) <= 1.1 * task_cost(tried).min()].idxmin())


def best_weights(name: str) -> Weights:
    return candidates(name)[winner(f"{name}-search")]


def _table(algorithm: object, env: object, seeds: Sequence[int] = SEEDS, **more: Any) -> Table:
    names = {"algorithm": str(algorithm), "env": str(env)}
    return names | {"seeds": list(seeds), "eval_episodes": EPISODES, "preset_size": "cpu"} | more


def _search(name: str) -> tuple[str, Table]:
    return f"{name}-search", _table(PPO, ROBOTS[name].path, [SEARCH_SEED], grid={"reward_weights": candidates(name)})


def _original(name: str, seeds: Sequence[int], settings: Sequence[Weights]) -> Table:
    """With no moving average, as for all given weights, since it harms them."""
    return _table(ORIGINAL, ROBOTS[name].path, seeds, config={"ema_decay": 0.0}, grid={"group_weights": list(settings)})


def _baselines(name: str) -> Iterator[tuple[str, Table]]:
    if (point := winner(f"{TUNED_ON}-original-search")) is not None:
        yield f"{name}-original", _original(name, SEEDS, [ORIGINAL_SETTINGS[point]])
    if winner(f"{TUNED_ON}-search") is None:
        return
    yield _search(name)
    if (point := winner(f"{name}-search")) is not None:
        carried_and_searched = [candidates(name)[index] for index in sorted({0, point})]
        yield f"{name}-ppo", _table(PPO, ROBOTS[name].path, grid={"reward_weights": carried_and_searched})


def experiments() -> Iterator[tuple[str, Table]]:
    yield _search(TUNED_ON)
    yield f"{TUNED_ON}-original-search", _original(TUNED_ON, [SEARCH_SEED], ORIGINAL_SETTINGS[:6])
    yield f"{TUNED_ON}-original-search.6", _original(TUNED_ON, [SEARCH_SEED], ORIGINAL_SETTINGS[6:])
    for name in UNSEEN:
        yield f"{name}-gdpo", _table("gdpo", ROBOTS[name].path)
        yield from _baselines(name)

    climber, stairs = ROBOTS[ON_STAIRS].path, {"terrain": "stairs"}
    yield "stairs-gdpo", _table("gdpo", climber, env_options=stairs)
    if winner(f"{ON_STAIRS}-search") is not None:
        yield "stairs-ppo", _table(PPO, climber, env_options=stairs, config={"reward_weights": best_weights(ON_STAIRS)})

    go2, clip = str(ROBOTS["go2"].path), {"motion": imitation.CLIPS["go2"]}
    yield "clip-gdpo", _table("gdpo", go2, env_options=clip)
    yield "clip-ppo", _table("ppo", imitation.PUBLISHED, env_options=clip | {"robot": go2})
    for algorithm in ("gdpo", "ppo"):
        yield f"arm-{algorithm}", _table(algorithm, ARM, config={"total_steps": ARM_STEPS})


def more_columns(name: str, folder: Folder) -> pd.DataFrame:
    """The error of a robot that stands still, if it has a joystick to follow. On stairs, its commands are slower."""
    record = folder.read_record()
    columns = pd.DataFrame(index=range(len(record["runs"])))
    metadata = record["programs"][0].get("controller")
    if not metadata or len((trained := controller.from_metadata(metadata)).motion):
        return columns
    return columns.assign(standing_error=driven.standing_error(trained.top_speed))
