"""What each part of the method is worth, and terms in any units. docs/results.md shows them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from parts.ablated import PARTS

from purejaxgdpo.envs.tasks import velocity

Table = dict[str, Any]
HERE = Path(__file__).resolve().parent
ABLATED, QUADRUPED = str(HERE / "ablated.py"), f"{HERE.parents[1] / 'examples' / 'quadruped' / 'quadruped.py'}:make"
ERROR = "metrics/tracking_error"
EPISODES, RESCALINGS = 128, 32
FRESH_SEEDS = range(30, 38)  # The rule's results on lower ones were known when it was last changed.
STEPS = {"halfcheetah": 1_000_000, "ant": 1_000_000, "hopper": 2_000_000, "walker2d": 2_000_000}


class Task(NamedTuple):
    env: str
    steps: int
    wave_gb: float = 0.05  # A CPU trains a few runs at a time faster than all at once.
    env_options: Mapping[str, Any] = {}


DENSE = Task("task/halfcheetah-velocity", STEPS["halfcheetah"])
SPARSE = Task("gymnax/MountainCarContinuous-v0", 300_000, 0.2)
ANT = Task("task/ant-velocity", STEPS["ant"], env_options={"start_height": 0.55})

# The method with its original moving average, and weights that are given.
_ORIGINAL = {"weighting": "fixed", "ema_decay": 0.99}
_EACH_ALONE = _ORIGINAL | {"groups": {term: [term] for term in velocity.TERMS}}
# The best of four settings on walker2d.
FIXED = _EACH_ALONE | {"group_weights": {"energy": 0.03, "smoothness": 0.03, "posture": 0.03, "impact": 0.1}}
EQUAL = _EACH_ALONE | {"group_weights": dict.fromkeys(velocity.TERMS, 1.0)}
_SPARSE_GROUPS = _ORIGINAL | {"groups": {"goal": ["goal"], "control": ["control"]}}
_SPARSE_FIXED, _SPARSE_EQUAL = (_SPARSE_GROUPS | {"group_weights": {"control": x}} for x in (0.1, 1.0))
RESCALED = {"ppo": ("ppo", {}), "auto": ("gdpo", {"weighting": "auto"}), "fixed": ("gdpo", FIXED)}
ORIGINAL_PARTS = {
    "shared-scale": {"normalization": "shared"},
    "one-clip": {"combination": "sum_then_clip"},
    "no-warm-up": {"warmup_steps": 0},
    "no-average": {"ema_decay": 0.0},
    "no-kl": {"kl_coef": 0.0},
}


def standing_error(walker: str) -> float:
    """Its command is drawn evenly from a quarter of the top speed to all of it."""
    return 0.625 * velocity.ROBOTS[walker].top_speed


def rescalings() -> list[dict[str, float]]:
    rows = 10 ** np.random.default_rng(0).uniform(-2, 2, (RESCALINGS, len(velocity.TERMS)))
    return [{term: float(f"{x:.3g}") for term, x in zip(velocity.TERMS, row, strict=True)} for row in rows]


def _table(task: Task, algorithm: str, config: Table, seeds: Sequence[int], **grid: list[Any]) -> Table:
    return {
        "algorithm": algorithm,
        "env": task.env,
        "env_options": task.env_options,
        "seeds": list(seeds),
        "eval_episodes": EPISODES,
        "preset_size": "cpu",
        "max_memory_gb": task.wave_gb,
        "config": {"total_steps": task.steps, **config},
        "grid": grid,
    }


def _original(fixed: Table, equal: Table) -> dict[str, Table]:
    configs = {"whole": fixed} | {part: fixed | change for part, change in ORIGINAL_PARTS.items()}
    adaptive = {"weighting": "adaptive"}
    return configs | {"adaptive": fixed | adaptive, "equal": equal, "adaptive-alone": equal | adaptive}


def experiments() -> Iterator[tuple[str, Table]]:
    yield "halfcheetah-gdpo", _table(DENSE, "gdpo", {}, FRESH_SEEDS)
    yield "ant-gdpo", _table(ANT, "gdpo", {}, FRESH_SEEDS)
    each_left_out = [{part: float(part != left_out) for part in PARTS} for left_out in PARTS]
    yield "ant-parts", _table(ANT, ABLATED, {}, FRESH_SEEDS[:4], kept=each_left_out)
    costs_only = Task(QUADRUPED, 5_000_000, 0.3)  # The walkers' rewards already pay for staying up.
    yield "quadruped-no-offsets", _table(costs_only, ABLATED, {"kept": {"offsets": 0.0}}, FRESH_SEEDS[:2])
    for part, config in _original(FIXED, EQUAL).items():
        yield f"ablation-{part}", _table(DENSE, "gdpo", config, range(8))
    for part, config in (_original(_SPARSE_FIXED, _SPARSE_EQUAL) | {"auto": {"task": ["goal"]}}).items():
        yield f"sparse-{part}", _table(SPARSE, "gdpo", config, range(8))
    for method, (algorithm, config) in RESCALED.items():
        table = _table(DENSE, algorithm, config, [0], reward_weights=rescalings())
        # That the side terms' units change nothing is the point here. A file that names its format may set them.
        yield f"rescaled-halfcheetah-{method}", table | {"format": 4}
