"""Gather the wheels that accelerator.py needs on a machine with no network.

That machine must have JAX and its usual companions: flax, optax, chex, orbax-checkpoint, pandas, matplotlib, seaborn,
jinja2, joblib, llvmlite, psutil, filelock, tabulate and tqdm.
"""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

ROOT = Path(__file__).resolve().parents[2]
# What training imports beyond those. They come without their own needs, most of which it never imports.
OURS = """brax mujoco mujoco-mjx playground gymnax gymnasium farama-notifications distrax tfp-nightly dm-tree gast
decorator jaxopt ml-collections trimesh tyro typeguard docstring-parser tomli-w platformdirs importlib-resources
moocore cffi pycparser tensorboardX crc32c beautifulsoup4 soupsieve"""
WITH_THEIR_NEEDS = ("pydantic",)  # It takes only one version of its compiled core.
WITHOUT_A_WHEEL = ("pylatexenc<3",)
REJAX = ("rejax==0.1.3", "gymnax==0.0.9")
MOST_BYTES = 60e6


@dataclass
class Arguments:
    out: Path = Path("runs/wheels")  # A new folder.
    python: str = "3.12"  # The other machine's version.
    processor: str = "x86_64"  # Its processor. It runs Linux.
    also: tuple[str, ...] = ()  # Packages that it turns out to lack.


def main(arguments: Arguments) -> None:
    if arguments.out.exists():
        sys.exit(f"{arguments.out} exists, and two versions of a wheel can't be installed. Choose another --out.")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    platforms = [f"--platform=manylinux_2_{glibc}_{arguments.processor}" for glibc in range(17, 36)]
    download = [*pip, "download", "--only-binary=:all:", f"--python-version={arguments.python}", *platforms]
    subprocess.run([*download, "--dest", arguments.out, *WITH_THEIR_NEEDS], check=True)
    download.append("--no-deps")
    pinned = ["--constraint", ROOT / "constraints.txt"]
    subprocess.run([*download, *pinned, "--dest", arguments.out, *OURS.split(), *arguments.also], check=True)
    subprocess.run([*download, "--dest", arguments.out / "rejax", *REJAX], check=True)
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", arguments.out, ROOT, *WITHOUT_A_WHEEL], check=True)
    size = sum(wheel.stat().st_size for wheel in arguments.out.rglob("*.whl"))
    print(f"{size / 1e6:.0f} MB of wheels in {arguments.out}.")
    if size > MOST_BYTES:
        sys.exit(f"That is more than the {MOST_BYTES / 1e6:.0f} MB that this is meant to stay under.")


if __name__ == "__main__":
    main(tyro.cli(Arguments, description=__doc__))
