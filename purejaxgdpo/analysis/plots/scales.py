"""A panel's axes: their ranges, their ticks, and where on them a value lies."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator
from numpy.typing import ArrayLike

from purejaxgdpo.analysis.plots.chart import Dot, Panel
from purejaxgdpo.analysis.statistics import Range

FEW_POINTS = 10  # A line with fewer gets a marker on each.
_LINE_MARGIN, _DOT_MARGIN = 0.05, 0.12  # Of the range, on each side. Dots need room for their labels.


class Scale(NamedTuple):
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def share(self, values: ArrayLike) -> np.ndarray:
        """0 at the low end, and 1 at the high one."""
        if self.is_log:
            return np.log(np.maximum(values, self.low / 10) / self.low) / np.log(self.high / self.low)
        return (np.asarray(values) - self.low) / (self.high - self.low)

    @property
    def longest_label(self) -> int:
        return max(map(len, self.ticks.values()), default=0)


def of(panel: Panel) -> tuple[Scale, Scale]:
    """Across, and up."""
    across: list[ArrayLike] = [line.x for line in panel.lines]
    across += [dot.x for dot in panel.dots] + [level.value for level in panel.x_levels]
    x_scale = _linear(_padded(_finite(across), _DOT_MARGIN if panel.dots else _LINE_MARGIN), most_steps=3)
    low, high = panel.y_range or y_range([panel])
    return x_scale, _logarithmic(low, high) if panel.is_log and low > 0 else _linear((low, high), most_steps=4)


def y_range(panels: Sequence[Panel]) -> Range:
    """One that holds all of these panels. On a log axis the lines decide it, since an interval may reach down to 0."""
    lines = [line for panel in panels for line in panel.lines]
    values = _finite(line.y for line in lines)
    if panels[0].is_log and (values > 0).any():
        return values[values > 0].min() / 2, values.max() * 2
    bands = [line.band for line in lines if line.band is not None]
    dots = [dot.y for panel in panels for dot in panel.dots]
    levels = [level.value for panel in panels for level in panel.y_levels]
    return _padded(_finite([values, *bands, *dots, levels]), _DOT_MARGIN if dots or levels else _LINE_MARGIN)


def label_places(dots: Sequence[Dot], across: Scale) -> list[tuple[Dot, bool, bool]]:
    """Each labelled dot, whether its label goes to its left, and whether it goes below.

    Labels lean inwards, and neighbours take turns, so that they rarely meet.
    """
    labelled = sorted((dot for dot in dots if dot.label), key=lambda dot: dot.x[0])
    return [(dot, bool(across.share(dot.x[0]) > 0.5), turn % 2 == 1) for turn, dot in enumerate(labelled)]


def _finite(parts: Iterable[ArrayLike]) -> np.ndarray:
    values = np.concatenate([[], *(np.ravel(part) for part in parts)])
    return values[np.isfinite(values)]


def _padded(values: np.ndarray, margin: float) -> Range:
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    if low == high == 0:
        return -margin, 1 + margin
    if high - low <= 1e-6 * abs(high):  # Constant, but for rounding.
        return low - 0.1 * abs(low), high + 0.1 * abs(high)
    return low - margin * (high - low), high + margin * (high - low)


def _linear(ends: Range, most_steps: int) -> Scale:
    locator = MaxNLocator(most_steps + 1, steps=[1, 2, 5, 10], min_n_ticks=2)
    return Scale(*ends, _labelled(locator.tick_values(*ends), *ends))


def _logarithmic(low: float, high: float) -> Scale:
    locator = LogLocator(subs=(1,), numticks=6) if high > 100 * low else LogLocator(subs=(1, 2, 5), numticks=9)
    return Scale(low, high, _labelled(locator.tick_values(low, high), low, high), is_log=True)


def _labelled(ticks: Iterable[float], low: float, high: float) -> dict[float, str]:
    shown = [float(f"{tick:.9g}") for tick in ticks if low <= tick <= high]
    has_prefixes = max(map(abs, shown), default=0) >= 10_000
    prefixed = EngFormatter(sep="", useMathText=False)
    texts = [prefixed.format_eng(tick) if has_prefixes and abs(tick) >= 1 else f"{tick:z.8g}" for tick in shown]
    return {tick: text.replace("-", "−") for tick, text in zip(shown, texts, strict=True)}
