import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, cli, summary
from PIL import Image


def follow(name, tmp_path, monkeypatch):
    """Run a page's commands. Gives the page, and what its last shell command printed."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    page, printed = (ROOT / "docs" / name).read_text("utf-8"), ""
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        if line.startswith("purejaxgdpo "):
            assert cli(*shlex.split(line)[1:]).code == 0
        else:
            printed = subprocess.check_output(re.sub("^python", sys.executable, line), shell=True, text=True)
    return page, printed


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_the_balancers_page_ends_with_a_robot_that_works_in_plain_mujoco(tmp_path, monkeypatch, optimised):
    _, printed = follow("balancer.md", tmp_path, monkeypatch)
    seconds, speed, command = map(float, re.findall(r"-?\d+\.\d+", printed))
    assert seconds >= 6 and speed == pytest.approx(command, abs=0.25)
    assert "stands still" not in cli("resume", tmp_path / "runs" / "balancer").out
    limited, free = (summary(tmp_path / "runs" / name)["runs"] for name in ("balancer", "balancer-ppo"))
    powers = sorted(run["metrics"]["power"] for run in limited)
    assert powers[1] <= 2.5 and powers[2] < 1.2 * 2.5 < min(run["metrics"]["power"] for run in free)
    assert (tmp_path / "runs/balancer/watch.html").exists()
    assert json.loads((tmp_path / "runs/balancer/run.json").read_text("utf-8"))["kernel"]
    assert {"robustness.pdf", "robustness.tex", "pareto.pdf"} <= {
        path.name for path in tmp_path.glob("runs/paper/**/*")
    }


@pytest.mark.slow
def test_the_example_cart_goes_from_inspect_to_a_policy_that_needs_no_jax(tmp_path, monkeypatch, optimised):
    monkeypatch.chdir(tmp_path)
    assert cli("inspect", f"{ROOT / 'examples' / 'cart.py'}:make", "--out", "cart.toml").code == 0
    grid = '\n[grid]\ntotal_steps = [200_000]\n"group_weights.slosh" = [0.1]\n"group_weights.energy" = [0.03, 1, 30]\n'
    (tmp_path / "cart.toml").write_text((tmp_path / "cart.toml").read_text("utf-8") + grid, "utf-8")
    assert cli("sweep", "cart.toml", "--out", "runs/cart").code == cli("report", "runs/cart").code == 0
    assert cli("render", "runs/cart", "--run", 4).code == cli("export", "runs/cart", "--run", 4).code == 0
    folder = tmp_path / "runs" / "cart"
    runs = summary(folder)["runs"]
    assert len(runs) == 12 and summary(folder)["compilations"] == 1
    assert runs[0]["rewards"]["distance"] > runs[-1]["rewards"]["distance"]
    assert runs[0]["rewards"]["energy"] < runs[-1]["rewards"]["energy"]
    assert "Pareto front" in (folder / "report.html").read_text("utf-8")
    assert Image.open(folder / "policy.gif").n_frames == 51

    without_jax = """import sys; sys.modules['jax'] = None
import onnxruntime
print(onnxruntime.InferenceSession("runs/cart/policy.onnx").run(None, {"observation": [[1.5, 0.0, 0.0]]})[0].item())"""
    assert float(subprocess.run([sys.executable, "-c", without_jax], capture_output=True, check=True).stdout) < 0


@pytest.mark.slow
def test_the_first_run_reaches_the_goal_and_then_slows_down(tmp_path, monkeypatch, optimised):
    follow("first-run.md", tmp_path, monkeypatch)
    free, limited = (summary(tmp_path / "runs" / name)["runs"] for name in ("point", "slow"))
    monkeypatch.setenv("COLUMNS", "100")
    printed = cli("resume", "runs/point").out.splitlines()
    assert sum(line.startswith("seed 0") for line in printed) == 3 and max(map(len, printed)) <= 100
    assert printed[0].split()[4:7] == ["length", "goals", "energy"]
    assert min(run["rewards"]["completion"] for run in free + limited) > 9
    assert not any(run["events"] for run in free)  # At full speed, `action_rate` is 0 on most steps.
    speeds = sorted(run["metrics"]["speed"] for run in limited)  # In so short a run, one seed may end just outside.
    assert speeds[-2] <= 0.6 and speeds[-1] < 0.63 and min(run["metrics"]["speed"] for run in free) > 0.9
    assert {"curves.png", "weights.png", "report.html"} <= {path.name for path in tmp_path.glob("runs/point/*")}
