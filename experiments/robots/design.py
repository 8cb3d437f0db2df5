"""A humanoid and an arm: `gdpo` with no weights, beside `ppo` with Playground's. Both have the same settings."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROBOTS = {"humanoid": ("BerkeleyHumanoidJoystickFlatTerrain", 10_000_000), "arm": ("PandaPickCube", 15_000_000)}
ABLATED = Path(__file__).resolve().parents[1] / "study" / "ablated.py"


def _runs(name: str, method: str, algorithm: str, **config: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    task, steps = ROBOTS[name]
    for seed in (0, 1):  # One at a time, so that each has a core to itself.
        table = {"algorithm": algorithm, "env": f"playground/{task}", "seeds": [seed], "eval_episodes": 128}
        yield f"{name}-{method}.0.{seed}", table | {"preset_size": "cpu", "config": {"total_steps": steps, **config}}


def experiments() -> Iterator[tuple[str, dict[str, Any]]]:
    for name in ROBOTS:
        for algorithm in ("gdpo", "ppo"):
            yield from _runs(name, algorithm, algorithm)
    yield from _runs("humanoid", "no-wait", str(ABLATED), kept={"wait": 0.0})
