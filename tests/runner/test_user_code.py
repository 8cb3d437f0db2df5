"""A run keeps the user's code, and each project keeps its own modules."""

import json
import os
import shutil
import sys

import jax
import numpy as np
import pytest
from helpers import SMALL, cli, summary

import purejaxgdpo
from purejaxgdpo import envs

ENV = """
import importlib, sys
from pathlib import Path
import jax.numpy as jnp, mujoco, numpy as np
from purejaxgdpo.envs import Box, Env, Step
sys.path.insert(0, str(Path(__file__).parent.parent / "lib"))
import common, far.away

HERE = Path(__file__).parent

class Paid(Env):
    action_space, max_steps = Box(-np.inf, 1.0, (1,)), 1
    reward_weights = dict.fromkeys(["helper", "package", "late", "model", "data", "option", "bonus"], 1.0)

    def __init__(self, table=None, bonus=0.5, mode="a", robot="robot"):
        self.mass = mujoco.MjModel.from_xml_path(str(HERE / "assets" / f"{robot}.xml")).body_mass[1]
        self.data = float(np.loadtxt(f"{robot}.txt")) if Path(f"{robot}.txt").exists() else 0.0
        self.option = float(Path(table).read_text()) if table else 0.0
        self.bonus = 0.0 if mode is None else len(mode)
        self.package = importlib.import_module("far.away").PAY

    def reset(self, key):
        return (), {"state": jnp.ones(2), "privileged_state": jnp.ones(3)}

    def step(self, key, state, action):
        import late
        paid = [common.PAY, self.package, late.PAY, self.mass, self.data, self.option, self.bonus]
        return Step(*self.reset(key), dict(zip(self.terms, paid)), False)

    def draw(self, axis, state):
        import drawing
"""


def project(root, pay):
    files = {
        "src/env.py": ENV,
        "src/common.py": f"PAY = {pay}",
        "src/late.py": "from common import PAY",
        "src/drawing.py": "",
        "src/unrelated.py": "",
        "src/.secret": "",
        "src/assets/robot.xml": '<mujoco><include file="parts/body.xml"/></mujoco>',
        "src/assets/parts/body.xml": f'<m><worldbody><body><geom size="1" mass="{pay}"/></body></worldbody></m>',
        "lib/far/__init__.py": "",
        "lib/far/away.py": "from .further import PAY",
        "lib/far/further.py": f"PAY = {pay}",
        "robot.txt": str(pay),
        "table.csv": str(pay),
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return f"{root}/src/env.py:Paid"


def paid(env):
    return list(env.step(jax.random.key(0), (), None).rewards.values())[:4]


@pytest.mark.slow
def test_two_projects_keep_their_own_helpers_and_an_edit_is_seen(tmp_path):
    path = list(sys.path)
    one, two = (envs.make(project(tmp_path / name, pay)) for name, pay in (("one", 1), ("two", 2)))
    assert (paid(one), paid(two)) == ([1] * 4, [2] * 4)
    assert paid(envs.make(project(tmp_path / "one", 30))) == [30] * 4 and paid(one) == [1] * 4
    assert sys.path == path and not {"common", "late", "far"} & set(sys.modules)


@pytest.fixture
def trained(tmp_path, monkeypatch):
    name = project(tmp_path / "project", 3)
    monkeypatch.chdir(tmp_path / "project")
    options = ["--env-options", f"table={tmp_path}/project/table.csv", "mode=null"]
    assert cli(*SMALL, "--env", name, *options, "--checkpoint-seconds=0", "--out", tmp_path / "run").code == 0
    os.chdir(tmp_path)
    assert list(summary(tmp_path / "run")["runs"][0]["rewards"].values()) == [3] * 6 + [0]
    return tmp_path / "run"


def test_a_run_is_what_it_was_after_its_project_is_edited_and_after_it_is_gone(trained, tmp_path):
    project(tmp_path / "project", 17)
    result = cli("evaluate", trained, "--json")
    assert json.loads(result.out)["runs"] == summary(trained)["runs"]
    assert all(f"{name} has changed" in result.err for name in ("common.py", "body.xml", "further.py", "table.csv"))
    assert "env.py has changed" not in result.err

    shutil.rmtree(tmp_path / "project")
    moved, before = trained.rename(tmp_path / "elsewhere"), summary(trained.with_name("elsewhere"))["runs"]
    shutil.rmtree(moved / "checkpoints" / "wave-0" / "update-12")
    assert cli("resume", moved).code == 0 and summary(moved)["runs"] == before
    assert cli("render", moved).code == 0
    copied = {path.name for path in (moved / "sources").rglob("*")}
    assert not copied & {"unrelated.py", ".secret", "__pycache__"}


def test_a_policy_needs_neither_its_environment_nor_its_checkpoints(trained, tmp_path):
    observation = {"state": np.array([0.5, 2.0])}
    expected = purejaxgdpo.load_policy(trained, 1)(observation)
    assert paid(purejaxgdpo.load_policy(trained).env) == [3] * 4
    for gone in (tmp_path / "project", trained / "sources", trained / "checkpoints"):
        shutil.rmtree(gone)
    np.testing.assert_array_equal(purejaxgdpo.load_policy(trained, 1)(observation), expected)
    assert expected != 0 and cli("export", trained).code == 0
    with np.load(trained / "policies" / "wave-0" / "update-12" / "arrays.npz") as arrays:
        assert "actor.params.log_std" in arrays and not any(name.startswith("envs") for name in arrays)
    result = cli("evaluate", trained)
    assert result.code == 2 and "env.py" in result.err


def test_a_package_on_the_path_may_load_its_compiled_half_under_its_own_name(tmp_path, monkeypatch):
    (half := tmp_path / "lib" / "vision" / "compiled").mkdir(parents=True)
    (half / "vision.py").write_text("STEPS = 17\n")
    (half.parent / "__init__.py").write_text(
        "import importlib, sys\n"
        "me = sys.modules.pop('vision')\n"
        "sys.path.insert(0, __path__[0] + '/compiled')\n"
        "STEPS = importlib.import_module('vision').STEPS\n"
        "sys.path.pop(0)\n"
        "sys.modules['vision'] = me\n"
    )
    (tmp_path / "env.py").write_text(
        "import vision\nfrom purejaxgdpo import envs\n"
        "def make(): return envs.make('point-robot', max_steps=vision.STEPS)\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "lib")
    assert envs.make(f"{tmp_path}/env.py:make").max_steps == 17
