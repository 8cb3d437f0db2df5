"""Environments in the styles of public projects are read right, and learned."""

import numpy as np
import pytest
from helpers import ROOT, cli, play, summary

from purejaxgdpo import InputError, envs

STYLES = ROOT / "tests" / "styles"


def trained(env, folder, steps):
    assert cli("train", "gdpo", "--env", STYLES / env, "--total-steps", steps, "--out", folder).code == 0
    return summary(folder)["runs"][0]


def test_a_base_class_that_resets_by_itself_keeps_its_last_observation():
    env = envs.make(f"{STYLES}/survival.py:Forage", kernel=False)
    steps = play(env, 30, 2, actions=np.tile([0, 1], (30, 1)))
    assert steps.terminated[2, 0] and steps.truncated[29, 1] and not steps.terminated[:, 1].any()
    np.testing.assert_array_equal(steps.next_observation[29, 1], [3, 30])


@pytest.mark.slow
def test_the_survival_game_is_learned(tmp_path, optimised):
    run = trained("survival.py:Forage", tmp_path, 200_000)
    assert run["return"] > 19 and run["episode_length"] > 29  # The best digs 20 times, and 21 if it may starve last.


@pytest.mark.slow
def test_the_wrapper_stack_is_learned_on_what_its_outermost_step_pays(tmp_path, optimised):
    run = trained("wrapper_stack.py:make", tmp_path, 300_000)
    assert run["rewards_per_step"] == pytest.approx({"reward": 0.1}, rel=1e-4) and not run["metrics"]
    assert run["episode_length"] > 48 and run["fall_rate"] < 0.1


def test_a_stack_that_is_already_batched_is_refused():
    with pytest.raises(InputError, match=r"Batched.*steps many environments at once"):
        envs.make(f"{STYLES}/wrapper_stack.py:make", batched=True)


@pytest.mark.slow
def test_the_joystick_task_is_learned_from_its_own_terms(tmp_path, optimised):
    run = trained("joystick.py:Cart", tmp_path, 400_000)
    assert set(run["rewards"]) == {"tracking", "torques", "action_rate", "termination", "residual"}
    assert list(run["metrics"]) == ["total_dist"]
    assert run["return"] == pytest.approx(sum(run["rewards"].values()), rel=1e-4)
    assert 0.8 < run["rewards_per_step"]["tracking"] / (1.5 * 0.02) <= 1
