"""The joystick task from a model file: training, export, `drive` and `watch`."""

import json
import re
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from helpers import ROOT, cli, summary
from legged_robots import TINY, walker

import purejaxgdpo
from purejaxgdpo import envs
from purejaxgdpo.envs.tasks import joystick
from purejaxgdpo.envs.wrappers import innermost_state
from purejaxgdpo.legged.driving import Driver

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Of a small biped, whose own file is gone."""
    home = tmp_path_factory.mktemp("robot")
    (file := home / "my robot.urdf").write_text(walker([0]))
    outcome = cli("train", "gdpo", "--env", file, *TINY, "--eval-episodes=4", "--out", home / "run")
    assert outcome.code == cli("export", home / "run").code == 0, outcome.err
    file.unlink()
    return home / "run", outcome


def test_a_urdf_trains_exports_and_drives_without_jax(exported):
    folder, outcome = exported
    assert re.search(r"feet +left0_foot, right0_foot \(option feet\)", outcome.err) and "a push of" in outcome.err
    assert json.loads((folder / "run.json").read_text())["kernel"]
    assert {"tracking_error", "turning_error", "power", "foot_clearance"} <= summary(folder)["runs"][0][
        "metrics"
    ].keys()

    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert metadata["joint_names"].split(",")[:2] == ["left0_hip_joint", "left0_thigh_joint"]
    assert str(folder.parent) not in str(metadata)
    observation, action = (np.array(metadata[x].split(","), np.float32) for x in ("test_observation", "test_action"))
    np.testing.assert_allclose(session.run(None, {"obs": observation[None]})[0][0], action, atol=1e-5)

    program = "import sys; sys.modules['jax'] = None; from purejaxgdpo.cli import entry; entry.main()"
    printed = subprocess.check_output([sys.executable, "-c", program, "drive", folder, "--json", "--episodes=4"])
    figures = json.loads(printed)
    assert figures["tracking_error"] == pytest.approx(figures["standing_error"], abs=0.05)  # It has learned nothing.


def test_drive_counts_a_fall_only_when_the_robot_topples(exported):
    driver = Driver(exported[0] / "policy.onnx")
    assert driver.measure(2, 0, is_clean=True)["fall_rate"] == 0
    driver.controller = driver.controller._replace(push=3.0, push_interval=10)
    assert driver.measure(2, 0, is_clean=False)["fall_rate"] == 1


def test_drive_says_what_it_lacks(exported, finished, tmp_path):
    assert "purejaxgdpo export" in cli("drive", tmp_path).err
    shutil.copy(exported[0] / "policy.onnx", tmp_path)
    assert "--model" in cli("drive", tmp_path).err
    assert "Unknown joint" in cli("drive", tmp_path, "--model", ROOT / "examples/quadruped/quadruped.xml").err
    assert cli("export", finished, "--out", tmp_path).code == 0
    assert "Only one for a robot's model file" in cli("drive", tmp_path).err


def test_keys_change_the_command(exported):
    driver = Driver(exported[0] / "policy.onnx")
    up, left, end = 265, 263, 269
    for key in [up] * 9 + [left, ord("Q")]:
        driver.press(key)
    np.testing.assert_allclose(driver.command, [driver.controller.top_speed, 0, 0.25], atol=1e-4)
    driver.press(end)
    assert not driver.command.any()


@pytest.mark.slow
def test_drive_sees_what_training_does(exported):
    """From one state, in MJX on the light model and in C on the full one."""
    clean = {"observation_noise": 0, "action_delay": 0, "push": 0, "randomize": False}
    policy, driver = purejaxgdpo.load_policy(exported[0], env_options=clean), Driver(exported[0] / "policy.onnx")
    task, driver.command = policy.env.source, np.array([0.3, 0.1, -0.5])
    state = task.reset(jax.random.PRNGKey(0))
    data = state.data.replace(qpos=jnp.asarray(task.robot.pose))
    state = state.replace(data=data, info=state.info | {"command": driver.command, "phase": 0.0})
    episode = driver.play(None)
    for _ in range(3):
        next(episode)
        action = (driver.data.ctrl[: task.action_size] - task.robot.pose[7:]) / joystick.REACH
        state = jax.jit(task.step)(state, action)
        noise = np.array(task.conditions["observation_noise"])
        assert (np.abs(driver._frame(action) - state.obs["obs"]) <= noise + 1e-4).all()


@pytest.mark.slow
def test_the_actor_sees_its_own_last_action_under_a_delay_and_commands_change(exported):
    env = purejaxgdpo.load_policy(exported[0], env_options={"action_delay": 2}).env
    action = jnp.linspace(-1, 1, 8)

    def episode(key):
        def step(state, key):
            after = env.step(key, state, action)
            return after.state, (after.observation["obs"][-13:], innermost_state(env, after.state).info["command"])

        return jax.lax.scan(step, env.reset(key)[0], jax.random.split(key, 250))[1]

    seen, commands = jax.jit(jax.vmap(episode))(jax.random.split(KEY, 64))
    np.testing.assert_allclose(seen[0, 0, :8], action)
    assert 0.45 < np.mean((commands[:, 0] != commands[:, -1]).any(axis=1)) < 0.8  # 1 − 1/e.
    stands = ~np.asarray(commands).any(axis=-1)
    assert 0.05 < stands.mean() < 0.3 and not seen[stands][:, -2:].any()


@pytest.mark.slow
def test_a_users_file_adds_a_term_and_drops_one(tmp_path, monkeypatch):
    (example,) = re.findall(r"```python\n(.*?Joystick\(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_robot.urdf").write_text(walker())
    (tmp_path / "my_task.py").write_text(example)
    assert cli("train", "gdpo", "--env", "my_task.py:make", *TINY, "--eval-episodes=2", "--out", "run").code == 0
    (tmp_path / "my_robot.urdf").unlink()
    assert summary(tmp_path / "run")["runs"][0]["rewards"].keys() == joystick.TERMS.keys() - {"posture"} | {"heat"}
    assert cli("export", "run").code == cli("drive", "run", "--episodes=1").code == 0
    assert envs.make(next((tmp_path / "run").rglob("*.urdf"))).conditions.history == 3


@pytest.mark.slow
def test_watch_shows_the_command_beside_the_speed(exported, browse):
    steps = purejaxgdpo.trace(exported[0], seed=1)
    error = np.hypot(*(steps[f"actual/{x}"] - steps[f"commanded/{x}"] for x in ("forward", "sideways")))
    np.testing.assert_allclose(error[:5], steps["metrics/tracking_error"][:5], atol=1e-5)
    assert cli("watch", exported[0]).code == 0
    assert ", asked " in browse(exported[0] / "watch.html").locator(".row").first.inner_text()


@pytest.mark.slow
def test_a_quadruped_learns_to_walk_from_its_file_and_walks_in_plain_mujoco(tmp_path, optimised):
    file = ROOT / "examples" / "quadruped" / "quadruped.xml"
    assert cli("train", "gdpo", "--env", file, "--total-steps=4e6", "--out", tmp_path).code == 0
    assert cli("export", tmp_path).code == 0
    driven = json.loads(cli("drive", tmp_path, "--json").out)
    assert driven["tracking_error"] < 0.5 * driven["standing_error"] and driven["fall_rate"] < 0.1

    (loop,) = re.findall(r"```python\n(import mujoco.*?)```", (ROOT / "docs" / "deploying.md").read_text(), re.DOTALL)
    variables = {}
    exec(loop.replace("runs/mine", str(tmp_path)).replace("scene.xml", str(file)), variables)
    assert variables["data"].qpos[0] == pytest.approx(0.5 * 5, rel=0.3)


@pytest.mark.parametrize(("sole", "is_crowded"), [(0.08, False), (0.18, True)])
def test_a_biped_with_wide_soles_must_keep_its_feet_further_apart(tmp_path, sole, is_crowded):
    """Its feet are 20 cm apart, which leaves a gap of 12 cm or 2 cm."""
    (file := tmp_path / "biped.urdf").write_text(walker([0]).replace("0.16 0.08", f"0.2 {sole}"))
    task = joystick.Joystick(file)
    assert task.robot.foot_width == pytest.approx(sole, abs=0.015)
    standing = task.reset(KEY)
    standing = standing.replace(data=standing.data.replace(qpos=jnp.asarray(task.robot.pose)))
    now = task._moment(standing.data, standing.data, standing.info, standing.info["last_action"])
    assert (joystick.crowding(now) > 0) == is_crowded
