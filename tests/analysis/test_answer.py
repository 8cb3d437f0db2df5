"""What a report concludes, whether its intervals cover, and whether its pages and tables can be read."""

import dataclasses
import html
import itertools
import json
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from helpers import PROBES, cli, small_toml, summary, sweep, swipe
from scipy import stats
from scipy.spatial import distance

from purejaxgdpo.analysis import baselines, curves, failed_seeds, files, labels, ranking, results, statistics
from purejaxgdpo.analysis.plots import drawing
from purejaxgdpo.analysis.report import answer, differences, rows, tradeoffs, verdicts

SEEDS = {
    "normal": lambda draw, n: draw.normal(size=n),
    "flat": lambda draw, n: draw.uniform(size=n),
    "heavy tails": lambda draw, n: draw.standard_t(3, n),
    "skewed": lambda draw, n: draw.lognormal(0, 0.5, n),
    "a tenth fail": lambda draw, n: draw.normal(size=n) - 10 * (draw.uniform(size=n) < 0.1),
}


def coverage(seeds, count):
    draw = np.random.default_rng(0)
    truth = stats.trim_mean(seeds(draw, 200_000), 0.25)
    _, low, high = statistics.interquartile_means(seeds(draw, (3000, count))).T
    return np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize("count", [3, 4, 5, 6, 8, 11, 16, 40])
def test_the_interquartile_means_interval_covers_what_the_page_says(count):
    for name, seeds in SEEDS.items():
        assert coverage(seeds, count) > 0.91, name
    for share, gap in itertools.product((0.2, 0.27, 0.3, 0.35, 0.4, 0.5), (10, 1000)):
        covered = coverage(lambda draw, n: draw.normal(size=n) - gap * (draw.uniform(size=n) < share), count)  # noqa: B023
        assert covered > statistics.least_coverage(count) - 0.02, (share, gap)
    draw = np.random.default_rng(0)
    widths = [np.ptp(statistics.interquartile_mean(draw.normal(size=count))) for _ in range(100)]
    assert np.median(widths) < 5 * stats.t.ppf(0.975, count - 1) / count**0.5  # It is no wider than it must be.


@pytest.mark.parametrize(("count", "shift"), [(3, 0), (3, 2), (4, 0), (8, 0), (8, 1)])
def test_comparisons_cover(count, shift):
    draw = np.random.default_rng(0)
    pairs = [(draw.normal(shift, 1, count), draw.normal(size=count)) for _ in range(1000)]
    truths = {statistics.probability_of_improvement: stats.norm.cdf(shift / 2**0.5), statistics.difference: shift}
    for compare, truth in truths.items():
        assert np.mean([x.low <= truth <= x.high for x in (compare(*pair) for pair in pairs)]) > 0.93
    welch = stats.ttest_ind(*pairs[0], equal_var=False).confidence_interval()
    assert statistics.difference(*pairs[0])[1:] == pytest.approx(tuple(welch))


def test_a_curves_estimates_leave_out_the_seeds_that_lack_a_value():
    scores = np.array([[1, np.nan, 2, 6], [np.nan] * 4, [5, np.nan, np.nan, np.nan], [0, 1, 3, 9]])
    half = 4.3027 * np.std([1, 2, 6], ddof=1) / 3**0.5
    found = statistics.interquartile_means(scores, (0, np.inf))
    np.testing.assert_allclose(found[:3], [[3, 0, 3 + half], [np.nan] * 3, [5, np.nan, np.nan]], rtol=1e-4)
    assert found[3, 0] == 2


def edited(finished, folder, scores, targets=(), **rewards):
    """A copy whose three seeds have these returns of the task."""
    shutil.copytree(finished, folder)
    content = summary(folder)
    for run, score in zip(content["runs"], scores, strict=True):
        run["task"]["return"] = score
        run["rewards"] |= {"completion": 0, "collision": 0, "progress": score, **rewards}
    for run, power in zip(content["runs"], targets, strict=False):
        run["targets"] = {"power": {"at_most": 5, "value": power, "met": power <= 5}}
    (folder / "summary.json").write_text(json.dumps(content))
    return folder


def opening(folders):
    methods = results.load(folders)
    return answer.sentences(methods, ranking.yardstick(methods), differences.unequal(differences.settings(methods)))


