"""What a release has stored still opens, whatever has become of the code that wrote it."""

import json
import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, cli, saved_arrays, summary

import purejaxgdpo
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import plan
from purejaxgdpo.runner.storage import migration
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.stored import Stored

STORED = ROOT / "tests" / "data" / "stored"
FOLDERS = sorted(path.parent for path in STORED.glob("format-*/*/run.json"))
EDITED = STORED / "format-2" / "edited-halfway"
QUICK = ("format-1/gdpo-halfway", "format-2/limited-halfway", "format-3/gdpo-halfway", "format-4/gdpo-halfway")


def each(folders, quick):
    marks = [() if f"{folder.parent.name}/{folder.name}" in quick else pytest.mark.slow for folder in folders]
    cases = [
        pytest.param(x, marks=mark, id=f"{x.parent.name}-{x.name}") for x, mark in zip(folders, marks, strict=True)
    ]
    return pytest.mark.parametrize("stored", cases)


def assert_acts_as_stored(folder, stored):
    known = json.loads((stored.parent / "actions.json").read_text())[stored.name]
    observations = jax.tree.map(np.array, known["observations"], is_leaf=lambda x: isinstance(x, list))
    np.testing.assert_allclose(purejaxgdpo.load_policy(folder).step(observations)[0], known["actions"], atol=2e-5)


@each(FOLDERS, [f"{x.parent.name}/{x.name}" for x in FOLDERS if x.name.endswith("halfway")])
def test_a_stored_policy_gives_the_actions_that_it_gave(stored, tmp_path):
    assert_acts_as_stored(shutil.copytree(stored, tmp_path / "run"), stored)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@each([x for x in FOLDERS if x.name.endswith("finished")], [f"format-{n}/edited-finished" for n in (2, 3)])
def test_a_finished_folder_evaluates_to_its_summary_and_reports(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "run")
    (run,), (known,) = json.loads(cli("evaluate", folder, "--json").out)["runs"], summary(stored)["runs"]
    assert run["rewards"] == pytest.approx(known["rewards"], rel=1e-3, abs=1e-4)
    assert contents(folder) == contents(stored)
    assert cli("report", folder).code == 0
    if stored.name != "edited-finished":
        assert cli("resume", folder).code == cli("export", folder).code == 0
    assert summary(folder) == summary(stored) and not (folder / "set-aside").exists()


@each([x for x in FOLDERS if x.name.endswith("halfway") and x != EDITED], QUICK)
def test_a_stopped_folder_goes_on_from_its_own_networks_and_statistics(stored, tmp_path):
    folder, unbroken = shutil.copytree(stored, tmp_path / "run"), stored.with_name(stored.name[:-7] + "finished")
    before, is_current = Stored(Folder(stored)), stored.parent.name == f"format-{migration.FORMAT}"
    result = cli("resume", folder)
    assert "from update 3" in result.err and "start afresh" not in result.err
    after = Stored(Folder(folder))
    assert (after.settings.config, after.program(0)["task"]) == (before.settings.config, before.program(0)["task"])

    ours, theirs = (pd.read_csv(path / "metrics.csv") for path in (folder, unbroken))
    theirs = theirs.loc[:, ~theirs.columns.str.endswith(("/mu", "/sigma"))]  # A silent group's mean nothing.
    config = before.settings.config
    has_new_rule = not is_current and bool(config.get("at_most") or config.get("weighting") == "auto")
    if has_new_rule:  # Only the next batch is known, which its own actor and normaliser collect.
        ours, theirs = ours[:4], theirs.loc[:3, ~theirs.columns.str.match("groups/|actor|critic|.*kl|side_pull")]
    if not is_current and "fall_rate" in theirs:  # There the goals were among the falls.
        ours = ours.assign(fall_rate=ours["fall_rate"] + ours["goal_rate"].fillna(0))
    pd.testing.assert_frame_equal(ours[theirs.columns], theirs, rtol=1e-2, atol=1e-3, check_dtype=False)
    resumed = saved_arrays(folder)
    for name, array in saved_arrays(unbroken).items() if unbroken in FOLDERS else ():
        if (name.startswith("actor/") and not has_new_rule) or name == "observation_stats/weight":
            np.testing.assert_allclose(resumed[name], array, atol=1e-3)
    for name, array in saved_arrays(stored).items():  # Three updates move them little, and new ones would be unrelated.
        if name.startswith(("actor/", "critic/")) and name.endswith("hidden_0/kernel"):
            assert np.corrcoef(resumed[name].ravel(), array.ravel())[0, 1] > 0.75
    assert summary(folder)["format"] == migration.FORMAT and summary(folder)["runs"][0]["status"] == "finished"
    if not is_current:
        assert contents(folder / "set-aside" / stored.parent.name) == contents(stored)


