"""Our PPO beside rejax's and Brax's on a GPU or a TPU, in under ten minutes and with no network.

It starts with the standard library alone, and installs the wheels from wheels.py into a temporary folder.
Compiling takes most of the time, so all contenders do that at once, and then train by turns.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from contenders import HERE, MODEL_FILE, Contender, measure
from work import PATIENCE, TURNS, Work

GO1 = "playground/Go1JoystickFlatTerrain"
ROWS = {  # Each row's work, and its peer.
    "cartpole": (Work("gymnax/CartPole-v1", 1024, 4, 128, 4, 200), "rejax"),
    "ant": (Work("brax/ant", 1, 4096, 32, 16, 120), "brax"),
    "go1": (Work(GO1, 1, 4096, 20, 16, 80), "brax"),
    "model-file": (Work(MODEL_FILE, 1, 4096, 20, 16, 80), "brax"),
}
COLUMNS = ("device", "row", "contender", "steps", "steps_per_second", "compile_seconds", "final_return", "problem")


def installed(wheels: Path, site: Path) -> Path:
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-index",
        "--no-deps",
        "--no-compile",
        "--target",
        site,
    ]
    if not (files := list(wheels.glob("*.whl"))):
        sys.exit(f"{wheels} holds no wheels. Make them with experiments/benchmark/wheels.py.")
    subprocess.run([*pip, *files], check=True)
    return site


def device() -> str:
    program = "import jax; print(jax.device_count(), 'x', jax.devices()[0].device_kind, 'with JAX', jax.__version__)"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.strip()


def main(arguments: argparse.Namespace, scratch: Path) -> int:
    deadline = time.monotonic() + arguments.seconds
    ours = [HERE.parents[1], installed(arguments.wheels, scratch / "site")]
    paths = {"peer_rejax": [installed(arguments.wheels / "rejax", scratch / "rejax"), *ours]}
    shared = {
        TURNS: str(scratch),
        PATIENCE: str(int(0.7 * arguments.seconds)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    machine = device()

    def result(row: str, name: str, script: str) -> dict[str, Any]:
        job = ROWS[row][0]
        if arguments.rehearse:
            job = job._replace(seeds=min(job.seeds, 4), num_envs=min(job.num_envs, 16), updates=8)
        variables = shared | {"PYTHONPATH": os.pathsep.join(map(str, paths.get(script, ours)))}
        found = {"device": machine, "row": row, "contender": name, "steps": job.steps}
        try:
            timeout = deadline - time.monotonic()
            figures = measure(Contender(name, job, script, ()), Path(sys.executable), scratch, timeout, variables)
            return found | {name: round(x, 2) for name, x in figures.items()}
        except ChildProcessError as error:
            return found | {"problem": " ".join(str(error).split())[-400:]}

    with ThreadPoolExecutor(2 * len(arguments.rows)) as pool:
        peers = [pool.submit(result, row, ROWS[row][1], f"peer_{ROWS[row][1]}") for row in arguments.rows]
        own = [pool.submit(result, row, "purejaxgdpo", "library") for row in arguments.rows]
    results = [future.result() for pair in zip(peers, own, strict=True) for future in pair]
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with arguments.out.open("w", encoding="utf-8", newline="") as file:
        table = csv.DictWriter(file, COLUMNS, extrasaction="ignore", lineterminator="\n")
        table.writeheader()
        table.writerows(results)
    print(*results, sep="\n")
    return int(any("problem" in x for x in results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, default=Path("runs/wheels"))
    parser.add_argument("--out", type=Path, default=Path("runs/accelerator.csv"))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seconds", type=float, default=570, help="For everything. A contender that overruns is cut.")
    parser.add_argument("--rehearse", action="store_true", help="Tiny sizes, to try the whole procedure on a CPU.")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(parser.parse_args(), Path(folder)))
