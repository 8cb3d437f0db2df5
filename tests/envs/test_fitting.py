"""Which logged scalars become terms, and with what factors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax import envs as brax_envs
from helpers import play
from hypothesis import given, settings
from hypothesis import strategies as st

from purejaxgdpo import InputError
from purejaxgdpo.core import rewards
from purejaxgdpo.envs import briefing, options
from purejaxgdpo.envs.probe import adoption, reading, terms

pytestmark = pytest.mark.filterwarnings("ignore:.*(residual|one term)")


class Logging(brax_envs.Env):
    """Pays and logs whatever `pays(a, b, c)` gives for its three actions."""

    action_size, observation_size, backend, episode_length = 3, 1, "none", 20

    def __init__(self, pays):
        self.pays = pays

    def reset(self, rng):
        zero = jnp.zeros(())
        return brax_envs.State(None, zero[None], zero, zero, dict.fromkeys(self.pays(zero, zero, zero)[1], zero), {})

    def step(self, state, action):
        reward, logged = self.pays(*action)
        return state.replace(reward=reward, metrics=logged)


def adopted(pays, **typed):
    chosen = options.resolve({"kernel": False, **typed}, options.Maker({}, None))
    return adoption.adopt(Logging(pays), chosen, "env.py", None)


def factors(env):
    return dict(reading.layer_of(env).reading.factors)


def opaque(*parts):
    """Their sum, in a form that only data can see through."""
    return jax.lax.scan(lambda total, part: (total + part, None), 0.0, jnp.stack([*parts, 0.0]))[0]


def plain(*parts):
    return sum(parts)


def assert_terms_sum_to_the_reward(env):
    steps = play(env, 20, 4)
    np.testing.assert_allclose(steps.totals[..., :-1].sum(axis=-1), steps.totals[..., -1], rtol=1e-4, atol=1e-4)


FACTOR = st.builds(lambda sign, power: sign * 10**power, st.sampled_from([-1, 1]), st.floats(-2, 1))


@pytest.mark.parametrize("total", [plain, opaque])
@settings(max_examples=8)
@given(x=FACTOR, y=FACTOR)
def test_factors_are_recovered_and_a_log_outside_the_sum_is_a_metric(total, x, y):
    def pays(a, b, c):
        logged = {"reward_one": jnp.sin(a), "reward_two": b**2, "reward_shown": a + c, "height": c}
        return total(x * logged["reward_one"], y * logged["reward_two"]), logged

    env = adopted(pays)
    assert factors(env) == pytest.approx({"reward_one": x, "reward_two": y}, rel=1e-3)
    assert env.terms == ("one", "two", *["residual"] * (total is opaque)) and env.metric_names == (
        "height",
        "reward_shown",
    )


@pytest.mark.parametrize(
    "pays",
    [
        lambda a, b, c: (a, {"reward_fuel": -a}),
        lambda a, b, c: (a, {"reward_fuel": b, "reward_noise": c}),
        lambda a, b, c: ((2 + a) * (2 + b), {"reward/x": 2 + a, "reward/y": 2 + b}),
        lambda a, b, c: ((a + b) * jnp.exp(0.2 * c), {"reward/x": a, "reward/y": b, "reward/z": c}),
        lambda a, b, c: (jnp.tanh(a + b), {"reward/x": a, "reward/y": b}),
    ],
    ids=["only logged", "unrelated", "product", "sum times a factor", "squashed"],
)
def test_logs_that_do_not_add_up_leave_the_reward_whole(pays):
    env = adopted(pays)
    assert env.terms == ("reward",) and set(env.metric_names) == set(pays(0.0, 0.0, 0.0)[1])
    assert_terms_sum_to_the_reward(env)


@pytest.mark.parametrize("total", [plain, opaque])
def test_a_clips_remainder_is_in_the_sum_and_in_no_group(total):
    env = adopted(lambda a, b, c: (jnp.clip(0.02 * total(a, b), 0, 1e4), {"reward/x": a, "reward/y": b}))
    assert factors(env) == pytest.approx({"reward/x": 0.02, "reward/y": 0.02}, rel=1e-4)
    assert env.remainder_term == (
        "residual" if total is plain else "clipped"
    ) and "what the clip adds" in briefing.table(env)
    assert rewards.partition(env.terms, {}, env.remainder_term).names[-2:] == ("x", "y")
    assert not rewards.partition(env.terms, {"all": ["x", "y"]}, env.remainder_term).membership[2].any()
    assert_terms_sum_to_the_reward(env)


def test_a_bonus_that_is_never_earned_in_the_trial_keeps_its_own_factor():
    def pays(a, b, c):
        success = a > 2
        return 0.05 * (a + b) + 100 * success, {"reward/x": a, "reward/y": b, "reward/success": success.astype(float)}

    assert factors(adopted(pays)) == pytest.approx({"reward/success": 100, "reward/x": 0.05, "reward/y": 0.05})


@pytest.mark.parametrize("total", [plain, opaque])
def test_a_rare_part_that_is_not_logged_bends_no_factor(total):
    env = adopted(lambda a, b, c: (total(a, b, 10.0 * (c > 0.9)), {"reward/x": a, "reward/y": b}))
    assert factors(env) == pytest.approx({"reward/x": 1, "reward/y": 1}, rel=1e-4)
    assert env.terms[-1] == "residual" and env.remainder_term is None
    assert set(np.unique(np.round(play(env, 20, 8).rewards[..., -1], 3))) == {0, 10}


def test_a_clip_and_a_part_that_is_not_logged_are_kept_apart():
    env = adopted(lambda a, b, c: (jnp.maximum(a + b, 0) + c**2, {"reward/x": a, "reward/y": b}))
    x, y, clipped, residual = np.moveaxis(play(env, 20, 4).rewards, -1, 0)
    assert env.terms == ("x", "y", "clipped", "residual") and env.remainder_term == "clipped"
    np.testing.assert_allclose(clipped, np.maximum(0, -x - y), atol=1e-6)
    assert residual.min() >= -1e-6 and residual.max() > 0.5


@pytest.mark.parametrize("total", [plain, opaque])
def test_logs_with_no_prefix_are_terms_too_but_a_logged_total_is_none(total):
    def pays(a, b, c):
        speed, effort = jnp.sin(a), b**2
        reward = total(4 * speed, -0.1 * effort)
        return reward, {"speed": speed, "effort": effort, "total": reward, "height": c}

    env = adopted(pays)
    assert factors(env) == pytest.approx({"effort": -0.1, "speed": 4}, rel=1e-4)
    assert env.metric_names == ("height", "total")


def test_the_user_can_name_the_terms_with_or_without_factors_or_none():
    def pays(a, b, c):
        return 2 * a + b + c, {"reward_x": a, "reward_y": b, "z": c}

    assert adopted(pays, terms="none").terms == ("reward",)
    some = adopted(pays, terms=["x", "z"])
    assert factors(some) == {"reward_x": 2, "z": 1} and some.terms == ("x", "z", "residual")
    assert some.metric_names == ("reward_y",)
    given = adopted(pays, terms={"x": 2, "y": 1, "z": 0.5})
    assert factors(given)["z"] == 0.5 and given.terms[-1] == "residual"
    assert_terms_sum_to_the_reward(given)
    with pytest.raises(InputError, match="Did you mean 'reward_x'"):
        adopted(pays, terms="rewad_x")


def test_named_factors_of_a_product_leave_a_remainder_that_is_no_objective():
    env = adopted(lambda a, b, c: ((2 + a) * (2 + b), {"reward/x": 2 + a, "reward/y": 2 + b}), terms=["x", "y"])
    assert env.terms == ("x", "y", "residual") and env.remainder_term == "residual"
    assert_terms_sum_to_the_reward(env)


def test_settings_may_name_a_residual_that_the_terms_do_not_need():
    assert rewards.partition(["x"], {"task": ["x", "residual"]}).membership.tolist() == [[True]]
    assert rewards.term_weights({"x": 2.0}, {"residual": 0.0}).tolist() == [2]


def test_a_bonus_that_is_computed_twice_and_never_earned_in_the_trial_is_a_term():
    def parts(a, b):
        return {"reward/effort": -jnp.sum(jnp.array([1.0, 2.0]) * a**2), "reward/goal": jnp.where(b == 1, 6.0, 0.0)}

    env = adopted(lambda a, b, c: (0.5 * parts(a, b)["reward/effort"] + 50 * parts(a, b)["reward/goal"], parts(a, b)))
    assert factors(env) == {"reward/effort": 0.5, "reward/goal": 50} and env.terms == ("effort", "goal")


def test_what_a_fit_has_missed_is_trained_on_and_named_when_it_shows():
    env = adopted(lambda a, b, c: (opaque(a, 0.123456 * b, 9.0 * (c == 1)), {"reward/x": a, "reward/y": b}))
    assert "residual" in rewards.partition(env.terms, {}, env.remainder_term).names
    assert not play(env, 20, 8).rewards[..., -1].any()
    assert play(env, 1, actions=jnp.ones((1, 1, 3))).rewards[0, 0, -1] == pytest.approx(9, rel=1e-4)
    with pytest.warns(UserWarning, match="trained on as 'residual'"):
        terms.report_missed(env, {"rewards/residual": np.array([np.nan, 0.0, 9.0])})


@pytest.mark.parametrize("name", ["residual", "clipped"])
def test_a_users_term_may_have_a_name_of_ours(name):
    env = adopted(lambda a, b, c: (jnp.clip(a - b**2, -1, 1) + c, {"reward/x": a, f"reward/{name}": -(b**2)}))
    paid = play(env, 1, actions=jnp.array([[[-1.0, 0.5, 0.75]]])).rewards.ravel().tolist()
    ours = {"residual": {"clipped": 0.25, "residual_": 0.75}, "clipped": {"clipped_": 0.25, "residual": 0.75}}[name]
    assert dict(zip(env.terms, paid, strict=True)) == {"x": -1, name: -0.25, **ours}
    assert name in rewards.partition(env.terms, {}, env.remainder_term).names
    with pytest.raises(InputError, match=f"No group holds the term '{name}'"):
        rewards.partition(env.terms, {"task": ["x"]}, env.remainder_term)
