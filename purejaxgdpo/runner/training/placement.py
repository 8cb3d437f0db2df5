"""Which devices hold which runs."""

import math
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from purejaxgdpo.core import devices
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.runner.experiment.plan import Run

Rows = TypeVar("Rows", np.ndarray, jax.Array)
RUNS = "runs"
# An accelerator steps thousands of environments in the time of one, so splitting fewer only adds communication.
_ENVS_WORTH_A_CORE, _ENVS_WORTH_AN_ACCELERATOR = 512, 4096


@dataclass(frozen=True)
class Placement:
    """A grid of devices: runs are dealt out along one side, and each run's environments along the other."""

    run_devices: int
    runs_per_device: int
    split: int

    @property
    def width(self) -> int:
        """How many runs a compiled program holds. Spare places are filled with copies, whose results are dropped."""
        return self.run_devices * self.runs_per_device

    @property
    def mesh(self) -> Mesh:
        grid = np.array(jax.devices()[: self.run_devices * self.split]).reshape(self.run_devices, self.split)
        return Mesh(grid, (RUNS, devices.AXIS))

    def padded(self, array: Rows) -> Rows:
        """An array that has a row for each run, with one for each place."""
        return array[np.minimum(np.arange(self.width), len(array) - 1)]

    def put(self, array: np.ndarray, spec: PartitionSpec) -> jax.Array:
        """Send each device its part of an array that has a row for each run."""
        padded = self.padded(array)
        return jax.make_array_from_callback(padded.shape, NamedSharding(self.mesh, spec), lambda index: padded[index])


def place(runs: int, split: int = 1) -> Placement:
    available = jax.device_count() // split
    per_device = math.ceil(runs / available)
    # Every process must take part in a computation, so several hosts use all their devices.
    return Placement(available if jax.process_count() > 1 else math.ceil(runs / per_device), per_device, split)


def choose_split(run: Run, runs: int, wanted: int | None) -> int:
    """Devices per run. Unasked, a run is split only over devices that would be idle, and only if it is large."""
    if wanted is not None:
        if problem := split_problem(run, wanted):
            best = max(n for n in range(1, jax.device_count() + 1) if n <= wanted and not split_problem(run, n))
            raise InputError(f"devices_per_run = {wanted} {problem}. The nearest that works is {best}.")
        return wanted
    fewest = _ENVS_WORTH_A_CORE if jax.default_backend() == "cpu" else _ENVS_WORTH_AN_ACCELERATOR
    most = min(jax.device_count() // runs, run.fields.num_envs // fewest)
    return max((n for n in range(1, most + 1) if not split_problem(run, n)), default=1)


def split_problem(run: Run, split: int) -> str | None:
    fields = run.fields
    if jax.device_count() % split:
        return f"does not divide the {jax.device_count()} devices"
    if fields.num_envs % (split * fields.rollout_group_size):
        return f"does not divide num_envs = {fields.num_envs} into equal parts"
    if run.steps_per_update // split % fields.minibatches:
        return f"leaves each device a batch that minibatches = {fields.minibatches} does not divide"
    if fields.memory == "gru" and fields.num_envs // split % fields.minibatches:
        return f"leaves each device a number of environments that minibatches = {fields.minibatches} does not divide"
    return None
