"""Primitives that treat each element alone."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from purejaxgdpo.kernels import functions
from purejaxgdpo.kernels.graph import Node, Unsupported
from purejaxgdpo.kernels.instructions import C_FUNCTIONS
from purejaxgdpo.kernels.interpreter import Interpreter, Scalars, each, rule, scalar_type

SCALAR_FUNCTIONS: dict[str, Callable[..., Node]] = {
    **{name: lambda x, *rest, name=name: x.call(name, *rest) for name in (*C_FUNCTIONS, "sqrt", "floor", "ceil")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", "lt", "le", "gt", "ge")},
    **{name: getattr(functions, name) for name in ("sin", "cos", "atan2", "exp", "log", "erf_inv", "sign")},
    "add_any": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "eq": Node.equals,
    "ne": Node.differs,
    "lt_to": lambda a, b: functions.total_order(a) < functions.total_order(b),
    "le_to": lambda a, b: functions.total_order(a) <= functions.total_order(b),
    "div": functions.divide,
    "rem": functions.remainder,
    "pow": functions.power,
    "max": functions.maximum,
    "min": functions.minimum,
    "clamp": lambda low, x, high: functions.minimum(functions.maximum(x, low), high),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "rsqrt": lambda x: 1 / x.call("sqrt"),
    "exp2": lambda x: functions.exp(x * math.log(2)),
    "logistic": lambda x: 1 / (1 + functions.exp(-x)),
    "atan": lambda x: functions.atan2(x, x.like(1)),
    "asin": lambda x: functions.atan2(x, functions.cathetus(x)),
    "acos": lambda x: functions.atan2(functions.cathetus(x), x),
    "is_finite": lambda x: abs(x) < math.inf,
    "shift_left": functools.partial(functions.shift, left=True),
    "shift_right_logical": functions.shift,
    "shift_right_arithmetic": functools.partial(functions.shift, signed=True),
}


@rule(*SCALAR_FUNCTIONS)
def _scalar_function(_: Interpreter, equation: JaxprEqn, *operands: Scalars) -> Scalars:
    if equation.params.get("out_dtype") is not None:  # A product may ask for a wider type.
        operands = tuple(each(lambda x: x.to(equation.params["out_dtype"]), array) for array in operands)
    return each(SCALAR_FUNCTIONS[equation.primitive.name], *operands)


@rule("integer_pow")
def _integer_pow(_: Interpreter, equation: JaxprEqn, x: Scalars) -> Scalars:
    return each(lambda x: functions.whole_power(x, equation.params["y"]), x)


@rule("round")
def _round(_: Interpreter, equation: JaxprEqn, x: Scalars) -> Scalars:
    to_even = equation.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
    return each(operator.methodcaller("call", "round") if to_even else functions.round_away_from_zero, x)


@rule("convert_element_type")
def _convert(_: Interpreter, equation: JaxprEqn, x: Scalars) -> Scalars:
    dtype = scalar_type(equation.params["new_dtype"])
    return each(lambda x: x.differs(0) if dtype.kind == "b" != x.dtype.kind else x.to(dtype), x)


@rule("bitcast_convert_type")
def _bitcast(_: Interpreter, equation: Any, x: Scalars) -> Scalars:
    if x.shape != equation.outvars[0].aval.shape:
        raise Unsupported("it has no rule for a bitcast to another width")
    return each(lambda x: x.to(scalar_type(equation.params["new_dtype"]), "bitcast"), x)


@rule("select_n")
def _select(_: Interpreter, equation: JaxprEqn, which: Scalars, *cases: Scalars) -> Scalars:
    return each(choose, which, *cases)


def choose(which: Node, *cases: Node) -> Node:
    if which.dtype.kind == "b":
        return which.select(cases[-1], cases[0])
    chosen = cases[0]
    for index, case in enumerate(cases[1:], 1):
        chosen = which.equals(index).select(case, chosen)
    return chosen
