"""The tables of final results that the commands print."""

import shutil
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from purejaxgdpo.runner.storage.folder import bounds_text, gaps_text

Result = Mapping[str, Any]  # A run's entry in summary.json.
_MOST_ROWS, _MOST_POINTS = 32, 16


def results(runs: Sequence[Result], units: Mapping[str, str]) -> str:
    """A row for each run and their mean; for a grid or many seeds, a row for each setting's mean over its seeds."""
    settings: dict[str, list[Result]] = {}
    values = {(run.get("method"), key, str(x)) for run in runs for key, x in run["grid"].items()}
    counts = Counter((method, key) for method, key, _ in values)
    for run in runs:
        varied = (f"{key}={x}" for key, x in run["grid"].items() if counts[run.get("method"), key] > 1)
        settings.setdefault(" ".join(filter(None, [run.get("method"), *varied])), []).append(run)
    rows = {}
    if len(settings) == 1 and len(runs) <= _MOST_ROWS:
        rows = {f"seed {run['seed']}": [run] for run in runs}
    if len(runs) > len(rows) or len(runs) > 1:
        rows |= {label or "mean": members for label, members in settings.items()}

    leads_with_task = any(run["task"]["return"] != run["return"] for run in runs)

    def per_episode(run: Result) -> list[tuple[str, Any]]:
        ends = _ends(run, runs)
        terms = [*_task_first(run, run["rewards"])]
        if not leads_with_task:
            return [("return", run["return"]), *terms, *ends]
        own = len(run["task"]["terms"])
        return [("task", run["task"]["return"]), *terms[:own], *ends, *terms[own:], ("native return", run["return"])]

    def metrics(run: Result) -> list[tuple[str, Any]]:
        return _with_units(run["metrics"], units)

    def per_step(run: Result) -> list[tuple[str, Any]]:
        return _task_first(run, run["rewards_per_step"])

    tables = [_table(rows, per_episode, [_notes(members) for members in rows.values()])]
    if means := [_table(rows, kind, [""] * len(rows)) for kind in (metrics, per_step) if any(map(kind, runs))]:
        tables += ["Per step:", *means]
    if events := list(dict.fromkeys(name for run in runs for name in run["events"])):
        sums = _table(rows, lambda run: [(x, run["metrics_per_episode"].get(x)) for x in events], [""] * len(rows))
        tables += ["Per episode, for metrics that are 0 at most steps:", sums]
    if any(run["targets"] for run in runs):
        tables += ["Limits:", _limits(rows, units)]
    return "\n".join(tables)


def _ends(run: Result, among: Sequence[Result]) -> list[tuple[str, Any]]:
    """How the episodes ended, in the ways that any of the table's runs did. Older results don't tell goals apart."""
    length, falls = ("length", run["episode_length"]), run["fall_rate"]
    sound = [x for x in among if x["fall_rate"] is not None]
    if any(x.get("goal_rate") is None for x in sound):
        return [length, ("falls or goals", falls)]
    has_goals = any(x["goal_rate"] for x in sound)
    has_falls = any(x["fall_rate"] for x in sound) or not has_goals
    return [length, *[("goals", run.get("goal_rate"))] * has_goals, *[("falls", falls)] * has_falls]


def _with_units(metrics: Mapping[str, Any], units: Mapping[str, str]) -> list[tuple[str, Any]]:
    return [(f"{name} ({units[name]})" if name in units else name, x) for name, x in metrics.items()]


def _task_first(run: Result, by_term: Mapping[str, Any]) -> list[tuple[str, Any]]:
    task = run["task"]["terms"]
    return sorted(by_term.items(), key=lambda item: item[0] not in task)


