"""Playing a run's policy under many preferences at once."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array

from purejaxgdpo.core import debugging, jax_versions, preferences, training
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs.rollout import episodes, stepping
from purejaxgdpo.runner.evaluation import trained
from purejaxgdpo.runner.evaluation.policy_state import PolicyState
from purejaxgdpo.runner.experiment.plan import Plan, Run
from purejaxgdpo.runner.storage import flat_state, record
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.stored import Stored
from purejaxgdpo.runner.training import program

_MOST_AT_ONCE, _STATE_BYTES = 2**14, 2**28  # Episodes, and their simulators' memory.


class Explorer:
    """The fronts of one run folder. Runs that share a program share a compilation."""

    def __init__(self, folder: Folder, checkpoint: str = "last") -> None:
        self.checkpoint = checkpoint
        self.folder, self.record = folder, folder.read_record()
        if not any(entry.get("objectives") for entry in self.record["programs"]):
            raise InputError(
                f"{folder.path} was trained with {self.record['algorithm']}, whose policies take no preference. "
                "Train gdpo-front for a front, or see a weight sweep's in `purejaxgdpo report`."
            )
        self._players: dict[tuple[int, int, int, bool], Callable[..., Any]] = {}

    @functools.cached_property
    def plan(self) -> Plan:
        return Stored(self.folder).plan()

    def run(self, number: int) -> tuple[Run, preferences.Space]:
        if not 0 <= number < len(self.record["runs"]):
            raise InputError(
                f"{self.folder.path} has no run {number}: its runs are 0 to {len(self.record['runs']) - 1}."
            )
        run = self.plan.runs[number]
        space = self.plan.algorithm.preference_space(run.config, run.env)
        assert space is not None
        return run, space

    @debugging.nans_allowed
    def play(self, number: int, shares: np.ndarray, count: int, greedy: bool = False, stream: int = 0) -> pd.DataFrame:
        """A row of mean results over `count` episodes for each row of `shares`, named as in metrics.csv.

        All preferences meet the same starts, which keeps luck out of their differences. Each `stream` has others.
        """
        run, _ = self.run(number)
        policies = PolicyState(self.plan.algorithm, run)
        config = jax.tree.map(np.float32, run.config)
        arrays = policies.select(trained.saved_state(self.folder, number, self.checkpoint))
        key = jax.random.fold_in(training.evaluation_key(jax.random.key(run.seed)), stream)
        record.uses_kernel(run)
        with training.precision(run.config):
            state_bytes = flat_state.size(jax.eval_shape(lambda: stepping.begin(run.env, key)))
        fitting = max(1, min(_MOST_AT_ONCE, _STATE_BYTES // state_bytes) // count)
        calls = math.ceil(len(shares) / fitting)
        shares = shares / shares.sum(axis=1, keepdims=True)
        parts = np.resize(shares, (calls, math.ceil(len(shares) / calls), shares.shape[1])).astype(np.float32)

        def one(config: Any, arrays: Arrays, key: Array, preference: Array) -> dict[str, Array]:
            with program.tracing(self.plan.algorithm, config, "policy"):
                policy = policies.policy(config, policies.restore(arrays), preference)
                trial = episodes.begin_trial(run.env, policy, key, jax.numpy.arange(count), count)
                trial = episodes.play(run.env, policy, key, trial, greedy, stepping.step_limit(run.env))
                return episodes.trial_results(run.env, trial, count) | episodes.trial_gaps(run.env, trial, count)

        if (shape := (run.program, parts.shape[1], count, greedy)) not in self._players:
            lowered = jax.jit(jax.vmap(one, in_axes=(None, None, None, 0))).lower(config, arrays, key, parts[0])
            self._players[shape] = program.compile_soon(lowered, **jax_versions.QUICKER_CODE_GENERATOR).result()
        tables = [pd.DataFrame(jax.device_get(self._players[shape](config, arrays, key, part))) for part in parts]
        return pd.concat(tables, ignore_index=True).head(len(shares)).astype(float)
