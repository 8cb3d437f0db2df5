"""Each rule of the kernel compiler, and random programs of them, against JAX."""

import itertools
import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from purejaxgdpo.core import jax_helpers
from purejaxgdpo.kernels import build, kernel, machine
from purejaxgdpo.kernels.interpreter import RULES

NAMES = (f"test_kernel_{number}" for number in itertools.count())
ROWS = 37  # Leaves a part of a block at every width.
SPECIAL = [0.0, 1.0, -1.0, 0.5, -2.5, 1e-20, 1e20, np.inf, -np.inf, np.nan]


def as_kernel(function, *examples, lanes=None):
    """`vmap(function)` through the compiler alone, with no check and no fallback."""
    jaxpr = jax.make_jaxpr(lambda *x: jax.tree.leaves(function(*x)))(*(x[0] for x in examples))
    processor = build.processor()
    built, text = kernel.translate(next(NAMES), jaxpr, lanes if lanes and processor is machine else processor.lanes())
    processor.register(built.name, processor.compile_text(text))
    return jax.jit(lambda *x: built(len(x[0]), dict(enumerate(x)), dict(enumerate(jaxpr.out_avals)), threads=1))


def by_jax(function):
    """On the CPU, as the check has it: a GPU rounds its products, and orders NaNs in its own way."""
    mapped = jax.jit(jax.vmap(function))
    return lambda *x: mapped(*jax.device_put(x, jax.devices("cpu")[0]))


def assert_agree(ours, theirs, tolerance=2e-5):
    for a, b in zip(ours, jax.tree.leaves(theirs), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if a.dtype.kind == "f":
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance / 10)
        else:
            np.testing.assert_array_equal(a, b)


def draws(seed, special=False):
    """Two float matrices, and integers of which some are out of their range."""
    random = np.random.default_rng(seed)
    x, y = (random.normal(size=(2, ROWS, 3, 4)) * 2).astype(np.float32)
    i = random.integers(-5, 7, (ROWS, 4)).astype(np.int32)
    if special:
        x, y = (
            np.where(random.random(a.shape) < 0.4, random.choice(SPECIAL, a.shape), a).astype(np.float32)
            for a in (x, y)
        )
        i = np.where(random.random(i.shape) < 0.3, random.choice([-(2**31), 2**31 - 1, 31, 32], i.shape), i).astype(
            np.int32
        )
    return x, y, i


def every(names, *operands):
    return [getattr(lax, name)(*operands) for name in names.split()]


def spd(x):
    return x @ x.T + 4 * jnp.eye(3)


def key_of(i):
    return jax.random.wrap_key_data(i[:2].astype(jnp.uint32))


@jax.custom_vjp
def with_vjp(x):
    return 2 * x


with_vjp.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
TABLE = np.arange(60, dtype=np.float32).reshape(10, 6) ** 2
CONSTANTS = np.array(SPECIAL, np.float32)

