"""The JAX primitive that calls a program: its kernel where that can run, and otherwise JAX's own equations."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, batching, mlir, partial_eval

from purejaxgdpo.kernels import gpu, machine

# Its operands are the inputs numbered in `given`, and its results the outputs in `wanted`. All have `axes` batch axes.
kernel_call = core.Primitive("kernel_call")
kernel_call.multiple_results = True


def _as_jax(
    *operands: Array,
    program: Any,
    given: Sequence[int],
    wanted: Sequence[int],
    axes: int,
    anew: bool = False,
    **_: Any,
) -> Any:
    function = program.function if anew else core.jaxpr_as_fun(program.jaxpr)

    def one(*operands: Array) -> list[Array]:
        known = dict(zip(given, operands, strict=True))  # The others were found to have no effect.
        inputs = [known[i] if i in known else jnp.zeros(x.shape, x.dtype) for i, x in enumerate(program.jaxpr.in_avals)]
        outputs = function(*inputs)
        return [jnp.asarray(outputs[index], program.jaxpr.out_avals[index].dtype) for index in wanted]

    return functools.reduce(lambda inner, _: jax.vmap(inner), range(axes), one)(*operands)


@kernel_call.def_abstract_eval
def _result_types(*operands: Any, program: Any, wanted: Sequence[int], axes: int, **_: object) -> list[Any]:
    """Like the operands, so that inside a `shard_map` they vary over the same devices."""
    like, avals = operands[0], program.jaxpr.out_avals
    like = like.update(weak_type=False, sharding=like.sharding.update(spec=jax.P()))
    return [like.update(shape=like.shape[:axes] + avals[index].shape, dtype=avals[index].dtype) for index in wanted]


@functools.lru_cache(64)
def _jitted(**params: Any) -> Callable[..., Any]:
    return jax.jit(functools.partial(kernel_call.bind, **params))


@kernel_call.def_impl
def _eagerly(*operands: Array, **params: Any) -> Any:
    return _jitted(**params)(*operands)


def _batched(operands: Sequence[Array], dimensions: Sequence[int | None], *, axes: int, **params: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, dimensions, strict=True) if axis is not None)
    operands = [batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, dimensions, strict=True)]
    results = kernel_call.bind(*operands, axes=axes + 1, **params)
    return results, [0] * len(results)


def _derivative(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    """From the Python function, whose own derivative rules and `shard_map` types then apply as they always did."""
    moving = {index: tangent for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def of_moving(changed: dict[int, Array]) -> Any:
        return _as_jax(*(changed.get(index, x) for index, x in enumerate(operands)), anew=True, **params)

    results, changes = jax.jvp(of_moving, ({index: operands[index] for index in moving},), (moving,))
    return results, [ad.Zero(jax.typeof(x)) if x.dtype == jax.dtypes.float0 else x for x in changes]


def _pruned(is_used: Sequence[bool], equation: JaxprEqn) -> tuple[list[bool], Any]:
    """A simulator's state is mostly results that the next step computes again, and never reads."""
    params = equation.params
    if not any(is_used):
        return [False] * len(equation.invars), None
    wanted = tuple(itertools.compress(params["wanted"], is_used))
    kernel = params["program"].kernel(params["required"])
    needs = {params["given"][0], *(kernel.needs(wanted) if kernel else params["given"])}  # One tells the batch's shape.
    is_read = [index in needs for index in params["given"]]
    return is_read, equation.replace(
        invars=list(itertools.compress(equation.invars, is_read)),
        outvars=list(itertools.compress(equation.outvars, is_used)),
        params=params | {"given": tuple(itertools.compress(params["given"], is_read)), "wanted": wanted},
    )


def _lowered(for_gpu: bool, context: Any, *values: Any, **params: Any) -> Any:
    program, module = params["program"], context.module_context
    # A kernel is for the default device. And an exported program must run in a process that doesn't have its code.
    can_run = for_gpu == gpu.is_default() and not module.lowering_parameters.for_export
    kernel = program.kernel(params["required"]) if can_run else None
    if kernel is None:
        return mlir.lower_fun(_as_jax)(context, *values, **params)
    devices = getattr(module.axis_context, "num_devices", None) or module.axis_context.mesh.size

    def as_kernel(*operands: Array) -> list[Array]:
        batch = operands[0].shape[: params["axes"]]
        inputs = {
            i: x.reshape(math.prod(batch), *x.shape[len(batch) :])
            for i, x in zip(params["given"], operands, strict=True)
        }
        wanted = {index: program.jaxpr.out_avals[index] for index in params["wanted"]}
        results = kernel(math.prod(batch), inputs, wanted, threads=machine.cores() // devices)
        return [x.reshape(*batch, *x.shape[1:]) for x in results]

    return mlir.lower_fun(as_kernel)(context, *values)


batching.primitive_batchers[kernel_call] = _batched
ad.primitive_jvps[kernel_call] = _derivative
partial_eval.dce_rules[kernel_call] = _pruned
mlir.register_lowering(kernel_call, mlir.lower_fun(_as_jax))
mlir.register_lowering(kernel_call, functools.partial(_lowered, False), platform="cpu")
mlir.register_lowering(kernel_call, functools.partial(_lowered, True), platform="cuda")
