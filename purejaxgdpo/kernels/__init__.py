"""A small compiler: from a function of one environment to a kernel with an environment in each SIMD lane or thread.

interpreter.py and rules/   jaxpr → graph.py's scalars
repeats.py                  the same scalars, with what a large graph repeats written once
rendering/ and handler.py   scalars → LLVM IR
machine.py and gpu.py       LLVM IR → a target of `jax.ffi`, for the CPU or an NVIDIA GPU
build.py                    all of that, in stages.py's two parts, checked by check.py and kept by cache.py
program.py and primitive.py the traced function, and the JAX primitive that calls its kernel
"""

from purejaxgdpo.kernels.graph import Unsupported
from purejaxgdpo.kernels.program import Program, plain_arrays, programs_in, shapes_of
from purejaxgdpo.kernels.pruning import scan_without_unread, without_unread

__all__ = [
    "Program",
    "Unsupported",
    "plain_arrays",
    "programs_in",
    "scan_without_unread",
    "shapes_of",
    "without_unread",
]
