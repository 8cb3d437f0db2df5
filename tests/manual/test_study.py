"""The scripts in experiments/ that turn runs into the docs' tables."""

import importlib

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, small_toml, summary
from jax.flatten_util import ravel_pytree

from purejaxgdpo import envs
from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import grid, presets
from purejaxgdpo.runner.storage.folder import Folder

WITH_TABLES = [page.name for page in sorted((ROOT / "docs").glob("*.md")) if "<!-- end" in page.read_text("utf-8")]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    return importlib.import_module


@pytest.mark.parametrize("name", WITH_TABLES)
def test_the_docs_show_the_committed_results(script, name):
    page = (ROOT / "docs" / name).read_text("utf-8")
    assert "<!-- end -->" in page and script("pages").filled(page) == page


def test_the_committed_results_hold_every_run_of_their_experiments(script, tmp_path, monkeypatch):
    for download in ("menagerie", "robot_data"):
        monkeypatch.setattr(script(download), "folder", lambda: tmp_path)
    tables = [x for x in (ROOT / "experiments").glob("*/results.csv") if not x.with_name("run.py").exists()]
    assert tables
    for table in tables:
        files = {entry.file.stem: entry.file for entry in script("recording").entries(table.parent, tmp_path)}
        for name, rows in pd.read_csv(table).groupby("experiment"):
            wanted = experiment.read(files[name])
            points = [x for method in wanted.method_names for x in grid.points(wanted.of_method(method).grid)]
            runs = [(point, seed) for point, _ in enumerate(points) for seed in wanted.seeds]
            assert list(zip(rows["point"], rows["seed"], strict=True)) == runs


def test_a_cell_by_hand(script):
    assert script("pages").cell(pd.Series([-1.0, -2.0, -3.0])) == "−2.0 ± 2.5"  # t = 4.30, over √3.
    assert "nan" in script("pages").cell(pd.Series([1.0, 2.0, 3.0, None]))  # A diverged run is never left out.


def test_a_search_starts_from_the_tasks_own_weights_and_stays_in_its_range(script):
    design = script("walkers.design")
    first, *others = design.candidates(design.ROBOTS["hopper"], "ppo")
    assert set(first.values()) == {1.0} and "tracking" not in first and len(others) == 15
    assert max(others[0].values()) <= 0.09 and min(others[-1].values()) >= 1.0
    factors = pd.DataFrame(design.rescalings())
    assert factors.shape == (32, 6) and 0.01 <= factors.min(axis=None) < 0.02 and 50 < factors.max(axis=None) <= 100


def test_a_winner_does_the_task_on_further_seeds_and_counts_only_when_whole(script, tmp_path, monkeypatch):
    design, tables = script("walkers.design"), script("walkers.tables")
    monkeypatch.setattr(script("measured"), "HERE", tmp_path)
    (tmp_path / "walkers").mkdir()
    candidates = design.candidates(design.ROBOTS["go1"], "ppo")

    def result(candidate, seed):
        """The 3rd earns most by standing, the 5th is lucky on the search's seed, and the 9th is steady."""
        earned = {3: 30.0, 5: 25.0 if seed == 100 else 10.0, 9: 20.0}.get(candidate, 0.0)
        return {"return": earned, design.ERROR: 0.8 if candidate == 3 else 0.1, "fall_rate": 0.0}

    def record(parts):
        rows = [
            {"experiment": name, "point": point, "seed": seed} | result(candidates.index(weights), seed)
            for name, table in [x for x in design.experiments() if x[0].startswith("go1-ppo")][:parts]
            for point, weights in enumerate(table["grid"]["reward_weights"])
            for seed in table["seeds"]
        ]
        pd.DataFrame(rows).to_csv(tmp_path / "walkers" / "results.csv")

    record(3)
    assert design.finalists("go1", "ppo") == []
    record(6)
    assert design.finalists("go1", "ppo") == [5, 9] and design.winner("go1", "ppo") is None
    record(7)
    assert design.winner("go1", "ppo") == 9
    record(8)
    assert tables.methods("go1")["PPO"]["seed"].tolist() == list(range(8)) and tables.methods("go1")[tables.TUNED].empty
    record(9)
    assert tables.methods("go1")[tables.TUNED]["return"].tolist() == [20.0] * 8


