"""Parts of a method that have a memory. Each is pure, with a small state of its own, as an optimiser is in optax."""

from purejaxgdpo.rules.rule import Rule

__all__ = ["Rule"]
