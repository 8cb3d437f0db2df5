"""A program over scalars. Constants are folded and equal nodes shared as it is built, so it stays small."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from purejaxgdpo.kernels.instructions import INSTRUCTIONS

BOOL, INT = np.dtype(bool), np.dtype(np.int32)
MOST_NODES = 2_500_000
_COMMUTATIVE = ("add", "mul", "and", "or", "xor", "eq", "ne")


class Unsupported(Exception):
    """There can be no kernel. The message says why."""


def _operator(op: str, swapped: bool = False) -> Callable[["Node", Any], "Node"]:
    def apply(self: "Node", other: object) -> "Node":
        if isinstance(other, np.ndarray):
            return NotImplemented  # NumPy comes back with each element.
        operands = self, self.like(other)
        return self.graph.apply(op, *(operands[::-1] if swapped else operands))

    return apply


class Node:
    """One scalar. `op` is an instruction, or "constant", "input" or "carry", which `detail` then describes.

    It may also be a "result", whose operand is the "call" of a routine. A call has no value itself.
    """

    __slots__ = ("detail", "dtype", "graph", "is_swapped", "number", "op", "operands")

    def __init__(self, graph: "Graph", op: str, dtype: np.dtype, operands: tuple["Node", ...], detail: Any) -> None:
        self.graph, self.op, self.dtype, self.operands, self.detail = graph, op, dtype, operands, detail
        self.number = graph.count = graph.count + 1  # Always above those of its operands.
        self.is_swapped = False
        if self.number > MOST_NODES:
            raise Unsupported(f"it has more than {MOST_NODES:,} scalar operations")

    @property
    def value(self) -> Any:
        """None unless it is a constant."""
        return self.detail if self.op == "constant" else None

    @property
    def as_written(self) -> tuple["Node", ...]:
        """Its operands, in the order that they had before they were sorted."""
        return self.operands[::-1] if self.is_swapped else self.operands

    def like(self, other: object) -> "Node":
        return other if isinstance(other, Node) else self.graph.constant(other, self.dtype)

    __add__, __sub__, __mul__, __truediv__, __mod__ = map(_operator, ("add", "sub", "mul", "div", "rem"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(op, True) for op in ("add", "sub", "mul", "div"))
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_operator, ("and", "or", "xor", "shl", "shr"))
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("lt", True), _operator("le", True)
    equals, differs = _operator("eq"), _operator("ne")  # `==` stays identity, by which nodes are shared.

    def __neg__(self) -> "Node":
        return self.graph.apply("neg", self)

    def __invert__(self) -> "Node":
        return self ^ ~self.dtype.type(0)

    def __abs__(self) -> "Node":
        return self.graph.apply("abs", self) if self.dtype.kind == "f" else (self < 0).select(-self, self)

    def __bool__(self) -> bool:
        raise TypeError("A node has no truth value yet. Use its `select`.")

    def select(self, if_true: Any, if_false: Any) -> "Node":
        typed = if_true if isinstance(if_true, Node) else if_false
        return self.graph.apply("select", self, typed.like(if_true), typed.like(if_false))

    def call(self, op: str, *others: "Node") -> "Node":
        return self.graph.apply(op, self, *others)

    def to(self, dtype: DTypeLike, op: str = "convert") -> "Node":
        """Its value as another type; with "bitcast", its bits."""
        return self if self.dtype == dtype else self.graph.apply(op, self, detail=np.dtype(dtype))


@dataclasses.dataclass(eq=False)
class Loop:
    """do { carries ← nexts } while any lane's `again`. Afterwards, the body's nodes have their last round's values."""

    first_number: int  # Lower numbers are from before the loop.
    starts: Sequence[Node]
    carries: Sequence[Node] = ()
    nexts: Sequence[Node] = ()
    again: Any = None


@dataclasses.dataclass(eq=False)
class Routine:
    """Code that is written once and called many times. Its nodes are in a graph of their own, which has no loop."""

    inputs: Sequence[Node]
    outputs: Sequence[Node]  # Each is computed, and differs from the others.
    order: Sequence[Node] = ()  # Nodes to compute first, where that suits the registers better than output by output.

    @functools.cached_property
    def size(self) -> int:
        return sum(bool(node.operands) for node in needed(self.outputs))


class Call(NamedTuple):
    """The detail of a "call" node."""

    routine: Routine
    results: Sequence[Node]


