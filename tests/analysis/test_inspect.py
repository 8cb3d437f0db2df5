import json

import jax
import probes
import pytest
from helpers import PROBES, cli

from purejaxgdpo.analysis import proposal, terms
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import plan


def test_planted_structure_is_found_and_the_proposal_runs(tmp_path):
    path = tmp_path / "dossier é" / "proposal.toml"
    found = json.loads(cli("inspect", f"{PROBES}:planted", "--json", "--out", path).out)
    measured = found["terms"]
    assert {name for name, term in measured.items() if term["dead"]} == {"alive", "unused"}
    assert measured["crash"]["active"] == pytest.approx(0.02, abs=0.005)
    assert measured["fast"]["std"] == pytest.approx(100 * measured["heat"]["std"]) and measured["fast"]["share"] > 0.9
    assert {(a, b) for a, b, _ in found["agree"]} == {("fast", "far"), ("heat", "wear")}
    assert {(a, b) for a, b, _ in found["conflict"]} == {(a, b) for a in ("fast", "far") for b in ("heat", "wear")}

    assert (found["task"], found["side_terms"][:2]) == (["*"], [])  # Nothing is guessed from sizes.
    assert plan.make(experiment.read(path)).runs[0].side_terms == ()
    assert "never overwritten" in cli("inspect", f"{PROBES}:planted", "--out", path).err


def test_an_alive_bonus_is_live_while_episodes_end_and_the_declared_task_is_proposed():
    env = probes.Bandit(lambda action, key: {"alive": 1.0, "goal": 0.0}, ends=True)
    measured = terms.measure(env, 2048)
    assert measured.table["dead"].tolist() == [False, True]
    env.task = ("goal",)
    assert proposal.propose(env)[:2] == (["goal"], ["alive"])


def test_noise_has_a_pull_of_about_one_and_a_cost_of_the_action_far_more_in_any_units():
    def rewards(action, key):
        return {"luck": jax.random.normal(key), "effort": -action[0], "watts": -1e4 * action[0]}

    pulls = terms.measure(probes.Bandit(rewards), 8192).table["pull"]
    assert (
        0.4 < pulls["luck"] < 2 and pulls["effort"] > 8 and pulls["watts"] == pytest.approx(pulls["effort"], rel=1e-3)
    )


@pytest.mark.slow
def test_a_loaded_policy_can_be_inspected(finished):
    result = cli("inspect", "task/point-robot", "--policy", finished, "--run", "1", "--steps", "2e3")
    assert result.code == 0 and "collision" in result.out and 'algorithm = "gdpo"' in result.out
    assert "other observations" in cli("inspect", "task/verifier", "--policy", finished).err
