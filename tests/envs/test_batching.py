import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import PROBES, play, replay
from probes import Counter, Privileged, ShortOrLong

from purejaxgdpo import envs
from purejaxgdpo.core import returns
from purejaxgdpo.core.contract import Policy
from purejaxgdpo.envs.rollout import batch, episodes, stepping


def test_the_last_observation_is_kept_and_the_next_episode_starts_afresh():
    steps = play(Counter(limit=3), 5)
    np.testing.assert_array_equal(steps.observation.ravel(), [0, 1, 2, 0, 1])
    np.testing.assert_array_equal(steps.next_observation.ravel(), [1, 2, 3, 1, 2])
    np.testing.assert_array_equal(steps.truncated.ravel(), [0, 0, 1, 0, 0])
    assert not steps.terminated.any()


def test_a_fall_at_the_limit_is_a_fall():
    steps = play(Counter(limit=3, falls_at=3), 3)
    assert steps.terminated[2, 0] and not steps.truncated.any()


def test_only_whole_episodes_are_averaged():
    env = ShortOrLong(limit=20)
    steps = play(env, 15, actions=jnp.array([0] * 3 + [1] * 12)[:, None])
    metrics = stepping.episode_metrics(env, steps)
    assert (metrics["episode_length"], metrics["return"], metrics["episodes"]) == (6.5, 6.5, 2)
    assert metrics["rewards/count"] == (6 + 55) / 2  # Raw, although its native weight is 0.


def test_first_episodes_are_staggered_and_left_out_of_the_returns():
    env = Counter(limit=10)
    steps = play(env, 20, num_envs=200, stagger=True)
    assert steps.truncated.sum(axis=1).max() < 40
    assert stepping.episode_metrics(env, steps)["episode_length"] == pytest.approx(10)


def test_a_nan_resets_its_environment_and_is_counted():
    env = Counter(nan_at=2)
    steps = play(env, 4)
    np.testing.assert_array_equal(steps.valid.ravel(), [1, 0, 1, 0])
    np.testing.assert_array_equal(steps.observation.ravel(), [0, 1, 0, 1])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(steps))
    assert stepping.episode_metrics(env, steps)["invalid_steps"] == 2


def test_lazy_resets_change_no_result_alone_or_vmapped():
    env = envs.make("task/verifier")
    actions = jax.random.randint(jax.random.key(1), (30, 6), 0, 8)

    def lazy(key):
        return replay(env, batch.start(env, key, 6), actions, key)[1]

    def eager(key):
        inputs = actions, jax.random.split(key, 30)
        return jax.lax.scan(lambda envs, x: batch.step(env, envs, *x), batch.start(env, key, 6), inputs)[1]

    keys = jax.random.split(jax.random.key(0), 3)
    together = jax.jit(jax.vmap(lazy))(keys)
    assert together.done.sum() > 50
    np.testing.assert_equal(*jax.device_get([jax.tree.map(lambda x: x[1], together), jax.jit(eager)(keys[1])]))


def test_action_repeat_sums_each_term_and_stops_at_the_end():
    steps = play(envs.make(f"{PROBES}:Counter", limit=7, action_repeat=3), 3)
    np.testing.assert_array_equal(steps.rewards[:, 0], [[3, 1 + 2 + 3], [3, 4 + 5 + 6], [1, 7]])
    np.testing.assert_array_equal(steps.next_observation.ravel(), [3, 6, 7])
    np.testing.assert_array_equal(steps.truncated.ravel(), [0, 0, 1])


def test_a_nan_inside_a_repeat_is_not_hidden():
    assert not play(envs.make(f"{PROBES}:Counter", nan_at=2, action_repeat=3), 1).valid.any()


def test_rollout_groups_share_their_start():
    env = envs.make("task/point-robot", max_steps=2)
    _, steps = episodes.collect(env, lambda _, a: (a, None), jnp.zeros((2, 6, 2)), jax.random.key(0), same_start=3)
    assert np.unique(steps.observation[0], axis=0, return_counts=True)[1].tolist() == [3, 3]
    np.testing.assert_array_equal(steps.observation[0, 0], steps.observation[0, 2])


def test_evaluation_plays_whole_episodes_and_carries_a_policys_memory():
    # The policy counts its own steps, and asks to stop from the fifth on.
    policy = Policy(lambda memory, observation, key: (memory + 1, jnp.where(memory < 4, 1, 0)), jnp.int32(0))
    result = envs.evaluate(ShortOrLong(limit=20), policy, jax.random.key(0), episodes=3)
    assert (result["episode_length"], result["rewards/count"], result["episodes"]) == (5, 15, 3)


def test_what_only_the_critic_sees_comes_last():
    env = Privileged()
    observation = {"privileged_state": jnp.full(4, 9.0), "state": jnp.array([1.0, 2.0]), "goal": jnp.array(0.0)}
    np.testing.assert_array_equal(env.flatten(observation), [0, 1, 2, 9, 9, 9, 9])
    assert (env.actor_inputs, env.observation_size) == (3, 7)


@pytest.mark.parametrize("limit", [3, 8], ids=["several truncations", "at most one"])
def test_the_next_observations_value_is_found_without_a_second_pass(limit):
    steps = play(Counter(limit=limit), 8, num_envs=16, stagger=True)
    before, after = returns.before_and_after(lambda observation, _: 2 * observation, steps)
    np.testing.assert_array_equal([before, after], [2 * steps.observation, 2 * steps.next_observation])


def test_a_memory_is_carried_along_and_starts_afresh_with_each_episode():
    env, key = Counter(limit=3), jax.random.key(0)

    def act(memory, observation, noise):
        return memory + 1, jnp.zeros(2, int), memory

    start = batch.start(env, key, 2, stagger=False)
    _, memory, seen, _ = batch.collect(env, start, jnp.array([5, 0]), act, jnp.zeros(5), key)
    np.testing.assert_array_equal(seen.T, [[5, 6, 7, 0, 1], [0, 1, 2, 0, 1]])
    np.testing.assert_array_equal(memory, [2, 2])