class Graph:
    def __init__(self, fold_zeros: bool) -> None:
        """`fold_zeros` takes x · 0 for 0, which removes most of a robot's model but is wrong if x is not finite."""
        self.count, self.fold_zeros = 0, fold_zeros
        self.zeroed: set[Node] = set()  # Each such x.
        self.calls_and_loops: list[int] = []  # The numbers at which they were made.
        self._known: dict[Any, Node] = {}
        self.active = self.constant(True, BOOL)  # The lanes for which the code being traced counts.

    def constant(self, value: object, dtype: np.dtype) -> Node:
        value = dtype.type(value)
        key = dtype, value.tobytes()
        if key not in self._known:
            self._known[key] = Node(self, "constant", dtype, (), value)
        return self._known[key]

    def input(self, dtype: np.dtype, place: Any) -> Node:
        return Node(self, "input", dtype, (), place)

    def apply(self, op: str, *operands: Node, detail: Any = None) -> Node:
        is_swapped = op in _COMMUTATIVE and _rank(operands[0]) > _rank(operands[1])
        if is_swapped:
            operands = operands[::-1]
        key = op, operands, detail
        if (node := self._known.get(key)) is None:
            node = self._known[key] = self._new(op, operands, detail)
            if node.operands is operands:
                node.is_swapped = is_swapped
        return node

    def loop(self, starts: Sequence[Node], body: Callable[[list[Node]], tuple[Sequence[Node], Node]]) -> Sequence[Node]:
        """`body(carries)` gives the next carries, and whether to go again. Gives the last ones."""
        loop = Loop(self.count + 1, starts)
        self.calls_and_loops.append(loop.first_number)
        loop.carries = [Node(self, "carry", start.dtype, (), (loop, index)) for index, start in enumerate(starts)]
        loop.nexts, loop.again = body(list(loop.carries))
        return loop.nexts

    def call(self, routine: Routine, operands: Sequence[Node]) -> list[Node]:
        results: list[Node] = []
        call = Node(self, "call", BOOL, tuple(operands), Call(routine, results))
        results += [Node(self, "result", output.dtype, (call,), None) for output in routine.outputs]
        self.calls_and_loops.append(call.number)
        return results

    def _new(self, op: str, operands: tuple[Node, ...], detail: Any) -> Node:
        instruction = INSTRUCTIONS[op]
        dtype = instruction.dtype(operands[-1].dtype, detail)
        if all(operand.op == "constant" for operand in operands):
            values = [operand.detail for operand in operands]
            return self.constant(instruction.fold(*values, *[detail] * (detail is not None)), dtype)
        simpler = self._simplified(op, *operands)
        return Node(self, op, dtype, operands, detail) if simpler is None else simpler

    def _simplified(self, op: str, a: Node, b: Any = None, c: Any = None) -> Node | None:
        """A constant comes second in a commutative operation. The sign of a zero may change, as it does in XLA."""
        if op == "select":
            return b if b is c else None if a.value is None else b if a.value else c
        if b is None:
            return a.operands[0] if op == a.op == "neg" else None
        known, is_float = b.value, a.dtype.kind == "f"
        if op in ("add", "sub", "or", "xor", "shl", "shr") and known == 0:
            return a
        if op == "sub" and a.value == 0:
            return -b
        if op in ("add", "sub") and b.op == "neg":
            return a - b.operands[0] if op == "add" else a + b.operands[0]
        if op == "add" and a.op == "neg":
            return b - a.operands[0]
        if op in ("mul", "div") and known == 1:
            return a
        if op == "mul" and known == -1:
            return -a
        if op == "mul" and "neg" in (a.op, b.op):
            return -(a.operands[0] * b) if a.op == "neg" else -(a * b.operands[0])
        for mask, x in ((a, b), (b, a)) if op == "mul" else ():
            if mask.op == "convert" and mask.operands[0].dtype == BOOL:  # As in XLA, a mask of 0 hides even a NaN.
                return mask.operands[0].select(x, 0)
        if op == "div" and is_float and known is not None and 1e-30 < abs(known) < 1e30:
            return a * (1 / known)
        if is_float and self.fold_zeros and ((op == "mul" and known == 0) or (op == "div" and a.value == 0)):
            self.zeroed.add(a if op == "mul" else b)
            return a.like(0)
        if op in ("and", "mul") and not is_float and known == 0:
            return b
        if op in ("and", "or") and (a is b or (a.dtype == BOOL and known)):
            return a if op == "and" else b
        return None


def _rank(node: Node) -> tuple[bool, int]:
    return node.op == "constant", node.number


def sources(node: Node) -> Sequence[Node]:
    """The nodes that this one needs."""
    if node.op != "carry":
        return node.operands
    loop, index = node.detail
    return loop.starts[index], loop.nexts[index], loop.again


def needed(roots: Sequence[Node], since: int = 0) -> set[Node]:
    """All that `roots` need. Nodes numbered below `since` are included, but not looked into."""
    found, waiting = set(roots), list(roots)
    while waiting:
        if (node := waiting.pop()).number >= since:
            for source in sources(node):
                if source not in found:
                    found.add(source)
                    waiting.append(source)
    return found
