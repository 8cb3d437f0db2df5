"""The command that plays an exported policy with no JAX."""

import importlib.util
import json
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.runner.experiment import Episodes, Seed


@dataclass
class Drive:
    """Play an exported policy in plain MuJoCo, on the robot's full model. With a screen, you then steer it."""

    policy: tyro.conf.Positional[Path]  # A run folder that has policy.onnx, or such a file.
    model: Path | None = None  # The robot's MJCF or URDF file. None: the run folder's copy.
    episodes: Episodes = 64  # Of random commands, from which the figures are taken.
    seed: Seed = 0  # Of those commands.
    clean: bool = False  # Leave out the noise, the delay and the pushes that it was trained with.
    json: bool = False  # Print the figures as JSON, and open no window.
    window: bool | None = None  # Open a window afterwards. None: if there is a screen and a terminal.

    def __call__(self) -> None:
        file = self.policy / "policy.onnx" if self.policy.is_dir() else self.policy
        if not file.is_file():
            folder = shlex.quote(str(self.policy)) if self.policy.is_dir() else "FOLDER"
            raise InputError(f"There is no {file}. Write it with `purejaxgdpo export {folder}`.")
        if not importlib.util.find_spec("onnxruntime"):
            raise InputError('drive needs an extra. In the checkout, run: pip install ".[onnx]"')
        from purejaxgdpo.legged import driving

        figures = driving.Driver(file, self.model).measure(self.episodes, self.seed, self.clean)
        if self.json:
            return print(json.dumps(figures, indent=1))
        print(
            "Over {episodes} episodes, it misses its command by {tracking_error:.2f} m/s ({standing_error:.2f} if it "
            "stood still) and {turning_error:.2f} rad/s, on {power:.0f} W. It falls in {fall_rate:.0%}.".format(
                **figures
            )
        )
        if self.window or (self.window is None and sys.stdout.isatty() and _has_screen()):
            if problem := _window_problem():
                return print(problem, file=sys.stderr)
            print(driving.KEYS_HELP)
            driving.Driver(file, self.model, with_looks=True).show()


def _has_screen() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _window_problem() -> str | None:
    if sys.platform == "darwin" and "MJPYTHON_BIN" not in os.environ:
        return "To steer it on macOS, start this with MuJoCo's launcher: mjpython -m purejaxgdpo drive ..."
    return None if _has_screen() else "There is no screen for a window."
