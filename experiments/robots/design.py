"""Playground's humanoid: `gdpo` with no weights, beside `ppo` with Playground's. Each has its preset."""

from collections.abc import Iterator
from typing import Any

HUMANOID = "playground/BerkeleyHumanoidJoystickFlatTerrain"
SEEDS = {"ppo": (0, 1), "gdpo": (30, 31)}  # Lower seeds were known when the rule was last changed.


def experiments() -> Iterator[tuple[str, dict[str, Any]]]:
    for algorithm, seeds in SEEDS.items():
        for seed in seeds:  # One at a time, so that each has a core to itself.
            table = {"algorithm": algorithm, "env": HUMANOID, "seeds": [seed], "eval_episodes": 128}
            yield (
                f"humanoid-{algorithm}.0.{seed}",
                table | {"preset_size": "cpu", "config": {"total_steps": 10_000_000}},
            )