# These also get infinities, NaNs and extreme integers.
EXACT_CASES = {
    "arithmetic": lambda x, y, i: every("add sub mul div rem max min atan2 nextafter lt le gt ge eq ne", x, y),
    "rounding": lambda x, y, i: [
        *every("neg abs sign floor ceil round is_finite square", x),
        jnp.round(x),
        lax.clamp(y, x, 1.0),
    ],
    "powers": lambda x, y, i: [
        *every("sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic", x),
        x**3,
        x**-2,
        x**2.0,
        x**y,
    ],
    "angles": lambda x, y, i: [*every("asin acos atan", x), *every("sin cos tan", jnp.where(abs(x) == 1e20, 1e6, x))],
    "special": lambda x, y, i: [*every("sinh cosh tanh asinh acosh atanh erf erfc erf_inv", x), lax.lgamma(abs(x) + 3)],
    "integers": lambda x, y, i: [
        every("add sub mul div rem max min lt ge bitwise_and bitwise_or bitwise_xor", a, a[::-1])
        + every("shift_left shift_right_logical shift_right_arithmetic", a, a[::-1])
        + every("neg sign bitwise_not", a)
        for a in (i, i.astype(jnp.uint32), i.astype(jnp.int8))
    ],
    "conversions": lambda x, y, i: [
        [a.astype(dtype) for a in (x, i, x > y, i.astype(jnp.uint8)) for dtype in (bool, "i1", "i4", "u4", "f4")],
        lax.bitcast_convert_type(i, jnp.uint32),
        abs(i),
    ],
    "constants": lambda x, y, i: [
        [x[0, 0] * CONSTANTS, x[0, 0] + CONSTANTS, CONSTANTS - x[0, 0], CONSTANTS / x[0, 0], x[0, 0] / CONSTANTS],
        every("exp log abs floor sign atan", CONSTANTS)
        + every("div rem max", jnp.arange(-3, 3), jnp.array([2, 2, 0, 1, -1, -3])),
        lax.convert_element_type(CONSTANTS * 1, jnp.int32),
    ],
    "selection": lambda x, y, i: [jnp.where((x > 0) & ~(y > 0) | (x == y), x, y), lax.select_n(i % 3, *x), x * (y > 0)],
    "movement": lambda x, y, i: [
        [
            x.T,
            x[::-1, 1::2],
            jnp.tile(x, (2, 1)),
            jnp.concatenate([x, y], 1),
            jnp.stack([x, y], 1),
            jnp.split(x, [1], 1),
        ],
        [lax.pad(x, y[0, 0], ((1, -1, 0), (-1, 2, 2))), lax.reshape(x, (12,), (1, 0)), x[:, None, :1] + jnp.arange(4)],
        [
            jnp.unstack(x, axis=1),
            jnp.copy(x),
            lax.stop_gradient(x),
            lax.optimization_barrier((x, i)),
            x[:0],
            jnp.zeros(3),
        ],
    ],
    "gather": lambda x, y, i: [
        [x[i], x[i[0], i[1]], x[:, i], jnp.take(x, i, 1, mode="fill"), jnp.take_along_axis(x, i[:3, None] % 4, 1)],
        [
            lax.dynamic_slice(x, i[:2], (2, 3)),
            x[np.array([2, 0])],
            jnp.asarray(TABLE)[i[0], i[1:]],
            jnp.asarray(TABLE > 99)[i],
        ],
    ],
    "scatter": lambda x, y, i: [
        [
            x.at[i[0], i[1]].set(y[0, 0]),
            x.at[i[0]].set(y[0], mode="clip"),
            lax.dynamic_update_slice(x, y[:2, :2], i[:2]),
        ],
        [
            x.at[:, i].min(y),
            x.at[:, i].max(y),
            i.at[i].add(1),
            i.at[i].subtract(i),
            i.at[i].multiply(2),
            x.at[1, ::2].set(0),
        ],
    ],
    "order": lambda x, y, i: [
        [jnp.sort(x, 0), jnp.argsort(i), jnp.lexsort((x[0], i % 2)), lax.top_k(jnp.nan_to_num(x), 2), lax.top_k(i, 3)],
        [jnp.searchsorted(jnp.sort(x[0]), y, side) for side in ("left", "right")],
        [x.argmax(0), x.argmin(1), i.argmax(), x.max(), x.min(0), lax.cummax(x, 1), lax.cummin(i, reverse=True)],
        [(x > 0).any(1), (x > 0).all(0), jnp.bitwise_xor.reduce(i), (x > 0).argmax(1), x[:0].sum(0)],
        [jnp.sort(x[:0], 1).sum(), jnp.cumsum(x[:0], 1).sum()],
    ],
    "random bits": lambda x, y, i: [
        jax.random.key_data(jax.random.split(key_of(i), (2, 2))),
        jax.random.key_data(jax.random.fold_in(jax.random.key(i[3]), i[2])),
        [jax.random.bits(key_of(i), (5,), dtype) for dtype in ("u1", "u4")],
        [jax.random.randint(key_of(i), (3,), 0, 7), jax.random.permutation(jax.random.clone(key_of(i)), 5)],
    ],
}
CASES = {
    **EXACT_CASES,
    "sums": lambda x, y, i: [x.sum(), x.sum(0), x.prod(1), jnp.cumsum(x, 1), lax.cumprod(x, 0, reverse=True)],
    "products": lambda x, y, i: [
        x @ y.T,
        jnp.einsum("ab,ab->a", x, y),
        jnp.einsum("ab,ac->cab", x, y),
        i @ i,
        x[:, :0] @ y[:0],
    ],
    "solves": lambda x, y, i: [
        [jnp.linalg.cholesky(spd(x)), jax.scipy.linalg.solve(spd(x), y, assume_a="pos"), jnp.linalg.inv(spd(x)[::-1])],
        [jnp.linalg.solve(spd(x)[:, ::-1], y), lax.linalg.lu(spd(x)[::-1])],
        [
            lax.linalg.triangular_solve(spd(x), y[:, :3], left_side=left, lower=lower, transpose_a=flipped)
            for left, lower, flipped in itertools.product((True, False), repeat=3)
        ],
    ],
    "random draws": lambda x, y, i: [
        [draw(key_of(i), (3,)) for draw in (jax.random.normal, jax.random.uniform, jax.random.exponential)],
        [jax.random.bernoulli(key_of(i), 0.3, (3,)), jax.random.categorical(key_of(i), x)],
    ],
    "calls": lambda x, y, i: [
        jax.jit(jnp.sin)(x),
        jax.nn.relu(x),
        with_vjp(x),
        jax.checkpoint(jnp.cos)(x),
        jax.grad(lambda x: (x * x * y).sum())(x),
    ],
    "branches": lambda x, y, i: [
        lax.switch(i[0], [jnp.sin, jnp.abs, jnp.negative], x),
        lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos),
    ],
    "scans": lambda x, y, i: [
        lax.scan(lambda c, row: (0.5 * c + row, c * row), y[0], x, reverse=True),
        lax.scan(lambda c, _: ((c[1], 0.9 * jnp.cos(c[0]), c[0].sum()), None), (x, y, 0.0), length=400),
        lax.scan(lambda c, t: (0.5 * jnp.sin(c + t), c[0, 0]), x, jnp.linspace(0, y[0, 0], 300), reverse=True),
    ],
    "whiles": lambda x, y, i: [
        lax.while_loop(
            lambda c: c[0] < i[0], lambda c: (c[0] + 1, lax.fori_loop(0, c[0], lambda n, z: z / 2 + n, c[1])), (0, x)
        ),
    ],
}


