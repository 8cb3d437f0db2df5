"""Our PPO beside rejax's and Brax's on a GPU or a TPU, in under ten minutes and with no network.

It starts with the standard library alone, and installs the wheels from wheels.py into a temporary folder.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contenders import HERE, MODEL_FILE, Contender, measure
from work import Work

GO1 = "playground/Go1JoystickFlatTerrain"
# Each row's work, its peer, and its share of the time. Most of that goes on compiling.
ROWS = {
    "cartpole": (Work("gymnax/CartPole-v1", 1024, 4, 128, 4, 200), "rejax", 2),
    "ant": (Work("brax/ant", 1, 4096, 32, 16, 80), "brax", 3),
    "go1": (Work(GO1, 1, 4096, 20, 16, 32), "brax", 4),
    "model-file": (Work(MODEL_FILE, 1, 4096, 20, 16, 32), "brax", 3),
}
FIGURES = ("steps_per_second", "ratio", "compile_seconds", "process_seconds", "peak_gb", "final_return")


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
    shares, failures, machine = 2 * sum(ROWS[row][2] for row in arguments.rows), 0, device()
    reserve = 0.6 * arguments.seconds / shares  # A contender may overrun, but must leave the later ones this much.
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with arguments.out.open("a", encoding="utf-8", newline="", buffering=1) as file:
        table = csv.DictWriter(
            file, ["device", "row", "contender", "steps", *FIGURES, "problem"], extrasaction="ignore"
        )
        if not file.tell():
            table.writeheader()
        for row in arguments.rows:
            (job, peer, share), baseline = ROWS[row], None
            if arguments.rehearse:
                job = job._replace(seeds=min(job.seeds, 4), num_envs=min(job.num_envs, 16), updates=8)
            for contender in (Contender(peer, job, f"peer_{peer}"), Contender("purejaxgdpo", job)):
                os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths.get(contender.script, ours)))
                shares -= share
                timeout = deadline - time.monotonic() - shares * reserve
                try:
                    result = measure(contender, Path(sys.executable), scratch / f"cache-{row}", timeout)
                    baseline = result["steps_per_second"] if contender.script else baseline
                    result |= {"ratio": result["steps_per_second"] / baseline} if baseline else {}
                    result = {name: round(x, 2) for name, x in result.items()}
                except ChildProcessError as error:
                    result, failures = {"problem": " ".join(str(error).split())[-400:]}, failures + 1
                result = {"device": machine, "row": row, "contender": contender.name, "steps": job.steps} | result
                table.writerow(result)
                print(result, flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, default=Path("runs/wheels"))
    parser.add_argument("--out", type=Path, default=Path("runs/accelerator.csv"), help="Each row is added as it ends.")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seconds", type=float, default=570, help="For everything. A contender that overruns is cut.")
    parser.add_argument("--rehearse", action="store_true", help="Tiny sizes, to try the whole procedure on a CPU.")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(parser.parse_args(), Path(folder)))
