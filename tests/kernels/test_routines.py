"""Large kernels, whose repeated code is written once, against JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from test_kernel_rules import ROWS, STEPS, as_kernel, assert_agree, by_jax

from purejaxgdpo.kernels import Unsupported, gpu, handler, kernel, repeats
from purejaxgdpo.kernels.rendering import memory, renderer
from purejaxgdpo.kernels.rules import linear_algebra, reductions


@pytest.fixture(scope="module", autouse=True)
def all_count_as_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "_MOST_WRITTEN_OUT", 0)
        patch.setattr(renderer, "_LONGEST_WHOLE", 0)
        patch.setattr(memory, "_SEGMENT", 7)
        patch.setattr(repeats, "_FEWEST_SAVED", 20)
        patch.setattr(linear_algebra, "_LARGE_PRODUCT", 200)
        patch.setattr(reductions, "_MANY_COMPARISONS", 40)
        yield


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(ROWS, *shape)).astype(np.float32)


def share_written(function, *inputs, tolerance=2e-5):
    """Compares it with JAX. Gives the size of its code, over that of the operations that it runs."""
    assert_agree(as_kernel(function, *inputs)(*inputs), by_jax(function)(*inputs), tolerance)
    built, _ = kernel.translate("unused", jax.make_jaxpr(function)(*(x[0] for x in inputs)), 4)
    return built.instructions / built.operations


def collide(corners, turn, size):
    """Like a pair of shapes. Its normal ends in a negation, and its depth is both a result and needed for another."""
    placed = jnp.sin(corners @ turn) * size
    depths = jnp.linalg.norm(placed, axis=1)
    deepest = depths.argmax()
    return depths[deepest], -(jnp.cross(placed[deepest], turn[0]) / depths[deepest]), depths[0] > 1


def test_a_function_of_many_pairs_is_written_once():
    sizes = np.array([0.5, 0.5, 2, 3, 1, 1, 0.7, 0, 4, 5, 6, 7], np.float32)  # A 0 or a 1 gives a pair another form.

    def contacts(corners, turn):
        depths, normals, is_deep = jax.vmap(collide, (0, None, 0))(corners, jnp.cos(turn), sizes)
        return depths[:5], -normals.ravel()[3:], is_deep  # Some pairs' results are not read.

    assert share_written(contacts, normal(12, 5, 3), normal(3, 3, seed=1), tolerance=2e-4) < 0.5


def test_a_routine_in_nested_loops_reads_values_from_before_each():
    def settle(points, turn):
        scaled = jnp.tanh(turn)

        def substep(points, _):
            pull = jnp.cos(points)

            def relax(state):
                moved = jax.vmap(lambda x, y: jnp.sin(x @ scaled) / 2 + y / 4)(state[1], pull)
                return state[0] + 1, moved

            return lax.while_loop(lambda state: state[0] < 1 + 3 * turn[0, 0], relax, (0.0, points))[1], None

        return lax.scan(substep, points, length=60)[0], scaled

    assert share_written(settle, normal(11, 3), normal(3, 3, seed=1) / 3, tolerance=2e-4) < 0.6


def test_a_loop_that_starts_its_outer_loops_body_keeps_the_outer_carry():
    def nested(x):
        def outer(_, x):
            return lax.fori_loop(0, 800, lambda _, y: jnp.sin(jnp.cos(y + x)) / 2, jnp.zeros(2))

        return lax.fori_loop(0, 800, outer, x)

    share_written(nested, normal(2)[:2])


def test_a_large_product_is_tiled_and_its_sparse_terms_are_kept():
    def products(jacobian, weights):
        rows = jnp.concatenate([jnp.eye(10) * weights[:10], jacobian])
        return (rows.T * weights) @ rows, jacobian @ weights[:10]

    assert share_written(products, normal(30, 10), normal(40, seed=1), tolerance=2e-4) < 0.4


def test_the_best_of_a_long_list_keep_their_order_in_ties():
    scores = normal(61).round(1)
    scores[::3, 40] = np.nan
    assert share_written(lambda x: lax.top_k(x, 5), scores) < 0.5


MAPPED_STEPS = [*STEPS[:10], *STEPS[11:]]  # No rule covers a `while` whose condition is mapped.


@settings(max_examples=8)
@given(st.lists(st.tuples(st.sampled_from(MAPPED_STEPS), *[st.integers(0, 9)] * 2), min_size=2, max_size=6))
def test_a_random_program_that_is_mapped_agrees_with_jax(steps):
    def program(x, y, i):
        values = [x, y]
        for step, a, b in steps:
            values.append(step(values[-1 - a % len(values)], values[b % len(values)], i))
        return values[-1], values[len(values) // 2].sum()

    mapped = jax.vmap(program, (0, None, 0))
    inputs = normal(5, 3, 4), normal(3, 4, seed=1), (3 * normal(5, 4, seed=2)).astype(np.int32)
    assert_agree(as_kernel(mapped, *inputs)(*inputs), by_jax(mapped)(*inputs), 2e-4)


def test_a_nan_that_only_a_routine_passes_to_a_zero_is_caught(monkeypatch):
    monkeypatch.setattr(kernel, "PHYSICS_SIZE", 0)
    matrix, other = normal(8, 9), normal(seed=1)
    matrix[4, 2, 3] = np.nan
    (result,) = as_kernel(lambda a, b: 2 * b + 0 * (a @ a.T).sum(), matrix, other)(matrix, other)
    assert np.isnan(result).nonzero()[0].tolist() == [4]


def test_a_kernel_that_would_not_fit_on_the_stack_is_refused(monkeypatch):
    for module in (handler, gpu):
        monkeypatch.setattr(module, "_MOST_SCRATCH", 500)
    with pytest.raises(Unsupported, match="bytes at once"):
        as_kernel(jnp.sin, normal(100))
