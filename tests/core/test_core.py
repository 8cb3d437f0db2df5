import ast
import dataclasses
import re
from pathlib import Path

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, flat
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from purejaxgdpo import InputError
from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.core import minibatches, moments, networks, returns, rewards
from purejaxgdpo.core.spaces import Box, Discrete


def floats(*shape):
    return arrays(np.float32, shape, elements=st.integers(-1000, 1000).map(lambda n: n / 128))


def test_gae_matches_values_worked_by_hand():
    # δ = 1 + .5·2 − 1 = 1; 2 + .5·8 − 2 = 4 (truncated); 3 + .5·4 − 3 = 2; 4 − 4.5 = −.5 (terminated). γλ = .25.
    advantages = returns.gae(
        jnp.array([1.0, 2, 3, 4]),
        jnp.array([1.0, 2, 3, 4.5]),
        jnp.array([2.0, 8, 4, 99]),
        terminated=jnp.array([False, False, False, True]),
        truncated=jnp.array([False, True, False, False]),
        valid=jnp.ones(4, bool),
        gamma=0.5,
        gae_lambda=0.5,
    )
    np.testing.assert_allclose(advantages, [2.0, 4.0, 1.875, -0.5])


@given(floats(3, 6, 2), arrays(np.int8, 6, elements=st.integers(0, 5)), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_sum_of_its_definition(data, events, gamma, gae_lambda):
    reward, value, next_value = data
    terminated, truncated, invalid = events == 1, events == 2, events == 3
    expected = np.zeros((6, 2))
    for start in range(6):
        for t in range(start, 6):
            if invalid[t]:
                break
            error = reward[t] + gamma * next_value[t] * (not terminated[t]) - value[t]
            expected[start] += (gamma * gae_lambda) ** (t - start) * error
            if terminated[t] or truncated[t]:
                break
    flags = {"terminated": terminated, "truncated": truncated, "valid": ~invalid}
    actual = jax.jit(returns.gae)(reward, value, next_value, **flags, gamma=gamma, gae_lambda=gae_lambda)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("value", "count"), [(999.9, 16), (0.1, 4096), (-1e-7, 1000)])
def test_equal_values_standardise_to_zero(value, count):
    x = jnp.full(count, value)
    measured = moments.measure(x, jnp.ones(count, bool))
    assert measured.variance == 0
    assert not moments.standardize(x, measured).any()


@given(floats(4, 8), st.floats(0, 1))
def test_a_moving_average_is_the_weighted_pool_of_its_batches(batches, decay):
    running = moments.empty()
    for batch in batches:
        running = moments.fold(running, moments.measure(jnp.asarray(batch), jnp.ones(8, bool)), decay)
    weights = np.repeat(decay ** np.arange(3, -1, -1.0), 8)
    mean = np.average(batches.ravel(), weights=weights)
    np.testing.assert_allclose(running.mean, mean, atol=1e-4)
    np.testing.assert_allclose(running.variance, np.average((batches.ravel() - mean) ** 2, weights=weights), atol=1e-3)


def test_invalid_samples_and_empty_batches_leave_statistics_alone():
    measured = moments.measure(jnp.array([1.0, 3.0, 1e9]), jnp.array([True, True, False]))
    assert (measured.mean, measured.variance) == (2, 1)
    assert moments.fold(measured, moments.measure(jnp.ones(3), jnp.zeros(3, bool))) == measured


