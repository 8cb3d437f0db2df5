import os
import resource
import shutil
import signal

import pandas as pd
import pytest
from helpers import SMALL, assert_close_weights, assert_same_run, cli, outcome, spawn, summary, wait_for

from purejaxgdpo.runner.storage.folder import Folder

EVERY_UPDATE = [*SMALL, "--checkpoint-seconds", "0"]


def unfinished(finished, tmp_path):
    """A copy that was killed before it could save its last update."""
    folder = shutil.copytree(finished, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints" / "wave-0" / "update-12")
    (folder / "summary.json").unlink()
    return folder


@pytest.mark.slow
def test_kill_9_before_the_first_save_during_a_save_and_between_saves(finished, tmp_path):
    folder = tmp_path / "run"
    wave = folder / "checkpoints" / "wave-0"
    moments = [
        ([*EVERY_UPDATE, "--out", folder], folder.exists),
        (["resume", folder], lambda: (wave / "update-3").exists() and any(wave.glob(".partial-*/arrays*"))),
        (["resume", folder], (wave / "update-7").exists),
    ]
    for command, moment in moments:
        process = spawn(*command)
        wait_for(moment, process)
        process.kill()
        assert outcome(process).code == -signal.SIGKILL
    with (folder / "metrics.csv").open("a") as file:
        file.write("0,0,1")  # A row that a kill cut short.
    assert "Resuming 3 runs from update" in cli("resume", folder).err
    assert_same_run(folder, finished)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_saves_and_a_second_writer_is_refused(finished, tmp_path, number):
    folder = tmp_path / "run"
    process = spawn(*EVERY_UPDATE, "--out", folder)
    wait_for((folder / "metrics.csv").exists, process)
    second = cli("resume", folder)
    process.send_signal(number)
    first = outcome(process)
    assert second.code == 2 and "Another process is writing" in second.err
    assert first.code == 128 + number and "purejaxgdpo resume" in first.err and "Traceback" not in first.err
    last_row = pd.read_csv(folder / "metrics.csv")["update"].max()
    assert f"from update {last_row}." in cli("resume", folder).err
    assert_same_run(folder, finished)


@pytest.mark.parametrize("damage", ["flipped", "emptied"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(finished, tmp_path, damage):
    folder = shutil.copytree(finished, tmp_path / "run")
    for path in (folder / "checkpoints" / "wave-0" / "update-12").glob("arrays.*"):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content if damage == "flipped" else b"")
    result = cli("resume", folder)
    assert result.code == 0 and "is damaged" in result.err and "from update 11" in result.err
    assert_same_run(folder, finished)


def test_resuming_a_finished_run_changes_nothing(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    assert "Compiling" not in cli("resume", folder).err
    assert_same_run(folder, finished)


@pytest.mark.slow
def test_a_failed_write_is_reported_and_keeps_what_was_saved(finished, tmp_path):
    folder = unfinished(finished, tmp_path)
    process = spawn("resume", folder)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2000, 2000))  # Larger files fail, as on a full disk.
    result = outcome(process)
    assert result.code == 1 and "File too large" in result.err and "Traceback" not in result.err
    assert "from update 11" in cli("resume", folder).err
    assert_same_run(folder, finished)


@pytest.mark.slow
def test_a_run_resumes_on_another_device_count(finished, tmp_path):
    folder = unfinished(finished, tmp_path)
    result = outcome(spawn("resume", folder, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}))
    assert result.code == 0 and "1 cpu device" in result.err
    assert_close_weights(folder, slice(None), finished)
    assert len(summary(folder)["runs"]) == 3


def test_folders_that_cannot_be_resumed_say_why(finished, tmp_path):
    assert "no run folder" in cli("resume", tmp_path).err
    folder = Folder(shutil.copytree(finished, tmp_path / "run"))
    folder.record.write_text(folder.record.read_text().replace('"format": 4', '"format": 99'))
    result = cli("resume", folder.path)
    assert result.code == 2 and "format 99" in result.err
