"""TensorBoard's event files: a folder for each run. No file stays open, so a sweep may have thousands."""

import math
import re
import struct
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from purejaxgdpo.runner.experiment.plan import Plan, Run
from purejaxgdpo.runner.storage.folder import Folder

_POINTS_PER_RUN = 1000


class TensorBoardLog:
    def __init__(self, plan: Plan, folder: Folder, part: str, thinned: bool) -> None:
        self.plan, self.root, self.thinned = plan, folder.path / "tensorboard" / part, thinned
        self.file_name, self.begun = f"events.out.tfevents.{time.time_ns()}", set[int]()

    def log(self, keys: np.ndarray, names: Sequence[str], values: np.ndarray) -> None:
        """Takes rows as `Table.append` does. If it is `thinned`, a long run keeps about a thousand points."""
        every = self.plan.experiment.log_every
        for number in np.unique(keys[:, 0]).tolist():
            run, events = self.plan.runs[number], []
            stride = every * math.ceil(run.updates / every / _POINTS_PER_RUN) if self.thinned else 1
            own = (keys[:, 0] == number) & ((keys[:, 2] % stride == 0) | (keys[:, 2] == run.updates))
            for steps, row in zip(keys[own, 3].tolist(), values[own].tolist(), strict=True):
                if number not in self.begun:  # TensorBoard then drops what a killed run had logged from here on.
                    self.begun.add(number)
                    events += [Event(file_version="brain.Event:2"), Event(step=steps, session_log=_START)]
                known = [{"tag": name, "simple_value": x} for name, x in zip(names, row, strict=True) if x == x]
                events.append(Event(wall_time=time.time(), step=steps, summary=Summary(value=known)))
            with (self._home(run) / self.file_name).open("ab") as file:
                file.writelines(_framed(event.SerializeToString()) for event in events)

    def _home(self, run: Run) -> Path:
        home = self.root / re.sub(r"[^\w=,.+-]+", "_", f"{run.id} {run.label}", flags=re.ASCII)[:200]
        home.mkdir(parents=True, exist_ok=True)
        return home


_START = SessionLog(status=SessionLog.START)


def _framed(data: bytes) -> bytes:
    """tensorboardX's own writer can't append, and keeps a thread and a file for each run."""
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(data)), data))
