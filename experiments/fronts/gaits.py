"""Film one halfcheetah policy at three preferences, for the README: `python experiments/fronts/gaits.py RUN_FOLDER`."""

from pathlib import Path

import numpy as np
import tyro
from matplotlib import animation
from matplotlib.figure import Figure

import purejaxgdpo
from purejaxgdpo.analysis.render import scenes
from purejaxgdpo.envs import wrappers

SHARES, STEPS, SKIPPED = (1.0, 0.6, 0.3), 110, 50
FILM = Path(__file__).resolve().parents[2] / "docs" / "images" / "gaits.gif"


def main(folder: Path, /) -> None:
    policies = [purejaxgdpo.load_policy(folder, preference={"forward": x, "control": 1 - x}) for x in SHARES]
    episodes = [policy.episode(STEPS, greedy=True)[SKIPPED:] for policy in policies]
    env, figure, writer = policies[0].env, Figure(figsize=(8.4, 2.4)), animation.PillowWriter(fps=20)
    axes, draws = figure.subplots(1, len(SHARES)), [scenes.for_env(wrappers.innermost(env)) for _ in SHARES]
    figure.subplots_adjust(0.01, 0.0, 0.99, 0.78, 0.05)
    with writer.saving(figure, FILM, dpi=80):
        for index in range(len(episodes[0])):
            for axis, draw, share, frames in zip(axes, draws, SHARES, episodes, strict=True):
                sums, counts = frames[-1].measured - frames[0].measured
                means = dict(zip(env.metric_names, sums / counts, strict=True))
                axis.clear()
                draw(axis, wrappers.innermost_state(env, frames[index].state), np.asarray(frames[index].observation))
                axis.set_title(
                    f"forward={share:g} control={1 - share:g}\n{means['speed']:.1f} m/s, {means['power']:.0f} W"
                )
            writer.grab_frame()


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
