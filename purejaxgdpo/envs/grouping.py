"""An algorithm's value heads on an environment: its reward groups, which of them are the task, and its limits."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from purejaxgdpo.core import rewards
from purejaxgdpo.core.errors import plain
from purejaxgdpo.core.rewards import RewardGroups
from purejaxgdpo.envs import limits, task_terms
from purejaxgdpo.envs.protocol import Env

Table = Mapping[str, Any]


def of(env: Env, groups: Table, task: Sequence[str] | None, weights: Table, at_most: Table, at_least: Table) -> Any:
    """The `RewardGroups` that these settings mean. With None for the `task`, no group is a side group."""
    found = rewards.partition(env.terms, groups, env.remainder_term)
    found = found if task is None else found.with_task(task_terms.mask(env, task))
    return completed(found, env, weights, at_most, at_least)


def completed(groups: RewardGroups, env: Env, weights: Table, at_most: Table, at_least: Table) -> RewardGroups:
    """With the terms' `weights`, and a head for each limit."""
    bounds = limits.resolve(env, at_most, at_least)
    groups = groups.plus([limit.head for limit in bounds])
    return replace(groups, limits=bounds, term_weights=rewards.term_weights(env.reward_weights, weights))


def check_priorities(groups: RewardGroups, priorities: Table) -> None:
    groups.vector(priorities, 1.0)  # It checks each name.
    if len(groups.side) == 1 and plain(groups.side[0]) in map(plain, priorities):
        notice = f"As the only side group, {groups.side[0]} has no use for a priority. Set side_pull."
        warnings.warn(notice, stacklevel=2)
