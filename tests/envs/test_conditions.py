"""History, noise, delay, pushes and curricula, and trying a policy in other conditions."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import PROBES, ROOT, assert_same_run, cli, play, summary, train

from purejaxgdpo import InputError, envs
from purejaxgdpo.algorithms import ppo, reinforce
from purejaxgdpo.envs import briefing, wrappers
from purejaxgdpo.envs.backends import kernel_use
from purejaxgdpo.envs.rollout import stepping
from purejaxgdpo.envs.sim2real import conditions

ECHO = f"{PROBES}:Echo"
TINY = {"num_envs": 8, "rollout_steps": 4, "epochs": 1, "minibatches": 1, "hidden_sizes": (), "total_steps": 32 * 22}


def counting(steps, count=1):
    return jnp.broadcast_to(2.0 + jnp.arange(steps)[:, None, None], (steps, count, 1))


def test_history_and_delay_by_hand():
    steps = play(envs.make(ECHO, history=2, action_delay=2), 6, actions=counting(6))
    seen = [
        [0, 0, 0, 0, 0],
        [0, 0, 1, 1, 1],
        [1, 1, 2, 1, 2],
        [2, 1, 3, 2, 3],
    ]  # 1 is the middle of the actions' range.
    assert steps.observation[:, 0].tolist() == [*seen, *seen[:2]]
    assert steps.next_observation[3, 0].tolist() == [3, 2, 4, 3, 4]


def test_noise_spares_the_critic_and_each_episode_draws_its_delay():
    env = envs.make(ECHO, observation_noise=[0.5, 0], action_delay=[0, 2])
    last = play(env, 3, 3000, actions=counting(3, 3000)).next_observation[-1]
    assert (last[:, 0].mean(), last[:, 0].std()) == pytest.approx((3, 0.5), abs=0.03) and (last[:, 2] == 3).all()
    assert [np.mean(last[:, 1] == action) for action in (2, 3, 4)] == pytest.approx([1 / 3] * 3, abs=0.03)


def test_pushes_have_their_speed_and_their_rate():
    env = envs.make("point-robot", push=0.5, push_interval=4)
    velocities = play(env, 1, 3000, actions=jnp.zeros((1, 3000, 2))).next_observation[0, :, 2:4] / 0.8  # Its drag.
    speeds = np.linalg.norm(velocities, axis=1)
    assert np.mean(speeds > 0) == pytest.approx(0.25, abs=0.03) and np.abs(velocities.mean(axis=0)).max() < 0.02
    np.testing.assert_allclose(speeds[speeds > 0], 0.5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("brax/hopper", {}),
        ("brax/ant", {"backend": "spring", "action_repeat": 2, "randomize": {"mass": [1, 1]}}),
        ("playground/CheetahRun", {}),
        (f"{ROOT}/examples/balancer/balancer.py:make", {}),
    ],
)
def test_a_robot_is_pushed_and_weighed_down_on_the_kernel(name, options):
    env = conditions.adjustable(envs.make(name, push_interval=1, **options), {"push": 1, "mass": 2})
    assert kernel_use.build(env)

    @jax.jit
    @jax.vmap
    def speeds(push, mass, effort):
        key = jax.random.key(0)
        start = stepping.begin(env, key, {"push": push, "mass": mass})
        after = stepping.advance(env, start, jnp.full(env.action_space.shape, effort), key, 9)[0]
        state = wrappers.innermost_state(env, after.state)
        if name.startswith("playground"):
            return state.data.qvel[:1], state.data.qvel[-1]
        return state.pipeline_state.xd.vel[0], state.pipeline_state.qd[-1]

    velocity, joint = speeds(jnp.array([0.0, 1, 0, 0]), jnp.array([1.0, 1, 1, 4]), jnp.array([0, 0, 0.3, 0.3]))
    assert 0.5 < np.linalg.norm((velocity[1] - velocity[0])[:2]) < 1.1 * options.get("action_repeat", 1)
    assert abs(joint[3] - joint[0]) < 0.9 * abs(joint[2] - joint[0])


def test_the_difficulty_rises_until_episodes_fail():
    env = envs.make(ECHO, skill=0.45, curriculum={"at_least.success": 1, "step": 0.1})
    metrics = train(ppo, env, **TINY)[1]
    assert metrics["difficulty"][0] == 0 and np.diff(metrics["difficulty"]).max() == pytest.approx(0.1)
    assert np.abs(metrics["difficulty"][10:] - 0.45).max() < 0.2
    assert abs(metrics["metrics/at_reset"][10:].mean() - 0.45) < 0.08
    assert np.all(np.diff(metrics["metrics/progress"][3:]) > 0) and metrics["metrics/progress"][-1] > 0.85


@pytest.mark.slow
def test_a_curriculum_and_schedules_resume_exactly_and_evaluation_is_at_full_difficulty(tmp_path):
    flags = [f"--{name}={value}" for name, value in TINY.items()]
    more = ["--env-options", "curriculum=true", "--schedules", "gamma=0.5,0.9", "--checkpoint-seconds=0"]
    whole = tmp_path / "whole"
    assert cli("train", "ppo", "--env", ECHO, *flags, *more, "--devices-per-run=2", "--out", whole).code == 0
    assert summary(whole)["runs"][0]["metrics"]["at_reset"] == 1
    logged = pd.read_csv(whole / "metrics.csv")
    np.testing.assert_allclose(logged["difficulty"][1:], np.minimum(np.linspace(0, 2, 21), 1), atol=1e-6)
    folder = shutil.copytree(whole, tmp_path / "broken")
    shutil.rmtree(folder / "checkpoints" / "wave-0" / "update-22")
    assert cli("resume", folder).code == 0
    assert_same_run(folder, whole)


def test_gymnax_parameters_follow_the_curriculum(tmp_path):
    source = (ROOT / "examples" / "cart.py").read_text()
    source = source.replace(
        "class Cart(", "@struct.dataclass\nclass P(environment.EnvParams):\n    difficulty: float = 1.0\n\nclass Cart("
    )
    source = source.replace("environment.EnvParams(max", "P(max").replace(
        "-2, maxval=2)", "2, maxval=2) * params.difficulty"
    )
    (tmp_path / "cart.py").write_text(source)
    env = envs.make(f"{tmp_path}/cart.py:make", curriculum=True)
    assert stepping.begin(env, jax.random.key(0), {"difficulty": jnp.float32(0.25)}).observation[0] == 0.5


def test_a_function_with_such_an_option_of_its_own_keeps_it(tmp_path):
    (tmp_path / "own.py").write_text(
        "from purejaxgdpo import envs\n"
        "def named(history=1): return envs.make('point-robot', max_steps=history)\n"
        "def open_ended(**options): return named(**options)\n"
        "def swallowing(**options): return named(options.get('length', 5))\n"
    )
    assert envs.make(f"{tmp_path}/own.py:named", history=7).max_steps == 7
    assert envs.make(f"{tmp_path}/own.py:open_ended", history=7).observation_size == 14
    for name in ("open_ended", "swallowing"):  # Neither reads it, so we apply it.
        assert envs.make(f"{tmp_path}/own.py:{name}", action_delay=2).longest_delay == 2
    assert envs.make(f"{tmp_path}/own.py:swallowing", history=3).observation_size == 42


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("Pendulum-v1", {"push": 1}, "push needs"),
        ("Pendulum-v1", {"curriculum": True}, "something to make harder"),
        ("Pendulum-v1", {"observation_noise": [1, 2]}, "each of the 3"),
        ("Pendulum-v1", {"action_delay": [2, 1]}, "the fewest and the most"),
        ("Pendulum-v1", {"action_delay": 0.5}, "whole number"),
        ("Pendulum-v1", {"history": 0}, "at least 1"),
        ("point-robot", {"push": 1, "curriculum": {"at_least": {"sped": 1}}}, "Did you mean 'speed'"),
    ],
)
def test_wrong_options_get_a_message(name, options, cause):
    with pytest.raises(InputError, match=cause):
        envs.make(name, **options)


def test_an_algorithm_of_whole_episodes_has_no_curriculum():
    with pytest.raises(InputError, match="whose environments run on"):
        train(reinforce, envs.make(ECHO, curriculum=True))


def test_evaluate_and_robustness_try_other_conditions(finished, tmp_path):
    late = json.loads(cli("evaluate", finished, "--json", "--env-options", "action_delay=200").out)["runs"]
    assert [run["rewards"]["energy"] for run in late] == [0] * 3  # No action ever arrives.
    result = cli("robustness", finished, "--delay", "0", "200", "--push=1", "--episodes=4", "--out", tmp_path / "r.pdf")
    assert result.code == 0 and (tmp_path / "r.pdf").read_bytes().startswith(b"%PDF") and (tmp_path / "r.tex").exists()
    usual, never, pushed = pd.read_csv(tmp_path / "r.csv").to_dict("records")
    assert usual["return"] == pytest.approx(np.mean([run["return"] for run in summary(finished)["runs"]]), rel=1e-4)
    assert never["power (W)"] == 0 and pushed["speed (m/s)"] > usual["speed (m/s)"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["evaluate", "--env-options", "history=2"], "was trained with"),
        (["render", "--env-options", "history=2"], "was trained with"),
        (["render", "--env-options", "dealy=2"], "Unknown environment option"),
        (["robustness", "--mass", "2"], "has a mass"),
        (["robustness", "--push", "0,5", "1"], "decimal commas"),
        (["robustness", "--delay", "-1"], "is negative"),
    ],
)
def test_conditions_that_dont_fit_get_a_message(finished, tmp_path, words, cause):
    result = cli(words[0], finished, *words[1:], "--out", tmp_path)
    assert result.code == 2 and cause in result.err


def test_the_table_of_conditions_lists_the_randomisation():
    table = " ".join(briefing.table(envs.make("brax/inverted_pendulum", randomize={"mass": [0.8, 1.2]})).split())
    assert "conditions random mass ×0.8 to ×1.2" in table