def test_the_answer_names_the_winner_the_noise_and_the_limits(finished, tmp_path):
    low = edited(finished, tmp_path / "low", [6, 7, 8], [4, 4.5, 4])
    near = edited(finished, tmp_path / "near", [7, 8, 9])
    far = edited(finished, tmp_path / "far", [19, 20, 21], [4, 6, 7])
    assert opening([low, far]) == (
        "far did the task best, with a task's return of 20 against 7 for low, and that is beyond the seeds' noise. "
        "The limit on power was missed by far in 2 of 3 seeds (at worst 7 W, over 5 W), "
        "and met by every seed of low (at worst 4.5 W, under 5 W)."
    )
    assert opening({low: "old", near: "new"}) == (
        "new did the task best, with a task's return of 8 against 7 for old, but that is within the seeds' noise. "
        "The limit on power was met by every seed of old (at worst 4.5 W, under 5 W)."
    )
    assert opening([near]).endswith("no other method to compare it with. No limit was set.")


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ({"value": 58.04, "at_most": 60}, "58 W, under 60 W"),
        ({"value": 60.0004, "at_most": 60}, "60.0004 W, over 60 W"),
        ({"value": 58, "greedy": 63, "at_most": 60}, "63 W with greedy actions, over 60 W"),
        ({"value": 12, "at_least": 10, "at_most": 60}, "12 W, over 10 W"),
        ({"value": None, "at_most": 60}, "no value"),
    ],
)
def test_a_verdict_has_its_size_and_its_unit(target, text):
    assert verdicts.worst_text([target], "W") == text


@pytest.mark.parametrize(
    ("scores", "failed"),
    [
        ([100, 101, 99, 5], [3]),
        ([100, 60, 140, 5], [3]),  # The others are far apart, but all have learned.
        ([5, 100, 4, 6], [0, 2, 3]),
        ([100, 101, 99, 60], [3]),  # It has learned something, but not what the others have.
        ([-10, -11, -9, -200], [3]),
        ([100, 80, 120, 60], []),
        ([100, 100.1, 99.9, 95], []),
        ([0.1, -0.1, 0.2, 0], []),  # None has learned.
    ],
)
def test_a_seed_fails_if_it_ends_far_below_the_others(finished, scores, failed):
    (method,) = results.load([finished])
    steps = pd.MultiIndex.from_product([range(4), range(20)], names=["run", "env_steps"])
    flat = pd.DataFrame({"return": np.random.default_rng(0).normal(size=80)}, steps)
    method = dataclasses.replace(method, runs=[0, 1, 2, 3], final=pd.DataFrame({"return": scores}), curves=flat)
    assert list(failed_seeds.find(method, ranking.Yardstick(ranking.NATIVE))) == failed


def test_the_answer_and_the_first_table_count_the_seeds_that_failed(finished, tmp_path):
    folder = edited(finished, tmp_path / "ours", [100, 5, 101])
    assert "The result of gdpo holds for 2 of 3 seeds: seed 1 ended at 5." in opening([folder])
    assert cli("report", folder, "--out", tmp_path / "t.csv").code == 0
    assert pd.read_csv(tmp_path / "t.csv")["seeds that did not fail"].tolist() == ["2 of 3"]
    (panel, *_) = curves.learning_curves(results.load([folder])).panels
    assert [line.name for line in panel.lines if line.is_thin] == ["gdpo, seed 1"]

    content = summary(folder := edited(finished, tmp_path / "other", [100, 102, 101]))
    content["runs"][0]["fall_rate"] = 0.75
    content["runs"][2] |= {"status": "diverged", "task": content["runs"][2]["task"] | {"return": None}}
    (folder / "summary.json").write_text(json.dumps(content))
    assert "1 of 3 seeds: seed 0 fell in 75% of its episodes and seed 2 diverged." in opening([folder])


def test_no_interval_leaves_the_range_of_its_quantity(finished, tmp_path):
    content = summary(folder := edited(finished, tmp_path / "run", [1, 2, 3]))
    for run, share in zip(content["runs"], [0.05, 0.1, 1.0], strict=True):
        run |= {"episode_length": 100 * share, "fall_rate": share}
        run["metrics"]["power"], run["rewards"]["energy"] = 70 * share, -9 * share
    (folder / "summary.json").write_text(json.dumps(content))
    (method,) = results.load([folder])
    (tmp_path / "b.csv").write_text("return,power\n1,1\n2,2\n3,70\n")
    (other,) = baselines.read(tmp_path / "b.csv", [method])
    row = rows.metrics(method) | rows.returns(method, ranking.yardstick([method]))
    assert row["episode length"][1:] == (1, 100) and row["falls"][1:] == (0, 1)
    assert row["power (W)"].low == rows.metrics(other)["power (W)"].low == row["energy"].high == 0
    assert row["power (W)"].high > 70 and row["energy"].low < -9  # Nothing bounds them on that side.
    bands = {panel.title: panel.lines[0].band for panel in curves.learning_curves([method]).panels}
    assert np.nanmax(bands["episode length"]) <= 100 and np.nanmin(bands["power (W)"]) >= 0


