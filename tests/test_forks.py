import inspect
import shutil

import pandas as pd
import pytest
from helpers import SMALL, assert_same_run, cli, summary, sweep

from purejaxgdpo.algorithms import a2c, gdpo, grpo, ppo, reinforce


@pytest.mark.parametrize(
    "algorithm",
    [gdpo, *(pytest.param(module, marks=pytest.mark.slow) for module in (ppo, a2c, reinforce, grpo))],
    ids=lambda module: module.PRESETS,
)
def test_a_copy_with_a_new_field_sweeps_and_resumes(algorithm, tmp_path):
    source = inspect.getsource(algorithm).replace("class Config:\n", "class Config:\n    bonus: float = 0.0  # Mine.\n")
    source = source.replace('"learning_rate": learning_rate', '"learning_rate": learning_rate, "mine": config.bonus')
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
    assert "from update 2" in cli("resume", broken).err
    assert_same_run(broken, folder)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def policy(", "def act(", "no function policy(config, env, state)"),
        ("key: Array, iteration: Array)", "key: Array)", "is called as update(config, env, state, key, iteration)"),
        ("@configs.pytree", "@configs.dataclasses.dataclass", "Config is no pytree"),
        ("class Config:\n", "class Config:\n    bonus = 0.1\n", "Config.bonus needs a type"),
        ("import optax", "import optax(", "SyntaxError"),
        ('"learning_rate": learning_rate', '"learning_rate": jnp.ones(3)', "'learning_rate' has the shape (3,)"),
        ("return state, episode_metrics", "return state._replace(observations=None), episode_metrics", "state's form"),
        ("    # 4. Weigh", "    oops\n    # 4. Weigh", "NameError"),
    ],
)
def test_a_file_that_breaks_the_contract_is_told_how(tmp_path, old, new, message):
    (tmp_path / "fork.py").write_text(inspect.getsource(gdpo).replace(old, new), "utf-8")
    result = cli("train", tmp_path / "fork.py", *SMALL[2:], "--out", tmp_path / "out")
    assert result.code == 2 and message in result.err and "fork.py" in result.err
    assert not (tmp_path / "out").exists()


def test_a_new_field_is_a_flag(tmp_path):
    source = inspect.getsource(gdpo).replace("class Config:\n", "class Config:\n    passes: int = 1  # My help.\n")
    (tmp_path / "fork.py").write_text(source, "utf-8")
    assert "My help." in cli("train", tmp_path / "fork.py", "--help").out
    assert cli("train", tmp_path / "fork.py", *SMALL[2:], "--passes", "2", "--out", tmp_path / "out").code == 0
    resolved = (tmp_path / "out" / "experiment.toml").read_text("utf-8")
    assert "passes = 2" in resolved and "safety" in resolved  # The copy keeps gdpo's presets.
