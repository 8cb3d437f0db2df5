"""A gait: when each foot swings, and how high."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from purejaxgdpo.core.errors import InputError, match, match_keys
from purejaxgdpo.core.settings import Positive, coerce

GRAVITY = 9.81
# Strides in a second, over a pendulum's √(g / h), and a swing's height over h. Quick steps lessen a biped's sway.
_OF_BIPEDS, _OF_OTHERS = (0.5, 0.1), (0.42, 0.2)
# A foot's phase, in strides, from its pair's place from the front and whether it is on the right.
_PATTERNS = {
    "trot": lambda pair, is_right: (pair + is_right) / 2,
    "pace": lambda pair, is_right: is_right / 2,
    "bound": lambda pair, is_right: pair / 2,
    "pronk": lambda pair, is_right: 0 * pair,
}


class Gait(NamedTuple):
    pattern: str
    phases: np.ndarray  # Each foot swings for the half of a stride after its phase.
    frequency: float  # Strides in a second.
    lift: float  # The height of a swing, in metres.
    flat_lift: float  # What that is on flat ground.
    sides: np.ndarray  # How far each foot stands to the left of the middle, in metres.


def of(
    places: np.ndarray, height: float, obstacle: float, chosen: str | float | Mapping[str, str | float] | None
) -> Gait:
    """From the feet's `places` [N, 3], and the height of an `obstacle` that they must clear without seeing it.

    `chosen` is a pattern, a frequency, or a table of those and the lift.
    """
    if not isinstance(chosen, Mapping):
        chosen = {} if chosen is None else {"pattern" if isinstance(chosen, str) else "frequency": chosen}
    chosen = match_keys(chosen, ("pattern", "frequency", "lift"), "entry of gait:")
    pattern = match(chosen.get("pattern", "trot"), _PATTERNS, "gait")

    is_right = places[:, 1] < places[:, 1].mean()
    if len(places) == 2 and np.ptp(places[:, 1]) < np.ptp(places[:, 0]):
        raise InputError("Its feet stand one behind the other. The robot must face along x, with y to its left.")
    pairs = np.sum((places[:, 0] > places[:, :1]) & (is_right == is_right[:, None]), axis=1)
    pace, share = _OF_BIPEDS if len(places) == 2 else _OF_OTHERS
    rise = max(1.0, 1.25 * obstacle / (share * height))
    frequency = pace * math.sqrt(GRAVITY / height) / rise**0.25  # A high step takes longer.
    lift = coerce(Positive, chosen.get("lift", round(rise * share * height, 3)), "gait.lift")
    return Gait(
        pattern,
        _PATTERNS[pattern](pairs, is_right) % 1,
        coerce(Positive, chosen.get("frequency", round(frequency, 2)), "gait.frequency"),
        lift,
        lift / rise,
        places[:, 1] - places[:, 1].mean(),
    )
