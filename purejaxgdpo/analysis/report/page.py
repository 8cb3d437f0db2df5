"""One self-contained page about run folders, with each figure and table also as a file."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from purejaxgdpo.analysis import curves, diagnosis, ranking, statistics, web
from purejaxgdpo.analysis.files import TABLES, Rows, arranged, shown, write_figure, write_table
from purejaxgdpo.analysis.labels import without_folders
from purejaxgdpo.analysis.plots.chart import Chart
from purejaxgdpo.analysis.ranking import Yardstick
from purejaxgdpo.analysis.report import answer, diagnostics, differences, front_plot, rows, tradeoffs
from purejaxgdpo.analysis.results import Method
from purejaxgdpo.analysis.statistics import FEWEST_SEEDS
from purejaxgdpo.core.errors import InputError

Block = tuple[str, Any]  # A kind that the template knows, and its content.
_MOST_COMPARED, _MOST_DIAGNOSTICS = 6, 4
_MOST_FRONTS, _MOST_FRONT_SEEDS = 6, 4
_MOST_COLUMNS = 6  # Beside a row's names. More would not fit a laptop's window, so they go into another table below.
_PULLS = (
    "A term's pull is the length of its policy gradient, as a share of the task's. Its agreement is the cosine between "
    "the two, and a negative one undoes a share of each of the task's steps. All are from the run's second half."
)


class Choices(NamedTuple):
    objectives: Sequence[str] = ()
    reference: Sequence[float] = ()
    formats: Sequence[str] = ()
    checkpoint: str = "last"
    columns: Sequence[str] = ()


def write(methods: Sequence[Method], page: Path, choices: Choices) -> None:
    """The files go to a folder beside the page. Their names are ours, so no user's name becomes a path."""
    tasks = [[method for method in methods if method.env == env] for env in dict.fromkeys(m.env for m in methods)]
    if page.suffix.lower() in TABLES:
        parts = [(own, rows.chosen(own, ranking.yardstick(own), choices.columns)) for own in tasks]
        named = ({"env": own[0].task} | row if len(tasks) > 1 else row for own, table in parts for row in table)
        return write_table(list(named), page)
    sections, is_pdf = [], page.suffix.lower() == ".pdf"
    formats = list(dict.fromkeys(["png", *choices.formats, *["pdf"] * is_pdf]))
    for number, members in enumerate(tasks, 1):
        files = _Files(page.with_name(f"{page.stem}_files"), f"task{number}-" if len(tasks) > 1 else "", formats)
        sections.append((members[0].task, list(_blocks(members, files, choices))))
    if is_pdf:
        from purejaxgdpo.analysis.report import pdf

        return pdf.write(sections, page)
    scripts = front_plot.scripts() if any(kind == "front" for _, blocks in sections for kind, _ in blocks) else []
    page.write_text(web.page(__package__, "report.html.jinja", sections=sections, scripts=scripts), "utf-8")


class _Files:
    def __init__(self, folder: Path, prefix: str, formats: Sequence[str]) -> None:
        self.folder, self.prefix, self.formats = folder, prefix, formats
        folder.mkdir(exist_ok=True)

    def figure(self, name: str, chart: Chart) -> Block:
        write_figure(chart, *(self.folder / f"{self.prefix}{name}.{ending}" for ending in self.formats))
        return "figure", chart

    def table(self, name: str, table: Rows) -> Block:
        for suffix in TABLES:
            write_table(table, self.folder / f"{self.prefix}{name}{suffix}")
        text, keys = arranged(table)
        places = range(len(text.columns))
        starts = places[keys::_MOST_COLUMNS] or [keys]
        parts = [text.iloc[:, [*places[:keys], *places[start : start + _MOST_COLUMNS]]] for start in starts]
        return "table", {"name": name, "parts": parts}


