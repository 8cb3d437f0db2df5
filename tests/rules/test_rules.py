"""Each optional rule alone, against values worked out by hand."""

from collections import namedtuple
from dataclasses import replace
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from purejaxgdpo.core import rewards
from purejaxgdpo.core.budget import Clock
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.returns import Estimates
from purejaxgdpo.rules import limit_rewards, multipliers, silence, term_scalings, weightings

ABC = replace(rewards.partition(("a", "b", "c"), {}), term_weights=jnp.ones(3))
EMPTY, HIT = [0, 0, 0, 0], [0, 0, 10, 0]


Flags = namedtuple("Flags", "heard sets_scale speaking")


def results(rule, size, *calls):
    """What the rule gives for each call's inputs in turn."""
    state, given = rule.init(size), []
    for inputs in calls:
        result, state = rule.update(state, *inputs)
        given.append(result)
    return given


def hearings(batches, ends=False, patience=3, mute=True):
    """As texts such as "x..x", for one group."""
    steps = SimpleNamespace(terminated=jnp.array([0, 0, 0, ends], bool), valid=jnp.ones(4, bool))
    heard = [silence.start(1)]
    for batch in batches:
        heard.append(silence.Listener(patience, mute).hear(heard[-1], jnp.array(batch, jnp.float32)[:, None], steps))
    return Flags(*("".join(".x"[int(getattr(x, name)[0])] for x in heard[1:]) for name in Flags._fields))


def test_a_group_is_silent_until_heard_and_again_on_the_third_quiet_update():
    assert hearings([EMPTY, HIT, EMPTY, EMPTY, EMPTY, HIT]) == (".x...x", ".x...x", ".xxx.x")


def test_a_constant_is_heard_if_it_is_not_zero_and_episodes_end_or_its_level_moves():
    assert hearings([[2] * 4] * 2, ends=True).heard == "xx"
    assert hearings([EMPTY] * 2, ends=True).heard == ".."
    assert hearings([[2] * 4, [2] * 4, [3] * 4, EMPTY]).heard == "..x."
    assert hearings([[-1, -1, 99, -1], [-1] * 4]).heard == "x."  # A cost a step with no goal is as empty as 0.


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e9])
def test_silences_threshold_is_a_millionth_of_the_rewards_own_size(size):
    wobbles = [[size * (1 + sign * share) for sign in (-1, 1, -1, 1)] for share in (5e-7, 2e-6)]
    assert [hearings([batch]).heard for batch in wobbles] == [".", "x"]


@pytest.mark.parametrize(
    ("level", "is_task", "speaking"), [(-1, [1, 1], [1, 0]), (1, [1, 1], [0, 0]), (1, [1, 0], [1, 0])]
)
def test_a_silent_task_speaks_unless_it_is_a_bonus_with_nothing_else_to_learn(level, is_task, speaking):
    steps = SimpleNamespace(terminated=jnp.zeros(2, bool), valid=jnp.ones(2, bool))
    hearing = silence.Listener().hear(silence.start(2), jnp.float32([[level, 0]] * 2), steps, np.array(is_task, bool))
    np.testing.assert_array_equal(hearing.speaking, speaking)


def test_an_unmuted_group_always_speaks_and_sets_its_scale():
    assert hearings([EMPTY, HIT, EMPTY], patience=1, mute=False) == (".x.", "xxx", "xxx")


@pytest.mark.parametrize(("ratio", "expected"), [(3.0, [0, 1, 0, 1, 0, 0]), (None, [0] * 6)])
def test_drift_needs_the_ratio_either_way_a_heard_batch_and_a_past(ratio, expected):
    running = Moments(jnp.zeros(6), jnp.full(6, 4.0), jnp.array([1.0, 1, 1, 1, 1, 0]))
    batch = Moments(jnp.zeros(6), jnp.array([5.9, 6.1, 0.68, 0.66, 0.01, 99]) ** 2, jnp.ones(6))
    listener, hearing = silence.Listener(drift_ratio=ratio), silence.start(6)._replace(heard=jnp.arange(6) != 4)
    np.testing.assert_array_equal(listener.with_drift(hearing, running, batch, jnp.array(False)).stale, expected)
    assert not listener.with_drift(hearing, running, batch, warming_up=jnp.array(True)).stale.any()


@pytest.mark.parametrize(
    ("rule", "first", "second"),
    [(term_scalings.z_score, [-1, 1], np.array([1, 3]) / np.sqrt(5)), (term_scalings.min_max, [0, 1], [2 / 3, 1])],
)
def test_term_scalings_remember_every_batch_and_leave_a_constant_at_zero(rule, first, second):
    calls = [(jnp.array([[low, 7.0], [low + 2, 7], [99, 99]]), jnp.array([True, True, False])) for low in (1, 5)]
    scaled = np.array(results(rule(), 2, *calls))[:, :2]
    np.testing.assert_allclose(scaled[..., 0], [first, second], atol=1e-5)
    assert not scaled[..., 1].any()


