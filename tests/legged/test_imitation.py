"""Clips as people have them, and the task of following one."""

import json
import pickle
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import ROOT, cli, summary
from hypothesis import given, settings
from hypothesis import strategies as st
from legged_robots import TINY, joint, link, walker
from scipy.spatial.transform import Rotation

import purejaxgdpo
from purejaxgdpo import InputError
from purejaxgdpo.envs.tasks.imitation import Imitation
from purejaxgdpo.legged import clip_files, clips, robot, shapes
from purejaxgdpo.legged.driving import Driver
from purejaxgdpo.legged.reference import Reference

ARMS = "".join(link(name, 0.2) + joint("trunk", name, "0 0 0.1", "0 1 0") for name in ("arm", "tail"))
TIMES = np.arange(31) / 30


@pytest.fixture(scope="module")
def dog(tmp_path_factory):
    (file := tmp_path_factory.mktemp("robot") / "dog.urdf").write_text(walker(more=ARMS))
    return robot.read(file)


def waving(dog, heading=0.3):
    """Unitree's columns for a second in which it stands 2 cm too high, waves its arm, and holds its tail up."""
    angles = dict(zip(dog.names(dog.joints), np.tile(dog.full_pose[7:], (31, 1)).T, strict=True))
    angles |= {"arm_joint": 0.5 * np.sin(2 * np.pi * TIMES), "tail_joint": np.full(31, 0.7)}
    trunk = [1.5, -2, dog.height + 0.02, *Rotation.from_euler("z", heading).as_quat()]
    return np.column_stack([np.tile(trunk, (31, 1)), *angles.values()]).round(6)


def as_text(table, separator=",", end="\n"):
    return "".join(separator.join(f"{x:g}" for x in row) + end for row in table)


def as_arrays(dog, table):
    qpos = np.hstack([table[:, :3], table[:, [6, 3, 4, 5]], table[:, 7:]])
    posed = [shapes.posed(dog.file.model, row) for row in qpos]
    bodies = {"body_pos_w": [x.xpos[1:] for x in posed], "body_quat_w": [x.xquat[1:] for x in posed]}
    return {"fps": [30], "joint_pos": table[:, 7:], **bodies}


def read(dog, folder, content, fps=None):
    if isinstance(content, dict):
        np.savez(path := folder / "clip.npz", **content)
    else:
        content = as_text(content) if isinstance(content, np.ndarray) else content
        (path := folder / "clip.CSV").write_bytes(content if isinstance(content, bytes) else content.encode())
    return clips.read(path, dog, fps)


def test_a_clip_gets_a_frame_for_each_action_and_stands_on_the_floor(dog, tmp_path):
    qpos, arm = read(dog, tmp_path, waving(dog)), dog.file.model.joint("arm_joint").qposadr[0]
    np.testing.assert_allclose(qpos[:, :7], [[0, 0, dog.height, np.cos(0.15), 0, 0, np.sin(0.15)]] * 51, atol=1e-4)
    np.testing.assert_allclose(qpos[:, arm], 0.5 * np.sin(2 * np.pi * np.arange(51) / 50), atol=1e-3)
    np.testing.assert_allclose(read(dog, tmp_path, as_arrays(dog, waving(dog))), qpos, atol=1e-4)
    assert len(read(dog, tmp_path, waving(dog), fps=60)) == 26


@pytest.mark.parametrize(
    "resaved",
    [
        lambda table: as_text(table, end="\r\n").encode("utf-8-sig"),
        lambda table: as_text(table, ";", "\r\n").replace(".", ","),
        lambda table: "sep=;\n" + as_text(table, ";", ";;\n") + ";;;\n\n",
        lambda table: as_text(table, "\t", "\r\n").encode("utf-16"),
        lambda table: as_text(table, ", ", "\r"),
        lambda table: as_text(table, " "),
        lambda table: "".join(f'"{row}"\n' for row in as_text(table, '"|"').replace(".", ",").split()).replace(
            "|", ","
        ),
        lambda table: ",".join(f"Column{n}" for n in range(table.shape[1])) + "\n" + as_text(table).replace("-", "−"),
    ],
)
def test_a_file_that_a_spreadsheet_saved_is_the_same_clip(dog, tmp_path, resaved):
    np.testing.assert_array_equal(read(dog, tmp_path, resaved(waving(dog))), read(dog, tmp_path, waving(dog)))


def test_a_header_may_give_the_joints_in_any_order(dog, tmp_path):
    table, header = waving(dog), ",".join([*"xyzabcw", *reversed(dog.names(dog.joints))])
    reordered = header + "\n" + as_text(np.hstack([table[:, :7], table[:, :6:-1]]))
    np.testing.assert_array_equal(read(dog, tmp_path, reordered), read(dog, tmp_path, table))


def scaled(table, columns, factor):
    table[:, columns] *= factor
    return table


