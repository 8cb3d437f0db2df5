import os
import shutil
import tempfile

# Before JAX is imported, and inherited by xdist's workers and by every command that a test starts.
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # Most tests compile for longer than they run.
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
OWN_CACHE = "JAX_COMPILATION_CACHE_DIR" not in os.environ
if OWN_CACHE:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="purejaxgdpo-tests-")

import pytest  # noqa: E402
from helpers import SMALL, cli  # noqa: E402
from hypothesis import settings  # noqa: E402

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_unconfigure():
    if OWN_CACHE:
        shutil.rmtree(os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)


@pytest.fixture
def optimised(monkeypatch):
    """For a test that trains at length: the command line compiles as it does for users."""
    monkeypatch.delenv("XLA_FLAGS")


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """An unbroken run of the small experiment. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    assert cli(*SMALL, "--checkpoint-seconds", "0", "--out", folder).code == 0
    return folder