def _blocks(methods: Sequence[Method], files: _Files, choices: Choices) -> Iterator[Block]:
    measure, trained = ranking.yardstick(methods), [method for method in methods if method.is_trained]
    order, different = ranking.ranked(methods, measure), differences.settings(trained)
    yield "answer", answer.sentences(methods, measure, differences.unequal(different))
    yield from (("notice", text) for text in _notices(methods, choices.checkpoint))
    yield files.table("summary", rows.chosen(order, measure, choices.columns))
    yield "text", _about_intervals(methods)
    yield from _side_blocks([method for method in order if method.is_trained], trained, files)

    yield from _limit_blocks(methods, files)
    if different:
        yield "heading", "How the methods differ"
        yield files.table("settings", different)
    # --reference belongs to the settings' front if there is one, and else to each policy's own objectives.
    front = tradeoffs.measure(methods, choices.objectives, choices.reference)
    is_taken = front or choices.objectives
    yield from _front_blocks(trained, files, choices._replace(reference=()) if is_taken else choices)
    yield from _result_blocks(methods, order, measure, files)
    yield from _tradeoff_blocks(front, files) if front else _unused_choices(trained, choices)

    yield "heading", "Diagnosis"
    if findings := diagnosis.diagnose(trained):
        files.table("diagnosis", [finding._asdict() for finding in findings])
    well = (
        f"{method.label}: no known symptom. {diagnosis.grounds(method)}" for method in trained[: curves.MOST_METHODS]
    )
    yield from (("text", str(text)) for text in findings or well)
    yield from _diagnostic_blocks(trained, files)


def _about_intervals(methods: Sequence[Method]) -> str:
    text = "Each figure is the interquartile mean over seeds, which is the mean of their middle half."
    counts = [len(method.final) for method in methods if len(method.final) >= FEWEST_SEEDS]
    if not counts:
        return text
    least = statistics.least_coverage(min(counts))
    if least == 0.95:
        return f"{text} Below it is its 95% interval."
    return (
        f"{text} Its interval holds the true value about 95% of the time if the seeds scatter around one result. "
        f"If they can end in two different ways, {min(counts)} seeds may all show the same one, so it is then only "
        f"sure to hold it {int(100 * least)}% of the time."
    )


def _limit_blocks(methods: Sequence[Method], files: _Files) -> Iterator[Block]:
    table = [rows.limit(method, name) for method in methods for name in method.targets]
    chart = curves.limit_curves(methods)
    if table or chart:
        yield "heading", "Limits"
        yield "text", "Each is on a mean per step, and is judged by the final evaluation."
    if table:
        yield files.table("limits", table)
    if chart:
        yield files.figure("limits", chart)


def _diagnostic_blocks(methods: Sequence[Method], files: _Files) -> Iterator[Block]:
    if not any(method.curves.size for method in methods):
        return
    yield "heading", "How they learned"
    yield files.figure("diagnostics", diagnostics.together(methods))
    grouped = list(filter(diagnostics.has_groups, methods))
    drawn = curves.best(grouped)
    if len(drawn) < len(grouped):
        yield "notice", f"Only the groups of the {len(drawn)} best of {len(grouped)} settings are drawn."
    for number, figure in enumerate(diagnostics.by_group(drawn), 1):
        yield files.figure(f"groups{number}", figure)


def _notices(methods: Sequence[Method], checkpoint: str) -> Iterator[str]:
    if checkpoint != "last":
        yield f"The final results are those of the checkpoint {checkpoint}."
    for sweep in dict.fromkeys(method.sweep for method in methods if not method.finished):
        yield f"{sweep} has not finished. Its figures are its latest training episodes, not an evaluation."
    if few := [method.label for method in methods if len(method.final) < FEWEST_SEEDS]:
        who = ", ".join(few) if len(few) < min(len(methods), 6) else f"{len(few)} of {len(methods)} methods"
        yield f"Too few seeds for an interval ({who}): it takes {FEWEST_SEEDS}, and 11 to be trusted."
    for method in methods:
        if lost := int(method.invalid["went_nan"].sum()):
            count = f"{lost} of {int(method.invalid.to_numpy().sum())}"
            yield f"{method.label}: {count} episodes went NaN, and count as falls."
        if method.diverged:
            yield f"{method.label}: {method.diverged} of {len(method.runs)} seeds diverged, and are left out."


def _side_blocks(order: Sequence[Method], trained: Sequence[Method], files: _Files) -> Iterator[Block]:
    if not (costs := answer.costs(order[:_MOST_COMPARED], trained)):
        return
    yield "heading", "What the side terms cost"
    yield "text", "Each term's mean per step, in its own units. Higher is better."
    yield files.table("side-terms", costs)
    yield "heading", "Which terms pulled against the task"
    tables = [(method, table) for method in order if (table := answer.pulls(method))][:_MOST_DIAGNOSTICS]
    if not tables:
        yield "text", "None of these runs measured that. gdpo does, wherever it weighs side terms by itself."
        return
    yield "text", _PULLS
    for number, (method, table) in enumerate(tables, 1):
        yield "text", answer.opposition(method, table)
        yield files.table(f"pulls{number}", table)


