"""Starting from another run's weights, or keeping its policy as the KL penalty's reference."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs.protocol import run_with, runtime
from purejaxgdpo.runner.evaluation import trained
from purejaxgdpo.runner.experiment.plan import Plan, Run
from purejaxgdpo.runner.storage import archives, flat_state
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.record import value_heads
from purejaxgdpo.runner.storage.stored import Stored
from purejaxgdpo.runner.training import teachers

_POLICY_FIELDS = ("actor", "observation_stats")
_REWARD_FIELDS = ("advantage_stats", "strengths", "worst_rewards", "best_rewards", "term_stats", "term_range")
_CRITIC_FIELDS = ("critic", "return_stats", *_REWARD_FIELDS)


def _starts_at_zero(name: str, borrowed: Mapping[str, Any]) -> bool:
    """A deviation's dependence on the state may be new: its layer starts by changing nothing."""
    return "/log_std_output/" in name and name not in borrowed


def read(plan: Plan) -> tuple[Arrays, dict[str, Any]]:
    """The arrays to borrow, under the names that they take in the new state, and the heads of the borrowed critic."""
    settings = plan.experiment
    arrays: Arrays = {}
    heads = {}
    if settings.init_from:
        folder = Folder(Path(settings.init_from))
        state = trained.saved_state(folder, settings.from_run, settings.from_checkpoint)
        record = folder.read_record()
        heads = record["programs"][record["runs"][settings.from_run]["program"]]["value_heads"]
        for name in (*_POLICY_FIELDS, *_CRITIC_FIELDS):
            arrays |= {name + rest: array for rest, array in flat_state.under(state, name).items()}
    if source := settings.reference_from or settings.init_from:
        if settings.reference_from:
            state = trained.saved_state(Folder(Path(source)), settings.from_run, settings.from_checkpoint)
        for name, place in (("actor", "reference/0"), ("observation_stats", "reference/1")):
            arrays |= {place + rest: array for rest, array in flat_state.under(state, name).items()}
    return arrays, heads


def unmirrored(plan: Plan) -> str | None:
    """A run folder that this one starts from or imitates, and whose policy is not symmetric."""

    def is_mirrored(name: str) -> bool:
        return Stored(Folder(Path(name))).program(plan.experiment.from_run).get("mirror", False)

    sources = [plan.experiment.init_from, plan.experiment.reference_from, *teachers.names(plan)]
    has_mirror = any(run.env.policy_mirror for run in plan.runs)
    return next((name for name in sources if has_mirror and name and not is_mirrored(name)), None)


def match_mirrors(plan: Plan, unmirrored: str | None) -> None:
    """The mean of a lopsided gait and its mirror image is no gait, so the default mirror gives way to such a source."""
    for env in (run.env for run in plan.runs if unmirrored):
        if not runtime(env).mirror:
            run_with(env, symmetry=None)
        elif unmirrored == plan.experiment.init_from:
            raise InputError(f"mirror = true can't go on from {unmirrored}, which was trained without the mirror.")


def stored(folder: Folder) -> tuple[Arrays, dict[str, Any]]:
    """What `read` gave when this folder was made."""
    try:
        return archives.read(folder.borrowed) if folder.borrowed.exists() else ({}, {})
    except archives.DAMAGE as error:
        raise InputError(f"{folder.borrowed} is damaged: {error}") from error


def fitting(plan: Plan, run: Run, shapes: Arrays, arrays: Arrays, heads: dict[str, Any]) -> Arrays:
    """Those of the borrowed arrays that a run takes. Its policy must fit; a critic that doesn't starts afresh."""

    def misfit(field: str) -> str | None:
        old, new = ({rest: x.shape for rest, x in flat_state.under(side, field).items()} for side in (arrays, shapes))
        differences = (rest for rest in old | new if old.get(rest) != new.get(rest) and not _starts_at_zero(rest, old))
        return next((f"{field}{rest} is {old.get(rest)} there and {new.get(rest)} here" for rest in differences), None)

    settings = plan.experiment
    has_reference = bool(flat_state.under(shapes, "reference"))
    if settings.reference_from and not has_reference:
        raise InputError("reference_from needs an algorithm with a KL penalty, and kl_reference = 'frozen'.")
    fields = list(_POLICY_FIELDS) * bool(settings.init_from) + ["reference"] * has_reference
    if settings.init_from and not flat_state.under(shapes, "actor"):
        raise InputError("init_from needs a State that keeps the policy's weights in a field called `actor`.")
    if problem := next(filter(None, map(misfit, fields)), None):
        raise InputError(
            f"The policy to start from doesn't fit: {problem}. It needs the same observations (with their history "
            "and critic_only), actions, hidden_sizes, encoder, memory and normalize_observations."
        )
    if settings.init_from and flat_state.under(shapes, "critic"):
        if (
            heads == value_heads(plan.algorithms[run.method], run)
            and not misfit("critic")
            and not misfit("return_stats")
        ):
            fields += [name for name in _CRITIC_FIELDS if not misfit(name)]
        elif flat_state.under(arrays, "critic"):
            warnings.warn("The other run's critic predicts other rewards, so the critic starts afresh.", stacklevel=2)
    taken = {field + rest: array for field in fields for rest, array in flat_state.under(arrays, field).items()}
    taken = _with_rewards_forgotten(taken) if getattr(run.config, "reestimate", True) else taken
    if settings.init_from and "critic" not in fields and "head_start" in shapes:
        taken["head_start"] = np.ones((), np.float32)
    return taken


def _with_rewards_forgotten(arrays: Arrays) -> Arrays:
    """The reward may have changed in ways that no setting shows, so the first batch replaces its statistics.

    Only the critic's units are needed until then, and with no weight they count for nothing in the average.
    """
    kept = {name: x for name, x in arrays.items() if not name.startswith(_REWARD_FIELDS)}
    return {name: 0 * x if name == "return_stats/weight" else x for name, x in kept.items()}
