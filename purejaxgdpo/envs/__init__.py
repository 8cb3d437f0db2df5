"""Environments with named reward terms."""

from purejaxgdpo.core.spaces import Box, Discrete
from purejaxgdpo.envs.episodes import evaluate
from purejaxgdpo.envs.protocol import Env, Step
from purejaxgdpo.envs.registry import make, names
from purejaxgdpo.envs.robots import robot_settings

__all__ = ["Box", "Discrete", "Env", "Step", "evaluate", "make", "names", "robot_settings"]
