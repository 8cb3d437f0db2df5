"""Running an experiment from start to summary, or from wherever it was stopped."""

import contextlib
import warnings
from collections.abc import Iterable
from pathlib import Path

import jax

from purejaxgdpo.core import budget, jax_helpers, training
from purejaxgdpo.core.errors import InputError, plain
from purejaxgdpo.envs import briefing
from purejaxgdpo.envs.protocol import runtime
from purejaxgdpo.envs.rollout import stepping
from purejaxgdpo.runner.experiment import Experiment, presets
from purejaxgdpo.runner.experiment import plan as plans
from purejaxgdpo.runner.experiment.plan import Plan
from purejaxgdpo.runner.storage import archives, checkpoints, record
from purejaxgdpo.runner.storage.checkpoints import Wave
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.schema import Summary
from purejaxgdpo.runner.storage.stored import Stored
from purejaxgdpo.runner.training import borrowing, extending, hosts, teachers, weights_table
from purejaxgdpo.runner.training.waves import Sweep, counted
from purejaxgdpo.user_code import Project

_LONG_EPISODE = 100_000


@jax_helpers.nans_allowed
def start(wanted: Experiment, folder: Folder) -> Summary:
    """Train a new experiment into `folder`, and give its summary."""
    hosts.on_writer(folder.refuse_if_used)
    hosts.say("Reading the environment...")
    plan = plans.make(wanted)
    taught_by = hosts.on_writer(lambda: teachers.read(plan))
    borrowing.match_mirrors(plan, hosts.on_writer(lambda: borrowing.unmirrored(plan)))
    plan = teachers.attached(plan, taught_by)
    first = plan.runs[0]
    with training.precision(first.config):
        own = wanted.of_method(first.method)
        understood = briefing.table(first.env, first.task, is_chosen="task" in map(plain, (*own.config, *own.grid)))
        hosts.say(f"The environment, as understood:\n{understood}")
    if groups := weights_table.of(plan):
        hosts.say(f"The reward groups and their weights:\n{groups}")
    if runtime(first.env).on_warp and jax.default_backend() == "cpu":
        hosts.say('On a CPU, MuJoCo Warp is far slower than the kernel, which needs a model with impl = "jax".')
    _warn_of_few_updates(plan)
    _warn_of_long_episodes(plan)
    borrowed = hosts.on_writer(lambda: borrowing.read(plan))
    existed = folder.path.exists()
    sweep = Sweep(plan, folder, borrowed, is_new=True)
    kernels = [record.uses_kernel(runs[0]) for runs in plan.programs]
    sweep.plan, projects = record.to_share(plan)

    def fill(draft: Folder) -> None:
        teachers.write(draft, taught_by)
        if borrowed[0]:
            archives.write(draft.borrowed, *borrowed)
        record.write(draft, sweep.plan, projects, kernels, [state.saved.entry for state in sweep.policies])

    with contextlib.ExitStack() as cleanup:

        def create() -> None:
            cleanup.callback(folder.create(fill).release)

        hosts.on_writer(create)
        _list_copies(projects, folder)
        try:
            return sweep.run([])
        except InputError:
            if hosts.is_writer() and not folder.metrics.exists():  # Nothing ran, so the name is free for another try.
                folder.discard(keep_folder=existed)
            raise


@jax_helpers.nans_allowed
def resume(folder: Folder, total_steps: int | None = None) -> Summary:
    """Continue from the last sound checkpoints, to the same end as an unbroken run, or to a later one."""
    began_with = hosts.on_writer(folder.read_record)["versions"]
    with contextlib.ExitStack() as cleanup:

        def reopen() -> list[Wave]:
            cleanup.callback(folder.lock().release)
            waves = checkpoints.resumable(folder)
            if total_steps is not None:
                Stored(folder, to_train=True).algorithms()  # Nothing is changed for a run that can't go on.
                extending.extend(folder, waves, total_steps)
            extending.restore_experiment(folder)
            return waves

        waves = hosts.on_writer(reopen)
        hosts.say("Reading the environment...")
        plan = Stored(cleanup.enter_context(hosts.readable(folder)), to_train=True).plan()
        plan = teachers.attached(plan, hosts.on_writer(lambda: teachers.stored(folder, plan)))
        now = record.versions(plan.experiment.env)
        if others := [f"{name} {version}" for name, version in began_with.items() if now.get(name) != version]:
            warnings.warn(f"This run began on {', '.join(others)}, so it may not match an unbroken one.", stacklevel=2)
        return Sweep(plan, folder, hosts.on_writer(lambda: borrowing.stored(folder)), is_new=False).run(waves)


def _warn_of_few_updates(plan: Plan) -> None:
    run = min((runs[0] for runs in plan.programs), key=lambda run: run.updates)
    if run.updates < presets.FEWEST_UPDATES:
        learning = run.updates - budget.warmup_updates(run.config, run.env)
        warnings.warn(
            f"With batches of {run.steps_per_update:,} steps, total_steps = {run.config.total_steps:_} leaves only "
            f"{counted(learning, 'update')} to learn from. Most tasks need hundreds: raise it, or lower num_envs.",
            stacklevel=2,
        )


def _warn_of_long_episodes(plan: Plan) -> None:
    limit = max(stepping.step_limit(runs[0].env) for runs in plan.programs)
    if limit > _LONG_EPISODE:
        warnings.warn(
            f"An episode may last {limit:_} steps, and each evaluation plays {plan.experiment.eval_episodes} whole "
            "ones. If they don't end sooner by themselves, that stalls the run. Set the option max_steps.",
            stacklevel=2,
        )


def _list_copies(projects: Iterable[Project], folder: Folder) -> None:
    files = sorted({file for project in projects for file in project.reads.files()})
    if files:
        names = [str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file) for file in files]
        hosts.say("\n  ".join([f"Your code read these files, so {folder.sources} has copies of them:", *names]))
