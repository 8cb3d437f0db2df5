import inspect
import shutil

import pandas as pd
import pytest
from helpers import SMALL, assert_same_run, cli, summary, sweep

from purejaxgdpo import InputError
from purejaxgdpo.algorithms import a2c, gdpo, grpo, ppo, reinforce
from purejaxgdpo.core import optimizers
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import algorithm_files, plan
from purejaxgdpo.runner.training import audit, program


@pytest.mark.parametrize(
    "algorithm",
    [gdpo, *(pytest.param(module, marks=pytest.mark.slow) for module in (ppo, a2c, reinforce, grpo))],
    ids=lambda module: module.PRESETS,
)
def test_a_copy_with_a_new_field_sweeps_and_resumes(algorithm, tmp_path):
    source = inspect.getsource(algorithm).replace("class Config:\n", "class Config:\n    bonus: float = 0.0  # Mine.\n")
    source = source.replace('"learning_rate": rate', '"learning_rate": rate, "mine": config.bonus')
    (tmp_path / "my fork.py").write_text(source, "utf-8-sig", newline="\r\n")
    rollout = "rollout_steps = 8" if algorithm in (ppo, gdpo, a2c) else ""
    folder, _ = sweep(
        tmp_path,
        f'algorithm = "my fork.py"\nenv = "task/verifier"\ncheckpoint_seconds = 0\npreset = false\n'
        f"[config]\ntotal_steps = 192\nnum_envs = 8\nhidden_sizes = []\n{rollout}\n[grid]\nbonus = [1, 2]",
    )
    assert summary(folder)["compilations"] == 1
    assert pd.read_csv(folder / "metrics.csv").groupby("run")["mine"].mean().tolist() == [1, 2]

    (tmp_path / "my fork.py").write_text("raise SystemExit")  # Later edits don't reach the run.
    broken = shutil.copytree(folder, tmp_path / "broken")
    shutil.rmtree(broken / "checkpoints" / "wave-0" / "update-3")
    resumed = cli("resume", broken)
    assert "from update 2" in resumed.err and "my fork.py has changed" in resumed.err
    assert_same_run(broken, folder)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def policy(", "def act(", "no function policy(config, env, state)"),
        ("key: Array, iteration: Array)", "key: Array)", "is called as update(config, env, state, key, iteration)"),
        ("@configs.pytree", "@configs.dataclasses.dataclass", "Config is no pytree"),
        ("class Config:\n", "class Config:\n    bonus = 0.1\n", "Config.bonus needs a type"),
        ("import jax\n", "import jax(\n", "SyntaxError"),
        ('"side_pull": side_pull', '"side_pull": jnp.ones(3)', "'side_pull' has the shape (3,)"),
        ("replace(observation_stats=observation_stats)", "replace(observation_stats=None)", "state's form"),
        ("    clock = budget", "    oops\n    clock = budget", "NameError"),
        ("def check(config: Config, env: Env,", "def check(", "is called as check(config, env)"),
        ("    total_steps: Steps", "    budget: Steps", "no field total_steps"),
        ("rollout_steps", "horizon", "no field rollout_steps"),
    ],
)
def test_a_file_that_breaks_the_contract_is_told_how(tmp_path, old, new, message):
    (tmp_path / "fork.py").write_text(inspect.getsource(gdpo).replace(old, new), "utf-8")
    flags = [flag.replace(old, new) for flag in SMALL[2:]]
    result = cli("train", tmp_path / "fork.py", *flags, "--out", tmp_path / "out")
    assert result.code == 2 and message in result.err and "fork.py" in result.err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_new_field_is_a_flag(tmp_path):
    source = inspect.getsource(gdpo).replace("class Config:\n", "class Config:\n    passes: int = 1  # My help.\n")
    (tmp_path / "fork.py").write_text(source, "utf-8")
    assert "My help." in cli("train", tmp_path / "fork.py", "--help").out
    flags = "--passes", "2", "--weighting", "fixed", "--group-weights", "task=1", "--out", tmp_path / "out"
    assert cli("train", tmp_path / "fork.py", *SMALL[2:], *flags).code == 0
    resolved = (tmp_path / "out" / "experiment.toml").read_text("utf-8")
    assert "passes = 2" in resolved and "safety" in resolved  # The copy keeps gdpo's presets.


