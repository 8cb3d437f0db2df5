import json

import probes
import pytest
from helpers import PROBES, cli

from purejaxgdpo.analysis import grouping, terms
from purejaxgdpo.runner import experiment, plan


def test_planted_structure_is_found_and_the_proposal_runs(tmp_path):
    path = tmp_path / "dossier é" / "proposal.toml"
    found = json.loads(cli("inspect", f"{PROBES}:planted", "--json", "--out", path).out)
    measured = found["terms"]
    assert {name for name, term in measured.items() if term["dead"]} == {"alive", "unused"}
    assert measured["crash"]["active"] == pytest.approx(0.02, abs=0.005)
    assert measured["fast"]["std"] == pytest.approx(100 * measured["heat"]["std"]) and measured["fast"]["share"] > 0.9
    assert {(a, b) for a, b, _ in found["agree"]} == {("fast", "far"), ("heat", "wear")}
    assert {(a, b) for a, b, _ in found["conflict"]} == {(a, b) for a in ("fast", "far") for b in ("heat", "wear")}

    live = {name: set(members) - {"alive", "unused"} for name, members in found["groups"].items()}
    assert live == {"fast": {"fast", "far"}, "heat": {"heat", "wear"}, "crash": {"crash"}}
    assert found["reward_weights"] == pytest.approx({"far": 1e4, "wear": 1e3}, rel=0.1)
    assert found["native_group_weights"]["heat"] == pytest.approx(0.01, rel=0.1)

    config = plan.make(experiment.read(path)).runs[0].config
    assert {name: list(members) for name, members in config.groups.items()} == found["groups"]
    assert "never overwritten" in cli("inspect", f"{PROBES}:planted", "--out", path).err


def test_an_alive_bonus_is_live_while_episodes_end_and_an_unreached_goal_gets_its_own_group():
    measured = terms.measure(probes.Bandit(lambda action, key: {"alive": 1.0, "goal": 0.0}, ends=True), 2048)
    assert measured.table["dead"].tolist() == [False, True]
    assert grouping.propose(measured).groups == {"alive": ["alive"], "goal": ["goal"]}


@pytest.mark.slow
def test_a_loaded_policy_can_be_inspected(finished):
    result = cli("inspect", "task/point-robot", "--policy", finished, "--run", "1", "--steps", "2e3")
    assert result.code == 0 and "collision" in result.out and 'algorithm = "gdpo"' in result.out
    assert "other observations" in cli("inspect", "task/verifier", "--policy", finished).err
