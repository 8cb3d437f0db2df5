"""Known symptoms in a run's metrics, each with its likely cause and its remedy.

A rule reads one run's curves, without the warm-up, and gives (where, step) for each time it fires. Or it reads the
run's final evaluation.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from purejaxgdpo.analysis import failures, remedies
from purejaxgdpo.analysis.failures import Entry, Hit, Hits
from purejaxgdpo.analysis.results import Method
from purejaxgdpo.runner.storage.folder import bounds_text, gaps_text

_FEWEST_POINTS = 10
_SEEDS_READ = 8
_MOST_TERMS = 6  # In `grounds`.
_WILD_KL = 1.0  # An update that moves the policy this far is no longer learning.


class Finding(NamedTuple):
    method: str
    symptom: str
    where: str
    step: int
    seeds: str
    cause: str
    remedy: str
    figures: str = ""  # What shows it, in the first seed that has it.

    def __str__(self) -> str:
        shown = f"{self.symptom} ({self.figures})" if self.figures else self.symptom
        return (
            f"{self.method}, {self.where}, from step {self.step:,} ({self.seeds} seeds): {shown}. "
            f"Likely cause: {self.cause}. Remedy: {self.remedy}."
        )


def _by_group(run: pd.DataFrame, method: Method, metric: str) -> pd.DataFrame:
    """The groups that the user weighs. `auto` and a front have none, and a limit's head holds no terms."""
    by_hand = method.config.get("weighting") != "auto" and not method.program["objectives"]
    groups = method.program["value_heads"] if by_hand else {}
    columns = {f"groups/{group}/{metric}": group for group, terms in groups.items() if terms}
    return run[[name for name in columns if name in run]].rename(columns=columns)


def _lasting(flags: pd.DataFrame, share: float, label: str = "group {}") -> Hits:
    """Where a column is true throughout some stretch of this share of the run."""
    length = max(3, round(share * len(flags)))
    for name, held in (flags.rolling(length).sum() == length).items():
        if held.any():
            yield label.format(name), flags.index[held.argmax() - length + 1]


def _unheard(run: pd.DataFrame, method: Method) -> Hits:
    say = _by_group(run, method, "advantage_abs") * _by_group(run, method, "weight")
    return _lasting(say.le(0.005 * say.sum(axis=1), axis=0), 0.95)


def _lagging(run: pd.DataFrame, method: Method) -> Hits:
    if method.config.get("normalization", "per_group") != "per_group":
        return iter(())
    deviation, speaking = _by_group(run, method, "advantage_std"), _by_group(run, method, "silent") == 0
    return _lasting(((deviation < 0.25) | (deviation > 4)) & speaking, 0.3)