@pytest.mark.parametrize(("errors", "choice"), [([0.5, 0.5, 1.1, 1.1], None), ([0.5, 1.1, 1.1, 1.1], 1)])
def test_a_winner_that_mostly_fails_is_joined_by_the_closest_tracker(script, monkeypatch, errors, choice):
    design = script("walkers.design")
    recorded = {
        "hopper-ppo-search": pd.DataFrame({"point": [0, 1, 2], design.ERROR: [0.9, 0.3, 0.6]}),
        "hopper-ppo-2": pd.DataFrame({design.ERROR: errors, "fall_rate": 0.0}),
    }
    monkeypatch.setattr(script("measured"), "runs", lambda _, name: recorded[name])
    monkeypatch.setattr(design, "winner", lambda *_: 2)
    assert design.second_choice("hopper") == choice


def test_a_share_is_of_interquartile_means_above_chance_and_counts_a_diverged_run(script, monkeypatch):
    tables = script("walkers.tables")
    monkeypatch.setattr(tables, "random_return", lambda _: 10.0)

    def share(*returns):
        return tables.share(tables.ROBOTS["hopper"], *(pd.DataFrame({"return": x}, dtype=float) for x in returns))

    # The middle gains are 0, 10, 10, 10 against 20 each.
    assert share([None, None, None, 20, 20, 20, 500, 500], [0, 0, 30, 30, 30, 30, 99, 99])[0] == pytest.approx(37.5)
    assert share([19, 20, 21], [30, 30, 30]) == pytest.approx((50, 100 * 4.303 / np.sqrt(3) / 20), rel=1e-3)


def test_a_run_does_its_task_from_when_it_both_tracks_and_stays_up(script, tmp_path):
    design, folder = script("walkers.design"), Folder(tmp_path)
    curves = {design.ERROR: [1.2, 0.3, 0.3, 0.3, 1.2, 1.2, 1.2, 1.2], "fall_rate": [0, 1, 0, 0, 0, 0, 0, 0]}
    pd.DataFrame({"run": [0] * 4 + [1] * 4, "env_steps": [10, 20, 30, 40] * 2, **curves}).to_csv(folder.metrics)
    folder.summary.write_text('{"train_seconds": 6, "runs": []}', "utf-8")
    columns = design.more_columns("hopper-gdpo", folder)
    assert columns["steps_to_task"].fillna(-1).tolist() == [30, -1] and columns["seconds"].tolist() == [3, 3]


@pytest.mark.slow
def test_the_ablated_fork_is_gdpo_until_a_part_is_left_out(script):
    ablated, env = script("walkers.ablated"), envs.make("task/hopper-velocity")
    settings = {"total_steps": 20 * 512, "num_envs": 16, "minibatches": 2, "epochs": 1, "hidden_sizes": (8,)}
    train = jax.jit(lambda config, file: file.make_train(config, env)(jax.random.key(0))[0].actor, static_argnums=1)

    def actor(left_out):
        kept = {part: float(part != left_out) for part in ablated.PARTS}
        return ravel_pytree(train(ablated.Config(**settings, kept=kept), ablated))[0]

    whole, rounding = actor(None), 1e-5
    np.testing.assert_allclose(whole, ravel_pytree(train(gdpo.Config(**settings), gdpo))[0], atol=rounding)
    for part in ablated.PARTS:
        assert np.abs(actor(part) - whole).max() > rounding, part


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


def test_a_row_is_traced_to_its_own_runs_and_judged_by_their_interval(script):
    reproduce = script("reproduce")
    ((place, points),) = reproduce.sources("ablation", "grouped").items()
    runs = script("measured").runs(*place).query(f"point in {points}")
    assert set(runs["setting"]) == {"grouped"}
    for shift, verdict in ((0.0, "agrees"), (1.0, "differs")):
        judged = reproduce.verdicts(place, runs.assign(**{"return": runs["return"] + shift}))
        assert judged[0]["verdict"] == verdict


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
