"""`export` and `render`."""

import importlib.util
import shutil
import subprocess

import helpers
import numpy as np
import onnxruntime
import probes
import pytest
from helpers import cli
from PIL import Image

import purejaxgdpo
from purejaxgdpo import envs
from purejaxgdpo.algorithms import ppo
from purejaxgdpo.analysis.export import onnx_file
from purejaxgdpo.analysis.render import film
from purejaxgdpo.runner.evaluation.recorder import Recorder


def random_policy(env, **settings):
    return helpers.random_policy("ppo", ppo.Config(hidden_sizes=(8, 4), num_envs=1, **settings), env)


@pytest.mark.parametrize(
    ("make", "settings", "shapes"),
    [
        (probes.Privileged, {"activation": "swish", "squash_actions": True}, {"state": (2,), "goal": ()}),
        (probes.flaky, {"activation": "elu"}, {"observation": (3,)}),
        (
            lambda: envs.make("deep-sea-treasure"),
            {"activation": "relu", "normalize_observations": False},
            {"observation": (2, 11)},
        ),
    ],
)
def test_onnxruntime_gives_the_same_actions(make, settings, shapes, tmp_path):
    policy = random_policy(make(), **settings)
    onnx_file.write(policy, tmp_path / "policy.onnx")
    inputs = {
        name: np.random.default_rng(1).normal(0, 6, (200, *shape)).astype(np.float32) for name, shape in shapes.items()
    }
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)
    np.testing.assert_allclose(actions, policy(inputs.get("observation", inputs)), atol=1e-5)
    assert len(np.unique(actions)) > 1


def test_a_fork_that_acts_differently_is_not_exported_wrongly(tmp_path):
    policy = random_policy(probes.flaky())
    act = policy.act
    policy.act = lambda *arguments: ((), 0.5 * act(*arguments)[1])
    with pytest.raises(purejaxgdpo.InputError, match="actions differ"):
        onnx_file.write(policy, tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_or_checkpoint_says_what_to_do(finished, tmp_path, monkeypatch):
    folder = shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "policies"))
    assert all("no checkpoint" in cli(command, folder).err for command in ("export", "render"))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert ".[onnx]" in cli("export", finished).err
    assert ".[playground]" in cli("inspect", "playground/Go1JoystickFlatTerrain").err


@pytest.mark.parametrize(
    "name",
    [
        "task/point-robot",
        "gymnax/Pendulum-v1",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "deep-sea-treasure",
                "verifier",
                "CartPole-v1",
                "MountainCar-v0",
                "Breakout-MinAtar",
                "Acrobot-v1",
            )
        ),
    ],
)
def test_a_film_moves(name, tmp_path):
    film.write(random_policy(envs.make(name)), path := tmp_path / "a.gif", 5, 0, False)
    with Image.open(path) as image:
        first = np.array(image.convert("L"))
        image.seek(image.n_frames - 1)
        assert (first[:, :400] != np.array(image.convert("L"))[:, :400]).any()  # The scene, not only the counters.


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="It needs ffmpeg.")
def test_a_video_has_a_frame_for_the_reset_and_for_each_step(tmp_path):
    film.write(random_policy(envs.make("gymnax/Pendulum-v1")), path := tmp_path / "-a.mp4", 5, 0, False)
    decode = ["ffmpeg", "-i", path, "-f", "rawvideo", "-pix_fmt", "gray", "pipe:"]
    frames = np.frombuffer(subprocess.run(decode, capture_output=True, check=True).stdout, np.uint8)
    assert frames.size == 6 * 320 * 640 and np.median(frames) > 240 and frames.min() < 50


def test_a_film_starts_at_the_reset():
    policy = random_policy(envs.make("task/deep-sea-treasure"))
    recording = Recorder(policy, with_states=True).record(policy, 1)
    whole = recording.from_the_start()
    assert whole.states.tolist() == [[0, 0], recording.states[0].tolist()] and not whole.rewards[0].any()
    assert np.array_equal(whole.next_observations[0], recording.observations[0])


@pytest.mark.slow
def test_a_brax_robot_is_filmed_with_no_display(tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    env = envs.make("brax/inverted_pendulum", backend="spring", action_repeat=2)
    film.write(random_policy(env), path := tmp_path / "a.gif", 3, 0, True)
    pixels = np.array(Image.open(path).convert("RGB")).astype(int)
    assert (pixels[..., 2] > pixels[..., 0] + 50).sum() > 500  # The robot is blue.
