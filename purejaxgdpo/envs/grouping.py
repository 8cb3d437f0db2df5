"""An algorithm's value heads on an environment: its reward groups, which of them are the task, and its limits."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

from purejaxgdpo.core import rewards
from purejaxgdpo.core.errors import InputError, match, plain
from purejaxgdpo.core.rewards import RewardGroups
from purejaxgdpo.envs import limits, task_terms
from purejaxgdpo.envs.protocol import Env

Numbers = Mapping[str, float]


def of(
    env: Env,
    groups: Mapping[str, Sequence[str]],
    task: Sequence[str] | None,
    weights: Numbers,
    at_most: Numbers,
    at_least: Numbers,
) -> RewardGroups:
    """What these settings mean. With None for the `task`, no group is a side group."""
    found = rewards.partition(env.terms, groups, env.remainder_term)
    found = found if task is None else found.with_task(task_terms.mask(env, task))
    return completed(found, env, weights, at_most, at_least)


def completed(groups: RewardGroups, env: Env, weights: Numbers, at_most: Numbers, at_least: Numbers) -> RewardGroups:
    """With the terms' `weights`, and a head for each limit."""
    groups = groups.with_limits(limits.resolve(env, at_most, at_least))
    return replace(groups, term_weights=rewards.term_weights(env.reward_weights, weights))


def check_priorities(groups: RewardGroups, priorities: Numbers) -> None:
    groups.vector(priorities, 1.0)  # It checks each name.
    if len(groups.side) == 1 and plain(groups.side[0]) in map(plain, priorities):
        notice = f"As the only side group, {groups.side[0]} has no use for a priority. Set side_pull."
        warnings.warn(notice, stacklevel=2)


def check_constraints(groups: RewardGroups, primary: str | None, bounds: Numbers) -> None:
    if primary is None:
        raise InputError(f"weighting = 'constrained' needs a primary group, one of: {', '.join(groups.names)}.")
    if match(primary, groups.names, "reward group") in [match(name, groups.names, "reward group") for name in bounds]:
        raise InputError(f"The primary group {primary!r} is maximised, so it can't also be in bounds.")
