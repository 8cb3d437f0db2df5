"""Other people's environments are read as their own `step` behaves, or refused with the cause."""

import json
import os
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from helpers import ROOT, cli, outcome, play, spawn, summary

import purejaxgdpo
from purejaxgdpo import InputError, envs
from purejaxgdpo.envs import briefing, wrappers

FILE = ROOT / "tests" / "foreign_envs.py"
TINY = "--total-steps 256 --num-envs 8 --rollout-steps 8 --hidden-sizes 8 --epochs 1 --minibatches 1".split()  # noqa: SIM905
PAYS = {
    "Counter": 1,
    "OldDiscount": 1,
    "OnlyStep": 1,
    "Doubling": 2,
    "five_values": 1,
    "stacked": 18,
    "NoBaseClass": 1,
    "OwnLimit": 1,
    "marked_as_truncation": 1,
    "marked_as_time_out": 1,
    "brax_wrapped": 1,
    "playground_wrapped": 1,
    "own_wrapper_outside": 0.5,
    "BraxInsideGymnax": 1,
}


@pytest.mark.parametrize("name", PAYS)
def test_the_limit_is_a_truncation_with_its_last_observation_and_step_decides_the_pay(name):
    steps = play(envs.make(f"{FILE}:{name}", kernel=False), 5)
    np.testing.assert_array_equal(steps.next_observation.ravel(), [1, 2, 3, 4, 1])
    np.testing.assert_array_equal(steps.truncated.ravel(), [0, 0, 0, 1, 0])
    assert not steps.terminated.any() and (steps.rewards == PAYS[name]).all()


@pytest.mark.parametrize("name", PAYS)
def test_a_fall_is_a_termination(name):
    steps = play(envs.make(f"{FILE}:{name}", kernel=False, falls_at=2), 3)
    np.testing.assert_array_equal(steps.next_observation.ravel(), [1, 2, 1])
    np.testing.assert_array_equal(steps.terminated.ravel(), [0, 1, 0])
    assert not steps.truncated.any()


@pytest.mark.parametrize("name", ["Counter", "OldDiscount", "OnlyStep", "stacked", "NoBaseClass", "brax_wrapped"])
def test_the_limit_can_be_raised(name):
    steps = play(envs.make(f"{FILE}:{name}", kernel=False, max_steps=6), 6)
    assert steps.truncated[5] and not steps.done[:5].any()


def test_a_configs_action_repeat_is_obeyed_unless_the_user_gives_another():
    env = envs.make(f"{FILE}:repeating")
    steps = play(env, 2)
    np.testing.assert_array_equal(steps.next_observation.ravel(), [3, 6])
    assert steps.truncated[1] and (steps.rewards == 3).all() and "each held for 3 steps" in briefing.table(env)
    assert envs.make(f"{FILE}:repeating", action_repeat=2).max_steps == 3


def test_a_vector_reward_gives_a_term_for_each_entry():
    env = envs.make(f"{FILE}:VectorReward")
    assert env.terms == ("reward_0", "reward_1")
    np.testing.assert_array_equal(play(env, 4).totals[-1, 0], [4, -8, -4])


def test_whole_actions_stay_whole_and_a_category_is_one_hot():
    steps = play(envs.make(f"{FILE}:WholeNumbers"), 4, 200)
    np.testing.assert_array_equal(steps.next_observation[:, 0], np.eye(5)[1:])
    values, counts = np.unique(steps.rewards, return_counts=True)
    assert values.tolist() == [0, 1, 2, 3] and counts.min() > 160  # 200 each, where plain rounding gives the ends 133.


@pytest.mark.parametrize(
    ("name", "observation"), [("WholeNumbers", np.arange(5)), ("DictSpaces", {"room": np.arange(3)})]
)
def test_such_spaces_train_load_and_export(name, observation, tmp_path):
    options = ["--env-options", "critic_only=secret"] * (name == "DictSpaces")
    assert cli("train", "gdpo", "--env", f"{FILE}:{name}", *TINY, *options, "--out", tmp_path).code == 0
    assert len(purejaxgdpo.load_policy(tmp_path)(observation)) == len(jax.tree.leaves(observation)[0])
    assert cli("export", tmp_path).code == 0  # It compares the file's actions with the policy's.


def test_dict_spaces_and_the_table_of_what_was_understood():
    env = envs.make(f"{FILE}:DictSpaces", critic_only="secret")
    steps = play(env, 1, actions=jnp.array([[[1.8, 0.25, 0.5]]]))
    np.testing.assert_array_equal(steps.next_observation.ravel(), [0, 0, 1, 0.25, 0.5])
    np.testing.assert_array_equal(steps.rewards.ravel(), [2, 0.75])
    assert textwrap.dedent(briefing.table(env)).splitlines() == [
        "terms        gear ×1, pedal ×1",
        "task         the reward as written, since no task is named. Name its terms, and the others' units",
        "             won't matter. Try: --task NAME ...",
        "metrics      heat",
        "step limit   4",
        "ends at      only a time limit (the step limit, or where it says so)",
        "actions      3 numbers from -0.5 to 2.5",
        "actor sees   3 numbers, with discrete ones one-hot",
        "critic only  secret",
    ]


@pytest.mark.parametrize("change", ["no comma", "float limit", "numpy", "whole first state"])
def test_harmless_slips_work(change):
    env = envs.make(f"{FILE}:ours", change=change)
    steps = play(env, 4)
    assert env.actor_inputs == 1 and steps.truncated[3] and steps.totals[3, 0, -1] == 4


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ours", {"change": "misspelt"}, "Did you mean 'privileged_state'"),
        ("ours", {"critic_only": "privileged"}, "no key of the observation"),
        ("ours", {"change": "hides all"}, "actor would see nothing"),
        ("ours", {"change": "negative limit"}, "max_steps"),
        ("ours", {"change": "numpy random"}, "Draw them from the key"),
        ("ours", {"change": "python random"}, "Draw them from the key"),
        ("ours", {"change": "shrinks"}, "3 numbers after a reset, and 1 after a step"),
        ("depends_on_the_reset", {}, "reward of PaysForTheReset.step changes, first at step 4"),
    ],
)
def test_other_slips_are_refused_with_the_cause(name, options, message):
    with pytest.raises(InputError, match=message):
        envs.make(f"{FILE}:{name}", **options)


