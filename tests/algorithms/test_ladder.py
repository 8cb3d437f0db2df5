"""REINFORCE and A2C."""

import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from helpers import flat, play

from purejaxgdpo.algorithms import a2c, reinforce
from purejaxgdpo.core.minibatches import Samples

ENV, GAMMA = probes.TinyMDP(), 0.8
ACTOR = {"params": {"output": {"kernel": jnp.array([[0.3, -0.2], [-0.5, 0.4]]), "bias": jnp.zeros(2)}}}


def exact_return(actor):
    """By dynamic programming."""
    output = actor["params"]["output"]
    policy, values = jax.nn.softmax(output["kernel"] + output["bias"]), jnp.zeros(2)
    for _ in range(ENV.max_steps):
        values = jnp.sum(policy * (jnp.array(ENV.REWARDS) + GAMMA * values), axis=1)
    return values[0]


def estimates(estimator, count=40_000):
    """One gradient estimate from each of many episodes, once the baseline has been fitted."""
    settings = {"gamma": GAMMA, "hidden_sizes": (), "normalize_observations": False, "exact_discounting": True}
    config = reinforce.Config(estimator=estimator, learning_rate=0.02, **settings)

    def fit(state, i):
        return reinforce.update(config, ENV, state, jax.random.key(i), i)[0].replace(actor=ACTOR), None

    def one_episode(state, key):
        steps = reinforce.roll_out(config.replace(num_envs=1), ENV, state, key)
        weight = reinforce.score_weights(
            config, ENV, state, steps.observation, reinforce.rewards_to_go(config, ENV, steps)
        )
        grads = jax.grad(reinforce.actor_loss, has_aux=True)(ACTOR, config, ENV, Samples.of(steps, None, weight))[0]
        return -jax.flatten_util.ravel_pytree(grads)[0]

    def run(key):
        state = reinforce.init(config, ENV, key).replace(actor=ACTOR)
        state = jax.lax.scan(fit, state, jnp.arange(200))[0] if estimator == "baseline" else state
        return jax.vmap(one_episode, (None, 0))(state, jax.random.split(key, count))

    return np.asarray(jax.jit(run)(jax.random.key(0)), float)


def test_each_estimator_is_unbiased_and_each_has_less_variance_than_the_last():
    exact, variances = flat(jax.grad(exact_return)(ACTOR)), []
    for estimator in ("episode_return", "reward_to_go", "baseline"):
        samples = estimates(estimator)
        error = samples.std(axis=0) / np.sqrt(len(samples))
        assert (np.abs(samples.mean(axis=0) - exact) < 4 * error).all()
        assert np.abs(exact).max() > 10 * error.max()  # So the check above could have failed.
        variances.append(samples.var(axis=0).sum())
    assert variances[0] > 1.5 * variances[1] > 3 * variances[2]


@pytest.mark.parametrize(
    ("estimator", "exact", "expected"),
    [
        ("episode_return", False, [7, 7, 7, 7]),
        ("reward_to_go", False, [7, 6, 4, 2]),
        ("reward_to_go", True, [7, 3, 1, 0.25]),
    ],
)
def test_reinforces_weights_by_hand(estimator, exact, expected):
    config = reinforce.Config(estimator=estimator, gamma=0.5, exact_discounting=exact)
    state = reinforce.State(*[None] * 5)
    weights = reinforce.score_weights(config, ENV, state, None, jnp.array([[7.0], [6], [4], [2]]))
    np.testing.assert_allclose(weights.ravel(), expected)


@pytest.mark.parametrize(("estimator", "expected"), [("monte_carlo", [1.75, 0.5, -1]), ("td", [1.5, 1, -1])])
def test_a2cs_advantages_by_hand(estimator, expected):
    env = probes.Counter(falls_at=3)
    config = a2c.Config(estimator=estimator, gamma=0.5, hidden_sizes=())
    critic = {"params": {"output": {"kernel": jnp.ones((1, 1)), "bias": jnp.zeros(1)}}}  # V(s) = s
    state = a2c.State(None, critic, None, None, a2c.moments.empty(1), None)
    np.testing.assert_allclose(
        a2c.estimate_advantages(config, env, state, play(env, 3))[0].ravel(), expected, atol=1e-3
    )


def test_a2cs_loss_by_hand():
    uniform = jax.tree.map(jnp.zeros_like, ACTOR)
    samples = Samples(
        jnp.eye(2), jnp.array([0, 1]), None, None, jnp.array([[3.0], [99.0]]), None, jnp.array([True, False])
    )
    loss, _ = a2c.actor_loss(uniform, a2c.Config(hidden_sizes=(), entropy_coef=1.0), ENV, samples)
    assert loss == pytest.approx((3 * np.log(2) - np.log(2)) / 2)
