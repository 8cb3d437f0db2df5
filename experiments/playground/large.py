"""Time the tasks with the largest kernels, or those that are named: their build, and their steps with and without one.

Run it on one core. It also renews their rows of tasks.csv.
"""

import runpy
import subprocess
import sys
import time
from pathlib import Path

import jax

from purejaxgdpo import envs
from purejaxgdpo.envs.backends import kernel_use

HERE = Path(__file__).resolve().parent
TABLE = HERE / "large.csv"
TASKS = (
    "AeroCubeRotateZAxis",
    "AlohaSinglePegInsertion",
    "BerkeleyHumanoidJoystickRoughTerrain",
    "G1JoystickRoughTerrain",
    "Go1Getup",
    "LeapCubeReorient",
    "LeapCubeRotateZAxis",
)
run = runpy.run_path(str(HERE / "run.py"))


def with_kernel(name: str) -> dict[str, int]:
    """The build is timed from loading the task to the end of the check, with no cache."""
    jax.config.update("jax_enable_compilation_cache", False)
    began = time.process_time()
    env = envs.make(f"playground/{name}", kernel=True)
    kernel_use.build(env)
    build_seconds = time.process_time() - began
    row = run["row"](env)
    run["store"](name, row)
    return {"kernel": row["rate"], "build_seconds": round(build_seconds)}


def with_xla(name: str) -> dict[str, int]:
    return {"xla": run["row"](envs.make(f"playground/{name}", kernel=False))["rate"]}


WAYS = {"--kernel": with_kernel, "--xla": with_xla}

if __name__ == "__main__":
    run["find_menagerie"]()
    if sys.argv[-1] in WAYS:
        name, way = sys.argv[1:]
        run["store"](name, WAYS[way](name), TABLE)
    else:  # A process for each, so that none finds another's traces.
        commands = [[sys.executable, __file__, name, way] for name in sys.argv[1:] or TASKS for way in WAYS]
        sys.exit(max(subprocess.run(command, check=False).returncode for command in commands))
