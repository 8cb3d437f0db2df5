"""`trace`, `watch`, and the gait's figures."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import probes
import pytest
from helpers import ROOT, cli, random_policy, swipe
from legged_robots import TINY, walker

import purejaxgdpo
from purejaxgdpo.algorithms import ppo
from purejaxgdpo.analysis.episodes import gait, motion, names, table, watch
from purejaxgdpo.runner.evaluation.recorder import Recorder

# A leg with two joints. The second one pumps its foot against the floor: 2.5 times a second, lifting it by 4 cm.
PUMP = """
import jax.numpy as jnp
from brax.envs.base import PipelineEnv, State
from brax.io import mjcf

XML = '''<mujoco><option timestep="0.002" gravity="0 0 0"/><worldbody>
<geom name="floor" type="plane" size="1 1 .1"/>
<body name="hip" pos="0 0 .3"><joint name="yaw" axis="0 0 1" damping="1" armature=".01"/>
<geom size=".05" contype="0" conaffinity="0"/>
<body name="shin" pos="0 0 -.25"><joint name="&lt;b>lift" type="slide" axis="0 0 1" damping="4" armature=".01"/>
<geom name="toe" size=".05" mass=".02"/></body></body></worldbody>
<actuator><motor joint="yaw" gear="0.5" ctrlrange="-1 1"/>
<position name="pump" joint="&lt;b>lift" kp="400" ctrlrange="-1 1"/>
</actuator></mujoco>'''

class Pump(PipelineEnv):
    episode_length = 100

    def __init__(self, backend):
        super().__init__(mjcf.loads(XML), backend=backend, n_frames=10)

    def reset(self, rng):
        physics = self.pipeline_init(jnp.zeros(2), jnp.zeros(2))
        return State(physics, physics.q, 0.0, 0.0, {"reward_turn": 0.0}, {"clock": 0.0})

    def step(self, state, action):
        clock = state.info["clock"] + self.dt
        height = jnp.maximum(0.04 * jnp.sin(2 * jnp.pi * 2.5 * clock), -0.002)
        physics = self.pipeline_step(state.pipeline_state, jnp.array([-action[0], height]))
        return State(physics, physics.q, physics.qd[0], 0.0, {"reward_turn": physics.qd[0]}, {"clock": clock})

def make(backend="mjx"):
    return Pump(backend)