def evidence(speaking=(1, 1, 1), fresh=0, strength=1, episode_return=0, progress=0.5, scale=1, pays=1, pace=1.0):
    """Of a batch of one step, in which each normalised advantage has a deviation of 1."""
    speaking, fresh, pays, strength, sums, scale = jnp.broadcast_arrays(
        *(jnp.array(x, bool) for x in (speaking, fresh, pays)), *map(jnp.float32, (strength, episode_return, scale))
    )
    totals = jnp.append(jnp.nan_to_num(sums), 0)[None]
    steps = SimpleNamespace(valid=jnp.ones(1, bool), finished=~jnp.isnan(sums[:1]), totals=totals)
    estimates = Estimates(None, None, Moments(0, scale**2, 1), None)
    hearing = silence.start(len(scale))._replace(speaking=speaking, pays=pays)
    clock = Clock(jnp.float32(progress), jnp.float32(progress), pace)
    return weightings.Evidence(None, steps, clock, estimates, hearing, None, strength[None], None, scale, fresh)


def test_adaptive_weights_follow_the_moving_average_of_strength():
    base, gap = jnp.array([1.0, 1.0, 0.0]), 0.5 * np.log(3)
    weights = results(
        weightings.adaptive(temperature=0.5, decay=0.5),
        3,
        (base, evidence((1, 1, 0), strength=(0.8, 0.8 - gap, 0))),
        (base, evidence((1, 1, 0), strength=(0.8, 0.8 + gap / 2, 0))),  # With weight 1 against ½, it evens that out.
        (base, evidence((1, 1, 0), fresh=(0, 1, 0), strength=(0.8, 0.8 + gap, 0))),
    )
    np.testing.assert_allclose(weights, [[0.5, 1.5, 0], [1, 1, 0], [1.5, 0.5, 0]], rtol=1e-5)


@given(st.lists(st.floats(0, 10, width=32).map(lambda x: round(x, 3)), min_size=6, max_size=6))
def test_adaptive_weights_keep_their_sum(numbers):
    base = jnp.array(numbers[:3])
    (weights,) = results(weightings.adaptive(0.5, 0.9), 3, (base, evidence(strength=numbers[3:])))
    assert float(weights.sum()) == pytest.approx(sum(numbers[:3]), 1e-5) and (weights >= 0).all()


@pytest.mark.parametrize(
    ("seen", "multiplier"),
    [
        ({"episode_return": (0, -8, 0)}, 0.3 + 0.5 * 6 / 8),
        ({"episode_return": (0, -1.5, 0)}, 0.3 - 0.5 * 0.5 / 2),
        ({"episode_return": (0, 2, 0)}, 0.0),
        ({"episode_return": (np.nan,) * 3}, 0.3),
        ({"episode_return": (0, -8, 0), "progress": -0.1}, 0.3),
    ],
)
def test_the_dual_step_is_the_rate_times_the_relative_shortfall(seen, multiplier):
    rule = weightings.constrained(ABC, "a", {"a": 9.0, "b": 0.3, "c": 2.0}, {"b": -2.0}, rate=0.5)
    weights, state = rule.update(rule.init(3), jnp.ones(3), evidence(speaking=(1, 1, 0), **seen))
    np.testing.assert_allclose(state.multipliers[1:], [multiplier, 2], rtol=1e-6)
    np.testing.assert_allclose(weights, np.array([1, multiplier, 0]) / (3 + multiplier), rtol=1e-6)


def ratios(*batches, weights=None):
    """Each batch is (scales, which groups pay, progress)."""
    calls = []
    for scales, pays, progress in batches:
        seen = evidence(1, progress=progress, scale=scales, pays=pays)
        calls.append((jnp.array(weights or [1.0] * len(scales)), seen))
    return results(weightings.own_ratios(), len(batches[0][0]), *calls)


@pytest.mark.parametrize(
    ("scales", "pays", "progress", "shares"),
    [
        ([4, 2, 1], [1, 0, 0], 0.5, [1, 0.5, 0.25]),  # From the middle on, the reward's own ratios.
        ([4, 2, 1], [1, 0, 0], 0.0, [1, 0.2 * 2 / 3, 0.2 / 3]),
        ([4, 2, 1], [1, 0, 0], 0.25, [1, (0.5 + 0.4 / 3) / 2, (0.25 + 0.2 / 3) / 2]),
        ([4, 0.6, 0], [1, 0, 0], 0.0, [1, 0.15, 0]),  # Costs below the cap, and a silent group, are left alone.
        ([4, 2, 1], [0, 0, 0], 0.0, [1, 0.5, 0.25]),  # Costs wait for nothing where nothing pays.
        ([1, 1e-4, 0.05], [1, 1, 1], 1.0, [1, 0.1, 0.1]),
        ([1, 1e-4, 1e-4, 1e-4, 0.08], [1] * 5, 1.0, [1, 0.05, 0.05, 0.05, 0.08]),
    ],
)
def test_own_ratios_by_hand(scales, pays, progress, shares):
    (weights,) = ratios((scales, pays, progress))
    np.testing.assert_allclose(weights, np.array(shares) / np.linalg.norm(shares), rtol=1e-5)