def audited(tmp_path, source, **config):
    (tmp_path / "fork.py").write_text(source, "utf-8")
    table = {"algorithm": "fork.py", "env": "task/verifier", "config": {"num_envs": 16, **config}}
    made = plan.make(experiment.from_table(table, tmp_path))
    return made.algorithm, made.runs[0], program.state_template(made.algorithm, made.runs[0])


@pytest.mark.parametrize("algorithm", [gdpo, ppo, a2c, reinforce, grpo], ids=lambda module: module.PRESETS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_sound_file_passes_the_audit_and_one_without_devices_mean_does_not(tmp_path, algorithm):
    source = inspect.getsource(algorithm)
    audit.check_steps(*audited(tmp_path, source))
    assert audit.split_problem(*audited(tmp_path, source), 2) is None
    assert "actor/params" in audit.split_problem(*audited(tmp_path, without_devices_mean(source)), 2)


def without_devices_mean(source):
    own_step = inspect.getsource(optimizers.step).replace("def step", "def own_step").replace("devices.mean(", "(")
    imports = (
        "import optax\nfrom jax.flatten_util import ravel_pytree\n"
        "from purejaxgdpo.core.optimizers import ArrayLike, Learner, Loss, PyTree, Sequence, _adam\n"
    )
    return f"{source.replace('optimizers.step', 'own_step')}\n{imports}{own_step}"


def test_a_statistic_of_one_device_and_a_second_rollout_are_noticed(tmp_path):
    source = inspect.getsource(gdpo)
    local = source.replace("moments.observe(state.obs", "(lambda old, x, *_: old._replace(mean=x[0, 0]))(state.obs")
    assert "observation_stats/mean" in audit.split_problem(*audited(tmp_path, local, normalize_observations=True), 2)
    rollout = "roll_out(config, env, make_networks(config, env, make_groups(config, env)), state, key)"
    twice = source.replace("    clock = budget", f"    state = {rollout}[0]\n    clock = budget")
    with pytest.warns(UserWarning, match="takes 512 environment steps, but is counted as 256"):
        audit.check_steps(*audited(tmp_path, twice))


@pytest.mark.slow
def test_a_fork_that_would_drift_apart_stays_on_one_device_and_says_so(tmp_path):
    (tmp_path / "fork.py").write_text(without_devices_mean(inspect.getsource(ppo)), "utf-8")
    wide = [
        "train",
        tmp_path / "fork.py",
        *SMALL[2:],
        "--seeds=1",
        "--num-envs=1024",
        "--rollout-steps=1",
        "--total-steps=2048",
    ]
    refused = cli(*wide, "--devices-per-run", "2", "--out", tmp_path / "asked")
    assert refused.code == 2 and "devices.mean" in refused.err
    result = cli(*wide, "--out", tmp_path / "unasked")
    assert result.code == 0 and "devices.mean" in result.err and "split over" not in result.err


def test_every_missing_part_is_named_at_once(tmp_path):
    (tmp_path / "empty.py").write_text("")
    with pytest.raises(
        InputError, match=r"no function init\(.*no function update\(.*no function policy\(.*no dataclass"
    ):
        algorithm_files.load(str(tmp_path / "empty.py"))


def test_a_new_weighting_is_one_more_branch(tmp_path):
    fixed = '    if config.weighting == "fixed":\n'
    fading = '    if config.weighting == "fading":\n        return state, priorities * (1 - clock.planned)\n'
    source = (
        inspect.getsource(gdpo).replace('Literal["auto",', 'Literal["auto", "fading",').replace(fixed, fading + fixed)
    )
    (tmp_path / "fork.py").write_text(source, "utf-8")
    flags = "--weighting", "fading", "--warmup-steps", "0", "--out", tmp_path / "out"
    assert cli("train", tmp_path / "fork.py", *SMALL[2:], *flags).code == 0
    weights = pd.read_csv(tmp_path / "out" / "metrics.csv").query("run == 0")["groups/progress/weight"]
    assert weights.tolist() == pytest.approx([1 - n / 12 for n in range(12)])