"""


def content(page):
    return json.loads(re.search(r'id="content"[^>]*>(.*?)</script>', page.read_text("utf-8"), re.DOTALL)[1])


def pump(folder, *options):
    (folder / "pump.py").write_text(PUMP, "utf-8")
    sizes = ["--total-steps=256", "--num-envs=2", "--rollout-steps=32", "--hidden-sizes=4", "--eval-episodes=1"]
    more = ["--evaluations=2", "--keep-policies", "--env-options", "kernel=true", *options]
    assert cli("train", "ppo", "--env", f"{folder}/pump.py:make", *sizes, *more, "--out", folder / "run").code == 0
    return folder / "run"


@pytest.fixture(scope="module")
def pumping(tmp_path_factory):
    return pump(tmp_path_factory.mktemp("pump"))


def test_a_gait_by_hand():
    stride = [1, 1, 1, 1, 1, 1, 0, 0, 0, 0]
    on_ground = np.array(stride * 3 + [1, 0, 1] + [1] * 37 + stride * 3 + [1], bool)  # A bounce, and then a pause.
    found = gait.foot("toe", on_ground, 0.02 * ~on_ground, seconds=0.02)
    assert (found.frequency, found.duty_factor, found.clearance) == pytest.approx((5, 76 / 101, 0.02))
    assert gait.foot("toe", np.ones(9, bool), np.zeros(9), 0.02)[2:] == (None, 1, None)


class Stumbles(probes.Counter):
    """Earns a bonus at each step, and falls at the tenth."""

    def __init__(self):
        super().__init__(limit=20, falls_at=10)
        self.reward_weights = {"aim": 1.0}

    def step(self, key, state, action):
        return super().step(key, state, action)._replace(rewards={"aim": 1.0})


def test_a_fall_that_still_earns_a_bonus_is_no_goal(tmp_path):
    policy = random_policy("ppo", ppo.Config(hidden_sizes=(4,)), Stumbles())
    recording = Recorder(policy).record(policy)
    assert recording.rewards.tolist() == [[1, 1]] * 10
    watch.write({"run": recording}, 100, tmp_path / "watch.html")
    assert content(tmp_path / "watch.html")["episodes"][0]["ending"] == "fell"


def test_a_trace_is_the_first_episode_of_the_evaluation(finished, tmp_path):
    assert cli("trace", finished, "--run", 2, "--seed", 2, "--out", tmp_path / "t.csv").code == 0
    rows = pd.read_csv(tmp_path / "t.csv")
    played = json.loads(cli("evaluate", finished, "--episodes", 1, "--json").out)["runs"][2]
    assert rows["step"].tolist() == list(range(1, int(played["episode_length"]) + 1))
    assert {term: rows[f"rewards/{term}"].sum() for term in played["rewards"]} == pytest.approx(played["rewards"], 1e-4)
    assert rows["reward"].sum() == pytest.approx(played["return"], 1e-4)
    assert (rows["terminated"] | rows["truncated"]).tolist() == [False] * (len(rows) - 1) + [True]
    greedy = purejaxgdpo.trace(finished, steps=7, greedy=True)
    acted = purejaxgdpo.load_policy(finished)(greedy.filter(like="observation/").to_numpy())
    np.testing.assert_allclose(greedy.filter(like="action/"), acted, atol=1e-6)
    assert len(greedy) == 7


def test_a_run_that_is_still_training_can_be_watched_beside_another(finished, tmp_path):
    going = shutil.copytree(finished, tmp_path / "going", ignore=shutil.ignore_patterns("summary.json"))
    assert cli("watch", f"<i>done={finished}", going, "--steps", 9, "--out", tmp_path / "w.html").code == 0
    first, second = content(tmp_path / "w.html")["episodes"]
    assert (first["label"], second["label"], first["steps"]) == ("<i>done", "going", 9)
    assert first["groups"] == second["groups"] and "<i>done" not in (tmp_path / "w.html").read_text("utf-8")
    assert "has room for 4" in cli("watch", finished, going, "--run", 0, 1, 2).err
    assert first["ending"] == "was cut off by --steps"
    assert "given twice" in cli("watch", going, f"again={going}", "--steps", 1).err


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("backend=generalized", "action_delay=1")], ids=["mjx", "generalized"])
def test_a_robots_trace_has_its_joints_and_contacts_by_name(options, pumping, tmp_path):
    rows = purejaxgdpo.trace(pump(tmp_path, *options) if options else pumping)
    applied = rows["action/yaw"].shift(len(options) // 2, fill_value=0)
    np.testing.assert_allclose(rows["torque/yaw"], -0.5 * applied, atol=1e-5)
    np.testing.assert_allclose(
        rows["speed/yaw"], rows["rewards/turn" if "rewards/turn" in rows else "reward"], atol=1e-5
    )
    np.testing.assert_allclose(rows["clearance/toe"], rows["position/<b>lift"].clip(lower=0), atol=1e-5)
    assert rows["contact/toe"].tolist() == (rows["position/<b>lift"] < 0.001).tolist()
    assert rows["time"].iloc[-1] == pytest.approx(2) and "action/pump" in rows


@pytest.mark.slow
@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (390, "dark")])
def test_two_checkpoints_play_in_a_browser(pumping, browse, width, scheme, tmp_path):
    assert cli("watch", pumping, "--checkpoint", 128, "last", "--out", tmp_path).code == 0
    page, rows = browse(tmp_path / "watch.html", width, scheme), purejaxgdpo.trace(pumping)
    page.wait_for_function("views.length === 2")
    foot, frequency, duty, clearance = page.locator("#gait tbody tr").last.locator("> *").all_text_contents()
    assert (*foot.split(), float(frequency)) == ("B", "toe", 2.5) and float(clearance) == pytest.approx(4, abs=0.2)
    assert float(duty) == pytest.approx(rows["contact/toe"].mean(), abs=0.01)

    page.locator("#scrub").fill("25")
    lift = page.locator(".row", has_text="<b>lift").locator(".value").last.text_content()
    assert page.locator("#clock").text_content() == "0.50 s"
    assert float(lift) == pytest.approx(rows["position/<b>lift"][24], rel=1e-3)
    assert page.evaluate("views[1].bodies[2].position.z") == pytest.approx(0.05 + float(lift), abs=1e-3)

    view, camera = page.locator("iframe").first, "views.map((x) => x.inside.camera.position.toArray())"
    before, picture, box = page.evaluate(camera), view.screenshot(), view.bounding_box()
    page.mouse.move(box["x"] + 50, box["y"] + 80)
    page.mouse.down()
    page.mouse.move(box["x"] + 110, box["y"] + 90, steps=4)
    page.wait_for_function(f"{camera}[1][0] !== {before[1][0]}")
    page.mouse.up()
    assert view.screenshot() != picture

    page.click("#play")
    page.wait_for_function("tick > 30")
    page.evaluate("pause()")
    page.locator(".chart").first.click(position={"x": 53, "y": 30})
    assert page.locator("#scrub").input_value() == "1" and page.locator("#play").text_content() == "Play"
    page.goto("about:blank")
    page.go_back()
    page.wait_for_function("views.length === 2 && Number(scrub.value) === tick")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    """A page of four robots. The last one's episode is cut short, as by a fall."""
    folder = tmp_path_factory.mktemp("four")
    (folder / "dog.urdf").write_text(walker())
    more = ["--seeds=4", "--eval-episodes=1", "--out", folder / "run"]
    assert cli("train", "gdpo", "--env", folder / "dog.urdf", *TINY, *more).code == 0
    policies = [purejaxgdpo.load_policy(folder / "run", run) for run in range(4)]
    recorder = Recorder(policies[0])
    recordings = {f"policy {n}": recorder.record(policy, 20 if n == 3 else 60, 1) for n, policy in enumerate(policies)}
    recordings["policy 3"].terminated[-1] = True
    watch.write(recordings, 60, folder / "watch.html")
    return folder / "watch.html"


