"""Tidy tables, figures and tables as files, and other libraries' results."""

import dataclasses
import json
import shutil

import pandas as pd
import pytest
from helpers import cli, summary

import purejaxgdpo
from purejaxgdpo import InputError
from purejaxgdpo.analysis import baselines, files, results, statistics
from purejaxgdpo.analysis.report import tradeoffs

CLEAN = "method,seed,steps,return,power\nCafé,0,1000,-1.5,2\nCafé,0,2000000,1234.5,3\nCafé,1,2000000,7.125,\n"
SAVED = [
    CLEAN.encode(),
    (CLEAN + ",Mean,2000000,620.8,3\n").encode(),
    CLEAN.replace("\n", ",,\r\n").encode("utf-8-sig") + b",,,,,,\r\n",
    CLEAN.replace(",", ";").replace(".", ",").encode("cp1252"),
    CLEAN.replace(",", "\t").replace("-", "−").encode("utf-16"),
    ("sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("2000000", "2.000.000")).encode(),
    CLEAN.replace("2000000", '"2,000,000"').replace("1234.5", '"1,234.5"').replace("\n", "\r").encode(),
    CLEAN.replace("2000000", "2.00E+06").replace("steps,return,power", "Steps, Episode Reward , power (W)").encode(),
]


@pytest.fixture
def swept(finished, tmp_path):
    """Its three runs as three settings of an environment's option."""
    folder = shutil.copytree(finished, tmp_path / "run")
    for name in ("run.json", "summary.json"):
        content = json.loads((folder / name).read_text())
        for run, (speed, power) in zip(content["runs"], [(2, 3), (1, 1), (0.5, 2)], strict=True):
            run["grid"] = {"env_options.max_steps": 10 + run["id"]}
            run.get("metrics", {}).update(speed=speed, power=power)
        (folder / name).write_text(json.dumps(content))
    return folder


def test_tidy_tables_have_the_settings_as_columns(finished, swept):
    final, curves, evaluations = purejaxgdpo.load_results([finished, str(swept)])
    assert (len(final), len(curves), len(evaluations)) == (6, 72, 6)
    assert final["return"].tolist() == [run["return"] for run in summary(finished)["runs"]] * 2
    assert final["env_options.max_steps"][3:].tolist() == [10, 11, 12] and final["hidden_sizes"][0] == (8,)
    own, logged = (
        curves[curves["folder"] == str(finished)],
        pd.read_csv(finished / "metrics.csv").sort_values(["run", "update"]),
    )
    assert own["logged/learning_rate"].tolist() == logged["learning_rate"].tolist()
    assert own["seed"].tolist() == logged["seed"].tolist() and (own["learning_rate"] == 1e-3).all()


def test_any_metrics_of_any_grid_make_a_labelled_front(swept):
    methods = results.load([swept])
    front = tradeoffs.measure(methods, ["speed", "power"], [0, 4])
    assert front.on_front().tolist() == [True, True, False] and front.hypervolumes == {"gdpo": 3 + 1}
    assert tradeoffs.measure(methods, ["speed", "max:power"], []).on_front().sum() == 1
    labels = {dot.label for dot in tradeoffs.plot(front).panels[0].dots}
    assert labels == {f"env_options.max_steps={n}" for n in (10, 11, 12)}
    with pytest.raises(InputError, match="Did you mean 'power'"):
        tradeoffs.measure(methods, ["speed", "powr"], [])


def test_each_panel_of_three_objectives_fills_the_points_that_are_best_on_its_own_axes(swept):
    content = summary(swept)
    for run, energy in zip(content["runs"], [-3, -2, -1], strict=True):
        run["rewards"]["energy"] = energy
    (swept / "summary.json").write_text(json.dumps(content))
    front = tradeoffs.measure(results.load([swept]), ["speed", "power", "energy"], [])
    filled = [[dot.is_filled for dot in panel.dots] for panel in tradeoffs.plot(front).panels]
    assert filled == [[True, True, False], [True, True, True], [False, True, True]]


def test_one_setting_is_no_front(finished, tmp_path):
    result = cli("report", finished, "--objectives", "speed", "power", "--out", tmp_path)
    assert result.code == 0 and "--objectives had no effect" in result.err
    assert not list(tmp_path.glob("report_files/pareto.*"))


@pytest.mark.slow
def test_a_pdf_report_with_greedy_results_and_a_baseline(finished, tmp_path):
    (tmp_path / "theirs.csv").write_text("return,speed,energy\n1,0.5,-1\n2,0.6,-1\n6,0.7,-1\n")
    more = ["--baseline", tmp_path / "theirs.csv", "--greedy", "--objectives", "energy", "speed", "--figures", "svg"]
    assert cli("report", finished, *more, "--out", tmp_path / "r.pdf").code == 0
    made = tmp_path / "r_files"
    assert all(path.read_bytes().startswith(b"%PDF") for path in (tmp_path / "r.pdf", made / "pareto.pdf"))
    assert "<svg" in (made / "curves.svg").read_text("utf-8")
    table = pd.read_csv(made / "returns.csv").set_index("method")
    assert list(table.index) == ["gdpo", "gdpo (greedy)", "theirs"] and table["return"]["theirs"] == 3
    assert table["smoothness"]["gdpo (greedy)"] > 0.1 * table["smoothness"]["gdpo"]
    ours = results.load([finished])
    front = tradeoffs.measure([*ours, *baselines.read(tmp_path / "theirs.csv", ours)], ["energy", "speed"], [])
    half = 4.303 * 0.1 / 3**0.5
    assert front.estimates[1, 1] == pytest.approx([0.6, 0.6 - half, 0.6 + half], rel=1e-3)
    refused = cli("report", finished, "--out", tmp_path / "r.svg")
    assert refused.code == 2 and "--figures" in refused.err and not (tmp_path / "r.svg").exists()


def test_latex_keeps_names_as_text(tmp_path):
    files.write_table([{"a_b": "[x] 5% & \\input{y} | $z$\n#", "n": 0.12345}], tmp_path / "t.tex")
    text = (tmp_path / "t.tex").read_text("utf-8")
    assert r"a\_b" in text and r"{}[x] 5\% \& {\textbackslash}input\{y\} \textbar{} \$z\$ \# & 0.1235" in text


def test_a_wide_latex_table_wraps_only_between_words(tmp_path):
    terms = {f"tracking_linear_velocity_{n}": statistics.Estimate(-0.1234, -0.2345, 0.0123) for n in range(5)}
    rows = [{"method": f"WeightedBaseline learning_rate=0.00{n}", **terms} for n in range(8)]
    files.write_table(rows, tmp_path / "t.tex")
    text = (tmp_path / "t.tex").read_text("utf-8")
    assert r"\raggedright" in text and r"\allowbreak" not in text
    assert r"\mbox{WeightedBaseline}" in text and r"\mbox{tracking\_linear\_velocity\_4}" in text


@pytest.mark.parametrize("content", SAVED, ids=range(len(SAVED)))
def test_a_baseline_is_read_as_spreadsheets_save_it(finished, tmp_path, content):
    (tmp_path / "b.csv").write_bytes(content)
    (method,) = baselines.read(tmp_path / "b.csv", results.load([finished]))
    assert method.label == "Café" and method.final["return"].tolist() == [1234.5, 7.125]
    assert method.curves["return"].to_dict() == {(0, 1000): -1.5, (0, 2000000): 1234.5, (1, 2000000): 7.125}
    assert method.measured["metrics/power"].dropna().tolist() == [3]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"seed;return\n0;1.234\n", "decimal sign or a thousands"),
        (b"seed,return\n0,1,5\n", "more cells"),
        (b"seed,return\n0,1\n1,#DIV/0!\n", "line 3"),
        (b"seed,return\n0,1\n0,2\n", "repeats a seed"),
        (b"seed,loss\n0,1\n", "a column called return"),
        (b"env,return\nhopper,1\n", "Unknown env"),
        (b"PK\x03\x04\0\0\x81\xff", "no text file"),
        (b"", "at least one line"),
        (b",return\nrun 1,12\nrun 2,13\nMean,12.5\n", "column number 1 may be what tells its lines apart"),
        (b"time/total_timesteps,reward\n2048,0.5\n4096,4\n", "column time/total_timesteps may be what tells"),
        (b"trial,step,return\na,1000,1\nb,1004,2\n", "column trial may be what tells"),
        (b"step,return\n1004,1\n1000,2\n", "line 3: the steps don't rise"),
        (b"agent,seed,return\nsac,0,1\nsac,1,2\ntd3,2,8\ntd3,3,9\n", "column agent sorts the seeds into groups"),
        (b"seed,step,return\n0,100,1\n0,,12\n", "line 3, has no step"),
        (b"seed,step,return\n0,100,1\n0,1000,12\n1,100,1\n", "line 4: that seed stops at step 100"),
        (b"seed,return\nrun 1,1\nrun 2,3\nBest of 2,3\n", "line 4: 'Best of 2' is not named like"),
        (b"seed,return\nAnt,1\nBee,3\nSpread,2\n", "no seed has a number"),
        (b"method,seed,return\nSAC,0,1\nsac,1,2\n", "line 3: 'sac' is almost another"),
        (b"seed,reward,score\n0,1,2\n", "two columns for return: reward and score"),
    ],
)
def test_an_unclear_baseline_gets_a_message(finished, tmp_path, content, cause):
    (tmp_path / "b.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        list(baselines.read(tmp_path / "b.csv", results.load([finished])))


def baseline(finished, tmp_path, text, ours=None):
    (tmp_path / "b.csv").write_text(text)
    return list(baselines.read(tmp_path / "b.csv", ours or results.load([finished])))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("seed,return\n0,1\n1,3\nStd Dev,1.4\nMin,1\n95th percentile,3\n", r"4 \(Std Dev\), 5 \(Min\), 6 \(95th"),
        ("seed,return\nrun-7,1\nrun-12,3\nSpread,2\n", r"4 \(Spread\)"),
        ("seed,return\nrun 1,1\nrun 2,3\nMean of 2,2\n", r"4 \(Mean of 2"),
        ("method,seed,return\nsac,0,1\nsac,1,3\nTotal,1,4\n", r"left out: 4"),
        ("Hopper results,\nseed,return\n0,1\n1,3\n", "line 2 names the columns"),
        ("Hopper, 1M steps\n\nseed;return\n0;1\n1;3\n", "line 3 names the columns"),
        (",return,note\n0,1,ours\n1,3,ours\n", "no term or metric is called note"),
        ("method,seed,return\nsac,0,1\n,1,3\nAll together,,4\n", r"4 \(All together\)"),
        ("method,return\n(name),points\nsac,1\nsac,3\nTotal,4\n", r"2 \(\(name\)\), 5 \(Total\)"),
        ("seed,step,return\n0,10,1\n1,10,3\n2,5,9\n2,10,NaN\n", "no return is left out, as on line 5"),
    ],
)
def test_a_line_that_is_no_seeds_result_is_named_and_left_out(finished, tmp_path, text, named):
    with pytest.warns(UserWarning, match=named):
        (method,) = baseline(finished, tmp_path, text)
    assert method.final["return"].tolist() == [1, 3]