@pytest.mark.parametrize("name", CASES)
def test_the_rules_agree_with_jax(name):
    ours, theirs = as_kernel(CASES[name], *draws(0)), by_jax(CASES[name])

    @given(st.integers(0, 2**32), st.booleans())
    def agree(seed, special):
        inputs = draws(seed, special and name in EXACT_CASES)
        assert_agree(
            ours(*inputs), theirs(*inputs), 2e-4 if name in ("solves", "special", "sums", "products") else 2e-5
        )

    agree()


def test_the_cases_reach_every_rule():
    jaxprs = [jax.make_jaxpr(case)(*(x[0] for x in draws(0))).jaxpr for case in CASES.values()]
    reached = {equation.primitive.name for jaxpr in jaxprs for equation in jax_helpers.equations(jaxpr)}
    inside_other_rules = {"threefry2x32", "iota_2x32_shape"}
    only_hand_on = {
        "checkpoint",
        "closed_call",
        "custom_vmap_call",
        "device_put",
        "empty",
        "name",
        "reshard",
        "sharding_constraint",
    }
    assert set(RULES) - reached <= inside_other_rules | only_hand_on | {"one_minus_square"}


def test_a_loop_in_a_branch_does_not_wait_for_the_lanes_that_skip_it():
    def countdown(n):
        return lax.cond(
            n >= 0, lambda: lax.while_loop(lambda c: c[0] != 0, lambda c: (c[0] - 1, c[1] + 2), (n, 0))[1], lambda: -1
        )

    n = np.array([3, -1, 0, -2.5, 7], np.float32)
    np.testing.assert_array_equal(as_kernel(countdown, n)(n)[0], [6, -1, 0, -1, 14])


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("sin", -1e5, 1e5), ("cos", -7, 7), ("arctan", -50, 50), ("arccos", -1, 1), ("exp", -80, 80), ("log", 1e-3, 9)],
)
def test_the_polynomials_are_within_a_few_roundings_of_the_truth(name, low, high):
    x = np.linspace(low, high, 100_001, dtype=np.float32)
    np.testing.assert_allclose(as_kernel(getattr(jnp, name), x)(x)[0], getattr(np, name)(x.astype(float)), rtol=4e-7)