@given(floats(5, 2), floats(2, 2), arrays(np.float32, (2, 2), elements=st.sampled_from([0.25, 1, 9, 400])))
def test_values_survive_a_change_of_statistics(weights, means, variances):
    critic, observation = networks.Critic(2, ()), jnp.array([0.5, -1.0, 2.0, 0.1])
    params = {"params": {"output": {"kernel": weights[:4], "bias": weights[4]}}}
    old, new = (moments.Moments(mean, variance, 1.0) for mean, variance in zip(means, variances, strict=True))
    before = networks.denormalize(critic.apply(params, observation), old)
    after = networks.denormalize(critic.apply(networks.preserve_values(params, old, new), observation), new)
    np.testing.assert_allclose(after, before, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("size", [1, 2, 64, 97, 500, 1022, 4096, 3 * 5 * 7 * 11 * 13, 65536])
def test_the_shuffle_is_a_permutation_at_any_size(size):
    order = jax.jit(minibatches.permutation, static_argnums=1)(jax.random.key(size), size)
    np.testing.assert_array_equal(np.sort(order), np.arange(size))


def test_the_shuffle_mixes_like_a_uniform_one():
    orders = jax.jit(jax.vmap(lambda key: minibatches.permutation(key, 256)))(jax.random.split(jax.random.key(0), 8000))
    minibatch_of = np.argsort(orders) // 64
    assert stats.chisquare(np.bincount(np.asarray(orders[:, 0]), minlength=256)).pvalue > 1e-3
    for neighbour in (1, 16, 17, 128):  # Along a row, a column and a diagonal of its grid.
        assert np.mean(minibatch_of[:, 0] == minibatch_of[:, neighbour]) == pytest.approx(63 / 255, abs=0.02)


def test_every_epoch_sees_every_sample_once():
    def step(carry, samples):
        return (carry[0].at[samples].add(1), carry[1] + 1), {}

    samples = jnp.arange(1024).reshape(32, 32)
    (seen, steps), _ = minibatches.train(
        step, (jnp.zeros(1024), 0), samples, jax.random.key(0), epochs=4, minibatches=4
    )
    assert steps == 16
    assert (seen == 4).all()


@pytest.mark.parametrize("squash", [False, True])
def test_lopsided_bounds_are_reached_and_never_passed(squash):
    space = Box(np.array([-1.0, 2.0]), np.array([3.0, 2.5]))
    actions = space.to_env(jnp.array([[-50.0, -50.0], [0.0, 0.0], [50.0, 50.0]]), squash)
    np.testing.assert_array_equal(actions, [[-1, 2], [1, 2.25], [3, 2.5]])


def test_unbounded_actions_pass_through():
    np.testing.assert_array_equal(Box(np.array([-np.inf, 0]), np.inf).to_env(jnp.array([-7.0, -7.0])), [-7, 0])


def test_noise_samples_follow_the_distribution():
    space, key = Discrete(3), jax.random.key(0)
    actions = space.sample(jnp.log(jnp.array([0.2, 0.3, 0.5])), space.noise(key, 20000))
    np.testing.assert_allclose(np.bincount(actions) / 20000, [0.2, 0.3, 0.5], atol=0.015)
    box = Box(-1, 1, (1,))
    actions = box.sample(jnp.array([3.0, np.log(2)]), box.noise(key, 20000))
    np.testing.assert_allclose([actions.mean(), actions.std()], [3, 2], atol=0.05)


def test_groups_take_globs_and_the_first_takes_the_residual():
    terms = ("feet_slip", "feet_air", "speed", "residual")
    groups = rewards.partition(terms, {"task": ["Speed"], "gait": ["feet_*"]})
    weights = rewards.term_weights(dict.fromkeys(terms, 1.0), {"feet-air": 10.0})
    assert groups.names == ("gait", "task")
    np.testing.assert_array_equal(
        dataclasses.replace(groups, term_weights=weights).rewards(jnp.array([1.0, 2, 4, 8])), [21, 12]
    )
    with pytest.raises(InputError, match="hand_"):
        rewards.partition(terms, {"all": ["hand_*"]})


def test_a_hyphen_in_a_glob_is_a_range_inside_brackets_and_an_underscore_outside():
    groups = rewards.partition(("leg_0", "leg_1", "leg_2", "leg_3"), {"a": ["Leg-[0-2]"], "b": ["leg-3"]})
    assert groups.membership[:, 0].tolist() == [True, True, True, False]


def test_floats_are_traced_and_all_else_is_static():
    def structure(**settings):
        return jax.tree.structure(gdpo.Config(groups={"a": ["x"]}, **settings))

    assert structure(gamma=0.5, group_weights={"a": 1.0}) == structure(gamma=0.9, group_weights={"a": 2.0})
    assert structure(epochs=1) != structure(epochs=2)
    assert jax.jit(lambda config: config.gamma * config.epochs)(gdpo.Config(gamma=0.5, groups={"a": ["x"]})) == 2


def test_imports_run_one_way():
    layers = ["core", "legged", "user_code", "kernels", "envs", "algorithms", "runner", "analysis", "cli"]
    for rank, layer in enumerate(layers):
        for path in (ROOT / "purejaxgdpo" / layer).rglob("*.py"):
            code = re.sub(r"\nif TYPE_CHECKING:\n(    .*\n)+", "", path.read_text("utf-8"))  # Types may be named.
            for node in ast.walk(ast.parse(code)):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    for name in (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names):
                        if name.startswith("purejaxgdpo."):
                            allowed = layers[: rank + (layer != "algorithms")]  # No algorithm imports another.
                            assert name.split(".")[1] in allowed, f"{path} imports {name}"


def test_no_folder_of_the_package_or_its_tests_is_crowded():
    folders = [x for home in ("purejaxgdpo", "tests") for x in (ROOT / home).glob("**/") if "data" not in x.parts]
    crowded = [x for x in folders if x.name != "__pycache__" and sum(map(Path.is_file, x.iterdir())) > 20]
    assert crowded == []


def plain_critic(params, x):
    hidden, output = params["params"]["hidden_0"], params["params"]["output"]
    return jnp.tanh(x @ hidden["kernel"] + hidden["bias"]) @ output["kernel"] + output["bias"]


def test_the_networks_gradient_is_that_of_plain_matrix_products():
    network, x = networks.Critic(2, (8,)), jax.random.normal(jax.random.key(0), (5, 60, 4))
    params = jax.tree.map(lambda leaf: leaf + 0.3, network.init(jax.random.key(1), x))

    ours, theirs = (
        jax.jit(jax.grad(lambda *a, f=f: jnp.sum(f(*a) ** 2), (0, 1)))(params, x) for f in (network.apply, plain_critic)
    )
    np.testing.assert_allclose(flat(ours), flat(theirs), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("rows", [255, 256, 1024])
def test_forward_mode_and_second_derivatives_work_at_every_batch_size(rows):
    network, x = networks.Critic(2, (8,)), jax.random.normal(jax.random.key(0), (rows, 4))
    params = jax.tree.map(lambda leaf: leaf + 0.3, network.init(jax.random.key(1), x))

    def derivatives(apply):
        def loss(params, x):
            return jnp.mean(apply(params, x) ** 2)

        return jax.jvp(loss, (params, x), (params, x)), jax.jvp(lambda p: jax.grad(loss)(p, x), (params,), (params,))

    ours, theirs = (jax.jit(lambda f=f: derivatives(f))() for f in (network.apply, plain_critic))
    np.testing.assert_allclose(flat(ours), flat(theirs), rtol=1e-4, atol=1e-4)


@given(arrays(np.float32, (3, 4), elements=st.floats(-2, 2, width=32)))
def test_the_gaussians_formulas_are_the_textbook_ones(logits):
    ours, other = (Box(-1, 1, (2,)).distribution(row) for row in logits[:2])
    plain, plain_other = (distrax.MultivariateNormalDiag(row[:2], np.exp(row[2:])) for row in logits[:2])
    expected = plain.log_prob(logits[2, :2]), plain.entropy(), plain.kl_divergence(plain_other)
    np.testing.assert_allclose(
        [ours.log_prob(logits[2, :2]), ours.entropy(), ours.kl_divergence(other)], expected, 1e-4, 1e-5
    )


@pytest.mark.parametrize(("mean", "std"), [(0.0, 0.3), (0.0, 0.9), (1.5, 0.7), (-0.5, 2.0), (9.0, 0.1)])
def test_a_squashed_actions_entropy_is_braxs(mean, std):
    from brax.training.distribution import NormalTanhDistribution

    theirs = jnp.tile(jnp.array([mean, np.log(np.expm1(std - 0.001))]), (400_000, 1))
    estimate = NormalTanhDistribution(1).entropy(theirs, jax.random.PRNGKey(0)).mean()
    logits = jnp.array([mean, 0.0, np.log(std), 0.0])
    ours = Box(np.array([-3, -np.inf]), np.array([1, np.inf])).distribution(logits, squash=True).entropy()
    assert ours - 0.5 * np.log(2 * np.pi * np.e) == pytest.approx(
        float(estimate), abs=0.03
    )  # Less the unbounded action's.
