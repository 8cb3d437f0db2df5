import warnings

import numpy as np
import pytest
from helpers import ROOT, play

from purejaxgdpo import InputError, envs

FILE = ROOT / "tests" / "user_envs.py"
KINDS = ["NewWalk", "OldWalk", "Slider"]


@pytest.mark.parametrize("kind", KINDS)
def test_terms_limit_and_reset(kind):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*residual")
        env = envs.make(f"{FILE}:{kind}", max_steps=3)
    steps = play(env, 4)
    assert set(env.terms) == {"speed", "effort"}
    np.testing.assert_array_equal(steps.rewards[:, 0, env.terms.index("speed")], [2, 4, 6, 2])
    np.testing.assert_array_equal(steps.next_observation.ravel(), [1, 2, 3, 1])  # Slider keeps this count in `info`.
    assert steps.truncated[2] and not steps.terminated.any()


@pytest.mark.parametrize("kind", KINDS)
def test_a_fall_at_the_limit_is_a_fall(kind):
    steps = play(envs.make(f"{FILE}:{kind}", max_steps=3, falls_at=3), 3)
    assert steps.terminated[2] and not steps.truncated.any()


@pytest.mark.parametrize("kind", ["NewWalk", "Slider"])
def test_what_the_terms_miss_becomes_the_residual(kind):
    with pytest.warns(UserWarning, match="residual"):
        env = envs.make(f"{FILE}:{kind}", bonus=0.5)
    assert env.terms[-1] == "residual"
    np.testing.assert_array_equal(play(env, 2).rewards[:, 0, -1], [0.5, 0.5])


def test_rounding_is_no_residual_and_no_terms_means_one():
    assert "residual" not in envs.make(f"{FILE}:NewWalk", bonus=1e-5).terms
    assert envs.make(f"{FILE}:NewWalk", terms="false").terms == ("reward",)


def test_braxs_training_wrappers_are_taken_off_and_obeyed():
    steps = play(envs.make(f"{FILE}:created"), 3)
    np.testing.assert_array_equal(steps.next_observation.ravel(), [2, 4, 6])  # Brax's reset keeps `info`.
    assert steps.truncated[1] and not steps.terminated.any()


def test_gymnax_wrappers_are_kept_with_the_last_observation():
    env = envs.make(f"{FILE}:wrapped")
    steps = play(env, 9)
    assert env.observation_shapes.shape == (50,)
    assert steps.terminated[8] and not steps.next_observation[8, 0, :45].any()  # The ball is in the bottom row.


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (f"{FILE}:nothing", {}, "NoneType is no environment"),
        (f"{FILE}:crashes", {}, r"line \d+.*ZeroDivisionError"),
        (f"{FILE}:Slidr", {}, "Did you mean 'Slider'"),
        (f"{FILE}:Slider", {"bonos": 1}, "Did you mean 'bonus'"),
        (str(FILE), {}, "Name the function"),
        ("absent.py:make", {}, "no file"),
    ],
)
def test_wrong_files_get_a_message(name, options, message):
    with pytest.raises(InputError, match=message):
        envs.make(name, **options)
