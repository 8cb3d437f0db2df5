"""Declaring a mirror, checking it against the simulator, and policies that commute with it."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from helpers import ROOT, assert_same_run, cli, train
from hypothesis import given
from hypothesis import strategies as st
from symmetric_envs import Boat

import purejaxgdpo
from purejaxgdpo import InputError, envs
from purejaxgdpo.algorithms import a2c, gdpo, gdpo_front, grpo, ppo, reinforce
from purejaxgdpo.core import moments, networks
from purejaxgdpo.core.networks.mirrors import Mirror, Symmetry, TieBreak
from purejaxgdpo.envs import mirrors
from purejaxgdpo.envs.probe import mirror_check

BOAT = f"{Path(__file__).parents[1] / 'symmetric_envs.py'}:Boat"
SIZES = ["--total-steps=2048", "--num-envs=16", "--rollout-steps=16", "--hidden-sizes=7", "--eval-episodes=2"]


def by_hand(state):
    """The boat's mirror."""
    return (np.asarray(state) * [1, -1, -1, 1, 1, 1])[..., [0, 1, 2, 4, 3, 5]].astype(np.float32)


def declaring(**parts):
    env = Boat()
    env.mirror = env.mirror | parts
    return env


@pytest.mark.parametrize(
    "state",
    [
        ["vx", "-vy", "-goal", "leftMotor", "rightMotor", "z"],
        ["vx", "−vy", " -goal", "RL_hip", "RR_hip", "roll"],
        ["vx", "-vy", "-goal", "LL_HR", "LR_HR", "upright"],
        ([0, 1, 2, 4, 3, 5], [1, -1, -1, 1, 1, 1]),
        np.array([[0, 1, 2, 4, 3, 5], [1, -1, -1, 1, 1, 1]]),
    ],
)
def test_names_and_signed_permutations_say_the_same(state):
    found = envs.mirrored(declaring(observation={"state": state}), check=False).policy_mirror
    np.testing.assert_array_equal(found.observation(np.arange(1.0, 8))[:6], by_hand(np.arange(1.0, 7)))
    assert not found.is_whole


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"action": ["left", "rihgt"]}, "'left' needs one twin"),
        ({"action": ["left", "-right"]}, "with one sign"),
        ({"action": ["left", "left"]}, "twice"),
        ({"action": ["one"]}, "has 1 entries, and the action has 2"),
        ({"action": ([1, 2], [1, 1])}, "entry 0 and entry 1 must be each other's twins"),
        ({"action": [1, 0]}, "a list of names, or two lists"),
        ({"observation": ["a"]}, "must be a dict"),
        ({"observation": {"stat": []}}, "Did you mean 'state'"),
        ({"observation": {"privileged_state": ["-c"]}}, "says nothing of 'state'"),
    ],
)
def test_a_malformed_mirror_gets_a_message(parts, cause):
    with pytest.raises(InputError, match=cause):
        envs.mirrored(declaring(**parts), check=False)


def test_options_that_leave_no_mirror_say_so():
    with pytest.raises(InputError, match="declares its mirror"):
        envs.make("task/point-robot", mirror=True)
    with pytest.raises(InputError, match="and not its mirror image"):
        envs.make(BOAT, critic_only="state[3]")
    lopsided = Boat()
    lopsided.action_space = envs.Box(-1.0, np.array([1.0, 2.0]))
    with pytest.raises(InputError, match="bounds of action 0"):
        envs.mirrored(lopsided, check=False)
    assert envs.make(BOAT, mirror=False).policy_mirror is None


def judge(recorded, env):
    mirror_check.judge(recorded, mirrors.symmetry(env, env.mirror), mirrors.labels(env, env.mirror))


def test_the_simulator_names_the_wrong_entry_and_bears_a_slightly_lopsided_robot():
    recorded = mirror_check.record(Boat(lean=0.85, current=0.3))
    judge(recorded, Boat())
    for entry, name in enumerate(["forward", "sideways", "goal", None, None, "height"]):
        if name:
            with pytest.raises(InputError, match=f"simulator: observation 'state' entry {entry} .'-?{name}'"):
                judge(recorded, Boat(wrong=name))
    for action in (["-left", "-right"], ["one", "other"]):
        with pytest.raises(InputError, match="simulator: action entry"):
            judge(recorded, declaring(action=action))


