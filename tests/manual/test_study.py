"""The scripts in experiments/ that turn runs into the docs' tables."""

import importlib

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, small_toml, summary

from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import grid, presets

WITH_TABLES = [page.name for page in sorted((ROOT / "docs").glob("*.md")) if "<!-- end" in page.read_text("utf-8")]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    return importlib.import_module


@pytest.mark.parametrize("name", WITH_TABLES)
def test_the_docs_show_the_committed_results(script, name):
    page = (ROOT / "docs" / name).read_text("utf-8")
    assert "<!-- end -->" in page and script("pages").filled(page) == page


def test_the_committed_results_hold_every_run_of_their_experiments(script, tmp_path):
    tables = [x for x in (ROOT / "experiments").glob("*/results.csv") if not x.with_name("run.py").exists()]
    assert tables
    for table in tables:
        files = {entry.file.stem: entry.file for entry in script("recording").entries(table.parent, tmp_path)}
        for name, rows in pd.read_csv(table).groupby("experiment"):
            wanted = experiment.read(files[name])
            runs = [(point, seed) for point, _ in enumerate(grid.points(wanted.grid)) for seed in wanted.seeds]
            assert list(zip(rows["point"], rows["seed"], strict=True)) == runs


def test_a_cell_by_hand(script):
    assert script("pages").cell(pd.Series([-1.0, -2.0, -3.0])) == "−2.0 ± 2.5"  # t = 4.30, over √3.
    assert "nan" in script("pages").cell(pd.Series([1.0, 2.0, 3.0, None]))  # A diverged run is never left out.


def test_a_search_starts_from_the_tasks_own_weights_and_stays_in_its_range(script):
    design = script("study.design")
    first, *others = design.candidates(design.ROBOTS["hopper"], "ppo")
    assert set(first.values()) == {1.0} and "tracking" not in first and len(others) == 15
    assert max(others[0].values()) <= 0.09 and min(others[-1].values()) >= 1.0
    factors = pd.DataFrame(design.rescalings())
    assert factors.shape == (32, 6) and 0.01 <= factors.min(axis=None) < 0.02 and 50 < factors.max(axis=None) <= 100


def test_an_experiment_in_parts_reads_as_one_and_counts_only_when_it_is_whole(script, tmp_path, monkeypatch):
    design, tables = script("study.design"), script("study.tables")
    monkeypatch.setattr(script("measured"), "HERE", tmp_path)
    (tmp_path / "study").mkdir()
    best = design.candidates(design.ROBOTS["go1"], "ppo")[9]

    def record(prefix, parts):
        rows = [
            {"experiment": name, "point": point, "seed": seed, "return": float(weights == best)}
            for name, table in [x for x in design.experiments() if x[0].startswith(prefix)][:parts]
            for point, weights in enumerate(table["grid"]["reward_weights"])
            for seed in table["seeds"]
        ]
        pd.DataFrame(rows).to_csv(tmp_path / "study" / "results.csv")

    record("go1-ppo", 3)
    assert design.winner("go1", "ppo") is None
    record("go1-ppo", 4)
    assert design.winner("go1", "ppo") == 9
    record("go1-ppo", 7)
    assert tables.methods("go1")["PPO"]["seed"].tolist() == list(range(8)) and tables.methods("go1")[tables.TUNED].empty
    record("go1-ppo", 8)
    assert tables.methods("go1")[tables.TUNED]["return"].tolist() == [1.0] * 8


def test_a_share_is_of_interquartile_means_above_chance_and_counts_a_diverged_run(script, monkeypatch):
    tables = script("study.tables")
    returns = {"PPO": [0, 0, 30, 30, 30, 30, 99, 99], tables.GDPO: [None, None, None, 20, 20, 20, 500, 500]}
    monkeypatch.setattr(tables, "methods", lambda _: {k: pd.DataFrame({"return": x}) for k, x in returns.items()})
    monkeypatch.setattr(tables, "random_return", lambda _: 10.0)
    assert tables.shares().loc["hopper", "PPO"].startswith("38% ")  # The middle gains: 0, 10, 10, 10 against 20 each.
    assert set(tables.resampled(np.array([1.0, 3.0]), np.random.default_rng(0))) == {1.0, 2.0, 3.0}


@pytest.mark.slow
def test_a_changed_number_or_preset_makes_a_result_stale_and_a_refactoring_does_not(script, tmp_path, monkeypatch):
    source, file = (ROOT / "purejaxgdpo" / "algorithms" / "a2c.py").read_text("utf-8"), tmp_path / "tiny.toml"
    file.write_text('algorithm = "fork.py"\nenv = "task/point-robot"\n', "utf-8")

    def origin(code):
        (tmp_path / "fork.py").write_text(code, "utf-8")
        return script("provenance").Provenance(file)

    recorded = origin(source).columns()
    assert origin(source + "# A note.\n").code == recorded["code"]
    refactored = origin(source.replace("decide", "choose").replace("Config:\n", "Config:\n    new: int = 0\n"))
    assert refactored.code != recorded["code"] and refactored.matches(recorded)
    assert not origin(source.replace("gamma: Fraction = 0.99", "gamma: Fraction = 0.5")).matches(recorded)
    monkeypatch.setattr(presets, "preset", lambda *_: {"gamma": 0.5})
    assert not origin(source).matches(recorded)


@pytest.mark.slow
def test_rebuilding_records_each_run_once_and_a_current_result_needs_no_run_folder(script, tmp_path, monkeypatch):
    (tmp_path / "tiny.toml").write_text(small_toml(), "utf-8")
    rebuild = script("rebuild")
    monkeypatch.setattr(rebuild, "rewrite_docs", lambda: None)
    with pytest.raises(SystemExit, match="Stale or not run"):
        rebuild.main(rebuild.Arguments((tmp_path,), check=True))
    for runs, again in (("runs", False), ("runs", True), ("elsewhere", False)):
        rebuild.main(rebuild.Arguments((tmp_path,), again=again, runs=tmp_path / runs))
    (folder,) = (tmp_path / "runs").iterdir()
    expected = [run["rewards"]["energy"] for run in summary(folder)["runs"]]
    assert pd.read_csv(tmp_path / "results.csv")["energy"].tolist() == pytest.approx(expected, rel=1e-4)
    assert not (tmp_path / "elsewhere").exists()


def test_a_name_that_matches_no_experiment_is_refused(script, tmp_path):
    rebuild = script("rebuild")
    with pytest.raises(SystemExit, match="No experiment"):
        rebuild.main(rebuild.Arguments((ROOT / "experiments" / "kernel",), only=("hoper",), runs=tmp_path))


@pytest.mark.slow
def test_other_settings_are_trained_again_and_another_comment_is_not(script, tmp_path):
    file, folders = tmp_path / "tiny.toml", []
    for text in (small_toml(), small_toml(top="# A note."), small_toml(config="learning_rate = 0.002")):
        file.write_text(text, "utf-8")
        folders.append(script("recording").train(file, tmp_path / "runs").path)
    assert folders[0] == folders[1] != folders[2]
