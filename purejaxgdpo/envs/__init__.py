"""Environments with named reward terms."""

from purejaxgdpo.core.spaces import Box, Discrete
from purejaxgdpo.envs.protocol import Env, Step
from purejaxgdpo.envs.registry import make, names
from purejaxgdpo.envs.robots import robot_settings
from purejaxgdpo.envs.rollout.episodes import evaluate

__all__ = ["Box", "Discrete", "Env", "Step", "evaluate", "make", "names", "robot_settings"]
