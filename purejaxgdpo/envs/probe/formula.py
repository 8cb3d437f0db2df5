"""Reading a traced step: which logged scalars its reward is a sum of, and what its end compares.

A trial can't show the factor of a bonus that random actions never earn, nor a limit that they never reach. This can.
"""

import dataclasses
import math
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from purejaxgdpo import kernels
from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.jax_helpers import is_key
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.kernels import stages
from purejaxgdpo.kernels.fingerprint import fingerprint

_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_UNCHANGED = ("reshape", "squeeze", "broadcast_in_dim", "reduce_sum", "copy", "stop_gradient", "slice", "concatenate")
_ARITHMETIC: dict[str, Any] = {
    "ne": operator.ne,
    "gt": operator.gt,
    "not": operator.not_,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": np.divide,
    "neg": operator.neg,
}
_GUARD = 1e4  # A clip this far out only guards against a blow-up.
_COMPARISONS = ("ge", "gt", "le", "lt", "eq", "ne")
_LOGIC = ("and", "or", "not", "select_n", "max", "add", "sub", "mul", "convert_element_type", *_COMPARISONS)


@dataclasses.dataclass(eq=False)
class Node:
    """A value of the program. A known scalar is a float instead."""

    operation: str
    inputs: tuple["Node | float", ...] = ()
    size: int = 1


Value = Node | float


class Formula(NamedTuple):
    reward: Value
    logged: dict[str, Value]
    terminated: Value
    truncated: Value
    observation: list[Value]
    after: list[Value]  # The state's arrays.
    before: list[Value] = []  # noqa: RUF012 - It is never changed.
    action: Value = 0.0


def trace(env: Env, shared: bool = False) -> Formula:
    """With `shared`, what the step computes twice is one node."""

    def outputs(key: Array, state: PyTree, action: Array) -> Formula:
        step = env.step(key, state, action)
        logged: Any = {**(step.metrics or {}), **step.rewards}
        ends: Any = step.terminated, step.truncated
        arrays = jax.tree.leaves(step.observation), jax.tree.leaves(step.state)
        return Formula(step.native_reward, logged, ends[0], ends[1], *arrays)  # type: ignore[arg-type]

    key = jax.eval_shape(jax.random.key, 0)
    state, action = kernels.shapes_of(
        jax.eval_shape(lambda key: (env.reset(key)[0], env.action_space.random(key)), key)
    )
    jaxpr, shapes = jax.make_jaxpr(outputs, return_shape=True)(key, state, action)
    inputs: list[Value] = [Node("input", size=aval.size) for aval in jaxpr.in_avals]
    found = jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(jaxpr, inputs, {} if shared else None))
    return found._replace(before=inputs[1:-1], action=inputs[-1])


def _constant(array: Any, known: dict[Any, Any] | None) -> Value:
    if isinstance(array, jax.core.Tracer) or is_key(array):
        return Node("constant", size=np.size(array))
    if np.size(array) == 1:
        return float(np.asarray(array).item())
    node = Node("constant", size=np.size(array))
    return node if known is None else known.setdefault(fingerprint(np.asarray(array)), node)


def _evaluate(closed: Any, inputs: list[Value], known: dict[Any, Any] | None) -> list[Value]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = {var: _constant(x, known) for var, x in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)}
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Value:
        return _constant(atom.val, known) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        name, params, operands = equation.primitive.name, equation.params, list(map(read, equation.invars))
        if isinstance(params.get("program"), kernels.Program):
            results = _evaluate(params["program"].jaxpr, operands, known)
        elif name == "custom_vmap_call":
            results = _evaluate(params["call"], operands, known)
        elif name in _CALLS or (name == "scan" and params["length"] == 1):
            results = _evaluate(params.get("jaxpr") or params["call_jaxpr"], operands, known)
        elif name == "convert_element_type" and _loses_nothing(equation) and isinstance(operands[0], Node):
            results = operands
        else:
            results = [_apply(name, operands, output.aval) for output in equation.outvars]
            if known is not None and not any(map(stages.is_large, core.jaxprs_in_params(params))):
                results = known.setdefault((name, fingerprint(list(params.items())), *operands), results)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _loses_nothing(conversion: Any) -> bool:
    return conversion.invars[0].aval.dtype == bool or jnp.issubdtype(conversion.outvars[0].aval.dtype, jnp.floating)