@pytest.mark.slow
def test_four_policies_fit_a_phone_where_a_swipe_scrolls_and_a_tap_seeks(four, browse):
    page = browse(four, 390, "dark")
    page.wait_for_function("views.length === 4")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.locator("#stage").bounding_box()["height"] < 400
    assert all(x.bounding_box()["width"] > 150 for x in page.locator("iframe").all())
    controls = page.locator("button, select, input").all()
    assert min(min(x.bounding_box()["width"], x.bounding_box()["height"]) for x in controls) >= 44
    assert page.locator(".row").evaluate_all("(rows) => rows.every((x) => x.offsetHeight <= 34)")
    ticks = "(chart) => [1, 2, 3, 4].map((n) => chart.querySelectorAll(`.y${n > 1 ? n : ''}tick`).length)"
    assert min(page.locator(".chart").first.evaluate(ticks)) >= 2

    for start in (650, 100):  # On a plot, and on a robot.
        before = page.evaluate("scrollY")
        swipe(page, 120, start, right=10, down=-90)
        assert page.evaluate("scrollY") > before + 40 and page.evaluate("tick") == 1
    page.evaluate("scrollTo(0, 0)")
    page.touchscreen.tap(220, 650)
    page.wait_for_function("tick > 20")


@pytest.mark.slow
def test_policies_have_letters_and_one_that_has_ended_shows_no_values(four, browse):
    page = browse(four)
    page.wait_for_function("views.length === 4")
    assert page.locator("figcaption b:first-child").all_text_contents() == list("ABCD")
    chart = page.locator(".chart").first
    lines = chart.locator(".js-plotly-plot").evaluate(
        "(x) => x.data.filter((t) => t.line?.dash).map((t) => t.line.dash)"
    )
    assert len(set(lines)) == 4 and "height (m)" in chart.locator(".name").all_text_contents()
    page.locator("#scrub").fill("10")
    assert "ended" not in chart.inner_text() and not page.locator(".ended:visible").count()
    page.locator("#scrub").fill("30")
    assert chart.locator(".row").first.locator(".reading").last.text_content() == "D ended"
    assert page.locator(".ended:visible").all_text_contents() == ["Ended: it fell at 0.40 s"]

    camera = "views.flatMap((x) => [...x.inside.camera.position.toArray(), ...x.inside.controls.target.toArray()])"
    before = page.evaluate(camera)
    page.mouse.move(100, 150)
    page.mouse.down()
    page.mouse.move(180, 170, steps=4)
    page.wait_for_function(f"Math.abs({camera}[0] - {before[0]}) > 0.05")
    page.mouse.up()
    page.click("#reset")
    assert page.evaluate(camera) == pytest.approx(before, abs=0.02)


