"""Things that JAX lacks a short way to say, or says differently from one version to the next."""

import contextlib
import functools
import io
import types
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from purejaxgdpo.core.contract import PyTree

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# XLA's older CPU code generator takes half the time and memory, for slightly slower code. JAX 0.11 has dropped it.
QUICKER_CODE_GENERATOR = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}


def where(condition: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """Choose between two pytrees along their leading axes."""

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, jnp.ndim(a))), a, b)

    return jax.tree.map(choose, if_true, if_false)


def path_name(path: jax.tree_util.KeyPath) -> str:
    """Such as actor/params/output/kernel."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named_leaves(tree: PyTree) -> dict[str, Any]:
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def is_key(x: object) -> bool:
    """Whether an array, or the shape of one, holds typed random keys."""
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


@jax.custom_batching.custom_vmap
def in_any_run(flags: Array) -> Array:
    """`any`, taken over vmapped runs too. A condition that differed between runs would run both of its branches."""
    return flags.any()


@in_any_run.def_vmap
def _in_any_run_batched(axis_size: int, in_batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return in_any_run(flags), False


def in_background(function: Callable[..., Any], *arguments: PyTree) -> Future:
    pool = ThreadPoolExecutor(1)
    result = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return result


def nans_allowed(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For code whose NaNs are by design, such as "no episode has ended". An environment's own are counted instead."""

    @functools.wraps(function)
    def allowed(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        with jax.debug_nans(False), jax.debug_infs(False):
            return function(*arguments, **named)

    return allowed


def allow_old_clip(module: types.ModuleType) -> None:
    """Let one module of a library call `jp.clip` by the keywords that JAX has removed. No other module sees this."""

    def clip(x: Any, a_min: Any = None, a_max: Any = None, **named: Any) -> jax.Array:
        return jnp.clip(x, **{"min": a_min, "max": a_max} | named)

    vars(module)["jp"] = types.SimpleNamespace(**vars(jnp) | {"clip": clip})


@functools.cache
def keep_mjx_on_this_host() -> None:
    """Unless it is told a device, MJX puts models on the first of all hosts', which the others can't reach."""
    with contextlib.redirect_stdout(io.StringIO()):  # It prints a line about each optional backend that it lacks.
        from mujoco.mjx._src import io as loading
    resolve = loading._resolve_impl_and_device

    def resolve_locally(impl: Any, device: Any = None) -> tuple[Any, Any]:
        impl, found = resolve(impl, device)
        return impl, device or jax.local_devices(backend=found.platform)[0]

    loading._resolve_impl_and_device = resolve_locally


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """With those inside its calls, branches and loops."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


@contextlib.contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Stand in for one attribute of a library that offers no hook."""
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
