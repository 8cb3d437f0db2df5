"""What is decided for a GPU or a TPU, as far as a CPU can show it."""

import json
import os
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import SMALL, cli, outcome, saved_arrays, spawn, summary

import purejaxgdpo
from purejaxgdpo import envs
from purejaxgdpo.algorithms import ppo
from purejaxgdpo.core.networks import layers
from purejaxgdpo.envs import registry
from purejaxgdpo.runner import doctor, experiment
from purejaxgdpo.runner.experiment import plan, presets
from purejaxgdpo.runner.training import hosts, memory, placement


@pytest.fixture
def on_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def planned(tmp_path, env="brax/hopper", **config):
    return plan.make(experiment.from_table({"algorithm": "gdpo", "env": env, "config": config}, tmp_path))


@pytest.mark.parametrize("algorithm", ["ppo", "gdpo", "gdpo-front"])
def test_each_robot_has_a_larger_size_for_an_accelerator_with_updates_enough(algorithm):
    usual = {"total_steps": ppo.Config().total_steps, "num_envs": ppo.Config().num_envs}
    for name in [*registry.names("brax", "playground"), *(x for x in registry.names("task") if "velocity" in x)]:
        small, large = (usual | presets.preset(algorithm, name, size=size) for size in ("cpu", "accelerator"))
        assert small["num_envs"] <= min(1024, large["num_envs"]) and small["total_steps"] <= 20e6, name
        assert large["total_steps"] >= 50 * large["num_envs"] * large["rollout_steps"] and large != small, name


def test_an_accelerator_takes_its_size_unless_the_users_budget_is_too_small(tmp_path, on_gpu):
    large, small = planned(tmp_path), planned(tmp_path, total_steps=200_000)
    assert (large.experiment.preset_size, large.runs[0].config.num_envs) == ("accelerator", 4096)
    assert (small.experiment.preset_size, small.runs[0].config.num_envs) == ("cpu", 128)
    assert large.runs[0].config.matmul_precision == "highest"  # From Python, a lower one would reach the physics too.
    assert planned(tmp_path, num_envs=2048).runs[0].updates > 1000


@pytest.mark.slow
def test_a_run_records_its_size_and_resumes_with_it_on_a_cpu(tmp_path):
    words = ["train", "ppo", "--env", "brax/inverted_pendulum", "--preset-size", "accelerator", "--total-steps", "1e5"]
    assert cli(*words, "--checkpoint-seconds", "0", "--out", tmp_path).code == 0
    assert json.loads((tmp_path / "run.json").read_text())["preset_size"] == "accelerator"
    shutil.rmtree(tmp_path / "checkpoints" / "wave-0" / "update-3")
    assert "from update 2" in cli("resume", tmp_path).err and saved_arrays(tmp_path)["envs/limit"].shape == (1, 2048)


@pytest.mark.slow
def test_a_budget_of_a_few_updates_gets_a_warning(tmp_path):
    assert "leaves only 11 updates" in cli(*SMALL, "--out", tmp_path / "few").err
    assert "leaves only" not in cli(*SMALL, "--total-steps", "2560", "--out", tmp_path / "more").err


@pytest.mark.cpu
def test_an_accelerator_is_not_given_fewer_than_thousands_of_environments_unasked(tmp_path, monkeypatch):
    runs = [planned(tmp_path, "task/point-robot", num_envs=n, total_steps=1e7).runs[0] for n in (4096, 8192)]
    assert [placement.choose_split(run, 1, None) for run in runs] == [4, 4]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert [placement.choose_split(run, 1, None) for run in runs] == [1, 2]


