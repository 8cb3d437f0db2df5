import itertools

import jax.numpy as jnp
import numpy as np
import probes
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from test_ppo import ACTOR

from purejaxgdpo import InputError, envs
from purejaxgdpo.algorithms import grpo
from purejaxgdpo.core.minibatches import Samples
from purejaxgdpo.envs.rollout.stepping import Transition


def advantages(method, term_returns, **options):
    term_returns = jnp.asarray(term_returns, jnp.float32)
    return np.asarray(
        method(term_returns, jnp.ones(term_returns.shape[2]), jnp.ones(term_returns.shape[:2], bool), **options)
    )


def test_the_papers_example():
    outcome = [[[0, 0], [1, 1]]]
    np.testing.assert_allclose(advantages(grpo.grpo_advantages, outcome), [[-0.7071, 0.7071]], atol=1e-4)
    np.testing.assert_allclose(advantages(grpo.decoupled_advantages, outcome), [[-1.4142, 1.4142]], atol=1e-4)


@pytest.mark.parametrize(
    ("rollouts", "rewards", "expected"),
    [
        (2, 2, [2, 3, 3]),
        (3, 2, [4, 6, 6]),
        (4, 2, [7, 10, 14]),
        (6, 2, [16, 21, 38]),
        (8, 2, [29, 36, 81]),
        (4, 3, [14, 20, 45]),
        (4, 4, [23, 35, 127]),
    ],
)
def test_counts_of_distinct_advantages(rollouts, rewards, expected):
    outcomes = list(itertools.combinations_with_replacement(itertools.product([0, 1], repeat=rewards), rollouts))
    methods = [(grpo.grpo_advantages, True), (grpo.grpo_advantages, False), (grpo.decoupled_advantages, True)]
    found = [
        np.sort(advantages(method, outcomes, divide=divide)).astype(float).round(3) + 0.0 for method, divide in methods
    ]
    assert [len(np.unique(multisets, axis=0)) for multisets in found] == expected


@given(arrays(np.float32, (1, 5, 2), elements=st.integers(-50, 50), unique=True), st.sampled_from([1e-3, 1, 1e3]))
def test_decoupled_advantages_are_scipys_z_scores_in_any_units(term_returns, scale):
    expected = stats.zscore(term_returns, axis=1, ddof=1).sum(axis=2)
    np.testing.assert_allclose(advantages(grpo.decoupled_advantages, term_returns * [1, scale]), expected, atol=1e-4)


def test_equal_returns_and_broken_episodes_give_no_advantage():
    assert not advantages(grpo.grpo_advantages, np.full((1, 16, 1), 999.9)).any()
    result = grpo.grpo_advantages(jnp.array([[[1.0], [3.0], [500.0]]]), jnp.ones(1), jnp.array([[True, True, False]]))
    np.testing.assert_allclose(result, [[-0.7071, 0.7071, 0]], atol=1e-4)


@pytest.mark.parametrize(("unit", "counted"), [("episode", [1, 4]), ("step", [1, 1, 1, 4])])
def test_the_batch_step_counts_episodes_or_steps(unit, counted):
    steps = Transition(*[None] * 15)._replace(valid=jnp.array([[True, True], [True, False], [True, False]]))
    result = grpo.over_batch(grpo.Config(batch_statistics=unit), jnp.array([1.0, 4.0]), steps)
    np.testing.assert_allclose(result, ([1, 4] - np.mean(counted)) / (np.std(counted, ddof=1) + 1e-4), rtol=1e-5)


def test_a_conditioned_reward_counts_only_past_its_threshold():
    env = envs.make("task/verifier")
    config = grpo.Config(conditions={"length": "correct"}, condition_floors={"length": -2.0})
    result = grpo.conditioned(config, env, jnp.array([[1.0, 0, 0.5], [0, 1, 0.5]]))
    np.testing.assert_array_equal(result, [[1, 0, 0.5], [0, 1, -2]])
    with pytest.raises(InputError, match="Did you mean 'correct'"):
        grpo.make_train(config.replace(conditions={"length": "corect"}), env)


def test_with_no_floor_given_failing_a_condition_never_pays():
    config, returns = (
        grpo.Config(conditions={"length": "correct", "format": "correct"}),
        [[1, 0.5, -3], [1, 1, -1], [0, 1, -1]],
    )
    result = grpo.conditioned(config, envs.make("task/verifier"), jnp.float32(returns))
    np.testing.assert_array_equal(result[2], [0, 0, -3])


def test_the_loss_by_hand():
    half = jnp.log(jnp.full(2, 0.5))
    samples = Samples(jnp.eye(2), jnp.array([0, 1]), jnp.zeros((2, 2)), half, jnp.array([2.0, -1]), None, jnp.ones(2))
    loss, _ = grpo.actor_loss(ACTOR, grpo.Config(hidden_sizes=(), kl_coef=1.0), probes.TinyMDP(), samples)
    assert loss == pytest.approx(-(1.2 * 2 - 0.8) / 2 + 0.75 * np.log(1.5) + 0.25 * np.log(0.5), 1e-5)
