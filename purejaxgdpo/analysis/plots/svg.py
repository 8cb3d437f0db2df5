"""A panel's place in the pixels of a page. chart.html.jinja makes the SVG, in the colours of the reader's theme."""

import numpy as np
from numpy.typing import ArrayLike

from purejaxgdpo.analysis.plots import scales
from purejaxgdpo.analysis.plots.chart import Line, Panel

_CHARACTER = 7.5  # Pixels.
MARKERS = {  # By matplotlib's names.
    "o": "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0 -8 0",
    "s": "M-3.5 -3.5h7v7h-7z",
    "^": "M0 -5l4.5 8h-9z",
    "v": "M0 5l4.5 -8h-9z",
    "D": "M0 -5l5 5l-5 5l-5 -5z",
}


class Frame:
    width, top, right = 300, 6, 288

    def __init__(self, panel: Panel) -> None:
        self.across, self.up = scales.of(panel)
        self.height = 260 if panel.dots else 190
        self.left, self.bottom = round(8 + _CHARACTER * self.up.longest_label), self.height - 20
        self.labels = scales.label_places(panel.dots, self.across)

    def x(self, values: ArrayLike) -> np.ndarray:
        return np.round(self.left + (self.right - self.left) * self.across.share(values), 1)

    def y(self, values: ArrayLike) -> np.ndarray:
        """What lies outside of the axis's range stays on its edge."""
        return np.round(self.bottom - (self.bottom - self.top) * np.clip(self.up.share(values), 0, 1), 1)

    def points(self, x: ArrayLike, y: ArrayLike) -> str:
        """Those that are known."""
        places = np.stack([self.x(x), self.y(y)], axis=1)
        return " ".join(f"{x},{y}" for x, y in places[np.isfinite(places).all(axis=1)].tolist())

    def outline(self, line: Line) -> str:
        """Of its band: along the low ends, and back along the high ones."""
        if line.band is None:
            return ""
        return self.points(np.append(line.x, line.x[::-1]), np.append(line.band[:, 0], line.band[::-1, 1]))

    def marked(self, line: Line) -> list[tuple[float, float]]:
        is_marked = len(line.x) < scales.FEW_POINTS and not line.is_thin
        return list(zip(line.x, line.y, strict=True)) if is_marked else []
