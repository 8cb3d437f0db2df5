"""Multi-reward reinforcement learning in JAX. Start at `purejaxgdpo.envs` and `purejaxgdpo.algorithms`."""

from purejaxgdpo.core.errors import InputError

__all__ = ["InputError"]
