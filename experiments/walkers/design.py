"""The study's tasks, budgets, seeds and searches. docs/study.md explains them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import measured
import numpy as np
import pandas as pd
from walkers.ablated import PARTS

from purejaxgdpo.envs.tasks import velocity
from purejaxgdpo.runner.storage.folder import Folder

Table = dict[str, Any]
Weights = dict[str, float]
HERE = Path(__file__).resolve().parent
ERROR = "metrics/tracking_error"
EPISODES, RESCALINGS, RUNS_IN_A_PART, SEARCH_SEED = 128, 32, 4, 100
FIRST_GDPO_SEED = 30  # Its results on lower seeds were known when the rule was last changed.
# Each baseline's own setting, and the range of the factor that its search gives to all the varied terms together.
BASELINES = {"ppo": ({}, (0.03, 3.0)), "normalised": ({"reward_normalization": "z_score"}, (0.003, 1.0))}


class Search(NamedTuple):
    settings: int = 16
    finalists: int = 3
    final_seeds: tuple[int, ...] = (101, 102)


class Robot(NamedTuple):
    env: str
    steps: int
    others: tuple[str, ...]  # The terms whose weights a search varies: all but the task's main ones.
    standing_error: float = np.inf  # The mean command, if it has one to follow.
    wave_gb: float = 0.05  # A CPU trains a few runs at a time faster than all at once.
    seeds: int = 8
    gdpo_seeds: int = 8
    searches: Mapping[str, Search] = dict.fromkeys(BASELINES, Search())
    is_clipped: bool = False  # Its reward is clipped at 0, and the term `residual` is what that adds.
    is_slow: bool = False  # It is trained and recorded in parts.
    env_options: Mapping[str, Any] = {}
    baseline_config: Mapping[str, Any] = {}  # What the baselines have in place of the environment's defaults.
    config: Mapping[str, Any] = {}  # What all methods have in place of the environment's defaults.
    gdpo_steps: int | None = None  # If it has fewer than the baselines.
    raw_env: str | None = None  # What `gdpo` trains on, if the baselines' environment has been weighed for them.


def _walker(name: str, steps: int, **more: Any) -> Robot:
    """Its command is drawn evenly from a quarter of the top speed to all of it."""
    return Robot(f"task/{name}-velocity", steps, velocity.TERMS[1:], 0.625 * velocity.ROBOTS[name].top_speed, **more)


_GO1_PPO = {"num_envs": 1024, "minibatches": 16, "epochs": 4, "learning_rate": 1e-3, "gamma": 0.97, "gae_lambda": 0.95}
_GO1 = Robot(
    "playground/Go1JoystickFlatTerrain",
    10_000_000,
    (
        *("lin_vel_z", "ang_vel_xy", "orientation", "pose", "stand_still", "dof_pos_limits", "termination"),
        *("feet_air_time", "feet_clearance", "feet_height", "feet_slip", "torques", "energy", "action_rate"),
    ),
    standing_error=measured.standing_error("playground/Go1JoystickFlatTerrain"),
    wave_gb=0.3,
    gdpo_seeds=4,
    searches={"ppo": Search(16, 2, (101,)), "normalised": Search(16, 1, ())},
    is_clipped=True,
    is_slow=True,
    env_options={"mirror": False},
    baseline_config=_GO1_PPO | {"entropy_coef": 0.005, "initial_std": 0.5},
    gdpo_steps=5_000_000,
)
_QUADRUPED = Robot(
    f"{HERE / 'weighed_quadruped.py'}:Weighed",
    5_000_000,
    ("energy", "torque", "action_change", "bounce", "wobble", "tilt", "posture", "foot_slip"),
    standing_error=0.593,  # The mean length of a command that is even within ±1 and ±0.5 m/s.
    wave_gb=0.3,
    seeds=4,
    gdpo_seeds=4,
    searches={"ppo": Search(6, 2, (101,))},
    raw_env=f"{HERE.parents[1] / 'examples' / 'quadruped' / 'quadruped.py'}:make",
)
ROBOTS = {
    "quadruped": _QUADRUPED,
    "go1": _GO1,
    "halfcheetah": _walker("halfcheetah", 1_000_000),
    # The baselines' weights were searched with these settings, so all methods keep them.
    "ant": _walker("ant", 1_000_000, env_options={"start_height": 0.55}),
    "hopper": _walker("hopper", 2_000_000, config={"gae_lambda": 0.95}),
    "walker2d": _walker("walker2d", 2_000_000, config={"gamma": 0.99}),
    "pusher": Robot("brax/pusher", 500_000, ("near", "control"), wave_gb=0.02),
}
RAW_SUM_SEEDS = 2

# The method with its original moving average, and weights that are given.
EACH_ALONE = {"groups": {term: [term] for term in velocity.TERMS}, "weighting": "fixed", "ema_decay": 0.99}
# The best of four settings on walker2d. They were not tuned on the robots that use them here.
FIXED = EACH_ALONE | {"group_weights": {"energy": 0.03, "smoothness": 0.03, "posture": 0.03, "impact": 0.1}}
EQUAL = EACH_ALONE | {"group_weights": dict.fromkeys(velocity.TERMS, 1.0)}
RESCALED = "halfcheetah"
RESCALED_METHODS = {"ppo": ("ppo", {}), "auto": ("gdpo", {"weighting": "auto"}), "fixed": ("gdpo", FIXED)}

# The automatic rule, without each of its parts.
RULE_ABLATED, RULE_SEEDS = ("ant",), range(FIRST_GDPO_SEED, FIRST_GDPO_SEED + 4)
ORIGINAL_PARTS = {
    "shared-scale": {"normalization": "shared"},
    "one-clip": {"combination": "sum_then_clip"},
    "no-warm-up": {"warmup_steps": 0},
    "no-average": {"ema_decay": 0.0},
    "no-kl": {"kl_coef": 0.0},
}

# The original method, without each of its parts, on a dense task and on one whose only gain is the goal.
DENSE = ROBOTS["halfcheetah"]
SPARSE = Robot("gymnax/MountainCarContinuous-v0", 300_000, (), wave_gb=0.2)
_SPARSE_GROUPS = {"groups": {"goal": ["goal"], "control": ["control"]}, "weighting": "fixed", "ema_decay": 0.99}
_SPARSE_FIXED, _SPARSE_EQUAL = (_SPARSE_GROUPS | {"group_weights": {"control": x}} for x in (0.1, 1.0))


def _original(fixed: Table, equal: Table) -> dict[str, Table]:
    configs = {"whole": fixed} | {part: fixed | change for part, change in ORIGINAL_PARTS.items()}
    adaptive = {"weighting": "adaptive"}
    return configs | {"adaptive": fixed | adaptive, "equal": equal, "adaptive-alone": equal | adaptive}


def does_the_task(robot: Robot, runs: pd.DataFrame) -> pd.Series:
    """With at most half of the error of standing still, and a fall in fewer than half of the episodes."""
    return (runs[ERROR] <= robot.standing_error / 2) & (runs["fall_rate"] < 0.5)


def more_columns(name: str, folder: Folder) -> pd.DataFrame:
    """What each run took, and when its training episodes first did the task, over a twentieth of the run."""
    robot, curves = ROBOTS.get(name.partition("-")[0]), pd.read_csv(folder.metrics).groupby("run")

    def first(run: pd.DataFrame) -> float:
        if robot is None:
            return np.nan
        recent = run[[ERROR, "fall_rate"]].rolling(max(1, len(run) // 20), min_periods=1).mean()
        return run["env_steps"][does_the_task(robot, recent)].min()

    seconds = json.loads(folder.summary.read_text("utf-8"))["train_seconds"] / len(curves)
    return pd.DataFrame({"steps_to_task": [first(run) for _, run in curves]}).assign(seconds=seconds)


def _weights(terms: tuple[str, ...], rows: np.ndarray) -> list[Weights]:
    return [{term: float(f"{x:.3g}") for term, x in zip(terms, row, strict=True)} for row in rows]


def candidates(robot: Robot, baseline: str) -> list[Weights]:
    """The environment's own weights, and then a ladder of common factors, each term off it by up to three times."""
    ladder = np.geomspace(*BASELINES[baseline][1], robot.searches[baseline].settings - 1)[:, None]
    scatter = 3 ** np.random.default_rng(0).uniform(-1, 1, (len(ladder), len(robot.others)))
    settings = _weights(robot.others, np.vstack([np.ones(len(robot.others)), ladder * scatter]))
    if robot.is_clipped and baseline == "ppo":  # Beside lighter costs, the native clip would pay for incurring them.
        return [x | {"residual": float(index == 0)} for index, x in enumerate(settings)]
    return settings


