"""Teachers that see more, students that see less, and going on from a student."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pandas as pd
import probes
import pytest
from helpers import ROOT, assert_same_run, cli, summary, sweep, train
from symmetric_envs import Boat

import purejaxgdpo
from purejaxgdpo import InputError, envs
from purejaxgdpo.algorithms import distill
from purejaxgdpo.core.contract import Policy
from purejaxgdpo.envs import observations, teaching

BOAT = f"{ROOT / 'tests' / 'symmetric_envs.py'}:Boat"
SIZES = ["--num-envs=64", "--rollout-steps=8", "--hidden-sizes=16", "--total-steps=6e4"]
BLIND = ["--env-options", "current=0.5", "mirror=false"]


def task_return(folder, run=0):
    return summary(folder)["runs"][run]["task"]["return"]


def taught(env, act, like=None):
    like = like or env
    return teaching.taught(env, Policy(lambda memory, x, key: (memory, act(x))), like, observations.slots(like))


def test_hidden_entries_move_to_the_critic_and_the_teacher_finds_them():
    plain = envs.make(BOAT, mirror=False, current=1, critic_only="none")
    student = envs.make(BOAT, mirror=False, current=1, critic_only=["state[1:3]", "state[-1]"], history=3)
    assert (plain.actor_inputs, student.actor_inputs, student.observation_size) == (7, 3 * 3, 9 + 4)

    def after_two_steps(env):
        state, _ = env.reset(jax.random.key(1))
        for action in ([1.0, 0.2], [0.1, -1.0]):
            state, observation, *_ = env.step(jax.random.key(0), state, jnp.array(action))
        return env.flatten(observation)

    theirs, ours = after_two_steps(plain), after_two_steps(student)
    np.testing.assert_allclose(ours[:9], [0, 0, 0, 0.168, 0.7, 0.14, 0.0252, 0.28, -0.658], atol=1e-6)
    np.testing.assert_allclose(taught(student, lambda x: x, plain).teacher.act((), ours, None)[1], theirs, atol=1e-6)
    with pytest.raises(InputError, match="sees a history of 3"):
        taught(plain, None, student)
    with pytest.raises(InputError, match="The teacher's actions are"):
        taught(plain, None, probes.flaky())


@pytest.mark.parametrize(
    ("name", "cause"),
    [("stat[0]", "Did you mean 'state'"), ("state[6]", "out of range"), ("state[:]", "leaves nothing")],
)
def test_wrong_entries_get_a_message(name, cause):
    with pytest.raises(InputError, match=cause):
        envs.make(BOAT, critic_only=name)


@pytest.mark.parametrize("squash", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_student_finds_a_known_teacher_in_lopsided_bounds(squash):
    def teacher(x):
        return jnp.clip(jnp.array([1 + x[0], 2.3 - 0.1 * x[1]]), jnp.array([-1, 2]), jnp.array([3, 2.5]))

    env = taught(probes.Bandit(lambda action, key: {"pay": action[0]}), teacher)
    settings = {"total_steps": 60_000, "num_envs": 32, "hidden_sizes": (16,), "squash_actions": squash}
    state, metrics = train(distill, env, learning_rate=0.01, **settings)
    act, x = distill.policy(distill.Config(**settings), env, state).act, jnp.array([0.5, 1.0, -1.0])
    np.testing.assert_allclose(act((), x, None)[1], [1.5, 2.2], rtol=0.05)
    assert metrics["imitation_error"][-1] < (0.05 if squash else 0.03)  # tanh only nears a bound.


@pytest.mark.slow
def test_a_discrete_student_learns_its_teachers_choices():
    env = taught(probes.TinyMDP(), lambda x: jnp.argmin(x))
    assert train(distill, env, total_steps=20_000, hidden_sizes=(8,))[1]["imitation_error"][-1] == 0


def test_distill_needs_a_teacher(tmp_path):
    assert "needs a teacher" in cli("train", "distill", "--env", "task/point-robot", "--out", tmp_path / "a").err
    missing = cli("train", "distill", "--env", "task/point-robot", "--teacher", tmp_path / "b", "--out", tmp_path / "a")
    assert missing.code == 2 and "does not exist" in missing.err and not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="with_teacher"):
        train(distill, Boat(), teacher="runs/a")


@pytest.mark.slow
def test_a_students_folder_stands_alone_and_works_with_every_tool(finished, tmp_path):
    teacher = shutil.copytree(finished, tmp_path / "teacher")
    content = 'algorithm = "distill"\nenv = "task/point-robot"\nteacher = "teacher"\nfrom_run = 1\neval_episodes = 2\n'
    content += "[config]\ntotal_steps = 1024\nnum_envs = 8\nhidden_sizes = [8]\n[grid]\nlearning_rate = [0.01, 0.02]"
    folder, _ = sweep(tmp_path, content)
    unbroken = shutil.copytree(folder, tmp_path / "with its teacher")
    assert cli("resume", unbroken, "--total-steps", 2048).code == 0
    shutil.rmtree(teacher)
    assert cli("resume", folder, "--total-steps", 2048).code == 0
    assert_same_run(folder, unbroken)
    assert cli("export", folder).code == cli("report", folder).code == 0
    assert "distill learning_rate=0.02" in (folder / "report.html").read_text("utf-8")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher") / "run"
    assert cli("train", "gdpo", "--env", BOAT, *SIZES, *BLIND, "critic_only=none", "--out", folder).code == 0
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("remembering", [["history=3"], ["--memory=gru", "--memory-size=16"]], ids=["history", "gru"])
def test_a_student_that_remembers_makes_up_for_what_it_cannot_see(teacher, remembering, tmp_path):
    words = ["train", "distill", "--env", BOAT, "--teacher", teacher, *SIZES, *BLIND]
    assert cli(*words, *remembering, "--out", tmp_path / "student").code == 0
    assert task_return(tmp_path / "student") > 0.97 * task_return(teacher) > 25
    assert cli("export", tmp_path / "student").code == 0
    inputs = onnxruntime.InferenceSession(tmp_path / "student" / "policy.onnx").get_inputs()
    assert "privileged_state" not in [x.name for x in inputs]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["gdpo", "ppo"])
def test_a_new_critic_learns_before_the_students_policy_moves(teacher, algorithm, tmp_path):
    assert (
        cli("train", "distill", "--env", BOAT, "--teacher", teacher, *SIZES, *BLIND, "--out", tmp_path / "a").code == 0
    )
    words = ["--env", BOAT, "--init-from", tmp_path / "a", *SIZES, *BLIND, "--out", tmp_path / "b"]
    # With a longer horizon the values are still growing when this short run ends, even from scratch.
    assert "afresh" not in cli("train", algorithm, *words, "--gamma=0.9").err
    logged = pd.read_csv(tmp_path / "b" / "metrics.csv")
    waiting = logged.iloc[: (logged["kl"] > 1e-6).idxmax()]
    assert (waiting["critic_grad_norm"] > 0).sum() > 20
    assert task_return(tmp_path / "b") > 1.02 * task_return(tmp_path / "a")


@pytest.mark.slow
def test_from_python_a_loaded_policy_teaches(teacher):
    env = envs.with_teacher(envs.make(BOAT, current=0.5, mirror=False), purejaxgdpo.load_policy(teacher))
    errors = train(distill, env, total_steps=40_000, num_envs=32, hidden_sizes=(16,))[1]["imitation_error"]
    assert errors[-1] < 0.6 * errors.max()
