"""The parts of the automatic weights, each against values worked out independently."""

import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from helpers import play
from hypothesis import given
from hypothesis import strategies as st
from test_rules import evidence

from purejaxgdpo import envs
from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.core import devices, networks, rewards
from purejaxgdpo.core.budget import Clock
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.envs import Box, Discrete, task_terms
from purejaxgdpo.rules import endings, falls, gradients, head_start, noise


@pytest.mark.parametrize("space", [Box(-1, 1, (2,)), Discrete(3)])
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


def auto_weights(priorities, gram, pull, height=1.0):
    """Over that of the first group, which is the task."""
    groups = rewards.partition("abcd", {}).with_task(np.arange(4) == 0)
    fallen = falls.Falls(None, falls.start().ramp._replace(height=height), None)
    seen, rule = evidence([1] * 4)._replace(groups=groups, gram=jnp.float32(gram), falls=fallen), gdpo.auto(pull)
    weights = np.array(rule.update(rule.init(4), jnp.float32(priorities), seen)[0])
    assert np.linalg.norm(weights) == pytest.approx(1, 1e-5)
    return weights / weights[0]


@pytest.mark.parametrize(("asked", "height", "pull"), [(0.5, 1, 0.5), (None, 1, 0.4 * 3**0.5), (2.0, 0, 0.33)])
def test_side_weights_by_hand(asked, height, pull):
    gram = np.diag([4.0, 100, 0.01, 0])  # The task's gradient is 2 long.
    expected = [1, 2 * pull * 0.6 / 10, 2 * pull * 0.8 / 0.1, 0]
    np.testing.assert_allclose(auto_weights([1, 3, 4, 1], gram, asked, height), expected, rtol=1e-5)


@given(st.integers(0, 1000), st.floats(0.01, 5), st.lists(st.floats(-4, 4), min_size=4, max_size=4))
def test_the_sides_sum_pulls_as_asked_in_any_units(seed, pull, decades):
    plain, sides = np.random.default_rng(seed).normal(size=(4, 9)), 1 - np.eye(4)[0]

    def side_gradient(rows):
        return (sides * auto_weights(np.ones(4), rows @ rows.T, pull)) @ rows

    assert np.linalg.norm(side_gradient(plain)) == pytest.approx(pull * np.linalg.norm(plain[0]), rel=1e-4)
    rescaled = plain * 10 ** (np.array(decades) * sides)[:, None]
    np.testing.assert_allclose(side_gradient(rescaled), side_gradient(plain), atol=1e-4 * pull)


def test_the_ramp_waits_rises_and_retreats_while_the_task_has_lost_its_gain():
    worths = [0, 10, 10, 10, 10, -20, -20, -20, -20]
    ramp = falls.start().ramp
    heights = [(ramp := falls.climb(ramp, jnp.float32(x), jnp.float32(i / 10))).height for i, x in enumerate(worths)]
    np.testing.assert_allclose(heights, [0, 0, 0.2, 0.4, 0.6, 0.4, 0.2, 0, 0], atol=1e-6)


def test_the_ramp_waits_for_a_robot_that_falls_but_not_for_ever():
    cases = [(1, 0), (0.65, 0.3), (0.3, 0.1), (1, 0.5), (1, 0.7)]  # Shares of falls and of the run.
    np.testing.assert_allclose([falls.unsteadiness(*jnp.float32(x)) for x in cases], [1, 0.5, 0, 0.5, 0], atol=1e-6)
    ramp = falls.start().ramp._replace(progress=jnp.float32(0.2))
    assert falls.climb(ramp, jnp.float32(1), jnp.float32(0.3), pace=0.25).height == pytest.approx(0.05)


def test_a_new_critics_head_start_by_hand():
    def share(mark, update, updates):
        return head_start.actor_share({head_start.KEY: mark}, Clock(None, jnp.float32(update / updates), 1 / updates))

    assert [share(1, update, 1000) for update in (0, 32, 48, 64)] == pytest.approx([0, 0, 0.5, 1], abs=1e-5)
    assert (share(1, 15, 50), share(0, 0, 50)) == pytest.approx((0.5, 1))


@pytest.mark.parametrize(("reward", "never_falling", "falling"), [(1.0, 10, 5), (-1.0, -10, -15)])
def test_a_fall_lowers_the_tasks_worth_whatever_its_sign(reward, never_falling, falling):
    worths = [falls.worth(jnp.float32(reward), rate, rate, horizon=10) for rate in (0.0, 0.1)]
    np.testing.assert_allclose(worths, [never_falling, falling])


def test_offsets_make_every_group_pay_for_staying_up():
    reward = Moments(jnp.array([2.0, -2, -50, 3, 1, -1]), jnp.array([1.0, 1, 100, 100, 0, 0]), jnp.ones(6))
    is_task = np.arange(6) < 2
    early, late = (reward.mean + falls.offsets(reward, is_task, ~is_task, jnp.float32(x)) for x in (0, 1))
    np.testing.assert_allclose(early, [2, 2, 3, 3, 1, 1], rtol=1e-6)
    np.testing.assert_allclose(late - early, [1.4, 1.4, 0, 0, 0, 0], atol=1e-6)


def test_the_noise_is_kept_in_a_falling_band_but_never_raised():
    before, after = (
        {"params": {"log_std": jnp.log(jnp.array(x)), "bias": 9.0}} for x in ([1, 1, 1, 0.01], [1, 0.11, 0.01, 0.001])
    )
    steered, free = (noise.narrowed(before, after, 1.0, 0.1, jnp.float32(1), x)["params"] for x in (True, False))
    np.testing.assert_allclose(np.exp(steered["log_std"]), [0.12, 0.11, 0.1 / 1.2, 0.01], rtol=1e-5)
    assert steered["bias"] == 9 and (free["log_std"] == after["params"]["log_std"]).all()


class Walk(probes.Counter):
    """Ends after ten steps, and pays `reward(steps left)`."""

    def __init__(self, reward):
        super().__init__(limit=20, falls_at=10)
        self.reward, self.reward_weights = reward, {"aim": 1.0}

    def step(self, key, state, action):
        return super().step(key, state, action)._replace(rewards={"aim": self.reward(9.0 - state)})


@pytest.mark.parametrize(
    ("env", "is_goal"),
    [
        (lambda: Walk(lambda left: 5.0 * (left == 0)), True),
        (lambda: Walk(lambda left: -left), True),
        (lambda: Walk(lambda left: -1.0), True),
        (lambda: Walk(lambda left: 1.0), False),
        (lambda: Walk(lambda left: 9 - left), False),
        (lambda: Walk(lambda left: -5.0 * (left == 0)), False),
        (probes.Runner, False),
        (lambda: envs.make("task/hopper-velocity"), False),
    ],
    ids=["bonus", "distance", "clock", "alive", "dive", "penalty", "cost", "hopper"],
)
def test_a_goal_is_told_from_a_fall(env, is_goal):
    steps = play(env := env(), 100, num_envs=8)
    at_goal = endings.at_goal(steps, steps.rewards, steps.terminated, jnp.ones(len(env.terms)), task_terms.mask(env))
    assert steps.terminated.sum() > 4 and (at_goal == (steps.terminated & is_goal)).all()