def rescalings() -> list[Weights]:
    return _weights(velocity.TERMS, 10 ** np.random.default_rng(0).uniform(-2, 2, (RESCALINGS, len(velocity.TERMS))))


def _ranked(robot: Robot, runs: pd.DataFrame) -> list[int]:
    """Candidates by how many of their seeds do the task, and then by their native return."""
    scores = runs.assign(done=does_the_task(robot, runs)).groupby("point")[["done", "return"]].mean()
    return scores.sort_values(["done", "return"], ascending=False).index.tolist()


def finalists(name: str, baseline: str) -> list[int]:
    """None until every candidate has been tried."""
    search, tried = ROBOTS[name].searches[baseline], measured.runs("walkers", f"{name}-{baseline}-search")
    return _ranked(ROBOTS[name], tried)[: search.finalists] if len(tried) == search.settings else []


def finals(name: str, baseline: str) -> pd.DataFrame:
    """The finalists' further runs. `point` is the candidate."""
    runs = measured.runs("walkers", f"{name}-{baseline}-final")
    return runs.assign(point=runs["point"].map(dict(enumerate(finalists(name, baseline)))))


def winner(name: str, baseline: str) -> int | None:
    """The best finalist over all of its seeds, or None until all have been run."""
    best, further = finalists(name, baseline), finals(name, baseline)
    if not best or len(further) < len(best) * len(ROBOTS[name].searches[baseline].final_seeds):
        return None
    tried = measured.runs("walkers", f"{name}-{baseline}-search")
    return _ranked(ROBOTS[name], pd.concat([tried[tried["point"].isin(best)], further]))[0]