def test_a_limit_is_drawn_on_its_curve_even_before_training_ends(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("summary.json"))
    methods = results.load([with_settings(folder, "[config.at_most]", "[config.at_most]\npower = 60.0")])
    (panel,) = curves.limit_curves(methods).panels
    assert (panel.title, panel.y_levels) == ("power (W)", [(60, "at most 60 W")])
    (axis,) = drawing.figure(curves.limit_curves(methods)).axes
    assert list(axis.lines[-1].get_ydata()) == [60, 60] and axis.get_ylim()[1] > 60


def with_settings(folder, old, new):
    record = json.loads((folder / "run.json").read_text())
    assert old in record["experiment"]
    record["experiment"] = [new if line == old else line for line in record["experiment"]]
    (folder / "run.json").write_text(json.dumps(record))
    (folder / "experiment.toml").unlink()
    return folder


def test_a_method_cannot_win_by_weighing_the_task_more_and_other_conditions_are_named(finished, tmp_path):
    plain, loud = (
        edited(finished, tmp_path / "plain", [5, 6, 7]),
        edited(finished, tmp_path / "loud", [90] * 3, progress=1),
    )
    with_settings(loud, "[config.reward_weights]", "[config.reward_weights]\nprogress = 90.0")
    assert opening([plain, loud]).startswith("plain did the task best, with a task's return of 6 against 1 for loud")
    with_settings(plain, "[env_options]", "[env_options]\naction_delay = 2")
    (loud / "run.json").write_text((loud / "run.json").read_text().replace('"updates": 12', '"updates": 24'))
    assert "also differ in their budgets and the option action_delay" in opening([plain, loud])
    assert differences.settings(results.load([plain, loud]))[1] == {
        "method": "loud",
        "steps": "3072",
        "env_options.action_delay": "–",
        "reward_weights.progress": "90.0",
    }


def test_a_method_that_another_folders_beats_is_not_on_the_front(finished, tmp_path):
    folders = [edited(finished, tmp_path / name, [x] * 3, energy=x) for name, x in (("a", 1), ("b", 2))]
    front = tradeoffs.measure(results.load(folders), ["progress", "energy"], [])
    assert front.on_front().tolist() == [False, True]


def test_grid_points_get_short_or_given_names_and_no_label_holds_a_path(tmp_path):
    tables = [{f"term_{n}": x * n for n in range(1, 9)} for x in (1, 2)]
    grid = {
        "reward_weights": tables,
        "gamma": [0.9],
        "teacher": ["/home/me/a b/one", "/home/me/two"],
        "x": [{"a": 1, "b": 2}, {"a": 1, "b": 3}],
    }
    point = {key: values[-1] for key, values in grid.items()}
    assert labels.point(point, grid, {}) == "reward_weights #2 teacher=two b=3"
    assert labels.point(point, grid, {"reward_weights": ["light", "heavy"]}) == "heavy teacher=two b=3"
    paths = dict.fromkeys(tmp_path / name for name in ("a/run", "b/run", "other"))
    assert list(labels.folder_names(paths).values()) == ["a/run", "b/run", "other"]
    assert labels.folder_names({tmp_path / "x": "run", tmp_path / "a/run": None})[tmp_path / "a/run"] == "a/run"
    assert labels.without_folders("speed (m/s) in runs/a/b") == "speed (m/s) in runs/a/b"


@pytest.mark.slow
def test_an_experiment_names_its_points_and_the_user_chooses_a_tables_columns(tmp_path):
    content = small_toml(grid="gamma = [0.9, 0.99]\n[names]\ngamma = ['short', 'long']", seeds=1)
    folder, _ = sweep(tmp_path, content)
    (folder / "experiment.toml").write_text((folder / "experiment.toml").read_text().replace('"long"', '"far"'))
    assert cli("report", f"ours={folder}", "--columns", "falls", "energy", "--out", tmp_path / "t.csv").code == 0
    table = pd.read_csv(tmp_path / "t.csv").dropna(axis=1)
    assert list(table) == ["method", "falls", "energy"] and list(table["method"]) == ["ours short", "ours far"]
    assert table["energy"].tolist() == pytest.approx([run["rewards"]["energy"] for run in summary(folder)["runs"]])
    assert "Did you mean 'energy'" in cli("report", folder, "--columns", "enrgy", "--out", tmp_path / "t.tex").err
    (tmp_path / "e.toml").write_text(content.replace(", 'long'", ""))
    assert "needs 2 different names" in cli("sweep", tmp_path / "e.toml", "--out", tmp_path / "x").err


