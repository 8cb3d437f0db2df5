"""Builds the manual into a site: `sphinx-build -W docs docs/_build`.

The pages are plain Markdown that GitHub shows as it is, so all that only the site needs is added here.
"""

import html
import io
import re
from pathlib import Path
from typing import Any

import matplotlib
from docutils import nodes
from matplotlib import mathtext
from matplotlib.font_manager import FontProperties
from sphinx.application import Sphinx

project = "purejaxgdpo"
author = "The purejaxgdpo contributors"
extensions = ["myst_parser"]
exclude_patterns = ["_build"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4  # GitHub's anchors, so that one link serves both.
smartquotes = False  # They would turn the -- of a flag into a dash.
html_theme = "furo"
html_title = project
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_math_renderer = "svg"
html_show_copyright = html_copy_source = False

DOCS = Path(__file__).resolve().parent
LINK = re.compile(r"(?<!!)\[([^\]]+)\]\((\.\./[^)#]*)(#[^)]*)?\)")
POINTS = 13  # About the size of the theme's text.


def menus(index: str) -> str:
    """A menu for each section of the index, with the pages that begin the items of its list."""
    trees = []
    for section in index.split("\n## ")[1:]:
        pages = [f"{title} <{page}>" for title, page in re.findall(r"^- \[(.+?)\]\((\S+?)\.md\)", section, re.M)]
        trees.append("\n".join(["```{toctree}", ":hidden:", f":caption: {section.splitlines()[0]}", "", *pages, "```"]))
    return "\n\n".join(trees)


def prepare(app: Sphinx, page: str, source: list[str]) -> None:
    def outside(link: re.Match[str]) -> str:
        """Sphinx offers a file of the repository as a download, but can't link a folder or another Markdown file."""
        target = ((DOCS / page).parent / link[2]).resolve()
        if target == DOCS.parent / "CONTRIBUTING.md":
            return f"[{link[1]}](/contributing.md{link[3] or ''})"
        if target.is_dir() or (target.is_file() and target.suffix == ".md" and not target.is_relative_to(DOCS)):
            path = target.relative_to(DOCS.parent).as_posix()
            return f"`{path}`" if link[1] in path else f"{link[1]} (`{path}`)"
        return link[0]

    if page == "contributing":
        app.env.note_dependency(DOCS.parent / "CONTRIBUTING.md")
        guide = (DOCS.parent / "CONTRIBUTING.md").read_text("utf-8")
        source[0] = re.sub(r"\]\((?!#|https?:)", "](../", guide).replace("](../docs/", "](")
    if page == "index":
        source[0] += "\n" + menus(source[0])
    source[0] = LINK.sub(outside, source[0])


def drawn(tex: str) -> str:
    """An equation as inline SVG, since MathJax would need the network whenever a page is read."""
    file, font = io.StringIO(), FontProperties(size=POINTS, math_fontfamily="cm")
    with matplotlib.rc_context({"savefig.transparent": True, "svg.hashsalt": project}):
        depth = mathtext.math_to_image(f"${tex}$", file, font, format="svg")
    svg = re.sub(r"<(metadata|style).*?</\1>", "", file.getvalue()[file.getvalue().index("<svg") :], flags=re.S)
    label = f'role="img" aria-label="{html.escape(tex)}" style="vertical-align: {-depth:.1f}pt"'
    return svg.strip().replace("<svg", f'<svg class="math" {label}', 1)


def inline_math(writer: Any, node: nodes.math) -> None:
    writer.body.append(drawn(node.astext()))
    raise nodes.SkipNode


def block_math(writer: Any, node: nodes.math_block) -> None:
    tex = node.astext().strip().replace(r"\frac", r"\dfrac")
    writer.body.append(f'<div class="equation">{drawn(tex)}</div>')
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.connect("source-read", prepare)
    app.add_html_math_renderer("svg", (inline_math, None), (block_math, None))
