"""Seeded learning runs with the shipped presets, through the command line. None may show a symptom."""

import jax
import numpy as np
import pytest
from helpers import ROOT, cli, mean_return, summary

import purejaxgdpo
from purejaxgdpo import envs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]


def trained(folder, algorithm, env, seeds, *flags):
    result = cli("train", algorithm, "--env", env, "--seeds", seeds, *flags, "--out", folder)
    assert result.code == 0
    return result


@pytest.mark.parametrize(
    ("algorithm", "env", "seeds", "target"),
    [
        ("ppo", "gymnax/CartPole-v1", 4, 400),  # Once it is solved, a seed may drift off again.
        ("a2c", "gymnax/CartPole-v1", 4, 400),
        ("reinforce", "gymnax/CartPole-v1", 4, 400),
        ("grpo", "gymnax/CartPole-v1", 4, 400),
        ("gdpo", "gymnax/Pendulum-v1", 4, -200),
        ("gdpo-rollout", "task/verifier", 4, 2.4),
        ("gdpo", "gymnax/CartPole-v1", 4, 400),
        ("gdpo-rollout", "gymnax/CartPole-v1", 4, 400),
        ("ppo", "gymnax/Pendulum-v1", 4, -200),
        ("gdpo", "gymnax/MountainCarContinuous-v0", 4, 90),
        ("gdpo", "task/point-robot", 4, 11),
        ("gdpo", "task/verifier", 4, 2.4),
        ("ppo", "task/verifier", 4, 2.4),
        ("ppo", "brax/hopper", 4, 1200),
        ("gdpo", "brax/hopper", 4, 1200),
    ],
)
def test_the_preset_reaches_its_target(tmp_path, algorithm, env, seeds, target):
    result = trained(tmp_path, algorithm, env, seeds)
    assert mean_return(tmp_path) >= target
    assert "no known symptom" in result.out


@pytest.mark.parametrize("algorithm", ["a2c", "reinforce", "grpo"])
def test_continuous_actions_are_learned(tmp_path, algorithm):
    trained(tmp_path, algorithm, "task/point-robot", 2)
    assert all(run["rewards"]["progress"] > 1.5 for run in summary(tmp_path)["runs"])  # A fresh policy makes about 0.


def test_a_constraint_is_held_where_the_free_run_breaks_it(tmp_path):
    experiment = ROOT / "experiments" / "constraint" / "point-robot.toml"
    assert cli("sweep", experiment, "--out", tmp_path).code == 0
    collisions = {rate: [] for rate in (0, 0.05)}
    for run in summary(tmp_path)["runs"]:
        collisions[run["grid"]["dual_rate"]].append(run["rewards"]["collision"])
    assert np.mean(collisions[0]) < -4
    assert np.mean(collisions[0.05]) == pytest.approx(-2, rel=0.1)


def test_a_policy_from_the_kernel_scores_alike_on_jaxs_physics(tmp_path):
    trained(tmp_path, "gdpo", "brax/hopper", 1)
    policy = purejaxgdpo.load_policy(tmp_path)
    hoppers = (envs.make("brax/hopper", kernel=wanted) for wanted in (True, False))
    ours, theirs = (jax.jit(lambda key, env=env: envs.evaluate(env, policy, key))(jax.random.key(0)) for env in hoppers)
    assert float(ours["return"]) == pytest.approx(float(theirs["return"]), rel=0.1) and ours["return"] > 500
