"""A script's own loop, presets and run folders, each held against the command line."""

import functools
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, SMALL_CONFIG, cli

import purejaxgdpo
from purejaxgdpo import InputError, envs
from purejaxgdpo.algorithms import a2c, gdpo, ppo
from purejaxgdpo.core import configs
from purejaxgdpo.envs.tasks.point_robot import PointRobot
from purejaxgdpo.runner.experiment import algorithm_files

KEYS = jax.vmap(jax.random.key)(jnp.arange(3))
ROBOT = "task/point-robot"


@pytest.fixture(scope="module")
def trained():
    """What the fixture `finished` trains."""
    env = envs.make(ROBOT)
    config = gdpo.Config(**purejaxgdpo.preset("gdpo", env, **SMALL_CONFIG))
    return config, env, *jax.jit(jax.vmap(gdpo.make_train(config, env)))(KEYS)


def test_pieces_equal_the_whole_and_compile_once():
    env = envs.make("gymnax/Pendulum-v1", max_steps=10, observation_noise=0.1, curriculum=True)
    settings = {"total_steps": 384, "num_envs": 4, "rollout_steps": 16, "hidden_sizes": (4,)}
    train = a2c.make_train(a2c.Config(**settings, schedules={"entropy_coef": (1.0, 0.0)}), env)
    run, key, pieces = jax.jit(train.run, static_argnums=3), KEYS[0], []
    state = jax.jit(train.init)(key)
    for first in range(0, train.updates, 3):
        state, metrics = run(state, key, first, 3)
        pieces.append(metrics)
    joined = jax.tree.map(lambda *x: np.concatenate(x), *pieces)
    assert run._cache_size() == 1
    np.testing.assert_allclose(joined["schedules/entropy_coef"], np.linspace(1, 0, 6), atol=1e-6)
    whole_state, whole = jax.jit(train)(key)
    assert "difficulty" in whole
    jax.tree.map(np.testing.assert_array_equal, (state.actor, joined), (whole_state.actor, whole))

    later, metrics = run(state, key, 100, 3)
    assert (metrics["learning_rate"] == 0).all()
    jax.tree.map(np.testing.assert_array_equal, later.actor, state.actor)
    with pytest.warns(UserWarning, match="gives 6 updates"):
        jax.eval_shape(lambda: train.run(state, key, 6, 1))
    with pytest.raises(InputError, match="count decides a shape"):
        jax.eval_shape(train.run, state, key, 0, 3)


@pytest.mark.cpu
def test_spread_runs_train_as_vmapped_ones_do(trained, tmp_path):
    config, env, _, metrics = trained
    states, spread = purejaxgdpo.spread(gdpo.make_train(config, env))(KEYS)
    assert len(spread["kl"].sharding.device_set) == 3
    np.testing.assert_allclose(spread["entropy"], metrics["entropy"], rtol=1e-3)
    np.testing.assert_allclose(spread["return"], metrics["return"], rtol=1e-3)
    purejaxgdpo.save(tmp_path / "run", config, env, states, spread)


@pytest.mark.parametrize("runs", [1, 5, 8])
def test_spread_takes_any_number_of_runs_and_its_own_results(runs):
    product = purejaxgdpo.spread(lambda x, named: x * named["factor"])
    rows, factors = np.arange(2.0 * runs).reshape(runs, 2), {"factor": np.arange(runs)}
    np.testing.assert_array_equal(product(product(rows, factors), factors), rows * np.arange(runs)[:, None] ** 2)
    for wrong in (2.0, np.ones(runs + 1)):
        with pytest.raises(InputError, match="a row for each run"):
            product(rows, {"factor": wrong})


@pytest.mark.slow
def test_a_script_gets_a_device_for_each_core_if_it_asks_in_time():
    def run(*lines):
        script = "\n".join(["import jax, purejaxgdpo", "from purejaxgdpo.algorithms import gdpo", *lines])
        plain = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
        return subprocess.run([sys.executable, "-c", script], env=plain, capture_output=True, text=True, check=False)

    assert run("purejaxgdpo.use_all_cores()", "print(len(jax.devices('cpu')))").stdout == f"{joblib.cpu_count()}\n"
    assert "right after the imports" in run("jax.devices()", "purejaxgdpo.use_all_cores()").stderr


def test_a_script_trains_and_saves_what_the_command_line_does(trained, finished, tmp_path):
    purejaxgdpo.save(saved := tmp_path / "saved", *trained)
    ours, theirs = (pd.read_csv(x / "metrics.csv").sort_values(["run", "update"]) for x in (saved, finished))
    assert list(ours) == list(theirs)
    columns = ["run", "seed", "env_steps", "return", "entropy", "kl"]
    np.testing.assert_allclose(ours[columns], theirs[columns], rtol=1e-3, atol=1e-6)
    actions = [purejaxgdpo.load_policy(x, run=2)(np.ones(14)) for x in (saved, finished)]
    np.testing.assert_allclose(*actions, atol=1e-5)

    summary = json.loads((saved / "summary.json").read_text())
    assert json.loads(cli("evaluate", saved, "--json").out)["runs"] == summary["runs"]
    with pytest.raises(InputError, match="never overwritten"):
        purejaxgdpo.save(saved, *trained)


