"""The waits that a user has: from launch to a quadruped's first update, and for a whole run of Go1."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import tyro

ROOT = Path(__file__).resolve().parents[2]
QUADRUPED = ("--env", "quadruped.py:make")
GO1 = ("--env", "playground/Go1JoystickFlatTerrain")
EDIT = '"bounce": -(velocity[2] ** 2)', '"bounce": -1.5 * (velocity[2] ** 2)'


@dataclass
class Arguments:
    against: Path | None = None  # Another checkout, which is timed beside this one.
    repeats: int = 2
    go1: bool = True  # Also train Go1 with no settings, and with half of its steps.
    out: Path = Path("runs/start.csv")


def launch(code: Path, folder: Path, flags: Sequence[str]) -> subprocess.Popen:
    shutil.rmtree(folder / "run", ignore_errors=True)
    env = os.environ | {"PYTHONPATH": str(code.resolve()), "JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, "-m", "purejaxgdpo", "train", "gdpo", *flags, "--out", "run"]
    return subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def first_update(code: Path, folder: Path, *flags: str) -> dict[str, float]:
    """Until metrics.csv has a row. The run is then stopped as by Ctrl-C."""
    began, process, log = time.monotonic(), launch(code, folder, [*QUADRUPED, *flags]), folder / "run" / "metrics.csv"
    while not log.exists() or log.read_bytes().count(b"\n") < 2:
        if process.poll() is not None:
            raise ChildProcessError(f"It ended before its first update: {process.args}")
        time.sleep(0.05)
    seconds = time.monotonic() - began
    process.terminate()
    process.wait()
    return {"seconds": seconds}


def whole_run(code: Path, folder: Path, *flags: str) -> dict[str, float]:
    began = time.monotonic()
    if (process := launch(code, folder, [*GO1, *flags])).wait():
        raise ChildProcessError(f"It failed: {process.args}")
    seconds, summary = time.monotonic() - began, json.loads((folder / "run" / "summary.json").read_text("utf-8"))
    (run,) = summary["runs"]
    figures = {"steps": run["env_steps"]} | {name: run["metrics"][name] for name in ("tracking_error", "power")}
    return {"seconds": seconds, "steps_per_second": summary["steps_per_second"], **figures}


def starts(code: Path, folder: Path) -> Iterator[tuple[str, dict[str, float]]]:
    shutil.copytree(ROOT / "examples" / "quadruped", folder, dirs_exist_ok=True)
    yield "cold", first_update(code, folder)
    yield "another float", first_update(code, folder, "--learning-rate", "1.5e-3")
    before, after = (file := folder / "quadruped.py").read_text("utf-8").split(EDIT[0])
    file.write_text(before + EDIT[1] + after, "utf-8")
    yield "edited reward", first_update(code, folder)


def go1_runs(code: Path, folder: Path) -> Iterator[tuple[str, dict[str, float]]]:
    yield "Go1, cold", whole_run(code, folder)
    shutil.rmtree(folder / "cache")
    yield "Go1, cold, half the steps", whole_run(code, folder, "--total-steps", "2.5e6")


def main(arguments: Arguments) -> None:
    checkouts = {"this": ROOT} | ({"other": arguments.against} if arguments.against else {})
    jobs = [(repeat, name, starts) for repeat in range(arguments.repeats) for name in checkouts]
    measured = []
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for repeat, name, job in jobs + [(0, name, go1_runs) for name in checkouts] * arguments.go1:
        with tempfile.TemporaryDirectory() as folder:
            for work, figures in job(checkouts[name], Path(folder)):
                measured.append({"work": work, "checkout": name, "repeat": repeat, **figures})
                print(measured[-1], file=sys.stderr)
                pd.DataFrame(measured).round(3).to_csv(arguments.out, index=False)
    medians = pd.DataFrame(measured).drop(columns="repeat").groupby(["work", "checkout"], sort=False).median()
    print(medians.round(2).reset_index().to_markdown(index=False))


if __name__ == "__main__":
    main(tyro.cli(Arguments, description=__doc__))
