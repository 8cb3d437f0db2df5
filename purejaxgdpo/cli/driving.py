"""The command that plays an exported policy with no JAX."""

import importlib.util
import json
import os
import shlex
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.runner.experiment import Episodes, Seed


@dataclass
class Drive:
    """Play an exported policy in plain MuJoCo, on the robot's full model. With a screen, you then steer it."""

    policy: tyro.conf.Positional[Path]  # A run folder that has policy.onnx, or such a file.
    model: Path | None = None  # The robot's MJCF or URDF file. None: the run folder's copy.
    episodes: Episodes = 64  # Of random commands or of the whole clip, for each kind of terrain.
    seed: Seed = 0  # Of those episodes.
    terrain: str | None = None  # flat, or one kind that it was trained on. None: each of those.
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

        trained_on = driving.Driver(file, self.model).controller.terrain
        kinds = [match(self.terrain, {"flat", *trained_on}, "terrain for this policy:")] if self.terrain else trained_on
        drivers = {kind: driving.Driver(file, self.model, kind=kind) for kind in kinds}
        by_kind = {kind: driver.measure(self.episodes, self.seed, self.clean) for kind, driver in drivers.items()}
        if self.json:
            means = {name: statistics.mean(x[name] for x in by_kind.values()) for name in by_kind[kinds[0]]}
            return print(json.dumps(means | (by_kind if len(kinds) > 1 else {}), indent=1))
        for kind, figures in by_kind.items():
            print(_in_words(figures, "" if kind == "flat" else f" on the terrain {kind}"))
        if self.window or (self.window is None and sys.stdout.isatty() and _has_screen()):
            if problem := _window_problem():
                return print(problem, file=sys.stderr)
            driver = driving.Driver(file, self.model, with_looks=True, kind=kinds[-1])
            print("It repeats its clip." if driver.reference else driving.KEYS_HELP)
            driver.show()


def _in_words(figures: dict[str, float], where: str) -> str:
    speed = "{tracking_error:.2f} m/s ({standing_error:.2f} if it stood still)"
    of_a_clip = f"its clip by {{joint_error:.3f}} rad and {speed}"
    missed = of_a_clip if "joint_error" in figures else f"its command by {speed} and {{turning_error:.2f}} rad/s"
    sentence = (
        f"Over {{episodes}} episodes{where}, it misses {missed}, on {{power:.0f}} W. It falls in {{fall_rate:.0%}}."
    )
    return sentence.format(**figures)


def _has_screen() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _window_problem() -> str | None:
    if sys.platform == "darwin" and "MJPYTHON_BIN" not in os.environ:
        return "To steer it on macOS, start this with MuJoCo's launcher: mjpython -m purejaxgdpo drive ..."
    return None if _has_screen() else "There is no screen for a window."
