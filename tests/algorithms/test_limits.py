"""Limits on a mean per step, from the flags to the report, on tasks whose best policies are known."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from helpers import PROBES, cli, flat, play, summary, sweep, train

import purejaxgdpo
from purejaxgdpo import InputError, envs
from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.envs import limits

QUICK = """total_steps = 153_600
num_envs = 32
rollout_steps = 16
hidden_sizes = []
epochs = 2
minibatches = 1
learning_rate = 0.02
initial_std = 0.3
"""


def experiment(env, config="", grid="", top=""):
    start = f"algorithm = 'gdpo'\nenv = '{PROBES}:{env}'\neval_episodes = 512\n{top}"
    return f"{start}\n[config]\n{QUICK}{config}\n[grid]\n{grid}"


@pytest.fixture(scope="module")
def heaters(tmp_path_factory):
    """A limit that can't be met, one that binds and a slack one, each beside a limit in units 10¹² times smaller."""
    grid = "at_most.loss = [-1, 250_000, 9e6]"
    text = experiment("Heater", "gamma = 0.5\nat_least = { fan = 4e-7 }", grid, "env_options = { unit = 1e6 }")
    return sweep(tmp_path_factory.mktemp("heaters"), text)


def test_limits_that_bind_are_met_closely_and_a_slack_one_costs_nothing(heaters):
    impossible, binding, slack = summary(heaters[0])["runs"]
    assert summary(heaters[0])["compilations"] == 1
    assert 0.9 * 250_000 < binding["targets"]["loss"]["value"] <= 250_000
    assert binding["rewards_per_step"]["output"] == pytest.approx(0.5, rel=0.1)
    assert binding["targets"]["fan"].pop("greedy") >= 4e-7
    assert binding["targets"]["fan"] == {"value": binding["metrics"]["fan"], "met": True, "at_least": 4e-7}
    assert slack["rewards_per_step"]["output"] > 0.98 and slack["targets"]["loss"]["met"]
    assert not impossible["targets"]["loss"]["met"] and impossible["rewards_per_step"]["output"] > 0


def test_every_output_says_what_was_reached(heaters):
    folder, result = heaters
    assert "at most -1" in result.out and "not met" in result.out and "the limit is missed" in result.out
    assert (folder / "weights.png").exists()
    assert cli("report", folder).code == 0
    table = (folder / "report_files" / "limits.csv").read_text("utf-8")
    assert "at most -1" in table and "0 of 1 seeds" in table and "1 of 1 seeds" in table
    evaluated = json.loads(cli("evaluate", folder, "--json").out)["runs"]
    assert [run["targets"] for run in evaluated] == [run["targets"] for run in summary(folder)["runs"]]
    assert purejaxgdpo.load_policy(folder, 2)(np.zeros(1, np.float32))[0] > 0.9


@pytest.mark.slow
def test_falling_meets_no_limit(tmp_path):
    """A fall would cut the effort's sum, and raise the mean speed."""
    grid = "at_least = [{ effort = -0.5, speed = -1 }, { effort = -9, speed = 0.9 }]"
    folder, _ = sweep(tmp_path, experiment("Ledge", grid=grid, top="env_options = { alive = 2 }"))
    thrifty, hasty = summary(folder)["runs"]
    assert not thrifty["targets"]["effort"]["met"] and not hasty["targets"]["speed"]["met"]
    assert min(thrifty["episode_length"], hasty["episode_length"]) > 20  # At a speed of 0.9 it lasts 5.


@pytest.mark.parametrize(("endings", "charged_steps"), [("falls", 2), ("goals", 0)])
def test_a_limits_reward_is_centred_and_charges_a_fall_but_not_a_goal(endings, charged_steps):
    env, config = probes.Counter(falls_at=3), gdpo.Config(groups={"all": ["*"]}, at_most={"count": 1.0}, gamma=0.5)
    env.endings = endings
    reward = gdpo.group_rewards(config, env, gdpo.make_groups(config, env), play(env, 3))
    np.testing.assert_allclose(reward[:, 0].T, [[1, 1, 1], [1, 0, -1 - charged_steps * np.sqrt(2 / 3)]], atol=1e-6)


def test_a_limit_that_only_a_fall_can_meet_is_met_as_late_as_can_be_and_the_diagnosis_says_so(tmp_path):
    """The heat of n steps has the mean (n + 1) / 100, so the best episode has 20."""
    text = (
        f"algorithm = 'gdpo'\nenv = '{PROBES}:Overheating'\nconfig = {{ total_steps = 500_000, at_most.heat = 0.215 }}"
    )
    folder, result = sweep(tmp_path, text)
    assert 15 < summary(folder)["runs"][0]["episode_length"] < 21 and "it is met only by falling" in result.out


