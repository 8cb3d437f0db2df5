"""From LLVM IR to machine code for this processor, and from that to a target that XLA can call."""

import ctypes
import functools
import os
import sys
from typing import Any

import jax
import joblib

from purejaxgdpo.kernels.graph import Unsupported

_libraries: list[Any] = []  # XLA may call their code for as long as the process lives.


def llvm() -> Any:
    """Imported late, so that everything else works without it."""
    try:
        import llvmlite.binding
    except ImportError as error:
        raise Unsupported("llvmlite is not installed") from error
    return llvmlite.binding


def lanes() -> int:
    """How many float32s a vector register holds: AVX-512, AVX2, or else SSE or NEON."""
    if forced := os.environ.get("PUREJAXGDPO_LANES"):
        if forced not in ("4", "8", "16"):
            raise Unsupported(f"PUREJAXGDPO_LANES is {forced!r}, and must be 4, 8 or 16")
        return int(forced)
    features = _features()
    return 16 if features.get("avx512f") else 8 if features.get("avx2") else 4


@functools.cache
def _features() -> Any:
    """Asked once, since llvmlite answers nothing while it compiles."""
    return llvm().get_host_cpu_features()


def cores() -> int:
    """Those that this process may use, also in a container or a Slurm job."""
    return joblib.cpu_count()


@functools.cache
def identity() -> str:
    """All that machine code depends on, beside its IR."""
    return f"{llvm().llvm_version_info} {llvm().get_process_triple()} {_features().flatten()}"


def target(cpu: str | None = None, features: str | None = None, level: int = 1) -> Any:
    if sys.platform == "win32":
        raise Unsupported("it is not made for Windows")
    llvm().initialize_native_target()
    llvm().initialize_native_asmprinter()
    features = _features().flatten() if features is None else features
    architecture = llvm().Target.from_triple(llvm().get_process_triple())
    return architecture.create_target_machine(
        cpu or llvm().get_host_cpu_name(), features, level, "pic", "small", jit=True
    )


def compile_text(text: str, hasty: bool = False) -> bytes:
    """An object file. The graph has done the optimising, so LLVM only selects instructions and allots registers.

    `hasty` code takes a quarter of the time to compile, and twice the time to run.
    """
    with llvm().create_context() as context, llvm().parse_assembly(text, context) as module:
        module.verify()
        return target(level=0 if hasty else 1).emit_object(module)


@functools.cache
def _linker() -> Any:
    return llvm().create_lljit_compiler(target(), use_jit_link=True)  # The older one may put constants out of reach.


def register(name: str, code: bytes) -> None:
    builder = llvm().JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol("handler")
    _libraries.append(library := builder.link(_linker(), name))
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(library["handler"])
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
