"""Silent groups, the weightings and the limits' multipliers, against values worked out by hand."""

import dataclasses
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import probes
import pytest
from hypothesis import given
from hypothesis import strategies as st

from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.core import gradients, lagrangian, moments, rewards
from purejaxgdpo.core.budget import Clock
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.returns import Estimates

EMPTY, HIT = [0, 0, 0, 0], [0, 0, 10, 0]


def state_of(heads):
    """With no networks."""
    state = gdpo.State(**dict.fromkeys(field.name for field in dataclasses.fields(gdpo.State)))
    nothing = jnp.zeros(heads, jnp.int32)
    return state.replace(
        signal_lasts=nothing,
        has_paid=nothing == 0,
        worst_rewards=jnp.full(heads, jnp.inf),
        best_rewards=jnp.zeros(heads),
        strengths=moments.empty(heads),
    )


def clock_at(progress, pace=1.0):
    return Clock(jnp.float32(progress), jnp.float32(progress), pace)


def activities(batches, ends=False, **settings):
    """Whether one group has a signal, and whether it is active, as texts such as "x..x"."""
    config, state, found = gdpo.Config(**{"silence_updates": 3} | settings), state_of(1), []
    steps = SimpleNamespace(terminated=jnp.array([0, 0, 0, ends], bool), valid=jnp.ones(4, bool))
    for batch in batches:
        stats = moments.measure(jnp.float32(batch)[:, None], steps.valid)
        state, activity = gdpo.active_groups(config, rewards.partition("a", {}), state, stats, steps)
        found.append(activity)
    return tuple("".join(".x"[int(x[0])] for x in flags) for flags in zip(*found, strict=True))


def test_a_group_is_silent_until_its_first_signal_and_again_on_the_third_update_without_one():
    assert activities([EMPTY, HIT, EMPTY, EMPTY, EMPTY, HIT]) == (".x...x", ".xxx.x")


def test_a_constant_has_a_signal_if_it_is_not_zero_and_episodes_end():
    assert activities([[2] * 4, EMPTY], ends=True)[0] == "x."
    assert activities([[-1, -1, 99, -1], [-1] * 4])[0] == "x."  # A cost a step with no goal is as empty as 0.


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e9])
def test_silences_threshold_is_a_millionth_of_the_rewards_own_size(size):
    wobbles = [[size * (1 + sign * share) for sign in (-1, 1, -1, 1)] for share in (5e-7, 2e-6)]
    assert [activities([batch])[0] for batch in wobbles] == [".", "x"]


def test_a_silent_task_explores_by_a_constant_cost_but_not_by_a_bonus():
    assert [activities([[level] * 4])[1] for level in (-1, 0, 1)] == ["x", ".", "."]


def test_an_unmuted_group_is_always_active():
    assert activities([EMPTY, HIT, EMPTY], silence_updates=1, mute_silent_groups=False) == ("xxx", "xxx")


@pytest.mark.parametrize(("ratio", "expected"), [(3.0, [0, 1, 0, 1, 0, 0]), (None, [0] * 6)])
def test_drift_needs_the_ratio_either_way_a_signal_and_a_past(ratio, expected):
    state = state_of(6).replace(
        advantage_stats=Moments(jnp.zeros(6), jnp.full(6, 4.0), jnp.array([1.0, 1, 1, 1, 1, 0]))
    )
    batch = Moments(jnp.zeros(6), jnp.array([5.9, 6.1, 0.68, 0.66, 0.01, 99]) ** 2, jnp.ones(6))
    given = (
        gdpo.Config(drift_ratio=ratio),
        state,
        Estimates(None, None, batch, None),
        gdpo.Activity(jnp.arange(6) != 4, None),
    )
    np.testing.assert_array_equal(gdpo.drifted_groups(*given, clock_at(0.5)), expected)
    assert not gdpo.drifted_groups(*given, clock_at(-0.1)).any()


def weigh(config, names, state, steps=None, progress=0.5, pull=1.0, active=1, signal=1, fresh=0, **of_advantages):
    """`group_weights`, for a batch in which each normalised advantage by default has a deviation of 1."""
    groups = rewards.partition(names, {})
    groups = groups.with_task(np.isin(list(names), config.task)) if config.task else groups
    groups = dataclasses.replace(groups, term_weights=jnp.ones(len(names)))
    active, signal, fresh = (jnp.broadcast_to(jnp.array(x, bool), len(names)) for x in (active, signal, fresh))
    sizes = {"scale": 1, "deviation": 1, "strength": 1} | of_advantages
    sizes = {name: jnp.broadcast_to(jnp.float32(x), len(names)) for name, x in sizes.items()}
    advantages, activity = gdpo.Advantages(None, None, is_fresh=fresh, **sizes), gdpo.Activity(signal, active)
    env = probes.Counter(limit=100)
    return gdpo.group_weights(config, env, groups, state, steps, advantages, activity, pull, clock_at(progress))


def test_adaptive_weights_follow_the_moving_average_of_strength():
    config, gap = gdpo.Config(weighting="adaptive", temperature=0.5, ema_decay=0.5), 0.5 * np.log(3)
    state, found = state_of(3), []
    # The second batch, with weight 1 against ½, evens the first one out.
    for change, fresh in ((-gap, 0), (gap / 2, 0), (gap, (0, 1, 0))):
        state, weights = weigh(config, "abc", state, active=(1, 1, 0), fresh=fresh, strength=(0.8, 0.8 + change, 0))
        found.append(weights)
    np.testing.assert_allclose(found, [[0.5, 1.5, 0], [1, 1, 0], [1.5, 0.5, 0]], rtol=1e-5)