def test_a_limit_is_met_only_if_the_exported_policy_meets_it_too(tmp_path):
    """An untrained policy's noise gives a mean square of 0.52, and its greedy action one of 0."""
    config = "total_steps = 1024, num_envs = 8, rollout_steps = 16, learning_rate = 0, at_least.loss = 0.3"
    folder, result = sweep(tmp_path, f"algorithm = 'gdpo'\nenv = '{PROBES}:Heater'\nconfig = {{ {config} }}")
    target = summary(folder)["runs"][0]["targets"]["loss"]
    assert target["value"] == pytest.approx(0.52, abs=0.06) and target["greedy"] < 1e-3 and not target["met"]
    assert "greedy actions of an export" in result.out


def test_under_a_limit_a_curriculum_reaches_full_difficulty_though_it_is_not_earned():
    env = envs.make(f"{PROBES}:Echo", skill=0.0, curriculum={"at_least": {"success": 0.5}})
    small = {"total_steps": 12 * 64, "num_envs": 8, "rollout_steps": 8, "hidden_sizes": ()}
    free, limited = (train(gdpo, env, **small, **x)[1]["difficulty"] for x in ({}, {"at_most": {"progress": 9.0}}))
    assert free.max() == 0 == limited[3] and (limited[-4:] == 1).all()


@pytest.mark.slow
def test_bounds_may_be_traced_and_a_slack_limit_leaves_the_policy_as_it_was():
    small = {"total_steps": 1024, "num_envs": 8, "rollout_steps": 16, "hidden_sizes": (), "max_grad_norm": 1e9}
    env = probes.Heater()

    def limited(bound):
        return gdpo.make_train(gdpo.Config(**small, at_most={"loss": bound}, at_least={"loss": -bound}), env)

    states, _ = jax.jit(jax.vmap(lambda bound: limited(bound)(jax.random.key(0))))(jnp.array([5.0, 0.01]))
    free = flat(train(gdpo, env, **small)[0].actor)
    np.testing.assert_allclose(flat(states.actor, 0), free, atol=1e-6)
    assert np.abs(flat(states.actor, 1) - free).max() > 1e-4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--at-most", "fann=1"], "Did you mean 'fan'?"),
        (["--at-most", "fan=1", "--at-least", "Fan=2"], "contradict each other: at least 2.0, at most 1.0"),
        (["--at-most", "draw=1"], "Write per_step/draw or metrics/draw"),
        (["--at-most", "fan=1", "metrics/fan=2"], "gives 'fan' twice"),
        (["--at-most", "fan=25W"], "must be a number"),
        (["--at-most", "fan=1", "--normalization", "shared"], "need normalization = 'per_group'"),
    ],
)
def test_a_wrong_limit_is_refused_before_training(tmp_path, flags, message):
    result = cli("train", "gdpo", "--env", f"{PROBES}:Heater", *flags, "--out", tmp_path / "out")
    assert result.code == 2 and message in result.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("other", "met", "words"), [("inf", False, "75% were infinite"), ("nan", True, "are left out")]
)
def test_an_infinite_metric_meets_no_limit_and_the_steps_left_out_are_shown(tmp_path, other, met, words):
    sizes = "--total-steps", "1024", "--num-envs", "8", "--rollout-steps", "16", "--hidden-sizes", "4"
    options = "--env-options", f'other="{other}"', "--at-most", "heat=1"
    result = cli("train", "gdpo", "--env", f"{PROBES}:Gauge", *options, *sizes, "--out", tmp_path)
    (run,) = summary(tmp_path)["runs"]
    assert (run["targets"]["heat"]["met"], run["targets"]["heat"]["left_out"]) == (met, 0.75)
    assert "75% of steps are left out" in result.out and words in result.out and run["status"] == "finished"


@pytest.mark.slow
def test_a_front_keeps_a_limit_at_every_preference_and_is_free_where_it_is_slack(tmp_path):
    text = f"""algorithm = "gdpo-front"
    env = '{PROBES}:Dial'
    [config]
    total_steps = 204_800
    num_envs = 128
    rollout_steps = 8
    hidden_sizes = [16]
    minibatches = 2
    learning_rate = 0.01
    initial_std = 0.3
    at_most = {{ dial = 0.1 }}
    """
    folder, _ = sweep(tmp_path, text)
    points = json.loads(cli("front", folder, "--json", "--episodes", "256").out)["runs"][0]["points"]
    dials = [point["metrics"]["dial"] for point in points]  # With no limit, from −0.5 to 0.5.
    assert 0.03 < max(dials) < 0.12 and min(dials) < -0.4 and summary(folder)["runs"][0]["targets"]["dial"]["met"]


def test_a_prefix_tells_a_term_from_a_metric_of_the_same_name():
    found = limits.resolve(probes.Heater(), {"metrics/draw": 1.0, "per_step/loss": 2.0}, {"per_step/draw": 3.0})
    assert [(x.name, x.column) for x in found] == [
        ("per_step/draw", "per_step/draw"),
        ("loss", "per_step/loss"),
        ("metrics/draw", "metrics/draw"),
    ]
    with pytest.raises(InputError, match="Unknown term or metric"):
        limits.resolve(probes.Heater(), {"metrics/loss": 1.0}, {})
