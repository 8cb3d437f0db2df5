"""The teachers of a distillation. A run folder keeps a copy of each, so that it stands alone."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import Env, description, observations, teaching
from purejaxgdpo.runner.evaluation import trained
from purejaxgdpo.runner.evaluation.saved_policy import SavedPolicy
from purejaxgdpo.runner.experiment.plan import Plan
from purejaxgdpo.runner.storage import archives
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.storage.folder import Folder


class Teacher(NamedTuple):
    """A policy as plain data."""

    arrays: Arrays
    notes: dict[str, Any]


Teachers = dict[str, Teacher]  # By the setting `teacher`.


def names(plan: Plan) -> list[str]:
    return list(dict.fromkeys(run.fields.teacher for run in plan.runs if isinstance(run.fields.teacher, str)))


def read(plan: Plan) -> Teachers:
    settings, found = plan.experiment, {}
    for name in names(plan):
        policy = trained.load_policy(name, settings.from_run, checkpoint=settings.from_checkpoint)
        if not (described := description.describe(policy.interface)):
            raise InputError(f"{name} can't be a teacher, since its environment has its own way to observe or act.")
        _warn_of_symptoms(Folder(Path(name).expanduser()))
        notes = {
            "policy": policy.saved.entry,
            "environment": described,
            "slots": observations.slots(policy.env),
            "floats": list(map(float, policy.case.floats)),
            "preference": list(policy.preference.values()),
        }
        found[name] = Teacher(policy.case.arrays, notes)
    return found


def _warn_of_symptoms(folder: Folder) -> None:
    findings = folder.read_summary().get("diagnosis", []) if folder.summary.exists() else []
    if symptoms := dict.fromkeys(f"{finding['where']}: {finding['symptom']}" for finding in findings):
        notice = f"A student copies its teacher's faults too, and {folder.path} has these: {'; '.join(symptoms)}."
        warnings.warn(notice, stacklevel=2)


def write(folder: Folder, teachers: Teachers) -> None:
    for number, teacher in enumerate(teachers.values()):
        archives.write(folder.teachers / str(number), *teacher)


def stored(folder: Folder, plan: Plan) -> Teachers:
    if not folder.teachers.exists():
        return {}
    try:
        return {name: Teacher(*archives.read(folder.teachers / str(n))) for n, name in enumerate(names(plan))}
    except archives.DAMAGE as error:
        raise InputError(f"{folder.teachers} is damaged: {error}") from error


def attached(plan: Plan, teachers: Teachers) -> Plan:
    """Each run's environment gets its teacher."""
    firsts = (runs[0] for runs in plan.programs if runs[0].fields.teacher in teachers)
    envs = {run.program: _taught(run.env, teachers[str(run.fields.teacher)]) for run in firsts}
    return plan._replace(runs=[run._replace(env=envs.get(run.program, run.env)) for run in plan.runs])


def _taught(env: Env, teacher: Teacher) -> Env:
    notes, arrays = teacher.notes, jax.tree.map(jnp.asarray, teacher.arrays)
    interface, shares = description.Described(notes["environment"], lambda: env), notes["preference"]
    saved = SavedPolicy(notes["policy"], interface, len(shares))
    policy = saved(arrays, list(map(jnp.float32, notes["floats"])), jnp.array(shares, jnp.float32) if shares else None)
    return teaching.taught(env, policy, interface, [observations.Slot(*slot) for slot in notes["slots"]])
