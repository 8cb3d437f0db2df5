"""Environments with named reward terms."""

from purejaxgdpo.core.spaces import Box, Discrete
from purejaxgdpo.envs.mirrors import mirrored
from purejaxgdpo.envs.protocol import Env, Step
from purejaxgdpo.envs.protocol import EnvLike as EnvLike
from purejaxgdpo.envs.registry import as_env as as_env
from purejaxgdpo.envs.registry import make, names
from purejaxgdpo.envs.robots import robot_settings
from purejaxgdpo.envs.rollout.episodes import evaluate
from purejaxgdpo.envs.teaching import with_teacher

__all__ = ["Box", "Discrete", "Env", "Step", "evaluate", "make", "mirrored", "names", "robot_settings", "with_teacher"]
