"""The Pareto front of a sweep, and its hypervolume."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from purejaxgdpo.analysis import curves, statistics
from purejaxgdpo.analysis.results import Method
from purejaxgdpo.core.errors import InputError, match

_DEFAULT_OBJECTIVES, _MOST_LABELS = 3, 30
_MOST_WORDS, _LONGEST_WORDS = 6, 24  # More or longer labels would overprint, so the points are numbered.
_COSTS = ("power", "error", "action_rate", "energy", "cost", "torque", "slip", "fall")  # In a metric's name.


class Tradeoffs(NamedTuple):
    points: pd.DataFrame  # By (sweep, setting): each objective's mean over the seeds, and whether it is on the front.
    errors: pd.DataFrame  # Half of each mean's 95% Student interval.
    hypervolumes: pd.Series  # By sweep.
    reference: pd.Series
    signs: pd.Series  # −1 for an objective that should be small.
    titles: dict[str, str]  # With units.


def is_swept(methods: Sequence[Method]) -> bool:
    return any(map(_is_weight_sweep, methods))


def _is_weight_sweep(method: Method) -> bool:
    return any("weights" in key or key.startswith(("bounds", "at_most", "at_least")) for key in method.grid)


def objective(typed: str, columns: Sequence[str]) -> tuple[str, str, float]:
    """Its name, its column and its sign. A term's name alone means its sum over an episode."""
    way, _, name = typed.partition(":") if typed[:4].lower() in ("min:", "max:") else ("", "", typed)
    names = {x.partition("/")[2]: x for kind in ("metrics/", "rewards/") for x in columns if x.startswith(kind)}
    names |= {column: column for column in columns}
    name = match(name, names, "term or metric")
    is_cost = names[name].startswith(("metrics/", "fall_rate")) and any(word in name.lower() for word in _COSTS)
    return name, names[name], -1.0 if way.lower() == "min" or (is_cost and not way) else 1.0


def measure(methods: Sequence[Method], objectives: Sequence[str], reference: Sequence[float]) -> Tradeoffs | None:
    """One front over all methods, and each run folder's own hypervolume from a reference point that they share.

    Unless `objectives` are named, only grids over weights and limits have one.
    """
    methods = [method for method in methods if len(method.final) and (objectives or _is_weight_sweep(method))]
    if not methods or (len(methods) < 2 and not objectives):
        return None
    seeds = pd.concat({(x.sweep, x.label): x.final.join(x.measured) for x in methods}, names=["sweep", "setting"])
    settings = seeds.groupby(["sweep", "setting"], sort=False)
    means, errors = settings.mean(), statistics.half_interval(settings.sem(), settings.count())
    if objectives:
        chosen = [objective(typed, list(means)) for typed in objectives]
        if len({column for _, column, _ in chosen}) < len(chosen):
            raise InputError("--objectives names one quantity twice.")
        if len(chosen) < 2:
            warnings.warn("A front needs at least two objectives, so there is none.", stacklevel=2)
    else:
        terms = means[[f"rewards/{term}" for term in methods[0].objectives]].dropna(axis=1)
        widest = (terms.max() - terms.min()).nlargest(_DEFAULT_OBJECTIVES).index
        chosen = [(column.removeprefix("rewards/"), column, 1.0) for column in terms if column in widest]
    names, columns, ways = (list(part) for part in zip(*chosen, strict=True))
    points, signs = means[columns].set_axis(names, axis=1).dropna(), pd.Series(ways, names)
    if len(names) < 2 or points.empty:
        return None
    if reference and len(reference) != len(names):
        raise InputError(f"--reference needs a value for each objective: {', '.join(names)}.")
    gains, spread = points * signs, (points.max() - points.min()).replace(0, 1.0)
    corner = pd.Series(reference, names) * signs if reference else gains.min() - 0.1 * spread
    sweeps = gains.groupby(level=0, sort=False)
    volumes = sweeps.apply(lambda own: statistics.hypervolume(own.to_numpy(), corner.to_numpy()))
    front = statistics.on_front(gains.to_numpy())
    halves = pd.DataFrame(errors, means.index, means.columns)[columns].set_axis(names, axis=1).loc[points.index]
    titles = dict(zip(names, map(methods[0].title, columns), strict=True))
    return Tradeoffs(points.assign(**{"on the front": front}), halves, volumes, corner * signs, signs, titles)


def rows(tradeoffs: Tradeoffs) -> list[dict[str, Any]]:
    points = tradeoffs.points.droplevel("sweep").reset_index().to_dict("records")
    return [{"setting": row["setting"], "point": number} | row for number, row in enumerate(points, 1)]


@matplotlib.rc_context(curves.PLAIN_TEXT)
def plot(tradeoffs: Tradeoffs) -> Figure:
    points, pairs = tradeoffs.points, list(itertools.combinations(tradeoffs.reference.index, 2))
    figure, axes = curves.panels(len(pairs), "Trade-offs (filled: on the Pareto front; 95% intervals)")
    figure.set_figheight(1.25 * figure.get_figheight())
    colors = {sweep: f"C{index}" for index, sweep in enumerate(tradeoffs.hypervolumes.index)}
    words = [setting.removeprefix(sweep).strip() for sweep, setting in points.index]
    if len(words) > _MOST_WORDS or max(map(len, words)) > _LONGEST_WORDS:
        words = [str(number) for number in range(1, len(words) + 1)]
    labels, front = pd.Series(words, points.index), points[points["on the front"]]
    labelled = points if len(points) <= _MOST_LABELS else front.iloc[:: 1 + len(front) // _MOST_LABELS]
    for axis, (across, up) in zip(axes, pairs, strict=True):
        axis.set(xlabel=tradeoffs.titles[across], ylabel=tradeoffs.titles[up])
        axis.margins(0.15)
        if len(pairs) == 1:
            line = front.sort_values(across, ascending=tradeoffs.signs[across] > 0)
            axis.plot(line[across], line[up], color="0.6", drawstyle="steps-pre")
        for sweep, color in colors.items():
            own, errors = points.loc[sweep], tradeoffs.errors.loc[sweep]
            axis.errorbar(own[across], own[up], errors[up], errors[across], "o", color=color, mfc="none", lw=0.8)
            axis.plot(*own.loc[own["on the front"], [across, up]].to_numpy().T, "o", color=color)
        for turn, (key, point) in enumerate(labelled.sort_values(across).iterrows()):
            side = -1 if point[across] > points[across].median() and len(labels[key]) > 3 else 1  # Words lean inwards.
            offset = (4 * side, -11 if turn % 2 else 4)  # Neighbours take turns, so that their labels rarely meet.
            style: Any = {"size": 9, "color": colors[key[0]], "ha": "left" if side > 0 else "right"}
            axis.annotate(labels[key], (point[across], point[up]), offset, textcoords="offset points", **style)
    curves.legend(figure, colors)
    return figure
