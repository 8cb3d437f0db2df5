"""What a rule is."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Rule(NamedTuple):
    """`init(size)` gives the state for so many groups or terms. `update(state, ...)` gives the result and the next."""

    init: Callable[[int], Any]
    update: Callable[..., tuple[Any, Any]]


def stateless(function: Callable[..., Any]) -> Rule:
    """A rule that remembers nothing."""
    return Rule(lambda size: (), lambda state, *inputs: (function(*inputs), state))
