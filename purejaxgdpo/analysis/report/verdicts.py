"""A limit's verdict in words, with the size and the unit of what was reached."""

from collections.abc import Mapping, Sequence

from purejaxgdpo.core.settings import Target


def limit_text(target: Target, unit: str) -> str:
    """Such as "at most 60 W"."""
    return " and ".join(f"{side.replace('_', ' ')} {_sized(f'{x:g}', unit)}" for side, x in _bounds(target).items())


def worst_text(targets: Sequence[Target], unit: str) -> str:
    """Such as "58 W, under 60 W", for the seed and the kind of actions that came off worst."""
    reached = [(target["value"], "") for target in targets]
    reached += [(target.get("greedy"), " with greedy actions") for target in targets]
    cases = [
        (value - bound if side == "at_most" else bound - value, value, bound, actions)
        for value, actions in reached
        for side, bound in _bounds(targets[0]).items()
        if value is not None
    ]
    if not cases:
        return "no value"
    _, value, bound, actions = max(cases, key=lambda case: case[0])
    relation = "under" if value < bound else "over" if value > bound else "exactly"
    text = f"{_sized(_apart(value, bound), unit)}{actions}, {relation} {_sized(f'{bound:g}', unit)}"
    return f"at worst {text}" if len(targets) > 1 else text


def _bounds(target: Target) -> Mapping[str, float]:
    sides = {"at_least": target.get("at_least"), "at_most": target.get("at_most")}
    return {side: bound for side, bound in sides.items() if bound is not None}


def _sized(number: str, unit: str) -> str:
    return f"{number} {unit}".rstrip()


def _apart(value: float, bound: float) -> str:
    """With three digits, or as many as show on which side of the bound it lies."""
    for digits in range(3, 17):
        rounded = float(f"{value:.{digits}g}")
        if (rounded - bound) * (value - bound) > 0:
            return f"{rounded:.15g}"
    return f"{value:g}"
