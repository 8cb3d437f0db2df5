"""Film the zoo's exported policies side by side, on their full models. Train them first, with rebuild.py."""

import itertools
import sys
from pathlib import Path

import numpy as np
from matplotlib import animation
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).parent.parent))
import measured
from zoo import design

from purejaxgdpo.analysis.episodes.motion import Motion
from purejaxgdpo.analysis.render.physics_scene import PhysicsScene
from purejaxgdpo.legged.driving import Driver

SETTLING, STEPS, EVERY = 50, 96, 3  # In steps of 20 ms.


def scene(folder: Path) -> PhysicsScene:
    driver, poses = Driver(folder / "policy.onnx", with_looks=True), []
    driver.command = np.array([0.7 * driver.controller.top_speed, 0, 0])
    for _ in itertools.islice(driver.play(None), SETTLING, SETTLING + STEPS, EVERY):
        poses.append(np.hstack([driver.data.xpos, driver.data.xquat]))
    return PhysicsScene(Motion(driver.model, np.array(poses), {}, {}, {}))


def main(runs: str = "runs/experiments") -> None:
    robots = sorted(design.TRAINED, key=lambda name: -design.TRAINED[name].legs)
    figure = Figure(figsize=(8.8, 5.7), dpi=100, layout="constrained")
    scenes = [scene(max(Path(runs).glob(f"zoo-{name}-????????-*"), key=lambda x: x.stat().st_mtime)) for name in robots]
    axes, writer = figure.subplots(3, 4).ravel(), animation.PillowWriter(fps=round(50 / EVERY))
    with writer.saving(figure, film := measured.HERE.parent / "docs" / "images" / "zoo.gif", None):
        for frame in range(STEPS // EVERY):
            for axis, draw, name in zip(axes, scenes, robots, strict=True):
                axis.clear()
                draw(axis, frame)
                axis.set_title(design.TRAINED[name].title, fontsize=10, pad=0)
            writer.grab_frame()
    measured.shrink(film)


if __name__ == "__main__":
    main(*sys.argv[1:])
