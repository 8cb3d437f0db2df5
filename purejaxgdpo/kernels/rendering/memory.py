"""Which values wait in memory, and where.

The time that LLVM takes to allot registers grows faster than a block's length. So a large kernel's steps are cut into
short segments, and a value that a later segment reads is stored in a slot of the scratch space. LLVM would have spilled
nearly all of them anyway. A routine's operands and results are in slots too.
"""

import collections
from collections.abc import Container, Sequence

from purejaxgdpo.kernels.graph import BOOL, INT, Node
from purejaxgdpo.kernels.rendering.schedule import LoopEnd, LoopStart, Step, reads

_SEGMENT = 200  # Steps.


class Memory:
    """Gives slots from the offset `first` on, to the values that need one and are not `placed` already."""

    def __init__(self, steps: Sequence[Step], cuts: set[int], placed: Container[Node], first: int, lanes: int) -> None:
        self.slots: dict[Node, int] = {}
        self.end = first
        last_reads = _last_reads(steps, cuts)
        free: dict[int, list[int]] = collections.defaultdict(list)  # By size. The last freed is still in the cache.
        dying: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
        for position, step in enumerate(steps):
            for node in made_by(step):
                # A routine needs a place even for a result that nothing else reads.
                if (node in last_reads or node.op == "result") and node not in placed:
                    size = lanes * (INT if node.dtype == BOOL else node.dtype).itemsize
                    self.slots[node] = free[size].pop() if free[size] else self._new_slot(size)
                    dying[last_reads.get(node, position)].append((size, self.slots[node]))
            for size, slot in dying.pop(position, ()):
                free[size].append(slot)

    def _new_slot(self, size: int) -> int:
        slot = self.end + -self.end % size
        self.end = slot + size
        return slot


def made_by(step: Step) -> Sequence[Node]:
    if isinstance(step, Node):
        return step.detail.results if step.op == "call" else (step,)
    return [carried.carry for carried in step.carried] if isinstance(step, LoopStart) else ()


def segment_ends(steps: Sequence[Step]) -> set[int]:
    """The positions of the steps after which there is a cut. None follows a product, which may fuse with its sum."""
    cuts, last = set(), 0
    for position, step in enumerate(steps):
        is_full = position - last >= _SEGMENT
        if not isinstance(step, Node) or step.op == "call" or (is_full and step.op != "mul"):
            cuts.add(last := position)
    return cuts


def _last_reads(steps: Sequence[Step], cuts: set[int]) -> dict[Node, int]:
    """For each value that is read from memory, the position up to which its slot must hold it."""
    if not cuts:
        return {}
    born: dict[Node, int] = {}
    last_reads: dict[Node, int] = {}
    loops: list[tuple[int, set[Node]]] = []  # Where each open loop starts, and the earlier values that it reads.
    segment_start = 0
    for position, step in enumerate(steps):
        is_call = isinstance(step, Node) and step.op == "call"
        for node in reads(step):
            if is_call or (node.op != "constant" and born[node] < segment_start):
                last_reads[node] = position
                if loops and born[node] <= loops[-1][0]:
                    next(earlier for start, earlier in loops if born[node] <= start).add(node)
        if isinstance(step, LoopStart):
            loops.append((position, set()))
        elif isinstance(step, LoopEnd):
            last_reads.update(dict.fromkeys(loops.pop()[1], position))
        for node in made_by(step):
            born[node] = position + 1 if node.op == "carry" else position  # A carry is in its loop's first segment.
        if position in cuts:
            segment_start = position + 1
    return last_reads