def lowered_for(platform, function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def test_only_a_cpu_initialises_its_seeds_one_by_one():
    draw, keys = jax.vmap(lambda key: layers.orthogonal(1.0)(key, (7, 5))), jax.random.split(jax.random.key(0), 11)
    factorised = {
        x: re.search(r"@\w*(geqrf|Qr)\w*\(.*?\(tensor<(\w+)>", lowered_for(x, draw, keys)) for x in ("cpu", "tpu")
    }
    assert {x: found[2] for x, found in factorised.items()} == {"cpu": "7x5xf32", "tpu": "11x7x5xf32"}


class Spinner(envs.Env):
    """Its physics is one product, of a size that no layer has."""

    def __init__(self):
        self.reward_weights, self.action_space, self.max_steps = {"pay": 1.0}, envs.Discrete(2), 10

    def reset(self, key):
        return jax.random.normal(key, (13, 13)), 0.0

    def step(self, key, state, action):
        return envs.Step(state @ state, state[0, 0], {"pay": 1.0}, False)


@pytest.mark.parametrize(("networks", "physics"), [("default", "highest"), ("highest", "high"), ("high", None)])
def test_networks_and_physics_each_have_their_precision(networks, physics):
    env = envs.make(f"{__file__}:Spinner", kernel=False, physics_precision=physics, action_repeat=2)
    config = ppo.Config(total_steps=512, num_envs=8, hidden_sizes=(9,), matmul_precision=networks)
    products = re.findall(r"dot_general.*", lowered_for("cuda", ppo.make_train(config, env), jax.random.key(0)))

    def precisions(shape):
        return {re.search(r"precision = \[(\w+)", x)[1].lower() for x in products if shape in x}

    assert (precisions("13x13"), precisions("x9x")) == ({physics or networks}, {networks})


@pytest.mark.slow
def test_the_package_trains_without_llvmlite(tmp_path):
    program = "import sys; sys.modules['llvmlite'] = None; from purejaxgdpo.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, *SMALL, "--out", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0 and "llvmlite is not installed" in done.stderr
    assert summary(tmp_path)["runs"][0]["status"] == "finished"
    assert json.loads((tmp_path / "run.json").read_text())["kernel"] is False


@pytest.mark.slow
def test_doctor_finds_this_machine_well():
    result = outcome(spawn("doctor"))
    assert result.code == 0 and result.out.endswith("All is well.\n")
    assert all(x in result.out for x in (f"jax {jax.__version__}", "4 × cpu", "kernel: can be used", "training on cpu"))


def test_doctor_names_the_fix_for_a_gpu_with_no_plugin(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: a stand-in'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(doctor.metadata, "distributions", list)
    finding = next(x for x in doctor.findings() if x.subject == "GPU")
    assert not finding.is_well and 'pip install "jax[cuda12]' in finding.text


@pytest.mark.slow
def test_doctor_fails_when_a_device_trains_otherwise_than_the_cpu(monkeypatch):
    make = envs.make
    monkeypatch.setattr(
        envs, "make", lambda name, kernel: make(name, kernel=kernel, action_repeat=1 + (kernel is None))
    )
    monkeypatch.setattr("purejaxgdpo.runner.training.hosts.configure", lambda: None)
    result = cli("doctor")
    assert result.code == 1 and "PROBLEM training on cpu: The first updates differ" in result.out


@pytest.mark.parametrize(
    ("line", "limits"),
    [
        ("0::/slurm/job_7/step_0", {"memory.max": "max", "slurm/job_7/memory.max": "1000"}),
        ("4:cpu,memory:/slurm/job_7", {"memory/slurm/job_7/memory.limit_in_bytes": "1000"}),
        ("0::/", {"memory.max": "1000"}),
    ],
)
@pytest.mark.cpu
def test_the_memory_limit_of_a_job_or_a_container_is_seen(tmp_path, monkeypatch, line, limits):
    for name, text in {"own": f"3:pids:/other\n{line}", **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.available() == 700


def test_a_choice_of_platform_keeps_the_cpu_that_doctor_compares_with(monkeypatch):
    changes = {}
    monkeypatch.setattr(type(jax.config), "values", property(lambda _: {"jax_platforms": "cuda"}))
    monkeypatch.setattr(jax.config, "update", changes.__setitem__)
    hosts.configure()
    assert changes["jax_platforms"] == "cuda,cpu"


def test_a_loaded_policy_acts_in_full_precision_as_its_export_does(tmp_path):
    assert cli(*SMALL, "--seeds", "1", "--matmul-precision", "default", "--out", tmp_path).code == 0
    policy = purejaxgdpo.load_policy(tmp_path)
    program = jax.jit(policy).trace(np.zeros(policy.interface.observation_size)).lower(lowering_platforms=("cuda",))
    products = [line for line in program.as_text().splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
