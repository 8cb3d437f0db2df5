"""Runs' evaluations, and their entries in summary.json."""

import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from purejaxgdpo.core import rewards
from purejaxgdpo.core.spaces import Box
from purejaxgdpo.envs import limits
from purejaxgdpo.envs.backends import warp
from purejaxgdpo.envs.probe import terms
from purejaxgdpo.runner.evaluation.player import Case, Player
from purejaxgdpo.runner.experiment.plan import Run
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.storage.schema import Result, TaskResult
from purejaxgdpo.runner.training import program

_IDLE_STEPS = 1000  # Enough to tell what doing nothing earns per step.


def scores(
    player: Player,
    runs: Sequence[Run],
    state: Arrays,
    preference: Any = None,
    between: Callable[[], None] = lambda: None,
) -> list[dict[str, float]]:
    """Each run's mean results. `state` has a row for each, and `between` is as for `Player.play`."""
    arrays, env = player.policy.select(state), runs[0].env
    rows = ({name: x[row] for name, x in arrays.items()} for row in range(len(runs)))
    cases = [Case.of(run, player.policy, own, preference) for run, own in zip(runs, rows, strict=True)]
    results = player.play(cases, between)
    if isinstance(env.action_space, Box) and len(env.terms) > 1:
        idle = player.play([case._replace(is_idle=np.True_) for case in cases], between, _IDLE_STEPS, one_batch=True)
        results |= {f"idle/{term}": idle[f"per_step/{term}"] for term in env.terms}
    if (bounds := runs[0].limits) and not player.greedy:  # `export` writes the greedy policy.
        greedy = player.play([case._replace(is_greedy=np.True_) for case in cases], between)
        for column in {limit.column for limit in bounds}:
            results |= {f"greedy/{name}": greedy[name] for name in (column, f"infinite/{column}") if name in greedy}
    return [{name: float(results[name][row]) for name in program.ordered(results)} for row in range(len(runs))]


def result(run: Run, update: int, diverged_at: int, evaluation: Mapping[str, float]) -> Result:
    """A run's entry in summary.json."""
    diverged = bool(diverged_at) or not evaluation["episodes"] or not math.isfinite(evaluation["return"])
    finished = update == run.updates
    warp.stop_at_overflow(evaluation)
    terms.report_missed(run.env, evaluation)

    weighted = [weight * evaluation[f"rewards/{term}"] for term, weight in run.env.reward_weights.items()]
    if not diverged and abs(evaluation["return"] - sum(weighted)) > 1e-3 * sum(map(abs, weighted)):
        notice = "The terms don't add up to the native reward. Only they are trained on, so add one for the rest."
        warnings.warn(notice, stacklevel=2)

    def figure(name: str) -> float | None:
        return None if diverged or math.isnan(evaluation[name]) else evaluation[name]

    def is_event(name: str) -> bool:
        is_rate = "/" in run.env.metric_units.get(name, "")  # Its sum over the steps means nothing.
        known = 1 - evaluation[f"left_out/metrics/{name}"]
        return 0 < evaluation[f"not_zero/metrics/{name}"] <= 0.5 * known and not is_rate

    return {
        **run.identity(),
        "status": "diverged" if diverged else "finished" if finished else "unfinished",
        "env_steps": (diverged_at or update) * run.steps_per_update,
        "task": _task(run, figure, evaluation.keys()),
        "return": figure("return"),
        "rewards": {term: figure(f"rewards/{term}") for term in run.env.terms},
        "rewards_per_step": {term: figure(f"per_step/{term}") for term in run.env.terms},
        "metrics": {name: figure(f"metrics/{name}") for name in run.env.metric_names},
        "metrics_per_episode": {name: figure(f"per_episode/metrics/{name}") for name in run.env.metric_names},
        "events": [name for name in run.env.metric_names if is_event(name)],
        "targets": limits.verdicts(run.limits, {name: figure(name) for name in evaluation}),
        "episode_length": figure("episode_length"),
        "fall_rate": figure("fall_rate"),
        "goal_rate": figure("goal_rate"),
        "time_limit_rate": None if diverged else round(1 - evaluation["fall_rate"] - evaluation["goal_rate"], 6) + 0.0,
        "episodes": int(evaluation["episodes"]),
        "invalid_episodes": int(evaluation["invalid_steps"]),
    }


def _task(run: Run, figure: Callable[[str], Any], known: Collection[str]) -> TaskResult:
    """The task's terms with the run's own weights. For the diagnosis: their best steps, and what doing nothing earns.

    Where a named task is a cost, a short episode would have the best sum. So, as in training, each step that a fall
    loses counts as twice the mean.
    """
    own = rewards.term_weights(run.env.reward_weights, run.fields.reward_weights).tolist()
    weights = {term: weight for term, weight in zip(run.env.terms, own, strict=True) if term in run.task}
    if not run.side_terms:
        weights = dict(zip(run.env.terms, own, strict=True))
    total = None
    if figure("return") is not None:
        total, per_step = (
            sum(x * figure(f"{kind}/{term}") for term, x in weights.items()) for kind in ("rewards", "per_step")
        )
        total += 2 * min(per_step, 0.0) * figure("lost_steps") * bool(run.side_terms)
    is_native = not run.side_terms and np.allclose(own, list(run.env.reward_weights.values()), atol=0)
    return {
        "terms": list(run.task),
        "return": figure("return") if is_native else total,
        "peak": {term: figure(f"peak/{term}") for term in run.task},
        "idle": {term: figure(f"idle/{term}") for term in run.task if f"idle/{term}" in known},
    }
