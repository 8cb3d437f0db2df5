"""Finding code that a large graph repeats, and writing it once, as a routine.

A simulator maps one function over many pairs of shapes, or over the prisms of a height field. In its trace, that is a
run of equations whose arrays all have an axis of the same length. Each index along that axis is an instance of the
function. Instances whose nodes have the same structure become calls of one routine. The shapes only suggest where to
look: the nodes decide, so a wrong guess can't change a result.
"""

import bisect
import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from purejaxgdpo.kernels.graph import BOOL, Graph, Node, Routine, needed
from purejaxgdpo.kernels.interpreter import Scalars, Trace

_FEWEST_INSTANCES = 4  # Shorter axes are mostly those of vectors in space.
_FEWEST_SAVED = 1500  # Nodes.
_MOST_REDONE = 1.5  # Instances may share nodes, which each call then computes for itself.


class Run(NamedTuple):
    """Equations that may be a mapped function."""

    size: int  # The nodes that they made.
    first: int  # The number of the first of those.
    results: Sequence[Scalars]  # The arrays that later equations read, with the instances along their first axis.


class Instance(NamedTuple):
    """`form` lists its nodes: an instruction with the positions of its operands, or the type of one of `leaves`."""

    form: tuple[Any, ...]
    output_positions: tuple[int, ...]
    leaves: Sequence[Node]
    outputs: Sequence[Node]
    inner: Sequence[Node]


def share_code(graph: Graph, traces: Sequence[Trace], live: set[Node]) -> None:
    """Changes nodes in place, into results of calls. The largest runs are tried first."""
    live = set(live)
    large = [trace for trace in traces if trace.counts[-1] - trace.counts[0] >= _FEWEST_SAVED]
    runs = [run for trace in large for run in _runs(trace, graph.calls_and_loops)]
    for run in sorted(runs, key=lambda run: -run.size):
        groups = _like_instances(run, live)
        if _is_worth_it(groups):
            for group in groups:
                _replace(graph, group)
                live.difference_update(*(instance.inner for instance in group))


@dataclasses.dataclass
class _OpenRun:
    first: int
    size: int = 0
    made: list[Any] = dataclasses.field(default_factory=list)


def _runs(trace: Trace, calls_and_loops: Sequence[int]) -> Iterator[Run]:
    """A run ends at an equation that takes its axis away, or that made a call or a loop, which no routine may hold."""
    equations = trace.jaxpr.eqns
    last_reads = {var: at for at, equation in enumerate(equations) for var in _variables(equation.invars)}
    last_reads.update(dict.fromkeys(_variables(trace.jaxpr.outvars), len(equations)))
    ended: list[tuple[int, _OpenRun, int]] = []
    open_runs: dict[int, _OpenRun] = {}
    for at, equation in enumerate(equations):
        before, after = trace.counts[at : at + 2]
        is_plain = bisect.bisect(calls_and_loops, before) == bisect.bisect(calls_and_loops, after)
        kept = _lengths(equation.outvars) if is_plain else set()
        lost = _lengths(equation.invars) - kept if is_plain else set(open_runs)
        ended += [(length, open_runs.pop(length), at) for length in sorted(lost) if length in open_runs]
        for length in sorted(kept):
            run = open_runs.setdefault(length, _OpenRun(before + 1))
            run.size += after - before
            run.made += [var for var in equation.outvars if length in _lengths([var])]
    ended += [(length, run, len(equations)) for length, run in open_runs.items()]
    for length, run, end in ended:
        arrays = [trace.values[var] for var in run.made if last_reads.get(var, -1) >= end]
        if run.size >= _FEWEST_SAVED and arrays:
            yield Run(run.size, run.first, [np.moveaxis(x, x.shape.index(length), 0) for x in arrays])


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def _lengths(atoms: Sequence[Any]) -> set[int]:
    return {length for atom in atoms for length in atom.aval.shape if length >= _FEWEST_INSTANCES}


