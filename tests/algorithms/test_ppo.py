from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from helpers import flat, nets_of, train_each

from purejaxgdpo.algorithms import gdpo, ppo
from purejaxgdpo.core.minibatches import Samples

ENV = probes.TinyMDP()
NETS = nets_of(ppo, ppo.Config(hidden_sizes=()), ENV)
# A linear policy that plays (0.75, 0.25), on samples that (0.5, 0.5) collected: the ratios are 1.5 and 0.5.
ACTOR = {"params": {"output": {"kernel": jnp.zeros((2, 2)), "bias": jnp.log(jnp.array([0.75, 0.25]))}}}
SAMPLES = Samples(
    observation=jnp.eye(2),
    action=jnp.array([0, 1]),
    logits=jnp.zeros((2, 2)),
    log_prob=jnp.log(jnp.full(2, 0.5)),
    advantages=jnp.array([[2.0], [1.0]]),
    targets=jnp.array([[1.0], [-2.0]]),
    valid=jnp.ones(2, bool),
)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, -(1.2 * 2 + 0.5) / 2),
        ({"clip_ratio": False}, -(1.5 * 2 + 0.5) / 2),
        ({"entropy_coef": 0.1}, -1.45 - 0.1 * 0.562335),
    ],
)
def test_the_actors_loss_by_hand(settings, expected):
    loss, metrics = ppo.actor_loss(ACTOR, ppo.Config(hidden_sizes=(), **settings), NETS, SAMPLES)
    assert loss == pytest.approx(expected, 1e-5)
    assert metrics["clip_fraction"] == 0.5
    assert metrics["kl"] == pytest.approx(0.75 * np.log(1.5) + 0.25 * np.log(0.5), 1e-5)


def test_the_critics_loss_by_hand():
    critic = {"params": {"output": {"kernel": jnp.array([[3.0], [0.0]]), "bias": jnp.zeros(1)}}}
    assert ppo.critic_loss(critic, ppo.Config(hidden_sizes=()), NETS, SAMPLES)[0] == 0.5 * (4 + 4) / 2


@pytest.mark.parametrize("normalization", ["z_score", "min_max"])
def test_global_normalisation_ignores_a_terms_units(normalization):
    def final_actor(scale):
        env = probes.Bandit(lambda action, key: {"gain": action[0], "cost": -scale * action[0] ** 2})
        settings = {"total_steps": 512, "num_envs": 16, "rollout_steps": 8, "hidden_sizes": ()}
        return ppo.make_train(ppo.Config(**settings, reward_normalization=normalization), env)(jax.random.key(0))[
            0
        ].actor

    actors = jax.jit(jax.vmap(final_actor))(jnp.array([1.0, 1e3]))
    np.testing.assert_allclose(flat(actors, 0), flat(actors, 1), atol=1e-4)


@pytest.mark.slow
def test_the_native_return_is_logged_whatever_the_weights():
    settings = {"total_steps": 256, "num_envs": 4, "rollout_steps": 16, "hidden_sizes": ()}
    _, metrics = train_each(ppo, probes.Counter(), [0.0, 9.0], lambda x: {**settings, "reward_weights": {"one": x}})
    np.testing.assert_allclose(metrics["return"], 5, rtol=1e-6)
    np.testing.assert_allclose(metrics["rewards/count"], 15, rtol=1e-6)


@pytest.mark.parametrize(
    ("normalization", "first", "second"),
    [("z_score", [-1, 1], np.array([1, 3]) / np.sqrt(5)), ("min_max", [0, 1], [2 / 3, 1])],
)
def test_a_scaled_term_remembers_every_batch_and_a_constant_one_is_zero(normalization, first, second):
    env = probes.Counter()
    config = ppo.Config(num_envs=1, hidden_sizes=(), reward_normalization=normalization, reward_weights={"count": 1.0})
    state, found = ppo.init(config, env, jax.random.key(0)), []
    for low in (1, 5):
        steps = SimpleNamespace(rewards=jnp.array([[7.0, low], [7, low + 2], [99, 99]]), valid=jnp.arange(3) < 2)
        state, reward = ppo.summed_reward(config, env, state, steps)
        found.append(reward[:2, 0])
    np.testing.assert_allclose(found, [first, second], atol=1e-5)


def test_ppo_and_gdpo_share_the_schedule_of_the_noise_whatever_the_entropy_bonus():
    settings = {"total_steps": 11 * 256, "num_envs": 16, "rollout_steps": 16, "hidden_sizes": (), "warmup_steps": 256}

    def deviations(algorithm):
        state, metrics = train_each(
            algorithm, probes.Runner(), [0.0, 0.1], lambda x: settings | {"final_std": 0.2, "entropy_coef": x}
        )
        np.testing.assert_allclose(np.exp(state.actor["params"]["log_std"]), 0.2, rtol=1e-5)
        return np.exp(metrics["entropy"][:, 1:] / 2) / np.sqrt(2 * np.pi * np.e)

    expected = 0.2 ** (np.arange(10) / 10) ** 0.55
    np.testing.assert_allclose([deviations(ppo), deviations(gdpo)], [[expected] * 2] * 2, rtol=1e-4)
    with pytest.warns(UserWarning, match="entropy_coef can't raise"):
        ppo.make_train(ppo.Config(final_std=0.2, entropy_coef=0.1), probes.Runner())
