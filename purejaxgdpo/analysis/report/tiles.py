"""A figure cut into its panels, so that a page can set them in as many columns as its window has room for."""

import base64
import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from purejaxgdpo.analysis.curves import PLAIN_TEXT

_DOTS, _PAGE_DOTS = 176, 100  # For each inch: in the pictures, and on the page.


@matplotlib.rc_context(PLAIN_TEXT)
def of(figure: Figure) -> dict[str, Any]:
    """The title and the legend become the page's own text."""
    usual, canvas = figure.dpi, FigureCanvasAgg(figure)
    figure.set_dpi(_DOTS)
    canvas.draw()
    pixels, panels = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"), []
    for axis in figure.axes:
        box: Any = axis.get_tightbbox()
        left, low, right, high = box.padded(4).extents
        panel = pixels.crop((max(left, 0), max(pixels.height - high, 0), min(right, pixels.width), pixels.height - low))
        panel.quantize(128, dither=Image.Dither.NONE).save(file := io.BytesIO(), "png")
        title = axis.get_title() or f"{axis.get_ylabel()} against {axis.get_xlabel()}"
        data = base64.b64encode(file.getvalue()).decode()
        panels.append({"data": data, "title": title, "width": round(panel.width * _PAGE_DOTS / _DOTS)})
    figure.set_dpi(usual)
    keys = (pair for x in figure.legends for pair in zip(x.get_texts(), x.get_lines(), strict=True))
    legend = [(text.get_text(), matplotlib.colors.to_hex(line.get_color())) for text, line in keys]
    return {"title": figure.get_suptitle(), "panels": panels, "legend": legend}