def test_what_the_user_prints_stays_out_of_json(tmp_path):
    trained = cli("train", "ppo", "--env", f"{FILE}:ours", "--env-options", "change=numpy", *TINY, "--out", tmp_path)
    assert trained.err.index("critic only  privileged_state") < trained.err.index("Compiling")
    assert json.loads(cli("evaluate", tmp_path, "--json").out)["runs"][0]["return"] == 4
    assert json.loads(cli("inspect", f"{FILE}:ours", "--steps", "1024", "--json").out)["terms"]["pay"]["mean"] == 1


def test_episodes_that_go_nan_show_in_the_table_the_diagnosis_and_the_report(tmp_path):
    shown = cli("train", "ppo", "--env", f"{FILE}:BlowsUp", *TINY, "--out", tmp_path).out
    lost = summary(tmp_path)["runs"][0]["invalid_episodes"]
    assert 50 < lost < 64 and f"{lost} of 64 episodes went NaN" in shown
    assert f"{lost} of 64 evaluated episodes" in shown and "no known symptom" not in shown
    assert cli("report", tmp_path).code == 0
    assert f"{lost} of 64 episodes went NaN" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("flag", ["jax_enable_x64", "jax_debug_nans"])
@pytest.mark.slow
def test_jaxs_switches_may_be_on(flag, tmp_path):
    env = ["--env", f"{FILE}:switched_on", "--env-options", f"flag={flag}", "max_steps=10"]
    assert outcome(spawn("train", "gdpo", *env, *TINY, "--out", tmp_path)).code == 0
    (again,) = json.loads(outcome(spawn("evaluate", tmp_path, "--json")).out)["runs"]
    assert again["return"] == summary(tmp_path)["runs"][0]["return"] < 0


@pytest.mark.slow
def test_side_terms_and_limits_train_with_float64_on(tmp_path):
    words = ["train", "gdpo", "--env", "task/point-robot", "--at-most", "speed=1", *TINY, "--out", tmp_path]
    assert outcome(spawn(*words, env=os.environ | {"JAX_ENABLE_X64": "1"})).code == 0
    assert (
        json.loads((tmp_path / "run.json").read_text())["x64"] and summary(tmp_path)["runs"][0]["status"] == "finished"
    )


@pytest.mark.parametrize("name", ["lab.robots.slide:make", "lab/robots/slide.py:make"])
def test_a_module_of_a_package_with_relative_imports_and_assets_outlives_the_package(name, tmp_path, monkeypatch):
    robots = tmp_path / "lab" / "robots"
    robots.mkdir(parents=True)
    for folder in (robots, robots.parent):
        (folder / "__init__.py").touch()
    (robots / "pay.txt").write_text("7")
    (robots.parent / "base.py").write_text(FILE.read_text("utf-8"), "utf-8")
    (robots / "slide.py").write_text(
        "from pathlib import Path\nfrom ..base import Ours\n\n"
        "def make():\n"
        "    env = Ours()\n"
        "    env.reward_weights = {'pay': float(Path(__file__).with_name('pay.txt').read_text())}\n"
        "    return env\n"
    )
    monkeypatch.chdir(tmp_path)
    assert cli("train", "ppo", "--env", name, *TINY, "--out", "run").code == 0
    robots.parent.rename(tmp_path / "gone")
    assert json.loads(cli("evaluate", "run", "--json").out)["runs"][0]["return"] == 28


def test_a_function_of_an_installed_package():
    assert envs.make("gymnax.environments.classic_control.cartpole:CartPole").max_steps == 500
    with pytest.raises(InputError, match="no module 'absent'"):
        envs.make("absent.module:make")


@pytest.mark.parametrize("name", ["DictSpaces", "TwoSwitches"])
def test_a_dict_of_actions_is_loaded_and_exported_by_its_entries(name, tmp_path):
    assert cli("train", "ppo", "--env", f"{FILE}:{name}", *TINY, "--out", tmp_path).code == 0
    assert cli("export", tmp_path, "--out", tmp_path / "policy.onnx").code == 0
    policy, seen = purejaxgdpo.load_policy(tmp_path), {"room": np.arange(3), "secret": np.eye(3, 2)}
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    exported = session.run(["action/gear", "action/pedal"], {key: x.astype(np.float32) for key, x in seen.items()})
    expected = jax.vmap(wrappers.innermost(policy.env).source_action)(policy(seen))
    for key, x in zip(("gear", "pedal"), exported, strict=True):
        assert x.dtype.kind == expected[key].dtype.kind and x.shape == expected[key].shape
        np.testing.assert_allclose([x, policy.action_parts(policy(seen))[key]], [expected[key]] * 2, atol=1e-5)


def test_a_success_at_the_last_step_is_shown_per_episode_and_a_cost_in_info_is_a_metric(tmp_path):
    shown = cli("train", "ppo", "--env", f"{FILE}:Errand", *TINY, "--out", tmp_path).out
    (run,) = summary(tmp_path)["runs"]
    assert run["metrics"] == {"cost": 3, "success": 0.25} and run["metrics_per_episode"] == {"cost": 12, "success": 1}
    assert shown.partition("0 at most steps:")[2].split()[:4] == ["success", "seed", "0", "1"]
