"""What a chart shows, with nothing on how it is drawn."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from purejaxgdpo.analysis.statistics import Range


class Line(NamedTuple):
    name: str
    series: int | None  # Its style's number. None: plain grey.
    x: np.ndarray
    y: np.ndarray
    band: np.ndarray | None = None  # [points, 2]: an interval's ends, or NaN.
    is_thin: bool = False


class Dot(NamedTuple):
    """Each coordinate is a value and the two ends of its interval, which may be NaN."""

    name: str
    series: int
    x: tuple[float, float, float]
    y: tuple[float, float, float]
    is_filled: bool
    label: str = ""


class Level(NamedTuple):
    """A straight line at one value of an axis, such as a limit."""

    value: float
    text: str


@dataclass
class Panel:
    title: str = ""
    x_title: str = ""
    y_title: str = ""
    lines: list[Line] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    x_levels: list[Level] = field(default_factory=list)
    y_levels: list[Level] = field(default_factory=list)
    y_range: Range | None = None  # None: what its contents need.
    is_log: bool = False
    is_leading: bool = False  # Its title is bold.
    if_empty: str = "not measured"

    @property
    def band_opacity(self) -> float:
        """Many bands on top of each other must not hide the lines."""
        bands = sum(line.band is not None for line in self.lines)
        return round(0.5 / max(bands, 3), 3)

    @property
    def is_empty(self) -> bool:
        return not self.dots and not any(len(line.x) for line in self.lines)


@dataclass
class Chart:
    title: str
    panels: list[Panel]
    legend: dict[str, int | None]  # Each name's series.
    columns: int | None = None  # In a file. None: as suits the number of panels.

    @property
    def has_dots(self) -> bool:
        return any(panel.dots for panel in self.panels)
