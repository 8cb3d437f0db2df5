"""A graph as LLVM IR, in which each scalar is a vector with an environment in each lane."""

import functools
import struct
from collections.abc import Mapping, Sequence

import numpy as np

from purejaxgdpo.kernels.graph import BOOL, INT, Node, Routine
from purejaxgdpo.kernels.instructions import C_FUNCTIONS, INSTRUCTIONS, Table
from purejaxgdpo.kernels.rendering.memory import Memory, made_by, segment_ends
from purejaxgdpo.kernels.rendering.schedule import LoopEnd, LoopStart, Schedule

_LONGEST_WHOLE = 400_000  # Steps. Code that is not cut into segments runs up to a tenth faster.


@functools.cache
def scalar(dtype: np.dtype) -> str:
    return {"float32": "float", "float64": "double", "bool": "i1"}.get(dtype.name, f"i{8 * dtype.itemsize}")


def literal(value: np.generic) -> str:
    if value.dtype.kind == "f":  # Exact only in hexadecimal, where even a float is written as a double.
        return "0x" + struct.pack(">d", value.item()).hex()
    return str(int(value.item()))


class Renderer:
    """Writes `@body(ptr %scratch)`, which loads the inputs from their slots and stores the outputs in theirs.

    Each routine that it calls is a function too, which is given a table of the slots of its inputs and outputs.
    """

    def __init__(
        self, lanes: int, slots: Mapping[Node, int], outputs: Sequence[Node], first_free: int, on_gpu: bool = False
    ) -> None:
        schedule = Schedule(outputs)
        self.lanes, self.on_gpu = lanes, on_gpu
        self.has_segments = len(schedule.steps) > _LONGEST_WHOLE or any(node.op == "call" for node in schedule.live)
        self.definitions: dict[str, str] = {}
        self.tables: dict[Table, str] = {}
        self.routines: dict[Routine, str] = {}
        self._types: dict[np.dtype, str] = {}
        self.scratch_bytes = self._write_function("@body", schedule, slots, first_free)
        after_body = self.scratch_bytes
        for routine, name in self.routines.items():
            places = {node: index for index, node in enumerate([*routine.inputs, *routine.outputs])}
            end = self._write_function(name, Schedule(routine.outputs, routine.order), places, after_body)
            self.scratch_bytes = max(self.scratch_bytes, end)

    def text(self) -> str:
        return "\n".join(self.definitions.values())

    def _write_function(self, name: str, schedule: Schedule, given: Mapping[Node, int], first_free: int) -> int:
        """`given` has slots for the body, and for a routine the entries of its table. Gives the end of its slots."""
        self.given, self.is_routine = given, name != "@body"
        cuts = segment_ends(schedule.steps) if self.has_segments else set()
        self.memory = Memory(schedule.steps, cuts, given, first_free, self.lanes)
        self.held: dict[Node, str] = {}  # The names of stored values that this segment has at hand.
        self.block = "entry"
        arguments = "ptr noalias %scratch, ptr %table" if self.is_routine else "ptr noalias %scratch"
        self.lines = [f"define internal void {name}({arguments}) #0 {{", "entry:"]
        self.lines.append("%always = icmp ne ptr %scratch, null")  # Or LLVM would join the segments again.
        for position, step in enumerate(schedule.steps):
            if isinstance(step, Node):
                self._write_node(step)
            elif isinstance(step, LoopStart):
                self._start_loop(step)
            else:
                self._end_loop(step)
            if position in cuts:
                self.block = f"segment{position}"
                self.lines.append(f"br i1 %always, label %{self.block}, label %end\n{self.block}:")
                self.held = {node: f"%v{node.number}" for node in made_by(step) if node.op == "carry"}
        self.definitions[name] = "\n".join([*self.lines, "br label %end", "end:", "ret void", "}"])
        return self.memory.end

    def _write_node(self, node: Node) -> None:
        if node.op == "call":
            self._write_call(node)
        elif node.op == "input":
            if not self.has_segments:
                self.held[node] = self._load(node)
        else:
            if node.op != "constant":
                self.lines.append(f"%v{node.number} = {self._instruction(node)}")
            self._store(node)

    def _write_call(self, call: Node) -> None:
        routine, results = call.detail
        name = self.routines.setdefault(routine, f"@routine{len(self.routines)}")
        entries = [f"i32 {self._slot(node)}" for node in (*call.operands, *results)]
        table = f"@slots{len(self.definitions)}"
        self.definitions[table] = f"{table} = internal constant [{len(entries)} x i32] [{', '.join(entries)}]"
        self.lines.append(f"call void {name}(ptr %scratch, ptr {table})")

    def _start_loop(self, step: LoopStart) -> None:
        name, before = f"loop{step.loop.first_number}", self.block
        starts = [self._name(carried.start) for carried in step.carried]
        self.lines += [f"br label %{name}", f"{name}:"]
        for (carry, _, _), start in zip(step.carried, starts, strict=True):
            choices = f"[{start}, %{before}], [%next{carry.number}, %{name}.end]"
            self.lines.append(f"%v{carry.number} = phi {self._type(carry.dtype)} {choices}")
        for carried in step.carried:
            self._store(carried.carry)
        self.block = name

    def _end_loop(self, step: LoopEnd) -> None:
        name = f"loop{step.loop.first_number}"
        self.block = f"{name}.after"
        self.lines.append(f"br label %{name}.end\n{name}.end:")
        for carry, _, following in step.carried:
            self.lines.append(f"%next{carry.number} = bitcast {self._typed(following)} to {self._type(carry.dtype)}")
        self.lines.append(f"%{name}.again = call i1 @llvm.vector.reduce.or({self._typed(step.loop.again)})")
        self.lines.append(f"br i1 %{name}.again, label %{name}, label %{self.block}\n{self.block}:")

    def _store(self, node: Node) -> None:
        """If it has a slot."""
        if node not in self.given and node not in self.memory.slots:
            return
        self.held[node] = f"%v{node.number}"
        value = self._typed(node)
        if node.dtype == BOOL:  # As integers, which is how most processors hold a mask.
            self.lines.append(f"%wide{node.number} = sext {value} to {self._type(INT)}")
            value = f"{self._type(INT)} %wide{node.number}"
        self.lines.append(f"store {value}, ptr {self._address(node)}")

    def _load(self, node: Node) -> str:
        address, name = self._address(node), f"%loaded{len(self.lines)}"
        if node.dtype == BOOL:
            self.lines.append(f"{name}.wide = load {self._type(INT)}, ptr {address}")
            self.lines.append(f"{name} = icmp slt {self._type(INT)} {name}.wide, zeroinitializer")
        else:
            self.lines.append(f"{name} = load {self._type(node.dtype)}, ptr {address}")
        return name

    def _slot(self, node: Node) -> int:
        return self.given[node] if node in self.given else self.memory.slots[node]

    def _address(self, node: Node) -> str:
        name, offset = f"%slot{len(self.lines)}", str(self._slot(node))
        if self.is_routine and node in self.given:
            self.lines.append(f"{name}.entry = getelementptr i32, ptr %table, i32 {offset}")
            self.lines.append(f"{name}.offset = load i32, ptr {name}.entry")
            offset = f"{name}.offset"
        self.lines.append(f"{name} = getelementptr i8, ptr %scratch, i32 {offset}")
        return name

    def _instruction(self, node: Node) -> str:
        vector = self._type(node.dtype)
        if node.op in ("convert", "bitcast"):
            return self._conversion(node)
        if node.op == "lookup":
            return self._lookup(node)
        if node.op in C_FUNCTIONS:
            return self._c_call(node.op, node)
        if self.on_gpu and node.op == "rem" and node.dtype.kind == "f":  # Its own loses a large number's remainder.
            return self._c_call("fmod", node)
        if self.on_gpu and node.op == "sqrt" and node.dtype == np.float32:  # Within a rounding, as in XLA.
            return f"call afn {vector} @llvm.sqrt({self._typed(node.operands[0])})"
        dtype = node.operands[-1].dtype
        form = INSTRUCTIONS[node.op].llvm[dtype.kind]
        return form.format(*map(self._name, node.operands), type=self._type(dtype), mask=self._type(BOOL))

    def _conversion(self, node: Node) -> str:
        old, new, operand = node.operands[0].dtype, node.dtype, self._typed(node.operands[0])
        if node.op == "bitcast" or (scalar(old) == scalar(new)):
            cast = "bitcast"
        elif old.kind == "f" != new.kind:
            return f"call {self._type(new)} @llvm.fpto{'si' if new.kind == 'i' else 'ui'}.sat({operand})"
        elif old.kind == "f":
            cast = "fpext" if new.itemsize > old.itemsize else "fptrunc"
        elif new.kind == "f":
            cast = "sitofp" if old.kind == "i" else "uitofp"
        else:
            cast = "trunc" if new == BOOL or new.itemsize < old.itemsize else "sext" if old.kind == "i" else "zext"
        return f"{cast} {operand} to {self._type(new)}"

    def _lookup(self, node: Node) -> str:
        element, vector, table = scalar(node.dtype), self._type(node.dtype), node.detail
        if table not in self.tables:
            name = self.tables[table] = f"@table{len(self.tables)}"
            entries = ", ".join(f"{element} {literal(value)}" for value in table.values)
            self.definitions[name] = f"{name} = internal constant [{len(table.values)} x {element}] [{entries}]"
        self.lines.append(
            f"%at{node.number} = getelementptr {element}, ptr {self.tables[table]}, {self._typed(node.operands[0])}"
        )
        every = f"{self._type(BOOL)} splat (i1 1)"
        return f"call {vector} @llvm.masked.gather(<{self.lanes} x ptr> %at{node.number}, {every}, {vector} poison)"

    def _c_call(self, name: str, node: Node) -> str:
        operands = ", ".join(map(self._typed, node.operands))
        return f"call {self._type(node.dtype)} {self._lane_by_lane(name, node)}({operands})"

    def _lane_by_lane(self, name: str, node: Node) -> str:
        """Defines a function of vectors that calls the C library's for each lane."""
        element, vector, inputs = scalar(node.dtype), self._type(node.dtype), range(len(node.operands))
        prefix = "__nv_" if self.on_gpu else ""  # Of the functions in NVIDIA's libdevice.
        function = prefix + name + "f" * (element == "float")
        if function not in self.definitions:
            lines = [f"declare {element} @{function}({', '.join(element for _ in inputs)})"]
            lines += [
                f"define internal {vector} @each.{function}({', '.join(f'{vector} %x{i}' for i in inputs)}) #0 {{"
            ]
            results = "poison"
            for lane in range(self.lanes):
                lines += [f"%x{i}.{lane} = extractelement {vector} %x{i}, i32 {lane}" for i in inputs]
                arguments = ", ".join(f"{element} %x{i}.{lane}" for i in inputs)
                lines.append(f"%y{lane} = call {element} @{function}({arguments})")
                lines.append(f"%all{lane} = insertelement {vector} {results}, {element} %y{lane}, i32 {lane}")
                results = f"%all{lane}"
            self.definitions[function] = "\n".join([*lines, f"ret {vector} {results}", "}"])
        return f"@each.{function}"

    def _type(self, dtype: np.dtype) -> str:
        if dtype not in self._types:
            self._types[dtype] = f"<{self.lanes} x {scalar(dtype)}>"
        return self._types[dtype]

    def _name(self, node: Node) -> str:
        """Loads it first, if it is in memory only."""
        if node.op == "constant":
            return f"splat ({scalar(node.dtype)} {literal(node.detail)})"
        if node not in self.held:
            if node not in self.given and node not in self.memory.slots:
                return f"%v{node.number}"
            self.held[node] = self._load(node)
        return self.held[node]

    def _typed(self, node: Node) -> str:
        return f"{self._type(node.dtype)} {self._name(node)}"
