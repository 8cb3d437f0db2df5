import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import play, train

from purejaxgdpo import InputError, envs
from purejaxgdpo.algorithms import gdpo

NAMES = envs.names("gymnax")
QUICK = ("Pendulum-v1", "MountainCarContinuous-v0", "CartPole-v1", "Breakout-MinAtar", "Reacher-misc", "Catch-bsuite")


def test_all_but_the_download_are_offered():
    assert {f"gymnax/{name}" for name in gymnax.registered_envs} - set(NAMES) == {"gymnax/MNISTBandit-bsuite"}


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n[7:] in QUICK else pytest.mark.slow) for n in NAMES])
def test_terms_and_observations_are_gymnaxs_own(name):
    env, (source, params) = envs.make(name), gymnax.make(name.removeprefix("gymnax/"))

    def both(key):
        state, action = env.reset(key)[0], env.action_space.random(key)
        observation, _, reward, terminated, _ = source.step_env(key, state, action, params)
        if name == "gymnax/FrozenLake-misc":  # Its observation is one of 16 squares.
            observation = jax.nn.one_hot(observation, 16)
        step = env.step(key, state, action)
        ours = sum(step.rewards.values()), env.flatten(step.observation), step.terminated
        return ours, (reward, jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(observation)]), terminated)

    for ours, theirs in zip(*jax.jit(jax.vmap(both))(jax.random.split(jax.random.key(0), 32)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    assert env.terms == envs.registry.terms(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_gdpo_trains_on_it(name):
    settings = {"num_envs": 4, "rollout_steps": 16, "epochs": 1, "minibatches": 1, "hidden_sizes": ()}
    state, metrics = train(gdpo, envs.make(name), total_steps=192, **settings)
    assert not metrics["invalid_steps"].any()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state.actor, state.critic)))


def test_pendulums_terms_by_hand():
    env, key = envs.make("gymnax/Pendulum-v1"), jax.random.key(0)
    state = env.reset(key)[0].replace(theta=jnp.float32(2 * np.pi + 0.5), theta_dot=jnp.float32(2))
    rewards = env.step(key, state, jnp.array([2.0])).rewards
    assert {k: float(v) for k, v in rewards.items()} == pytest.approx(
        {"angle": -0.25, "speed": -0.4, "control": -0.004}, 1e-4
    )


def test_mountain_cars_goal_is_exactly_100():
    env, key = envs.make("gymnax/MountainCarContinuous-v0"), jax.random.key(0)
    state = env.reset(key)[0].replace(position=jnp.float32(0.44), velocity=jnp.float32(0.05))
    step = env.step(key, state, jnp.array([0.7]))
    assert step.terminated and step.rewards["goal"] == 100
    assert step.rewards["control"] == pytest.approx(-0.049)


def test_one_reacher_gets_five_targets_in_five_episodes_of_one_rollout():
    steps = play(envs.make("gymnax/Reacher-misc", max_steps=2), 10)
    assert len(np.unique(steps.observation[::2, 0, -2:], axis=0)) == 5


def test_a_fall_at_the_limit_is_a_fall_and_the_limit_alone_is_not():
    push = jnp.ones((20, 1), int)
    fall = int(play(envs.make("gymnax/CartPole-v1"), 20, actions=push).terminated.argmax())
    at_limit = play(envs.make("gymnax/CartPole-v1", max_steps=fall + 1), 20, actions=push)
    assert at_limit.terminated[fall] and not at_limit.truncated[fall]
    before = play(envs.make("gymnax/CartPole-v1", max_steps=fall), 20, actions=push)
    assert before.truncated[fall - 1] and not before.terminated[fall - 1]


def test_terms_sum_to_the_reward_at_repeat_3():
    steps = play(envs.make("gymnax/Pendulum-v1", action_repeat=3), 4, actions=jnp.ones((4, 1, 1)))
    single = play(envs.make("gymnax/Pendulum-v1"), 12, actions=jnp.ones((12, 1, 1)))
    np.testing.assert_allclose(steps.rewards.sum(), single.totals[-1, 0, -1], rtol=1e-5)


def test_options_reach_the_params_and_the_constructor():
    assert envs.make("pendulum_v1", max_torque="3").action_space.high == 3
    assert envs.make("gymnax/Catch-bsuite", rows=4).observation_size == 20
    with pytest.raises(InputError, match="Did you mean 'max_torque'"):
        envs.make("gymnax/Pendulum-v1", max_tork=1)
