"""What `inspect` proposes: a task, and an experiment file that names it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tomli_w

from purejaxgdpo.envs import Env, briefing, task_terms
from purejaxgdpo.runner.experiment import NULL, replaced


class Proposal(NamedTuple):
    task: list[str]
    side_terms: list[str]
    reason: str


def propose(env: Env) -> Proposal:
    """The task that `train` would take."""
    task = task_terms.terms(env)
    sides = [term for term in env.terms if term not in (*task, env.remainder_term)]
    if task_terms.declared(env):
        reason = "the environment declares it"
    elif sides:
        reason = "they are a joystick's tracking terms"
    else:
        reason = f"no task is named; to name one, try {briefing.task_flag(env)}"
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
