"""The default rule under real sensors, with today's presets, and at an accelerator's size. docs/auto.md shows them.

The rule was developed with seeds from 100, and was fixed before these were run.
"""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from walkers.design import EPISODES, HERE, ROBOTS

Table = dict[str, Any]
EXAMPLES, ABLATED = Path(__file__).resolve().parents[2] / "examples", str(HERE / "ablated.py")
QUADRUPED, GO1 = str(ROBOTS["quadruped"].raw_env), ROBOTS["go1"].env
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
WALKERS = ("halfcheetah", "ant", "hopper", "walker2d")
ON_AN_ACCELERATOR = {"quadruped": QUADRUPED, "ant": ROBOTS["ant"].env}
ACCELERATOR_STEPS = 12_500_000  # A quarter of that size's budget, since a CPU needs half an hour for all of it.


def _table(env: str, seeds: int, algorithm: str = "gdpo", **more: Any) -> Table:
    first = {"algorithm": algorithm, "env": env, "seeds": list(range(FIRST_SEED, FIRST_SEED + seeds))}
    return first | {"eval_episodes": EPISODES, "preset_size": "cpu", "max_memory_gb": 0.05} | more


def experiments() -> Iterator[tuple[str, Table]]:
    for name, (env, options) in HARDWARE.items():
        seeds = 2 if name in ADDED else 4
        yield f"{name}-hardware", _table(env, seeds, env_options=options, grid={"side_pull": [0.4, 0.0]})
        yield f"{name}-hardware-no-score", _table(env, 2, ABLATED, env_options=options, config={"kept": {"score": 0}})
    for name in WALKERS[1:]:  # The study has halfcheetah's, whose preset it keeps.
        yield name, _table(ROBOTS[name].env, 8, config={"total_steps": ROBOTS[name].steps})
    for name, env in ON_AN_ACCELERATOR.items():
        yield (
            f"{name}-accelerator",
            _table(env, 1, preset_size="accelerator", config={"total_steps": ACCELERATOR_STEPS}),
        )
    yield "rnd", _table("playground/CartpoleSwingupSparse", 4, str(EXAMPLES / "rnd.py"))