def _like_instances(run: Run, live: set[Node]) -> list[list[Instance]]:
    """The groups of instances that have the same form."""
    rows = []  # Each instance's outputs.
    for results in np.concatenate([x.reshape(len(x), -1) for x in run.results], axis=1):
        distinct = dict.fromkeys(map(_beneath_sign, results))
        if outputs := [x for x in distinct if x in live and x.number >= run.first and x.operands]:
            rows.append(outputs)
    if len(rows) < _FEWEST_INSTANCES:
        return []
    # What all instances need is computed once, before the calls.
    common = set.intersection(*(needed(rows[at], since=run.first) for at in (0, len(rows) // 2, -1)))
    groups = collections.defaultdict(list)
    total = 0
    for row in rows:
        instance = _instance([x for x in row if x not in common], run.first, common)
        if instance is None or (total := total + len(instance.inner)) > _MOST_REDONE * run.size:
            return []
        groups[instance.form, instance.output_positions].append(instance)
    return [group for group in groups.values() if len(group) > 1 and group[0].outputs]


def _beneath_sign(node: Node) -> Node:
    """The graph simplifies a negation or a mask away where it is used, so later nodes may read its operand."""
    is_mask = node.op == "convert" and node.operands[0].dtype == BOOL
    return node.operands[0] if node.op == "neg" or is_mask else node


def _instance(outputs: Sequence[Node], first: int, common: set[Node]) -> Instance | None:
    """None if it holds a call."""
    form: list[Any] = []
    leaves: list[Node] = []
    positions: dict[Node, int] = {}

    def is_inner(node: Node) -> bool:
        return node.number >= first and node.op != "constant" and node not in common

    def position(node: Node) -> int:
        if node in positions:
            return positions[node]
        leaves.append(node)  # Once for each use, since two leaves may be the same node in only some instances.
        form.append(node.dtype)
        return len(form) - 1

    waiting = list(reversed(outputs))
    while waiting:
        node = waiting[-1]
        if node in positions:
            waiting.pop()
        elif node.op == "result":
            return None
        elif missing := [x for x in node.as_written if x not in positions and is_inner(x)]:
            waiting += reversed(missing)
        else:
            form.append((node.op, node.dtype, node.detail, *map(position, node.as_written)))
            positions[waiting.pop()] = len(form) - 1
    return Instance(tuple(form), tuple(positions[x] for x in outputs), leaves, outputs, list(positions))


def _is_worth_it(groups: Sequence[Sequence[Instance]]) -> bool:
    instances = [instance for group in groups for instance in group]
    before = len(set().union(*(instance.inner for instance in instances)))
    after = sum(len(group[0].inner) for group in groups) + sum(len(instance.outputs) for instance in instances)
    return before - after >= max(_FEWEST_SAVED, before / 2)


def _replace(graph: Graph, group: Sequence[Instance]) -> None:
    own = Graph(fold_zeros=False)
    columns = zip(*(instance.leaves for instance in group), strict=True)  # A leaf's node in each instance.
    inputs: dict[tuple[Node, ...], Node] = {}
    nodes: list[Node] = []
    for entry in group[0].form:
        if isinstance(entry, tuple):
            op, dtype, detail, *operands = entry
            nodes.append(Node(own, op, dtype, tuple(nodes[position] for position in operands), detail))
        elif (column := next(columns))[0].op == "constant" and len(set(column)) == 1:
            nodes.append(own.constant(column[0].value, entry))
        else:
            if column not in inputs:
                inputs[column] = own.input(entry, len(inputs))
            nodes.append(inputs[column])
    routine = Routine(list(inputs.values()), [nodes[position] for position in group[0].output_positions])
    for index, instance in enumerate(group):
        results = graph.call(routine, [column[index] for column in inputs])
        (call,) = results[0].operands
        call.number = min(node.number for node in instance.outputs)  # Which tells the loop that it is in.
        for place, node in enumerate(instance.outputs):
            if node.op != "result":  # Or an earlier instance gives it too.
                node.op, node.operands, node.detail = "result", (call,), None
                results[place] = node
