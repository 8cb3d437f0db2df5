"""Keeping a long computation in pieces of about a second, so that a signal is heard. No result depends on them."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from purejaxgdpo.runner.training import hosts

CHUNK_SECONDS = 1.0


class Stopped(Exception):
    """A signal asked training to stop, and it has saved."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def next_chunk(count: int, took: float, longest: int, seconds: float = CHUNK_SECONDS) -> int:
    return hosts.largest(int(max(1, min(seconds * count / max(took, 1e-6), 8 * count, longest))))


@contextlib.contextmanager
def deferred_signals() -> Iterator[Callable[[], int]]:
    """Gives a function that tells of a first Ctrl-C or SIGTERM on any host. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread}
    try:
        yield lambda: hosts.largest(received[0] if received else 0)
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