def fronts(measured: Mapping[str, Any], units: Mapping[str, str]) -> str:
    """Each run's scores. The first run's non-dominated points follow, thinned out to fit a screen."""
    from tabulate import tabulate

    def label(run: Result) -> str:
        settings = (f"{key}={x}" for key, x in run["grid"].items())
        return " ".join(filter(None, [f"run {run['id']}: seed {run['seed']}", run.get("method"), *settings]))

    def distinct(run: Result) -> list[Result]:
        """Of the preferences that give one result, the middle one: the least likely to give another next time."""
        alike: dict[str, list[Result]] = {}
        for point in (point for point in run["points"] if point["non_dominated"]):
            alike.setdefault(str(point["rewards"]), []).append(point)
        return [points[len(points) // 2] for points in alike.values()]

    runs = measured["runs"]
    scores = [[label(x), len(x["points"]), len(distinct(x)), x["hypervolume"], x["expected_utility"]] for x in runs]
    unbeaten = distinct(runs[0])
    shown = unbeaten[:: max(1, -(-len(unbeaten) // _MOST_POINTS))]
    shown += unbeaten[-1:] * (shown[-1:] != unbeaten[-1:])
    corner = ", ".join(f"{name} = {value:.5g}" for name, value in measured["reference"].items())
    return "\n".join(
        [
            f"{len(shown)} of the {len(unbeaten)} non-dominated points of {label(runs[0])}",
            _points(shown, units),
            "",
            tabulate(scores, ["", "preferences", "non-dominated", "hypervolume", "expected utility"], "plain", ".5g"),
            f"The hypervolume is measured from {corner}.",
        ]
    )


def answer(picked: Result, units: Mapping[str, str]) -> str:
    """What `pick` found."""
    lead = "Confirmed" if picked["fits"] else "Nothing on this front fits the limits. The nearest point,"
    lines = [f"{lead} on {picked['episodes']} fresh episodes:", _points([picked], units)]
    if picked["targets"]:
        lines += ["Limits:", _limits({"": [picked]}, units)]
    return "\n".join(lines)


def _points(points: Sequence[Result], units: Mapping[str, str]) -> str:
    def figures(point: Result) -> list[tuple[str, Any]]:
        return [*point["rewards"].items(), *_with_units(point["metrics"], units), *_ends(point, points)]

    rows: dict[str, list[Result]] = {
        " ".join(f"{name}={share:g}" for name, share in x["preference"].items() if share): [{**x, "status": "finished"}]
        for x in points
    }
    return _table(rows, figures, [_notes(members) for members in rows.values()]) if rows else ""


def _limits(rows: Mapping[str, list[Result]], units: Mapping[str, str]) -> str:
    from tabulate import tabulate

    lines = []
    for label, members in rows.items():
        for name in members[0]["targets"]:
            targets = [run["targets"][name] for run in members]
            values = [target["value"] for target in targets if target["value"] is not None]
            met = sum(target["met"] for target in targets)
            verdict = f"met in {met} of {len(targets)}" if len(targets) > 1 else "met" if met else "not met"
            unit = f" {units[metric]}" if (metric := name.removeprefix("metrics/")) in units else ""
            reached = f"reached {statistics.fmean(values):.5g}{unit}" if values else "no value"
            if greedy := [target["greedy"] for target in targets if target.get("greedy") is not None]:
                reached += f", greedy {statistics.fmean(greedy):.5g}{unit}"
            lines.append([label, name, bounds_text(targets[0]) + unit, reached, verdict, gaps_text(targets)])
    return "\n".join(map(str.rstrip, tabulate(lines, tablefmt="plain", disable_numparse=True).splitlines()))


def _table(
    rows: Mapping[str, list[Result]], figures: Callable[[Result], list[tuple[str, Any]]], notes: list[str]
) -> str:
    from pandas import DataFrame

    def keyed(run: Result) -> dict[tuple[str, int], Any]:
        """A term may have the name of another column."""
        names = [name for name, _ in figures(run)]
        return {(name, names[:place].count(name)): x for place, (name, x) in enumerate(figures(run))}

    columns = list(dict.fromkeys(key for members in rows.values() for key in keyed(members[0])))

    def cells(members: list[Result]) -> list[str]:
        sound = [keyed(run) for run in members if run["status"] != "diverged"]
        known = ([run[key] for run in sound if run.get(key) is not None] for key in columns)
        return [f"{statistics.fmean(values):.5g}" if values else "-" for values in known]

    lines = [[*cells(members), note] for members, note in zip(rows.values(), notes, strict=True)]
    frame = DataFrame(lines, list(rows), [*(name for name, _ in columns), ""])
    text = frame.iloc[:, : len(columns) + any(notes)].to_string(line_width=shutil.get_terminal_size((120, 24)).columns)
    return "\n".join(line.rstrip(" \\") for line in text.splitlines())


def _notes(members: Sequence[Result]) -> str:
    statuses = [run["status"] for run in members]
    notes = [f"{statuses.count(status)} {status}" for status in ("diverged", "unfinished") if status in statuses]
    if "earlier" in statuses:
        steps = sorted({run["env_steps"] for run in members})
        notes.append(f"from {steps[0]:,}" + f" to {steps[-1]:,}" * (len(steps) > 1) + " steps")
    if invalid := sum(run["invalid_episodes"] for run in members):
        among = f" of {invalid + sum(run['episodes'] for run in members)}" if members[0].get("episodes") else ""
        notes.append(f"{invalid}{among} episodes went NaN and count as falls")
    return ", ".join(notes)