@pytest.mark.parametrize(
    ("spoiled", "message"),
    [
        (lambda table: table[:, :-2], "12 joints .* and the robot has 14"),
        (lambda table: np.column_stack([TIMES, table]), "15 joints"),
        (lambda table: table[:, [0, 1, 2, 6, 3, 4, 5, *range(7, 21)]], "seems to be in the order w, x, y, z"),
        (lambda table: scaled(table, slice(7, None), 57.3), "outside its limits.*radians"),
        (lambda table: scaled(table, slice(7, None), -1), "shin_joint is at .* outside its limits"),
        (lambda table: scaled(table, slice(3), 1000), "in metres"),
        (lambda table: scaled(table, slice(3, 7), 2), "length 2"),
        (lambda table: table[:3], "lasts 0.0667 s"),
        (lambda table: np.tile(table, (300, 1)), "may last 0.2 to 300 s"),
        (lambda table: as_text(table).replace("1.5", "#REF!", 2), "Line 1, column 1, is '#REF!'"),
        (lambda table: as_text(table)[:-40], "Line 31"),
        (lambda table: b"", "no rows"),
    ],
)
def test_a_wrong_clip_is_refused_with_the_cause(dog, tmp_path, spoiled, message):
    with pytest.raises(InputError, match=f"clip.CSV: .*{message}"):
        read(dog, tmp_path, spoiled(waving(dog)))


@pytest.mark.parametrize("heading", [0, 1.5, 3, np.pi, -2.5])
@pytest.mark.parametrize("name", ["go2", "g1"])
@pytest.mark.slow
def test_a_real_clips_quaternions_are_judged_at_any_heading(menagerie, robot_data, tmp_path, name, heading):
    files = {"go2": robot_data / "go2_description/urdf/go2.urdf", "g1": menagerie / "unitree_g1/g1.xml"}
    real, turn = robot.read(files[name]), Rotation.from_euler("z", heading)
    table = np.loadtxt(next((ROOT / "examples" / "clips").glob(f"{name}-*.csv")), delimiter=",")
    table[:, :3], table[:, 3:7] = turn.apply(table[:, :3]), (turn * Rotation.from_quat(table[:, 3:7])).as_quat()
    assert len(read(real, tmp_path, table)) == 301
    table[:, 3:7] = np.roll(table[:, 3:7], 1, axis=1)
    with pytest.raises(InputError, match="order w, x, y, z"):
        read(real, tmp_path, table)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A pickle was loaded.",)


def test_an_npz_must_agree_with_the_model_and_no_pickle_is_loaded(dog, tmp_path):
    arrays = as_arrays(dog, waving(dog))
    for change, message in [
        ({"joint_pos": np.array([Trap()], object)}, "pickle is never loaded"),
        ({"joint_pos": 0.7 * arrays["joint_pos"]}, "from every body of body_pos_w"),
        ({"body_quat_w": np.roll(arrays["body_quat_w"], -1, axis=2)}, "order x, y, z, w"),
        ({"body_pos_w": np.zeros((31, 3))}, "must be 31 × any × 3"),
        ({"fps": 0}, "fps"),
    ]:
        with pytest.raises(InputError, match=message):
            read(dog, tmp_path, arrays | change)
    for name in ("clip.pkl", "clip.npz"):
        (tmp_path / name).write_bytes(pickle.dumps(Trap()))
        with pytest.raises(InputError, match=r"pickle|no NPZ"):
            clips.read(tmp_path / name, dog)


@settings(max_examples=100)
@given(st.one_of(st.binary(max_size=40), st.text('01.,;-e"\t\n x', max_size=60).map(str.encode)))
def test_any_csv_gives_frames_or_a_clear_error(tmp_path_factory, content):
    (path := tmp_path_factory.getbasetemp() / "fuzzed.csv").write_bytes(
        b"0,0,1,0,0,0,1,0\n"[: len(content) % 32] + content
    )
    try:
        frames = clip_files.read(path, ["knee"])
    except InputError as error:
        assert str(error).endswith(".") or "lengths" in str(error)
    else:
        assert frames.angles.shape[1] == 1 and np.isfinite(frames.positions).all()


def test_the_reference_has_the_speeds_of_a_circle():
    times = np.arange(50) * 0.02
    turns = Rotation.from_euler("z", 2 * times[:, None]).as_quat(scalar_first=True)
    qpos = np.column_stack([np.sin(2 * times), -np.cos(2 * times), 0.3 + 0 * times, turns, 3 * times])
    seen = Reference(qpos, 0.02).observed(np.int64(25), np.eye(3))
    np.testing.assert_allclose(seen[:12], [1.5, 3, 0.3, 2, 0, 0, 0, 0, 2, np.cos(1), np.sin(1), 0], atol=1e-3)


def test_the_policy_drives_what_the_clip_moves_and_the_rest_is_held_there(dog, tmp_path):
    (clip := tmp_path / "clip.csv").write_text(as_text(waving(dog)))
    found = Imitation(dog.file.path, clip, stiffness={"arm_joint": 7}).robot
    assert found.names(found.held.joints) == ["tail_joint"] and found.light.actuator("arm_joint").gainprm[0] == 7
    assert found.full_pose[found.file.model.joint("tail_joint").qposadr[0]] == pytest.approx(0.7)


