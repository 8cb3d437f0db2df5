"""Each rule fires on a real run that has its fault. test_learning.py checks that none fires on the presets."""

import dataclasses

import pandas as pd
import pytest
from helpers import PROBES, cli, summary, sweep

from purejaxgdpo.analysis import diagnosis, failures, results

STANDING = "it stands still, or does no better than that"


def symptoms(folder):
    return {(finding.where, finding.symptom) for finding in diagnosis.diagnose(results.load([folder]))}


@pytest.mark.slow
def test_an_unheard_group_a_wild_one_and_a_traded_term(tmp_path):
    folder, result = sweep(
        tmp_path,
        f"""algorithm = "gdpo"
        env = '{PROBES}:faulty'
        [config]
        total_steps = 25_600
        num_envs = 16
        rollout_steps = 16
        hidden_sizes = []
        gamma = 0
        learning_rate = 3e-3
        minibatches = 1
        weighting = "fixed"
        group_weights = {{ traded = 1e-4, spiky = 0.05 }}
        """,
    )
    assert {
        ("group traded", "its advantage stays near 0"),
        ("group spiky", "it swings wildly"),
        ("term traded", "it falls while the total rises"),
    } <= symptoms(folder)
    assert not any(where.endswith("gain") for where, _ in symptoms(folder))
    assert "group traded, from step " in result.out and "Remedy: raise its weight" in result.out
    assert cli("report", folder).code == 0 and "it swings wildly" in (folder / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_cost_that_only_lasts_longer_is_not_traded_away(tmp_path):
    flags = "--total-steps 51200 --num-envs 32 --rollout-steps 16 --learning-rate 1e-4 --env-options alive=2"
    assert cli("train", "ppo", "--env", f"{PROBES}:Ledge", *flags.split(), "--out", tmp_path).code == 0
    effort = pd.read_csv(tmp_path / "metrics.csv")["rewards/effort"]
    assert effort[-10:].mean() < 1.25 * effort[10:20].mean() < 0 and not symptoms(tmp_path)


@pytest.fixture(scope="module")
def fine_tunings(tmp_path_factory):
    """A trained point robot, trained on in three ways that share one compilation."""
    home = tmp_path_factory.mktemp("fine-tunings")
    start = """algorithm = "gdpo"
    env = "task/point-robot"
    {}
    [config]
    total_steps = 102_400
    num_envs = 64
    hidden_sizes = [32]
    warmup_steps = 0
    drift_ratio = 1e9
    weighting = "fixed"
    reestimate = false
    {}"""
    sweep(home, start.format("", "learning_rate = 3e-3"), "old")
    changes = {
        "gently": "learning_rate = 3e-4",
        "rescaled": "learning_rate = 3e-3\nreward_weights = {energy = 1e-3, smoothness = 1e-3}\nema_decay = 0.999",
        "harshly": "learning_rate = 0.3",
    }
    return {name: sweep(home, start.format('init_from = "old"', change), name)[0] for name, change in changes.items()}


@pytest.mark.slow
def test_lagging_statistics_a_climbing_kl_and_a_collapse(fine_tunings):
    found = {name: symptoms(folder) for name, folder in fine_tunings.items()}
    assert not found["gently"]
    assert ("group energy", "its normalised deviation is far from 1") in found["rescaled"]
    assert {("the policy", "the KL climbs"), ("the return", "it collapses in the first updates")} <= found["harshly"]


@pytest.mark.slow
def test_a_robot_that_falls_on_purpose_or_learns_nothing_is_named_and_its_remedy_works(tmp_path):
    folder, _ = sweep(
        tmp_path,
        f"""algorithm = "ppo"
        env = '{PROBES}:Ledge'
        config = {{ total_steps = 51_200, num_envs = 32, rollout_steps = 16, hidden_sizes = [], minibatches = 1 }}
        grid = {{ env_options.alive = [0.2, 2], learning_rate = [0, 0.01] }}
        """,
    )
    found = [{x.symptom for x in diagnosis.diagnose([method])} for method in results.load([folder])]
    idle, falling = (
        {"it is no better than when it began"},
        {"it learns to fall, to escape its costs", "it falls in most episodes"},
    )
    assert found == [idle, falling, idle, set()]


RUNNER = f"""algorithm = "gdpo"
env = '{PROBES}:Runner'
[config]
total_steps = 38_400
num_envs = 16
rollout_steps = 16
hidden_sizes = []
minibatches = 1
"""


def diagnoses(folder):
    """For each setting: its symptoms, each with its remedy."""
    return [{x.symptom: x.remedy for x in diagnosis.diagnose([method])} for method in results.load([folder])]


def test_a_run_that_works_has_no_symptom_and_one_that_fails_has_its_own_with_a_new_remedy(tmp_path):
    folder, result = sweep(tmp_path, RUNNER + "[grid]\nlearning_rate = [0, 0.02, 1e30]\ngamma = [0.9]")
    untrained, sound, diverged = diagnoses(folder)
    assert sound == {} and diverged == {"it diverged": "lower learning_rate to 0.001"}
    assert untrained.keys() == {"it falls in most episodes", "it is no better than when it began"}
    assert "auto" not in result.out and "name the task" not in result.out and "the environment" not in result.out
    recorded = summary(folder)["diagnosis"]
    assert [x["symptom"] for x in recorded] == [*untrained, *diverged] and recorded[0]["where"] == "the robot"


@pytest.mark.slow
def test_a_reward_as_written_is_told_to_name_its_task_if_it_falls_but_not_at_its_optimum(tmp_path):
    text = RUNNER + 'task = ["*"]\nlearning_rate = 0.02\ngamma = 0.9\n[grid]\nenv_options.can_fall = [false, true]'
    standing, falling = diagnoses(sweep(tmp_path, text)[0])
    assert STANDING not in standing and "it falls in most episodes" not in standing
    assert "--task" in falling["it falls in most episodes"] and STANDING not in falling
    assert not any("auto" in remedy for remedy in (*standing.values(), *falling.values()))


def test_a_finished_run_records_an_empty_diagnosis(tmp_path):
    folder, result = sweep(tmp_path, RUNNER + "[grid]\nlearning_rate = [0.01, 0.02, 0.03]\ngamma = [0.9]")
    assert summary(folder)["diagnosis"] == [] and "no known symptom" in result.out
    assert "Per step: tracking -0.1" in " ".join(result.out.split()) and "doing nothing -0." in " ".join(
        result.out.split()
    )


@pytest.mark.slow
def test_a_cost_that_is_wholly_avoided_is_no_missed_goal_and_a_goal_that_never_pays_is(tmp_path):
    text = RUNNER.replace(":Runner", ":careful") + 'task = ["gain", "bump", "goal"]\nlearning_rate = 0.05\ngamma = 0'
    folder, _ = sweep(tmp_path, text)
    assert summary(folder)["runs"][0]["rewards"]["bump"] == 0
    assert symptoms(folder) == {("term goal", "it never pays")}


@pytest.mark.slow
def test_a_goal_that_is_never_reached_is_named_and_auto_reaches_it(tmp_path, optimised):
    text = 'algorithm = "gdpo"\nenv = "task/point-robot"\nseeds = 2\n'
    lazy, result = sweep(tmp_path, text + 'config = { weighting = "fixed", group_weights = { safety = 30 } }', "lazy")
    assert ("term completion", "it never pays") in symptoms(lazy) and "set weighting = 'auto'" in result.out
    assert not symptoms(sweep(tmp_path, text, "auto")[0])


@pytest.mark.slow
def test_a_hopper_that_stands_is_named_and_one_that_hops_is_not(tmp_path, optimised):
    text = 'env = "task/hopper-velocity"\nconfig.total_steps = 2_000_000'
    standing, _ = sweep(tmp_path, f"algorithm = 'ppo'\n{text}\nconfig.reward_weights.energy = 100", "ppo")
    hopping, _ = sweep(tmp_path, f"algorithm = 'gdpo'\n{text}", "gdpo")
    errors = [summary(x)["runs"][0]["metrics"]["tracking_error"] for x in (standing, hopping)]
    assert errors[0] > 1.1 and errors[1] < 0.8
    assert ("term tracking", STANDING) in symptoms(standing) and summary(hopping)["diagnosis"] == []


def test_a_term_that_is_lost_is_named_though_another_one_gains(tmp_path):
    """Late in the run the watts get a weight, and they oppose only the tracking."""
    text = RUNNER.replace(":Runner", ":two_aims") + 'weighting = "fixed"\nlearning_rate = 0.03\ngamma = 0\n'
    folder, result = sweep(tmp_path, text + "schedules.group_weights.watts = [0, 0, 20, 20]\ninitial_std = 0.3")
    assert {where for where, symptom in symptoms(folder) if "lost" in symptom} == {"term speed"}
    assert "at its best" in result.out

    # On terrain, the ground gets harder as the robot learns, so the same curves show no fault.
    (method,) = results.load([folder])
    on_terrain = dataclasses.replace(method, curves=method.curves.assign(**{"metrics/difficulty": 0.8}))
    assert not any("lost" in finding.symptom for finding in diagnosis.diagnose([on_terrain]))


def test_a_robot_that_moves_is_not_said_to_stand_because_standing_is_more_level(tmp_path):
    text = RUNNER.replace(":Runner", ":swaying") + "gamma = 0\ninitial_std = 0.3\n[grid]\nlearning_rate = [0, 0.03]"
    folder, _ = sweep(tmp_path, text)
    moving = summary(folder)["runs"][1]
    assert moving["rewards_per_step"]["level"] < moving["task"]["idle"]["level"] < moving["task"]["peak"]["level"]
    found = [[x.where for x in diagnosis.diagnose([one]) if x.symptom == STANDING] for one in results.load([folder])]
    assert found == [["term speed"], []]


def test_a_curriculum_that_stays_easy_is_named(tmp_path):
    options = "[env_options]\nskill = 0\ncurriculum.at_least.success = 0.5"
    folder, _ = sweep(tmp_path, RUNNER.replace(":Runner", ":Echo").replace("38_400", "5120") + options)
    assert [where for where, _ in symptoms(folder)] == ["the curriculum"]


def test_side_terms_that_are_the_only_guide_are_not_blamed_and_a_student_is_told_of_its_teachers_faults(tmp_path):
    folder, _ = sweep(tmp_path, RUNNER.replace(":Runner", ":Beacon").replace("38_400", "1024"))
    (found,) = diagnoses(folder)
    assert "--task" in found["it never pays"] and "side_pull" not in found["it never pays"]
    flags = "--env", f"{PROBES}:Beacon", "--total-steps", "512", "--num-envs", "8", "--out", tmp_path / "student"
    assert "term arrived: it never pays" in cli("train", "distill", "--teacher", folder, *flags).err


def test_only_an_early_fall_is_blamed_on_a_limit(finished):
    (method,) = results.load([finished])
    step_limit = method.program["environment"]["max_steps"]

    def blamed(length):
        entry = {"goal_rate": 0.0, "fall_rate": 0.8, "episode_length": length, "targets": {"power": {"met": True}}}
        return [hit.where for hit in failures.meets_limit_by_falling(entry, method)]

    assert (blamed(0.2 * step_limit), blamed(0.8 * step_limit)) == (["limit power"], [])