@given(st.lists(st.floats(0, 10, width=32).map(lambda x: round(x, 3)), min_size=6, max_size=6))
def test_adaptive_weights_keep_their_sum(numbers):
    config = gdpo.Config(weighting="adaptive", group_weights=dict(zip("abc", numbers, strict=False)))
    _, weights = weigh(config, "abc", state_of(3), strength=numbers[3:])
    assert float(weights.sum()) == pytest.approx(sum(numbers[:3]), 1e-5) and (weights >= 0).all()


@pytest.mark.parametrize(
    ("achieved", "ending", "progress", "multiplier"),
    [
        (-8, "limit", 0.5, 0.3 + 0.5 * 6 / 8),
        (-1.5, "limit", 0.5, 0.3 - 0.5 * 0.5 / 2),
        (-1.5, "fall", 0.5, 0.3 + 0.5 * 4 / 6),  # After a quarter of the episode, so it counts as −6.
        (2, "fall", 0.5, 0.0),
        (-8, "none", 0.5, 0.3),
        (-8, "limit", -0.1, 0.3),
    ],
)
def test_the_dual_step_is_the_rate_times_the_relative_shortfall(achieved, ending, progress, multiplier):
    config = gdpo.Config(weighting="constrained", primary="a", bounds={"b": -2.0}, dual_rate=0.5)
    ended = {"finished": jnp.array([ending != "none"]), "fell": jnp.array([ending == "fall"])}
    steps = SimpleNamespace(totals=jnp.float32([[0, achieved, 0, 0]]), length=jnp.array([25]), **ended)
    state = state_of(3).replace(multipliers=jnp.array([9.0, 0.3, 2.0]))
    state, weights = weigh(config, "abc", state, steps, progress, active=(1, 1, 0))
    np.testing.assert_allclose(state.multipliers[1:], [multiplier, 2], rtol=1e-6)
    np.testing.assert_allclose(weights, np.array([1, multiplier, 0]) / (3 + multiplier), rtol=1e-6)


def ratios(scales, pays, progress, **more):
    state = state_of(len(scales)).replace(has_paid=jnp.array(pays, bool))
    return weigh(gdpo.Config(), "abcde"[: len(scales)], state, progress=progress, scale=scales, **more)[1]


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
    weights = ratios(scales, pays, progress)
    np.testing.assert_allclose(weights, np.array(shares) / np.linalg.norm(shares), rtol=1e-5)


@pytest.mark.parametrize(("signal", "pays", "weight"), [(True, 1, 10), (False, 0, 10), (False, 1, 1)])
def test_the_error_of_a_solved_tasks_critic_is_not_enlarged(signal, pays, weight):
    np.testing.assert_allclose(ratios([10], [pays], 0.5, signal=signal, deviation=0.1), [weight], rtol=1e-5)


def test_own_ratios_give_nothing_where_all_are_silent():
    assert not ratios([0, 0], [0, 0], 0.0).any()


@given(
    st.lists(st.tuples(st.floats(-6, 6), st.booleans()), min_size=4, max_size=4), st.floats(-0.1, 1), st.floats(-6, 6)
)
def test_own_ratios_hears_every_group_and_ignores_the_rewards_unit(groups, progress, decades):
    scales, pays = 10 ** np.array([size for size, _ in groups]), [pays for _, pays in groups]
    plain, rescaled = (ratios(factor * scales, pays, progress) for factor in (1, 10**decades))
    assert float(jnp.linalg.norm(plain)) == pytest.approx(1, 1e-5) and (plain > 1e-4).all()
    if not np.isclose(scales / scales.max(), 0.1, rtol=1e-4).any():  # There, rounding decides who shares the floor.
        np.testing.assert_allclose(rescaled, plain, rtol=1e-4)


def multipliers_of(bounds, *batches, pace=0.01):
    """Beside one group of weight 2. Each batch is (each quantity's mean, their deviation, progress).

    A limit's gradient is four times as long as the group's, so its weight is a quarter of its multiplier.
    """
    limits = tuple(lagrangian.Limit(side, name, "per_step/", x, i) for i, (side, name, x) in enumerate(bounds))
    groups, heads, found = rewards.partition("a", {}).with_limits(limits), len(limits) + 1, []
    gram = gradients.Gram(jnp.diag(jnp.full(heads, 16.0).at[0].set(1)), jnp.ones(heads), jnp.ones(heads))
    state = state_of(heads).replace(gram=gram, limit_controller=lagrangian.start(len(limits)))
    advantages, before = SimpleNamespace(deviation=jnp.ones(heads)), 2 * jnp.eye(heads)[0]
    for means, deviation, progress in batches:
        values = jnp.array(means) + jnp.array([[-deviation], [deviation]])
        steps = SimpleNamespace(rewards=values, valid=jnp.ones(2, bool))
        state, weights = gdpo.add_limit_weights(groups, state, steps, advantages, before, clock_at(progress, pace))
        found.append(weights)
    weights = np.array(found)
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
