"""Measurements that are not rewards, from the environment to every place that shows a return."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import cli, play, summary
from hypothesis import given
from hypothesis import strategies as st

from purejaxgdpo import envs
from purejaxgdpo.analysis import curves, results
from purejaxgdpo.core.contract import Policy
from purejaxgdpo.envs import Box, Env, Step, wrappers
from purejaxgdpo.envs.rollout import episodes, stepping


class Stairs(Env):
    """It falls after one step or after four, as its key decides. Its height is its count of steps."""

    reward_weights, action_space, max_steps = {"cost": 1.0}, Box(-1, 1, (1,)), 4

    def reset(self, key):
        return (jnp.int32(0), jax.random.bernoulli(key)), jnp.zeros(1)

    def step(self, key, state, action):
        count, is_clumsy = state[0] + 1, state[1]
        metrics = {"height": count, "on_even_steps": jnp.where(count % 2, jnp.nan, count)}
        return Step((count, is_clumsy), jnp.zeros(1), {"cost": -1.0}, is_clumsy, metrics=metrics)


def test_a_mean_per_step_weighs_all_steps_alike_and_skips_nan():
    standing = Policy(lambda memory, observation, key: (memory, jnp.zeros(1)), ())
    found = jax.jit(lambda key: episodes.evaluate(Stairs(), standing, key, 64))(jax.random.key(0))
    falls = float(found["fall_rate"])
    assert 0.3 < falls < 0.7 and found["episode_length"] == pytest.approx(falls + 4 * (1 - falls))
    assert found["metrics/height"] == pytest.approx((falls + 10 * (1 - falls)) / (falls + 4 * (1 - falls)))
    assert found["metrics/on_even_steps"] == pytest.approx(3) and found["per_step/cost"] == pytest.approx(-1)


def test_a_repeated_action_sums_terms_and_averages_metrics():
    env = wrappers.with_runtime(wrappers.ActionRepeat(Stairs(), 2), kernel=False)
    step = env.step(
        jax.random.key(0), env.reset(jax.random.key(0))[0]._replace(state=(jnp.int32(0), jnp.array(False))), 0
    )
    assert step.rewards["cost"] == -2 and step.metrics == {"height": 1.5, "on_even_steps": 2}


@given(st.lists(st.tuples(st.integers(1, 50), st.floats(-100, 100), st.booleans()), min_size=6, max_size=6))
def test_summaries_equal_the_sums_over_finished_episodes(ends):
    length, total, finished = map(np.array, zip((1, 1.0, True), *ends, strict=True))
    measured = np.stack([np.stack([total, total], 1), np.stack([length, length], 1)], 1)
    episode = stepping.Episode(None, None, None, length, np.stack([total, total], 1), measured, None)
    never = np.zeros_like(finished)
    found = stepping.summarize(Stairs(), episode, finished, broken=never, fell=length % 2 == 0, at_goal=never)
    expected = total[finished].sum() / length[finished].sum()
    assert [found["metrics/height"], found["per_step/cost"]] == pytest.approx([expected] * 2, rel=1e-3, abs=1e-4)
    assert found["fall_rate"] == pytest.approx(np.mean(length[finished] % 2 == 0))


def test_a_brax_robots_metrics_agree_with_its_physics():
    env = envs.make("brax/inverted_pendulum", backend="spring", kernel=False)
    steps = jax.device_get(play(env, 2, actions=jnp.array([[[0.1]], [[-0.1]]])))
    assert env.metric_names == ("speed", "power", "action_rate")
    speed, power, rate = np.diff(steps.measured[:, 0, 0], axis=0)[0]
    (before, *_), (place, _, velocity, _) = steps.next_observation[:, 0]
    assert speed == pytest.approx((place - before) / 0.02, rel=0.02)
    assert power == pytest.approx(abs(100 * 3 * 0.1 * velocity), rel=1e-3)  # Its gear is 100, and its range ±3.
    assert rate == pytest.approx(0.2 / 0.02)


def test_they_appear_wherever_returns_do(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    run, names = summary(folder)["runs"][0], ["speed", "tracking_error", "power", "action_rate"]
    assert list(run["metrics"]) == names and 0 <= run["fall_rate"] <= 1
    assert run["rewards_per_step"]["energy"] == pytest.approx(run["rewards"]["energy"] / run["episode_length"])
    assert json.loads(cli("evaluate", folder, "--json").out)["runs"][0]["metrics"] == run["metrics"]
    assert "power (W)" in cli("evaluate", folder).out
    logged = pd.read_csv(folder / "metrics.csv")
    assert logged[["fall_rate", "per_step/energy", "metrics/power"]].notna().any().all()
    titles = [panel.title for panel in curves.learning_curves(results.load([folder])).panels]
    assert {"episode length", "falls", "speed (m/s)"} <= set(titles)
    assert cli("report", folder).code == 0
    table = pd.read_csv(folder / "report_files" / "metrics.csv")
    assert table["power (W)"][0] == pytest.approx(np.mean([x["metrics"]["power"] for x in summary(folder)["runs"]]))
    assert {"episode length", "falls", "energy per step"} <= set(table)
