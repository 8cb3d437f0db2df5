"""Train one row of the manual's tables again, and say whether it agrees with what is recorded. No tracked file changes.

python experiments/reproduce.py                    lists the tables
python experiments/reproduce.py ablation           lists one's rows
python experiments/reproduce.py ablation grouped   trains one row
"""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import measured
import pages
import pandas as pd
import recording
import tyro

from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import plan

Place = tuple[str, str]  # A folder, and an experiment in it.
Change = Callable[[Place, pd.DataFrame], pd.DataFrame]  # Of an experiment's recorded runs.
KEYS = ["experiment", "point", "setting", "seed"]
JUDGED = ["return", "metrics/tracking_error", "metrics/power"]


@dataclasses.dataclass
class Arguments:
    table: tyro.conf.Positional[str | None] = None  # As in the comment above it in the manual's source.
    row: tyro.conf.Positional[str | None] = None  # Its first cell.
    runs: Path = Path("runs/reproduced")  # Where the run folders go. The same command goes on from there.


def shown(table: str, change: Change) -> pd.DataFrame:
    """The table as it would be with other results."""
    recorded = measured.runs
    with mock.patch.object(measured, "runs", lambda *place: change(place, recorded(*place))):
        rows = pages.TABLES[table]()
    return rows.rename(lambda title: " ".join(title) if isinstance(title, tuple) else title).rename(plain_text)


def plain_text(title: object) -> str:
    return str(title).replace("`", "")


def sources(table: str, row: str) -> dict[Place, list[int]]:
    """The experiments behind a row, with their grids' points: those whose results it follows."""
    read: dict[Place, pd.DataFrame] = {}
    usual = shown(table, read.setdefault).loc[[row]]

    def matters(place: Place, points: list[int]) -> bool:
        def moved(other: Place, runs: pd.DataFrame) -> pd.DataFrame:
            figures = runs.drop(columns=KEYS, errors="ignore").select_dtypes("number").astype(float)
            is_moved = runs["point"].isin(points) & (other == place)
            return runs.assign(**figures.mask(is_moved, 1.5 * figures + 0.25, axis=0))

        return not shown(table, moved).reindex([row]).equals(usual)

    points = {place: sorted(set(runs["point"])) for place, runs in read.items()}
    used = [place for place in points if matters(place, points[place])]
    return {place: [point for point in points[place] if matters(place, [point])] or points[place] for place in used}


def trained(place: Place, points: list[int], runs: Path) -> pd.DataFrame:
    """As `measured.runs` gives them. Of a file with [methods], only those at these `points` are trained."""
    parts, recorded = [], measured.runs(*place)
    for entry in recording.entries(measured.HERE / place[0], runs):
        own = recorded[recorded["experiment"] == entry.file.stem]
        if not own["point"].isin(points).any():
            continue
        wanted, file = experiment.read(entry.file), entry.file
        if wanted.methods and set(own["setting"]) == set(wanted.methods):
            own = own[own["point"].isin(points)]
            file = runs / place[0] / file.name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(experiment.dumps(only(wanted, set(own["setting"]))), "utf-8")
        fresh = recording.results(entry, recording.train(file, runs))
        parts.append(fresh.set_axis(own.index).assign(**own.filter(KEYS)))
    if not parts:
        sys.exit(f"That row is from a script. Run: python experiments/rebuild.py experiments/{place[0]}")
    return pd.concat(parts)


def only(wanted: experiment.Experiment, names: set[str]) -> experiment.Experiment:
    """From the resolved experiment, since the file may have settings that only its other methods take."""
    whole = plan.make(wanted).experiment
    return dataclasses.replace(whole, methods={name: x for name, x in whole.methods.items() if name in names})


def verdicts(place: Place, fresh: pd.DataFrame) -> list[dict[str, object]]:
    rows = []
    for point, new in fresh.groupby("point"):
        old = measured.runs(*place).query("point == @point")
        for figure in new.filter(JUDGED).dropna(axis=1, how="all").columns.intersection(old.columns):
            half, gap = measured.half_interval(old[figure]), abs(new[figure].mean(skipna=False) - old[figure].mean())
            inside = gap <= half + 1e-4 * abs(old[figure].mean())  # Five digits are recorded.
            cells = {"recorded": measured.cell(old[figure]), "now": measured.cell(new[figure])}
            verdict = "no interval" if pd.isna(half) else "agrees" if inside else "differs"
            rows.append({"experiment": place[1], "point": point, "figure": figure, **cells, "verdict": verdict})
    return rows


def main(arguments: Arguments) -> int:
    if arguments.table is None:
        print("\n".join(pages.TABLES))
        return 0
    table = match(arguments.table, pages.TABLES, "table")
    recorded = shown(table, lambda place, runs: runs)
    if arguments.row is None:
        print("\n".join(recorded.index))
        return 0
    row = match(plain_text(arguments.row), recorded.index, "row")
    if not (needed := sources(table, row)):
        sys.exit("No training is behind that row. experiments/README.md names the script that measures it.")
    print(f"Training {', '.join('/'.join(place) for place in needed)}.")
    fresh = {place: trained(place, points, arguments.runs) for place, points in needed.items()}

    def replaced(place: Place, runs: pd.DataFrame) -> pd.DataFrame:
        return pd.concat([runs.drop(fresh[place].index), fresh[place]]).sort_index() if place in fresh else runs

    both = pd.concat({"recorded": recorded.loc[[row]], "now": shown(table, replaced).loc[[row]]}).droplevel(1)
    judged = pd.DataFrame([line for place, new in fresh.items() for line in verdicts(place, new)])
    print(f"\n{row}\n{both.T.to_string()}\n\n{judged.to_string(index=False)}\n")
    if differing := int((judged["verdict"] == "differs").sum()):
        print(f"It does not agree: {differing} of {len(judged)} means are outside their recorded 95% intervals.")
    elif (judged["verdict"] == "agrees").any():
        print("It agrees: each mean is inside its recorded 95% interval.")
    else:
        print("Too few seeds were recorded for an interval, so compare the figures yourself.")
    return int(differing > 0)


if __name__ == "__main__":
    try:
        sys.exit(main(tyro.cli(Arguments, description=__doc__)))
    except InputError as error:
        sys.exit(str(error))
