"""A humanoid and an arm: `gdpo` with no weights, beside `ppo` with Playground's. Both have the same settings."""

from collections.abc import Iterator
from typing import Any

ROBOTS = {"humanoid": ("BerkeleyHumanoidJoystickFlatTerrain", 10_000_000), "arm": ("PandaPickCube", 15_000_000)}


def experiments() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, (task, steps) in ROBOTS.items():
        for algorithm in ("gdpo", "ppo"):
            for seed in (0, 1):  # One at a time, so that each has a core to itself.
                table = {"algorithm": algorithm, "env": f"playground/{task}", "seeds": [seed], "eval_episodes": 128}
                yield f"{name}-{algorithm}.0.{seed}", table | {"preset_size": "cpu", "config": {"total_steps": steps}}