def second_choice(name: str) -> int | None:
    """The search's closest tracker, where most seeds of PPO's winner fail the task."""
    robot, won = ROBOTS[name], measured.runs("walkers", f"{name}-ppo-{winner(name, 'ppo')}")
    if won.empty or np.isinf(robot.standing_error) or does_the_task(robot, won).mean() >= 0.5:
        return None
    return int(measured.runs("walkers", f"{name}-ppo-search").set_index("point")[ERROR].idxmin())


def _table(robot: Robot, algorithm: str, config: Table, seeds: Sequence[int], **grid: Sequence[Any]) -> Table:
    return {
        "algorithm": algorithm,
        "env": robot.env,
        "env_options": dict(robot.env_options),
        "seeds": list(seeds),
        "eval_episodes": EPISODES,
        "preset_size": "cpu",
        "max_memory_gb": robot.wave_gb,
        "config": {"total_steps": robot.steps, **robot.config, **config},
        "grid": {name: list(values) for name, values in grid.items()},
    }


def _parts(name: str, table: Table) -> Iterator[tuple[str, Table]]:
    seeds, weights = table["seeds"], table["grid"].get("reward_weights", [])
    points_in_a_part = max(1, RUNS_IN_A_PART // len(seeds))
    for point in range(0, max(1, len(weights)), points_in_a_part):
        grid = {"reward_weights": weights[point : point + points_in_a_part]} if weights else {}
        for first in range(0, len(seeds), RUNS_IN_A_PART):
            part = {"grid": grid, "seeds": seeds[first : first + RUNS_IN_A_PART]}
            yield f"{name}.{point}.{seeds[first]}", table | part


def _baseline(name: str, robot: Robot, baseline: str) -> Iterator[tuple[str, Table]]:
    """Its search, its finals, and then the environment's own weights and the winner on seeds that chose nothing."""
    config, weights = {**robot.baseline_config, **BASELINES[baseline][0]}, candidates(robot, baseline)

    def stage(title: object, points: Sequence[int], seeds: Sequence[int]) -> tuple[str, Table]:
        chosen = [weights[point] for point in points]
        return f"{name}-{baseline}-{title}", _table(robot, "ppo", config, seeds, reward_weights=chosen)

    yield stage("search", range(len(weights)), [SEARCH_SEED])
    if not robot.raw_env:
        yield stage(0, [0], range(robot.seeds))
    if len(best := finalists(name, baseline)) > 1:
        yield stage("final", best, robot.searches[baseline].final_seeds)
    if (point := winner(name, baseline)) is not None and (point or robot.raw_env):
        yield stage(point, [point], range(robot.seeds))
    if baseline == "ppo" and (point := second_choice(name)) is not None:
        yield stage("closest", [point], range(robot.seeds))


def _comparison(name: str, robot: Robot) -> Iterator[tuple[str, Table]]:
    raw = robot._replace(env=robot.raw_env or robot.env)
    seeds = range(FIRST_GDPO_SEED, FIRST_GDPO_SEED + robot.gdpo_seeds)
    yield f"{name}-gdpo", _table(raw, "gdpo", {"total_steps": robot.gdpo_steps or robot.steps}, seeds)
    if robot.raw_env:
        yield f"{name}-raw-sum", _table(raw, "ppo", {}, range(RAW_SUM_SEEDS))
    for baseline in robot.searches:
        yield from _baseline(name, robot, baseline)


def _ablations() -> Iterator[tuple[str, Table]]:
    fork = str(HERE / "ablated.py")
    each_left_out = [{part: float(part != left_out) for part in PARTS} for left_out in PARTS]
    for name in RULE_ABLATED:
        yield f"{name}-parts", _table(ROBOTS[name], fork, {}, RULE_SEEDS, kept=each_left_out)
    costs_only = _QUADRUPED._replace(env=str(_QUADRUPED.raw_env))  # The walkers' rewards already pay for staying up.
    yield "quadruped-no-offsets", _table(costs_only, fork, {"kept": {"offsets": 0.0}}, RULE_SEEDS[:2])
    for part, config in _original(FIXED, EQUAL).items():
        yield f"ablation-{part}", _table(DENSE, "gdpo", config, range(DENSE.seeds))
    for part, config in (_original(_SPARSE_FIXED, _SPARSE_EQUAL) | {"auto": {"task": ["goal"]}}).items():
        yield f"sparse-{part}", _table(SPARSE, "gdpo", config, range(SPARSE.seeds))


def experiments() -> Iterator[tuple[str, Table]]:
    for name, robot in ROBOTS.items():
        for experiment in _comparison(name, robot):
            yield from _parts(*experiment) if robot.is_slow else [experiment]
    for method, (algorithm, config) in RESCALED_METHODS.items():
        table = _table(ROBOTS[RESCALED], algorithm, config, [0], reward_weights=rescalings())
        # That the side terms' units change nothing is the point here. A file that names its format may set them.
        yield f"rescaled-{RESCALED}-{method}", table | {"format": 4}
    yield from _ablations()
