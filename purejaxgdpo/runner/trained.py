"""Using a run folder's policies: loading one, and evaluating all."""

import itertools
import math
import warnings
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core import contract
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.runner import checkpoints, experiment, flat_state, placement, plan, program
from purejaxgdpo.runner.flat_state import Arrays
from purejaxgdpo.runner.folder import Folder
from purejaxgdpo.runner.plan import Plan, Run

__all__ = ["TrainedPolicy", "load_policy"]


def stored_plan(folder: Folder) -> Plan:
    """The folder's runs, built from its own copies of the algorithm and of a user's environment file."""
    folder.read_record()
    env_copy = folder.environment if folder.environment.exists() else None
    return plan.make(experiment.read(folder.experiment), folder.algorithm, env_copy)


def _no_checkpoint(folder: Folder, whose: str) -> InputError:
    return InputError(
        f"{folder.path} has no checkpoint {whose} yet. If it is still training, wait for one; "
        f"otherwise run `purejaxgdpo resume {folder.path}`."
    )


def saved_state(folder: Folder, run: int) -> Arrays:
    """One run's arrays, from its last checkpoint."""
    count = len(folder.read_record()["runs"])
    if not 0 <= run < count:
        raise InputError(f"{folder.path} has no run {run}: its runs are 0 to {count - 1}.")
    for wave, state in checkpoints.latest(folder):
        if run in wave.runs:
            row = wave.runs.index(run)
            if wave.diverged_at[row]:
                raise InputError(f"Run {run} of {folder.path} diverged, so it has no policy. Choose another run.")
            return {name: rows[row] for name, rows in state.items()}
    raise _no_checkpoint(folder, f"of run {run}")


def result(run: Run, update: int, diverged_at: int, evaluation: Mapping[str, float]) -> dict[str, Any]:
    """A run's entry in summary.json."""
    diverged = bool(diverged_at) or not math.isfinite(evaluation["return"])
    finished = update == contract.num_updates(run.config, run.env)

    weighted = [weight * evaluation[f"rewards/{term}"] for term, weight in run.env.reward_weights.items()]
    if not diverged and abs(evaluation["return"] - sum(weighted)) > 1e-3 * sum(map(abs, weighted)):
        notice = "The terms miss a part of the reward that the probe never saw, so it was not trained on. Add a term."
        warnings.warn(notice, stacklevel=2)

    def figure(name: str) -> float | None:
        return None if diverged else evaluation[name]

    return {
        **run.identity(),
        "status": "diverged" if diverged else "finished" if finished else "unfinished",
        "env_steps": (diverged_at or update) * contract.steps_per_update(run.config, run.env),
        "return": figure("return"),
        "rewards": {term: figure(f"rewards/{term}") for term in run.env.terms},
        "episode_length": figure("episode_length"),
        "invalid_episodes": int(evaluation["invalid_steps"]),
    }


def evaluate(folder: Folder, episodes: int | None = None, greedy: bool = False) -> list[dict[str, Any]]:
    """Evaluate every run that has a checkpoint. By default this repeats the final evaluation."""
    folder.read_record()
    waves = checkpoints.latest(folder)
    if (first := next(waves, None)) is None:
        raise _no_checkpoint(folder, "of any run")
    stored = stored_plan(folder)
    evaluators: dict[int, program.Evaluator] = {}
    results: list[dict[str, Any]] = []
    for wave, state in itertools.chain([first], waves):
        runs = [stored.runs[index] for index in wave.runs]
        if runs[0].program not in evaluators or evaluators[runs[0].program].placement.width < len(runs):
            template = program.state_template(stored.algorithm, runs[0])
            count = episodes or stored.experiment.eval_episodes
            where = placement.place(len(runs))
            evaluators[runs[0].program] = program.Evaluator(stored.algorithm, runs[0], template, where, count, greedy)
        evaluations = evaluators[runs[0].program](runs, state)
        results += map(result, runs, itertools.repeat(wave.update), wave.diverged_at, evaluations)
    return sorted(results, key=lambda entry: entry["id"])


class TrainedPolicy:
    """A run's policy with its normaliser and action mapping: `policy(observation)`, or `policy(observation, key)`.

    Without a key the action is the greedy one. Observations are as the environment gives them, alone or stacked along
    leading axes, and need not include what only the critic sees. A recurrent policy is used through `act` and `memory`.
    """

    def __init__(self, run: Run, policy: contract.Policy, state: Any) -> None:
        self.env, self.config, self.state = run.env, run.config, state
        self.act, self.memory = policy
        self._actions = jax.jit(jax.vmap(self._action))

    def __call__(self, observation: Any, key: Array | None = None) -> Array:
        expected = self.env.observation_shapes
        hidden = {}
        if isinstance(expected, Mapping):
            hidden = {name: like for name, like in expected.items() if name in self.env.critic_only}
            expected = {name: like for name, like in expected.items() if name not in hidden}
            if not isinstance(observation, Mapping) or not expected.keys() <= observation.keys():
                raise InputError(f"The observation must be a dict with the keys {', '.join(expected)}.")
            observation = {name: observation[name] for name in expected}
        observation = jax.tree.map(lambda _, part: jnp.asarray(part), expected, observation)
        part, like = jax.tree.leaves(observation)[0], jax.tree.leaves(expected)[0]
        leading = part.shape[: max(0, part.ndim - like.ndim)]
        if part.shape != leading + like.shape:
            raise InputError(f"The observation's shape {part.shape} must end in {like.shape}.")
        count = math.prod(leading)
        rows = jax.tree.map(lambda part, like: part.reshape(count, *like.shape), observation, expected)
        if hidden:
            rows |= jax.tree.map(lambda like: jnp.zeros((count, *like.shape)), hidden)
        actions = self._actions(rows, None if key is None else jax.random.split(key, count))
        return actions.reshape(leading + actions.shape[1:])

    def _action(self, observation: Any, key: Array | None) -> Array:
        with contract.precision(self.config):
            return self.act(self.memory, self.env.flatten(observation), key)[1]


def load_policy(folder: str | PathLike, run: int = 0) -> TrainedPolicy:
    """The policy of one run of a run folder, from its last checkpoint. This runs the Python files in the folder."""
    opened = Folder(Path(folder))
    arrays = saved_state(opened, run)
    stored = stored_plan(opened)
    chosen = stored.runs[run]
    template = program.state_template(stored.algorithm, chosen)
    state = flat_state.unflatten(template, jax.tree.map(jnp.asarray, arrays))
    return TrainedPolicy(chosen, stored.algorithm.module.policy(chosen.config, chosen.env, state), state)