class Tilted(Boat):
    """Its first sensor also feels the sideways speed, as one does that sits off the middle."""

    def _observe(self, state):
        return super()._observe(state.at[0].add(0.8 * state[1]))


@pytest.mark.slow
def test_a_sensor_off_the_middle_gets_a_notice_but_forgotten_twins_are_refused():
    recorded = mirror_check.record(Tilted())
    with pytest.warns(UserWarning, match="entry 0 .'forward'. is only partly symmetric"):
        judge(recorded, Boat())
    unpaired = {"state": ["forward", "-sideways", "-goal", "one_motor", "other_motor", "height"]}
    with pytest.raises(InputError, match=r"(one|other)_motor'. was given no twin"):
        judge(mirror_check.record(Boat()), declaring(observation=unpaired))


def test_training_refuses_a_wrong_mirror_before_it_writes(tmp_path):
    result = cli("train", "ppo", "--env", BOAT, "--env-options", "wrong=goal", "--out", tmp_path / "run")
    assert result.code == 2 and "entry 2 ('goal') has the wrong sign" in result.err and not (tmp_path / "run").exists()


@given(st.integers(0, 2**16))
def test_the_normaliser_is_that_of_the_observations_and_their_images(seed):
    x = np.random.default_rng(seed).normal(2, 3, (9, 6)).astype(np.float32)
    symmetry = Symmetry(Mirror((0, 1, 2, 4, 3, 5), (1, -1, -1, 1, 1, 1)), Mirror.identity(1))
    found, both = moments.observe(moments.empty(6), x, jnp.ones(9, bool), symmetry), np.vstack([x, by_hand(x)])
    np.testing.assert_allclose([found.mean, found.variance], [both.mean(axis=0), both.var(axis=0)], 1e-4, 1e-5)


SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("algorithm", "more"),
    [
        (ppo, {"memory": "gru", "memory_size": 5, "state_dependent_std": True, "rollout_steps": 8}),
        pytest.param(gdpo, {"rollout_steps": 8, "squash_actions": True}, marks=SLOW),
        pytest.param(gdpo_front, {"rollout_steps": 8}, marks=SLOW),
        *(pytest.param(algorithm, {}, marks=SLOW) for algorithm in (a2c, reinforce, grpo)),
    ],
)
def test_a_trained_policy_commutes_with_the_mirror(algorithm, more):
    env = envs.mirrored(Boat(lean=0.8), check=False)
    settings = {"total_steps": 4096, "num_envs": 16, "hidden_sizes": (8, 5), "learning_rate": 0.02, **more}
    act, first = algorithm.policy(algorithm.Config(**settings), env, train(algorithm, env, **settings)[0])

    def actions(states):
        return jax.lax.scan(lambda memory, x: act(memory, jnp.append(x, 0), None), first, jnp.array(states))[1]

    states = np.random.default_rng(0).normal(0, 0.3, (6, 6)).astype(np.float32)
    states[:, 5] = 1
    ours, mirrored = actions(states), actions(by_hand(states))
    np.testing.assert_allclose(ours[:, ::-1], mirrored, atol=1e-5)
    assert np.abs(ours - mirrored).max() > 0.02


@pytest.mark.slow
def test_a_discrete_policy_commutes_too(tmp_path):
    (tmp_path / "pole.py").write_text(
        "import gymnax\ndef make():\n    env, params = gymnax.make('CartPole-v1')\n"
        "    env.mirror = {'observation': ['-x', '-v', '-angle', '-spin'], 'action': ['left', 'right']}\n"
        "    return env, params\n"
    )
    assert cli("train", "ppo", "--env", f"{tmp_path}/pole.py:make", *SIZES, "--out", tmp_path / "run").code == 0
    policy, x = purejaxgdpo.load_policy(tmp_path / "run"), np.random.default_rng(0).normal(0, 0.1, (200, 4))
    np.testing.assert_array_equal(policy(x), 1 - policy(-x))


@pytest.mark.slow
def test_the_export_of_a_resumed_run_with_a_history_commutes(tmp_path):
    words = ["train", "gdpo", "--env", BOAT, "--env-options", "history=2", "critic_only=state[0:1]", *SIZES]
    assert "the same on the left and on the right" in cli(*words, "--out", tmp_path).err
    assert cli("resume", tmp_path, "--total-steps", 4096).code == cli("export", tmp_path).code == 0
    states = np.random.default_rng(0).normal(0, 0.3, (50, 2, 6)).astype(np.float32)
    states[..., 5] = 1
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    ours, mirrored = (session.run(None, {"state": x[..., 1:].reshape(50, 10)})[0] for x in (states, by_hand(states)))
    np.testing.assert_allclose(ours[:, ::-1], mirrored, atol=1e-5)
    assert np.abs(ours - mirrored).max() > 0.005


