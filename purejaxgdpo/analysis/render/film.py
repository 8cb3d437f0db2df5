"""Filming one episode: the scene, beside each term's running sum."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib import animation
from matplotlib.figure import Figure

from purejaxgdpo.analysis import curves
from purejaxgdpo.analysis.episodes import table
from purejaxgdpo.analysis.render import scenes
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.runner.evaluation.recorder import Recorder
from purejaxgdpo.runner.evaluation.trained import TrainedPolicy

_FRAMES_PER_SECOND = 25


@matplotlib.rc_context(curves.PLAIN_TEXT)
def write(policy: TrainedPolicy, film: Path, steps: int, seed: int, greedy: bool) -> None:
    is_video = film.suffix.lower() == ".mp4"
    if is_video and not animation.FFMpegWriter.isAvailable():
        raise InputError("An .mp4 needs ffmpeg on the PATH. Install it, or ask for a .gif.")
    recorder = Recorder(policy, greedy, scenes.needs_states(policy.env))
    recording = table.sound(recorder.record(policy, steps, seed)).from_the_start()
    totals, draw = recording.rewards.cumsum(axis=0), scenes.of(recording)
    dt = recording.seconds or (0.1 if len(totals) < 60 else 0.05)
    stride = max(1, round(1 / (_FRAMES_PER_SECOND * dt)))
    writer = (animation.FFMpegWriter if is_video else animation.PillowWriter)(fps=max(1, round(1 / (dt * stride))))

    figure, labels = Figure(figsize=(6.4, 3.2), dpi=100), [*recording.env.terms, "return"]
    scene = figure.add_axes((0.02, 0.05, 0.6, 0.9))
    size = min(10.0, 160 / (len(labels) + 2))
    heights = 0.5 + size / 190 * ((len(labels) + 1) / 2 - np.array([0, *range(2, len(labels) + 2)]))
    for height, label in zip(heights, ["step", *labels], strict=True):
        figure.text(0.65, height, label, fontsize=size)
    numbers = [figure.text(0.98, height, "", ha="right", fontsize=size) for height in heights]
    with writer.saving(figure, film, dpi=100):
        for index in np.unique([*range(0, len(totals), stride), len(totals) - 1]):
            scene.clear()
            draw(scene, index)
            for number, text in zip(numbers, [str(index), *(f"{x:.4g}" for x in totals[index])], strict=True):
                number.set_text(text)
            writer.grab_frame()
