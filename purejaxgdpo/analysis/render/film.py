"""Filming one episode: the scene, beside each term's running sum."""

import math
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import animation
from matplotlib.figure import Figure

from purejaxgdpo.analysis import curves
from purejaxgdpo.analysis.render import scenes
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import wrappers
from purejaxgdpo.envs.rollout.stepping import Episode
from purejaxgdpo.runner.evaluation.trained import TrainedPolicy

_FRAMES_PER_SECOND = 25


def write(policy: TrainedPolicy, film: Path, steps: int, seed: int, greedy: bool) -> list[Path]:
    """Write the film and, for Brax, its interactive page."""
    is_video = film.suffix.lower() == ".mp4"
    if is_video and not animation.FFMpegWriter.isAvailable():
        raise InputError("An .mp4 needs ffmpeg on the PATH. Install it, or ask for a .gif.")
    frames = policy.episode(steps, seed, greedy)
    inner = wrappers.innermost(policy.env)
    source = getattr(inner, "source", inner)
    repeat = math.prod(x.repeat for x in wrappers.layers(policy.env) if isinstance(x, wrappers.ActionRepeat))
    dt = float(getattr(source, "dt", 0.1 if len(frames) < 60 else 0.05)) * repeat
    stride = max(1, round(1 / (_FRAMES_PER_SECOND * dt)))
    writer = (animation.FFMpegWriter if is_video else animation.PillowWriter)(fps=max(1, round(1 / (dt * stride))))
    _film(policy.env, frames, stride, writer, film)
    if not hasattr(source, "sys"):
        return [film]

    from brax.io import html

    states = [wrappers.innermost_state(policy.env, frame.state).pipeline_state for frame in frames]
    page = html.render(source.sys.tree_replace({"opt.timestep": dt}), states, height="100vh", colab=False)
    film.with_suffix(".html").write_text(page, encoding="utf-8")
    return [film, film.with_suffix(".html")]


@matplotlib.rc_context(curves.PLAIN_TEXT)
def _film(env: Any, frames: list[Episode], stride: int, writer: Any, path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.2), dpi=100)
    scene = figure.add_axes((0.02, 0.05, 0.6, 0.9))
    draw, labels = scenes.for_env(wrappers.innermost(env)), [*env.terms, "return"]
    size = min(10.0, 160 / (len(labels) + 2))
    heights = 0.5 + size / 190 * ((len(labels) + 1) / 2 - np.array([0, *range(2, len(labels) + 2)]))
    for height, label in zip(heights, ["step", *labels], strict=True):
        figure.text(0.65, height, label, fontsize=size)
    numbers = [figure.text(0.98, height, "", ha="right", fontsize=size) for height in heights]
    with writer.saving(figure, path, dpi=100):
        for index in np.unique([*range(0, len(frames), stride), len(frames) - 1]):
            frame = frames[index]
            scene.clear()
            draw(scene, wrappers.innermost_state(env, frame.state), np.asarray(frame.observation))
            for number, text in zip(numbers, [str(index), *(f"{x:.4g}" for x in frame.totals)], strict=True):
                number.set_text(text)
            writer.grab_frame()
