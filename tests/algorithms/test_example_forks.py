"""The forks in examples/."""

import json

import jax.numpy as jnp
import numpy as np
import probes
import pytest
from helpers import PROBES, ROOT, flat, play, summary, sweep, train, train_each

from purejaxgdpo import user_code
from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.core import returns

pcgrad = user_code.original(ROOT / "examples" / "pcgrad.py").module()
rnd = user_code.original(ROOT / "examples" / "rnd.py").module()


@pytest.mark.parametrize(
    ("gradients", "expected"),
    [
        ([[1, 0], [-1, 1]], [[0.5, 0.5], [0, 1]]),
        ([[1, 0], [1, 1]], [[1, 0], [1, 1]]),
        ([[1, 0], [-2, 0]], [[0, 0], [0, 0]]),
        ([[1, 2], [0, 0]], [[1, 2], [0, 0]]),  # A silent group.
    ],
)
def test_the_projection_by_hand(gradients, expected):
    np.testing.assert_allclose(pcgrad.project(jnp.array(gradients, jnp.float32)), expected, atol=1e-6)


@pytest.mark.slow
def test_without_the_projection_it_is_gdpo():
    env = probes.Bandit(lambda action, key: {"a": action[0] + action[1], "b": -action[0]})
    small = {"total_steps": 1280, "num_envs": 16, "rollout_steps": 16, "epochs": 2, "minibatches": 2}
    states, metrics = train_each(pcgrad, env, [0, 1], lambda share: small | {"projection": share})
    original = flat(train(gdpo, env, **small)[0].actor)
    np.testing.assert_allclose(flat(states.actor, 0), original, atol=1e-5)
    assert np.abs(flat(states.actor, 1) - original).max() > 1e-3
    assert metrics["conflict"][1, -1] > 0.1


def test_pcgrad_learns_both_of_two_terms_that_conflict():
    env = probes.Bandit(lambda action, key: {"a": action[0] + 24 * action[1], "b": action[0] - 24 * action[1]}, limit=1)
    settings = {"total_steps": 40 * 256, "num_envs": 16, "rollout_steps": 16, "hidden_sizes": (), "minibatches": 1}
    _, metrics = train(pcgrad, env, **settings, learning_rate=0.03, gamma=0.0)
    assert metrics["return"][0] < 3 and metrics["return"][-1] > 5.5 and metrics["conflict"][-1] > 0.1  # At best 6.


def test_rnd_finds_a_goal_that_gdpo_does_not_and_its_group_is_logged_like_any_other(tmp_path):
    text = f"""env = '{PROBES}:Corridor'
    config = {{ total_steps = 300_000, num_envs = 64, hidden_sizes = [32], learning_rate = 3e-3 }}
    """
    curious, _ = sweep(tmp_path, f"algorithm = '{ROOT / 'examples' / 'rnd.py'}'\n{text}", "rnd")
    plain, _ = sweep(tmp_path, f"algorithm = 'gdpo'\n{text}", "gdpo")
    assert summary(curious)["runs"][0]["goal_rate"] > 0.9 and summary(plain)["runs"][0]["goal_rate"] == 0
    heads = json.loads((curious / "run.json").read_text("utf-8"))["programs"][0]["value_heads"]
    assert heads == {"goal": ["goal"], "novelty": []}
    assert "groups/novelty/weight" in (curious / "metrics.csv").read_text("utf-8")


def test_a_non_episodic_column_values_the_state_after_a_termination():
    steps = play(probes.Counter(falls_at=2), 4)  # It observes its step count, which is also its value here.
    reward = jnp.ones((4, 1, 2))
    found = returns.estimate(lambda x, _: jnp.tile(x, 2), reward, steps, 0.5, 0.0, None, np.array([False, True]))
    np.testing.assert_allclose(found.returns[:, 0], [[1.5, 1.5], [1, 2]] * 2)


@pytest.mark.parametrize("name", ["pcgrad.py", "rnd.py"])
def test_a_fork_is_short(name):
    assert len((ROOT / "examples" / name).read_text("utf-8").splitlines()) < 150
