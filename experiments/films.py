"""Film the stairs and the clip for the manual. Train them first, with rebuild.py."""

import sys
from pathlib import Path

import driven
import measured

FILMS = {"stairs": ("terrain-go2-stairs", 3), "imitation": ("imitation-g1", 0)}  # A run folder, and an episode's seed.


def main(runs: str = "runs/experiments") -> None:
    for name, (experiment, seed) in FILMS.items():
        folder = max(Path(runs).glob(f"{experiment}-????????-*"), key=lambda path: path.stat().st_mtime)
        film = measured.HERE.parent / "docs" / "images" / f"{name}.gif"
        driven.command("render", folder, "--seed", seed, "--steps", 250, "--out", film)
        measured.shrink(film, colors=24)


if __name__ == "__main__":
    main(*sys.argv[1:])
