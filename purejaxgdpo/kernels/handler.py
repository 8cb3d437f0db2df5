"""The whole LLVM module of a kernel: its body, XLA's entry point, and the tables that copy between the two."""

import string
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from purejaxgdpo.kernels.graph import Node, Unsupported
from purejaxgdpo.kernels.rendering.renderer import Renderer

_MOST_SCRATCH = 6 * 2**20  # Bytes, on a stack of 8 MB.


class Buffer(NamedTuple):
    row_size: int
    scalars: Sequence[tuple[int, Node]]  # Those that the kernel uses, each with its position in a row.


def slots_of(buffers: Sequence[Buffer], lanes: int) -> tuple[dict[Node, int], int]:
    """Where each of their scalars is in the scratch space, and the bytes that they take."""
    nodes = dict.fromkeys(node for buffer in buffers for _, node in buffer.scalars)
    slots, size = {}, 0
    for node in sorted(nodes, key=lambda node: -node.dtype.itemsize):  # Widest first, so that each is aligned.
        slots[node], size = size, size + lanes * node.dtype.itemsize
    return slots, size


def module_text(operands: Sequence[Buffer], results: Sequence[Buffer], lanes: int) -> str:
    slots, size = slots_of([*operands, *results], lanes)
    body = Renderer(lanes, slots, [node for buffer in results for _, node in buffer.scalars], size)
    if body.scratch_bytes > _MOST_SCRATCH:
        raise Unsupported(f"it holds {body.scratch_bytes:,} bytes at once, past the limit of {_MOST_SCRATCH:,}")
    handler = string.Template(resources.files(__package__).joinpath("handler.ll").read_text("utf-8"))
    parts = [
        handler.substitute(
            lanes=lanes, scratch_bytes=body.scratch_bytes, operand_count=len(operands), result_count=len(results)
        ),
        *(
            _copier(name, width, lanes)
            for name in ("operands", "results")
            for width in {x.dtype.itemsize for x in slots}
        ),
        _table("operands", operands, slots),
        _table("results", results, slots),
        body.text(),
    ]
    return "\n".join(parts)


def _table(name: str, buffers: Sequence[Buffer], slots: dict[Node, int]) -> str:
    lines, copies = [], []
    for index, (row_size, scalars) in enumerate(buffers):
        width = scalars[0][1].dtype.itemsize
        pairs = ", ".join(f"i32 {position * width}, i32 {slots[node]}" for position, node in scalars)
        lines.append(f"@{name}{index} = internal constant [{2 * len(scalars)} x i32] [{pairs}]")
        copies.append(
            f"%Copy {{ ptr @{name}.{width}, i64 {row_size * width}, i64 {len(scalars)}, ptr @{name}{index} }}"
        )
    return "\n".join([*lines, f"@{name} = internal constant [{len(copies)} x %Copy] [{', '.join(copies)}]"])


def _copier(name: str, width: int, lanes: int) -> str:
    """Copies a block's scalars of `width` bytes: from their rows for operands, and to them for results."""
    element, rows, moves = f"i{8 * width}", [], []
    for lane in range(lanes):
        source, target = (f"%in.row{lane}", f"%in.slot{lane}")[:: 1 if name == "operands" else -1]
        rows.append(f"""
  %wanted{lane} = add i64 %first, {lane}
  %row{lane} = call i64 @llvm.umin(i64 %wanted{lane}, i64 %last)
  %start{lane} = mul i64 %row{lane}, %row.bytes
  %data{lane} = getelementptr i8, ptr %data, i64 %start{lane}""")
        moves.append(f"""
  %in.row{lane} = getelementptr i8, ptr %data{lane}, i32 %offset
  %in.slot{lane} = getelementptr {element}, ptr %slot, i32 {lane}
  %value{lane} = load {element}, ptr {source}
  store {element} %value{lane}, ptr {target}""")
    return f"""
define internal void @{name}.{width}(ptr %data, ptr %copy.at, i64 %first, i64 %last, ptr %scratch) {{
entry:
  %copy = load %Copy, ptr %copy.at
  %row.bytes = extractvalue %Copy %copy, 1
  %count = extractvalue %Copy %copy, 2
  %pairs = extractvalue %Copy %copy, 3{"".join(rows)}
  br label %scalar
scalar:
  %index = phi i64 [0, %entry], [%next, %scalar]
  %offset.at = getelementptr [2 x i32], ptr %pairs, i64 %index, i32 0
  %offset = load i32, ptr %offset.at
  %slot.offset.at = getelementptr [2 x i32], ptr %pairs, i64 %index, i32 1
  %slot.offset = load i32, ptr %slot.offset.at
  %slot = getelementptr i8, ptr %scratch, i32 %slot.offset{"".join(moves)}
  %next = add i64 %index, 1
  %is.over = icmp eq i64 %next, %count
  br i1 %is.over, label %end, label %scalar
end:
  ret void
}}"""
