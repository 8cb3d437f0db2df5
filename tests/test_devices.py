import json
import os
import shutil
import signal
import socket

import pandas as pd
import pytest
from helpers import PROBES, SMALL, assert_close_weights, cli, outcome, saved_arrays, spawn, summary, wait_for

SPLIT = [*SMALL, "--devices-per-run", "2", "--checkpoint-seconds", "0"]


def on_two_hosts(*words):
    """Two processes of two devices each, over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        coordinator = f"127.0.0.1:{server.getsockname()[1]}"
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    return [spawn(*words, "--coordinator", coordinator, "--processes", 2, "--process-id", i, env=env) for i in (0, 1)]


def test_a_state_with_empty_arrays_is_split_saved_and_loaded(tmp_path):
    assert cli(*SPLIT, "--env", f"{PROBES}:flaky", "--out", tmp_path).code == 0
    assert json.loads(cli("evaluate", tmp_path, "--json").out)["runs"] == summary(tmp_path)["runs"]


@pytest.mark.slow
def test_split_runs_on_one_host_on_two_and_resumed_whole(tmp_path):
    one_host, two_hosts = tmp_path / "one", tmp_path / "two"
    assert "each run split over 2" in cli(*SPLIT, "--out", one_host).err
    assert saved_arrays(one_host)["envs/limit"].shape == (3, 4)

    # A signal to the process that doesn't write stops both, saved.
    writer, other = on_two_hosts(*SPLIT, "--out", two_hosts)
    wait_for((two_hosts / "metrics.csv").exists, writer)
    other.send_signal(signal.SIGTERM)
    assert [outcome(process).code for process in (writer, other)] == [128 + signal.SIGTERM] * 2

    writer, other = map(outcome, on_two_hosts("resume", two_hosts))
    assert (writer.code, other.code) == (0, 0) and "4 cpu devices" in writer.err and "seed 0" not in other.out
    assert_close_weights(two_hosts, slice(None), one_host)
    assert len(pd.read_csv(two_hosts / "metrics.csv")) == 3 * 12

    shutil.rmtree(one_host / "checkpoints" / "wave-0" / "update-12")
    whole = outcome(spawn("resume", one_host, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}))
    assert whole.code == 0 and "from update 11" in whole.err and "split over" not in whole.err
    assert [run["status"] for run in summary(one_host)["runs"]] == ["finished"] * 3
