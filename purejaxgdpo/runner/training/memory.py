"""How much memory a run needs, how much there is, and so how many runs go in one wave."""

import math
import re
from pathlib import Path
from typing import Any

import jax
import psutil

from purejaxgdpo.runner.experiment.plan import Run
from purejaxgdpo.runner.storage import flat_state

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def estimate(run: Run, template: Any) -> int:
    """Bytes for one run, from shapes alone: copies of the state, the batch, and activations over the whole batch."""
    hidden = sum(run.fields.hidden_sizes)
    if hasattr(template, "critic"):  # Its own layers, an encoder and a GRU show in its weights.
        weights = flat_state.named(template.critic)
        hidden = max(hidden, sum(x.shape[0] for x in weights.values() if x.ndim == 2) - run.env.observation_size)
    per_step = 4 * run.env.observation_size + 6 * run.env.action_space.size + 8 * len(run.env.terms) + 2 * hidden
    return 8 * flat_state.size(template) + 4 * per_step * run.steps_per_update


def available() -> int:
    """Bytes that training may use over all devices, with a margin for everything else."""
    if statistics := jax.local_devices()[0].memory_stats():
        return int(0.85 * statistics["bytes_limit"]) * jax.device_count()
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    free = min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])
    return int(0.7 * free) * jax.process_count()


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
        "RESOURCE_EXHAUSTED|Out of memory", str(error)
    )
    return isinstance(error, MemoryError) or bool(on_device)