@pytest.mark.parametrize("name", ["α-PPO", "β", "学习", "PPO²", "naïve"])
def test_valid_utf_8_is_read_as_that(finished, tmp_path, name):
    (method,) = baseline(finished, tmp_path, f"method,seed,return\n{name},0,10.5\n{name},1,11.5\n")
    assert method.label == name


def test_a_seed_whose_last_line_lacks_only_its_return_gets_a_message(finished, tmp_path):
    with pytest.raises(InputError, match="line 3, ends a seed but has no return"):
        baseline(finished, tmp_path, "seed,step,return,power\n0,5,9,1\n0,10,,2\n")


def test_seeds_that_log_at_different_steps_have_a_smooth_mean(finished, tmp_path):
    lines = [f"{seed},{step},{step + 100 * seed}" for seed in (0, 1) for step in range(seed * 5, 100, 10)]
    (method,) = baseline(finished, tmp_path, "\n".join(["seed,step,return", *lines]))
    means = method.curves["return"].dropna().groupby("env_steps").mean()
    assert means.to_dict() == {step: step + 50 for step in range(5, 95, 5)}
    assert method.final["return"].tolist() == [90, 195]


def test_a_term_called_task_is_no_environment(finished, tmp_path):
    (ours,) = results.load([finished])
    ours = dataclasses.replace(ours, program=ours.program | {"terms": {"task": 1.0}})
    (method,) = baseline(finished, tmp_path, "seed,return,task\n0,1,0.5\n", [ours])
    assert method.final["rewards/task"].tolist() == [0.5]
