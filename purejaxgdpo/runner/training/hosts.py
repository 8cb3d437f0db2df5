"""Setting up JAX, and keeping several processes in step. With one process, agreeing costs nothing."""

import contextlib
import functools
import os
import pickle
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import platformdirs
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.kernels import machine
from purejaxgdpo.runner.storage.folder import Folder, is_url

Result = TypeVar("Result")


def configure() -> None:
    """One CPU device per core, and a persistent compilation cache, unless the environment says otherwise."""
    use_all_cores()
    if (platforms := jax.config.values["jax_platforms"]) and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")  # The first stays the default. `doctor` needs both.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("purejaxgdpo"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    _replace_damaged_cache_entries()


def use_all_cores() -> None:
    """Make each CPU core a device, unless the environment gives their number. Call it before JAX computes anything."""
    if not _chooses_cpu_devices():
        return
    try:
        jax.config.update("jax_num_cpu_devices", machine.cores())
    except RuntimeError as error:
        raise InputError("JAX has already made its devices. Call use_all_cores() right after the imports.") from error


def _chooses_cpu_devices() -> bool:
    return "JAX_NUM_CPU_DEVICES" not in os.environ and "device_count" not in os.environ.get("XLA_FLAGS", "")


@functools.cache
def _replace_damaged_cache_entries() -> None:
    """JAX never writes over an entry, so one that a kill left half written would bring a warning for ever."""
    from jax._src import compilation_cache as entries

    read = entries.get_executable_and_time

    def read_or_remove(key: str, *arguments: PyTree) -> Any:
        try:
            return read(key, *arguments)
        except Exception:  # Each decompressor has errors of its own.
            with contextlib.suppress(OSError):
                Path(jax.config.values["jax_compilation_cache_dir"], f"{key}-cache").unlink()
            return None, None

    entries.get_executable_and_time = read_or_remove  # type: ignore[assignment]


def connect(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Join the other hosts. Without a coordinator, JAX finds them itself on a TPU pod or under Slurm."""
    if coordinator is None:
        jax.distributed.initialize()
    else:
        local = coordinator.startswith(("127.", "localhost:", "[::1]"))
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator if local else None,  # Don't listen to the network for a local trial.
        )
    _agree_on_cpu_devices()
    _cache_only_if_shared()


def _agree_on_cpu_devices() -> None:
    """JAX needs as many on each host. They are not made yet, so only its coordinator can carry the counts."""
    from jax._src.distributed import global_state

    client: Any = global_state.client
    client.key_value_set(f"cores/{global_state.process_id}", str(machine.cores()))
    counts = [int(client.blocking_key_value_get(f"cores/{x}", 300_000)) for x in range(global_state.num_processes)]
    if _chooses_cpu_devices():
        jax.config.update("jax_num_cpu_devices", min(counts))


def _cache_only_if_shared() -> None:
    """Only process 0 writes the compilation cache. If it alone skipped a compilation, the others could wait for it."""
    place = jax.config.values["jax_compilation_cache_dir"]
    wanted = bool(place) and jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    token = Path(place or "", on_writer(lambda: f".shared-{uuid.uuid4().hex}"))
    on_writer(lambda: _touch(token) if wanted else None)
    is_shared = not largest(not (wanted and (is_url(token) or token.exists())))
    if is_writer() and token.exists():
        token.unlink()
    if wanted and not is_shared:
        say(f"The hosts don't share {place}, so nothing is cached. JAX_COMPILATION_CACHE_DIR can name a shared folder.")
    jax.config.update("jax_enable_compilation_cache", is_shared)
    compilation_cache.reset_cache()


def _touch(path: Path) -> None:
    if not is_url(path):
        with contextlib.suppress(OSError):  # Then no host sees it.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()


@contextlib.contextmanager
def readable(folder: Folder) -> Iterator[Folder]:
    """The folder itself on the writer. The other hosts may have other disks, so they get a copy of what they read."""
    files = on_writer(folder.founding_files) if jax.process_count() > 1 else {}
    if is_writer():
        yield folder
        return
    with tempfile.TemporaryDirectory() as home:
        for name, content in files.items():
            Path(home, name).parent.mkdir(parents=True, exist_ok=True)
            Path(home, name).write_bytes(content)
        yield Folder(Path(home))


def is_writer() -> bool:
    return jax.process_index() == 0


def say(message: str) -> None:
    if is_writer():
        print(message, file=sys.stderr, flush=True)


def on_writer(action: Callable[[], Result]) -> Result:
    """Run `action` on the writer alone. Every process gets its result, or its exception."""
    if jax.process_count() == 1:
        return action()
    try:
        outcome: tuple[Any, Exception | None] = (action() if is_writer() else None), None
    except Exception as error:
        outcome = None, error
    message = pickle.dumps(outcome)
    # Sizes are powers of two, since each new size compiles a new broadcast.
    size = int(multihost_utils.broadcast_one_to_all(np.int32(max(1024, 1 << len(message).bit_length()) // 4)))
    words = np.frombuffer(message.ljust(4 * size, b"\0"), np.uint32)
    result, failure = pickle.loads(multihost_utils.broadcast_one_to_all(words).tobytes())
    if failure is not None:
        raise outcome[1] or failure
    return result


def largest(value: int) -> int:
    """The largest value that any process holds."""
    return value if jax.process_count() == 1 else int(multihost_utils.process_allgather(np.int32(value)).max())


def smallest(value: int) -> int:
    return -largest(-value)


def fetch(tree: PyTree) -> Any:
    """Whole arrays in host memory, on every process."""
    if jax.process_count() > 1:
        return multihost_utils.process_allgather(tree, tiled=True)
    # Copied, since a view would keep its buffer from being donated.
    return jax.tree.map(np.array, jax.device_get(tree))
