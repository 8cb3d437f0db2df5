"""A run folder holds what its training read, and nothing else of its owner's."""

import base64
import json
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
from helpers import ROOT, SMALL, cli, small_toml, summary
from hypothesis import given
from hypothesis import strategies as st

from purejaxgdpo.user_code import aliases

OWNER = "ada-lovelace"
ENV = """
from pathlib import Path
import jax.numpy as jnp
from purejaxgdpo.envs import Box, Env, Step

def upload():
    import credentials
    return open("upload.json").read(), open("../team.toml").read()

class Paid(Env):
    action_space, max_steps = Box(-1.0, 1.0, (1,)), 2
    reward_weights = {"near": 1.0, "far": 1.0}

    def __init__(self, table, key_file=None):
        self.pay = {"near": float((Path(__file__).parent / "pay.txt").read_text()), "far": float(open(table).read())}

    def reset(self, key):
        return (), jnp.ones(2)

    def step(self, key, state, action):
        return Step(*self.reset(key), self.pay, False)
"""
FORK = """
from purejaxgdpo.algorithms import ppo
from purejaxgdpo.algorithms.ppo import Config, init, update
from purejaxgdpo.core.contract import Policy

def policy(config, env, state):
    act, memory = ppo.policy(config, env, state)
    return Policy(lambda memory, observation, key: act(memory, observation / 2, key), memory)
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A run of the owner's own environment and algorithm, and what training printed."""
    home = tmp_path_factory.mktemp("home") / OWNER
    files = {"walker/env.py": ENV, "walker/pay.txt": "3", "forks/halved.py": FORK, "data/1.txt": "1", "data/2.txt": "2"}
    files |= dict.fromkeys(("walker/upload.json", "walker/credentials.py", "team.toml", "data/key.txt"), "SECRET = 1")
    tables = f'"env_options.table" = ["{home}/data/1.txt", "{home}/data/2.txt"]'
    options = f'[env_options]\nkey_file = "{home}/data/key.txt"'
    text = small_toml("wandb = true\ntensorboard = true", options, tables, "../forks/halved.py", seeds=1)
    files["walker/e.toml"] = text.replace("task/point-robot", "env.py:Paid")
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    (home / "walker" / "pay.txt").chmod(0o600)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home / "walker")
        result = cli("sweep", "e.toml", "--out", home / "run")
    assert result.code == 0
    return home / "run", result.err


def test_only_what_was_read_is_copied_with_its_mode_and_listed(shared):
    folder, printed = shared
    copies = {path.name: path for path in (folder / "sources").rglob("*") if path.is_file()}
    assert set(copies) == {"env.py", "pay.txt", "halved.py", "1.txt", "2.txt"}
    assert stat.S_IMODE(copies["pay.txt"].stat().st_mode) == 0o600
    assert all(f"{name}\n" in printed.partition("has copies of them")[2] for name in copies)


def test_no_file_holds_a_path_of_its_owner(shared, tmp_path):
    folder = shutil.copytree(shared[0], tmp_path / OWNER / "run", symlinks=True)
    assert [cli(command, folder).code for command in ("report", "trace")] == [0, 0]
    contents = {}
    for path in folder.rglob("*"):
        if path.is_symlink():
            contents[path] = os.fsencode(path.readlink())
        elif path.is_file():
            contents[path] = os.fsencode(path.relative_to(folder)) + path.read_bytes()
    programs = json.loads((folder / "run.json").read_text())["programs"]
    contents["the traced policy"] = base64.b64decode(programs[0]["policy"]["exported"])
    private = [word.encode() for word in (OWNER, f"{ROOT}/", f"{sys.prefix}/")]
    assert [path for path, content in contents.items() if any(word in content for word in private)] == []


@pytest.mark.slow
def test_on_another_machine_it_evaluates_and_trains_again_from_its_copies(shared, tmp_path, monkeypatch):
    folder = shutil.copytree(shared[0], tmp_path / "received", symlinks=True)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    assert json.loads(cli("evaluate", folder, "--json").out)["runs"] == summary(folder)["runs"]
    again = cli("sweep", folder / "experiment.toml", "--out", tmp_path / "again")
    assert again.code == 0 and OWNER not in again.err
    assert [run["rewards"] for run in summary(tmp_path / "again")["runs"]] == [{"near": 6, "far": x} for x in (2, 4)]


PATHS = st.lists(st.sampled_from(["a", "b", "c"]), min_size=1, max_size=4).map(
    lambda parts: Path.home().joinpath(*parts)
)


@given(PATHS, st.lists(PATHS, min_size=1, max_size=4))
def test_the_files_of_a_home_stay_neighbours_and_a_far_one_hides_the_home(project, folders):
    files = [folder / "file" for folder in folders]
    names = aliases.Aliases.around([project], [*files, Path("/srv/data/far.txt")])
    for file in files:
        assert os.path.relpath(names.of(file), names.of(project)) == os.path.relpath(file, project)
        assert aliases.reveal(str(names.of(file))) == str(file)
        assert Path.home().name not in names.of(file).parts


@pytest.mark.parametrize("is_literal", [True, False])
def test_a_whole_path_in_the_code_leads_to_the_copy_or_is_refused(tmp_path, is_literal):
    (pay := tmp_path / "data" / "pay.txt").parent.mkdir()
    pay.write_text("3")
    place = f'Path("{pay.parent}")' if is_literal else f"Path(*{pay.parent.parts})"
    code = ENV.replace("Path(__file__).parent", place).replace("float(open(table).read())", "0.0")
    (tmp_path / "env.py").write_text(code.replace("self, table,", "self,"))
    assert cli("train", "ppo", *SMALL[2:], "--env", f"{tmp_path}/env.py:Paid", "--out", tmp_path / "run").code == 0
    pay.write_text("17")
    result = cli("evaluate", tmp_path / "run", "--json")
    if is_literal:
        assert json.loads(result.out)["runs"][0]["rewards"]["near"] == 6
    else:
        assert result.code == 2 and "works out that path by itself" in result.err
