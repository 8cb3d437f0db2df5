"""Whether this machine can train: its devices, the kernel and Warp, each tried against a reference."""

import importlib.util
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

_TOLERANCE = 0.01  # Of the change in the weights. Rounding alone gives far less, and a wrong update far more.
_BALL = """<mujoco><worldbody>
<geom type="plane" size="1 1 1"/> <body pos="0 0 0.09"> <freejoint/> <geom size="0.1"/> </body>
</worldbody></mujoco>"""


class Finding(NamedTuple):
    subject: str
    text: str
    is_well: bool = True


class Fault(Exception):
    """A check that ran, and gave the wrong result."""


def findings(try_warp: bool = False) -> Iterator[Finding]:
    """Warp is tried on a GPU, or with `try_warp`, since its first build takes minutes."""
    yield _checked("versions", _versions)
    yield (devices := _checked("devices", _devices))
    if _has_nvidia_gpu():
        yield _checked("GPU", _gpu)
    if devices.is_well:
        yield _checked("kernel", _kernel)
        yield _checked("Warp", lambda: _warp(try_warp))
        for kind, device in {x.device_kind: x for x in jax.local_devices()}.items():
            yield _checked(f"training on {kind}", lambda device=device: _training(device))  # type: ignore[misc]


def _checked(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, check())
    except Exception as error:  # Whatever a broken installation raises is the finding.
        return Finding(subject, str(error) if isinstance(error, Fault) else f"{type(error).__name__}: {error}", False)


def _versions() -> str:
    from purejaxgdpo.runner.storage import record

    return ", ".join(f"{name} {version}" for name, version in record.versions("").items())


def _devices() -> str:
    try:
        kinds = [device.device_kind for device in jax.local_devices()]
    except (RuntimeError, AssertionError) as error:
        raise Fault(f"JAX finds none, with JAX_PLATFORMS={os.environ.get('JAX_PLATFORMS', '')!r}. {error}") from error
    return ", ".join(f"{kinds.count(kind)} × {kind}" for kind in dict.fromkeys(kinds))


def _has_nvidia_gpu() -> bool:
    if not (program := shutil.which("nvidia-smi")):
        return Path("/dev/nvidia0").exists()
    listing = subprocess.run([program, "-L"], capture_output=True, check=False)
    return listing.returncode == 0 and bool(listing.stdout.strip())


def _gpu() -> str:
    if not any(package.name.replace("_", "-").startswith("jax-cuda") for package in metadata.distributions()):
        raise Fault(
            "An NVIDIA GPU is present, but JAX has no plugin for it. "
            f'Run: pip install "jax[cuda12]=={jax.__version__}" (or cuda13, with a driver from 580 on).'
        )
    if jax.default_backend() != "gpu":
        settings = [f"{x}={os.environ[x]!r}" for x in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES") if x in os.environ]
        advice = f"Unset {' and '.join(settings)}." if settings else "Its plugin must match jaxlib and the driver."
        raise Fault(f"An NVIDIA GPU is present, but JAX doesn't use it. {advice}")
    return "in use"


def _kernel() -> str:
    from purejaxgdpo import envs
    from purejaxgdpo.kernels import gpu, machine

    if jax.default_backend() != "cpu" and not gpu.is_default():
        return "not used, since it is for CPUs and NVIDIA GPUs"
    if not importlib.util.find_spec("llvmlite"):
        return "can't be used, so the physics runs on JAX, many times slower. For the kernel: pip install llvmlite"
    envs.make("task/point-robot", kernel=True)  # Builds it, and compares it with JAX.
    if gpu.is_default():
        return "can be used, with a thread of the GPU for each environment"
    return f"can be used, with {machine.lanes()} lanes on {machine.cores()} cores"


def _warp(try_it: bool) -> str:
    from purejaxgdpo.envs.backends import warp

    if not warp.is_installed():
        return 'not installed. For impl=warp: pip install ".[warp]"'
    if not warp.can_run():
        return "can't be used, since it needs a CPU, or an NVIDIA GPU and a driver that its build supports"
    version = metadata.version("warp-lang")
    if not (try_it or warp.has_a_gpu()):
        return f"{version} can be used with impl=warp, but is slow on a CPU. It was not tried: --warp does that"
    import mujoco
    from mujoco import mjx

    model = mujoco.MjModel.from_xml_string(_BALL)
    mujoco.mj_step(model, reference := mujoco.MjData(model))
    data = jax.jit(mjx.step)(mjx.put_model(model, impl="warp"), mjx.make_data(model, impl="warp"))
    if not np.allclose(data.qvel, reference.qvel, atol=1e-3):
        raise Fault(f"A step gives the speeds {data.qvel}, and MuJoCo's own engine {reference.qvel}.")
    return f"{version} can be used, and a step agrees with MuJoCo's own engine"


def _training(device: Any) -> str:
    """Two updates as users get them, beside two on the CPU with JAX's own physics; then on to a higher return."""
    first, second, returns = _trained(device, kernel=None)
    _, reference, _ = _trained(jax.local_devices(backend="cpu")[0], kernel=False)
    gap = np.linalg.norm(second - reference) / np.linalg.norm(reference - first)
    if not gap <= _TOLERANCE:
        raise Fault(f"The first updates differ from the CPU's by {gap:.2%} of their size.")
    early, late = np.nanmean(returns[: len(returns) // 4]), np.nanmean(returns[-len(returns) // 4 :])
    if not late > early:
        raise Fault(f"It doesn't learn: the return goes from {early:.2f} to {late:.2f}.")
    return f"the first updates are within {gap:.0e} of the CPU's, and the return rises from {early:.1f} to {late:.1f}"


def _trained(device: Any, kernel: bool | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The actor's weights at the start and after two learning updates, and each update's return."""
    from jax.flatten_util import ravel_pytree

    from purejaxgdpo import envs
    from purejaxgdpo.algorithms import gdpo
    from purejaxgdpo.core import budget, training

    config = gdpo.Config(total_steps=65_536, num_envs=64, epochs=2, minibatches=2, learning_rate=3e-3)
    with jax.default_device(device), training.precision(config):
        env, key = envs.make("task/point-robot", kernel=kernel), jax.random.key(0)
        update = jax.jit(lambda state, i: gdpo.update(config, env, state, training.update_key(key, i), i))
        state = jax.jit(lambda: gdpo.init(config, env, training.init_key(key)))()
        weights, returns = [], []
        for iteration in range(budget.num_updates(config, env)):
            weights.append(np.asarray(ravel_pytree(state.actor)[0]))
            state, metrics = update(state, iteration)
            returns.append(float(metrics["return"]))
    return weights[0], weights[budget.warmup_updates(config, env) + 2], np.array(returns)
