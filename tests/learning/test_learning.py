"""Seeded learning runs with the shipped presets, through the command line. None may show a symptom."""

import jax
import numpy as np
import pytest
from helpers import ROOT, cli, mean_return, summary

import purejaxgdpo
from purejaxgdpo import envs

slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("optimised")


def trained(folder, algorithm, env, seeds, *flags):
    result = cli("train", algorithm, "--env", env, "--seeds", seeds, *flags, "--out", folder)
    assert result.code == 0
    return result


@pytest.mark.parametrize(
    ("algorithm", "env", "seeds", "target"),
    [
        ("ppo", "gymnax/CartPole-v1", 4, 475),
        pytest.param("a2c", "gymnax/CartPole-v1", 4, 400, marks=slow),
        pytest.param("reinforce", "gymnax/CartPole-v1", 4, 400, marks=slow),
        pytest.param("grpo", "gymnax/CartPole-v1", 4, 400, marks=slow),
        ("gdpo", "gymnax/Pendulum-v1", 4, -200),
        pytest.param("gdpo-rollout", "task/verifier", 4, 2.4, marks=slow),
        pytest.param("gdpo", "gymnax/CartPole-v1", 4, 400, marks=slow),
        pytest.param("gdpo-rollout", "gymnax/CartPole-v1", 4, 400, marks=slow),
        pytest.param("ppo", "gymnax/Pendulum-v1", 4, -200, marks=slow),
        pytest.param("gdpo", "gymnax/MountainCarContinuous-v0", 4, 90, marks=slow),
        pytest.param("gdpo", "task/point-robot", 4, 11, marks=slow),
        pytest.param("gdpo", "task/verifier", 4, 2.4, marks=slow),
        pytest.param("ppo", "task/verifier", 4, 2.4, marks=slow),
        pytest.param("ppo", "brax/hopper", 4, 1200, marks=slow),
        pytest.param("gdpo", "brax/hopper", 4, 1200, marks=slow),
    ],
)
def test_the_preset_reaches_its_target(tmp_path, algorithm, env, seeds, target):
    result = trained(tmp_path, algorithm, env, seeds)
    assert mean_return(tmp_path) >= target
    assert "no known symptom" in result.out


@slow
@pytest.mark.parametrize("algorithm", ["a2c", "reinforce", "grpo"])
def test_continuous_actions_are_learned(tmp_path, algorithm):
    trained(tmp_path, algorithm, "task/point-robot", 2)
    assert all(run["rewards"]["progress"] > 1.5 for run in summary(tmp_path)["runs"])  # A fresh policy makes about 0.


@slow
def test_a_constraint_is_held_where_the_free_run_breaks_it(tmp_path):
    experiment = ROOT / "experiments" / "constraint" / "point-robot.toml"
    assert cli("sweep", experiment, "--out", tmp_path).code == 0
    collisions = {rate: [] for rate in (0, 0.05)}
    for run in summary(tmp_path)["runs"]:
        collisions[run["grid"]["dual_rate"]].append(run["rewards"]["collision"])
    assert np.mean(collisions[0]) < -4
    assert np.mean(collisions[0.05]) == pytest.approx(-2, rel=0.1)


@slow
def test_a_policy_from_the_kernel_scores_alike_on_jaxs_physics(tmp_path):
    trained(tmp_path, "gdpo", "brax/hopper", 1)
    policy = purejaxgdpo.load_policy(tmp_path)
    hoppers = (envs.make("brax/hopper", kernel=wanted) for wanted in (True, False))
    ours, theirs = (jax.jit(lambda key, env=env: envs.evaluate(env, policy, key))(jax.random.key(0)) for env in hoppers)
    assert float(ours["return"]) == pytest.approx(float(theirs["return"]), rel=0.1) and ours["return"] > 500
