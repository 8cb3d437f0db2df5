"""An episode's commands and its end, in training and in driving alike. Arrays may be NumPy's or JAX's."""

import math
from typing import Any

import numpy as np

EPISODE_STEPS = 500
CHANGE_CHANCE = 1 / 250  # At each step.
STANDING_SHARE = 0.15  # Of the commands, which are all zeros.
TOP_TURNING = 1.0  # In rad/s.
LOWEST_TRUNK, STEEPEST_TILT = 0.6, 0.8  # A share of the standing height, and radians.


def top_command(top_speed: float) -> np.ndarray:
    """Forwards, sideways and turning."""
    return np.array([top_speed, top_speed / 2, TOP_TURNING], np.float32)


def command(uniform: Any, top_speed: float) -> Any:
    """From four random numbers between 0 and 1."""
    return (2 * uniform[:3] - 1) * top_command(top_speed) * (uniform[3] > STANDING_SHARE)


def has_fallen(share_of_height: Any, down: Any) -> Any:
    return (share_of_height < LOWEST_TRUNK) | (-down[2] < math.cos(STEEPEST_TILT))
