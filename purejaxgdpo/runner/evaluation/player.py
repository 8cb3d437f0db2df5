"""Playing whole episodes for many cases at once, in bounded memory and a piece at a time."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from purejaxgdpo.core import jax_helpers, training
from purejaxgdpo.core.contract import Policy, PyTree
from purejaxgdpo.envs.backends import kernel_use
from purejaxgdpo.envs.rollout import episodes, stepping
from purejaxgdpo.envs.sim2real import parameters
from purejaxgdpo.runner.evaluation.saved_policy import SavedPolicy
from purejaxgdpo.runner.experiment.plan import Run
from purejaxgdpo.runner.storage import flat_state
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.training import hosts, pacing, placement, program
from purejaxgdpo.runner.training.program import BY_RUN

_MOST_AT_ONCE, _STATE_BYTES = 1024, 2**26  # Of one case's episodes, and of all simulators.
_COUNTS = ("episodes", "invalid_steps")
_PER_STEP = ("per_step/", "metrics/", "left_out/", "infinite/", "not_zero/")


class Case(NamedTuple):
    """One policy under one set of conditions. Cases with one seed and stream meet the same starts."""

    arrays: Arrays
    floats: Sequence[np.float32]
    seed: np.uint32
    preference: np.ndarray | None = None
    stream: np.uint32 | None = None
    dials: Mapping[str, np.float32] | None = None
    is_idle: ArrayLike = np.False_  # Do nothing, whatever the policy would.
    is_greedy: ArrayLike = np.False_  # Only for a run with limits, which are judged for both kinds of action.
    env_floats: parameters.Values = parameters.NONE

    @classmethod
    def of(cls, run: Run, policy: SavedPolicy, arrays: Arrays, preference: np.ndarray | None = None) -> "Case":
        own = policy.select(arrays), policy.floats(run.config), np.uint32(run.seed)
        return cls(*own, preference, env_floats=run.env_floats)


def rows_that_fit(run: Run, count: int) -> int:
    """How many cases of `count` episodes to play together."""
    return max(1, min(16 * _MOST_AT_ONCE, 4 * _STATE_BYTES // _episode_bytes(run)) // count)


def _episode_bytes(run: Run) -> int:
    with training.precision(run.config):
        return flat_state.size(jax.eval_shape(lambda: stepping.begin(run.env, jax.random.key(0))))


class Player:
    """One compilation for `count` episodes of cases like the `example`, `rows` of them at a time."""

    def __init__(self, run: Run, policy: SavedPolicy, example: Case, rows: int, count: int, greedy: bool) -> None:
        self.env, self.policy, self.count, self.greedy = run.env, policy, count, greedy
        self.env_of = run.program_env()
        self.has_limits, self.placement = bool(run.limits), placement.place(rows)
        # As many as training holds always fit.
        most = max(
            run.fields.num_envs, min(_MOST_AT_ONCE, _STATE_BYTES // (_episode_bytes(run) * self.placement.width))
        )
        self.at_once = math.ceil(count / math.ceil(count / most))
        self.template: Any = None  # Of a trial; known once `_begin_one` has been traced.
        with training.precision(run.config):
            kernel_use.build(self.env_of(run.env_floats))
            given = self._by_row(example), np.int32(0)
            self._begin = program.compile_soon(self._mapped(self._begin_one).lower(*given), **program.RUNS_ONCE)
            trial = self._by_row(jax.eval_shape(flat_state.flatten, self.template))
            play = self._mapped(self._play_one, BY_RUN).lower(*given, trial)
        self._play = program.compile_soon(play, **jax_helpers.QUICKER_CODE_GENERATOR)

    def wait(self) -> None:
        self._begin.result(), self._play.result()

    def play(
        self,
        cases: Sequence[Case],
        between: Callable[[], None] = lambda: None,
        steps: int = episodes.LATEST,
        one_batch: bool = False,
    ) -> dict[str, np.ndarray]:
        """Mean results, with an entry for each case. `between` is called about every second, and may raise."""
        width, parts = self.placement.width, []
        for start in range(0, len(cases), width):
            rows, firsts = (
                self._put(cases[start : start + width]),
                range(0, 1 if one_batch else self.count, self.at_once),
            )
            parts.append(_pooled([self._played(rows, first, steps, between) for first in firsts]))
        return {name: np.concatenate([part[name] for part in parts])[: len(cases)] for name in parts[0]}

    def _played(self, rows: Case, first: int, steps: int, between: Callable[[], None]) -> dict[str, np.ndarray]:
        trial, until, chunk, running = self._begin.result()(rows, np.int32(first)), 0, 8, np.True_
        while running.any() and until < steps:
            between()
            play, began, until = self._play.result(), time.monotonic(), min(until + chunk, steps)
            trial, outcome = play(rows, np.int32(until), trial)
            running, results = hosts.fetch(outcome)
            chunk = pacing.next_chunk(chunk, time.monotonic() - began, 2**24)
        return results

    def _put(self, cases: Sequence[Case]) -> Case:
        return jax.tree.map(lambda *rows: self.placement.put(np.stack(rows), BY_RUN), *cases)

    def _by_row(self, tree: PyTree) -> Any:
        width, sharding = self.placement.width, NamedSharding(self.placement.mesh, BY_RUN)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((width, *x.shape), x.dtype, sharding=sharding), tree)

    def _mapped(self, one_case: Callable[..., Any], *more_specs: PartitionSpec) -> Any:
        over_rows = jax.vmap(one_case, in_axes=(0, None, *[0] * len(more_specs)))
        specs, mesh = (BY_RUN, PartitionSpec(), *more_specs), self.placement.mesh
        return jax.jit(jax.shard_map(over_rows, mesh=mesh, in_specs=specs, out_specs=BY_RUN, check_vma=False))

    def _policy_and_key(self, case: Case) -> tuple[Policy, Array]:
        key = training.evaluation_key(jax.random.key(case.seed))
        policy = episodes.idle(self.env, self.policy(case.arrays, case.floats, case.preference), case.is_idle)
        if self.has_limits:
            policy = episodes.greedy_where(policy, case.is_greedy)
        return policy, key if case.stream is None else jax.random.fold_in(key, case.stream)

    def _begin_one(self, case: Case, first: Array) -> Arrays:
        numbers = first + jnp.arange(self.at_once)
        trial = episodes.begin_trial(
            self.env_of(case.env_floats), *self._policy_and_key(case), numbers, self.count, case.dials
        )
        self.template = flat_state.shapes(trial)
        return flat_state.flatten(trial)

    def _play_one(self, case: Case, until: Array, before: Arrays) -> tuple[Arrays, Any]:
        env, count, trial = self.env, self.count, flat_state.unflatten(self.template, before)
        trial = episodes.play(self.env_of(case.env_floats), *self._policy_and_key(case), trial, self.greedy, until)
        results = episodes.trial_results(env, trial, count) | episodes.trial_metrics(env, trial, count)
        results |= episodes.trial_conduct(env, trial, count)
        return flat_state.flatten(trial), (trial.running.any(), results)


def _pooled(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    stacked = {name: np.array([part[name] for part in parts], float) for name in parts[0]}
    ended = sum(stacked[name] for name in _COUNTS)

    def mean(name: str, x: np.ndarray) -> np.ndarray:
        is_per_step = name.startswith(_PER_STEP)
        weights = np.where(np.isnan(x), 0, ended * (stacked["episode_length"] if is_per_step else 1))
        return np.where(weights > 0, x * weights, 0).sum(axis=0) / weights.sum(axis=0)

    with np.errstate(invalid="ignore"):
        means = {name: mean(name, x) for name, x in stacked.items()}
    return means | {name: stacked[name].sum(axis=0) for name in _COUNTS}
