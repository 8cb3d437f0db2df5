"""One self-contained page about run folders, with each figure and table also as a file."""

import base64
import itertools
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from purejaxgdpo.analysis import curves, diagnosis, statistics
from purejaxgdpo.analysis.files import TABLES, as_text, shown, write_figure, write_table
from purejaxgdpo.analysis.fronts import measuring
from purejaxgdpo.analysis.report import front_plot, pdf, tradeoffs
from purejaxgdpo.analysis.results import Method, ranked
from purejaxgdpo.analysis.statistics import FEWEST_SEEDS
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.runner.evaluation.under_preferences import Explorer
from purejaxgdpo.runner.storage.folder import bounds_text, gaps_text

Block = tuple[str, Any]  # A kind that the template knows, and its content.
_MOST_COMPARED, _MOST_DIAGNOSTICS = 6, 4
_MOST_FRONTS, _MOST_FRONT_SEEDS = 6, 4


def write(
    methods: Sequence[Method],
    page: Path,
    objectives: Sequence[str] = (),
    reference: Sequence[float] = (),
    formats: Sequence[str] = (),
    checkpoint: str = "last",
) -> None:
    """The files go to a folder beside the page. Their names are ours, so no user's name becomes a path."""
    tasks = {env: [method for method in methods if method.env == env] for env in dict.fromkeys(m.env for m in methods)}
    sections, is_pdf = [], page.suffix.lower() == ".pdf"
    formats = list(dict.fromkeys(["png", *formats, *["pdf"] * is_pdf]))
    for number, members in enumerate(tasks.values(), 1):
        files = _Files(page.with_name(f"{page.stem}_files"), f"task{number}-" if len(tasks) > 1 else "", formats)
        sections.append((members[0].task, list(_blocks(members, files, objectives, reference, checkpoint))))
    if is_pdf:
        return pdf.write(sections, page)
    source = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    scripts = front_plot.scripts() if any(kind == "front" for _, blocks in sections for kind, _ in blocks) else []
    page.write_text(jinja2.Template(source, autoescape=True).render(sections=sections, scripts=scripts), "utf-8")


class _Files:
    def __init__(self, folder: Path, prefix: str, formats: Sequence[str]) -> None:
        self.folder, self.prefix, self.formats = folder, prefix, formats
        folder.mkdir(exist_ok=True)

    def figure(self, name: str, figure: Figure, description: str) -> Block:
        for ending in self.formats:
            write_figure(figure, self.folder / f"{self.prefix}{name}.{ending}")
        data = base64.b64encode((self.folder / f"{self.prefix}{name}.png").read_bytes()).decode()
        return "figure", {"data": data, "description": description, "figure": figure}

    def table(self, name: str, rows: list[dict[str, Any]]) -> Block:
        for suffix in TABLES:
            write_table(rows, self.folder / f"{self.prefix}{name}{suffix}")
        return "table", {"columns": list(text := as_text(rows)), "rows": text.to_numpy().tolist()}


def _blocks(
    methods: Sequence[Method], files: _Files, objectives: Sequence[str], reference: Sequence[float], checkpoint: str
) -> Iterator[Block]:
    trained = [method for method in methods if method.is_trained]
    if checkpoint != "last":
        yield "notice", f"The final results are those of the checkpoint {checkpoint}."
    for sweep in dict.fromkeys(method.sweep for method in methods if not method.finished):
        yield "notice", f"{sweep} has not finished. Its figures are its latest training episodes, not an evaluation."
    if few := [method.label for method in methods if len(method.final) < FEWEST_SEEDS]:
        who = ", ".join(few) if len(few) < min(len(methods), 6) else f"{len(few)} of {len(methods)} methods"
        yield "notice", f"Too few seeds for an interval ({who}): it takes {FEWEST_SEEDS}, and 10 to be trusted."
    for method in methods:
        if lost := int(method.invalid["went_nan"].sum()):
            count = f"{lost} of {int(method.invalid.to_numpy().sum())}"
            yield "notice", f"{method.label}: {count} episodes went NaN, and its figures leave them out."

    yield from _front_blocks(trained, files, () if objectives or tradeoffs.is_swept(methods) else reference, checkpoint)

    yield "heading", "Returns by term"
    if any(method.program["objectives"] for method in methods):
        yield "text", "A front's row is for equal shares, and its curves are means over all preferences."
    yield "text", "Interquartile means over seeds, with 95% bootstrap intervals. The return is the native one."
    if with_task := any(method.leads_with_task for method in methods):
        yield "text", "The task's return is the sum of the task's terms, with the weights that they were trained with."
    yield files.table("returns", [_returns_row(method, with_task) for method in methods])
    yield files.figure(
        "curves", curves.learning_curves(methods), "The learning curves of the return, each term and each metric"
    )

    if any(method.targets for method in methods):
        yield "heading", "Limits"
        yield "text", "Each is on a mean per step, and is judged by the final evaluation."
        yield files.table("limits", [_limit_row(method, name) for method in methods for name in method.targets])

    if any(method.measured.size for method in methods):
        yield "heading", "Metrics, and terms per step"
        yield "text", "A sum grows with the episode, so an early fall makes every cost look small. These figures don't."
        yield files.table("metrics", [_metrics_row(method) for method in methods])
        if figure := curves.per_step_curves(methods):
            yield files.figure("per-step", figure, "The learning curve of each term per step")

    compared = ranked([m for m in methods if len(m.final)])[:_MOST_COMPARED]
    if len(compared) > 1:
        yield "heading", "Probability of improvement"
        among = f" These are the {len(compared)} that do their task best." * (len(compared) < len(methods))
        yield "text", f"The chance that a seed of one method scores higher than a seed of the other.{among}"
        yield files.table("improvement", [_improvement_row(*pair) for pair in itertools.combinations(compared, 2)])

    if front := tradeoffs.measure(methods, objectives, reference):
        corner = ", ".join(f"{term} = {shown(value)}" for term, value in front.reference.items())
        yield "heading", "Pareto front"
        small = f" Less is better in: {', '.join(front.signs.index[front.signs < 0])}." * any(front.signs < 0)
        yield "text", f"Each point is a setting's mean over its seeds.{small}"
        yield "text", f"The hypervolume's reference point is {corner}."
        yield files.table("hypervolume", [{"sweep": k, "hypervolume": v} for k, v in front.hypervolumes.items()])
        yield files.figure("pareto", tradeoffs.plot(front), "The Pareto front of the sweep")
        yield files.table("pareto", front.points.droplevel("sweep").reset_index().to_dict("records"))

    yield "heading", "Diagnosis"
    if findings := diagnosis.diagnose(trained):
        yield files.table("diagnosis", [finding._asdict() for finding in findings])
    else:
        yield "text", "No known symptom."
    grouped = [m for m in methods if f"groups/{next(iter(m.program['value_heads']))}/weight" in m.curves]
    if len(grouped) > _MOST_DIAGNOSTICS:
        yield "text", f"The groups of the {_MOST_DIAGNOSTICS} settings that do their task best:"
    for number, method in enumerate(curves.best(grouped, _MOST_DIAGNOSTICS), 1):
        yield files.figure(f"groups{number}", curves.group_diagnostics(method), f"The reward groups of {method.label}")


