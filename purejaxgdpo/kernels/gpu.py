"""A kernel for an NVIDIA GPU, with an environment in each thread: its LLVM module, its PTX, and its launch by XLA."""

import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from purejaxgdpo.kernels import machine
from purejaxgdpo.kernels.graph import Node, Unsupported
from purejaxgdpo.kernels.handler import Buffer, slots_of
from purejaxgdpo.kernels.rendering.renderer import Renderer

LANES = 1
MOST_INSTRUCTIONS = 150_000  # The driver's compiler takes minutes and gigabytes for more.
_THREADS = 32  # In a block. With so few, even a small batch is spread over all multiprocessors and their caches.
_OLDEST_CARD = "sm_70"  # The driver compiles PTX for any later one.
_MOST_ARGUMENTS = 512
_MOST_SCRATCH = 64 * 2**10  # Bytes. The driver reserves them for every thread that the card could hold.
_programs: dict[str, str] = {}  # Each kernel's PTX, as a quoted string.


def is_default() -> bool:
    return "cuda" in jax.local_devices()[0].client.platform_version.casefold()


def lanes() -> int:
    return LANES


def identity() -> str:
    """All that PTX and the check's verdict depend on, beside the IR."""
    device = jax.local_devices()[0]
    return f"{machine.llvm().llvm_version_info} {device.device_kind} {device.client.platform_version}"


def module_text(operands: Sequence[Buffer], results: Sequence[Buffer]) -> str:
    """`@kernel` takes the number of rows and that of each result, which may be 0, and then the buffers."""
    if (count := 1 + len(operands) + len(results)) > _MOST_ARGUMENTS:
        raise Unsupported(f"it has {count} arrays, past a GPU's limit of {_MOST_ARGUMENTS}")
    slots, size = slots_of([*operands, *results], LANES)
    body = Renderer(LANES, slots, [node for buffer in results for _, node in buffer.scalars], size, on_gpu=True)
    if body.scratch_bytes > _MOST_SCRATCH:
        raise Unsupported(f"it holds {body.scratch_bytes:,} bytes at once, past a GPU's limit of {_MOST_SCRATCH:,}")
    names = [f"operand{index}" for index in range(len(operands))] + [f"result{index}" for index in range(len(results))]
    lines = [
        f"define ptx_kernel void @kernel(ptr %counts, {', '.join(f'ptr %{name}' for name in names)}) #1 {{",
        f"%scratch = alloca [{body.scratch_bytes} x i8], align 8",
        "%block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()",
        "%thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()",
        f"%first = mul i32 %block, {_THREADS}",
        "%row = add i32 %first, %thread",
        "%wide.row = zext i32 %row to i64",
        "%rows = load i32, ptr %counts",
        "%is.needed = icmp ult i32 %row, %rows",
        "br i1 %is.needed, label %begin, label %end",
        "begin:",
    ]
    for index, buffer in enumerate(operands):
        lines += _copies(f"operand{index}", buffer, slots, is_result=False)
    lines.append("call void @body(ptr %scratch) alwaysinline")
    for index, buffer in enumerate(results):
        name = f"result{index}"
        lines += [
            f"%{name}.count.at = getelementptr i32, ptr %counts, i32 {1 + index}",
            f"%{name}.count = load i32, ptr %{name}.count.at",
            f"%{name}.is.read = icmp ne i32 %{name}.count, 0",
            f"br i1 %{name}.is.read, label %{name}.copy, label %{name}.done",
            f"{name}.copy:",
            *_copies(name, buffer, slots, is_result=True),
            f"br label %{name}.done",
            f"{name}.done:",
        ]
    lines += ["br label %end", "end:", "ret void", "}", body.text()]
    lines.append("attributes #0 = { noinline nounwind }")
    lines.append(f'attributes #1 = {{ "nvvm.maxntid"="{_THREADS}" "nvvm.minctasm"="1" }}')  # So it gets all registers.
    return "\n".join(lines)


def _copies(name: str, buffer: Buffer, slots: dict[Node, int], is_result: bool) -> list[str]:
    """Between this thread's row of a buffer and its slots."""
    width = buffer.scalars[0][1].dtype.itemsize
    # Without its alignment a float64 is stored in halves, and CUDA 13.0's assembler can get the lower one wrong.
    element, aligned, lines = f"i{8 * width}", f"align {width}", []
    for position, node in buffer.scalars:
        scalar, row = f"%{name}.{position}", f"[{buffer.row_size} x {element}]"
        source, target = ("slot", "place") if is_result else ("place", "slot")
        lines += [
            f"{scalar}.place = getelementptr inbounds {row}, ptr %{name}, i64 %wide.row, i64 {position}",
            f"{scalar}.slot = getelementptr i8, ptr %scratch, i32 {slots[node]}",
            f"{scalar} = load {element}, ptr {scalar}.{source}, {aligned}",
            f"store {element} {scalar}, ptr {scalar}.{target}, {aligned}",
        ]
    return lines


@functools.cache
def _llvm() -> Any:
    llvm = machine.llvm()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.set_option("", "-nvptx-prec-divf32=1")  # Within two roundings, as in XLA. An exact quotient is a call.
    return llvm


def _libdevice() -> bytes:
    """NVIDIA's mathematical functions, from where XLA takes them."""
    from jax._src.lib import cuda_path

    for home in filter(None, (cuda_path, "/usr/local/cuda")):
        if (file := Path(home, "nvvm", "libdevice", "libdevice.10.bc")).exists():
            return file.read_bytes()
    raise Unsupported("CUDA's libdevice was not found. Set CUDA_ROOT to the folder that holds nvvm")


def compile_text(text: str, hasty: bool = False) -> bytes:
    """PTX, which the driver compiles and caches at its first launch. It has no `hasty` way of doing that."""
    llvm = _llvm()
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(_OLDEST_CARD, "+ptx80", opt=1)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(target.target_data)
        if "@__nv_" in text:
            library = llvm.parse_bitcode(_libdevice(), context)
            library.triple, library.data_layout = module.triple, module.data_layout
            module.link_in(library)
            for function in module.functions:
                if function.name != "kernel" and not function.is_declaration:
                    function.linkage = "internal"
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_global_dead_code_eliminate_pass()
        passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
        return target.emit_assembly(module).encode()


def register(name: str, code: bytes) -> None:
    _programs[name] = json.dumps(code.decode())


def launch(name: str, rows: int, operands: Sequence[Array], results: Sequence[Any]) -> Sequence[Array]:
    """A result with no rows is not written."""
    settings = {"name": '"kernel"', "kernel_type": '"ptx"', "kernel_data": _programs[name], "shared_mem_bytes": 0}
    settings |= {"grid_x": math.ceil(rows / _THREADS), "grid_y": 1, "grid_z": 1}
    settings |= {"block_x": _THREADS, "block_y": 1, "block_z": 1}
    written = "{" + ", ".join(f"{key} = {value}" for key, value in settings.items()) + "}"
    counts = np.array([rows, *(result.shape[0] for result in results)], np.int32)
    results = [x if x.shape[0] else jax.ShapeDtypeStruct((1,), x.dtype) for x in results]  # Each needs an address.
    call = jax.ffi.ffi_call("__gpu$xla.gpu.ptx", results, custom_call_api_version=2, legacy_backend_config=written)
    return call(counts, *operands)
