import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, assert_close_weights, assert_same_run, cli, saved_arrays, small_toml, summary, sweep

from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.runner.storage import checkpoints, flat_state
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.stored import Stored
from purejaxgdpo.runner.training import program
from purejaxgdpo.runner.training.placement import place


def test_the_run_folder(finished):
    result, record = summary(finished), json.loads((finished / "run.json").read_text())
    assert (result["format"], result["algorithm"], result["env"], result["compilations"]) == (
        4,
        "gdpo",
        "task/point-robot",
        1,
    )
    assert [(run["id"], run["seed"], run["status"], run["env_steps"]) for run in result["runs"]] == [
        (seed, seed, "finished", 1536) for seed in range(3)
    ]
    assert all(run["return"] == pytest.approx(sum(run["rewards"].values()), abs=1e-4) for run in result["runs"])
    assert record["versions"]["jax"] == jax.__version__ and record["programs"][0]["matmul_precision"] == "highest"
    assert "def update(" in (finished / "algorithm.py").read_text("utf-8")
    assert (finished / "curves.png").read_bytes().startswith(b"\x89PNG")
    metrics = pd.read_csv(finished / "metrics.csv")
    assert metrics.query("run == 2")["env_steps"].tolist() == list(range(128, 1537, 128))
    assert {"return", "rewards/energy", "kl", "groups/energy/weight", "groups/collision/silent"} <= set(metrics)


def test_an_existing_folder_is_never_overwritten(finished, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    before = (finished / "summary.json").read_bytes()
    for used in (finished, tmp_path, tmp_path / "notes.txt"):
        result = cli(*SMALL, "--out", used)
        assert result.code == 2 and "never overwritten" in result.err
    assert (finished / "summary.json").read_bytes() == before and (tmp_path / "notes.txt").read_text() == "mine"


def test_the_command_line_matches_make_train(finished):
    run = Stored(Folder(finished)).plan().runs[1]
    state, _ = jax.jit(gdpo.make_train(run.config, run.env))(jax.random.key(run.seed))
    saved = flat_state.under(saved_arrays(finished), "actor")
    for name, array in flat_state.under(flat_state.flatten(state), "actor").items():
        np.testing.assert_allclose(saved[name][1], array, atol=1e-4)


def test_evaluating_and_chunking_change_nothing(finished, tmp_path):
    assert cli(*SMALL, "--evaluations", "6", "--out", tmp_path).code == 0
    np.testing.assert_equal(saved_arrays(tmp_path), saved_arrays(finished))
    assert pd.read_csv(tmp_path / "evaluations.csv").query("run == 0")["update"].tolist() == [2, 4, 6, 8, 10, 12]


def test_a_float_grid_is_traced_once_and_a_diverged_run_harms_no_other(finished, tmp_path, monkeypatch):
    traces, update = [], gdpo.update
    monkeypatch.setattr(gdpo, "update", lambda *arguments: traces.append(1) or update(*arguments))
    config = Stored(Folder(finished)).plan().runs[0].config
    grid = f'learning_rate = [1e38, {config.learning_rate}]\n"group_weights.energy" = [30, 1]'
    folder, result = sweep(tmp_path, small_toml("checkpoint_seconds = 1", 'weighting = "auto"', grid))
    runs = summary(folder)["runs"]
    assert len(traces) == summary(folder)["compilations"] == 1
    assert "12 runs, 1 program, estimated memory" in result.err and "Compiling" in result.err
    assert [run["status"] for run in runs] == ["diverged"] * 6 + ["finished"] * 6
    assert runs[0]["return"] is None and runs[0]["env_steps"] < 1536
    assert pd.read_csv(folder / "metrics.csv").query("run == 0")["env_steps"].max() == runs[0]["env_steps"]
    assert_close_weights(folder, slice(9, 12), finished)
    assert runs[6]["return"] != runs[9]["return"]


@pytest.mark.slow
def test_too_little_memory_means_waves_down_to_one_run(finished, tmp_path):
    folder, result = sweep(tmp_path, small_toml(top="max_memory_gb = 1e-6"))
    assert "3 waves" in result.err and summary(folder)["compilations"] == 1
    assert_close_weights(folder, slice(None), finished)

    # A wave that was lost is trained again, and the others are left alone.
    rows = sorted((folder / "metrics.csv").read_text().splitlines())
    shutil.rmtree(folder / "checkpoints" / "wave-1")
    assert cli("resume", folder).code == 0
    assert sorted((folder / "metrics.csv").read_text().splitlines()) == rows


@pytest.mark.slow
def test_running_out_of_memory_halves_the_wave_and_a_resumed_one_stays_so(finished, tmp_path, monkeypatch):
    advance, widths = program.Trainer.advance, []

    def small_device(trainer, *arguments):
        widths.append(trainer.placement.width)
        if trainer.placement.width > 1:
            jax.numpy.zeros(2**45, "uint8").block_until_ready()
        return advance(trainer, *arguments)

    monkeypatch.setattr(program.Trainer, "advance", small_device)
    folder, result = sweep(tmp_path, small_toml(top="checkpoint_seconds = 0"))
    assert "waves of 1" in result.err
    assert_close_weights(folder, slice(None), finished)

    stopped = shutil.copytree(folder, tmp_path / "stopped")
    for later in ("wave-1/update-12", "wave-2"):
        shutil.rmtree(stopped / "checkpoints" / later)
    widths.clear()
    assert cli("resume", stopped).code == 0 and set(widths) == {1}
    assert_same_run(stopped, folder)


@pytest.mark.slow
def test_a_static_grid_makes_a_program_each_and_names_stay_text(tmp_path):
    name = '=1+1,"<b>$\\\\é$/../x'
    grid = f"groups = [{{ all = ['*'] }}, {{ '{name}' = ['*'] }}]"
    folder, _ = sweep(tmp_path, small_toml(grid=grid, seeds=1), "résultats finaux")
    metrics = pd.read_csv(folder / "metrics.csv")
    assert summary(folder)["compilations"] == 2
    assert metrics[f"groups/{name}/weight"].notna().tolist() == [False] * 12 + [True] * 12
    assert sorted(path.name for path in tmp_path.iterdir()) == ["e.toml", "résultats finaux"]


@pytest.mark.slow
def test_a_longer_run_needs_no_more_device_memory(finished):
    stored = Stored(Folder(finished)).plan()

    def needed(total_steps):
        run = stored.runs[0]._replace(config=stored.runs[0].config.replace(total_steps=total_steps))
        return program.Trainer(stored.algorithm, run, program.state_template(stored.algorithm, run), place(3)).wait()

    assert needed(2**31 + 256) == needed(1536) > 0


def test_steps_are_counted_past_two_to_the_31(finished, tmp_path):
    folder = tmp_path / "run"
    shutil.copytree(finished, folder)
    wave, state = next(checkpoints.latest(Folder(folder)))
    wave.update, wave.results = 2**24 - 2, None  # 256 steps short of 2³¹.
    checkpoints.save(Folder(folder), wave, state, ())
    for path in (folder / "experiment.toml", folder / "run.json"):
        path.write_text(path.read_text().replace("total_steps = 1536", f"total_steps = {2**31 + 256}"))
        path.write_text(path.read_text().replace('"updates": 12', f'"updates": {2**24 + 2}'))
    assert cli("resume", folder).code == 0
    assert pd.read_csv(folder / "metrics.csv").query("run == 0")["env_steps"].tolist()[-4:] == [
        2**31 + steps for steps in (-128, 0, 128, 256)
    ]
    assert summary(folder)["runs"][0]["env_steps"] == 2**31 + 256
