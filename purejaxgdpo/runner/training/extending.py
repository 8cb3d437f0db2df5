"""Giving a run folder another budget, so that `resume` trains each of its runs up to that."""

import dataclasses

from purejaxgdpo.core import budget
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.storage import checkpoints, keeping, migration, stored_settings
from purejaxgdpo.runner.storage.checkpoints import Wave
from purejaxgdpo.runner.storage.folder import Folder, replacing, write_json


def extend(folder: Folder, waves: list[Wave], total_steps: int) -> None:
    """The policies that it ended with are kept. Asking again for the same budget changes nothing."""
    record = folder.read_record()
    settings = stored_settings.read(folder, record, to_train=True)
    methods = map(settings.of_method, settings.method_names)
    before, *others = {steps for x in methods for steps in x.grid.get("total_steps", [x.config["total_steps"]])}
    if others:
        raise InputError(f"The runs of {folder.path} differ in total_steps, so they can't all be given one budget.")
    if total_steps == before:
        return
    for number, program in enumerate(record["programs"]):
        reached = [wave.update for wave in waves if record["runs"][wave.runs[0]]["program"] == number]
        taken, batch = max([program["warmup_updates"], *reached]), program["steps_per_update"]
        program["updates"] = total_steps // batch
        if program["updates"] <= taken:
            raise InputError(
                f"--total-steps is the whole budget, with the {taken * batch:_} steps that {folder.path} has taken. "
                f"Give at least {(taken + 1) * batch:_}."
            )
        if program["updates"] > budget.MAX_UPDATES:
            raise InputError(f"--total-steps {total_steps:_} needs more than {budget.MAX_UPDATES:_} updates.")

    migration.commit(folder)
    ended = {wave.number: wave for wave in waves if wave.results}
    for saved, arrays in checkpoints.latest_policies(folder):
        if (wave := ended.get(saved.number)) and wave.update == saved.update:
            keeping.add(folder, wave, wave.results or [], arrays, keep_all=True)

    table = dataclasses.asdict(settings)
    for method in table["methods"].values() or [table]:
        method["config"]["total_steps"] = total_steps
        if method["config"].get("planned_steps", 0) is None:
            method["config"]["planned_steps"] = min(before, total_steps)
        if "total_steps" in method["grid"]:
            method["grid"]["total_steps"] = [total_steps]
    for point in (run["grid"] for run in record["runs"] if "total_steps" in run["grid"]):
        point["total_steps"] = total_steps
    text = experiment.dumps(experiment.Experiment(**table))
    # The record decides. While it is being replaced, no experiment.toml is there to contradict it.
    if folder.experiment.exists():
        folder.set_aside(folder.experiment)
    write_json(folder.record, record | {"experiment": text.split("\n")})


def restore_experiment(folder: Folder) -> None:
    if not folder.experiment.exists():
        with replacing(folder.experiment) as file:
            file.write("\n".join(folder.read_record()["experiment"]))