def _apply(name: str, operands: list[Value], aval: Any) -> Value:
    size = getattr(aval, "size", 0)
    if len(operands) == 1 and name in _UNCHANGED and size == getattr(operands[0], "size", 1):
        return operands[0]
    if name == "add" and 0.0 in operands and size == getattr(other := operands[operands[0] == 0.0], "size", 1):
        return other
    if size == 1 and name in ("and", "or") and 0.0 in operands and aval.dtype == bool:
        return 0.0 if name == "and" else operands[operands[0] == 0.0]
    if size == 1 and all(isinstance(x, float) for x in operands):
        if name == "convert_element_type":
            return float(np.asarray(operands[0]).astype(aval.dtype))
        if name in _ARITHMETIC:
            with np.errstate(all="ignore"):
                return float(_ARITHMETIC[name](*operands))
    return Node(name, tuple(operands), size)


@dataclasses.dataclass
class Sum:
    """The reward as Σ factor · logged + constant, perhaps clipped, and perhaps with a part that is neither."""

    factors: dict[str, float] = dataclasses.field(default_factory=dict)
    constant: float = 0.0
    unlogged: bool = False
    low: float = -math.inf
    high: float = math.inf
    inside_clip: frozenset[str] = frozenset()

    def __add__(self, other: "Sum") -> "Sum":
        factors = {
            name: self.factors.get(name, 0.0) + other.factors.get(name, 0.0) for name in self.factors | other.factors
        }
        clip = self if self.inside_clip else other
        unlogged = self.unlogged or other.unlogged or bool(self.inside_clip and other.inside_clip)
        return Sum(factors, self.constant + other.constant, unlogged, clip.low, clip.high, clip.inside_clip)


def _scalings(node: Node) -> Iterator[tuple[Node, float]]:
    """The node, and each value further in that it is a multiple of, with that multiple."""
    scale = 1.0
    while True:
        yield node, scale
        match node.operation, node.inputs:
            case ("mul", (float(by), Node() as inner)) | ("mul", (Node() as inner, float(by))):
                pass
            case "div", (Node() as inner, float(divisor)) if divisor:
                by = 1 / divisor
            case "neg", (Node() as inner,):
                by = -1.0
            case "select_n", (Node() as inner, 0.0, float(by)):
                pass
            case _:
                return
        node, scale = inner, scale * by


def _summands(node: Node) -> list[tuple[Value, float]]:
    match node.operation, node.inputs:
        case "add" | "add_any", (left, right):
            return [(left, 1.0), (right, 1.0)]
        case "sub", (left, right) if not _is_remembered(right):  # That is progress, which is no sum of its parts.
            return [(left, 1.0), (right, -1.0)]
        case "reduce_sum", (Node("concatenate" | "stack", parts, size),) if size == len(parts):
            return [(part, 1.0) for part in parts]
    return []


def _is_remembered(value: Value) -> bool:
    while isinstance(value, Node) and value.operation == "slice":
        value = value.inputs[0]
    return isinstance(value, Node) and value.operation == "input"


