"""All of Playground's tasks: their terms, their presets and their randomisers."""

import math

import jax
import numpy as np
import pytest
from flax import linen
from helpers import ROOT, cli, flat
from mujoco_playground import registry
from mujoco_playground._src import mjx_env

import purejaxgdpo
from purejaxgdpo import InputError, envs
from purejaxgdpo.algorithms import gdpo, ppo
from purejaxgdpo.envs import options, wrappers
from purejaxgdpo.envs.adapters import playground_adapter
from purejaxgdpo.envs.probe import reading
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import plan, presets

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on JAX")


def scales(name, key="scales"):
    return dict(registry.get_default_config(name).reward_config[key])


def times_dt(name):
    return {f"reward/{term}": registry.get_default_config(name).ctrl_dt for term in scales(name)}


# One task of each shape: its factors as its source and its config give them, and whether a clip's remainder follows.
SHAPES = {
    "SpotFlatTerrainJoystick": (times_dt, True),
    "LeapCubeReorient": (lambda name: times_dt(name) | {"reward/success": 100}, False),
    "PandaPickCubeCartesian": (lambda name: {}, False),
    "H1InplaceGaitTracking": (lambda name: {}, False),
    "PandaPickCube": (scales, False),
    "AlohaSinglePegInsertion": (lambda name: dict.fromkeys(scales(name), 1 / sum(scales(name).values())), False),
    "AeroCubeRotateZAxis": (times_dt, False),
    "Go1Handstand": (times_dt, True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.ALL_ENVS)
def test_each_task_has_terms_that_sum_to_its_own_reward_and_takes_updates(name, menagerie):
    env = envs.make(f"playground/{name}")
    if name in registry.dm_control_suite.ALL_ENVS:
        assert env.terms == ("reward",) and env.max_steps == 1000 and "power" in env.metric_names
    if name in SHAPES:
        factors, is_clipped = SHAPES[name]
        assert reading.layer_of(env).reading.factors == pytest.approx(factors(name), rel=1e-5)
        assert (env.remainder_term == "residual") == is_clipped == ("residual" in env.terms)
    assert math.prod(wrappers.repeats(env)) == registry.get_default_config(name).get("action_repeat", 1)

    config = gdpo.Config(num_envs=8, rollout_steps=4, epochs=1, minibatches=1, hidden_sizes=(8,), total_steps=128)
    state, metrics = jax.jit(gdpo.make_train(config, env))(jax.random.key(0))
    assert metrics["invalid_steps"].sum() == 0 and np.isfinite(flat(state.actor)).all()
    totals = np.asarray(state.envs.episode.totals)  # Each term's sum, and then that of Playground's own reward.
    np.testing.assert_allclose(totals[:, :-1].sum(axis=1), totals[:, -1], atol=1e-5 * np.abs(totals).max() + 1e-12)
    if "residual" in env.terms and not env.remainder_term:
        assert len(env.terms) > 2  # The rest is not all that there is.
    assert metrics["critic_loss"][-1] > 0 or not totals.any()


def test_without_menagerie_the_message_says_what_to_fetch_and_where_to_put_it(tmp_path, monkeypatch):
    monkeypatch.delenv("MUJOCO_MENAGERIE_PATH", raising=False)
    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", type(mjx_env.MENAGERIE_PATH)(tmp_path / "none"))
    monkeypatch.setenv("PATH", "")  # So there is no git, and nothing is fetched.
    with pytest.raises(InputError, match=f"(?s)git clone .*{mjx_env.MENAGERIE_COMMIT_SHA}.*menagerie=FOLDER"):
        envs.make("playground/PandaPickCube")
    for name in ("PandaPickCube", "G1JoystickFlatTerrain", "BarkourJoystick"):
        with pytest.raises(InputError, match="not all of MuJoCo Menagerie: it lacks"):
            envs.make(f"playground/{name}", menagerie=tmp_path)
    monkeypatch.setenv("MUJOCO_MENAGERIE_PATH", str(tmp_path / "typo"))
    with pytest.raises(InputError, match=r"MUJOCO_MENAGERIE_PATH names .*typo"):
        envs.make("playground/PandaPickCube")
    with pytest.raises(InputError, match="for MuJoCo Playground's robots"):
        envs.make("task/point-robot", menagerie=tmp_path)


@pytest.mark.slow
def test_a_run_folder_remembers_its_menagerie_and_an_arm_tells_what_it_delivered(menagerie, tmp_path, monkeypatch):
    sizes = ["--total-steps=640", "--num-envs=8", "--hidden-sizes=8", "--eval-episodes=2"]
    assert cli("train", "ppo", "--env", "playground/PandaPickCube", *sizes, "--out", tmp_path).code == 0
    monkeypatch.delenv("MUJOCO_MENAGERIE_PATH")
    monkeypatch.setenv("PATH", "")
    rows = purejaxgdpo.trace(tmp_path)
    assert (
        rows["metrics/delivered"].dropna().to_dict() == {149: 0} and 0.15 < rows["metrics/target_distance"].min() < 0.8
    )


def planned(tmp_path, size="accelerator", grid=None, algorithm="ppo", **config):
    table = {"algorithm": algorithm, "env": "playground/PendulumSwingup", "preset_size": size, "config": config}
    return plan.make(experiment.from_table(table | {"grid": grid or {}}, tmp_path)).runs[0].config


def test_a_preset_is_playgrounds_own_unless_its_batch_outgrows_the_run(tmp_path):
    from mujoco_playground.config import dm_control_suite_params

    theirs, ours = dm_control_suite_params.brax_ppo_config("PendulumSwingup"), planned(tmp_path)
    assert (ours.total_steps, ours.num_envs, ours.gamma) == (theirs.num_timesteps, theirs.num_envs, theirs.discounting)
    on_cpu = presets.preset("gdpo-front", "playground/PendulumSwingup")
    assert (on_cpu["num_envs"], on_cpu["total_steps"], on_cpu["gamma"]) == (1024, 20_000_000, theirs.discounting)
    assert on_cpu["anneal_learning_rate"] and not ours.anneal_learning_rate
    short = planned(tmp_path, total_steps=8192)
    assert (short.num_envs, short.gamma) == (128, theirs.discounting)
    assert all("total_steps" in presets.preset("gdpo", f"playground/{name}") for name in registry.ALL_ENVS)


@pytest.mark.cpu
def test_on_a_cpu_the_control_suite_and_nothing_else_shares_one_preset(tmp_path):
    ours = presets.preset("ppo", "playground/CheetahRun")
    sharing = {name for name in registry.ALL_ENVS if presets.preset("ppo", f"playground/{name}") == ours}
    assert sharing == set(registry.dm_control_suite.ALL_ENVS)
    whole, short = planned(tmp_path, size=None), planned(tmp_path, size=None, total_steps=8192)
    assert (whole.total_steps, whole.rollout_steps, short.rollout_steps) == (10_000_000, 64, 32)


@pytest.mark.parametrize("sizes", [{"total_steps": 480, "num_envs": 8}, {"total_steps": 200_000, "minibatches": 5}])
def test_a_short_run_that_was_sized_for_go1s_rollout_keeps_it(tmp_path, sizes):
    table = {"algorithm": "gdpo", "env": "playground/Go1JoystickFlatTerrain", "config": sizes}
    assert plan.make(experiment.from_table(table, tmp_path)).runs[0].config.rollout_steps == 20


def test_a_presets_schedule_gives_way_to_the_users_own_value(tmp_path):
    assert planned(tmp_path, "cpu", gamma=0.9).schedules == {"entropy_coef": (0.005, 0.005, 0, 0)}
    for own in (planned(tmp_path, "cpu", entropy_coef=0.02), planned(tmp_path, "cpu", {"entropy-coef": [0.02, 0.1]})):
        assert (own.entropy_coef, own.schedules) == (0.02, {})
    assert planned(tmp_path, "cpu", schedules={"entropy_coef": [1, 0.5]}).schedules == {"entropy_coef": (1, 0.5)}
    assert planned(tmp_path, "cpu", schedules={"gamma": [0.9, 1]}).schedules.keys() == {"gamma", "entropy_coef"}
    source = (ROOT / "purejaxgdpo" / "algorithms" / "ppo.py").read_text("utf-8")
    (tmp_path / "plain.py").write_text(source.replace("    schedules: ", "    plans: "), "utf-8")
    assert planned(tmp_path, "cpu", algorithm=str(tmp_path / "plain.py")).entropy_coef == 0.005


@pytest.mark.slow
def test_go1s_own_randomiser_gives_each_episode_its_own_model():
    env = envs.make("playground/Go1JoystickFlatTerrain", randomize=True, kernel=False)
    inner = wrappers.innermost(env)

    def friction(key):
        drawn = inner.randomizer.draw(inner.source, key)
        return inner.randomizer.apply(inner.source, drawn).mjx_model.geom_friction[0, 0]

    floor = jax.jit(jax.vmap(friction))(jax.random.split(jax.random.key(0), 64))
    assert 0.4 <= floor.min() < 0.5 and 0.9 < floor.max() <= 1  # Playground draws it from 0.4 to 1.


def test_a_task_with_no_randomiser_says_so():
    with pytest.raises(InputError, match="this one has none"):
        envs.make("playground/PendulumSwingup", randomize=True)


@pytest.mark.parametrize("name", registry.ALL_ENVS)
def test_on_an_accelerator_each_task_has_what_brax_makes_of_playgrounds_settings(name):
    from brax.training import distribution
    from brax.training.agents.ppo import networks, train

    tuned = playground_adapter.tuned_settings(name)
    given = options.defaults_of(train.train) | tuned
    given |= options.defaults_of(networks.make_ppo_networks) | tuned.get("network_factory", {})
    ours = ppo.Config(**presets.preset("ppo", f"playground/{name}", size="accelerator"))
    repeat = registry.get_default_config(name).get("action_repeat", 1)
    batch = given["batch_size"] * given["unroll_length"] * given["num_minibatches"]
    assert (ours.total_steps * repeat, repeat) == (given["num_timesteps"], given["action_repeat"])
    assert (ours.num_envs * ours.rollout_steps, ours.num_envs) == (batch, given["num_envs"])
    same = {
        "num_minibatches": ours.minibatches,
        "num_updates_per_batch": ours.epochs,
        "learning_rate": ours.learning_rate,
        "learning_rate_schedule": "linear" if ours.anneal_learning_rate else ours.kl_target,
        "discounting": ours.gamma,
        "gae_lambda": ours.gae_lambda,
        "entropy_cost": ours.entropy_coef,
        "clipping_epsilon": ours.clip_range,
        "max_grad_norm": ours.max_grad_norm if ours.max_grad_norm < 1e6 else None,
        "normalize_observations": ours.normalize_observations,
        "activation": getattr(linen, ours.activation),
        "distribution_type": "tanh_normal" if ours.squash_actions and ours.state_dependent_std else "normal",
    }
    assert same == {key: given[key] for key in same}
    sizes = [tuple(given[f"{network}_hidden_layer_sizes"]) for network in ("policy", "value")]
    assert [tuple(ours.hidden_sizes), tuple(ours.critic_sizes)] == sizes
    first = distribution.NormalTanhDistribution(1).create_dist(np.zeros(2)).scale
    assert ours.initial_std == pytest.approx(first.item(), abs=1e-3)


def test_a_task_swings_by_the_gravity_that_it_is_given():
    env, key = envs.make("playground/PendulumSwingup", kernel=False), jax.random.key(0)

    def speed(gravity):
        varied = env.with_params(env.params.tree_replace({"opt.gravity": jax.numpy.array([0, 0, gravity])}))
        return varied.step(key, varied.reset(key)[0], np.zeros(1, np.float32)).state.data.qvel[0]

    weightless, light, heavy = jax.jit(jax.vmap(speed))(np.array([0, -5, -10], np.float32)).tolist()
    assert weightless == 0 != light and heavy == pytest.approx(2 * light, rel=0.02)  # It starts at rest.
