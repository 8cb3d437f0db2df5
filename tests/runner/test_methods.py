"""[methods.NAME], and grids over an environment's floats."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, cli, small_toml

import purejaxgdpo
from purejaxgdpo import InputError
from purejaxgdpo.analysis import results
from purejaxgdpo.analysis.report import diagnostics
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import plan

ARMS = """
[methods.ours]
[methods."slow one"]
learning_rate = 1e-5
[methods.linear]
algorithm = "ppo"
grid.clip_range = [0.1, 0.3]
"""


def planned(tmp_path, text):
    (tmp_path / "x.toml").write_text(text)
    return plan.make(experiment.read(tmp_path / "x.toml"))


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    home = tmp_path_factory.mktemp("methods")
    (home / "x.toml").write_text(small_toml("checkpoint_seconds = 0", "kl_coef = 0.01") + ARMS)
    outcome = cli("sweep", home / "x.toml", "--out", home / "run")
    assert outcome.code == 0, outcome.err
    return home / "run", outcome


def test_methods_share_seeds_and_train_as_they_would_alone(compared, finished):
    folder, outcome = compared
    runs = summary(folder)["runs"]
    assert [(x["method"], x["seed"]) for x in runs[::3]] == [(x, 0) for x in ("ours", "slow one", "linear", "linear")]
    assert summary(folder)["compilations"] == 2
    alone = [run["return"] for run in summary(finished)["runs"]]
    np.testing.assert_allclose([run["return"] for run in runs[:3]], alone, rtol=1e-3)
    assert "linear clip_range=0.3" in outcome.out
    assert "ours: auto weights for collision, completion, progress; side groups energy, smoothness" in outcome.err

    final = purejaxgdpo.load_results(folder).final.groupby("method", observed=True).first()
    assert final["algorithm"].to_dict() == {"linear": "ppo", "ours": "gdpo", "slow one": "gdpo"}
    assert final["learning_rate"].to_dict() == {"linear": 1e-3, "ours": 1e-3, "slow one": 1e-5}
    assert purejaxgdpo.load_policy(folder, run=11).config.clip_range == 0.3


def test_every_method_is_drawn_on_shared_axes(compared):
    methods = results.load([compared[0]])
    assert [x.label for x in methods] == ["ours", "slow one", "linear clip_range=0.1", "linear clip_range=0.3"]
    for panel in diagnostics.together(methods).panels:
        assert [np.isfinite(line.y).any() for line in panel.lines] == [True] * 4
    first, second = diagnostics.by_group(list(filter(diagnostics.has_groups, methods)))
    assert [x.y_range or "unset" for x in first.panels] == [x.y_range for x in second.panels]


def test_methods_resume_to_the_same_end_and_go_on(compared, tmp_path):
    folder = shutil.copytree(compared[0], tmp_path / "run")
    (folder / "summary.json").unlink()
    for last in folder.glob("*/wave-*/update-12"):
        shutil.rmtree(last)
    assert cli("resume", folder).code == 0
    assert summary(folder)["runs"] == summary(compared[0])["runs"]

    text = (folder / "experiment.toml").read_text()
    assert [x.config for x in planned(tmp_path, text).runs] == [
        x.config for x in planned(folder.parent, (compared[0].parent / "x.toml").read_text()).runs
    ]
    (folder / "experiment.toml").write_text(text.replace("1e-05", "0.5"))
    assert "methods.slow one.config.learning_rate was 1e-05" in cli("resume", folder).err


@pytest.mark.slow
def test_methods_train_for_longer(compared, tmp_path):
    folder = shutil.copytree(compared[0], tmp_path / "run")
    assert cli("resume", folder, "--total-steps", 2048).code == 0
    assert {run["env_steps"] for run in summary(folder)["runs"]} == {2048}
    assert json.loads(cli("evaluate", folder, "--json").out)["runs"] == summary(folder)["runs"]


def test_a_methods_settings_replace_the_files(tmp_path):
    text = small_toml(config="side_pull = 0.2", grid="learning_rate = [0.1, 0.2]", seeds=1)
    text += '[methods.a]\n[methods.b.config]\nLearning-Rate = 0.5\nweighting = "fixed"\n'
    text += "[methods.b.env_options]\nmax_steps = 9"
    runs = planned(tmp_path, text).runs
    assert [(x.method, x.config.learning_rate, x.env.max_steps) for x in runs] == [
        ("a", 0.1, 100),
        ("a", 0.2, 100),
        ("b", 0.5, 9),
    ]
    assert runs[2].config.groups == {}  # One for each term, as from Python.


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[methods.a]\nalgorithm = "ppo"\nside_pull = 1', "methods.a: Unknown config field 'side_pull'"),
        ("[methods.a]\nseeds = 2", "all methods share that"),
        ("[methods]\na = 1", "a table for each method"),
        ("[methods.a]\ngamma = 0.9\nconfig.gamma = 0.8", "gamma twice"),
        ('[methods.a]\nweighting = "fixed"\nside_pull = 0.1\n[methods.b]', "side_pull would have no effect"),
        ('"reward_weights.energy" = [1, 10]', "reward_weights.energy would have no effect"),
    ],
)
def test_wrong_methods(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        planned(tmp_path, small_toml() + text)


def test_a_recorded_experiment_keeps_a_setting_without_effect(tmp_path):
    with pytest.warns(UserWarning, match="no effect"):
        made = planned(tmp_path, small_toml("format = 3", "reward_weights.energy = 10"))
    assert made.runs[0].config.reward_weights == {"energy": 10}


@pytest.mark.parametrize(
    ("env", "grid", "programs"),
    [
        ("gymnax/Pendulum-v1", "g = [5, 10, 15]", [0, 0, 0]),
        ("gymnax/Pendulum-v1", "max_torque = [1, 2]", [0, 1]),  # It is a bound of the actions too.
        ("gymnax/Pendulum-v1", "g = [5, 10]\nenv_options.observation_noise = [0.1, 0.2]", [0, 1, 0, 1]),
        (f"{ROOT}/examples/cart.py:make", "mass = [1, 2]", [0, 0]),
    ],
)
def test_environments_share_a_program_if_only_their_floats_differ(tmp_path, env, grid, programs):
    made = planned(tmp_path, f'algorithm = "ppo"\nenv = "{env}"\n[grid]\nenv_options.{grid}')
    assert [run.program for run in made.runs] == programs


def test_each_run_of_one_program_has_its_own_environment(tmp_path):
    text = small_toml(grid="env_options.g = [1, 40]", algorithm="ppo", seeds=1)
    (tmp_path / "x.toml").write_text(text.replace("task/point-robot", "gymnax/Pendulum-v1"))
    folder = tmp_path / "run"
    assert cli("sweep", tmp_path / "x.toml", "--out", folder).code == 0
    assert summary(folder)["compilations"] == 1
    speeds = [run["rewards"]["speed"] for run in summary(folder)["runs"]]
    weak, strong = (run["task"]["idle"]["speed"] for run in summary(folder)["runs"])
    assert strong < 15 * weak < 0  # Left alone, its squared speed grows with g, up to its limit.
    trained_on = pd.read_csv(folder / "metrics.csv").groupby("run")["rewards/speed"].mean()
    assert trained_on[1] < 1.5 * trained_on[0]
    again = json.loads(cli("evaluate", folder, "--json").out)["runs"]
    np.testing.assert_allclose([run["rewards"]["speed"] for run in again], speeds, rtol=0.05)
