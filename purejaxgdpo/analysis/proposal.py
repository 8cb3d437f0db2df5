"""What `inspect` proposes: a task, and an experiment file that names it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tomli_w

from purejaxgdpo.analysis.terms import Measurements
from purejaxgdpo.envs import Env, task_terms
from purejaxgdpo.runner.experiment import NULL, replaced


class Proposal(NamedTuple):
    task: list[str]
    side_terms: list[str]
    reason: str


def propose(env: Env, measured: Measurements) -> Proposal:
    """Where the names say nothing, the task is the bonus that is hardest to learn: the one that pulls least clearly."""
    table = measured.table.drop(index=env.remainder_term or [])
    bonuses = table[(table["mean"] > 0) & (table["std"] > 0)]
    if task_terms.declared(env):
        task, reason = task_terms.terms(env), "the environment declares it"
    elif task_terms.patterns(env) != task_terms.AS_WRITTEN:
        task, reason = task_terms.terms(env), "a guess from the names"
    elif len(bonuses) and len(table) > 1:
        task, reason = (
            (bonuses["pull"].idxmin(),),
            "a guess, since no name tells: the varying bonus with the least pull",
        )
    else:
        task, reason = task_terms.terms(env), "neither the names nor the signs tell which terms are the task"
    sides = [term for term in table.index if term not in task]
    return Proposal(list(task if sides else task_terms.AS_WRITTEN), sides, reason)


def describe(proposal: Proposal) -> str:
    if not proposal.side_terms:
        return f"Proposed task: the reward as written ({proposal.reason})."
    return (
        f"Proposed task: {', '.join(proposal.task)} ({proposal.reason}).\n"
        f"Side terms, whose units won't matter: {', '.join(proposal.side_terms)}."
    )


def experiment_file(proposal: Proposal, env: str, env_options: Mapping[str, Any]) -> str:
    experiment = {
        "algorithm": "gdpo",
        "env": env,
        "seeds": 4,
        "env_options": replaced(env_options, None, NULL),
        "config": {"task": proposal.task},
    }
    heading = '# `task` names the terms that are learned first. ["*"] is the reward as written.\n'
    return heading + tomli_w.dumps({key: value for key, value in experiment.items() if value})
