"""An algorithm's value heads on an environment: its reward groups, which of them are the task, and its limits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from purejaxgdpo.core import rewards
from purejaxgdpo.core.errors import InputError, match, plain
from purejaxgdpo.core.rewards import RewardGroups
from purejaxgdpo.core.settings import Schedules, is_traced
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


def unused_weights(
    env: Env, groups: RewardGroups, weights: Numbers, priorities: Numbers, schedules: Schedules
) -> dict[str, str]:
    """The entries of reward_weights and group_weights that automatic weights would undo, each with the reason."""
    unused = {}
    is_one_term = groups.is_side & (groups.membership.sum(axis=0) == 1)
    side_terms = {plain(term): term for row, term in enumerate(env.terms) if groups.membership[row, is_one_term].any()}
    switched = [plain(key) for key, values in schedules.items() if not any(map(is_traced, values)) and 0 in values]
    for name, weight in weights.items():
        usual = env.reward_weights[side_terms[plain(name)]] if plain(name) in side_terms else 0
        is_rescaled = usual > 0 and (is_traced(weight) or weight not in (0, usual))
        if is_rescaled and plain(f"reward_weights.{name}") not in switched:
            unused[f"reward_weights.{name}"] = (
                "a side term's units are undone, so only 0 counts. Give it a priority in group_weights, set "
                "side_pull, or add it to the task"
            )
    for name, priority in priorities.items():
        if [plain(name)] == list(map(plain, groups.side)) and (is_traced(priority) or priority not in (0, 1)):
            unused[f"group_weights.{name}"] = "it is the only side group, so side_pull alone decides its weight"
    return unused


def check_constraints(groups: RewardGroups, primary: str | None, bounds: Numbers) -> None:
    if primary is None:
        raise InputError(f"weighting = 'constrained' needs a primary group, one of: {', '.join(groups.names)}.")
    if match(primary, groups.names, "reward group") in [match(name, groups.names, "reward group") for name in bounds]:
        raise InputError(f"The primary group {primary!r} is maximised, so it can't also be in bounds.")
