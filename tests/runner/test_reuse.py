import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, SMALL, cli, outcome, saved_arrays, spawn, summary

import purejaxgdpo
from purejaxgdpo.runner.storage import flat_state

FORMAT_1 = ROOT / "tests" / "data" / "format-1"


def test_a_new_process_repeats_the_final_evaluation(finished):
    assert json.loads(outcome(spawn("evaluate", finished, "--json")).out) == {"runs": summary(finished)["runs"]}
    greedy = json.loads(cli("evaluate", finished, "--json", "--greedy", "--episodes", "2").out)["runs"]
    assert greedy[0]["rewards"]["energy"] > 0.1 * summary(finished)["runs"][0]["rewards"]["energy"]


def test_a_loaded_policy_has_its_normaliser_and_its_action_mapping(finished):
    policy, saved = purejaxgdpo.load_policy(str(finished), run=2), {k: v[2] for k, v in saved_arrays(finished).items()}
    observations = np.random.default_rng(0).normal(size=(2, 5, 14)).astype(np.float32)
    x = np.clip(
        (observations - saved["observation_stats/mean"]) / np.sqrt(saved["observation_stats/variance"] + 1e-8), -10, 10
    )
    x = np.tanh(x @ saved["actor/params/hidden_0/kernel"] + saved["actor/params/hidden_0/bias"])
    expected = x @ saved["actor/params/output/kernel"] + saved["actor/params/output/bias"]
    np.testing.assert_allclose(policy(observations), expected, atol=1e-5)
    np.testing.assert_allclose(policy(observations[0, 0].tolist()), expected[0, 0], atol=1e-5)
    noise = policy(np.tile(observations[0, 0], (4000, 1)), jax.random.key(0)) - expected[0, 0]
    np.testing.assert_allclose(noise.std(axis=0), np.exp(saved["actor/params/log_std"]), rtol=0.05)
    with pytest.raises(purejaxgdpo.InputError, match="runs are 0 to 2"):
        purejaxgdpo.load_policy(finished, run=3)


def test_fine_tuning_starts_from_the_old_weights_and_needs_the_old_folder_no_longer(finished, tmp_path):
    old, new = shutil.copytree(finished, tmp_path / "old"), tmp_path / "new"
    assert cli(*SMALL, "--init-from", old, "--from-run", "1", "--learning-rate", "0", "--out", new).code == 0
    shutil.rmtree(old)
    for saved in ("checkpoints", "policies"):  # As if it had been killed at once.
        shutil.rmtree(new / saved)
    (new / "summary.json").unlink()
    assert cli("resume", new).code == 0
    before, after = saved_arrays(finished), saved_arrays(new)
    for name in ["actor/params/output/kernel", "critic/params/hidden_0/kernel"]:
        np.testing.assert_array_equal(after[name], np.stack([before[name][1]] * 3))
    assert (after["observation_stats/weight"] == 24).all()
    for name in ("return_stats/weight", "advantage_stats/weight"):  # The reward may have changed, so none is old.
        assert after[name].max() <= 12

    result = cli(*SMALL, "--init-from", finished, "--hidden-sizes", "4", "--out", tmp_path / "narrow")
    assert result.code == 2 and "hidden_sizes" in result.err


@pytest.mark.slow
def test_a_loaded_policy_can_be_the_frozen_reference(finished, tmp_path):
    assert "kl_reference" in cli(*SMALL, "--reference-from", finished, "--out", tmp_path).err
    assert cli(*SMALL, "--reference-from", finished, "--kl-reference", "frozen", "--out", tmp_path).code == 0
    old, new = saved_arrays(finished), saved_arrays(tmp_path)
    for field, place in [("actor", "reference/0"), ("observation_stats", "reference/1")]:
        for name, rows in flat_state.under(old, field).items():
            np.testing.assert_array_equal(new[place + name][2], rows[0])


def test_a_folder_with_no_checkpoint_says_what_to_do(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "policies"))
    result = cli("evaluate", folder)
    assert result.code == 2 and "no checkpoint" in result.err and "resume" in result.err


@pytest.mark.slow
def test_a_format_1_folder_evaluates_and_resumes(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    stored = pd.read_csv(folder / "metrics.csv")
    runs = json.loads(cli("evaluate", folder, "--json", "--greedy").out)["runs"]
    assert [run["status"] for run in runs] == ["unfinished"] * 2
    assert all(run["rewards"]["progress"] > 1 for run in runs)  # An untrained policy stays where it is.

    assert cli("resume", folder).code == 0
    metrics = pd.read_csv(folder / "metrics.csv")
    pd.testing.assert_frame_equal(metrics[: len(stored)][stored.columns], stored, check_dtype=False)
    assert metrics.query("run == 1")["update"].tolist() == list(range(1, 21))
    assert [run["status"] for run in summary(folder)["runs"]] == ["finished"] * 2
