"""The order in which a graph's nodes are computed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from purejaxgdpo.kernels.graph import Loop, Node, needed


class Carried(NamedTuple):
    carry: Node
    start: Node
    following: Node


class LoopStart(NamedTuple):
    loop: Loop
    carried: Sequence[Carried]


class LoopEnd(NamedTuple):
    loop: Loop
    carried: Sequence[Carried]


Step = Node | LoopStart | LoopEnd


def reads(step: Step) -> Sequence[Node]:
    if isinstance(step, Node):
        return step.operands
    if isinstance(step, LoopStart):
        return [carried.start for carried in step.carried]
    return [step.loop.again, *(carried.following for carried in step.carried)]


class Schedule:
    """Each value comes just before its first use, so that few are held at once.

    A constant is no step, unless it has to be in memory: as an output, or for a call. Nor is a call's result.
    """

    def __init__(self, outputs: Sequence[Node], first: Sequence[Node] = ()) -> None:
        self.live = needed(outputs)
        self.steps: list[Step] = []
        self._done: set[Node] = set()
        self._add_all(first)
        self._add_all(outputs, with_constants=True)

    def _add_all(self, nodes: Iterable[Node], with_constants: bool = False) -> None:
        for node in _in_order(nodes):
            if with_constants or node.op != "constant":
                self._add(node)

    def _add(self, root: Node) -> None:
        waiting, done = [root], self._done
        while waiting:
            node = waiting[-1]
            if node in done:
                waiting.pop()
            elif node.op == "carry":
                self._add_loop(node.detail[0])
            elif missing := [x for x in node.operands if x not in done and (x.op != "constant" or node.op == "call")]:
                waiting += _in_order(missing)[::-1]
            else:
                done.add(waiting.pop())
                if node.op != "result":
                    self.steps.append(node)

    def _add_loop(self, loop: Loop) -> None:
        """It holds only what its next round needs. The rest of its body comes after it, and so runs once."""
        every = map(Carried, loop.carries, loop.starts, loop.nexts)
        carried = [parts for parts in every if parts.carry in self.live]
        start, end = LoopStart(loop, carried), LoopEnd(loop, carried)
        earlier = [node for node in needed(reads(end), since=loop.first_number) if node.number < loop.first_number]
        self._add_all([*earlier, *reads(start)])
        if carried[0].carry in self._done:  # It is inside another loop, which has just been added with it.
            return
        self.steps.append(start)
        self._done.update(parts.carry for parts in carried)
        self._add_all(reads(end))
        self.steps.append(end)


def _in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(set(nodes), key=lambda node: node.number)