def as_sum(reward: Value, logged: Mapping[str, Value], offered: Collection[str]) -> Sum:
    """Where several logs are multiples of one value, one that is `offered` as a term comes first."""
    cores = {name: list(_scalings(node))[-1] for name, node in logged.items() if isinstance(node, Node)}

    def part(value: Value, factor: float, depth: int) -> Sum:
        if isinstance(value, float):
            return Sum(constant=factor * value)
        chain = dict(_scalings(value))
        *_, (core, scale) = chain.items()
        matches = {
            name: chain[logged[name]] if logged[name] in chain else scale / own  # type: ignore[index]
            for name, (other, own) in cores.items()
            if other is core and (own or logged[name] in chain)
        }
        outermost = {node: rank for rank, node in enumerate(chain)}
        name = min(matches, key=lambda x: (x not in offered, outermost.get(logged[x], len(chain))), default=None)  # type: ignore[arg-type]
        inside = parts(core, factor * scale, depth + 1) if depth < 200 else Sum()
        holds_terms = any(x in offered for x in inside.factors) or (name not in offered and len(inside.factors) > 1)
        if holds_terms or (name is None and inside.factors and not inside.inside_clip):
            return inside
        return Sum({name: factor * matches[name]}) if name else Sum(unlogged=bool(factor * scale))

    def parts(node: Node, factor: float, depth: int) -> Sum:
        match node.operation, node.inputs:
            case ("max" | "min", (float(bound), Node() as inner)) | ("max" | "min", (Node() as inner, float(bound))):
                inside = remembered(inner, factor, depth)
                if abs(bound) >= _GUARD:
                    return inside
                side = "low" if (node.operation == "max") == (factor > 0) else "high"
                return dataclasses.replace(inside, **{side: factor * bound}, inside_clip=frozenset(inside.factors))  # type: ignore[arg-type]
        return sum((remembered(x, factor * sign, depth) for x, sign in _summands(node)), Sum())

    known: dict[tuple[Value, float], Sum] = {}

    def remembered(value: Value, factor: float, depth: int) -> Sum:
        if (value, factor) not in known:
            known[value, factor] = part(value, factor, depth)
        return known[value, factor]

    return part(reward, 1.0, 0)


def unguarded(reward: Value) -> Value:
    """The x of `where(is_broken, −10, x)`, or of several such guards."""
    match reward:
        case Node("select_n", (_, float(), Node() as inner) | (_, Node() as inner, float())):
            return unguarded(inner)
    return reward


def is_idle(value: Value) -> bool:
    """A log that no step changes."""
    return isinstance(value, float) or value.operation == "input"


def _ancestors(values: Collection[Value], through: Collection[str] | None = None) -> Iterator[Node]:
    seen, waiting = set(), list(values)
    while waiting:
        if isinstance(node := waiting.pop(), Node) and node not in seen:
            seen.add(node)
            yield node
            waiting += node.inputs if through is None or node.operation in through else ()


def comparisons(flag: Value) -> dict[Node, float]:
    """The comparisons with a known number that a flag is made of."""
    compared = (node for node in _ancestors([flag], _LOGIC) if node.operation in _COMPARISONS)
    return {node: number for node in compared for number in node.inputs if isinstance(number, float)}


def depends_on(values: Collection[Value], node: Value) -> bool:
    return any(x is node for x in _ancestors(values))


def as_line(value: Value, of: Collection[Value]) -> tuple[Value, float, float] | None:
    """One of these nodes, a factor and a constant, if `value` is that factor times the node plus that constant."""
    if value in of:
        return value, 1.0, 0.0
    match value:
        case Node("add" | "mul" as how, (float(x), inner) | (inner, float(x))) | Node(
            "sub" | "div" as how, (inner, float(x))
        ):
            if (line := as_line(inner, of)) and x:
                by, shift = {"add": (1, x), "sub": (1, -x), "mul": (x, 0), "div": (1 / x, 0)}[how]
                return line[0], line[1] * by, line[2] * by + shift
    return None


def is_switched_by(values: Collection[Value], conditions: Collection[Node]) -> bool:
    """Whether any of `values` comes from a choice that one of `conditions` makes."""
    choices = (node for node in _ancestors(values) if node.operation in ("select_n", "cond") and node.inputs)
    through = (*_LOGIC, "broadcast_in_dim")
    return any(x in conditions for node in choices for x in _ancestors(node.inputs[:1], through))
