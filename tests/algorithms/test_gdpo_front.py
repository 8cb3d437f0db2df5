"""The method: preferences, and what a policy learns from them."""

import jax
import numpy as np
import probes
import pytest
from helpers import nets_of, train_each
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from purejaxgdpo import InputError, envs
from purejaxgdpo.algorithms import gdpo_front
from purejaxgdpo.analysis.fronts import measuring
from purejaxgdpo.core import preferences

TERMS = ("speed", "alive", "torque", "jerk")


def members(space):
    groups = space.groups
    return {name: np.array(TERMS)[groups.membership[:, i]].tolist() for i, name in enumerate(groups.names)}


def test_objectives_are_groups_or_terms_and_the_other_terms_are_one_group():
    assert preferences.space(TERMS, {}, ()).objectives == ("alive", "jerk", "speed", "torque")
    named = preferences.space(TERMS, {"effort": ["torque", "j*"]}, ("Speed", "effort"))
    assert members(named) == {"effort": ["torque", "jerk"], "rest": ["alive"], "speed": ["speed"]}
    assert named.objectives == ("effort", "speed") and named.heads.tolist() == [0, 2]
    grouped = preferences.space(TERMS, {"rest": ["torque"], "go": ["speed"]}, ())
    assert grouped.objectives == ("go", "rest") and members(grouped)["rest_"] == ["alive", "jerk"]
    assert preferences.space(TERMS, {}, (), remainder="jerk").objectives == ("alive", "speed", "torque")


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        ("gymnax/CartPole-v1", {}, "needs 2 to 6 objectives, and this has 1"),
        ("task/point-robot", {"objectives": ("enrgy", "progress")}, "Did you mean 'energy'"),
        ("task/point-robot", {"objectives": ("energy", "Energy")}, "twice"),
        ("task/point-robot", {"group_weights": {"energy": 1.0}}, "'energy' is an objective"),
    ],
)
def test_objectives_that_cannot_work_are_refused(env, settings, cause):
    with pytest.raises(InputError, match=cause):
        gdpo_front.make_train(gdpo_front.Config(**settings), envs.make(env))


def test_seven_terms_must_be_narrowed_down():
    with pytest.raises(InputError, match="this has 7"):
        preferences.space("abcdefg", {}, ())


@given(st.integers(2, 6), st.integers(50, 400))
def test_spread_preferences_cover_the_simplex_with_its_corners(size, count):
    spread = preferences.space("abcdef"[:size], {}, ()).spread(count)
    assert len(spread) == count and spread.min() >= 0 and (spread.max(axis=0) == 1).all()
    np.testing.assert_allclose(spread.sum(axis=1), 1)
    np.testing.assert_allclose(spread.mean(axis=0), 1 / size, atol=0.03)


@given(st.floats(1e-30, 1e30))
def test_only_a_preferences_ratios_count(size):
    shares = preferences.space(TERMS, {}, ()).vector({"Speed": 3 * size, "jerk": size})
    np.testing.assert_allclose(shares, [0, 0.25, 0.75, 0], rtol=1e-6)


def test_draws_are_corners_or_uniform_on_the_simplex():
    drawn = np.array(gdpo_front.draw(gdpo_front.Config(), jax.random.key(0), (20_000, 3)))
    np.testing.assert_allclose((drawn == 1).mean(axis=0), 0.2 / 3, atol=0.01)
    assert stats.kstest(drawn[drawn.max(axis=1) < 1, 0], stats.beta(1, 2).cdf).pvalue > 0.01


def test_a_preference_lasts_for_one_episode_across_rollouts():
    env = envs.make("task/point-robot", max_steps=5)
    config = gdpo_front.Config(num_envs=4, rollout_steps=7, hidden_sizes=(4,), corner_share=0.0)

    def two_rollouts(key):
        def one(state, key):
            state, preference, steps = gdpo_front.roll_out(config, env, nets_of(gdpo_front, config, env), state, key)
            return state, (preference, steps.done)

        return jax.lax.scan(one, gdpo_front.init(config, env, key), jax.random.split(key))[1]

    preference, done = (np.concatenate(x) for x in jax.jit(two_rollouts)(jax.random.key(0)))
    np.testing.assert_array_equal((preference[1:] != preference[:-1]).any(axis=-1), done[:-1])


@pytest.mark.slow
def test_one_policy_finds_both_ends_and_the_middle_in_any_units():
    env = probes.Dial()
    settings = {"total_steps": 40_000, "num_envs": 64, "rollout_steps": 8, "minibatches": 4, "hidden_sizes": (16,)}
    settings |= {"learning_rate": 1e-2, "initial_std": 0.5}
    units = [2**-10, 1, 2**10]  # These round alike. Training amplifies any other rounding, by how much the CPU decides.
    states, _ = train_each(gdpo_front, env, units, lambda x: settings | {"reward_weights": {env.terms[0]: x}})

    def action(state, preference):
        return gdpo_front.policy(gdpo_front.Config(**settings), env, state, preference).act((), np.zeros(1), None)[1][0]

    asked = np.array([[1, 0], [0.75, 0.25], [0.5, 0.5], [0, 1]], np.float32)
    actions = jax.jit(jax.vmap(jax.vmap(action, (None, 0)), (0, None)))(states, asked)
    # The terms mirror each other, so they have one scale, and the best a is the shares' mean of ±0.5.
    np.testing.assert_allclose(actions, [[0.5, 0.25, 0, -0.5]] * 3, atol=0.07)
    np.testing.assert_allclose(actions[::2], [actions[1]] * 2, atol=1e-4)


def test_expected_utility_by_hand():
    values, weights = np.array([[4.0, 0], [3, 3], [0, 1]]), np.array([[1.0, 0], [0.5, 0.5], [0, 1]])
    assert measuring.expected_utility(values, weights) == pytest.approx((4 + 3 + 3) / 3)
