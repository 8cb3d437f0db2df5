"""The names of an observation's and an action's entries, wherever the environment tells them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from purejaxgdpo.analysis.episodes import motion, table
from purejaxgdpo.core.errors import plain
from purejaxgdpo.envs import Env, mirrors
from purejaxgdpo.envs.adapters import legged_adapter
from purejaxgdpo.legged.terrain import SCAN

if TYPE_CHECKING:
    from purejaxgdpo.envs.tasks.legged import Legged


def of_observation(env: Env) -> dict[int, str]:
    """By place in the flat observation. An entry with no name has its number."""
    task, slots = legged_adapter.task_of(env), table.observed(env)
    declared = _of_robot(task) if task else (mirrors.declaration(env) or {}).get("observation")
    by_key = {plain(key): x for key, x in declared.items()} if isinstance(declared, Mapping) else None
    found = []
    for slot in slots.values():
        own = _unsigned(declared if by_key is None else by_key.get(plain(slot.key)))
        found.append(own[slot.entry] if slot.entry < len(own) else table.slot_name(slot))
    return dict(zip(slots, motion.distinct(found), strict=True))


def of_actions(env: Env, usual: Sequence[str]) -> Sequence[str]:
    """The mirror's names, in place of `usual` ones that are only numbers."""
    own = _unsigned((mirrors.declaration(env) or {}).get("action"))
    return motion.distinct(own) if len(own) == len(usual) and all(map(str.isdigit, usual)) else usual


def _unsigned(declared: object) -> list[str]:
    """A mirror's names, without the signs before them. One that is declared by numbers has none."""
    if isinstance(declared, list | tuple) and all(isinstance(name, str) for name in declared):
        return [name.strip().lstrip("-−+") for name in declared]
    return []


def _of_robot(task: "Legged") -> dict[str, list[str]]:
    """For a robot from its model file, in the order in which its task observes."""
    joints, axes = task.robot.names(task.robot.servos.joints), ("x", "y", "z")
    entries = {
        "base_ang_vel": axes,
        "projected_gravity": axes,
        "joint_pos": joints,
        "joint_vel": joints,
        "actions": joints,
        "command": ("forward", "sideways", "turning"),
        "clock": ("sin", "cos"),
    }
    clip = {"joint_pos": joints, "joint_vel": joints, "height": ("z",), "velocity": axes, "spin": axes}
    clip |= {"forward_axis": axes, "left_axis": axes}
    return {
        "obs": [f"{part}/{entry}" for part in task.observation_names for entry in entries.get(part, ())],
        "reference": [f"clip's {part}/{entry}" for part, own in clip.items() for entry in own],
        "scan": [f"ground at {x:.1f}, {y:.1f} treads" for x, y in SCAN],
    }
