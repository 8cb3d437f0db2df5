"""Schedules, extending a run, kept policies and TensorBoard."""

import json
import shutil

import numpy as np
import pandas as pd
import probes
import pytest
from helpers import ROOT, SMALL, assert_same_run, cli, saved_arrays, small_toml, summary, sweep, train
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import purejaxgdpo
from purejaxgdpo import InputError, envs
from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.core import schedules
from purejaxgdpo.runner.storage import keeping
from purejaxgdpo.runner.storage.checkpoints import Wave
from purejaxgdpo.runner.storage.folder import Folder


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched") / "run"
    assert cli(*SMALL, "--evaluations=4", "--keep-policies", "--tensorboard", "--out", folder).code == 0
    return folder


def evaluated(folder, checkpoint):
    return json.loads(cli("evaluate", folder, "--json", "--checkpoint", checkpoint).out)["runs"]


@given(st.lists(st.floats(0, 1), min_size=2, max_size=5), st.floats(0, 1))
def test_a_schedule_joins_its_values_by_lines(values, share):
    found = schedules.values_at(gdpo.Config(schedules={"gamma": values}), share)["gamma"]
    assert found == pytest.approx(np.interp(share, np.linspace(0, 1, len(values)), values), abs=1e-5)


@pytest.mark.slow
def test_weights_limits_and_floats_follow_schedules_in_one_compilation(tmp_path):
    config = "weighting = 'fixed'\nschedules = { group_weights.task = [1, 3, 2], at_most.speed = [9, 1e-3] }"
    folder, _ = sweep(tmp_path, small_toml("", config, '"schedules.learning_rate" = [[0, 1e-3], [1e-3, 0]]', seeds=1))
    first, second = (rows.iloc[1:] for _, rows in pd.read_csv(folder / "metrics.csv").groupby("run"))
    np.testing.assert_allclose(first["learning_rate"], np.linspace(0, 1e-3, 11), atol=1e-9)
    np.testing.assert_allclose(second["learning_rate"], np.linspace(1e-3, 0, 11), atol=1e-9)
    np.testing.assert_allclose(first["groups/task/weight"][:7], [1, 1.4, 1.8, 2.2, 2.6, 3, 2.8], rtol=1e-5)
    assert (first["groups/at_most:speed/weight"] > 0).tolist() == [False] * 10 + [True]
    assert summary(folder)["compilations"] == 1 and summary(folder)["runs"][0]["targets"]["speed"]["at_most"] == 1e-3


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        ({"gama": [0, 1]}, "Did you mean 'gamma'"),
        ({"gamma": [0.5, 2]}, "at most 1"),
        ({"gamma": [0.5]}, "a first and a last"),
        ({"epochs": [1, 2]}, "only a float"),
        ({"at_most": [1, 2]}, "name an entry"),
        ({"reward_weights.enrgy": [1, 2]}, "Did you mean 'energy'"),
        ({"at_most.speed": [0, 2], "at_least.speed": [1, 1]}, "contradict"),
    ],
)
def test_a_wrong_schedule_gets_a_message(schedule, cause):
    with pytest.raises(InputError, match=cause):
        gdpo.make_train(gdpo.Config(schedules=schedule), envs.make("point-robot"))


def test_past_the_planned_steps_a_schedule_holds_its_last_value():
    sizes = {"num_envs": 2, "rollout_steps": 4, "minibatches": 1, "total_steps": 48, "planned_steps": 32}
    metrics = train(gdpo, probes.Counter(), **sizes, schedules={"learning_rate": [0.1, 0.3]})[1]
    np.testing.assert_allclose(metrics["learning_rate"], [0, 0.1, 0.2, 0.3, 0.3, 0.3], rtol=1e-5)


@pytest.mark.slow
def test_an_extended_run_goes_on_from_its_own_state_and_loses_nothing(finished, tmp_path):
    short = shutil.copytree(finished, tmp_path / "short")
    before = summary(short)["runs"]
    assert "Give at least 1_664" in cli("resume", short, "--total-steps", "1000").err
    result = cli("resume", short, "--total-steps", "2304")
    assert result.code == 0 and "from update 12" in result.err and "computed again" not in result.err
    assert (short / "metrics.csv").read_bytes().startswith((finished / "metrics.csv").read_bytes())
    assert pd.read_csv(short / "metrics.csv").query("update == 13")["learning_rate"].tolist() == pytest.approx(
        [6e-3 / 17] * 3
    )
    assert [(run["status"], run["env_steps"]) for run in summary(short)["runs"]] == [("finished", 2304)] * 3
    assert pd.read_csv(short / "evaluations.csv")["update"].tolist() == [12] * 3 + [18] * 3
    assert [run["return"] for run in evaluated(short, 1536)] == [run["return"] for run in before]
    assert cli("resume", short, "--total-steps", "2304").code == cli("resume", short).code == 0