@pytest.mark.slow
def test_the_report_tells_which_terms_pull_against_the_task(tmp_path):
    sizes = ["--total-steps=3e4", "--num-envs=64", "--rollout-steps=16", "--learning-rate=1e-5", "--seeds=3"]
    sizes.append("--final-std=none")  # As the noise falls, each gradient is more and more the critic's error.
    assert cli("train", "gdpo", "--env", f"{PROBES}:planted", "--task", "fast", *sizes, "--out", tmp_path).code == 0
    assert cli("report", tmp_path).code == 0
    assert "In gdpo, heat and wear pulled against the task." in html.unescape((tmp_path / "report.html").read_text())
    pulls = pd.read_csv(tmp_path / "report_files" / "pulls1.csv").set_index("side term")["agreement"]
    assert pulls["heat"] < -0.9 and pulls["far"] > 0.9


@pytest.fixture
def many(finished, tmp_path):
    """A report on nine methods, one of them with an awkward name."""
    folders = [edited(finished, tmp_path / f"method_number_{n}", [n, n + 0.5, n + 2]) for n in range(8)]
    assert (
        cli("report", *folders, f"σ²_<é>&50%|={finished}", "--objectives", "progress", "energy", "--out", tmp_path).code
        == 0
    )
    return tmp_path


@pytest.mark.slow
def test_the_page_can_be_read_on_a_laptop_and_on_a_phone(many, finished, browse):
    assert str(many) not in (many / "report.html").read_text("utf-8")
    page = browse(many / "report.html", 1280, "light")
    assert page.locator("h1 + p").text_content().startswith("method_number_7 did the task best")
    assert page.evaluate("[...document.querySelectorAll('.table')].every((x) => x.scrollWidth <= x.clientWidth)")
    table = page.locator("table[data-name=summary]")
    own = table.locator("tr", has_text="σ²_<é>").locator("td").first.text_content()
    assert float(own.split()[0]) == pytest.approx(
        np.mean([x["task"]["return"] for x in summary(finished)["runs"]]), 1e-3
    )

    assert not page.locator(".table.is-cut").count()

    page = browse(many / "report.html", 390, "dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 23, 28)"
    assert (
        min(page.locator("figure text").evaluate_all("(all) => all.map((x) => x.getBoundingClientRect().height)")) > 11
    )
    wide = page.locator(".table", has=page.locator("table[data-name=returns]")).first
    assert "Scroll sideways" in wide.evaluate("(x) => getComputedStyle(x, '::before').content")
    wide.scroll_into_view_if_needed()
    swipe(page, 300, wide.bounding_box()["y"] + 150, right=-200)
    assert wide.evaluate("(x) => x.scrollLeft") > 50
    assert wide.locator("tbody th").first.bounding_box()["x"] == pytest.approx(24, abs=10)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_each_method_has_a_colour_of_its_own_in_either_theme(many, browse, scheme):
    figure = browse(many / "report.html", 1280, scheme).locator("figure").first
    strokes = "(all) => all.map((x) => getComputedStyle(x).stroke)"
    keys = figure.locator(".legend .line").evaluate_all(strokes)
    assert figure.locator(".panel").first.locator(".line:not(.thin)").evaluate_all(strokes) == keys and len(keys) == 9
    colors = np.array([re.findall(r"\d+", key) for key in keys], float)
    ground = [255, 255, 255] if scheme == "light" else [20, 23, 28]
    assert distance.pdist(colors).min() > 55 and distance.cdist(colors, [ground]).min() > 170


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
def test_every_latex_table_compiles_and_fits_a_page(many):
    cell = statistics.Estimate(-1.234e-5, -12345.678, 0.0004321)
    terms = {f"a_very_long_reward_term_number_{n}": cell for n in range(20)}
    for count in (2, 5, 60):
        table = [{"method": f"[W]*{'WeightedMethod' * 2} {n}", **terms} for n in range(count)]
        files.write_table(table, many / "report_files" / f"wide{count}.tex")
    tables = sorted((many / "report_files").glob("*.tex"))
    body = "\n\n".join(rf"\input{{report_files/{path.name}}}" for path in tables)
    (many / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    run = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], cwd=many, capture_output=True, text=True, errors="replace"
    )
    assert run.returncode == 0 and len(tables) > 10, run.stdout
    assert re.findall(r"Overfull .*\n.*", run.stdout) == []
