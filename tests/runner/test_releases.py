"""What was written against a release, or stored by one, still works."""

import importlib
import inspect
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, SMALL, cli, flat, saved_arrays, summary, train

import purejaxgdpo
from purejaxgdpo import envs, user_code
from purejaxgdpo.algorithms import gdpo

STORED = ROOT / "tests" / "data" / "stored"
SURFACE = json.loads((STORED / "released-surface.json").read_text())
FOLDERS = sorted(path.parent for path in STORED.glob("format-*/*/run.json"))
QUICK = ("gdpo-halfway", "fork-halfway", "fitted-halfway")


def each(folders, quick):
    marks = [() if folder.name in quick else pytest.mark.slow for folder in folders]
    cases = [
        pytest.param(x, marks=mark, id=f"{x.parent.name}-{x.name}") for x, mark in zip(folders, marks, strict=True)
    ]
    return pytest.mark.parametrize("stored", cases)


def assert_acts_as_stored(folder, stored):
    known = json.loads((stored.parent / "actions.json").read_text())[stored.name]
    observations = jax.tree.map(np.array, known["observations"], is_leaf=lambda x: isinstance(x, list))
    np.testing.assert_allclose(purejaxgdpo.load_policy(folder)(observations), known["actions"], atol=2e-5)


@each(FOLDERS, [x.name for x in FOLDERS if x.name.endswith("halfway")])
def test_a_stored_policy_gives_the_actions_that_it_gave(stored, tmp_path):
    assert_acts_as_stored(shutil.copytree(stored, tmp_path / "run"), stored)


@each([x for x in FOLDERS if x.name.endswith("finished")], ["fork-finished"])
def test_a_finished_folder_evaluates_to_its_summary_and_reports(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "run")
    (run,), (known,) = json.loads(cli("evaluate", folder, "--json").out)["runs"], summary(stored)["runs"]
    assert run["rewards"] == pytest.approx(known["rewards"], rel=1e-3, abs=1e-4)
    assert cli("resume", folder).code == cli("report", folder).code == cli("export", folder).code == 0
    assert summary(folder) == summary(stored) and not (folder / "set-aside").exists()


@each([x for x in FOLDERS if x.name.endswith("halfway")], QUICK)
def test_a_stopped_folder_resumes_to_where_the_unbroken_run_ended(stored, tmp_path):
    folder, unbroken = shutil.copytree(stored, tmp_path / "run"), stored.with_name(stored.name[:-7] + "finished")
    assert json.loads(cli("evaluate", folder, "--json").out)["runs"][0]["status"] == "unfinished"
    assert "from update 3" in cli("resume", folder).err
    ours, theirs = (pd.read_csv(path / "metrics.csv") for path in (folder, unbroken))
    pd.testing.assert_frame_equal(ours[theirs.columns], theirs, rtol=1e-2, atol=1e-3)
    for name, array in saved_arrays(unbroken).items():
        if name.startswith("actor/"):
            np.testing.assert_allclose(saved_arrays(folder)[name], array, atol=1e-3)
    assert summary(folder)["format"] == summary(unbroken)["format"]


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


def test_the_released_fork_trains_as_todays_file_does():
    fork, env = user_code.original(STORED / "released_gdpo.py").module(), envs.make("gymnax/Pendulum-v1", max_steps=20)
    settings = {"total_steps": 1280, "num_envs": 16, "rollout_steps": 16, "hidden_sizes": (8,), "minibatches": 2}
    settings |= {"weighting": "constrained", "primary": "angle", "bounds": {"control": -0.01}, "ema_decay": 0.99}
    (old, old_metrics), (new, new_metrics) = (train(file, env, **settings) for file in (fork, gdpo))
    assert old_metrics.keys() == new_metrics.keys()
    for name in old_metrics:
        np.testing.assert_allclose(new_metrics[name], old_metrics[name], rtol=1e-3, atol=1e-4, err_msg=name)
    for field in ("actor", "observations", "returns", "advantages", "quiet_updates", "last_reward", "multipliers"):
        np.testing.assert_allclose(flat(getattr(new, field)), flat(getattr(old, field)), rtol=1e-3, atol=1e-4)
    changed = new._replace(multipliers=jnp.zeros(3), advantages=None)
    assert not changed.rules["weighting"].multipliers.any() and changed.advantage_stats is None


@pytest.mark.slow
def test_the_released_fork_and_todays_file_start_from_each_others_runs(tmp_path):
    finished, todays = tmp_path / "first", [*SMALL, "--weighting", "fixed"]  # The same groups, so one critic fits both.
    assert cli(*todays, "--out", finished).code == 0
    fork = ["train", STORED / "released_gdpo.py", *SMALL[2:], "--learning-rate", "0"]
    assert cli(*fork, "--init-from", finished, "--devices-per-run", "2", "--out", tmp_path / "old").code == 0
    assert cli(*todays, "--learning-rate", "0", "--init-from", tmp_path / "old", "--out", tmp_path / "new").code == 0
    first, last = saved_arrays(finished), saved_arrays(tmp_path / "new")
    np.testing.assert_array_equal(last["critic/params/hidden_0/kernel"][0], first["critic/params/hidden_0/kernel"][0])
    assert (last["observation_stats/weight"] == 36).all()


def test_every_released_name_is_there_with_its_arguments_and_attributes():
    for place, known in SURFACE["names"].items():
        module, _, name = place.partition(":")
        offered = getattr(importlib.import_module(module), name)
        assert name in importlib.import_module(module).__all__
        assert [part for part in known.get("attributes", ()) if not hasattr(offered, part)] == [], place
        if arguments := known.get("arguments"):
            now = [name for name in inspect.signature(offered).parameters if name != "parent"]  # That one is Flax's.
            assert set(arguments) <= set(now) if name == "Config" else now[: len(arguments)] == arguments, place
    assert (
        envs.Box(0, 1, (1,)).sample(head=jnp.array([3.0, 0.0]), noise=2.0) == 5 and envs.Box(0, 1, (3,)).head_size == 6
    )


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_every_released_flag_is_there(command):
    shown = cli(*command.split(), "--help").out
    assert [flag for flag in SURFACE["flags"][command] if flag not in shown] == []
