"""MuJoCo Warp, on a CPU. Its first build takes a minute or two, so all that steps it is slow."""

import json
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import ROOT, assert_same_run, cli, outcome, play, replay, spawn, summary

from purejaxgdpo import InputError, envs
from purejaxgdpo.envs.adapters import playground_adapter
from purejaxgdpo.envs.backends import warp
from purejaxgdpo.envs.options import Options
from purejaxgdpo.envs.rollout import batch
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import plan
from purejaxgdpo.runner.training import memory

ROBOTS = ROOT / "tests" / "warp_robots.py"
TINY = [
    "--num-envs=4",
    "--rollout-steps=4",
    "--minibatches=2",
    "--total-steps=64",
    "--hidden-sizes=8",
    "--eval-episodes=2",
]


def played(env, runs, num_envs):
    def run(key):
        actions = jax.random.uniform(key, (6, num_envs, *env.action_space.shape), minval=-1)
        return replay(env, batch.start(env, key, num_envs), actions, key)[1]

    return jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), runs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (f"{ROBOTS}:Ball", {"randomize": {"mass": [0.5, 2.0]}}),
        (f"{ROBOTS}:HiddenBall", {"action_repeat": 2, "action_delay": 1, "history": 2}),
        (f"{ROBOTS}:OwnBall", {}),
        ("playground/CartpoleBalance", {}),
    ],
    ids=["randomised", "conditions", "own protocol", "playground"],
)
def test_runs_of_many_environments_step_as_on_jax(name, options):
    on_warp, on_jax = (envs.make(name, impl=x, max_steps=4, kernel=False, **options) for x in ("warp", "jax"))
    assert on_warp.reward_weights == pytest.approx(on_jax.reward_weights)
    ours, theirs = played(on_warp, 3, 20), played(on_jax, 3, 20)
    assert ours.done.sum() > 60 and ours.valid.all()
    assert not ours.readings[..., 0, on_warp.metric_names.index(warp.OVERFLOW)].any()
    for part in ("observation", "next_observation", "rewards"):
        np.testing.assert_allclose(getattr(ours, part), getattr(theirs, part), rtol=2e-3, atol=2e-3)


@pytest.mark.slow
def test_a_grid_with_seeds_and_randomisation_resumes_exactly_and_evaluates(tmp_path):
    (tmp_path / "e.toml").write_text(
        f'algorithm = "gdpo"\nenv = "{ROBOTS}:Ball"\nseeds = 3\neval_episodes = 2\ncheckpoint_seconds = 0\n'
        "env_options = { max_steps = 5, randomize = { mass = [0.5, 2.0] } }\ngrid.gamma = [0.9, 0.99]\n"
        "config = { num_envs = 4, rollout_steps = 4, minibatches = 2, total_steps = 64, hidden_sizes = [8] }\n"
    )
    whole = tmp_path / "whole"
    result = cli("sweep", tmp_path / "e.toml", "--out", whole)
    assert result.code == 0 and "overflowed" not in result.err and summary(whole)["compilations"] == 1
    assert json.loads((whole / "run.json").read_text())["programs"][0]["warp"]
    cut = shutil.copytree(whole, tmp_path / "cut")
    shutil.rmtree(cut / "checkpoints" / "wave-0" / "update-4")
    assert "from update 3" in cli("resume", cut).err
    assert_same_run(cut, whole)
    assert json.loads(outcome(spawn("evaluate", whole, "--json")).out)["runs"] == summary(whole)["runs"]


@pytest.mark.slow
def test_go1_trains_with_its_randomiser_and_warp_prints_nothing(tmp_path):
    words = [
        "--env",
        "playground/Go1JoystickFlatTerrain",
        "--env-options",
        "impl=warp",
        "randomize=true",
        "max_steps=5",
    ]
    result = outcome(spawn("train", "gdpo", *words, *TINY, "--seeds", "2", "--out", tmp_path))
    assert result.code == 0 and "overflowed" not in result.err and "iterations" not in result.out
    assert [run["status"] for run in summary(tmp_path)["runs"]] == ["finished"] * 2


@pytest.mark.slow
def test_an_overflow_stops_the_run(tmp_path):
    words = ["--env", f"{ROBOTS}:Ball", "--env-options", "njmax=1", "max_steps=5"]
    result = cli("train", "ppo", *words, *TINY, "--out", tmp_path)
    assert result.code == 2 and "overflowed" in result.err and not (tmp_path / "summary.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"), [("ReacherEasy", {}), ("Go1JoystickRoughTerrain", {}), ("ReacherEasy", {"njmax": 0})]
)
def test_playgrounds_tasks_do_not_overflow_unless_the_user_sets_too_few_rows(name, options):
    env = envs.make(f"playground/{name}", impl="warp", **options)
    steps = play(env, 60, num_envs=8, actions=np.ones((60, 8, env.action_space.size), np.float32))
    assert steps.valid.all() and steps.readings[..., 0, env.metric_names.index(warp.OVERFLOW)].any() == bool(options)


@pytest.mark.slow
def test_doctor_can_try_it():
    assert "agrees with MuJoCo's own engine" in outcome(spawn("doctor", "--warp")).out


def test_it_runs_only_if_asked_for_and_a_stored_run_keeps_its_own(monkeypatch):
    choices = [Options(), Options({"impl": "JAX"}), Options(stored={"warp": False}), Options(stored={"warp": True})]
    assert list(map(playground_adapter._impl, choices)) == ["jax", "jax", "jax", "warp"]
    monkeypatch.setattr(warp, "has_a_gpu", lambda: True)
    assert list(map(playground_adapter._impl, choices)) == ["jax", "jax", "jax", "warp"]


def test_without_it_the_extra_is_named_and_a_stored_run_falls_back(monkeypatch):
    monkeypatch.setattr(warp, "is_installed", lambda: False)
    assert playground_adapter._impl(Options(stored={"warp": True})) == "jax"
    with pytest.raises(InputError, match=r"\[warp\]"):
        envs.make("playground/CartpoleBalance", impl="warp")


@pytest.mark.parametrize(
    ("cards", "compiled_for", "chosen"), [([90], [75, 90], True), ([70], [75], False), ([], [], False)]
)
def test_warp_itself_is_asked_whether_it_can_use_the_cards(monkeypatch, cards, compiled_for, chosen):
    import warp as library

    monkeypatch.setattr(
        jax, "local_devices", lambda: [SimpleNamespace(client=SimpleNamespace(platform_version="cuda"))]
    )
    monkeypatch.setattr(library, "get_cuda_devices", lambda: [SimpleNamespace(arch=arch) for arch in cards])
    monkeypatch.setattr(library, "get_cuda_supported_archs", lambda: compiled_for)
    assert warp.has_a_gpu() == chosen


@pytest.mark.slow
def test_warps_own_memory_bounds_a_wave(monkeypatch, tmp_path):
    table = {"algorithm": "ppo", "env": f"{ROBOTS}:Ball", "config": {"num_envs": 1024}}
    (run,) = plan.make(experiment.from_table(table, tmp_path)).runs
    assert memory.most_runs_for_warp(run, 1) is None
    sizes = []
    for free in (10**6, 10**10):
        monkeypatch.setattr(warp, "free_memory", lambda free=free: free)
        sizes.append(memory.most_runs_for_warp(run, 1) // jax.device_count())
    assert sizes[0] == 1 and 10 < sizes[1] < 1000
