"""Whatever has happened to a run folder, no command loses what it holds."""

import dataclasses
import json
import os
import shutil
import signal

import pandas as pd
import pytest
from helpers import PROBES, SMALL, assert_same_run, cli, small_toml, summary, sweep

import purejaxgdpo
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.evaluation import player
from purejaxgdpo.runner.storage import stored_settings
from purejaxgdpo.runner.storage.folder import FORMAT, Folder
from purejaxgdpo.runner.training import pacing


@pytest.fixture
def stopped(finished, tmp_path):
    """A copy that was killed before it could save its last update."""
    folder = shutil.copytree(finished, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints" / "wave-0" / "update-12")
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_refused(folder, *words):
    before, result = contents(folder), cli("resume", folder)
    assert result.code == 2 and all(word in result.err for word in words)
    assert contents(folder) == before


RESAVED = {
    "semicolons": {"sep": ";", "decimal": ",", "index": False, "encoding": "utf-8-sig"},
    "tabs": {"sep": "\t", "index": False},
    "index": {},
}


@pytest.mark.parametrize("name", ["metrics.csv", "evaluations.csv"])
@pytest.mark.parametrize(
    "options", [*RESAVED.values(), {"index": False, "encoding": "utf-16"}], ids=[*RESAVED, "utf-16"]
)
def test_a_table_in_another_form_is_left_as_it_is(stopped, name, options):
    pd.read_csv(stopped / name).to_csv(stopped / name, **options)
    assert_refused(stopped, name, "Nothing was changed")


@pytest.mark.parametrize("options", RESAVED.values(), ids=RESAVED)
def test_a_resaved_table_gives_the_same_curves(finished, stopped, options):
    from purejaxgdpo.analysis import results

    pd.read_csv(stopped / "metrics.csv").to_csv(stopped / "metrics.csv", **options)
    pd.testing.assert_frame_equal(*(results.load([path])[0].curves for path in (stopped, finished)))


def test_a_table_with_other_line_ends_resumes_and_what_is_redone_is_kept(finished, stopped):
    table = stopped / "metrics.csv"
    table.write_bytes(b"\xef\xbb\xbf" + table.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert "set-aside" in cli("resume", stopped).err
    assert_same_run(stopped, finished)
    aside = stopped / "set-aside" / "1"
    assert pd.read_csv(aside / "metrics.csv")["update"].tolist() == [12] * 3
    assert summary(aside) == summary(finished) and (aside / "policies" / "wave-0" / "update-12").is_dir()


def test_without_its_checkpoints_a_run_is_not_trained_over_and_still_evaluates(finished, stopped):
    shutil.rmtree(stopped / "checkpoints")
    assert_refused(stopped, "checkpoints", "Nothing was changed")
    assert json.loads(cli("evaluate", stopped, "--json").out)["runs"] == summary(finished)["runs"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("    2,\n", "    2,\n    3,\n", "seeds was (0, 1, 2)"),
        ("total_steps = 1536", "total_steps = 512", "total_steps was 1536"),
        ("total_steps = 1536", "total_steps = 3072", "total_steps was 1536"),
        ("gamma = 0.99", "gamma = 0.9", "gamma was 0.99"),
        ("gamma = 0.99", "gamma = 0,9", "not valid TOML"),
    ],
)
def test_an_edited_experiment_is_noticed(finished, stopped, old, new, words):
    file = stopped / "experiment.toml"
    file.write_text(file.read_text().replace(old, new))
    assert_refused(stopped, "was edited", words, "purejaxgdpo sweep")
    with pytest.warns(UserWarning, match="was edited"):
        assert vars(purejaxgdpo.load_policy(stopped).config) == vars(purejaxgdpo.load_policy(finished).config)


@pytest.mark.filterwarnings("error")
def test_an_edit_that_changes_no_result_is_obeyed(stopped):
    folder = Folder(stopped)
    edited = folder.experiment.read_text().replace("checkpoint_seconds = 0.0", "checkpoint_seconds = 5  # Mine.")
    folder.experiment.write_text(edited.replace("1536", "1.536e3"), "utf-8-sig", newline="\r\n")
    assert stored_settings.read(folder, folder.read_record(), to_train=True).checkpoint_seconds == 5


def test_every_value_comes_back_as_it_went_in(tmp_path):
    options = {"a": None, "b": "none", "c": [None, 1, 1.0, "1", True], "d": {"e": None, "f.g": {}}, "h": float("inf")}
    grid = {"env_options.a": [None, "none"]}
    given = experiment.Experiment(algorithm="ppo", env="x", env_options=options, grid=grid, format=FORMAT)
    back = experiment.loads(experiment.dumps(given), tmp_path)
    assert json.dumps(dataclasses.asdict(back), sort_keys=True) == json.dumps(dataclasses.asdict(given), sort_keys=True)


@pytest.mark.slow
def test_a_grid_that_toml_reorders_keeps_its_runs(tmp_path):
    long = "x" * 120  # Too long for one line, so it is written after the plain lists.
    folder, _ = sweep(
        tmp_path, small_toml(grid=f"groups = [{{ {long} = ['*'] }}, {{ y = ['*'] }}]\ngamma = [0.5, 1]", seeds=1)
    )
    assert json.loads(cli("evaluate", folder, "--json").out)["runs"] == summary(folder)["runs"]
    config = purejaxgdpo.load_policy(folder, 1).config
    assert (list(config.groups), config.gamma) == ([long], 1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metrics.csv", ""),
        ("metrics.csv", "run,seed,update,env_steps,return\n0,0,one,128,3\n"),
        ("summary.json", '{"runs": [{"id"'),
        ("summary.json", '{"runs": []}'),
        ("run.json", '{"format": 3}'),
    ],
)
def test_a_report_names_a_damaged_file(stopped, name, text):
    (stopped / name).write_text(text)
    result = cli("report", stopped)
    assert result.code == 2 and f"{name} is damaged" in result.err


