"""The scripts in experiments/ that turn runs into the docs' tables."""

import importlib
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, small_toml, summary
from jax.flatten_util import ravel_pytree
from scipy import stats

from purejaxgdpo import envs
from purejaxgdpo.algorithms import gdpo, ppo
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


def test_the_committed_results_hold_every_run_of_their_experiments(script, tmp_path, monkeypatch):
    for download in ("menagerie", "robot_data"):
        monkeypatch.setattr(script(download), "folder", lambda: tmp_path)
    monkeypatch.setattr(script("study.design"), "model", lambda _: SimpleNamespace(mass=1, top_speed=1, height=1))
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


def test_the_rescalings_span_four_orders_of_magnitude(script):
    factors = pd.DataFrame(script("parts.design").rescalings())
    assert factors.shape == (32, 6) and 0.01 <= factors.min(axis=None) < 0.02 and 50 < factors.max(axis=None) <= 100


def test_a_search_holds_the_carried_weights_and_scales_watts_and_torques_to_the_robot(script, monkeypatch):
    design = script("study.design")
    bodies = {
        "go2": SimpleNamespace(mass=10, top_speed=1, height=0.3),
        "b1": SimpleNamespace(mass=40, top_speed=2, height=0.6),
    }
    monkeypatch.setattr(design, "model", bodies.get)
    monkeypatch.setattr(design, "winner", lambda _: 0)
    carried, *ladder = design.candidates("b1")
    assert carried == design.PUBLISHED and [x["posture"] for x in ladder[::3]] == [0.125, 0.5, 2.0]
    assert ladder[3] == pytest.approx(carried | {"energy": 1e-3 / 8, "torque": 2e-4 / 64}, rel=0.01)


@pytest.mark.parametrize(("falls", "chosen"), [([0, 0, 0, 0], 1), ([0, 0.5, 0, 0], 0), ([1, 1, 1, 1], 1)])
def test_a_searchs_winner_is_the_thriftiest_that_does_the_whole_task(script, monkeypatch, falls, chosen):
    """The third tracks best and drags its feet. The fourth diverged."""
    design = script("study.design")
    tried = {"point": range(4), "track_velocity": [-50, -54, -40, None], "gait": [-20, -22, -90, None]}
    tried |= {design.POWER: [60, 50, 30, None], "track_turning": 0, "upright": 0, "episode_length": 500}
    monkeypatch.setattr(script("measured"), "runs", lambda *_: pd.DataFrame(tried | {"fall_rate": falls}))
    assert design.winner("b1-search") == chosen


def test_a_ratios_interval_is_welchs_on_one_robot_and_each_robot_counts_alike(script):
    ratio, ours, theirs = script("study.tables").ratio, pd.Series([1.0, 2, 3, 5]), pd.Series([4.0, 5, 6, 6])
    welch = stats.ttest_ind(np.log(ours), np.log(theirs), equal_var=False).confidence_interval()
    assert ratio([ours], [theirs])[1:] == pytest.approx(np.exp(welch))
    assert ratio([ours, 1000 * ours], [2 * ours, 8000 * ours])[0] == pytest.approx(0.25)


@pytest.mark.slow
def test_the_studys_ppo_is_paid_for_staying_up_and_its_original_method_keeps_its_weights(script):
    env, key = envs.make(ROOT / "examples" / "quadruped" / "quadruped.xml"), jax.random.key(0)
    settings = {"total_steps": 4 * 256, "num_envs": 8, "minibatches": 2, "epochs": 1, "hidden_sizes": (8,)}
    mean_values = [
        jax.jit(file.make_train(ppo.Config(**settings), env))(key)[0].return_stats.mean
        for file in (ppo, script("study.ppo_with_offsets"))
    ]
    assert mean_values[0] < 0 < mean_values[1]
    config = gdpo.Config(**settings, group_weights={"energy": 0.3})
    _, metrics = jax.jit(script("study.fixed_weights").make_train(config, env))(key)
    assert [metrics[f"groups/{name}/weight"][-1] for name in ("energy", "gait")] == pytest.approx([0.3, 1.0])
    assert metrics["entropy"][-1] < metrics["entropy"][0] - 12  # The schedule takes a nat or more from each action.


@pytest.mark.slow
def test_the_ablated_fork_is_gdpo_until_a_part_is_left_out(script):
    ablated, env = script("parts.ablated"), envs.make("task/hopper-velocity")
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
