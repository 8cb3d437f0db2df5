"""Running one contender on one piece of work, in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import work

HERE = Path(__file__).resolve().parent
MODEL_FILE = str(HERE.parents[1] / "examples" / "quadruped" / "quadruped.xml")
_PEERS = {
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9"],
    "brax": ["brax==0.14.2", "mujoco<4", "mujoco-mjx<4"],
    "mjbatch": ["mjbatch==0.1.4"],
}
_PLUGINS = {"jax-cuda12-plugin": "[cuda12]", "jax-cuda13-plugin": "[cuda13]", "libtpu": "[tpu]"}


class Contender(NamedTuple):
    name: str
    job: work.Work
    script: str | None = None  # None: our command line, with `flags`.
    flags: Sequence[str] = ("ppo",)  # A script gets them too.
    one_core: bool = False
    warm: bool = False  # Keep the compilation cache that the contender before left.
    device_per_core: bool = False  # For a script on a CPU. The command line always does this.


def python_for(script: str | None, venvs: Path) -> Path:
    """A peer gets a venv of its own, with the JAX that we have."""
    peer = (script or "").removeprefix("peer_")
    if peer not in _PEERS:
        return Path(sys.executable)
    python, ready = venvs.absolute() / peer / "bin" / "python", venvs / peer / "ready"
    if not ready.exists():
        installed = {package.name.replace("_", "-") for package in metadata.distributions()}
        extra = next((extra for plugin, extra in _PLUGINS.items() if plugin in installed), "")
        subprocess.run([sys.executable, "-m", "venv", venvs / peer], check=True)
        jax = f"jax{extra}=={metadata.version('jax')}"
        subprocess.run([python, "-m", "pip", "install", "--quiet", jax, *_PEERS[peer]], check=True)
        ready.touch()
    return python


def measure(
    contender: Contender, python: Path, cache: Path, timeout: float, variables: Mapping[str, str] = {}
) -> dict[str, float]:
    job, env = contender.job, {**os.environ, "JAX_DEFAULT_MATMUL_PRECISION": "highest", **variables}
    if contender.device_per_core:
        env["JAX_NUM_CPU_DEVICES"] = str(os.cpu_count())
    with tempfile.TemporaryDirectory() as scratch:
        if contender.script:
            pinned = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))] if contender.one_core else []
            command = [*pinned, python, HERE / f"{contender.script}.py", json.dumps(job), *contender.flags]
            if contender.script == "physics":  # Only its steady rate counts.
                env["JAX_COMPILATION_CACHE_DIR"] = str(cache.with_name("physics"))
            output, process = timed(command, env, scratch, timeout)
            return json.loads(output.splitlines()[-1]) | process
        shapes = {name: getattr(job, name) for name in ("env", "seeds", "num_envs", "rollout_steps", "minibatches")}
        # No warm-up, so that every step is learned from, as in the peers.
        settings = {**shapes, "total_steps": job.steps, "epochs": work.EPOCHS, "learning_rate": work.LEARNING_RATE}
        settings |= {"warmup_steps": 0, "preset": False, "out": "run"}
        flags = [*contender.flags, *(f"--{name}={value}" for name, value in settings.items())]
        env["JAX_COMPILATION_CACHE_DIR"] = str(cache)
        _, process = timed([python, "-m", "purejaxgdpo", "train", *flags], env, scratch, timeout)
        summary = json.loads(Path(scratch, "run", "summary.json").read_text("utf-8"))
    final_return = sum(run["return"] for run in summary["runs"]) / job.seeds
    figures = {name: summary[name] for name in ("compile_seconds", "steps_per_second", "train_seconds")}
    return figures | {"final_return": final_return} | process


def timed(command: list[object], env: Mapping[str, str], folder: str, timeout: float) -> tuple[str, dict[str, float]]:
    """A process's output, its wall time and its peak resident memory."""
    with Path(folder, "out").open("w+") as out, Path(folder, "err").open("w+") as err:
        began = time.monotonic()
        process = subprocess.Popen(list(map(str, command)), env=env, cwd=folder, stdout=out, stderr=err)
        timer = threading.Timer(timeout, process.kill)
        timer.start()
        _, status, usage = os.wait4(process.pid, 0)
        timer.cancel()
        figures = {"process_seconds": time.monotonic() - began, "peak_gb": usage.ru_maxrss * 1024 / 1e9}
    if status:
        cause = f"It ran past its {timeout:.0f} s." if figures["process_seconds"] >= timeout else "It failed."
        raise ChildProcessError(f"{Path(folder, 'err').read_text()[-2000:]}\n{cause}")
    return Path(folder, "out").read_text(), figures
