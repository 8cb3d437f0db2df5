"""Start states cost in proportion to the episodes that end, and are always fresh."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import replay, saved_arrays

from purejaxgdpo import envs
from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.envs.protocol import Runtime
from purejaxgdpo.envs.rollout import batch


class Lottery(envs.Env):
    """Starts at a random number, and ends by chance. Only its reset takes an arctangent."""

    _runtime = Runtime(kernel=False)

    def __init__(self, chance=0.0, max_steps=200, on_reset=None, spread=1.0):
        self.chance, self.max_steps, self.on_reset, self.spread = chance, max_steps, on_reset, spread
        self.reward_weights, self.action_space = {"pay": 1.0}, envs.Discrete(2)

    def reset(self, key):
        start = self.spread * jnp.arctan2(jax.random.uniform(key, (2,)), 1.0)
        if self.on_reset:
            start = jax.pure_callback(self.on_reset, start, start, vmap_method="broadcast_all")
        return start, start

    def step(self, key, state, action):
        return envs.Step(state, state, {"pay": state[0]}, jax.random.uniform(key) < self.chance)


def rollouts(env, key, num_envs, count, steps=16):
    def one(state, key):
        return replay(env, state, jnp.zeros((steps, num_envs), int), key)

    return jax.lax.scan(one, batch.start(env, key, num_envs), jax.random.split(key, count))[1]


@pytest.mark.parametrize(("chance", "runs", "most"), [(0.0, 1, 1.1), (0.0, 3, 1.3), (0.01, 1, 3), (0.01, 3, 4)])
def test_few_more_resets_are_computed_than_episodes_end(chance, runs, most):
    computed = []
    env = Lottery(chance, on_reset=lambda starts: computed.append(starts.size // 2) or starts)
    steps = jax.jit(jax.vmap(lambda key: rollouts(env, key, 128, 50)))(jax.random.split(jax.random.key(0), runs))
    ended = int(steps.done.sum())
    assert 4 * 128 * runs <= ended <= sum(computed) - 128 * runs <= most * ended


@pytest.mark.parametrize("chance", [0.02, 1.0], ids=["a few end", "all end at once"])
def test_an_environments_nth_start_is_drawn_from_its_key_and_n(chance):
    env, key = Lottery(chance), jax.random.key(0)
    steps = jax.tree.map(lambda x: x.reshape(48, *x.shape[2:]), jax.jit(lambda: rollouts(env, key, 100, 3))())
    numbers = np.cumsum(steps.done, axis=0, dtype=np.uint32) - steps.done
    keys = jax.random.wrap_key_data(batch.start(env, key, 100).key)
    expected = jax.vmap(jax.vmap(lambda key, n: env.reset(jax.random.fold_in(key, n))[1]), (None, 0))(keys, numbers)
    np.testing.assert_allclose(steps.observation, expected, rtol=1e-6)
    assert len(np.unique(steps.observation.reshape(-1, 2), axis=0)) == 100 + steps.done[:-1].sum() > 150


def test_a_derivative_passes_through_start_states():
    def earned(spread):
        return rollouts(Lottery(0.1, spread=spread), jax.random.key(0), 40, 2).rewards.sum()

    value, slope = jax.jit(jax.value_and_grad(earned))(2.0)
    assert float(slope) == pytest.approx(float(value) / 2, rel=1e-4)


def resets_in(text):
    """The shape of each reset in a lowered program, and whether a branch guards it."""
    functions = dict(re.findall(r"func\.func \w+ @(\w+)(.*?)(?=func\.func|\Z)", text, re.DOTALL))

    def visit(name, is_guarded):
        branches = []
        for line in functions[name].splitlines():
            depth = len(line) - len(line.lstrip())
            branches = [x for x in branches if x < depth or (x == depth and line.strip() == "}, {")]
            if "stablehlo.case" in line:
                branches.append(depth)
            if "stablehlo.atan2" in line:
                yield re.search(r"tensor<(\w+)xf32>", line)[1], is_guarded or bool(branches)
            for callee in re.findall(r"call @(\w+)\(", line):
                yield from visit(callee, is_guarded or bool(branches)) if callee in functions else ()

    return set(visit("main", False))


@pytest.mark.parametrize("platform", ["cuda", "tpu", "cpu"])
@pytest.mark.cpu
def test_the_lowered_program_resets_a_block_in_a_branch_and_the_whole_batch_only_at_its_start(platform):
    train = gdpo.make_train(gdpo.Config(num_envs=1024, rollout_steps=4, total_steps=16384), Lottery())
    lowered = (
        jax.jit(jax.vmap(train)).trace(jax.random.split(jax.random.key(0), 3)).lower(lowering_platforms=(platform,))
    )
    assert resets_in(lowered.as_text()) == {("3x1024x2", False), ("3x128x2", True)}


def test_a_checkpoint_holds_no_spare_start_states(finished):
    assert "envs/limit" in saved_arrays(finished) and not any("spares" in name for name in saved_arrays(finished))


def lowered_resets(env):
    train = gdpo.make_train(gdpo.Config(num_envs=1024, rollout_steps=4, total_steps=16384), env)
    return resets_in(jax.jit(train).trace(jax.random.key(0)).lower(lowering_platforms=("cuda",)).as_text())


def test_on_an_accelerator_a_cheap_reset_needs_no_branch_and_gives_the_same_steps(monkeypatch):
    def played():
        return jax.jit(lambda: rollouts(Lottery(0.1), jax.random.key(0), 100, 2))()

    with_spares = played()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert lowered_resets(Lottery()) == {("1024x2", False)}
    np.testing.assert_allclose(played().observation, with_spares.observation, rtol=1e-6)


@pytest.mark.parametrize(
    "work",
    [
        lambda x: jax.lax.fori_loop(0, 100, lambda _, x: jnp.sin(x), x),
        lambda x: functools.reduce(lambda x, _: jnp.sin(x), range(500), x),
        lambda x: jnp.sin(x * jnp.arange(20_000)[:, None]).mean(axis=0),
    ],
    ids=["a loop", "many operations", "large arrays"],
)
def test_on_an_accelerator_a_dear_reset_stays_in_its_branch(monkeypatch, work):
    class Dear(Lottery):
        def reset(self, key):
            start = work(super().reset(key)[0])
            return start, start

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert lowered_resets(Dear()) == {("1024x2", False), ("128x2", True)}
