"""What would otherwise surprise a user is said, and said truly."""

import errno
import io
import os
import shlex
import shutil
import subprocess

import pytest
from helpers import SMALL, cli

from purejaxgdpo import envs
from purejaxgdpo.cli import results
from purejaxgdpo.kernels import machine


def test_a_run_past_its_memory_and_endless_episodes_are_named_before_training(tmp_path):
    more = ["--max-memory-gb=1e-6", "--seeds=1", "--env", "gymnax/CartPole-v1", "--env-options", "max_steps=1e6"]
    before = cli(*SMALL, *more, "--out", tmp_path).err.partition("Compiling")[0]
    assert "more than max_memory_gb" in before and "may last 1_000_000 steps" in before


def test_a_gap_in_the_metrics_is_named(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints" / "wave-0" / "update-12")
    lines = (folder / "metrics.csv").read_text().splitlines(keepends=True)
    (folder / "metrics.csv").write_text("".join(lines[: 1 + 3 * 4]))
    assert f"lacks {3 * (11 - 4)} rows" in cli("resume", folder).err


def test_a_printed_command_can_be_pasted(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "Ada's run $1")
    command = cli(*SMALL, "--out", folder).err.split("`")[1]
    assert shlex.split(command) == ["purejaxgdpo", "resume", str(folder)]


@pytest.mark.parametrize(("number", "is_full"), [(errno.ENOSPC, True), (errno.ENAMETOOLONG, False)])
def test_only_a_full_disk_is_called_full(finished, monkeypatch, number, is_full):
    def fail(_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(results.Export, "__call__", fail)
    assert ("disk is full" in cli("export", finished).err) == is_full


def test_a_second_export_says_that_it_replaces_the_first(finished, tmp_path):
    assert ["in place of" in cli("export", finished, "--out", tmp_path).out for _ in range(2)] == [False, True]


def test_a_containers_quota_bounds_the_cores(monkeypatch):
    quota, exists, opened = "/sys/fs/cgroup/cpu.max", os.path.exists, open
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota or exists(path))
    monkeypatch.setattr("builtins.open", lambda x, *a, **k: io.StringIO("50 100") if x == quota else opened(x, *a, **k))
    assert machine.cores() == 1


@pytest.mark.slow
def test_a_menagerie_at_another_commit_than_playgrounds_is_named(tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    subprocess.run([*git, "commit", "--quiet", "--allow-empty", "--message", "empty"], check=True)
    with pytest.warns(UserWarning, match="is at commit [0-9a-f]{40}, and Playground was made for"):
        envs.make("playground/CartpoleBalance", menagerie=str(tmp_path))
