"""The default rule under real sensors, and on the walkers with their presets. docs/results.md shows them.

The rule was developed with seeds from 100, and was fixed before these were run.
"""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parts.design import ABLATED, EPISODES, QUADRUPED, STEPS

Table = dict[str, Any]
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
GO1 = "playground/Go1JoystickFlatTerrain"
FIRST_SEED = 40

_HARDWARE = tomllib.loads((EXAMPLES / "quadruped" / "hardware.toml").read_text("utf-8"))["env_options"]
# Go1 observes the same quantities in the same order, and has noise of its own on top.
HARDWARE = {"quadruped": (QUADRUPED, _HARDWARE), "go1": (GO1, _HARDWARE | {"critic_only": "state[0:3]"})}
# Added once the others' results were known, to see whether the task's score earns its place.
ADDED = {
    "quadruped-laden": (QUADRUPED, _HARDWARE | {"randomize": _HARDWARE["randomize"] | {"mass": [1.7, 2.3]}}),
    "quadruped-with-go1-body": (f"{Path(__file__).with_name('raw_go1.py')}:RawGo1", _HARDWARE),
}
HARDWARE |= ADDED


def _table(env: str, seeds: int, algorithm: str = "gdpo", **more: Any) -> Table:
    first = {"algorithm": algorithm, "env": env, "seeds": list(range(FIRST_SEED, FIRST_SEED + seeds))}
    return first | {"eval_episodes": EPISODES, "preset_size": "cpu", "max_memory_gb": 0.05} | more


def experiments() -> Iterator[tuple[str, Table]]:
    for name, (env, options) in HARDWARE.items():
        seeds = 2 if name in ADDED else 4
        yield f"{name}-hardware", _table(env, seeds, env_options=options, grid={"side_pull": [0.4, 0.0]})
        yield f"{name}-hardware-no-score", _table(env, 2, ABLATED, env_options=options, config={"kept": {"score": 0}})
    for name in ("ant", "hopper", "walker2d"):  # Halfcheetah's runs are among the parts.
        yield name, _table(f"task/{name}-velocity", 8, config={"total_steps": STEPS[name]})
    yield "rnd", _table("playground/CartpoleSwingupSparse", 4, str(EXAMPLES / "rnd.py"))
