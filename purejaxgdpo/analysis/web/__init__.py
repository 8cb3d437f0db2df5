"""What the pages share. Each is one file that loads nothing, in the reader's light or dark colours."""

from importlib import resources
from typing import Any

import jinja2

from purejaxgdpo.analysis.plots import styles, svg


def page(package: Any, template: str, **values: Any) -> str:
    """A `template` of that package, which extends base.html.jinja."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name, ".") for name in (package, __name__)])
    environment = jinja2.Environment(loader=loader, autoescape=True)
    environment.globals.update(series_styles=styles.SERIES, style_of=styles.of, frame_of=svg.Frame, markers=svg.MARKERS)
    return environment.get_template(template).render(**values)


def text(package: Any, name: str) -> str:
    return resources.files(package).joinpath(name).read_text("utf-8")


def plotly() -> str:
    """All of the library, and then our own helpers for it."""
    from plotly.offline import get_plotlyjs

    return f"{get_plotlyjs()}\n;{text(__name__, 'plots.js')}"
