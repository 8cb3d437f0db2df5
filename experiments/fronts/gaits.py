"""Film one halfcheetah policy at three preferences, for the README: `python experiments/fronts/gaits.py RUN_FOLDER`."""

from pathlib import Path

import tyro
from matplotlib import animation
from matplotlib.figure import Figure

import purejaxgdpo
from purejaxgdpo.analysis.render import scenes
from purejaxgdpo.runner.evaluation.recorder import Recorder

SHARES, STEPS, SKIPPED = (1.0, 0.6, 0.3), 110, 50
FILM = Path(__file__).resolve().parents[2] / "docs" / "images" / "gaits.gif"


def main(folder: Path, /) -> None:
    policies = [purejaxgdpo.load_policy(folder, preference={"forward": x, "control": 1 - x}) for x in SHARES]
    recorder = Recorder(policies[0], greedy=True)
    recordings = [recorder.record(policy, STEPS) for policy in policies]
    figure, writer = Figure(figsize=(8.4, 2.4)), animation.PillowWriter(fps=20)
    axes, draws = figure.subplots(1, len(SHARES)), list(map(scenes.of, recordings))
    figure.subplots_adjust(0.01, 0.0, 0.99, 0.78, 0.05)
    with writer.saving(figure, FILM, dpi=80):
        for step in range(SKIPPED, STEPS):
            for axis, draw, share, recording in zip(axes, draws, SHARES, recordings, strict=True):
                means = dict(zip(recording.env.metric_names, recording.metrics[SKIPPED:].mean(axis=0), strict=True))
                axis.clear()
                draw(axis, step)
                axis.set_title(
                    f"forward={share:g} control={1 - share:g}\n{means['speed']:.1f} m/s, {means['power']:.0f} W"
                )
            writer.grab_frame()


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
