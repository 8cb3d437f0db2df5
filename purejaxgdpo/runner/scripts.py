"""What a script takes from the command line: its presets, and its run folders."""

import sys
from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

from purejaxgdpo import envs
from purejaxgdpo.core import jax_helpers, preferences, settings
from purejaxgdpo.core.contract import Metrics, PyTree, RunConfig
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import Env, EnvLike, description, registry
from purejaxgdpo.envs.protocol import runtime
from purejaxgdpo.envs.rollout import restarts
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.evaluation import scoring
from purejaxgdpo.runner.evaluation.player import Case, Player
from purejaxgdpo.runner.experiment import algorithm_files, layers
from purejaxgdpo.runner.experiment import plan as plans
from purejaxgdpo.runner.experiment.algorithm_files import Algorithm
from purejaxgdpo.runner.experiment.plan import Plan
from purejaxgdpo.runner.logging import csv_log
from purejaxgdpo.runner.logging.outputs import Outputs, write_summary
from purejaxgdpo.runner.storage import flat_state, record
from purejaxgdpo.runner.storage.checkpoints import Wave
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.training import program, waves
from purejaxgdpo.runner.training.policy_state import PolicyState

__all__ = ["preset", "save"]


def preset(algorithm: str | PathLike | ModuleType, env: EnvLike, **own: Any) -> dict[str, Any]:
    """The settings that the command line would use, for that algorithm's `Config(**preset(algorithm, env))`.

    `algorithm` is a name, a file or a module. Settings of your `own` go over the preset, as flags do.
    """
    if isinstance(algorithm, ModuleType):
        found = algorithm_files.of_module(algorithm)
    else:
        found = algorithm_files.load(fspath(algorithm))
    made, own = envs.as_env(env), layers.chosen(own, {}, found.file.Config)
    tuned, _ = layers.tuned(found, runtime(made).name or registry.SCRIPT, made, own, {}, None)
    return layers.over({**tuned, **found.settings}, own, made)


@jax_helpers.nans_allowed
def save(
    folder: str | PathLike,
    config: RunConfig,
    env: EnvLike,
    states: PyTree,
    metrics: Metrics,
    seeds: Sequence[int] | None = None,
) -> None:
    """Evaluate what `train` or `vmap(train)` gave, and write it as a new run folder.

    `seeds` are the n of each run's `jax.random.key(n)`, by default 0, 1 and so on.
    """
    opened = Folder(Path(folder).expanduser())
    opened.refuse_if_used()
    if all(np.ndim(x) == 1 for x in metrics.values()):
        states, metrics = jax.tree.map(lambda x: x[None], (states, metrics))
    count = len(next(iter(metrics.values())))
    plan = _plan(config, envs.as_env(env), range(count) if seeds is None else seeds)
    state = _checked_state(plan, states, metrics)

    first, policies = plan.runs[0], PolicyState(plan.algorithm, plan.runs[0])
    is_finite = np.array([program.is_finite({name: x[row] for name, x in state.items()}) for row in range(count)])
    wave = Wave(0, list(range(count)), first.updates, (first.updates * ~is_finite).tolist())
    shares = preferences.shares(policies.preference_space, None)
    example = Case.of(first, policies.saved, policies.shapes, shares)
    player = Player(first, policies.saved, example, count, plan.experiment.eval_episodes, greedy=False)
    scores = scoring.scores(player, plan.runs, state, shares)
    wave.results = list(map(scoring.result, plan.runs, [wave.update] * count, wave.diverged_at, scores))

    kernels = [record.uses_kernel(first)]
    shared, projects = record.to_share(plan)

    def fill(draft: Folder) -> None:
        record.write(draft, shared, projects, kernels, [policies.saved.entry])
        outputs, names = Outputs(shared, draft), program.ordered(metrics)
        keys = csv_log.keys(plan.runs, 1 + np.arange(wave.update))
        values = np.stack([np.asarray(metrics[name], np.float32).T for name in names], axis=-1)
        outputs.log(keys.reshape(-1, keys.shape[-1]), names, values.reshape(-1, len(names)))
        outputs.log_evaluation(keys[-1], scores, wave)
        outputs.save(wave, state, policies.shapes)
        write_summary(draft, waves.summary(shared, [wave]))

    opened.create(fill).release()


def _plan(config: RunConfig, env: Env, seeds: Sequence[int]) -> Plan:
    algorithm, (name, options) = _algorithm_of(config), _recipe(env)
    table = {"algorithm": algorithm.name, "env": name, "env_options": options, "preset": False}
    table |= {"seeds": np.asarray(seeds).tolist(), "config": vars(settings.coerced(config))}
    return plans.make(experiment.from_table(table, Path.cwd()), {None: algorithm}, lambda method, point: env)


def _algorithm_of(config: RunConfig) -> Algorithm:
    """That of the file which defines the config's class, or the class that it only gives other defaults."""
    for cls in type(config).__mro__:
        module = sys.modules.get(cls.__module__)
        if module and vars(module).get("Config") is cls and "update" in vars(module):
            return algorithm_files.of_module(module)
    raise InputError(f"{type(config).__name__} is not the Config of an algorithm file, which has `update` beside it.")


def _recipe(env: Env) -> tuple[str, dict[str, Any]]:
    """A name and options that build it again, if there are any."""
    name, options = runtime(env).name or type(env).__name__, runtime(env).options
    if options is not None and not name.startswith((registry.SCRIPT, "__main__:")):
        typed = jax.tree.map(lambda x: x.tolist() if hasattr(x, "tolist") else x, dict(options))
        if all(isinstance(x, str | int | float) for x in jax.tree.leaves(typed)):
            return name, typed
    if not description.describe(env):
        raise InputError("An environment with its own way to observe or act can only be saved from a file.py:function.")
    return registry.SCRIPT + Path(name.rpartition(":")[2]).name, {}


def _checked_state(plan: Plan, states: PyTree, metrics: Metrics) -> Arrays:
    run, shape = plan.runs[0], (len(plan.runs), plan.runs[0].updates)
    if wrong := [name for name, x in metrics.items() if np.shape(x) != shape]:
        raise InputError(
            f"save needs each metric for {shape[0]} seeds and {shape[1]} updates, and {wrong[0]} has the shape "
            f"{np.shape(metrics[wrong[0]])}. Join the pieces of a run, and save each setting of a grid by itself."
        )
    state = {name: np.asarray(x) for name, x in flat_state.flatten(states).items()}
    needed = flat_state.forms(jax.eval_shape(flat_state.flatten, program.state_template(plan.algorithm, run)))
    given = flat_state.forms({name: x for name, x in state.items() if x.shape[:1] == shape[:1]}, leading_axes=1)
    if wrong := [name for name in needed | given if needed.get(name) != given.get(name)]:
        raise InputError(
            f"These states are not from this config and environment: {wrong[0]} is {given.get(wrong[0])} in each, "
            f"and would be {needed.get(wrong[0])}."
        )
    return {name: x for name, x in state.items() if not restarts.is_spare(name)}