@pytest.mark.slow
def test_a_robots_observation_has_names(four):
    choices = dict(content(four)["episodes"][0]["choices"])
    seen = {name: x for title, rows in choices.items() if title.startswith("Observation") for name, x in rows}
    assert len(seen) == 47 and not any(name.rpartition("/")[2].isdigit() for name in seen)
    # Before a step, it sees the last step's angles, from the standing pose and with a little noise.
    for joint, angles in choices["Joint positions (rad or m)"]:
        assert np.std(np.subtract(seen[f"joint_pos/{joint}"][1:], angles[:-1])) < 0.015
    assert seen["command/forward"][1:] == content(four)["episodes"][0]["commands"]["forward (m/s)"][:-1]


@pytest.mark.slow
def test_without_webgl_the_page_says_so_and_keeps_its_plots(four, browse):
    no_webgl = """{
      const usual = HTMLCanvasElement.prototype.getContext;
      HTMLCanvasElement.prototype.getContext = function (kind) {
        return /webgl/.test(kind) ? null : usual.call(this, kind);
      };
    }"""
    page = browse(four, first_script=no_webgl)
    assert page.get_by_text("gives no WebGL").is_visible() and not page.locator("iframe").count()
    page.click("#play")
    page.wait_for_function("tick > 5")


@pytest.mark.slow
def test_a_users_joystick_shows_its_command_its_height_and_its_mirrors_names(tmp_path):
    env = f"{ROOT}/examples/quadruped/quadruped.py:make"
    assert cli("train", "ppo", "--env", env, *TINY, "--eval-episodes=1", "--out", tmp_path).code == 0
    policy = purejaxgdpo.load_policy(tmp_path)
    recording = Recorder(policy).record(policy, 40)
    rows = table.of(recording, moved := motion.of(recording))
    error = np.hypot(*(rows[f"actual/{x}"] - rows[f"commanded/{x}"] for x in ("forward", "sideways")))
    np.testing.assert_allclose(error, rows["metrics/tracking_error"], atol=1e-4)
    np.testing.assert_allclose(rows["height"], recording.physics["qpos"][:, 2], atol=1e-5)
    assert list(names.of_observation(policy.env).values())[:4] == ["vx", "vy", "vz", "roll_rate"]

    # A `command` that no term or metric holds the speed to is something else.
    unrelated = recording.physics | {"command": np.random.default_rng(0).normal(size=(len(rows), 3))}
    assert "commanded/forward" not in table.of(recording._replace(physics=unrelated), moved)


@pytest.mark.slow
def test_a_walker_that_follows_a_speed_shows_it(tmp_path):
    assert cli("train", "ppo", "--env", "task/hopper-velocity", *TINY, "--eval-episodes=1", "--out", tmp_path).code == 0
    rows = purejaxgdpo.trace(tmp_path)
    error = (rows["actual/forward"] - rows["commanded/forward"]).abs()
    np.testing.assert_allclose(error, rows["metrics/tracking_error"], atol=1e-4)
    assert rows["height"][0] == pytest.approx(1.25, abs=0.02)