def test_an_object_of_the_script_gives_a_report_a_policy_and_an_export(trained, tmp_path):
    config, env, states, metrics = trained
    state, own = jax.tree.map(lambda x: x[1], (states, metrics))
    purejaxgdpo.save(tmp_path, config, type(env)(), state, own, seeds=[1])
    expected = gdpo.policy(config, env, state).act((), jnp.ones(14), None)[1]
    np.testing.assert_allclose(purejaxgdpo.load_policy(tmp_path)(np.ones(14)), expected, atol=1e-6)
    assert cli("export", tmp_path).code == cli("report", tmp_path, "--out", tmp_path / "table.csv").code == 0
    for command in ("evaluate", "resume"):
        assert "was built by a script" in cli(command, tmp_path).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c, s, m: (c.replace(hidden_sizes=(5,)), s, m), "not from this config"),
        (lambda c, s, m: (c, s, {name: x[:, -2:] for name, x in m.items()}), "Join the pieces"),
        (lambda c, s, m: (c.replace(learning_rate=jnp.ones(3)), s, m), "must be a number"),
    ],
)
def test_save_refuses_results_of_other_settings(trained, tmp_path, change, message):
    config, states, metrics = change(trained[0], *trained[2:])
    with pytest.raises(InputError, match=message):
        purejaxgdpo.save(tmp_path / "run", config, trained[1], states, metrics)
    assert not any(tmp_path.iterdir())


def test_presets():
    assert purejaxgdpo.preset(ppo, "Pendulum-v1") == {"total_steps": 500_000, "num_envs": 64, "gamma": 0.98}
    assert purejaxgdpo.preset("gdpo-rollout", ROBOT) == {"decoupled": True}
    assert purejaxgdpo.preset(ROOT / "examples" / "pcgrad.py", ROBOT) == {"total_steps": 500_000}
    assert "groups" not in purejaxgdpo.preset("gdpo", ROBOT, weighting="fixed")
    assert len(purejaxgdpo.preset("gdpo", ROBOT, group_weights={"safety": 2})["groups"]) == 3


@pytest.mark.parametrize("name", algorithm_files.BUILT_IN)
def test_another_algorithms_config_is_refused(name):
    module = purejaxgdpo.algorithms.__dict__[algorithm_files.load(name).source.path.stem]

    @configs.pytree
    class Config(module.Config):
        bonus: float = 1.0

    with pytest.raises(InputError, match="would ignore bonus"):
        module.make_train(Config(), envs.make(ROBOT))


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (ROBOT, {"gamma": jnp.float32(1.5)}, "at most 1"),
        (ROBOT, {"reward_weights": {"collision": np.array(-1.0)}}, "is negative"),
        (ROBOT, {"reward_weights": {"Energy": 10}}, "reward_weights.Energy would have no effect"),
        (ROBOT, {"weighting": "fixed", "side_pull": 0.2}, "side_pull would have no effect"),
        (ROBOT, {"task": ("*",), "final_std": 0.3}, "final_std would have no effect"),
        (ROBOT, {"temperature": 2.0, "dual_rate": 1.0}, "temperature would .* dual_rate would"),
        (ROBOT, {"memory_size": 8}, "memory_size would have no effect"),
        ("CartPole-v1", {"initial_std": 0.5}, "the actions are discrete"),
    ],
)
def test_a_setting_takes_effect_or_is_refused(env, settings, message):
    with pytest.raises(InputError, match=message):
        gdpo.make_train(gdpo.Config(**settings), envs.make(env))


def test_a_whole_config_may_be_the_argument_of_a_jitted_function():
    env = envs.make(ROBOT)
    jax.eval_shape(lambda config: gdpo.make_train(config, env).updates, gdpo.Config())
    with pytest.raises(InputError, match="temperature would have no effect"):
        jax.eval_shape(lambda x: gdpo.make_train(gdpo.Config(temperature=x), env).updates, 1.0)


def test_a_traced_weight_of_a_side_term_is_refused_and_a_switch_is_not():
    env = envs.make(ROBOT)
    with pytest.raises(InputError, match="only 0 counts"):
        jax.eval_shape(lambda x: gdpo.make_train(gdpo.Config(reward_weights={"energy": x}), env), 1.0)
    effective = [
        {"reward_weights": {"energy": 0, "collision": 3}},
        {"schedules": {"reward_weights.energy": (0, 0, 2, 2)}},
        {"reward_weights": {"energy": 3}, "groups": {"task": ("co*", "progress"), "effort": ("energy", "smoothness")}},
    ]
    assert [gdpo.make_train(gdpo.Config(**x), env).updates for x in effective] == [244] * 3


def test_a_policys_environment_holds_no_tracer_if_it_is_first_asked_for_under_jit(finished, monkeypatch):
    built, usual = [], PointRobot.__init__

    def with_an_array(self, *arguments, **options):
        usual(self, *arguments, **options)
        built.append(jnp.ones(2))

    policy = purejaxgdpo.load_policy(finished)
    monkeypatch.setattr(PointRobot, "__init__", functools.wraps(usual)(with_an_array))
    jax.eval_shape(lambda key: policy.env.reset(key), KEYS[0])
    assert built and not any(isinstance(x, jax.core.Tracer) for x in built)