@pytest.mark.slow
def test_with_a_steady_rate_an_extended_run_equals_an_unbroken_one(tmp_path):
    short, long, steady = tmp_path / "short", tmp_path / "long", [*SMALL, "--no-anneal-learning-rate"]
    assert cli(*steady, "--out", short).code == cli("resume", short, "--total-steps=2304").code == 0
    assert cli(*steady, "--total-steps=2304", "--planned-steps=1536", "--out", long).code == 0
    assert_same_run(short, long)


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["format-1/ppo-finished", "format-2/gdpo-halfway"])
def test_a_stored_run_can_be_extended(stored, tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/stored" / stored, tmp_path / "run")
    assert cli("resume", folder, "--total-steps", "512").code == 0
    assert pd.read_csv(folder / "metrics.csv")["update"].tolist() == list(range(1, 9))
    assert evaluated(folder, "best")[0]["env_steps"] in (384, 512)


def test_commands_choose_among_the_kept_policies(tmp_path):
    watched = tmp_path / "erratic"  # At this rate the last policy is not always the best.
    assert cli(*SMALL, "--evaluations=4", "--keep-policies", "--learning-rate=0.3", "--out", watched).code == 0
    scores = pd.read_csv(watched / "evaluations.csv")
    task_returns = scores[["rewards/completion", "rewards/progress", "rewards/collision"]].sum(axis=1)
    best = scores.loc[task_returns.groupby(scores["run"]).idxmax()]
    runs = evaluated(watched, "best")
    assert [run["env_steps"] for run in runs] == best["env_steps"].tolist() != [1536] * 3
    assert [run["return"] for run in runs] == pytest.approx(best["return"].tolist())
    early = purejaxgdpo.load_policy(watched, 1, checkpoint=768).state.actor["params"]["output"]["kernel"]
    assert not np.allclose(early, saved_arrays(watched)["actor/params/output/kernel"][1])
    borrowing = ["--init-from", watched, "--from-run=1", "--from-checkpoint=768", "--learning-rate=0"]
    assert cli(*SMALL, *borrowing, "--out", tmp_path / "next").code == 0
    np.testing.assert_array_equal(saved_arrays(tmp_path / "next")["actor/params/output/kernel"][0], early)
    assert "from 768 steps" in cli("export", watched, "--checkpoint=1e3", "--out", tmp_path).err
    assert "384, 768, 1_152, 1_536" in cli("render", watched, "--checkpoint=100").err
    assert "neither last nor best" in cli("export", watched, "--checkpoint=bset").err


def test_only_policies_that_are_best_stay_and_limits_come_first(tmp_path):
    for update, (score, met) in enumerate([(1.0, True), (2.0, True), (9.0, False), (None, False)], 1):
        results = [
            {"return": x, "task": {"return": x}, "status": "unfinished", "targets": {"power": {"met": met}}}
            for x in (score, 1 / update)
        ]
        keeping.add(Folder(tmp_path), Wave(0, [0, 1], update), results, {"w": np.zeros(2)}, keep_all=False)
    assert sorted(path.name for path in tmp_path.glob("kept/*/*")) == ["update-1", "update-2"]


def test_tensorboard_reads_each_row_once_after_a_resume(watched, tmp_path):
    folder = shutil.copytree(watched, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints" / "wave-0" / "update-12")
    assert cli("resume", folder).code == 0
    for part, table, column in (("training", "metrics", "entropy"), ("evaluation", "evaluations", "return")):
        events = EventAccumulator(str(folder / "tensorboard" / part / "1_seed=1")).Reload()
        known = pd.read_csv(folder / f"{table}.csv").query("run == 1")[["env_steps", column]]
        np.testing.assert_allclose([(x.step, x.value) for x in events.Scalars(column)], known, rtol=1e-5)
