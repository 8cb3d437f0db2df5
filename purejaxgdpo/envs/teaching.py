"""Giving an environment a teacher: a trained policy that acts on this environment's flat observation."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core.contract import Policy, PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import observations
from purejaxgdpo.envs.observations import Slot
from purejaxgdpo.envs.protocol import Env


def with_teacher(env: Env, teacher: Any) -> Env:
    """`env` with the attribute `teacher`, which `distill` needs. The `teacher` is one that `load_policy` gave."""
    return taught(env, Policy(teacher.act, teacher.memory), teacher.interface, observations.slots(teacher.env))


def taught(env: Env, policy: Policy, interface: Env, slots: Sequence[Slot]) -> Env:
    """The `policy` was trained with the actions of `interface`, and with these `slots` as its flat observation."""
    if repr(interface.action_space) != repr(env.action_space):
        raise InputError(f"The teacher's actions are {interface.action_space}, and the student's {env.action_space}.")
    places = {slot: place for place, slot in enumerate(observations.slots(env))}
    seen = slots[: interface.actor_inputs]
    theirs, ours = (Counter(slot.key for slot in side if not slot.age) for side in (slots, places))
    if other := [slot.key for slot in seen if theirs[slot.key] != ours[slot.key]]:
        sizes = f"{theirs[other[0]]} entries for the teacher, and {ours[other[0]] or 'none'} for the student"
        raise InputError(f"{other[0]!r} has {sizes}. Both need the same environment.")
    if old := [slot for slot in seen if slot not in places]:
        raise InputError(
            f"The teacher sees a history of {old[0].age + 1} of {old[0].key!r}. The student's environment only keeps "
            "that of what its own actor sees, so it needs at least that history, with none of those entries hidden."
        )
    picked = np.array([places[slot] for slot in seen])

    def act(memory: PyTree, observation: Array, key: Array | None) -> tuple[PyTree, Array]:
        return policy.act(memory, jnp.pad(observation[picked], (0, len(slots) - len(seen))), key)

    env = copy.copy(env)
    vars(env)["teacher"] = Policy(act, policy.memory)
    return env


def teacher_of(env: Env) -> Policy:
    if not hasattr(env, "teacher"):
        raise InputError("From Python, give the environment its teacher: envs.with_teacher(env, load_policy(FOLDER)).")
    return env.teacher
