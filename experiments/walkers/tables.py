"""The study's tables, from results.csv."""

import measured
import numpy as np
import pandas as pd
from measured import random_return
from scipy import stats
from walkers import design
from walkers.design import ERROR, ROBOTS, Robot

from purejaxgdpo.analysis import statistics

GDPO, TUNED, POWER = "`gdpo`", "PPO, tuned", "metrics/power"
BASELINES = {"ppo": "PPO", "normalised": "Normalised PPO"}
WALKING = [name for name, robot in ROBOTS.items() if np.isfinite(robot.standing_error)]
HUMANOID = Robot("playground/BerkeleyHumanoidJoystickFlatTerrain", 10_000_000, (), standing_error=0.69)
RESCALED = {"ppo": "PPO", "auto": "`gdpo`, no weights", "fixed": "`gdpo`, fixed weights"}
RULE_PARTS = {
    "score": "Full pull from the start",
    "gradients": "Advantages for gradients",
    "offsets": "No offsets",
    "noise": "Learned noise",
}
ORIGINAL_PARTS = {
    "whole": "Nothing",
    "shared-scale": "One scale for all groups",
    "one-clip": "One clip for all groups",
    "no-warm-up": "No warm-up",
    "no-average": "No moving average",
    "no-kl": "No KL term",
    "adaptive": "Adaptive weights",
    "equal": "Equal weights",
    "adaptive-alone": "Adaptive, from equal weights",
}


def _runs(experiment: str) -> pd.DataFrame:
    return measured.runs("walkers", experiment)


def methods(name: str) -> dict[str, pd.DataFrame]:
    """Each method's runs, once all of its seeds are there."""
    robot, found = ROBOTS[name], {GDPO: _runs(f"{name}-gdpo")}
    for baseline in robot.searches:
        found[BASELINES[baseline]] = _runs(f"{name}-{baseline}-0")
        found[f"{BASELINES[baseline]}, tuned"] = _runs(f"{name}-{baseline}-{design.winner(name, baseline)}")
    seeds = dict.fromkeys(found, robot.seeds) | {GDPO: robot.gdpo_seeds}
    found = {title: runs if len(runs) == seeds[title] else runs[:0] for title, runs in found.items()}
    return found | {"PPO": _runs(f"{name}-raw-sum")} if robot.raw_env else found


def _text(value: float, half: float, digits: int) -> str:
    return f"{value:z,.{digits}f} ± {half:,.{digits}f}".replace("-", "−")


def _cell(values: pd.Series, digits: int) -> str:
    """The interquartile mean with its interval or, with too few seeds for one, each seed."""
    if len(values) < statistics.FEWEST_SEEDS:
        return ", ".join(f"{x:z,.{digits}f}" for x in values).replace("-", "−") or "not run"
    estimate = statistics.interquartile_mean(values.to_numpy())
    return _text(estimate.value, _margin(estimate), digits)


def _margin(estimate: statistics.Estimate) -> float:
    """The longer side of its interval."""
    return max(estimate.high - estimate.value, estimate.value - estimate.low)


def _returns(robot: Robot, runs: pd.DataFrame) -> pd.Series:
    """A diverged run counts as a random policy."""
    return runs["return"].fillna(random_return(robot.env))


def _return(robot: Robot, runs: pd.DataFrame) -> str:
    return _cell(_returns(robot, runs), 0 if runs["return"].abs().max() > 100 else 1)


def _count(which: pd.Series) -> str:
    return f"{which.sum()} of {len(which)}"


def _frame(rows: dict[str, dict[str, str]], title: str) -> pd.DataFrame:
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(title).fillna("")


def _conduct(robot: Robot, runs: pd.DataFrame) -> dict[str, str]:
    return {
        "Seeds that do the task": _count(design.does_the_task(robot, runs)),
        "Tracking error, m/s": _cell(runs[ERROR], 2),
        "Power, W": _cell(runs[POWER], 0),
        "Episodes with a fall, %": _cell(100 * runs["fall_rate"], 0),
    }


def behaviour() -> pd.DataFrame:
    rows = {}
    for name in WALKING:
        found = methods(name)
        rows |= {f"{name}: {title}": _conduct(ROBOTS[name], found[title]) for title in (GDPO, TUNED, "PPO")}
        for title, method in {"PPO, tuned for tracking": "ppo-closest", f"{GDPO}, no offsets": "no-offsets"}.items():
            if len(runs := _runs(f"{name}-{method}")):
                rows[f"{name}: {title}"] = _conduct(ROBOTS[name], runs)
    for title, method in {GDPO: "gdpo", "PPO": "ppo"}.items():
        rows[f"humanoid: {title}"] = _conduct(HUMANOID, measured.runs("robots", f"humanoid-{method}"))
    return _frame(rows, "Robot and method")


