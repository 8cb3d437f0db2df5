"""Limits on the mean per step of a raw term or a metric: what their names mean, their values, and their verdicts."""

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core import moments
from purejaxgdpo.core.errors import InputError, match, plain
from purejaxgdpo.core.lagrangian import Limit, Side
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.settings import Target
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.envs.rollout.stepping import Transition

_OF_EPISODES = ("return", "episode_length", "fall_rate", "goal_rate")


def resolve(env: Env, at_most: Mapping[str, float], at_least: Mapping[str, float]) -> tuple[Limit, ...]:
    """Checked, and sorted so that the order in which they were written changes nothing."""
    limits: dict[tuple[str, str], Limit] = {}
    sides: dict[Side, Mapping[str, float]] = {"at_most": at_most, "at_least": at_least}
    for side, table in sides.items():
        for typed, bound in table.items():
            name, column = quantity(env, typed, side)
            if (side, name) in limits:
                raise InputError(f"{side} gives {name!r} twice.")
            kind, _, member = column.partition("/")
            place = (env.terms if kind == "per_step" else env.metric_names).index(member)
            limits[side, name] = Limit(side, name, column, bound, place)
    refuse_contradictions(limits.values())
    return tuple(limits[key] for key in sorted(limits))


def refuse_contradictions(limits: Iterable[Limit]) -> None:
    bounds = {(x.side, x.name): x.bound for x in limits if not isinstance(x.bound, jax.core.Tracer)}
    for (side, name), least in bounds.items():
        if side == "at_least" and least > (most := bounds.get(("at_most", name), least)):
            raise InputError(f"The limits on {name!r} contradict each other: at least {least}, at most {most}.")


def quantity(env: Env, typed: str, side: str) -> tuple[str, str]:
    """Its shortest name, and its column. A name that is both a term's and a metric's needs the column's prefix."""
    both = set(env.terms) & set(env.metric_names)
    kinds = (("per_step", env.terms), ("metrics", env.metric_names))
    names = {f"{kind}/{x}": f"{kind}/{x}" if x in both else x for kind, members in kinds for x in members}
    if typed in names and typed not in names.values():
        return names[typed], typed
    for name in both:
        if plain(name) == plain(typed):
            raise InputError(f"{side}: {name!r} is both a term and a metric. Write per_step/{name} or metrics/{name}.")
    columns = {name: column for column, name in names.items()}
    name = match(typed, columns, f"term or metric in {side}:")
    return name, columns[name]


def whole_episode_column(env: Env, typed: str) -> str | None:
    if typed.startswith("rewards/"):
        return f"rewards/{match(typed.removeprefix('rewards/'), env.terms, 'reward term')}"
    is_taken = plain(typed) in map(plain, (*env.terms, *env.metric_names))
    return plain(typed) if plain(typed) in _OF_EPISODES and not is_taken else None


def of_episodes(env: Env, at_most: Mapping[str, float], at_least: Mapping[str, float]) -> list[Limit]:
    """Those of training, on means per step, and also on `rewards/TERM` and the other results of whole episodes."""
    sides: dict[Side, Mapping[str, float]] = {"at_most": at_most, "at_least": at_least}
    per_step = [
        {name: x for name, x in table.items() if not whole_episode_column(env, name)} for table in sides.values()
    ]
    whole = [
        Limit(side, column, column, bound)
        for side, table in sides.items()
        for name, bound in table.items()
        if (column := whole_episode_column(env, name))
    ]
    refuse_contradictions(whole)
    return [*resolve(env, *per_step), *whole]


def measure(limits: Iterable[Limit], steps: Transition) -> tuple[Array, Array, Moments]:
    """[T, N, L]: each limited quantity at each step, and whether the step had one. Then their moments."""
    pairs = [_value(limit, steps) for limit in limits]
    values, known = (jnp.stack(parts, axis=-1) for parts in zip(*pairs, strict=True))
    return values, known, jax.vmap(moments.measure, in_axes=-1)(values, known)


def _value(limit: Limit, steps: Transition) -> tuple[Array, Array]:
    """An infinite one counts as well outside the bound."""
    if limit.column.startswith("per_step/"):
        return steps.rewards[..., limit.place], steps.valid
    value, count = jnp.moveaxis(steps.readings[..., limit.place], -1, 0)
    known, is_infinite = steps.valid & (count > 0), steps.valid & steps.is_infinite[..., limit.place]
    size = jnp.abs(limit.bound) + moments.measure(value, known).magnitude
    broken = limit.bound - 3 * limit.sign * jnp.where(size > 0, size, 1.0)
    return jnp.where(is_infinite, broken, value), known | is_infinite


def verdicts(limits: tuple[Limit, ...], results: Mapping[str, float | None]) -> dict[str, Target]:
    """For each limited quantity: its value among an evaluation's columns, whether that meets it, and its bounds.

    A metric that lacks a value on some steps also has their share, as `left_out`. One that was infinite meets nothing.
    Where the `greedy` policy was played too, the limit must hold for both.
    """
    targets: dict[str, Target] = {}
    for limit in limits:
        value = results[limit.column]
        target = targets.setdefault(limit.name, {"value": value, "met": True})
        target["met"] &= limit.is_met_by(value)
        if (column := f"greedy/{limit.column}") in results:
            target["greedy"] = results[column]
            target["met"] &= limit.is_met_by(results[column]) and not results.get(f"greedy/infinite/{limit.column}")
        target[limit.side] = limit.bound
        for key in ("left_out", "infinite"):
            if share := results.get(f"{key}/{limit.column}"):
                target[key] = share
        target["met"] &= "infinite" not in target
    return targets
