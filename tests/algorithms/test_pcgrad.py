"""The fork in experiments/ that projects out the conflict between the groups' gradients."""

import jax.numpy as jnp
import numpy as np
import probes
import pytest
from helpers import ROOT, flat, train, train_each

from purejaxgdpo import user_code
from purejaxgdpo.algorithms import gdpo

pcgrad = user_code.original(ROOT / "experiments" / "pcgrad.py").module()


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
