"""Each rule fires on a real run that has its fault. test_learning.py checks that none fires on the presets."""

import pytest
from helpers import PROBES, cli, sweep

from purejaxgdpo.analysis import diagnosis, results


def symptoms(folder):
    return {(finding.where, finding.symptom) for finding in diagnosis.diagnose(results.load([folder]))}


def test_an_unheard_group_a_wild_one_and_a_traded_term(tmp_path):
    folder, result = sweep(
        tmp_path,
        f"""algorithm = "gdpo"
        env = '{PROBES}:faulty'
        [config]
        total_steps = 25_600
        num_envs = 16
        rollout_steps = 16
        hidden_sizes = []
        gamma = 0
        learning_rate = 3e-3
        minibatches = 1
        group_weights = {{ traded = 1e-4, spiky = 0.05 }}
        """,
    )
    assert {
        ("group traded", "its advantage stays near 0"),
        ("group spiky", "it swings wildly"),
        ("term traded", "it falls while the total rises"),
    } <= symptoms(folder)
    assert not any(where.endswith("gain") for where, _ in symptoms(folder))
    assert "group traded, from step " in result.out and "Remedy: raise its weight" in result.out
    assert cli("report", folder).code == 0 and "it swings wildly" in (folder / "report.html").read_text("utf-8")


@pytest.fixture(scope="module")
def fine_tunings(tmp_path_factory):
    """A trained point robot, trained on in three ways that share one compilation."""
    home = tmp_path_factory.mktemp("fine-tunings")
    start = """algorithm = "gdpo"
    env = "task/point-robot"
    {}
    [config]
    total_steps = 102_400
    num_envs = 64
    hidden_sizes = [32]
    warmup_steps = 0
    drift_ratio = 1e9
    {}"""
    sweep(home, start.format("", "learning_rate = 3e-3"), "old")
    changes = {
        "gently": "learning_rate = 3e-4",
        "rescaled": "learning_rate = 3e-3\nreward_weights = {energy = 1e-3, smoothness = 1e-3}\nema_decay = 0.999",
        "harshly": "learning_rate = 0.3",
    }
    return {name: sweep(home, start.format('init_from = "old"', change), name)[0] for name, change in changes.items()}


@pytest.mark.slow
def test_lagging_statistics_a_climbing_kl_and_a_collapse(fine_tunings):
    found = {name: symptoms(folder) for name, folder in fine_tunings.items()}
    assert not found["gently"]
    assert ("group effort", "its normalised deviation is far from 1") in found["rescaled"]
    assert {("the policy", "the KL climbs"), ("the return", "it collapses in the first updates")} <= found["harshly"]
