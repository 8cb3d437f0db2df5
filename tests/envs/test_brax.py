import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import play

from purejaxgdpo import InputError, envs
from purejaxgdpo.envs.adapters import brax_tasks

QUICK = [("inverted_double_pendulum", "spring"), ("swimmer", "generalized")]
CASES = [
    pytest.param(task, backend, marks=() if (task, backend) in QUICK else pytest.mark.slow)
    for task in brax_tasks.TERMS
    for backend in brax_tasks.backends(task)
]


@pytest.mark.parametrize(("task", "backend"), CASES)
def test_terms_sum_to_braxs_own_reward(task, backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env, key = envs.make(f"brax/{task}", backend=backend), jax.random.key(0)
    state, step = jax.jit(env.reset)(key)[0], jax.jit(env.step)
    state = jax.tree.map(lambda x: jnp.asarray(x, x.dtype), state)
    for action in np.random.default_rng(0).uniform(-1, 1, (12, env.action_space.size)).astype(np.float32):
        result = step(key, state, action)
        state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), result.state, state)
        assert np.isfinite(state.reward)
        np.testing.assert_allclose(sum(result.rewards.values()), state.reward, rtol=1e-5, atol=1e-5)
        assert result.rewards.get("control", -1) < 0
        if result.terminated:
            break
    assert not list(tmp_path.iterdir())


def test_all_eleven_tasks_are_offered_and_default_to_positional():
    assert len(envs.names("brax")) == 11
    assert envs.make("brax/Reacher").source.backend == "positional"
    with pytest.raises(InputError, match="generalized"):
        envs.make("brax/swimmer", backend="spring")


def test_one_reacher_gets_five_targets_in_five_episodes_and_its_terms_add_up_at_repeat_3():
    steps = play(envs.make("brax/reacher", backend="spring", max_steps=6, action_repeat=3), 10)
    assert len(np.unique(steps.observation[::2, 0, 4:6], axis=0)) == 5
    np.testing.assert_allclose(steps.rewards[:2].sum(), steps.totals[1, 0, -1], rtol=1e-5)


def test_the_matmul_precision_reaches_the_physics():
    from purejaxgdpo.algorithms import ppo

    env = envs.make("brax/inverted_pendulum", backend="spring")
    config = ppo.Config(total_steps=16, num_envs=2, rollout_steps=4, matmul_precision="high", hidden_sizes=())
    text = jax.export.export(jax.jit(ppo.make_train(config, env)), platforms=["cuda"])(jax.random.key(0)).mlir_module()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert sum("[HIGH, HIGH]" in line and "x3xf32" in line for line in products) > 10
    assert not any("DEFAULT" in line for line in products)
