"""An output appears whole or not at all, only where it was asked for, and with nothing stale beside it."""

import errno
import shutil

import pytest
from helpers import cli

from purejaxgdpo.analysis.report import page
from purejaxgdpo.cli import paths
from purejaxgdpo.runner.training import extending


def visible(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def write(path, *beside, content="ours", **options):
    with paths.writing(path, "plot", **options) as draft:
        for name in (path.name, *beside):
            (draft.parent / name).parent.mkdir(exist_ok=True)
            (draft.parent / name).write_text(content)


def test_only_what_was_named_or_written_by_us_is_replaced_or_removed(tmp_path):
    for name in ("a.pdf", "a.tex"):
        (tmp_path / name).write_text("mine")
    with pytest.warns(UserWarning, match="a.tex"):
        write(tmp_path / "a.pdf", "a.tex", "a.csv", "a.md", "parts/1", "parts/2")
    (tmp_path / "parts" / "2").write_text("edited")
    write(tmp_path / "a.png", "a.csv", content="new")
    expected = {"a.pdf": b"ours", "a.png": b"new", "a.tex": b"mine", "a.csv": b"new", "parts/2": b"edited"}
    assert visible(tmp_path) == expected
    write(tmp_path / "a.png", "a.tex", in_own_place=True)
    assert visible(tmp_path)["a.tex"] == b"ours"


def test_robustness_leaves_the_users_paper_alone(finished, tmp_path):
    (tmp_path / "paper.tex").write_text("My paper.")
    result = cli("robustness", finished, "--delay", "1", "--episodes", "1", "--out", tmp_path / "paper.pdf")
    assert result.code == 0 and "paper.tex" in result.err
    assert visible(tmp_path).keys() == {"paper.tex", "paper.pdf", "paper.csv", "paper.md"}
    assert visible(tmp_path)["paper.tex"] == b"My paper."


@pytest.mark.parametrize(("number", "cause"), [(errno.ENOSPC, "disk is full"), (errno.EROFS, "read-only for you")])
def test_a_report_that_fails_changes_nothing_and_names_the_cause(finished, tmp_path, monkeypatch, number, cause):
    def fail(*_):
        raise OSError(number, "No")

    write(tmp_path / "report.html", "report_files/returns.csv")
    before = visible(tmp_path)
    monkeypatch.setattr(page, "write_figure", fail)  # After the first tables.
    result = cli("report", finished, "--out", tmp_path)
    assert result.code == 1 and cause in result.err and len(result.err.splitlines()) == 2
    assert visible(tmp_path) == before and not list(tmp_path.glob(".draft*"))


@pytest.mark.parametrize("step", ["write_json", pytest.param("replacing", marks=pytest.mark.slow)])
def test_an_extension_survives_a_kill_and_a_mistyped_budget(finished, tmp_path, step):
    def killed(*_):
        raise KeyboardInterrupt

    folder = shutil.copytree(finished, tmp_path / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extending, step, killed)
        assert cli("resume", folder, "--total-steps", "3e9").code == 130
    result = cli("resume", folder, "--total-steps", "1664")
    assert result.code == 0 and "from update 12" in result.err
    assert "total_steps = 1664" in (folder / "experiment.toml").read_text()
