"""How much memory a run needs, how much there is, and so how many runs go in one wave."""

import math
import re
from pathlib import Path

import jax
import psutil

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.jax_helpers import named_leaves
from purejaxgdpo.envs import robots
from purejaxgdpo.envs.backends import warp
from purejaxgdpo.envs.protocol import runtime
from purejaxgdpo.envs.wrappers import innermost
from purejaxgdpo.runner.experiment.plan import Run
from purejaxgdpo.runner.storage import flat_state

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def estimate(run: Run, template: PyTree) -> int:
    """Bytes for one run, from shapes alone: copies of the state, the batch, and activations over the whole batch."""
    hidden = sum(run.fields.hidden_sizes)
    if hasattr(template, "critic"):  # Its own layers, an encoder and a GRU show in its weights.
        weights = named_leaves(template.critic)
        hidden = max(hidden, sum(x.shape[0] for x in weights.values() if x.ndim == 2) - run.env.observation_size)
    per_step = 4 * run.env.observation_size + 6 * run.env.action_space.size + 8 * len(run.env.terms) + 2 * hidden
    return 8 * flat_state.size(template) + 4 * per_step * run.steps_per_update


def most_runs_for_warp(run: Run, split: int) -> int | None:
    """How many runs Warp's own memory holds, over all GPUs. None where it sets no bound."""
    if not runtime(run.env).on_warp or (free := warp.free_memory()) is None:
        return None
    inner = innermost(run.env)
    model = robots.mujoco_model(getattr(inner, "source", inner))
    need = warp.working_memory(model, run.env._step_shapes.state, run.fields.num_envs // split)
    return max(1, int(0.8 * free) // max(need, 1)) * (jax.device_count() // split)


def available() -> int:
    """Bytes that training may use over all devices, with a margin for everything else."""
    if statistics := jax.local_devices()[0].memory_stats():
        return int(0.85 * statistics["bytes_limit"]) * jax.device_count()
    return int(0.7 * min([psutil.virtual_memory().available, *_group_limits()])) * jax.process_count()


def _group_limits() -> list[int]:
    """Those of this process's control group, as a container or a Slurm job sets them, and of each group above it."""
    files = []
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            root, name = (_GROUPS / "memory", "memory.limit_in_bytes") if controllers else (_GROUPS, "memory.max")
            own = Path(group.lstrip("/"))
            files += [root / part / name for part in (own, *own.parents)]
    return [int(text) for file in files if file.is_file() and (text := file.read_text().strip()).isdigit()]


def wave_size(runs: int, bytes_per_run: int, budget: int, run_devices: int) -> int:
    """The size of the fewest equal waves that fit. It is never less than one run."""
    fitting = max(1, budget // bytes_per_run)
    if fitting > run_devices:
        fitting -= fitting % run_devices
    return math.ceil(runs / math.ceil(runs / fitting))


def describe(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB"


def is_out_of_memory(error: Exception) -> bool:
    on_device = isinstance(error, jax.errors.JaxRuntimeError) and re.search(
        "RESOURCE_EXHAUSTED|Out of memory|Failed to allocate", str(error)
    )
    return isinstance(error, MemoryError) or bool(on_device)
