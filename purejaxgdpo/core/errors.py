"""Wrong input: its exceptions, and matching names as people type them."""

import difflib
from collections.abc import Iterable, Mapping
from typing import TypeVar

__all__ = ["InputError"]

Value = TypeVar("Value")


class InputError(ValueError):
    """Something the user gave is wrong. The message names the cause, so the CLI shows no traceback."""


class UnusedSettings(InputError):
    """Some settings would change nothing. A sweep lets them pass where another of its runs uses them."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        return " ".join(f"{name} would have no effect: {reason}." for name, reason in self.reasons.items())


def plain(name: str) -> str:
    """The spelling under which `Total-Steps` and `total_steps` are the same name."""
    return name.strip().casefold().replace("-", "_")


def match(name: object, choices: Iterable[str], what: str) -> str:
    """The choice that `name` means, ignoring case and hyphens. Otherwise an error with the nearest one."""
    name, choices = str(name), list(choices)
    if name in choices:
        return name
    alike = [choice for choice in choices if plain(choice) == plain(name)]
    if len(alike) == 1:
        return alike[0]
    by_spelling = {plain(choice): choice for choice in choices}
    nearest = difflib.get_close_matches(plain(name), by_spelling, n=1, cutoff=0.5)
    hint = f" Did you mean {by_spelling[nearest[0]]!r}?" if nearest else ""
    listed = f" Choose from: {', '.join(choices)}." if choices else " There are none to choose from."
    raise InputError(f"Unknown {what} {name!r}.{hint}{'' if hint and len(choices) > 12 else listed}")


def match_keys(table: Mapping[str, Value], choices: Iterable[str], what: str) -> dict[str, Value]:
    """`table` with each key replaced by the choice it means."""
    choices = list(choices)
    matched: dict[str, Value] = {}
    for key, value in table.items():
        name = match(key, choices, what)
        if name in matched:
            raise InputError(f"The {what} {name!r} is given twice.")
        matched[name] = value
    return matched
