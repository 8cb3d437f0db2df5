"""Filming one episode: the scene, beside each term's running sum."""

import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from purejaxgdpo.analysis.episodes import table
from purejaxgdpo.analysis.plots import drawing
from purejaxgdpo.analysis.render import scenes
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.runner.evaluation.recorder import Recorder, Recording
from purejaxgdpo.runner.evaluation.trained import TrainedPolicy

_FRAMES_PER_SECOND = 25
_WIDTH, _HEIGHT, _SCENE_WIDTH = 640, 320, 410  # In pixels.
_LABELS_LEFT, _NUMBERS_RIGHT = 416, 627


@matplotlib.rc_context(drawing.PLAIN_TEXT)
def write(policy: TrainedPolicy, film: Path, steps: int, seed: int, greedy: bool) -> None:
    is_video = film.suffix.lower() == ".mp4"
    if is_video and not shutil.which("ffmpeg"):
        raise InputError("An .mp4 needs ffmpeg on the PATH. Install it, or ask for a .gif.")
    recorder = Recorder(policy, greedy, scenes.needs_states(policy.env))
    recording = table.sound(recorder.record(policy, steps, seed)).from_the_start()
    length = len(recording.rewards)
    dt = recording.seconds or (0.1 if length < 60 else 0.05)
    stride = max(1, round(1 / (_FRAMES_PER_SECOND * dt)))
    frames = _frames(recording, sorted({*range(0, length, stride), length - 1}))
    (_write_video if is_video else _write_gif)(frames, film, max(1, round(1 / (dt * stride))))


def _frames(recording: Recording, steps: Sequence[int]) -> Iterator[Image.Image]:
    """Pillow writes the text, which matplotlib would take longer over than the scene."""
    totals, draw = recording.rewards.cumsum(axis=0), scenes.of(recording)
    figure = Figure(figsize=(_SCENE_WIDTH / 100, _HEIGHT / 100), dpi=100)
    canvas, scene = FigureCanvasAgg(figure), figure.add_axes((0.03, 0.05, 0.94, 0.9))

    labels = ["step", "", *recording.env.terms, "return"]
    size = min(14.0, 0.7 * _HEIGHT / len(labels))
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), size, layout_engine=ImageFont.Layout.BASIC)
    heights = _HEIGHT / 2 + 1.25 * size * (np.arange(len(labels)) - (len(labels) - 1) / 2)
    background = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    for height, label in zip(heights, labels, strict=True):
        ImageDraw.Draw(background).text((_LABELS_LEFT, height), label, "black", font, anchor="lm")

    for step in steps:
        draw(scene, step)
        canvas.draw()
        frame = background.copy()
        frame.paste(Image.fromarray(np.asarray(canvas.buffer_rgba())))
        for height, number in zip(heights, [str(step), "", *(f"{x:.4g}" for x in totals[step])], strict=True):
            ImageDraw.Draw(frame).text((_NUMBERS_RIGHT, height), number, "black", font, anchor="rm")
        yield frame


def _write_gif(frames: Iterator[Image.Image], film: Path, rate: int) -> None:
    first, *others = (frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    first.save(film, save_all=True, append_images=others, duration=int(1000 / rate), loop=0, optimize=False)


def _write_video(frames: Iterator[Image.Image], film: Path, rate: int) -> None:
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{_WIDTH}x{_HEIGHT}", "-r", str(rate), "-i", "pipe:"]
    command = ["ffmpeg", "-loglevel", "error", "-y", *source, "-pix_fmt", "yuv420p", str(film.absolute())]
    subprocess.run(command, input=b"".join(frame.tobytes() for frame in frames), check=True)
