"""Whatever a reader is given, it gives a result or an `InputError`."""

import contextlib
import io
import json
import shutil
import warnings

import pytest
from helpers import small_toml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from purejaxgdpo import InputError, load_policy
from purejaxgdpo.analysis import baselines, results
from purejaxgdpo.cli import flags, training
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import algorithm_files, grid

NUMBERS = ["0", "1", "2", "-1", "1.5", "1,5", "1.234", "1e3", "1e999", "9" * 30, "nan", "inf", "", " ", "−3", "٣"]
WORDS = [*NUMBERS, "Mean", "run 1", "α", "none", "true", '"', "'", "=", ".", "[", "]", "{", "}", ",", "\\", "\n", "*"]
COLUMNS = ["seed", "step", "return", "reward", "method", "env", "power", "energy", "loss", ""]
VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 7, 2**70, 0.5, "", "x", "task/point-robot"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "id"]), inner, max_size=2),
    max_leaves=3,
)
MANY = settings(max_examples=150, phases=[Phase.generate])  # Shrinking a failure would take minutes.
TEXT = st.lists(st.sampled_from(WORDS), max_size=3).map("".join)


@contextlib.contextmanager
def result_or_message():
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(InputError):
        yield


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.fixture(scope="module")
def ours(finished):
    return results.load([finished])


@MANY
@given(
    st.lists(st.sampled_from(COLUMNS), max_size=3, unique=True),
    st.lists(st.lists(st.sampled_from(NUMBERS[:3]) | TEXT, min_size=4, max_size=4), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-16", "utf-8-sig", "cp1252"]),
)
def test_a_baseline(scratch, ours, columns, rows, separator, encoding):
    lines = [[*columns, "return"], *(row[: len(columns) + 1] for row in rows)]
    (scratch / "b.csv").write_bytes("\n".join(map(separator.join, lines)).encode(encoding, "replace"))
    with result_or_message():
        assert all(len(x.runs) and x.final["return"].notna().all() for x in baselines.read(scratch / "b.csv", ours))


FLAGS = ["--seeds", "--hidden-sizes", "--groups", "--at-most.power", "--env-options", "--no-preset", "--gamma", "--out"]


KINDS = training.setting_types(["gdpo"])
FEW_KINDS = {name: KINDS[name] for name in ("hidden_sizes", "groups", "at_most", "env_options", "preset", "gamma")}


@MANY
@given(st.lists(st.tuples(st.sampled_from(FLAGS), st.lists(TEXT, max_size=2)), min_size=1, max_size=2))
def test_flags(given_flags):
    words = ["gdpo", "--env", "any", *(word for flag, values in given_flags for word in (flag, *values))]
    with result_or_message(), contextlib.redirect_stderr(io.StringIO()):
        try:
            assert flags.parse(training.Train, words, "train", FEW_KINDS)["env"] == "any"
        except SystemExit as stop:  # tyro prints its own message.
            assert stop.code == 2


KEYS = ["seeds", "env", "algorithm", "grid", "config", "names", "format", "init_from", "env_options", "grid.gamma"]


@MANY
@given(st.sampled_from(KEYS), VALUES.map(json.dumps) | TEXT)
def test_an_experiment_file(scratch, key, value):
    lines = [line for line in small_toml().split("[config]")[0].splitlines() if not line.startswith(f"{key} ")]
    (scratch / "e.toml").write_text("\n".join([*lines, f"{key} = {value.replace(':', '=')}"]), "utf-8")
    with result_or_message():
        wanted = experiment.read(scratch / "e.toml")
        grid.named(wanted.names, grid.checked(wanted.grid, algorithm_files.load("gdpo").file.Config))
        assert experiment.loads(experiment.dumps(wanted), scratch / "e.toml").seeds == wanted.seeds


@pytest.fixture(scope="module")
def damaged(finished, scratch):
    return shutil.copytree(finished, scratch / "run")


@MANY
@given(st.data(), st.sampled_from(["run.json", "summary.json"]), VALUES)
def test_a_stored_record(finished, damaged, data, name, value):
    holder = content = json.loads((finished / name).read_text("utf-8"))
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 3))):
            break
        holder = holder[key]
    if data.draw(st.booleans()):
        holder[key] = value
    else:
        del holder[key]
    (damaged / name).write_text(json.dumps(content), "utf-8")
    try:
        with result_or_message():
            assert results.load([damaged])
        with result_or_message():
            assert load_policy(damaged).config.num_envs == 4
    finally:
        shutil.copy(finished / name, damaged)