def test_float64_keeps_its_precision():
    with jax.enable_x64(True):
        x, y, i = draws(0)
        inputs = x.astype(float), y.astype(float), i.astype(int)
        for name in ("powers", "angles", "gather", "solves"):
            assert_agree(as_kernel(CASES[name], *inputs)(*inputs), by_jax(CASES[name])(*inputs), 1e-11)


# Each keeps a [3, 4] array's values moderate, and is continuous, so that rounding isn't amplified.
STEPS = [
    lambda a, b, i: a + b,
    lambda a, b, i: jnp.sin(a) * b,
    lambda a, b, i: -a * np.array([0, 1, -1, 0.5], np.float32) - b,
    lambda a, b, i: jnp.maximum(a, b[::-1]),
    lambda a, b, i: a / (1 + b**2),
    lambda a, b, i: jnp.tanh(a @ b.T) @ b / 3,
    lambda a, b, i: jnp.where(i > 0, a, b),
    lambda a, b, i: a.at[i[0] % 3].add(b[i[1]]),
    lambda a, b, i: jnp.sort(a) - b.mean(0),
    lambda a, b, i: lax.cond(i[2] > 0, lambda: b, lambda: jnp.roll(a, 1)),
    lambda a, b, i: lax.fori_loop(0, i[3], lambda n, c: c / 2 + b[n % 3], a),
    lambda a, b, i: lax.scan(lambda c, _: (c / 2 + jnp.cos(b), None), a, length=200)[0],
]


@given(
    st.lists(
        st.tuples(st.sampled_from(range(len(STEPS))), st.integers(0, 9), st.integers(0, 9)), min_size=3, max_size=10
    ),
    st.sampled_from([4, 8, 16]),
)
def test_a_random_program_agrees_with_jax_at_any_width(steps, lanes):
    def program(x, y, i):
        values = [x, y]
        for step, a, b in steps:
            values.append(STEPS[step](values[-1 - a % len(values)], values[b % len(values)], i))
        return values[-1], values[len(values) // 2]

    inputs = draws(len(steps))
    assert_agree(as_kernel(program, *inputs, lanes=lanes)(*inputs), by_jax(program)(*inputs), 2e-4)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="It reads x86 machine code.")
def test_the_width_follows_the_processor_and_each_compiles_for_its_own(monkeypatch):
    jaxpr = jax.make_jaxpr(CASES["angles"])(*(x[0] for x in draws(0)))
    for cpu, flags, lanes in (
        ("x86-64-v4", ("avx512f", "avx2"), 16),
        ("x86-64-v3", ("avx2",), 8),
        ("x86-64-v2", (), 4),
    ):
        monkeypatch.setattr(machine, "_features", lambda flags=flags: dict.fromkeys(flags, True))
        assert machine.lanes() == lanes
        module = machine.llvm().parse_assembly(kernel.translate("unused", jaxpr, lanes)[1])
        assembly = machine.target(cpu, "").emit_assembly(module)
        assert ("zmm" in assembly, "ymm" in assembly or lanes == 16) == (lanes == 16, lanes >= 8)