@pytest.mark.parametrize(("heard", "pays", "weight"), [(True, 1, 10), (False, 0, 10), (False, 1, 1)])
def test_the_error_of_a_solved_tasks_critic_is_not_enlarged(heard, pays, weight):
    seen = evidence([1], pays=pays)._replace(scale=jnp.full(1, 10.0))  # Its deviation has fallen to a tenth.
    seen = seen._replace(hearing=seen.hearing._replace(heard=jnp.array([heard])))
    np.testing.assert_allclose(results(weightings.own_ratios(), 1, (jnp.ones(1), seen)), [[weight]], rtol=1e-5)


def test_own_ratios_remembers_who_paid_and_gives_nothing_where_all_are_silent():
    weights = ratios(([3, 4], [1, 1], 0.0), ([3, 4], [1, 0], 0.0), ([0, 0], [0, 0], 0.0))
    np.testing.assert_allclose(weights, [[0.6, 0.8], [0.6, 0.8], [0, 0]], rtol=1e-5)


@given(
    st.lists(st.tuples(st.floats(-6, 6), st.booleans()), min_size=4, max_size=4), st.floats(-0.1, 1), st.floats(-6, 6)
)
def test_own_ratios_hears_every_group_and_ignores_the_rewards_unit(groups, progress, decades):
    scales, pays = 10 ** np.array([size for size, _ in groups]), [pays for _, pays in groups]
    plain, rescaled = (ratios((factor * scales, pays, progress))[0] for factor in (1, 10**decades))
    assert float(jnp.linalg.norm(plain)) == pytest.approx(1, 1e-5) and (plain > 1e-4).all()
    if not np.isclose(scales / scales.max(), 0.1, rtol=1e-4).any():  # There, rounding decides who shares the floor.
        np.testing.assert_allclose(rescaled, plain, rtol=1e-4)


def multipliers_of(bounds, *batches, pace=0.01):
    """Beside one group of weight 2. Each batch is (each quantity's mean, their deviation, progress).

    A limit's gradient is four times as long as the group's, so its weight is a quarter of its multiplier.
    """
    limits = [limit_rewards.Limit(side, name, "per_step/", bound, i) for i, (side, name, bound) in enumerate(bounds)]
    heads, calls = len(limits) + 1, []
    gram = jnp.diag(jnp.full(heads, 16.0).at[0].set(1))
    for means, deviation, progress in batches:
        steps = SimpleNamespace(
            rewards=jnp.array(means) + jnp.array([[-deviation], [deviation]]), valid=jnp.ones(2, bool)
        )
        seen = evidence([1] * heads, progress=progress, pace=pace)._replace(steps=steps, gram=gram)
        calls.append((jnp.full(heads, 2.0), seen))
    weights = np.array(results(multipliers.holding(limits, weightings.fixed()), heads, *calls))
    np.testing.assert_allclose(np.linalg.norm(weights, axis=1), 2, rtol=1e-5)
    return 4 * weights[:, 1:] / weights[:, :1]


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize(
    ("side", "bound", "mean", "deviation", "error"),
    [
        ("at_most", 20, 25, 40, 0.25 + 0.1),
        ("at_least", 20, 15, 10, 0.5 + 0.1),  # The unit is at most a deviation,
        ("at_most", 0, 0.5, 10, 0.5 + 0.1),  # and at least a tenth of one.
        ("at_least", -2, -90, 10, 1),
        ("at_most", 20, 17, 40, 0),
    ],
)
def test_a_multipliers_first_step_by_hand(unit, side, bound, mean, deviation, error):
    (found,) = multipliers_of([(side, "x", unit * bound)], ([unit * mean], unit * deviation, 0.9))
    integral = 0.3 * 0.2 * error
    np.testing.assert_allclose(found, integral + 0.5 * (integral + 0.2) * error, rtol=1e-4)


def test_a_limit_lets_a_shortfall_be_that_closes_fast_enough_by_itself():
    def last_multiplier(level):
        return multipliers_of([("at_most", "x", 1)], *[([level(i)], 1, i / 1000) for i in range(100)], pace=1e-3)[-1, 0]

    assert last_multiplier(lambda i: 10 - 0.03 * i) == 0 and last_multiplier(lambda i: 7) > 0.3


def test_multipliers_start_gently_end_above_the_task_and_do_not_wind_up():
    bounds = [("at_most", "x", 1), ("at_most", "y", 1)]
    broken = [([9, 9], 1, progress) for progress in (-0.1, 0.0, *[1.0] * 60)]
    found = multipliers_of(bounds, *broken, *[([-9, -9], 1, 1.0)] * 14)
    np.testing.assert_allclose(found.sum(axis=1)[[0, 1, 61, -1]], [0, 0.2, 20, 0], atol=1e-4)


def test_two_bounds_that_meet_do_not_push_against_each_other():
    assert not multipliers_of([("at_least", "x", 1), ("at_most", "x", 1)], ([1, 1], 1, 1.0)).any()
