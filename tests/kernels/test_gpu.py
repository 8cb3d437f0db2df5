"""A GPU's kernels, as far as a CPU can show them. On a GPU, the other tests here run them for real."""

import ctypes
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_kernel_rules import CASES, ROWS, assert_agree, by_jax, draws

from purejaxgdpo import envs
from purejaxgdpo.envs.backends import kernel_use, physics
from purejaxgdpo.kernels import Unsupported, gpu, kernel, machine

# Calls @kernel as one thread of one block would.
HOST = """
@block = global i32 0
@thread = global i32 0
define i32 @ctaid() {
  %x = load i32, ptr @block
  ret i32 %x
}
define i32 @tid() {
  %x = load i32, ptr @thread
  ret i32 %x
}
"""


def translated(function, *examples):
    jaxpr = jax.make_jaxpr(lambda *x: jax.tree.leaves(function(*x)))(*(x[0] for x in examples))
    return jaxpr, *kernel.translate("on_gpu", jaxpr, gpu.LANES)


def thread_by_thread(text, name, buffers):
    """Runs a GPU's module on this processor, for two blocks."""
    for theirs, ours in {"ptx_kernel": "", "__nv_": "", "llvm.nvvm.read.ptx.sreg.": "", ".x()": "()"}.items():
        text = text.replace(theirs, ours)
    builder = machine.llvm().JITLibraryBuilder().add_object_img(machine.compile_text(text + HOST)).add_current_process()
    library = (
        builder.export_symbol("kernel").export_symbol("block").export_symbol("thread").link(machine._linker(), name)
    )
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(buffers))(library["kernel"])
    block, thread = (ctypes.c_int32.from_address(library[x]) for x in ("block", "thread"))
    for row in range(2 * gpu._THREADS):
        block.value, thread.value = divmod(row, gpu._THREADS)
        run(*(x.ctypes.data for x in buffers))


@pytest.mark.parametrize("name", ["arithmetic", "powers", "gather", "whiles"])
def test_each_thread_computes_its_row_and_writes_nothing_else(name):
    inputs = draws(1)
    jaxpr, built, text = translated(CASES[name], *inputs)
    avals = [jaxpr.out_avals[index] for index in built.writes]
    results = [np.ones((ROWS + 1, *x.shape), x.dtype) for x in avals]
    counts = np.array([ROWS, 0, *[ROWS] * (len(results) - 1)], np.int32)  # Nobody reads the first result.
    thread_by_thread(text, f"host_{name}", [counts, *(inputs[index] for index in built.reads), *results])
    expected = jax.tree.leaves(by_jax(CASES[name])(*inputs))
    assert_agree([x[:ROWS] for x in results[1:]], [expected[index] for index in built.writes[1:]])
    assert results[0].all() and all((x[ROWS] == 1).all() for x in results)


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs CUDA's ptxas on the PATH")
@pytest.mark.parametrize("name", ["arithmetic", "special", "gather", "whiles"])
def test_nvidias_assembler_takes_the_ptx(name, tmp_path):
    (tmp_path / "kernel.ptx").write_bytes(gpu.compile_text(translated(CASES[name], *draws(0))[2]))
    subprocess.run(["ptxas", "-arch=sm_90", "kernel.ptx"], cwd=tmp_path, check=True)


def test_a_float64_gets_the_exact_square_root_and_is_stored_in_one_piece():
    with jax.enable_x64(True):
        single, double = (gpu.compile_text(translated(jnp.sqrt, np.ones(1, x))[2]) for x in ("f4", "f8"))
    assert b"sqrt.approx.f32" in single and b"sqrt.rn.f64" in double
    assert b"st.global.b64" in double and b"st.global.b32" not in double


def test_a_launch_has_a_block_for_every_32_rows():
    jaxpr, built, text = translated(jnp.sin, np.ones(1, np.float32))
    gpu.register(built.name, gpu.compile_text(text))
    launch = jax.jit(lambda x: built(65, {0: x}, {0: jaxpr.out_avals[0]}, threads=1))
    lowered = launch.trace(np.ones(65, np.float32)).lower(lowering_platforms=("cuda",)).as_text()
    assert "__gpu$xla.gpu.ptx" in lowered and "grid_x = 3," in lowered and ".entry kernel" in lowered


def test_a_gpu_leaves_a_small_function_to_xla_unless_it_is_asked(monkeypatch):
    monkeypatch.setattr(gpu, "is_default", lambda: True)
    monkeypatch.setattr(physics, "_FEWEST_ON_A_GPU", kernel.PHYSICS_SIZE)
    env = envs.make("task/point-robot")
    assert not kernel_use.programs(env)["step"]
    assert kernel_use.programs(envs.wrappers.with_runtime(env, kernel=True))["step"]


def test_what_a_gpu_cannot_take_is_refused(monkeypatch):
    with pytest.raises(Unsupported, match="602 arrays"):
        translated(lambda x: [x + n for n in range(1, 601)], np.ones(1, np.float32))
    monkeypatch.setattr(gpu, "MOST_INSTRUCTIONS", 10)
    with pytest.raises(Unsupported, match="past the limit of 10"):
        translated(jnp.sin, np.ones(1, np.float32))