def _result_blocks(
    methods: Sequence[Method], order: Sequence[Method], measure: Yardstick, files: _Files
) -> Iterator[Block]:
    yield "heading", "Returns by term"
    if any(method.program["objectives"] for method in methods):
        yield "text", "A front's row is for equal shares, and its curves are means over all preferences."
    whose = "the environment's own weights" if measure.weights else "the weights that they were trained with"
    task = f" The task's return is the sum of the task's terms, with {whose}." * (measure.title == ranking.TASK)
    yield "text", f"The return is the native one.{task}"
    yield files.table("returns", [rows.returns(method, measure) for method in methods])
    yield files.figure("curves", curves.learning_curves(methods))

    if any(method.measured.size for method in methods):
        yield "heading", "Metrics, and terms per step"
        yield "text", "A sum grows with the episode, so an early fall makes every cost look small. These figures don't."
        yield files.table("metrics", list(map(rows.metrics, methods)))
        if figure := curves.per_step_curves(methods):
            yield files.figure("per-step", figure)

    if len(compared := [method for method in order if len(method.final)][:_MOST_COMPARED]) > 1:
        yield "heading", "Probability of improvement"
        among = f" These are the {len(compared)} with the best {measure.title}." * (len(compared) < len(methods))
        yield "text", f"The chance that a seed of one method scores higher than a seed of the other.{among}"
        yield files.table("improvement", [rows.improvement(*x, measure) for x in itertools.combinations(compared, 2)])


def _unused_choices(trained: Sequence[Method], choices: Choices) -> Iterator[Block]:
    """Where the settings form no front. A policy for a whole front still takes one of the two flags."""
    has_own_front = any(method.program["objectives"] for method in trained)
    unused = []
    if len(choices.objectives) > 1 and not has_own_front:
        unused.append("--objectives")
    if choices.reference and (choices.objectives or not has_own_front):
        unused.append("--reference")
    if unused:
        notice = f"A Pareto front needs two settings with results, so {' and '.join(unused)} had no effect."
        warnings.warn(notice, stacklevel=2)
        yield "notice", notice


def _tradeoff_blocks(front: tradeoffs.Tradeoffs, files: _Files) -> Iterator[Block]:
    corner = ", ".join(f"{term} = {shown(value)}" for term, value in front.reference.items())
    text = "Each point is a setting. It is on the front if no other beats it in all objectives."
    if small := [objective.name for objective in front.objectives if objective.sign < 0]:
        text += f" Less is better in: {', '.join(small)}."
    yield "heading", "Pareto front"
    yield "text", text
    yield files.figure("pareto", tradeoffs.plot(front))
    yield files.table("pareto", tradeoffs.rows(front))
    yield "text", f"The hypervolume's reference point is {corner}."
    yield files.table("hypervolume", [{"sweep": k, "hypervolume": v} for k, v in front.hypervolumes.items()])


def _front_blocks(methods: Sequence[Method], files: _Files, choices: Choices) -> Iterator[Block]:
    """The first seeds of each setting are played again, so this part needs the environment."""
    for number, method in enumerate([m for m in methods if m.program["objectives"]][:_MOST_FRONTS], 1):
        from purejaxgdpo.analysis.fronts import measuring  # Late, since the rest of a report needs no JAX.
        from purejaxgdpo.runner.evaluation.under_preferences import Explorer

        yield "heading", f"The front of {method.label}"
        assert method.folder is not None
        try:
            explorer, seeds = Explorer(method.folder, choices.checkpoint), method.runs[:_MOST_FRONT_SEEDS]
            measured = measuring.measure(explorer, seeds, reference=choices.reference)
        except InputError as error:
            yield "notice", f"It can't be measured: {without_folders(str(error))}"
            continue
        corner = ", ".join(f"{name} = {shown(value)}" for name, value in measured["reference"].items())
        content = front_plot.content(method, measured, measuring.EPISODES, choices.checkpoint, choices.objectives)
        yield "front", content
        yield "for print", files.figure(f"front{number}", front_plot.still(method, content))[1]
        yield "text", f"The hypervolume's reference point is {corner}."
        table = [{key: run[key] for key in ("seed", "hypervolume", "expected_utility")} for run in measured["runs"]]
        yield files.table(f"front{number}", table)
