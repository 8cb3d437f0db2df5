"""Terrain: its formulas against MuJoCo's own shapes, its contacts, its curriculum, and the commands on it."""

import json

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import onnxruntime
import pytest
from helpers import cli, summary
from hypothesis import given
from hypothesis import strategies as st
from legged_robots import RADIUS, TINY, walker

import purejaxgdpo
from purejaxgdpo import InputError, envs
from purejaxgdpo.envs import observations
from purejaxgdpo.envs.rollout import batch
from purejaxgdpo.envs.tasks import joystick, terrain_levels
from purejaxgdpo.envs.wrappers import innermost_state
from purejaxgdpo.legged.terrain import SCAN, Terrain

MIXED = Terrain(("rough", "slopes", "stairs"), step=0.12, bump=0.06, tread=0.3)
STAIRS = Terrain(("stairs",), step=0.12, tread=0.3)


def with_a_ball(terrain, which):
    xml = '<mujoco><worldbody><geom type="plane" size="0 0 1"/><body><freejoint/><geom size="0.02" group="1"/></body>'
    spec = mujoco.MjSpec.from_string(xml + "</worldbody></mujoco>")
    terrain.add_to(spec, which, speed=1.0, seconds=2.0)
    model = spec.compile()
    mujoco.mj_forward(model, data := mujoco.MjData(model))
    return model, data


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("robot") / "robot.urdf").write_text(walker())
    return path


@pytest.mark.parametrize(("which", "top"), [(0, 0.06), (1, 0.48), (2, 0.48)])
def test_the_formulas_have_the_heights_of_mujocos_shapes(which, top):
    model, data = with_a_ball(MIXED, which)
    places = np.random.default_rng(0).uniform(-5, 5, (400, 2))
    groups, down = np.eye(6, dtype=np.uint8)[0], np.array([0, 0, -1.0])
    rays = [2 - mujoco.mj_ray(model, data, np.append(x, 2), down, groups, True, -1, None) for x in places]
    np.testing.assert_allclose(MIXED.heights(places, which), rays, atol=1e-5)
    np.testing.assert_allclose(MIXED.heights(jnp.asarray(places), jnp.int32(which), 0.5), np.divide(rays, 2), atol=1e-5)
    assert 0.9 * top < max(rays) < top + 1e-6 and not MIXED.heights(places / 17, which).any()


@given(st.floats(-4, 4), st.floats(-0.015, 0.14))
def test_a_sphere_is_moved_out_of_the_stairs_and_no_further(x, over_the_tread):
    model, data = with_a_ball(STAIRS, 0)

    def gap(centre):
        data.qpos[:3] = centre
        mujoco.mj_kinematics(model, data)
        return min(
            mujoco.mj_geomDistance(model, data, geom, model.ngeom - 1, 1, None) for geom in range(model.ngeom - 1)
        )

    centre = np.array([[x, 0.3, STAIRS.heights(np.array([[x, 0.3]]))[0] + over_the_tread]])
    (move,) = STAIRS.overlaps(centre, np.array([0.02]))
    assert gap(centre[0] + move) == pytest.approx(max(gap(centre[0]), 0), abs=1e-4)


def test_a_toe_in_a_corner_is_pushed_by_the_riser_and_by_the_tread():
    moves = STAIRS.overlaps(np.array([[0.44, 0, 0.015], [-0.44, 0, 0.1], [0.46, 0, 0.05]]), np.full(3, 0.02))
    np.testing.assert_allclose(moves, [[-0.01, 0, 0.005], [0.01, 0, 0], [-0.03, 0, 0]], atol=1e-6)


def test_the_scan_turns_with_the_robot():
    facing_y = np.array([[0, -1.0, 0], [1, 0, 0], [0, 0, 1]])
    scans = [STAIRS.scan(np.array([0.2, 0, 0.3]), rotation) for rotation in (np.eye(3), facing_y)]
    np.testing.assert_allclose(scans[0], 0.3 - 0.12 * (0.2 + 0.3 * SCAN[:, 0] > 0.45), atol=1e-6)
    np.testing.assert_allclose(scans[1], 0.3 - 0.12 * (0.2 - 0.3 * SCAN[:, 1] > 0.45), atol=1e-6)