def test_an_earlier_summarys_falls_lose_its_goals():
    entry = migration.records.result({"task": {}, "fall_rate": 0.75, "goal_rate": 0.5})
    assert (entry["fall_rate"], entry["goal_rate"], entry["time_limit_rate"]) == (0.25, 0.5, 0.25)
    assert migration.records.result(entry) == entry


def test_an_earlier_ant_keeps_its_start():
    record = {"before_format_4": True, "env": "task/ant-velocity"}
    assert migration.records.env_options(record, {}, {}) == {"start_height": 0.55}


def test_a_migration_that_is_killed_at_any_step_leaves_a_folder_that_opens(tmp_path, monkeypatch):
    stored = STORED / "format-1" / "gdpo-halfway"
    folder = Folder(shutil.copytree(stored, tmp_path / "run"))

    def killed(*_, **__):
        raise KeyboardInterrupt

    def half_copied(source, target, **_):
        target.mkdir(parents=True)
        shutil.copy(source / "metrics.csv", target)
        killed()

    for owner, name, stand_in in [
        (shutil, "copytree", half_copied),
        (Path, "rename", killed),
        (Path, "replace", killed),
    ]:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, stand_in)
            migration.commit(folder)
        assert contents(stored).items() <= contents(folder.path).items()
    migration.commit(folder)
    assert json.loads(folder.record.read_text())["format"] == migration.FORMAT
    assert contents(folder.path / "set-aside" / "format-1") == contents(stored)
    assert_acts_as_stored(folder.path, stored)


def test_the_earlier_auto_is_the_reward_as_written_in_a_stored_experiment_too():
    stored = STORED / "format-2" / "limited-halfway"
    for made in (Stored(Folder(stored)).plan(), plan.make(experiment.read(stored / "experiment.toml"))):
        assert (made.runs[0].config.weighting, made.runs[0].config.task) == ("auto", ("*",))
        assert made.runs[0].side_terms == ()


def test_an_edited_file_of_an_earlier_release_is_not_trained_on_and_the_message_says_what_to_do(tmp_path):
    folder = shutil.copytree(EDITED, tmp_path / "run")
    result = cli("resume", folder, "--total-steps", "1000")
    assert result.code == 2 and "CHANGELOG.md" in result.err and "--init-from" in result.err
    assert contents(EDITED).items() <= contents(folder).items()


@pytest.mark.parametrize("version", [1, 2])
def test_an_edited_copy_keeps_its_policy_and_is_refused_if_it_no_longer_runs(tmp_path, version):
    stored = STORED / f"format-{version}" / "fork-halfway"
    folder = shutil.copytree(stored, tmp_path / "run")
    code = folder / ("algorithm.py" if version == 1 else "sources/project/my_gdpo.py")
    code.write_text(code.read_text("utf-8") + "\nMINE = 1\n", "utf-8")
    with warnings.catch_warnings(action="error"):
        assert_acts_as_stored(folder, stored)
    code.write_text(code.read_text("utf-8") + "import gone_since\n", "utf-8")
    with pytest.raises(purejaxgdpo.InputError, match=r"gone_since.*up to date"):
        assert_acts_as_stored(folder, stored)