@pytest.mark.slow
def test_a_clip_beside_an_experiment_file_trains_and_travels_with_the_run_and_the_export(dog, tmp_path, browse):
    (clip := tmp_path / "my clip.csv").write_text(as_text(waving(dog)))
    file, folder = tmp_path / "wave.toml", tmp_path / "run"
    file.write_text(f'algorithm = "gdpo"\nenv = "{dog.file.path}"\n[env_options]\nmotion = "my clip.csv"\n')
    tiny = "".join(f"{name[2:].replace('-', '_')} = {x}\n" for name, x in (flag.split("=") for flag in TINY))
    file.write_text(f"{file.read_text()}[config]\n{tiny}initial_std = 0.06\n")
    assert cli("sweep", file, "--out", folder).code == 0
    clip.unlink()
    assert str(tmp_path) not in (folder / "experiment.toml").read_text() + (folder / "run.json").read_text()
    (run,) = summary(folder)["runs"]
    assert run["time_limit_rate"] > 0.9 and 18 < run["episode_length"] < 32  # From random frames to the clip's end.

    assert cli("export", folder).code == 0
    metadata = onnxruntime.InferenceSession(folder / "policy.onnx").get_modelmeta().custom_metadata_map
    assert len(metadata["motion"].split(",")) == 51 * (7 + 13) and "test_reference" in metadata
    driven = json.loads(cli("drive", folder, "--json", "--clean", "--episodes=1").out)
    assert driven["joint_error"] == pytest.approx(run["metrics"]["joint_error"], abs=0.02) and not driven["fall_rate"]

    task, driver = purejaxgdpo.load_policy(folder).env.source, Driver(folder / "policy.onnx")
    driver._start(0.0)
    state = task.reset(jax.random.PRNGKey(0))
    state = state.replace(data=task._of_the_clip(jnp.int32(0)), info=state.info | {"frame": jnp.int32(0)})
    next(driver.play(None))
    action = (driver.data.ctrl[:13] - task.reference.qpos[1, 7:]) / task.reach
    seen = jax.jit(task.step)(state, action).obs
    np.testing.assert_allclose(driver._inputs(action, np.int64(2), None)["reference"], seen["reference"], atol=0.01)

    assert cli("watch", folder).code == cli("render", folder, "--steps=2").code == 0
    page = browse(folder / "watch.html")
    page.wait_for_function("views.length")
    assert page.evaluate("views[0].ghost[1].position.distanceTo(views[0].bodies[1].position)") > dog.height


@pytest.fixture
def amp():
    return runpy.run_path(str(ROOT / "examples" / "amp.py"))


def test_amp_is_a_short_fork_whose_discriminator_finds_the_known_optimum(amp):
    """With no penalty, least squares scores the clip's points +1 and the policy's −1."""
    assert len((ROOT / "examples" / "amp.py").read_text().splitlines()) < 200
    config, key = amp["Config"](gradient_penalty=0.0), jax.random.key(0)
    of_clip, of_policy = 0.1 * jax.random.normal(key, (2, 64, 4)) + jnp.array([1.0, -1.0])[:, None, None]
    slope = jax.grad(lambda x: amp["discriminator_loss"](x, config, (of_clip, of_policy, jnp.ones(64)))[0])

    def descend(_, weights):
        return jax.tree.map(lambda x, dx: x - 0.02 * dx, weights, slope(weights))

    weights = jax.lax.fori_loop(0, 300, descend, amp["Discriminator"]().init(key, of_clip))
    assert amp["style_reward"](weights, of_clip).min() > 0.98 and amp["style_reward"](weights, of_policy).max() < 0.2


@pytest.mark.slow
def test_amp_weighs_the_style_itself_and_its_discriminator_sees_the_robot_as_it_does_the_clip(amp, dog, tmp_path):
    (clip := tmp_path / "clip.csv").write_text(as_text(waving(dog)))
    file, options = ROOT / "examples" / "amp.py", [f"robot={dog.file.path}", f"motion={clip}"]
    outcome = cli("train", file, "--env", f"{file}:make", "--env-options", *options, *TINY, "--out", tmp_path / "run")
    assert outcome.code == 0, outcome.err
    last = pd.read_csv(tmp_path / "run" / "metrics.csv").iloc[-1]
    assert last["groups/style/pull"] > 5 * last["groups/energy/pull"] > 0

    env = purejaxgdpo.load_policy(tmp_path / "run", env_options={"observation_noise": 0}).env
    standing = env.flatten(env.reset(jax.random.key(0))[1])[amp["sensors"](env)[0]]
    np.testing.assert_allclose(standing, env.source.clip[0], atol=0.051)  # A start is off by up to 0.05 rad.
