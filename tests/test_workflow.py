import re
import shlex
import shutil
import subprocess
import sys

from helpers import ROOT, cli, summary
from PIL import Image


def test_the_workflow_page_runs_as_printed(tmp_path, monkeypatch, optimised):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "workflow.md").read_text("utf-8")
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        if line.startswith("purejaxgdpo "):
            assert cli(*shlex.split(line)[1:]).code == 0
        else:
            subprocess.run(line, shell=True, check=True)

    folder = tmp_path / "runs" / "cart"
    runs = summary(folder)["runs"]
    assert len(runs) == 12 and summary(folder)["compilations"] == 1
    assert runs[0]["rewards"]["distance"] > runs[-1]["rewards"]["distance"]
    assert runs[0]["rewards"]["energy"] < runs[-1]["rewards"]["energy"]
    assert "Pareto front" in (folder / "report.html").read_text("utf-8")
    assert Image.open(folder / "policy.gif").n_frames == 51

    without_jax = "import sys; sys.modules['jax'] = None\n" + re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert float(subprocess.run([sys.executable, "-c", without_jax], capture_output=True, check=True).stdout) < 0