def _front_blocks(
    methods: Sequence[Method], files: _Files, reference: Sequence[float], checkpoint: str
) -> Iterator[Block]:
    """The first seeds of each setting are played again, so this part needs the environment."""
    for number, method in enumerate([m for m in methods if m.program["objectives"]][:_MOST_FRONTS], 1):
        yield "heading", f"The front of {method.label}"
        assert method.folder is not None
        try:
            explorer = Explorer(method.folder, checkpoint)
            measured = measuring.measure(explorer, method.runs[:_MOST_FRONT_SEEDS], reference=reference)
        except InputError as error:
            yield "notice", f"It can't be measured: {error}"
            continue
        corner = ", ".join(f"{name} = {shown(value)}" for name, value in measured["reference"].items())
        yield "front", front_plot.content(method, measured, checkpoint)
        yield "for print", files.figure(f"front{number}", front_plot.still(method, measured), "The front")[1]
        yield "text", f"The hypervolume's reference point is {corner}."
        rows = [{key: run[key] for key in ("seed", "hypervolume", "expected_utility")} for run in measured["runs"]]
        yield files.table(f"front{number}", rows)


def _term(metric: str) -> str:
    """A term's column. One that has the name of a column of ours keeps its prefix."""
    term = metric.removeprefix("rewards/")
    return metric if term in ("method", "seeds", "diverged", "return", "against", "task's return") else term


def _returns_row(method: Method, with_task: bool) -> dict[str, Any]:
    columns = {"task's return": method.task_returns} if with_task else {}
    columns |= {_term(name): method.final[name] for name in method.returns if name in method.final}
    estimates = {name: statistics.interquartile_mean(scores.dropna().to_numpy()) for name, scores in columns.items()}
    return {"method": method.label, "seeds": len(method.final), "diverged": method.diverged, **estimates}


def _metrics_row(method: Method) -> dict[str, Any]:
    row: dict[str, Any] = {"method": method.label}
    for name, scores in method.measured.items():
        title = method.title(str(name))
        row[str(name) if title in row else title] = statistics.interquartile_mean(scores.dropna().to_numpy())
    return row


def _limit_row(method: Method, name: str) -> dict[str, Any]:
    targets = method.targets[name]
    gaps = gaps_text(targets)
    values = pd.Series([target["value"] for target in targets], dtype=float).dropna()
    return {
        "method": method.label,
        "quantity": name,
        "limit": bounds_text(targets[0]),
        "reached": statistics.interquartile_mean(values.to_numpy()),
        "met": f"{sum(target['met'] for target in targets)} of {len(targets)} seeds" + f"; {gaps}" * bool(gaps),
    }


def _improvement_row(method: Method, other: Method) -> dict[str, Any]:
    chances = {
        _term(name): statistics.probability_of_improvement(
            *(x.dropna().to_numpy() for x in (scores, other.final[name]))
        )
        for name, scores in method.final.items()
        if name in other.final and (name == "return" or name.removeprefix("rewards/") in method.objectives)
    }
    return {"method": method.label, "against": other.label, **chances}
