import os
import runpy
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

# Before JAX is imported, and inherited by xdist's workers and by every command that a test starts.
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share a GPU.
# Most tests compile for longer than they run. XLA's older code generator, which JAX 0.11 has dropped, takes a third.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
os.environ["XLA_FLAGS"] += " --xla_gpu_autotune_level=0"
os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false" * metadata.version("jax").startswith("0.10.")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ["XDG_STATE_HOME"] = str(Path(tempfile.gettempdir(), "purejaxgdpo-tests-state"))  # For aliases.
OWN_CACHE = "JAX_COMPILATION_CACHE_DIR" not in os.environ
if OWN_CACHE:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="purejaxgdpo-tests-")

import jax  # noqa: E402
import pytest  # noqa: E402
from helpers import ROOT, SMALL, cli  # noqa: E402
from hypothesis import settings  # noqa: E402

from purejaxgdpo.envs.backends import physics  # noqa: E402
from purejaxgdpo.envs.protocol import runtime  # noqa: E402
from purejaxgdpo.runner.training.waves import Sweep  # noqa: E402

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_unconfigure():
    if OWN_CACHE:
        shutil.rmtree(os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and jax.default_backend() != "cpu":
        pytest.skip("is about CPUs, or needs four devices")


PROGRAMS = {}


@pytest.fixture(autouse=True)
def shared_programs(request):
    """Trace each program for the point robot once in a process. A test that patches anything gets its own."""
    compile_anew = Sweep._compile

    def compile_once(sweep, run, size):
        settings, algorithm = sweep.settings, sweep.plan.algorithms[run.method]
        if settings.env != "task/point-robot" or not algorithm.is_built_in or "env_options" in str(run.grid):
            return compile_anew(sweep, run, size)
        shape = size, sweep.splits[run.program], settings.eval_episodes, jax.tree.structure(run.config), run.task
        key = *shape, repr(settings.of_method(run.method).env_options), runtime(run.env).kernel
        if key not in PROGRAMS:
            PROGRAMS[key] = compile_anew(sweep, run, size)
        return PROGRAMS[key]

    with pytest.MonkeyPatch.context() as patch:
        if "monkeypatch" not in request.fixturenames:
            patch.setattr(Sweep, "_compile", compile_once)
        yield


@pytest.fixture(autouse=True)
def small_kernels_on_a_gpu(request):
    """The kernels' own tests use small functions, which a GPU would leave to XLA."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name == "kernels":
            patch.setattr(physics, "_FEWEST_ON_A_GPU", 0)
        yield


@pytest.fixture
def optimised(monkeypatch):
    """For a test that trains at length: the command line optimises its programs, as it does for users."""
    monkeypatch.delenv("XLA_FLAGS")


@pytest.fixture
def menagerie(monkeypatch):
    """The robots' real meshes."""
    folder = runpy.run_path(str(ROOT / "experiments" / "menagerie.py"))["folder"]()
    monkeypatch.setenv("MUJOCO_MENAGERIE_PATH", str(folder))
    return folder


@pytest.fixture
def robot_data():
    """Real URDFs."""
    return runpy.run_path(str(ROOT / "experiments" / "robot_data.py"))["folder"]()


@pytest.fixture
def browse():
    """Opens a file in Chromium. The test fails if a page has an error, or asks for anything but itself."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    trouble = []
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--enable-unsafe-swiftshader"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)

        def opened(path, width=1280, scheme="light", first_script=""):
            """A narrow window is a phone's, with touch."""
            device = {"viewport": {"width": width, "height": 800}, "has_touch": width < 600, "is_mobile": width < 600}
            page = browser.new_page(offline=True, color_scheme=scheme, **device)
            page.add_init_script(first_script or ";")
            page.set_default_timeout(90_000)
            page.on("pageerror", lambda error: trouble.append(error))
            page.on("request", lambda request: request.url.startswith("http") and trouble.append(request.url))
            page.goto(path.as_uri())
            return page

        yield opened
    assert trouble == []


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """An unbroken run of the small experiment. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    assert cli(*SMALL, "--checkpoint-seconds", "0", "--out", folder).code == 0
    return folder
