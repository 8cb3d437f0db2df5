"""The parts of the automatic weights, each against values worked out independently."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_weights import state_of, weigh

from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.core import devices, gradients, moments, networks, optimizers, policies, rewards
from purejaxgdpo.core.budget import Clock
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.envs import Box, Discrete


@pytest.mark.parametrize("space", [Box(-1, 1, (2,)), Discrete(3)])
@jax.default_matmul_precision("highest")
def test_the_last_layers_gradient_is_that_of_autodiff(space):
    actor, keys = networks.Actor(space, 4, (5,)), jax.random.split(jax.random.key(0), 4)
    observations, advantages = jax.random.normal(keys[0], (50, 4)), jax.random.normal(keys[1], (50, 2))
    params = actor.init(keys[2], observations)
    logits, valid = actor.apply(params, observations), jnp.arange(50) > 4
    actions = space.sample(logits, space.noise(keys[3], 50))

    def surrogates(params):
        return (valid * space.distribution(actor.apply(params, observations)).log_prob(actions)) @ advantages / 50

    true = jax.jacrev(surrogates)(params)["params"]
    features = networks.last_features(actor, params, observations, None)
    size = np.mean(np.sum(features[5:] ** 2, axis=1)) + 1
    squares = (np.sum(true["output"]["kernel"] ** 2, axis=(1, 2)) + np.sum(true["output"]["bias"] ** 2, axis=1)) / size
    squares += np.sum(true["log_std"] ** 2, axis=1) / 2 if isinstance(space, Box) else 0
    found = gradients.last_layer(advantages, features, space.scores(logits, actions), valid)
    np.testing.assert_allclose(np.sum(found**2, axis=1), squares, rtol=1e-4)


def test_a_batch_split_over_devices_has_the_same_gradients():
    batch = [jax.random.normal(jax.random.key(size), (32, 512, size)) for size in (2, 3, 4, 1)]

    def found(*parts):
        advantages, features, *scores = map(gradients.sample, parts)
        assert len(features) * devices.count() == 4096
        return gradients.last_layer(advantages, features, scores, jnp.ones(len(features), bool))

    split = jax.vmap(found, 1, axis_name=devices.AXIS)(*(x.reshape(32, 4, 128, -1) for x in batch))
    np.testing.assert_allclose(split, np.broadcast_to(found(*batch), split.shape), atol=1e-6)


def test_the_gram_matrix_is_debiased_follows_the_scale_and_forgets_a_silent_group():
    calls = [([[3, 4], [1, 0]], [1, 1]), ([[1.5, 2], [0, 0]], [2, 0]), ([[1.5, 2], [0, 2]], [2, 1])]
    past = [gradients.start(2)]
    for call in calls:
        past.append(gradients.averaged(past[-1], *map(jnp.float32, call), decay=0.5))
    first, second, third = (x.matrix for x in past[1:])
    np.testing.assert_allclose([first, second], [[[25, 3], [3, 1]], [[6.25, 0], [0, 0]]])
    np.testing.assert_allclose(np.diag(third), [6.25, 4])


def auto_weights(priorities, gram, pull, score=1.0):
    """Over that of the first group, which is the task."""
    config = gdpo.Config(task=("a",), side_pull=pull, group_weights=dict(zip("abcd", priorities, strict=True)))
    state = state_of(4).replace(gram=gradients.Gram(jnp.float32(gram), jnp.ones(4), jnp.ones(4)))
    pull = gdpo.side_pull(config, score, True)
    weights = np.array(weigh(config, "abcd", state, pull=pull)[1])
    assert np.linalg.norm(weights) == pytest.approx(1, 1e-5)
    return weights / weights[0]


@pytest.mark.parametrize(
    ("asked", "score", "pull"), [(None, 0.7, 0.4), (2.05, 0.4, 0.55), (2.0, 0.3, 0.05), (0.01, 0, 0.01)]
)
def test_side_weights_by_hand(asked, score, pull):
    gram = np.diag([4.0, 100, 0.01, 0])  # The task's gradient is 2 long.
    expected = [1, 2 * pull * 0.6 / 10, 2 * pull * 0.8 / 0.1, 0]
    np.testing.assert_allclose(auto_weights([1, 3, 4, 1], gram, asked, score), expected, rtol=1e-5)


@given(st.integers(0, 1000), st.floats(0.01, 5), st.lists(st.floats(-4, 4), min_size=4, max_size=4))
def test_the_sides_sum_pulls_as_asked_in_any_units(seed, pull, decades):
    plain, sides = np.random.default_rng(seed).normal(size=(4, 9)), 1 - np.eye(4)[0]

    def side_gradient(rows):
        return (sides * auto_weights(np.ones(4), rows @ rows.T, pull)) @ rows

    assert np.linalg.norm(side_gradient(plain)) == pytest.approx(pull * np.linalg.norm(plain[0]), rel=1e-4)
    rescaled = plain * 10 ** (np.array(decades) * sides)[:, None]
    np.testing.assert_allclose(side_gradient(rescaled), side_gradient(plain), atol=1e-4 * pull)


def scores(*batches, first_steps=0):
    """Each batch has rows of steps for two groups of the task and a side group."""
    groups, state, found = rewards.partition("abc", {}).with_task(np.arange(3) < 2), state_of(3), []
    for batch in map(jnp.float32, batches):
        steps = SimpleNamespace(valid=jnp.ones(len(batch), bool), length=1 + (jnp.arange(len(batch)) >= first_steps))
        state, score = gdpo.task_score(groups, state, batch, moments.measure(batch, steps.valid), steps)
        found.append(float(score))
    return found


def test_the_score_is_that_of_the_weakest_term_so_a_gain_in_one_hides_no_loss_in_another():
    start, learned = [[-8, 0, 5], [0, 2, 9]], [[-2, 8, -99], [0, 9, 0]]
    traded = [[-6, 89, 0], [0, 90, 1]]
    assert scores(start, learned, traded, learned) == pytest.approx([0, 0.75, 0.25, 0.75])


def test_a_run_that_starts_trained_is_scored_against_its_first_steps_and_a_constant_term_is_passed_over():
    assert scores([[-8, 1, 0], [0, 1, 0], [0, 1, 0], [0, 1, 0]], first_steps=1) == pytest.approx([0.75])


def test_a_bonus_for_a_goal_is_scored_against_its_best_mean_and_losing_it_counts():
    def with_goals(count):
        return [[10 * (step < count), 1, 0] for step in range(100)]

    assert scores(*map(with_goals, [0, 4, 8, 2, 0])) == pytest.approx([1, 1, 1, 0.25, 0])


@given(st.integers(0, 1000), st.floats(-3, 3), st.floats(-10, 10))
def test_the_score_is_from_0_to_1_and_ignores_a_terms_unit_and_origin(seed, decades, shift):
    batches = np.random.default_rng(seed).normal(np.arange(3)[:, None, None] / 2, size=(3, 8, 3))
    plain = scores(*batches)
    assert 0 <= min(plain) <= max(plain) <= 1
    assert scores(*((batches + np.array([shift, 0, 0])) * [10**decades, 1, 1])) == pytest.approx(plain, abs=1e-3)


def test_a_new_critics_head_start_by_hand():
    def share(mark, update, updates):
        return optimizers.actor_share(mark, Clock(None, jnp.float32(update / updates), 1 / updates))

    assert [share(1, update, 1000) for update in (0, 32, 48, 64)] == pytest.approx([0, 0, 0.5, 1], abs=1e-5)
    assert (share(1, 15, 50), share(0, 0, 50)) == pytest.approx((0.5, 1))


@pytest.mark.parametrize(("fell", "at_goal"), [(False, False), (True, False), (False, True)])
def test_no_fall_pays_and_no_goal_loses(fell, at_goal):
    """The first two groups are the task. The last two are constant."""
    env, groups = probes.Counter(limit=1000), rewards.partition("abcdef", {}).with_task(np.arange(6) < 2)
    stats = Moments(jnp.array([2.0, -2, -50, 3, 1, -1]), jnp.array([1.0, 1, 100, 100, 0, 0]), jnp.ones(6))
    steps = SimpleNamespace(fell=jnp.array([fell]), at_goal=jnp.array([at_goal]))
    (offsets,) = gdpo.survival_offsets(gdpo.Config(gamma=0.9), env, groups, stats, steps)
    per_step = np.array([0, 4, 53, 0, 0, 0])  # After these the means are 2, 2, 3 and 3.
    np.testing.assert_allclose(offsets, per_step * (10 if at_goal else 1) - np.eye(6)[5] * 20 * fell, rtol=1e-5)


def test_the_noise_goes_a_share_of_the_way_and_is_never_raised():
    before, after = ({"params": {"log_std": jnp.log(jnp.array(x)), "bias": x[0]}} for x in ([1.0, 0.01], [9.0, 9.0]))
    clock = Clock(jnp.float32(0), jnp.float32(0), 0.25)
    lowered, held = (policies.scheduled_std(0.1, before, after, clock, jnp.array(x))["params"] for x in (True, False))
    np.testing.assert_allclose(np.exp(lowered["log_std"]), [0.1**0.25**0.55, 0.01], rtol=1e-5)
    assert lowered["bias"] == 9 and (held["log_std"] == before["params"]["log_std"]).all()
