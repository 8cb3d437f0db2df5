"""weighting = "auto": which terms are the task, which settings a run gets, and what it learns."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import onnxruntime
import probes
import pytest
from helpers import PROBES, ROOT, SMALL, cli, flat, summary, sweep, train, train_each

from purejaxgdpo import InputError, envs
from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.core import training
from purejaxgdpo.envs import briefing, task_terms
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import plan

BY_HAND = {"task": 1.0, "safety": 1.0, "effort": 0.3}
QUADRUPED = f"{ROOT / 'examples' / 'quadruped' / 'quadruped.py'}:make"
TINY = {
    "total_steps": 6 * 256,
    "num_envs": 16,
    "rollout_steps": 16,
    "epochs": 2,
    "minibatches": 2,
    "hidden_sizes": (8,),
}


def planned(**table):
    return plan.make(experiment.from_table({"algorithm": "gdpo", "env": "task/point-robot"} | table, ROOT))


def config_of(**table):
    return planned(**table).runs[0].config


def named(*names, task=None):
    env = probes.Bandit(lambda action, key: dict.fromkeys(names, action[0]))
    env.task = task
    return env


@pytest.mark.parametrize(
    ("names", "guessed"),
    [
        ("tracking_lin_vel tracking_ang_vel lin_vel_z feet_distance alive", "tracking_lin_vel tracking_ang_vel"),
        ("trackVelocity track_ang_vel_z_exp energy", "trackVelocity track_ang_vel_z_exp"),
        ("tracking_lin_vel tracking_height energy", ""),
        ("tracking_lin_vel goal_reached energy", ""),
        ("reach success joint_tracking_penalty", ""),
        ("box_target robot_target_qpos", ""),
        ("forward healthy control", ""),
    ],
)
def test_only_a_joysticks_task_is_guessed(names, guessed):
    assert task_terms.joystick_terms(named(*names.split())) == tuple(guessed.split())


def test_a_term_that_no_step_computes_is_neither_guessed_nor_suggested():
    env = probes.Bandit(lambda action, key: {"tracking_lin_vel": 0.0, "progress": action[0], "effort": -action[1]})
    assert task_terms.terms(env) == env.terms and task_terms.suggested(env) == ("progress",)


def test_the_users_task_goes_over_the_environments_and_that_over_a_guess():
    names = "track_speed", "feet_air", "feet_slip"
    assert task_terms.terms(named(*names)) == ("track_speed",)
    assert task_terms.terms(named(*names, task=["feet_*"])) == names[1:]
    assert task_terms.terms(named(*names, task="feet_air"), ["Feet-Slip"]) == ("feet_slip",)
    assert task_terms.terms(named(*names), ["*"]) == names == task_terms.terms(named(*names, task="*"))
    assert task_terms.terms(named("a", "b")) == ("a", "b")


@pytest.mark.parametrize("other", ["flat_terrain", 3, object()])
def test_an_attribute_called_task_may_mean_something_else(other):
    assert task_terms.terms(named("track_speed", "cost", task=other)) == ("track_speed",)


def test_a_task_that_matches_no_term_is_refused_with_the_terms(tmp_path):
    result = cli(*SMALL, "--task", "progress", "completon", "--out", tmp_path / "out")
    assert result.code == 2 and not (tmp_path / "out").exists()
    assert "Did you mean 'completion'? The terms are: completion, progress, energy, smoothness, collision" in result.err
    with pytest.raises(InputError, match="no term matches 'walk\\*'"):
        gdpo.make_train(gdpo.Config(), named("a", "b", task=["walk*"]))


def test_a_guess_is_printed_with_how_to_change_it_and_a_declared_task_is_not_called_one():
    guessed, unknown, declared = (
        " ".join(briefing.table(env).split())
        for env in (named("track_speed", "cost"), named("forward", "cost"), named("a", "b", task=["b"]))
    )
    assert "task track_speed. The other terms are side terms. They were taken" in guessed and "--task NAME" in guessed
    assert "task the reward as written, since no task is named" in unknown and "Try: --task forward" in unknown
    assert "task b. The other terms are side terms metrics" in declared


@pytest.mark.parametrize(
    ("name", "task"),
    [("task/hopper-velocity", ("tracking",)), ("brax/hopper", None), ("gymnax/MountainCarContinuous-v0", None)],
)
def test_built_in_environments_declare_their_task(name, task):
    env = envs.make(name, action_repeat=2)
    assert task_terms.terms(env) == (task or env.terms)


@pytest.mark.parametrize(
    "table",
    [
        {},
        {"preset": False},
        {"env": "task/deep-sea-treasure"},
        {"algorithm": "examples/pcgrad.py"},
        {"config": {"at_most": {"power": 1}}},
        {"config": {"reward_weights": {"collision": 2}}},
        {"grid": {"weighting": ["auto", "fixed"]}},
    ],
)
def test_auto_is_the_one_default_with_a_group_for_each_term(table):
    config = config_of(**table)
    assert (config.weighting, config.groups, config.group_weights) == (gdpo.Config().weighting, {}, {})
    assert config.weighting == "auto"


@pytest.mark.parametrize(
    ("table", "groups", "weights"),
    [
        ({"config": {"group_weights": {"energy": 0.5}}}, (), {"energy": 0.5}),
        ({"config": {"group_weights": {"safety": 0.5}}}, BY_HAND, {"safety": 0.5}),
        ({"grid": {"group_weights.safety": [0.5]}}, BY_HAND, {"safety": 0.5}),
        ({"grid": {"groups.safety": [["collision"]]}}, BY_HAND, {}),
    ],
)
def test_a_weight_changes_only_what_it_names(table, groups, weights):
    config = config_of(**table)
    assert (config.weighting, set(config.groups), config.group_weights) == ("auto", set(groups), weights)


@pytest.mark.parametrize("is_forked", [False, True])
def test_fixed_weights_start_from_the_tasks_own_only_where_one_of_its_groups_is_named(is_forked, tmp_path):
    source = (ROOT / "purejaxgdpo" / "algorithms" / "gdpo.py").read_text("utf-8")
    (tmp_path / "fork.py").write_text(source.replace('"] = "auto"', '"] = "fixed"'), "utf-8")
    algorithm, fixed = (str(tmp_path / "fork.py"), {}) if is_forked else ("gdpo", {"weighting": "fixed"})
    plain, named = (config_of(algorithm=algorithm, config=fixed | x) for x in ({}, {"group_weights": {"task": 1}}))
    assert (plain.weighting, plain.groups, plain.group_weights) == ("fixed", {}, {})
    assert (named.weighting, set(named.groups), named.group_weights) == ("fixed", set(BY_HAND), BY_HAND)


def test_a_setting_that_auto_makes_idle_is_refused_and_one_that_it_weakens_gets_a_notice():
    with pytest.raises(InputError, match="it is the only side group"):
        config_of(config={"group_weights": {"effort": 0.5}})
    with pytest.warns(UserWarning, match="undo any normalization"):
        config_of(config={"normalization": "shared"})


def test_a_run_folder_keeps_the_environments_task():
    assert planned(env=f"{ROOT / 'examples' / 'cart.py'}:make").experiment.config["task"] == ("distance",)


@pytest.mark.cpu
def test_a_users_robot_gets_a_robots_settings():
    env = f"{ROOT / 'examples' / 'balancer' / 'balancer.py'}:make"
    config = config_of(env=env)  # One motor, at 50 actions a second.
    assert (config.hidden_sizes, config.gamma, config.initial_std) == ((64, 64), 0.98, 0.7)
    assert (config.total_steps, config.num_envs, config.rollout_steps) == (1_000_000, 128, 32)  # It has no servo.
    assert envs.robot_settings(probes.Heater()) == {}


@pytest.mark.slow
def test_a_robot_with_servos_gets_go1s_batch_and_a_short_run_still_fits():
    with_servos = config_of(env=QUADRUPED)
    assert (with_servos.rollout_steps, with_servos.gae_lambda, with_servos.hidden_sizes) == (20, 0.87, (128, 128))
    assert config_of(env=QUADRUPED, config={"total_steps": 192, "num_envs": 3}).rollout_steps == 32


def test_a_robots_discount_follows_its_time_step_and_its_budget_its_actuators():
    hopper, slow = (envs.robot_settings(envs.make("brax/hopper", action_repeat=x)) for x in (1, 4))
    assert (hopper["gamma"], slow["gamma"], hopper["total_steps"]) == (0.992, 0.968, 2_000_000)
    assert "gae_lambda" not in slow


@pytest.mark.parametrize("limit", [{}, {"at_most": {"speed": 0.1}}])
def test_no_side_terms_units_change_an_update(limit):
    scales = [[1, 1], [0.01, 100], [1e4, 1e-3]]

    def train(scale):  # Without make_train, which refuses these weights for having no effect.
        config = gdpo.Config(**TINY, **limit, reward_weights={"watts": scale[0], "jerk": scale[1]}, learning_rate=0.01)
        return training.Training(config, probes.Runner(), gdpo.init, gdpo.update)(jax.random.key(0))

    state, metrics = jax.device_get(jax.jit(jax.vmap(train))(np.array(scales)))
    first = flat(state.actor, 0)
    assert max(np.abs(flat(state.actor, row) - first).max() for row in (1, 2)) < 1e-4
    assert (metrics["groups/watts/weight"][:, -1] > 0.01).all() and np.nanmax(metrics["fall_rate"]) > 0
    assert np.abs(state.actor["params"]["output"]["bias"][0]).max() > 0.02


def test_the_sides_pull_as_asked_and_by_their_priorities():
    def settings(x):
        return TINY | {"side_pull": x[0], "group_weights": {"watts": x[1]}, "total_steps": 40 * 256}

    _, metrics = train_each(gdpo, probes.Runner(can_fall=False), [[0, 1], [0.3, 1], [0.3, 4]], settings)
    assert not metrics["groups/watts/weight"][0].any()
    expected = np.interp(metrics["task_score"][1:], [0.3, 0.7], [0.05, 0.3])
    np.testing.assert_allclose(metrics["side_pull"][1:], expected, rtol=1e-3)
    assert metrics["task_score"][1, 0] < 0.3 and metrics["task_score"][1, -1] > 0.5
    np.testing.assert_allclose((metrics["groups/watts/pull"] / metrics["groups/jerk/pull"])[1:, -1], [1, 4], rtol=1e-3)


@pytest.mark.slow
def test_a_runner_whose_task_is_a_cost_runs_where_the_reward_as_written_makes_it_fall():
    def result(task):
        config = gdpo.Config(**TINY | {"total_steps": 150 * 256}, learning_rate=0.02, gamma=0.9, task=task)

        def run(key):
            state, _ = gdpo.make_train(config, env)(key)
            return envs.evaluate(env, gdpo.policy(config, env, state), key), state.actor["params"]["log_std"]

        return jax.jit(run)(jax.random.key(0))

    env = probes.Runner()
    (guessed, log_std), (as_written, _) = result(()), result(("*",))
    assert guessed["fall_rate"] < 0.1 and guessed["metrics/speed"] == pytest.approx(0.5, abs=0.15)
    assert as_written["fall_rate"] > 0.9
    assert np.exp(log_std) == pytest.approx(0.09, rel=1e-3)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (lambda: envs.make("task/verifier"), {"task": ("correct",)}),
        (probes.Cue, {"task": ("right",), "memory": "gru", "memory_size": 4}),
        pytest.param(probes.Camera, {"task": ("gain",), "encoder": "conv"}, marks=pytest.mark.slow),
    ],
    ids=["discrete", "memory", "pictures"],
)
def test_side_terms_pull_with_any_kind_of_policy(env, settings):
    state, metrics = train(gdpo, env(), **TINY, **settings, side_pull=0.6)
    assert jnp.isfinite(flat(state.actor)).all()
    assert 0.999 * gdpo.FIRST_PULL < metrics["side_pull"].max() < 1.001 * 0.6


@pytest.mark.parametrize(
    ("env", "steps", "seeds"),
    [
        pytest.param(probes.Shore, 200_000, 1, id="a fall saves no time"),
        pytest.param(probes.Beacon, 200_000, 1, id="side terms lead"),
        # A clock's critic error slows the lead: at 200,000 steps, under half of the seeds have arrived.
        pytest.param(lambda: probes.Beacon(time=0.01), 1_000_000, 4, id="with a clock", marks=pytest.mark.slow),
    ],
)
def test_a_far_goal_is_reached(env, steps, seeds):
    config, env = gdpo.Config(total_steps=steps), env()

    @jax.jit
    def run(key):
        return envs.evaluate(env, gdpo.policy(config, env, gdpo.make_train(config, env)(key)[0]), key)

    for seed in range(seeds):
        results = run(jax.random.key(seed))
        assert results["goal_rate"] > 0.9 and results["fall_rate"] == 0


@pytest.mark.slow
def test_results_lead_with_the_task_and_rank_a_runner_above_one_that_falls(tmp_path):
    text = f"""algorithm = "gdpo"
    env = '{PROBES}:Runner'
    config = {{ total_steps = 38_400, num_envs = 16, rollout_steps = 16, hidden_sizes = [], minibatches = 1 }}
    grid = {{ learning_rate = [0, 0.02], gamma = [0.9] }}
    """
    folder, result = sweep(tmp_path, text)
    falling, running = summary(folder)["runs"]
    assert falling["fall_rate"] > 0.9 > 0.2 > running["fall_rate"] and running["task"]["terms"] == ["tracking"]
    assert falling["return"] > running["return"] and falling["task"]["return"] < running["task"]["return"]
    assert result.out.split()[:3] == ["task", "tracking", "length"] and "native return" in result.out
    assert cli("report", folder).code == 0
    heading = (folder / "report_files" / "returns.csv").read_text("utf-8").splitlines()[0]
    assert (
        heading.index("task's return") < heading.index("tracking") < heading.index("watts") < heading.index(",return")
    )


@pytest.mark.slow
def test_a_term_ten_thousand_times_quieter_is_learned_where_ppo_ignores_it(tmp_path):
    text = f"""env = '{ROOT / "experiments" / "no_tuning" / "quiet_term.py"}:QuietTerm'
    [config]
    total_steps = 102_400
    num_envs = 32
    hidden_sizes = []
    gamma = 0
    learning_rate = 0.01
    minibatches = 2
    """
    ours, theirs = (summary(sweep(tmp_path, f"algorithm = '{x}'\n{text}", x)[0])["runs"][0] for x in ("gdpo", "ppo"))
    assert ours["rewards"]["quiet"] > -1 and theirs["rewards"]["quiet"] < -5


@pytest.mark.slow
def test_the_example_quadruped_walks_from_raw_terms(tmp_path, optimised):
    assert cli("train", "gdpo", "--env", QUADRUPED, "--total-steps", "2e6", "--out", tmp_path).code == 0
    (run,) = summary(tmp_path)["runs"]
    assert run["metrics"]["tracking_error"] < 0.2 and run["fall_rate"] < 0.1  # Standing still misses by 0.6 m/s.
    assert summary(tmp_path)["diagnosis"] == []

    # The exported file alone, in plain MuJoCo, from the exact standing pose and with a symmetric command.
    assert cli("export", tmp_path).code == 0
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx", providers=["CPUExecutionProvider"])
    model = mujoco.MjModel.from_xml_path(str(ROOT / "examples" / "quadruped" / "quadruped.xml"))
    data, standing, action = mujoco.MjData(model), model.key("standing").qpos, np.zeros(12)
    data.qpos = standing
    for _ in range(150):
        mujoco.mj_forward(model, data)
        to_trunk, joints = data.xmat[1].reshape(3, 3).T, (data.qpos[7:] - standing[7:], data.qvel[6:])
        seen = np.r_[to_trunk @ data.qvel[:3], data.qvel[3:6], -to_trunk[:, 2], *joints, action, 0.8, 0, 0]
        action = session.run(None, {"observation": seen[None].astype(np.float32)})[0][0]
        data.ctrl = standing[7:] + 0.5 * action
        mujoco.mj_step(model, data, 4)
        assert data.qpos[2] > 0.14
    assert data.qpos[0] > 1.5


def test_a_task_in_which_nothing_falls_gets_no_offsets(monkeypatch):
    env = envs.make(f"{PROBES.with_name('symmetric_envs.py')}:Boat", mirror=False)
    settings = {"num_envs": 4, "rollout_steps": 8, "hidden_sizes": (4,), "total_steps": 128, "minibatches": 1}
    usual = train(gdpo, env, **settings)[0]
    monkeypatch.setattr(gdpo, "survival_offsets", lambda *_: 0.0)
    np.testing.assert_allclose(flat(usual.critic), flat(train(gdpo, env, **settings)[0].critic), atol=1e-6)
