"""Run folders of formats 1 to 3, read as today's. No other part of the package knows what those formats were.

Reading changes nothing on disk. `commit` does, when a run is to train on, and it keeps the whole original first.

records.py   run.json, experiment files and results, as plain data
arrays.py    checkpoints
forks.py     the policy of a user's edited algorithm file
"""

import json
import shutil
from typing import Any

from purejaxgdpo.runner.storage.migration.records import FORMAT


def commit(folder: Any) -> None:
    """Each of the two steps is one rename, so a kill leaves a folder that opens, and the next call finishes."""
    from purejaxgdpo.runner.storage.folder import write_json

    if (old := json.loads(folder.record.read_text("utf-8-sig"))["format"]) == FORMAT:
        return
    original, partial = (folder.path / "set-aside" / name for name in (f"format-{old}", ".partial"))
    if not original.exists():
        shutil.rmtree(partial, ignore_errors=True)
        own = ["set-aside", ".lock"]
        shutil.copytree(folder.path, partial, symlinks=True, ignore=lambda home, _: own * (home == str(folder.path)))
        partial.rename(original)
    write_json(folder.record, folder.read_record())
