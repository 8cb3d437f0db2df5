"""The URDFs of `example-robot-data`, with their licences, for the tests and the experiments.

This installs them once into the user's cache, and prints the folder.
"""

import subprocess
import sys
from pathlib import Path

import filelock
import platformdirs

PACKAGE = "example-robot-data==6.0.0"


def folder() -> Path:
    home = platformdirs.user_cache_path("purejaxgdpo-robot-data", ensure_exists=True)
    with filelock.FileLock(home / ".lock"):
        if not (home / "robots").exists():
            install = ["pip", "install", "--quiet", "--no-deps", "--upgrade", "--target", home / "package", PACKAGE]
            subprocess.run([sys.executable, "-m", *map(str, install)], check=True)
            (home / "package" / "cmeel.prefix" / "share" / "example-robot-data" / "robots").rename(home / "robots")
    return home / "robots"


if __name__ == "__main__":
    print(folder())