def test_the_copy_of_a_file_stands_in_for_a_program_that_jax_cannot_read(tmp_path):
    stored = STORED / "format-3" / "edited-finished"
    record = shutil.copytree(stored, tmp_path / "run") / "run.json"
    record.write_text(record.read_text().replace('"exported": "', '"exported": "AAAA'))
    assert_acts_as_stored(tmp_path / "run", stored)


@pytest.mark.parametrize("name", ["gdpo-finished", "edited-finished"])
def test_a_policy_of_format_3_needs_no_algorithm_file(tmp_path, name):
    stored = STORED / "format-3" / name
    folder = shutil.copytree(stored, tmp_path / "run")
    (code,) = [*folder.glob("algorithm.py"), *folder.rglob("sine_gdpo.py")]
    code.write_text("raise SystemExit")
    assert_acts_as_stored(folder, stored)
    assert cli("render", folder, "--steps", "2").code == 0


@pytest.mark.parametrize("edit", [("total_steps = 384", "total_steps = 128"), ("    0,\n", "    0,\n    1,\n")])
def test_an_edited_format_1_experiment_is_noticed(tmp_path, edit):
    folder = shutil.copytree(STORED / "format-1" / "gdpo-halfway", tmp_path / "run")
    (folder / "experiment.toml").write_text((folder / "experiment.toml").read_text().replace(*edit))
    result = cli("resume", folder)
    assert result.code == 2 and "was edited" in result.err


def test_a_format_1_policy_outlives_a_change_to_its_environments_state(tmp_path):
    stored = STORED / "format-1" / "fork-halfway"
    code = shutil.copytree(stored, tmp_path / "run") / "environment.py"
    changed = code.read_text().replace("return state, {", "return {'x': state, 'new': state}, {")
    code.write_text(
        changed.replace("Step(state,", "Step({'x': state, 'new': state},").replace(
            "state = state +", "state = state['x']\n        state = state +"
        )
    )
    assert_acts_as_stored(tmp_path / "run", stored)
    result = cli("resume", tmp_path / "run")
    assert result.code == 0 and "start afresh" in result.err


@pytest.mark.slow
def test_a_new_run_starts_from_the_weights_of_a_format_1_run(tmp_path):
    stored = STORED / "format-1" / "fork-finished"
    flags = "--hidden-sizes 4 --num-envs 4 --total-steps 256 --weighting fixed --learning-rate 0 --eval-episodes 1"
    env = f"{stored / 'environment.py'}:Slide"
    assert cli("train", "gdpo", "--env", env, *flags.split(), "--init-from", stored, "--out", tmp_path).code == 0
    first, last = saved_arrays(stored), saved_arrays(tmp_path)
    np.testing.assert_array_equal(last["critic/params/hidden_0/kernel"], first["critic/params/hidden_0/kernel"])
    assert (last["observation_stats/weight"] == 8).all()


@each([x for x in FOLDERS if x.name.endswith("stopped")], [])
def test_a_stopped_comparison_or_robot_resumes_from_its_own_copies_and_evaluates(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "run")
    result = cli("resume", folder)
    assert result.code == 0 and "from update 3" in result.err and "start afresh" not in result.err
    before, after = (pd.read_csv(path / "metrics.csv") for path in (stored, folder))
    pd.testing.assert_frame_equal(after[before.columns][: len(before)], before, check_dtype=False)
    runs, evaluated = summary(folder)["runs"], json.loads(cli("evaluate", folder, "--json").out)["runs"]
    assert len(after) == 6 * len(runs) and {run["status"] for run in runs} == {"finished"}
    assert [run["return"] for run in evaluated] == pytest.approx([run["return"] for run in runs], rel=1e-3)
    if stored.name == "methods-stopped":
        assert [run["method"] for run in runs] == ["grouped", "plain"]
    else:
        assert cli("export", folder).code == cli("drive", folder, "--episodes=1").code == 0
