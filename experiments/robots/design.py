"""A humanoid and an arm: `gdpo` with no weights, beside `ppo` with Playground's. Each has its preset."""

from collections.abc import Iterator, Sequence
from typing import Any

ROBOTS = {"humanoid": ("BerkeleyHumanoidJoystickFlatTerrain", 10_000_000), "arm": ("PandaPickCube", 15_000_000)}


def _runs(
    name: str, method: str, algorithm: str, seeds: Sequence[int], **config: Any
) -> Iterator[tuple[str, dict[str, Any]]]:
    task, steps = ROBOTS[name]
    for seed in seeds:  # One at a time, so that each has a core to itself.
        table = {"algorithm": algorithm, "env": f"playground/{task}", "seeds": [seed], "eval_episodes": 128}
        yield f"{name}-{method}.0.{seed}", table | {"preset_size": "cpu", "config": {"total_steps": steps, **config}}


def experiments() -> Iterator[tuple[str, dict[str, Any]]]:
    for name in ROBOTS:
        yield from _runs(name, "ppo", "ppo", (0, 1))
    yield from _runs("arm", "gdpo", "gdpo", (0, 1))
    yield from _runs("humanoid", "gdpo", "gdpo", (30, 31))  # Lower seeds were known when the rule was last changed.
