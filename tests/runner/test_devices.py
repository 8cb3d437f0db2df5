import json
import os
import shutil
import signal
import socket

import pandas as pd
import pytest
from helpers import (
    PROBES,
    ROOT,
    SMALL,
    assert_close_weights,
    assert_same_run,
    cli,
    outcome,
    saved_arrays,
    spawn,
    summary,
    wait_for,
)

SPLIT = [*SMALL, "--devices-per-run", "2", "--checkpoint-seconds", "0"]


def on_two_hosts(*words, homes=None):
    """Two processes of two devices each, over loopback. With `homes`, each has its own working folder and cache."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        joining = ["--coordinator", f"127.0.0.1:{server.getsockname()[1]}", "--processes", 2, "--process-id"]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    if homes is None:
        return [spawn(*words, *joining, i, env=env) for i in (0, 1)]
    del env["JAX_COMPILATION_CACHE_DIR"]
    own = [env | {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache")} for home in homes]
    return [spawn(*words, *joining, i, env=own[i], cwd=homes[i]) for i in (0, 1)]


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "is_shared"),
    [("brax/hopper", True), ("playground/CartpoleBalance", False), ("balancer.py:make", False)],
)
def test_a_robot_on_two_hosts_is_killed_and_resumes_to_the_same_end(tmp_path, env, is_shared):
    homes = [tmp_path / "first", tmp_path / ("first" if is_shared else "second")]
    for home in homes:
        shutil.copytree(ROOT / "examples" / "balancer", home, dirs_exist_ok=True)
    words = [*SPLIT[:3], env, *SPLIT[4:], "--env-options", "max_steps=20", "--total-steps", "5120"]
    writer, other = map(outcome, on_two_hosts(*words, "--out", "whole", homes=homes))
    assert (writer.code, other.code) == (0, 0) and ("nothing is cached" not in writer.err) == is_shared

    processes = on_two_hosts(*words, "--out", "cut", homes=homes)
    wait_for(lambda: any((homes[0] / "cut").glob("checkpoints/wave-0/update-*")), processes[0])
    for process in processes:
        process.kill()
    assert [outcome(process).code for process in processes] == [-signal.SIGKILL] * 2
    (homes[1] / "balancer.py").unlink()
    writer, other = map(outcome, on_two_hosts("resume", "cut", homes=homes))
    assert (writer.code, other.code) == (0, 0) and "Resuming 3 runs" in writer.err
    assert_same_run(homes[0] / "cut", homes[0] / "whole")
    assert (homes[1] / "cut").exists() == is_shared


@pytest.mark.parametrize("words", [[*SMALL, "--out", "gs://b/x"], ["resume", "s3://b/x"], ["report", "gs://b/x"]])
def test_a_bucket_is_refused_and_no_folder_is_made(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    result = cli(*words)
    assert result.code == 2 and f"{words[-1]} is a bucket" in result.err and not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="It needs two cores.")
def test_hosts_with_unequal_cores_train_together(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        joining = ["--coordinator", f"127.0.0.1:{server.getsockname()[1]}", "--processes", 2, "--process-id"]
    env, cores = (
        {name: x for name, x in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"},
        sorted(os.sched_getaffinity(0)),
    )
    processes = [
        spawn(
            *SMALL,
            "--out",
            tmp_path,
            *joining,
            i,
            env=env,
            preexec_fn=lambda i=i: os.sched_setaffinity(0, cores[: 2 - i]),
        )
        for i in (0, 1)
    ]
    writer, other = map(outcome, processes)
    assert (writer.code, other.code) == (0, 0) and "2 cpu devices" in writer.err
