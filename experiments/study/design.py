"""The study's tasks, budgets, seeds and searches. docs/study.md explains them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import measured
import numpy as np

from purejaxgdpo.envs.tasks import velocity

Table = dict[str, Any]
Weights = dict[str, float]


class Robot(NamedTuple):
    env: str
    steps: int
    others: tuple[str, ...]  # The terms whose weights a search varies: all but the task's main ones.
    wave_gb: float = 0.05  # A CPU trains a few runs at a time faster than all at once.
    is_clipped: bool = False  # Its reward is clipped at 0, and the term `residual` is what that adds.
    is_slow: bool = False  # An experiment takes hours, so it is trained and recorded in parts.
    baseline_config: Mapping[str, Any] = {}  # What the baselines have in place of the environment's defaults.
    gdpo_steps: int | None = None  # If it has fewer than the baselines.


def _walker(name: str, steps: int) -> Robot:
    return Robot(f"task/{name}-velocity", steps, velocity.TERMS[1:])


_GO1_OTHERS = (
    *("lin_vel_z", "ang_vel_xy", "orientation", "pose", "stand_still", "dof_pos_limits", "termination"),
    *("feet_air_time", "feet_clearance", "feet_height", "feet_slip", "torques", "energy", "action_rate"),
)
_GO1_PPO = {"num_envs": 1024, "minibatches": 16, "epochs": 4, "learning_rate": 1e-3, "gamma": 0.97, "gae_lambda": 0.95}
_GO1_PPO |= {"entropy_coef": 0.005, "initial_std": 0.5}
_GO1 = Robot("playground/Go1JoystickFlatTerrain", 10_000_000, _GO1_OTHERS, 0.3, True, True, _GO1_PPO, 5_000_000)
ROBOTS = {
    "halfcheetah": _walker("halfcheetah", 1_000_000),
    "ant": _walker("ant", 1_000_000),
    "hopper": _walker("hopper", 2_000_000),
    "walker2d": _walker("walker2d", 2_000_000),
    "pusher": Robot("brax/pusher", 500_000, ("near", "control"), 0.02),
    "go1": _GO1,
}
SEEDS, SEARCH_SEED, EPISODES = 8, 100, 128
SETTINGS, RESCALINGS, RUNS_IN_A_PART = 16, 32, 4
# Each baseline's own setting, and the range of the factor that its search gives to all the varied terms together.
BASELINES = {"ppo": ({}, (0.03, 3.0)), "normalised": ({"reward_normalization": "z_score"}, (0.003, 1.0))}

RESCALED, ABLATED = ("halfcheetah", "ant"), "halfcheetah"
# The method with its original moving average, and weights that are given.
EACH_ALONE = {"groups": {term: [term] for term in velocity.TERMS}, "weighting": "fixed", "ema_decay": 0.99}
# The best of four settings on walker2d. They were not tuned on the robots that use them here.
FIXED = EACH_ALONE | {"group_weights": {"energy": 0.03, "smoothness": 0.03, "posture": 0.03, "impact": 0.1}}
RESCALED_METHODS = {"ppo": ("ppo", {}), "auto": ("gdpo", {"weighting": "auto"}), "fixed": ("gdpo", FIXED)}
ABLATIONS = {
    "whole": FIXED,
    "shared-scale": FIXED | {"normalization": "shared"},
    "one-clip": FIXED | {"combination": "sum_then_clip"},
    "no-warm-up": FIXED | {"warmup_steps": 0},
    "no-average": FIXED | {"ema_decay": 0.0},
    "no-kl": FIXED | {"kl_coef": 0.0},
    "adaptive": FIXED | {"weighting": "adaptive"},
    "adaptive-alone": EACH_ALONE | {"weighting": "adaptive", "group_weights": dict.fromkeys(velocity.TERMS, 1.0)},
}


def _weights(terms: tuple[str, ...], rows: np.ndarray) -> list[Weights]:
    return [{term: float(f"{x:.3g}") for term, x in zip(terms, row, strict=True)} for row in rows]


def candidates(robot: Robot, baseline: str) -> list[Weights]:
    """The environment's own weights, and then a ladder of common factors, each term off it by up to three times."""
    ladder = np.geomspace(*BASELINES[baseline][1], SETTINGS - 1)[:, None]
    scatter = 3 ** np.random.default_rng(0).uniform(-1, 1, (SETTINGS - 1, len(robot.others)))
    settings = _weights(robot.others, np.vstack([np.ones(len(robot.others)), ladder * scatter]))
    if robot.is_clipped and baseline == "ppo":  # Beside lighter costs, the native clip would pay for incurring them.
        return [x | {"residual": float(index == 0)} for index, x in enumerate(settings)]
    return settings


def rescalings() -> list[Weights]:
    return _weights(velocity.TERMS, 10 ** np.random.default_rng(0).uniform(-2, 2, (RESCALINGS, len(velocity.TERMS))))


def winner(name: str, baseline: str) -> int | None:
    """Which candidate had the highest native return, or None until the search is complete."""
    search = measured.runs("study", f"{name}-{baseline}-search")
    return None if len(search) < SETTINGS else int(search.set_index("point")["return"].idxmax())


def _table(
    robot: Robot, algorithm: str, config: Table, weights: Sequence[Weights] = (), seeds: Sequence[int] = range(SEEDS)
) -> Table:
    return {
        "algorithm": algorithm,
        "env": robot.env,
        "seeds": list(seeds),
        "eval_episodes": EPISODES,
        "preset_size": "cpu",
        "max_memory_gb": robot.wave_gb,
        "config": {"total_steps": robot.steps, **config},
        "grid": {"reward_weights": list(weights)} if weights else {},
    }


def _parts(name: str, table: Table) -> Iterator[tuple[str, Table]]:
    seeds, weights = table["seeds"], table["grid"].get("reward_weights", [])
    points_in_a_part = max(1, RUNS_IN_A_PART // len(seeds))
    for point in range(0, max(1, len(weights)), points_in_a_part):
        grid = {"reward_weights": weights[point : point + points_in_a_part]} if weights else {}
        for first in range(0, len(seeds), RUNS_IN_A_PART):
            part = {"grid": grid, "seeds": seeds[first : first + RUNS_IN_A_PART]}
            yield f"{name}.{point}.{seeds[first]}", table | part


def _comparison(name: str, robot: Robot) -> Iterator[tuple[str, Table]]:
    yield f"{name}-gdpo", _table(robot, "gdpo", {"total_steps": robot.gdpo_steps or robot.steps})
    for baseline, (own, _) in BASELINES.items():
        config, weights = {**robot.baseline_config, **own}, candidates(robot, baseline)
        yield f"{name}-{baseline}-search", _table(robot, "ppo", config, weights, [SEARCH_SEED])
        if (best := winner(name, baseline)) is not None:
            yield f"{name}-{baseline}", _table(robot, "ppo", config, [weights[i] for i in sorted({0, best})])


def experiments() -> Iterator[tuple[str, Table]]:
    for name, robot in ROBOTS.items():
        for experiment in _comparison(name, robot):
            yield from _parts(*experiment) if robot.is_slow else [experiment]
    for name in RESCALED:
        for method, (algorithm, config) in RESCALED_METHODS.items():
            yield f"rescaled-{name}-{method}", _table(ROBOTS[name], algorithm, config, rescalings(), [0])
    for part, config in ABLATIONS.items():
        yield f"ablation-{part}", _table(ROBOTS[ABLATED], "gdpo", config)