def arm() -> pd.DataFrame:
    rows = {}
    for title, algorithm in {GDPO: "gdpo", "PPO": "ppo"}.items():
        runs = measured.runs("robots", f"arm-{algorithm}")
        rows[title] = {
            "Cubes delivered, %": _cell(100 * runs["metrics/delivered"], 0),
            "Power, W": _cell(runs[POWER], 0),
        }
    return _frame(rows, "Arm")


def share(robot: Robot, ours: pd.DataFrame, theirs: pd.DataFrame) -> tuple[float, float]:
    """Of the rise above a random policy, in percent, with the half-interval that follows from those of the two."""
    rises = (_returns(robot, runs).to_numpy() - random_return(robot.env) for runs in (ours, theirs))
    a, b = map(statistics.interquartile_mean, rises)
    ratio = a.value / b.value
    return 100 * ratio, 100 * np.hypot(_margin(a), ratio * _margin(b)) / abs(b.value)


def returns() -> pd.DataFrame:
    """Raw terms have no return that means anything."""
    rows, shares = {}, {}
    for name, robot in ((name, robot) for name, robot in ROBOTS.items() if not robot.raw_env):
        found = methods(name)
        ours = found.pop(GDPO)
        shares[name] = {f"% of {title}": share(robot, ours, theirs) for title, theirs in found.items()}
        rows[name] = {"`gdpo`'s return": _return(robot, ours)} | {k: _text(*x, 0) for k, x in shares[name].items()}
    columns = {title: np.array(x.tolist()).T for title, x in pd.DataFrame(shares).iterrows()}
    rows["**Mean**"] = {k: _text(x.mean(), np.linalg.norm(half) / len(x), 0) for k, (x, half) in columns.items()}
    return _frame(rows, "Robot")


def _spent(steps: float, runs: pd.DataFrame, budget: int) -> str:
    seconds = steps / budget * runs["seconds"].mean()
    time = f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
    return f"{steps / 1e6:.{int(steps < 1e7)}f}M, {time}" if steps < np.inf else "never"


def _until_done(runs: pd.DataFrame, budget: int) -> str:
    return _spent(runs["steps_to_task"].fillna(np.inf).median(), runs, budget)


def cost() -> pd.DataFrame:
    rows = {}
    for name in WALKING:
        robot, tried, finals = ROBOTS[name], _runs(f"{name}-ppo-search"), design.finals(name, "ppo")
        rows[name] = {
            GDPO: _until_done(methods(name)[GDPO], robot.gdpo_steps or robot.steps),
            "PPO, given the best weights": _until_done(
                finals[finals["point"] == design.winner(name, "ppo")], robot.steps
            ),
            "Finding those weights": _spent((len(tried) + len(finals)) * robot.steps, finals, robot.steps),
            "Settings that do the task": _count(design.does_the_task(robot, tried)),
        }
    return _frame(rows, "Robot")


def rescaled() -> pd.DataFrame:
    def row(runs: pd.DataFrame) -> dict[str, str]:
        done, errors = design.does_the_task(ROBOTS[design.RESCALED], runs), runs[ERROR]
        low, high = stats.binomtest(int(done.sum()), len(done)).proportion_ci(method="wilson")
        return {
            "Runs that do the task": f"{_count(done)} ({low:.0%} to {high:.0%})",
            "Tracking error, m/s": f"{errors.min():.2f} to {errors.max():.2f}",
        }

    return _frame({title: row(_runs(f"rescaled-{design.RESCALED}-{x}")) for x, title in RESCALED.items()}, "Method")


def _changed_rules(name: str) -> dict[str, pd.DataFrame]:
    parts = _runs(f"{name}-parts")
    return {
        "Nothing": methods(name)[GDPO],
        **{RULE_PARTS[part]: parts[parts["point"] == point] for point, part in enumerate(design.PARTS)},
    }


def rule_ablations() -> pd.DataFrame:
    rows: dict[str, dict[str, str]] = {}
    for name in design.RULE_ABLATED:
        for title, runs in ((title, runs) for title, runs in _changed_rules(name).items() if len(runs)):
            cells = {"return": _return(ROBOTS[name], runs), "m/s": _cell(runs[ERROR], 2), "W": _cell(runs[POWER], 0)}
            rows.setdefault(title, {}).update({f"{name}: {column}": x for column, x in cells.items()})
    return _frame(rows, "Change")


def original_ablations() -> pd.DataFrame:
    def row(dense: pd.DataFrame, sparse: pd.DataFrame) -> dict[str, str]:
        return {
            "halfcheetah: return": _return(design.DENSE, dense),
            "halfcheetah: m/s": _cell(dense[ERROR], 2),
            "MountainCar: seeds that reach the goal": _count(sparse["goal"] > 50),  # A goal pays 100.
        }

    rows = {title: row(_runs(f"ablation-{x}"), _runs(f"sparse-{x}")) for x, title in ORIGINAL_PARTS.items()}
    return _frame(rows | {"Automatic weights": row(methods("halfcheetah")[GDPO], _runs("sparse-auto"))}, "Change")