def _swinging(run: pd.DataFrame, method: Method) -> Hits:
    jumps = _by_group(run, method, "advantage_std_jump").fillna(0)
    return _lasting(jumps.rolling(max(5, len(jumps) // 2), center=True).mean() > np.log(2), 0.05)


def _climbing(run: pd.DataFrame, method: Method) -> Hits:
    return _lasting(run.filter(["kl"]) > 0.1, 0.05, "the policy")


def _too_easy(run: pd.DataFrame, method: Method) -> Hits:
    if "difficulty" in run and run["difficulty"].max() < 0.9:
        yield "the curriculum", run["difficulty"].idxmax()


def _traded(run: pd.DataFrame, method: Method) -> Hits:
    """Only in a reward as written. A side term is meant to give way to the task."""
    returns = run.reindex(columns=[*method.returns, "episode_length"]).dropna()
    if (stretch := len(returns) // 10) == 0 or method.side_terms:
        return
    returns["return"] = method.task_curve(returns)
    returns = returns.iloc[stretch:]  # The first episodes to end are the shortest, and so no fair baseline.
    first, last = returns.head(stretch).mean(), returns.tail(stretch).mean()
    gain, growth = last["return"] - first["return"], max(1.0, last["episode_length"] / first["episode_length"])
    for term in method.objectives:
        curve, weight = returns[f"rewards/{term}"], method.weights[term]
        before = min(first[curve.name], growth * first[curve.name])  # A cost that only lasts longer is no worse.
        fall = before - last[curve.name]
        if gain > 0.2 * abs(first["return"]) and weight * fall > 0.25 * gain and fall > 0.25 * abs(before):
            yield f"term {term}", (curve < before - fall / 2).idxmax()


def _collapsed(run: pd.DataFrame, method: Method) -> Hits:
    ended = run.reindex(columns=[*method.returns, "episode_length", "episodes"]).dropna()
    ended["return"] = method.task_curve(ended)
    # Pooled into stretches of enough episodes that luck can't halve their mean.
    stretches = ended.rename_axis("step").reset_index().groupby(ended["episodes"].cumsum().to_numpy() // 30)
    episodes = stretches.mean().set_index(stretches["step"].max())
    early = episodes.loc[: run.index[len(run) // 4]]
    if len(early) < 3:
        return
    step = (early["return"].cummax() - early["return"]).idxmax()
    peak, trough = early.loc[early["return"].loc[:step].idxmax()], early.loc[step]
    fell = peak["return"] - trough["return"] > 0.5 * max(np.ptp(episodes["return"]), abs(peak["return"]))
    # Short episodes are the first to end. Longer ones that cost the same per step are no collapse.
    before, after = (point["return"] / point["episode_length"] for point in (peak, trough))
    if fell and (trough["episode_length"] <= peak["episode_length"] or (before > 0 and after < before / 2)):
        yield "the return", step


class Symptom(NamedTuple):
    name: str
    cause: str
    remedy: Callable[[Method], str]


_OUTWEIGHED = "the other terms or a limit outweigh the task, or the run was too short"
OF_RESULTS: dict[Callable[[Entry, Method], Iterator[Hit]], Symptom] = {
    failures.falls: Symptom("it falls in most episodes", _OUTWEIGHED, remedies.for_falls),
    failures.stands_still: Symptom("it stands still, or does no better than that", _OUTWEIGHED, remedies.for_standing),
    failures.never_pays: Symptom(
        "it never pays", "the policy doesn't get far enough to earn it", remedies.for_standing
    ),
    failures.meets_limit_by_falling: Symptom(
        "it is met only by falling", "it can't be kept up for a whole episode", remedies.for_missed_limit
    ),
}
_LOST = Symptom("it was learned, and then lost", _OUTWEIGHED, remedies.for_standing)
OF_CURVES: dict[Callable[[pd.DataFrame, Method], Hits], Symptom] = {
    failures.falls_on_purpose: Symptom(
        "it learns to fall, to escape its costs",
        "a step costs more than it pays, so a short episode is best",
        remedies.for_falls,
    ),
    failures.no_better: Symptom(
        "it is no better than when it began",
        "the steps are of the wrong size or too few, or the weights favour another aim",
        remedies.for_no_gain,
    ),
    _unheard: Symptom(
        "its advantage stays near 0", "no signal, or too little weight", lambda _: "raise its weight, or merge it"
    ),
    _lagging: Symptom(
        "its normalised deviation is far from 1", "the statistics lag a shifted distribution", remedies.for_lag
    ),
    _swinging: Symptom(
        "it swings wildly", "it is noisy or sparse, and grouped too finely", lambda _: "lower its weight, or merge it"
    ),
    _climbing: Symptom("the KL climbs", "the steps add up to too much", remedies.for_large_steps),
    _too_easy: Symptom(
        "it never reached full difficulty, at which it is evaluated",
        "too few episodes keep to its bounds",
        lambda _: "loosen the curriculum's bounds, or set curriculum = true",
    ),
    _traded: Symptom(
        "it falls while the total rises",
        "it is being traded away",
        lambda _: "weight it more, or tighten a limit on it",
    ),
    _collapsed: Symptom("it collapses in the first updates", "cold statistics, or large steps", remedies.for_collapse),
}
_ABOUT_TRENDS = (failures.falls_on_purpose, failures.no_better, _traded, _collapsed)


def _last_step(method: Method) -> int:
    return method.program["updates"] * method.program["steps_per_update"]


def _diverged(method: Method) -> dict[int, int]:
    """The runs whose own steps broke them, each with its step: the weights overflowed, or the policy leapt first."""
    found = {
        x["id"]: x["env_steps"]
        for x in method.entries
        if x["env_steps"] < _last_step(method) and x["status"] == "diverged"
    }
    for number, run in method.curves.reindex(columns=["kl", "invalid_steps"]).groupby("run"):
        curves = run.droplevel("run")
        if (is_broken := curves["invalid_steps"] > 0).any() and (
            curves["kl"].loc[: is_broken.idxmax()] > _WILD_KL
        ).any():
            found.setdefault(number, int(is_broken.idxmax()))
    return found


def _non_finite(method: Method) -> Iterator[Finding]:
    """However few seeds show it, since no policy can be trusted in a simulation that blows up."""
    if diverged := _diverged(method):
        symptom, cause = "it diverged", "the gradient steps are too large"
        seeds = f"{len(diverged)} of {len(method.runs)}"
        yield Finding(
            method.label, symptom, "the policy", min(diverged.values()), seeds, cause, remedies.for_divergence(method)
        )
    counts = method.curves.reindex(columns=["invalid_steps", "episodes"]).fillna(0)
    counts = counts[~counts.index.get_level_values("run").isin(list(diverged))]
    invalid = method.invalid.drop(index=list(diverged), errors="ignore")
    broken, evaluated = counts[counts["invalid_steps"] > 0].index, invalid["went_nan"]
    shares = []
    if evaluated.any():
        shares.append(f"{evaluated.sum():.0f} of {invalid.to_numpy().sum():.0f} evaluated episodes")
    if len(broken):
        shares.append(f"{100 * counts['invalid_steps'].sum() / counts.to_numpy().sum():.3g}% of those in training")
    if shares:
        count = len({*broken.get_level_values("run"), *evaluated.index[evaluated > 0]})
        yield Finding(
            method.label,
            f"{' and '.join(shares)} went NaN, infinite or past 1e15, and count as falls",
            "the environment",
            int(min(broken.get_level_values("env_steps"), default=_last_step(method))),
            f"{count} of {len(method.runs)}",
            "the simulation blows up, or a term divides by zero",
            "shorten the time step, bound the actions, or end the episode before that state",
        )


def _missed_limits(method: Method) -> Iterator[Finding]:
    for name, targets in method.targets.items():
        if 2 * len(missed := [target for target in targets if not target["met"]]) >= len(targets):
            values = [target["value"] for target in missed if target["value"] is not None]
            unit = f" {method.unit(method.limited_column(name))}".rstrip()
            reached = f"it ends at {np.mean(values):.4g}{unit}" if values else "it has no value"
            if greedy := [x for target in missed if (x := target.get("greedy")) is not None]:
                reached += f", or {np.mean(greedy):.4g} with the greedy actions of an export"
            gaps, is_infinite = gaps_text(missed), any("infinite" in target for target in missed)
            yield Finding(
                method.label,
                f"the limit is missed: {reached}{f' ({gaps})' * bool(gaps)}, and should be {bounds_text(targets[0])}",
                f"limit {name}",
                _last_step(method),
                f"{len(missed)} of {len(targets)}",
                "the metric overflows, or divides by zero"
                if is_infinite
                else "it is out of reach, alone or with the other limits, or the run was too short",
                "give it a finite value on those steps, or NaN for none"
                if is_infinite
                else remedies.for_missed_limit(method),
            )


def _shown_by_half(method: Method, symptom: Symptom, hits: list[tuple[Hit, int]], seeds: int) -> Iterator[Finding]:
    by_place = defaultdict(list)
    for hit, step in hits:
        by_place[hit.where].append((int(step), hit.figures))
    for where, found in by_place.items():
        if 2 * len(found) >= seeds:
            (step, figures), count = min(found), f"{len(found)} of {seeds}"
            yield Finding(
                method.label, symptom.name, where, step, count, symptom.cause, symptom.remedy(method), figures
            )


def _learning_curves(method: Method) -> list[pd.DataFrame]:
    """The first few sound runs', without the warm-up."""
    warmup_steps = method.program["warmup_updates"] * method.program["steps_per_update"]
    diverged = _diverged(method)
    sound = (run for number, run in method.curves.groupby("run") if number not in diverged)
    return [run.droplevel("run").loc[warmup_steps + 1 :] for run in itertools.islice(sound, _SEEDS_READ)]


def _findings(method: Method) -> Iterator[Finding]:
    yield from _non_finite(method)
    diverged, is_front = _diverged(method), bool(method.program["objectives"])
    if len(diverged) == len(method.runs):
        return  # Any other symptom would only be a consequence.
    yield from _missed_limits(method)
    entries = [x for x in method.entries if x["return"] is not None and x["id"] not in diverged]
    for judge, symptom in OF_RESULTS.items() if not is_front else ():
        hits = [(hit, entry["env_steps"]) for entry in entries for hit in judge(entry, method)]
        yield from _shown_by_half(method, symptom, hits, len(entries))

    runs = _learning_curves(method)
    has_curriculum = "difficulty" in method.curves or "metrics/difficulty" in method.curves  # The second is terrain's.
    for rule, symptom in OF_CURVES.items():
        if is_front and rule is not _climbing:
            continue  # A front's curves average over preferences, some of which ask for a low return.
        if rule in _ABOUT_TRENDS and has_curriculum:
            continue  # A curriculum makes the task harder as fast as it is learned.
        found = [hit for run in runs if len(run) >= _FEWEST_POINTS for hit in rule(run, method)]
        yield from _shown_by_half(method, symptom, [(Hit(where, ""), step) for where, step in found], len(runs))
    if not is_front and not has_curriculum:
        lost = [hit for run in runs for hit in failures.lost_terms(run, method)]
        yield from _shown_by_half(method, _LOST, lost, len(runs))


def diagnose(methods: Sequence[Method]) -> list[Finding]:
    """The symptoms that at least half of a method's seeds show."""
    return [finding for method in methods for finding in _findings(method)]


def grounds(method: Method) -> str:
    """The figures behind "no known symptom": each term of the task beside its own best, and how episodes end."""
    entries = [entry for entry in method.entries if entry["return"] is not None and entry["rewards_per_step"]]
    if not entries:
        return "No episode was evaluated."
    runs, parts = _learning_curves(method), []
    for term in method.task_terms[:_MOST_TERMS]:
        beside = []
        if courses := [found for run in runs if (found := failures.course(run, term))]:
            beside.append(f"best in training {np.mean([found.best for found in courses]):.3g}")
        if idle := [x for entry in entries if (x := entry["task"]["idle"].get(term)) is not None]:
            beside.append(f"doing nothing {np.mean(idle):.3g}")
        last = np.mean([entry["rewards_per_step"][term] for entry in entries])
        parts.append(f"{term} {last:.3g}" + f" ({', '.join(beside)})" * bool(beside))
    falls = np.mean([entry["fall_rate"] for entry in entries])
    return f"Per step: {'; '.join(parts)}. {method.title('fall_rate').capitalize()}: {falls:.0%} of episodes."
