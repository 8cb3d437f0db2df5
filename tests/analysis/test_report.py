import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import cli, summary

from purejaxgdpo.analysis import results, statistics


def test_statistics_by_hand():
    estimate = statistics.interquartile_mean(np.array([-100.0, 0, 1, 2, 3, 6, 9, 100]))
    assert estimate.low < estimate.value == 3 < estimate.high
    assert np.isnan(statistics.interquartile_mean(np.array([1.0, 2.0])).low)
    assert statistics.probability_of_improvement(np.array([1.0, 2, 3]), np.array([0.0, 2, 9])).value == 4.5 / 9
    points = np.array([[1.0, 3], [2, 2], [1, 1], [3, 0.5]])
    assert statistics.on_front(points).tolist() == [True, True, False, True]
    assert statistics.hypervolume(points, np.zeros(2)) == 3 + 2 + 0.5


def test_curves_weigh_each_update_by_its_episodes(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    (folder / "metrics.csv").write_text(
        "run,seed,update,env_steps,return,episodes\n0,0,1,128,1,3\n0,0,2,256,5,1\n0,0,3,38"
    )
    (folder / "run.json").write_text((folder / "run.json").read_text().replace('"updates": 12', '"updates": 400'))
    assert results.load([folder])[0].curves["return"].tolist() == [2]


def test_two_folders_one_still_going_with_names_that_stay_text(finished, tmp_path):
    name = '=<img src=x>|"é" $a_$'
    going = shutil.copytree(finished, tmp_path / name, ignore=shutil.ignore_patterns("summary.json", "checkpoints"))
    pd.read_csv(going / "metrics.csv").query("run < 2").to_csv(going / "metrics.csv", index=False)
    assert cli("report", finished, going, "--out", tmp_path / "out").code == 0

    page, files = (tmp_path / "out" / "report.html").read_text("utf-8"), tmp_path / "out" / "report_files"
    assert "has not finished" in page and "Too few seeds" in page and "Probability of improvement" in page
    assert "<img src=x>" not in page and "&lt;img src=x&gt;" in page and "://" not in page
    assert page.count("<figure>") == len(list(files.glob("*.png"))) == 5
    table = pd.read_csv(files / "returns.csv")
    assert table["method"].tolist() == ["run", f"'{name}"]
    assert table["energy"][0] == pytest.approx(np.mean([run["rewards"]["energy"] for run in summary(finished)["runs"]]))
    assert table["energy low"].notna().tolist() == [True, False]
    assert r"=\<img src=x\>\|" in (files / "returns.md").read_text("utf-8")


def test_the_hypervolume_of_a_weight_sweep(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    for name in ("run.json", "summary.json"):
        content = json.loads((folder / name).read_text())
        for run, (progress, energy) in zip(content["runs"], [(2, -3), (1, -1), (0.5, -2)], strict=True):
            run["grid"] = {"group_weights.effort": run["id"]}
            run.get("rewards", {}).update(progress=progress, energy=energy)
        (folder / name).write_text(json.dumps(content))
    assert cli("report", folder, "--objectives", "progress", "energy", "--reference", "0", "-4").code == 0
    assert pd.read_csv(folder / "report_files" / "hypervolume.csv")["hypervolume"].tolist() == [3 + 1]
    assert pd.read_csv(folder / "report_files" / "pareto.csv")["on the front"].tolist() == [True, True, False]


@pytest.mark.slow
def test_a_report_that_plays_no_policy_does_not_wait_for_jax(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    for name in ("run.json", "experiment.toml"):  # As of a user's file, whose name has to be located.
        (folder / name).write_text((folder / name).read_text().replace("task/point-robot", "mine.py:make"))
    content = summary(folder)
    for run in content["runs"]:  # The diagnosis of a term that never pays reads its name as `envs` does.
        run["rewards"] |= {"completion": 1, "collision": -1}
    (folder / "summary.json").write_text(json.dumps(content))
    script = "import sys; from purejaxgdpo.cli import entry; sys.exit(entry.run(sys.argv[1:]) or 'jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, "report", folder]).returncode == 0


def test_a_run_that_has_only_just_started_has_a_report(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("summary.json", "*.csv"))
    assert cli("report", folder).code == 0
    assert "has not finished" in (folder / "report.html").read_text("utf-8")


@pytest.mark.parametrize("command", ["report", "trace", "watch", "render", "export", "evaluate"])
def test_an_empty_folder_gets_a_message(command, tmp_path):
    result = cli(command, tmp_path)
    assert result.code == 2 and "no run folder" in result.err
