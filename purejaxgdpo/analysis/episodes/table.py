"""One episode as a table, with a row for each step."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import mujoco
import numpy as np
import pandas as pd

from purejaxgdpo.analysis.episodes import motion, trunk
from purejaxgdpo.analysis.episodes.motion import Motion
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.settings import Count, coerce
from purejaxgdpo.envs import Env, observations
from purejaxgdpo.envs.adapters import legged_adapter
from purejaxgdpo.envs.observations import Slot
from purejaxgdpo.runner.evaluation import trained
from purejaxgdpo.runner.evaluation.recorder import Recorder, Recording
from purejaxgdpo.runner.experiment import Seed

__all__ = ["trace"]

_MOST_OBSERVED = 512  # More than this is a picture.


def trace(
    folder: str | PathLike,
    run: int = 0,
    steps: int | None = None,
    seed: int = 0,
    greedy: bool = False,
    preference: Mapping[str, float] | None = None,
    checkpoint: str | float = "last",
    env_options: Mapping[str, Any] = {},
) -> pd.DataFrame:
    """One episode of a run's policy, with a row for each step: its actions, terms and metrics, and a robot's joints.

    `seed` decides the start and the action noise. The other arguments are as for `load_policy`.
    """
    steps, seed = coerce(Count | None, steps, "steps"), coerce(Seed, seed, "seed")
    policy = trained.load_policy(folder, run, preference, checkpoint, env_options)
    recording = sound(Recorder(policy, greedy).record(policy, steps, seed))
    return of(recording, motion.of(recording))


def sound(recording: Recording) -> Recording:
    if not len(recording.actions):
        raise InputError("This episode went NaN at its first step, so there is nothing to show. Try another seed.")
    return recording


def of(recording: Recording, moved: Motion | None) -> pd.DataFrame:
    env, count = recording.env, len(recording.actions)
    columns: dict[str, Any] = {"step": np.arange(1, count + 1)}
    if recording.seconds:
        columns["time"] = np.round(columns["step"] * recording.seconds, 7)

    def add(prefix: str, names: Any, values: Any) -> None:
        columns.update(zip((f"{prefix}/{name}" for name in names), values, strict=True))

    actions = recording.actions.reshape(count, -1).T
    task = legged_adapter.task_of(env)
    actuators = motion.actuator_names(task.mj_model if task else moved.model) if moved else []
    add("action", actuators if len(actuators) == len(actions) else range(len(actions)), actions)
    columns |= trunk.columns(recording, moved)
    columns["reward"] = recording.rewards[:, -1]
    add("rewards", env.terms, recording.rewards.T[:-1])
    add("metrics", env.metric_names, recording.metrics.T)
    columns |= {"terminated": recording.terminated, "at_goal": recording.at_goal, "truncated": recording.truncated}
    if moved:
        positions, speeds = motion.joint_columns(moved.model)
        add("position", positions, recording.physics["qpos"].T)
        add("speed", speeds, recording.physics["qvel"].T)
        if (torques := recording.physics.get("qfrc_actuator")) is not None:
            is_hinged = moved.model.jnt_type[moved.model.dof_jntid] != 0  # A free joint has no motor.
            add("torque", np.array(speeds)[is_hinged], torques.T[is_hinged])
        if (forces := recording.physics.get("actuator_force")) is not None:
            is_off_joints = moved.model.actuator_trntype != mujoco.mjtTrn.mjTRN_JOINT.value  # Such as a propeller.
            add("force", np.array(motion.actuator_names(moved.model))[is_off_joints], forces.T[is_off_joints])
        geoms = dict(zip(moved.touching, motion.geom_names(moved.model, list(moved.touching)), strict=True))
        add("contact", geoms.values(), (x.astype(int) for x in moved.touching.values()))
        add("clearance", map(geoms.get, moved.clearance), (x.astype(np.float32) for x in moved.clearance.values()))
    seen = observed(env)
    add("observation", map(slot_name, seen.values()), (recording.observations[:, place] for place in seen))
    return pd.DataFrame(columns)


def observed(env: Env) -> dict[int, Slot]:
    """What the actor sees of the present step, by its place in the flat observation."""
    if env.actor_inputs > _MOST_OBSERVED:
        return {}
    return {place: slot for place, slot in enumerate(observations.slots(env)[: env.actor_inputs]) if not slot.age}


def slot_name(slot: Slot) -> str:
    return str(slot.entry) if slot.key == observations.WHOLE else f"{slot.key}/{slot.entry}"