@pytest.mark.parametrize(
    ("level", "error", "fell", "earned"),
    [
        (0.5, 0.2, False, 0.6),
        (0.5, 0.2, True, 0.4),
        (0.5, 0.9, False, 0.4),
        (1.0, 0.2, False, 1.0),
        (-1.0, 0.2, False, 0),
    ],
)
def test_a_robots_level_follows_its_own_episode(level, error, fell, earned):
    _, info = terrain_levels.start(STAIRS, jnp.zeros(7), jax.random.key(0))
    info |= {"curriculum": jnp.float32(level), "command": jnp.array([1.0, 0, 0]), "share_of_level": 1.0}
    for falls in (False, False, fell):
        assert terrain_levels.ground(info).difficulty == (1 if level < 0 else level)
        info = terrain_levels.after_step(info, error, falls)
    assert info["curriculum"] == pytest.approx(earned)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"terrain": "stair"}, "stairs"),
        ({"terrain_height": 0.1}, "needs a terrain"),
        ({"height_scan": True}, "needs a terrain"),
        ({"terrain": "rough", "terrain_height": 5}, "in metres"),
        ({"terrain": "rough", "terrain_height": -1}, "terrain_height"),
        ({"terrain": "rough", "motion": "walk.csv"}, "terrain does not go with a motion"),
        ({"motion_fps": 60}, "motion_fps needs a motion"),
    ],
)
def test_options_that_mean_nothing_are_refused(file, options, message):
    with pytest.raises(InputError, match=message):
        envs.make(file, **options)


@pytest.mark.slow
def test_a_robot_thrown_at_a_riser_is_stopped_by_it(file):
    task = joystick.Joystick(file, terrain="stairs", terrain_height=0.2)
    riser, state = 1.5 * task.robot.terrain.tread, task.reset(jax.random.PRNGKey(0))
    qpos = jnp.asarray(task.robot.pose).at[0].set(riser - 0.3).at[2].add(0.02)
    state = state.replace(data=state.data.replace(qpos=qpos, qvel=state.data.qvel.at[0].set(2.0)))
    step, toes = jax.jit(task.step), []
    for _ in range(10):
        state = step(state, jnp.zeros(12))
        toes.append(task._feet(state.data.qpos, terrain_levels.ground(state.info))[0][:, 0].max())
    assert riser - RADIUS - 0.002 < max(toes) < riser


@pytest.mark.slow
def test_training_keeps_each_robots_level_and_a_fresh_episode_is_at_full_difficulty(file):
    env, key = envs.make(file, terrain="stairs", max_steps=4), jax.random.key(0)
    robots, step = (
        batch.start(env, key, 8, stagger=False),
        jax.jit(lambda x: batch.step(env, x, jnp.zeros((8, 12)), key)),
    )
    difficulties = []
    for _ in range(8):
        robots, steps = step(robots)
        difficulties.append(steps.readings[:, 0, env.metric_names.index("difficulty")])
    assert (np.array(difficulties[:4]) == 1).all() and not np.any(difficulties[4:])
    assert len(np.unique(innermost_state(env, robots.episode.state).data.qpos[:, 6])) == 8  # Their headings.
    assert {slot.key for slot in observations.slots(env)[: env.actor_inputs]} == {"obs"}


@pytest.mark.slow
def test_a_teacher_with_the_scan_is_judged_on_each_kind_and_has_a_blind_student(file, tmp_path, browse):
    teacher, student, common = tmp_path / "teacher", tmp_path / "student", ["--env", file, *TINY, "--eval-episodes=24"]
    options = ["--env-options", "terrain=mixed", "max_steps=30"]
    assert cli("train", "gdpo", *common, *options, "height_scan=true", "--out", teacher).code == 0
    assert json.loads((teacher / "run.json").read_text())["kernel"]
    (run,) = summary(teacher)["runs"]
    rates = [run["metrics"][f"{kind}_fall_rate"] for kind in MIXED.kinds]
    assert run["metrics"]["difficulty"] == 1 and min(rates) - 1e-6 <= run["fall_rate"] <= max(rates) + 1e-6

    assert cli("train", "distill", *common, *options, "--teacher", teacher, "--out", student).code == 0
    for folder, inputs in ((teacher, {"obs": 141, "scan": 45}), (student, {"obs": 141})):
        assert cli("export", folder).code == 0
        assert {x.name: x.shape[1] for x in onnxruntime.InferenceSession(folder / "policy.onnx").get_inputs()} == inputs
        driven = json.loads(cli("drive", folder, "--json", "--episodes=2").out)
        assert driven["tracking_error"] == pytest.approx(np.mean([driven[x]["tracking_error"] for x in MIXED.kinds]))

    steps = purejaxgdpo.trace(student, env_options={"terrain": "stairs"})
    assert steps["height"][0] == pytest.approx(purejaxgdpo.load_policy(student).env.source.robot.height, abs=0.02)
    assert cli("render", teacher, "--steps=3").code == cli("watch", teacher).code == 0
    assert browse(teacher / "watch.html").locator("iframe").count() == 1
