"""One piece of work, as every contender receives it, and the figures that each gives back."""

import contextlib
import fcntl
import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

HIDDEN_SIZES = (64, 64)  # With tanh, for the actor and for the critic.
EPOCHS = 4
LEARNING_RATE = 1e-3
EVAL_EPISODES = 64
TURNS, PATIENCE = "BENCHMARK_TURNS", "BENCHMARK_PATIENCE"  # A folder for locks, and the seconds to get ready in.
_locks: dict[str, IO] = {}


class Work(NamedTuple):
    env: str
    seeds: int
    num_envs: int
    rollout_steps: int
    minibatches: int
    updates: int

    @property
    def steps(self) -> int:
        """Of one seed."""
        return self.num_envs * self.rollout_steps * self.updates


def received() -> Work:
    if TURNS in os.environ:
        signal.alarm(int(os.environ[PATIENCE]))  # It ends a contender that would keep the others waiting.
        for name in ("compiling", "training"):
            _locks[name] = Path(os.environ[TURNS], name).open("w")  # noqa: SIM115 - Held until the process ends.
            fcntl.flock(_locks[name], fcntl.LOCK_SH)
    return Work(*json.loads(sys.argv[1]))


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Contenders that share a machine compile side by side, then train by turns, and go on when all have."""
    if not _locks:
        yield
        return
    signal.alarm(0)
    with _locks["compiling"] as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    with _locks["training"] as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)


def seconds(function: Callable[[], object], clock: Callable[[], float] = time.monotonic) -> float:
    """The median time of a call, after a first one."""
    import jax

    times = []
    for _ in range(6):
        began = clock()
        jax.block_until_ready(function())
        times.append(clock() - began)
    return statistics.median(times[1:])


def report(**figures: float) -> None:
    print(json.dumps({name: float(value) for name, value in figures.items()}))
