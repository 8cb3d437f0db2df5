"""Playing a folder's policies with another mass, friction, delay, push or noise. All values share one compilation."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core import debugging, jax_versions, preferences, training
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import Env
from purejaxgdpo.envs.rollout import episodes, stepping
from purejaxgdpo.envs.sim2real import conditions
from purejaxgdpo.runner.evaluation import trained
from purejaxgdpo.runner.evaluation.policy_state import PolicyState
from purejaxgdpo.runner.experiment.plan import Run
from purejaxgdpo.runner.storage import keeping, record
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.stored import Stored
from purejaxgdpo.runner.training import program

Changes = Mapping[str, Sequence[float]]
USUAL: Changes = {
    "mass": (0.6, 0.8, 1.0, 1.25, 1.5),
    "friction": (0.25, 0.5, 1.0, 1.5),
    "delay": (0, 1, 2, 4),
    "push": (0.0, 0.5, 1.0, 2.0),
}


@debugging.nans_allowed
def measure(
    folder: Folder,
    changes: Changes,
    count: int,
    greedy: bool = False,
    checkpoint: str = keeping.LAST,
    preference: Mapping[str, Any] | None = None,
    env_options: Mapping[str, Any] = {},
) -> list[dict[str, Any]]:
    """A row for each run, quantity and value, with one quantity changed at a time. All meet the same starts."""
    waves = trained.chosen_policies(folder, checkpoint)
    plan, rows = Stored(folder, overrides=env_options).plan(), []

    @functools.cache
    def player(number: int) -> _Player:
        run = plan.programs[number][0]
        policies = PolicyState(plan.algorithm, run)
        shares = preferences.shares(policies.preference_space, preference) if policies.preference_space else None
        return _Player(run, policies, changes or dict(_possible(run.env)), count, greedy, shares)

    for wave in waves:
        for row, number in enumerate(wave.runs):
            if not wave.diverged_at[row]:
                run, arrays = plan.runs[number], {name: x[row] for name, x in wave.arrays.items()}
                rows += [{"run": number, **result} for result in player(run.program).play(run, arrays)]
    return rows


def _possible(env: Env) -> Iterator[tuple[str, Sequence[float]]]:
    for name, values in USUAL.items():
        try:
            conditions.adjustable(env, {name: max(values)})
        except InputError:
            continue
        yield name, values


class _Player:
    def __init__(
        self, run: Run, policies: PolicyState, changes: Changes, count: int, greedy: bool, shares: Any
    ) -> None:
        with training.precision(run.config):
            self.env = conditions.adjustable(run.env, {name: max(values) for name, values in changes.items()})
        record.uses_kernel(run._replace(env=self.env))
        self.policies, self.changes = policies, changes

        def evaluate(config: Any, arrays: Arrays, key: Array, dials: dict[str, Array]) -> dict[str, Array]:
            with program.tracing(policies.algorithm, config, "policy"):
                policy = policies.policy(config, policies.restore(arrays), shares)
                trial = episodes.begin_trial(self.env, policy, key, jnp.arange(count), count, dials)
                trial = episodes.play(self.env, policy, key, trial, greedy, stepping.step_limit(self.env))
                return episodes.trial_results(self.env, trial, count)

        lowered = jax.jit(evaluate).lower(*self._inputs(run, policies.shapes), self.env._dials)
        self.evaluate = program.compile_soon(lowered, **jax_versions.QUICKER_CODE_GENERATOR).result()

    def _inputs(self, run: Run, arrays: Arrays) -> tuple[Any, Arrays, Array]:
        key = training.evaluation_key(jax.random.key(run.seed))
        return jax.tree.map(np.float32, run.config), self.policies.select(arrays), key

    def play(self, run: Run, arrays: Arrays) -> Iterator[dict[str, Any]]:
        inputs = self._inputs(run, arrays)
        for name, values in self.changes.items():
            for value in values:
                results = self.evaluate(*inputs, self.env._dials | {name: np.float32(value)})
                yield {"changed": name, "value": value} | {key: float(x) for key, x in results.items()}