def test_resume_writes_a_damaged_summary_again(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    (folder / "summary.json").write_text("my notes")
    assert cli("resume", folder).code == 0 and summary(folder) == summary(finished)
    assert (folder / "set-aside" / "1" / "summary.json").read_text() == "my notes"


@pytest.mark.parametrize("evaluations", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_the_state_is_saved_before_an_evaluation_that_fails(finished, tmp_path, monkeypatch, evaluations):
    def too_much(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(player.Player, "play", too_much)
        assert cli(*SMALL, "--evaluations", evaluations, "--out", tmp_path).code == 1
    assert f"from update {12 // evaluations}." in cli("resume", tmp_path).err
    assert_same_run(tmp_path, finished)
    assert len(pd.read_csv(tmp_path / "evaluations.csv")) == 3 * evaluations


def test_an_evaluation_that_never_ends_can_be_stopped(tmp_path, monkeypatch):
    next_chunk = pacing.next_chunk

    def terminated_in_a_long_episode(count, took, longest, *rest):
        if longest > 1000:  # Only an evaluation's pieces may be that long.
            os.kill(os.getpid(), signal.SIGTERM)
        return next_chunk(count, took, longest, *rest)

    monkeypatch.setattr(pacing, "next_chunk", terminated_in_a_long_episode)
    result = cli(*SMALL, "--env", f"{PROBES}:Counter", "--env-options", "limit=2e9", "--out", tmp_path)
    assert result.code == 128 + signal.SIGTERM and "Evaluating" in result.err
    assert (tmp_path / "policies" / "wave-0" / "update-12").is_dir()


def test_many_episodes_are_played_a_few_at_a_time_with_the_same_result(finished, monkeypatch):
    (at_once, *_) = json.loads(cli("evaluate", finished, "--json", "--episodes", "11").out)["runs"]
    monkeypatch.setattr(player, "_STATE_BYTES", 0)  # Leaves as many as training had, which is 4.
    (in_parts, *_) = json.loads(cli("evaluate", finished, "--json", "--episodes", "11").out)["runs"]
    assert in_parts["rewards"] == pytest.approx(at_once["rewards"], rel=1e-5)