@pytest.mark.slow
def test_a_run_without_the_mirror_stays_without_it(tmp_path):
    words = ["train", "ppo", "--env", BOAT, *SIZES]
    assert cli(*words, "--env-options", "mirror=false", "--out", tmp_path / "plain").code == 0
    assert cli(*words, "--init-from", tmp_path / "plain", "--out", tmp_path / "on").code == 0
    assert json.loads((tmp_path / "on" / "run.json").read_text())["programs"][0]["mirror"] is False
    assert cli("sweep", tmp_path / "on" / "experiment.toml", "--out", tmp_path / "again").code == 0
    assert_same_run(tmp_path / "again", tmp_path / "on")
    forced = cli(*words, "--init-from", tmp_path / "plain", "--env-options", "mirror=true", "--out", tmp_path / "x")
    assert forced.code == 2 and "trained without the mirror" in forced.err


@pytest.mark.slow
def test_a_fork_that_loses_the_symmetry_is_told(tmp_path):
    source = (ROOT / "purejaxgdpo" / "algorithms" / "ppo.py").read_text("utf-8")
    for name, text in {"kept": source, "lost": source.replace(", env.policy_mirror)", ")")}.items():
        (tmp_path / f"{name}.py").write_text(text, "utf-8")
        result = cli("train", tmp_path / f"{name}.py", "--env", BOAT, *SIZES, "--out", tmp_path / name)
        assert result.code == 0 and ("is not symmetric" in result.err) == (name == "lost")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*velocity/z.*only partly symmetric")  # Go1's IMU is 7 cm off its middle.
@pytest.mark.parametrize(
    ("name", "joint", "command"),
    [
        ("playground/Go1JoystickFlatTerrain", "R[LR]_hip", "command/y"),
        ("playground/BerkeleyHumanoidJoystickFlatTerrain", "L[LR]_HR", "command/turn"),
        (f"{ROOT}/examples/quadruped/quadruped.py:make", "front_.*_knee", "sideways"),
    ],
    ids=["go1", "humanoid", "example"],
)
def test_the_robots_mirrors_agree_with_their_simulators_and_a_wrong_one_would_not(name, joint, command, menagerie):
    env = envs.make(name, mirror=False)
    recorded, declared = mirror_check.record(env), mirrors.declaration(env)

    def judged(wrong):
        flipped = jax.tree.map(lambda x: f"-{x}".replace("--", "") if re.search(wrong, x) else x, declared)
        mirror_check.judge(recorded, mirrors.symmetry(env, flipped), mirrors.labels(env, flipped))

    judged("nothing")
    for wrong in (joint, command):
        with pytest.raises(InputError, match=f"simulator: [^(]*.'-?{wrong}"):
            judged(wrong)


def test_a_tie_is_broken_only_near_a_symmetric_state_and_only_for_limbs():
    legs, state = Mirror((1, 0, 3, 2, 4), (-1, -1, 1, 1, 1)), Mirror((1, 0), (1, 1))
    tie_break = TieBreak.of(state, legs)
    nudges = tie_break(jnp.array([[3.0, 3.0], [0.1, -0.1], [1.0, 0.0]]))  # 0, 0.01 and 0.25 from symmetry.
    np.testing.assert_allclose(nudges, np.outer([1, 0.8, 0], [0.09, 0.09, -0.09, 0.09, 0]), atol=1e-7)
    np.testing.assert_allclose(legs(nudges), -nudges)
    assert TieBreak.of(state, state) is None


def test_a_tied_gradient_needs_no_scatter():
    """A GPU would run one for each layer in each gradient step."""
    swap = Mirror((1, 0, 2), (1, 1, -1))
    critic = networks.Critic(1, (4,), stem=networks.Stem(symmetry=Symmetry(swap, swap)))
    params = jax.eval_shape(critic.init, jax.random.key(0), np.ones(3))
    gradient = jax.jit(jax.grad(lambda params: critic.apply(params, np.arange(3.0)).sum()))
    program = gradient.trace(params).lower(lowering_platforms=("cuda",)).as_text()
    assert "gather" in program and "stablehlo.scatter" not in program
