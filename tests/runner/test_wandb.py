import json
import resource
import shutil
import threading
import time
from types import SimpleNamespace

import pandas as pd
import pytest
import wandb
from helpers import SMALL, cli, outcome, small_toml, spawn, summary
from wandb.proto import wandb_internal_pb2

from purejaxgdpo.runner.logging import wandb_log


def records(path):
    """A .wandb file is a LevelDB log: after 7 bytes of its own, 32 KiB blocks of fragments with 7-byte headers."""
    data, position, message = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        message += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # Whole, or the last part.
            yield wandb_internal_pb2.Record.FromString(message)
            message = b""


def logged(folder):
    """What the client wrote for each time a run was opened: the run, its rows, and its metrics' axes."""
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        found = list(records(path))
        rows = [
            {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            for record in found
            if record.HasField("history")
        ]
        axes = {record.metric.step_metric for record in found if record.HasField("metric")}
        yield next(record.run for record in found if record.HasField("run")), rows, axes


@pytest.mark.slow
def test_a_3_by_2_sweep_gives_six_labelled_runs_that_continue_on_resume(tmp_path):
    (tmp_path / "e.toml").write_text(small_toml(top="wandb = true\ncheckpoint_seconds = 0", grid="gamma = [0.9, 0.99]"))
    folder = tmp_path / "out"
    assert outcome(spawn("sweep", tmp_path / "e.toml", "--out", folder)).code == 0
    first = list(logged(folder))
    assert {run.display_name for run, *_ in first} == {f"gamma={g} seed={s}" for g in (0.9, 0.99) for s in range(3)}
    assert len({run.run_id for run, *_ in first}) == 6 and len({run.run_group for run, *_ in first}) == 1
    for _, rows, axes in first:
        assert [row["env_steps"] for row in rows] == list(range(128, 1537, 128))
        assert "env_steps" in axes and "groups/energy/sigma" in rows[0]

    shutil.rmtree(folder / "checkpoints" / "wave-0" / "update-12")
    shutil.rmtree(folder / "wandb")
    assert cli("resume", folder).code == 0
    continued = {run.run_id: [row["env_steps"] for row in rows] for run, rows, _ in logged(folder)}
    assert continued == {run.run_id: [1536] for run, *_ in first}


def test_a_missing_login_logs_offline(tmp_path, monkeypatch):
    # The runner is told that the user wants to be online. The client itself stays offline, and has no login.
    monkeypatch.setattr(wandb, "setup", lambda: SimpleNamespace(settings=SimpleNamespace(mode="online")))
    result = cli(*SMALL, "--wandb", "--out", tmp_path)
    assert result.code == 0 and "No Weights & Biases login" in result.err
    assert len(list(logged(tmp_path))) == 3


@pytest.mark.parametrize("fault", ["failed", "not answering"])
def test_a_failing_logger_neither_hangs_nor_kills_training(tmp_path, monkeypatch, fault):
    def init(**_):
        if fault == "not answering":
            threading.Event().wait()
        raise ConnectionError("refused")

    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setattr(wandb_log, "_PATIENCE_SECONDS", 2)
    result = cli(*SMALL, "--wandb", "--out", tmp_path)
    assert result.code == 0 and fault in result.err
    assert [run["status"] for run in summary(tmp_path)["runs"]] == ["finished"] * 3


def steps_of_each(folder):
    found = {}
    for run, rows, _ in logged(folder):
        found.setdefault(run.display_name, []).extend(row["env_steps"] for row in rows)
    return found


WHOLE = {f"seed={seed}": list(range(128, 1537, 128)) for seed in range(3)}


def test_a_slow_client_gets_every_row_also_of_the_runs_that_are_not_live(tmp_path, monkeypatch):
    init = wandb.init

    def slowly(**settings):
        while not (tmp_path / "summary.json").exists():
            time.sleep(0.05)
        return init(**settings)

    monkeypatch.setattr(wandb, "init", slowly)
    monkeypatch.setattr(wandb_log, "_LIVE_RUNS", 1)
    assert cli(*SMALL, "--wandb", "--out", tmp_path).code == 0
    assert steps_of_each(tmp_path) == WHOLE
    table = pd.read_csv(tmp_path / "metrics.csv")
    for run, rows, _ in logged(tmp_path):
        own = table[table["seed"] == int(run.display_name[-1])]
        assert [row["entropy"] for row in rows] == pytest.approx(own["entropy"].tolist(), rel=1e-5)


def test_a_login_with_no_network_goes_offline(tmp_path, monkeypatch):
    init = wandb.init

    def unreachable(**settings):  # The client itself never leaves offline mode.
        if settings["mode"] == "online":
            raise wandb.errors.CommError("timed out")
        return init(**settings)

    monkeypatch.setattr(wandb, "setup", lambda: SimpleNamespace(settings=SimpleNamespace(mode="online")))
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr(wandb, "init", unreachable)
    result = cli(*SMALL, "--wandb", "--out", tmp_path)
    assert result.code == 0 and "can't be reached" in result.err and steps_of_each(tmp_path) == WHOLE


@pytest.mark.slow
def test_resume_sends_what_a_failed_client_missed_and_only_once(tmp_path, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(wandb, "init", None)
        assert "lacks 3 of the runs" in cli(*SMALL, "--wandb", "--out", tmp_path).err
    for _ in range(2):
        assert cli("resume", tmp_path).code == 0 and steps_of_each(tmp_path) == WHOLE


@pytest.mark.slow
def test_more_runs_than_open_files_are_all_logged(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))

    result = outcome(spawn(*SMALL[:5], 120, *SMALL[6:], "--wandb", "--out", tmp_path, preexec_fn=limit))
    assert result.code == 0 and "Weights & Biases failed" not in result.err
    assert steps_of_each(tmp_path) == {f"seed={seed}": WHOLE["seed=0"] for seed in range(120)}
