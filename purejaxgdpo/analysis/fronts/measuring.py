"""What a policy for a whole front reaches: its points, which of them nothing beats, and how good they are together."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from purejaxgdpo.analysis import statistics
from purejaxgdpo.core import preferences, rewards
from purejaxgdpo.core.errors import InputError, match_keys
from purejaxgdpo.runner.evaluation import trained
from purejaxgdpo.runner.evaluation.under_preferences import Explorer
from purejaxgdpo.runner.experiment.plan import Run

EPISODES = 16  # For each preference.


def objective_values(run: Run, space: preferences.Space, results: pd.DataFrame) -> pd.DataFrame:
    """Each objective's episode sum, with its terms weighted as in training."""
    weights = np.asarray(rewards.term_weights(run.env.reward_weights, run.fields.reward_weights), float)
    sums = results[[f"rewards/{term}" for term in run.env.terms]].to_numpy() * weights
    return pd.DataFrame(sums @ space.groups.membership[:, space.heads], results.index, space.objectives)


def expected_utility(values: np.ndarray, weights: np.ndarray) -> float:
    """The best point's weighted sum, averaged over the rows of `weights` (Zintgraf et al., 2015)."""
    return float((weights @ values.T).max(axis=1).mean())


def spread(space: preferences.Space, count: int | None = None) -> np.ndarray:
    """Rounded, so that a preference as printed is the one that was played."""
    return space.spread(count).round(4)


def point(run: Run, space: preferences.Space, shares: np.ndarray, results: pd.Series) -> dict[str, Any]:
    """One preference's results, in the layout of a run in summary.json."""

    def figure(value: float) -> float | None:
        return float(value) if math.isfinite(value) else None

    def table(prefix: str, names: Sequence[str]) -> dict[str, float | None]:
        return {name: figure(results[f"{prefix}/{name}"]) for name in names}

    return {
        "preference": dict(zip(space.objectives, shares.tolist(), strict=True)),
        "return": figure(results["return"]),
        "rewards": table("rewards", run.env.terms),
        "rewards_per_step": table("per_step", run.env.terms),
        "metrics": table("metrics", run.env.metric_names),
        "episode_length": figure(results["episode_length"]),
        "fall_rate": figure(results["fall_rate"]),
        "goal_rate": figure(results["goal_rate"]),
        "invalid_episodes": int(results["invalid_steps"]),
    }


def measure(
    explorer: Explorer,
    numbers: Sequence[int],
    count: int | None = None,
    episodes: int = EPISODES,
    greedy: bool = True,
    reference: Sequence[float] | Mapping[str, float] = (),
) -> dict[str, Any]:
    """The runs share a reference point, by default a tenth of each objective's range below its worst value."""
    runs, values = [], []
    spaces = [explorer.run(number)[1] for number in numbers]
    given = _reference(reference, list(dict.fromkeys(name for space in spaces for name in space.objectives)))
    for number in _with_policies(explorer, numbers):
        run, space = explorer.run(number)
        shares = spread(space, count)
        results = explorer.play(number, shares, episodes, greedy)
        known = objective_values(run, space, results).dropna()
        unbeaten = known.index[statistics.on_front(known.to_numpy())] if len(known) else []
        points = [point(run, space, shares[i], x) | {"non_dominated": i in unbeaten} for i, x in results.iterrows()]
        utility = expected_utility(known.to_numpy(), space.spread()) if len(known) else None
        runs.append({**run.identity(), "hypervolume": 0.0, "expected_utility": utility, "points": points})
        values.append(known)
    pooled = pd.concat(values)
    corner = pooled.min() - 0.1 * (pooled.max() - pooled.min()).replace(0, 1.0)
    corner.update(pd.Series(given, dtype=float))
    for entry, known in zip(runs, values, strict=True):
        if len(known):
            entry["hypervolume"] = statistics.hypervolume(known.to_numpy(), corner[known.columns].to_numpy())
    return {"reference": corner.dropna().to_dict(), "runs": runs}


def _reference(reference: Sequence[float] | Mapping[str, float], names: Sequence[str]) -> dict[str, float]:
    if isinstance(reference, Mapping):
        return match_keys(reference, names, "objective")
    if reference and len(reference) != len(names):
        raise InputError(f"--reference needs a value for each objective: {', '.join(names)}.")
    return dict(zip(names, reference, strict=False))


def _with_policies(explorer: Explorer, numbers: Sequence[int]) -> list[int]:
    """A run that diverged, or has no checkpoint yet, is left out if there are others."""
    problems = {}
    for number in numbers:
        try:
            trained.saved_state(explorer.folder, number, explorer.checkpoint)
        except InputError as error:
            problems[number] = error
    if len(problems) == len(numbers):
        raise problems[numbers[0]]
    if problems:
        warnings.warn(f"Left out, as they have no policy: run {', '.join(map(str, problems))}.", stacklevel=2)
    return [number for number in numbers if number not in problems]
