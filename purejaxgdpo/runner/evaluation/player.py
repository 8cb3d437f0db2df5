"""Playing whole episodes with many runs' policies, in bounded memory and a piece at a time."""

import functools
import math
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from purejaxgdpo.core import contract, jax_versions, preferences, rewards, training
from purejaxgdpo.core.spaces import Box
from purejaxgdpo.envs import limits
from purejaxgdpo.envs.backends import warp
from purejaxgdpo.envs.rollout import episodes, stepping
from purejaxgdpo.runner.evaluation.policy_state import PolicyState
from purejaxgdpo.runner.experiment.plan import Run
from purejaxgdpo.runner.storage import flat_state
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.training import hosts, pacing, program
from purejaxgdpo.runner.training.placement import Placement
from purejaxgdpo.runner.training.program import BY_RUN

_MOST_AT_ONCE, _STATE_BYTES = 1024, 2**26
_COUNTS = ("episodes", "invalid_steps")
_PER_STEP = ("per_step/", "metrics/", "left_out/", "infinite/")
_IDLE_STEPS = 1000  # Enough to tell what doing nothing earns per step.
UNLOGGED = ("left_out/", "infinite/", "peak/", "idle/", "goal_rate", "lost_steps")  # They are only in summary.json.


class Evaluator:
    """It only reads the policies, and has a random stream of its own."""

    def __init__(
        self,
        run: Run,
        policies: PolicyState,
        placement: Placement,
        count: int,
        greedy: bool = False,
        preference: Mapping[str, Any] | None = None,
    ) -> None:
        self.shares = preferences.shares(policies.preference_space, preference)
        self.env, self.policies, self.placement, self.count, self.greedy = run.env, policies, placement, count, greedy
        self.is_task = np.isin(run.env.terms, run.task)
        with training.precision(run.config):
            episode = flat_state.size(jax.eval_shape(lambda: stepping.begin(run.env, jax.random.key(0))))
        # As many as training holds always fit.
        most = max(run.fields.num_envs, min(_MOST_AT_ONCE, _STATE_BYTES // (episode * placement.width)))
        self.at_once = math.ceil(count / math.ceil(count / most))
        self.template: Any = None  # Of a trial; known once `_begin_one` has been traced.
        given = program.run_inputs([run], placement), self._by_run(policies.shapes), np.int32(0)
        begin = self._mapped(self._begin_one).lower(*given)
        self._begin = program.compile_soon(begin, **program.RUNS_ONCE)
        trial = self._by_run(jax.eval_shape(flat_state.flatten, self.template))
        play = self._mapped(self._play_one, BY_RUN).lower(*given[:2], (np.int32(0), np.False_), trial)
        self._play = program.compile_soon(play, **jax_versions.QUICKER_CODE_GENERATOR)

    def wait(self) -> None:
        self._begin.result(), self._play.result()

    def __call__(
        self, runs: Sequence[Run], state: Arrays, between: Callable[[], None] = lambda: None
    ) -> list[dict[str, float]]:
        """Each run's mean results. `between` is called about every second, and may raise."""
        arrays = jax.tree.map(functools.partial(self.placement.put, spec=BY_RUN), self.policies.select(state))
        inputs = program.run_inputs(runs, self.placement)

        def played(first: int, most_steps: int, is_idle: bool) -> dict[str, np.ndarray]:
            trial, until, chunk, running = self._begin.result()(inputs, arrays, np.int32(first)), 0, 8, np.True_
            while running.any() and until < most_steps:
                between()
                play, began, until = self._play.result(), time.monotonic(), min(until + chunk, most_steps)
                trial, outcome = play(inputs, arrays, (np.int32(until), np.bool_(is_idle)), trial)
                running, results = hosts.fetch(outcome)
                chunk = pacing.next_chunk(chunk, time.monotonic() - began, 2**24)
            return results

        results = _pooled([played(first, episodes.LATEST, False) for first in range(0, self.count, self.at_once)])
        if isinstance(self.env.action_space, Box) and len(self.env.terms) > 1:
            idle = played(0, _IDLE_STEPS, True)
            results |= {f"idle/{term}": idle[f"per_step/{term}"] for term in self.env.terms}
        return [{name: float(results[name][row]) for name in program.ordered(results)} for row in range(len(runs))]

    def _by_run(self, shapes: Arrays) -> Arrays:
        width, sharding = self.placement.width, NamedSharding(self.placement.mesh, BY_RUN)
        return {name: jax.ShapeDtypeStruct((width, *x.shape), x.dtype, sharding=sharding) for name, x in shapes.items()}

    def _mapped(self, one_run: Callable[..., Any], *more_specs: PartitionSpec) -> Any:
        over_runs = jax.vmap(one_run, in_axes=(0, 0, None, *[0] * len(more_specs)))
        specs = BY_RUN, BY_RUN, PartitionSpec(), *more_specs
        return jax.jit(
            jax.shard_map(over_runs, mesh=self.placement.mesh, in_specs=specs, out_specs=BY_RUN, check_vma=False)
        )

    def _policy_and_key(self, inputs: tuple[Any, Array], arrays: Arrays) -> tuple[Any, Array]:
        config, seed = inputs
        policy = self.policies.policy(config, self.policies.restore(arrays), self.shares)
        return policy, training.evaluation_key(jax.random.key(seed))

    def _begin_one(self, inputs: tuple[Any, Array], arrays: Arrays, first: Array) -> Arrays:
        with program.tracing(self.policies.algorithm, inputs[0], "policy"):
            numbers = first + jnp.arange(self.at_once)
            trial = episodes.begin_trial(self.env, *self._policy_and_key(inputs, arrays), numbers, self.count)
        self.template = flat_state.shapes(trial)
        return flat_state.flatten(trial)

    def _play_one(self, inputs: tuple[Any, Array], arrays: Arrays, how: Any, before: Arrays) -> tuple[Arrays, Any]:
        env, (until, is_idle) = self.env, how
        with program.tracing(self.policies.algorithm, inputs[0], "policy"):
            policy, key = self._policy_and_key(inputs, arrays)
            trial = flat_state.unflatten(self.template, before)
            trial = episodes.play(env, episodes.idle(env, policy, is_idle), key, trial, self.greedy, until)
            weights = rewards.term_weights(env.reward_weights, contract.shared_fields(inputs[0]).reward_weights)
            results = episodes.trial_results(env, trial, self.count) | episodes.trial_gaps(env, trial, self.count)
            results |= episodes.trial_conduct(env, trial, self.count, weights, self.is_task)
            return flat_state.flatten(trial), (trial.running.any(), results)


def _pooled(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    stacked = {name: np.array([part[name] for part in parts], float) for name in parts[0]}

    def mean(name: str, x: np.ndarray) -> np.ndarray:
        is_per_step = name.startswith(_PER_STEP)
        weights = np.where(np.isnan(x), 0, stacked["episodes"] * (stacked["episode_length"] if is_per_step else 1))
        return np.where(weights > 0, x * weights, 0).sum(axis=0) / weights.sum(axis=0)

    with np.errstate(invalid="ignore"):
        means = {name: mean(name, x) for name, x in stacked.items()}
    return means | {name: stacked[name].sum(axis=0) for name in _COUNTS}


def result(run: Run, update: int, diverged_at: int, evaluation: Mapping[str, float]) -> dict[str, Any]:
    """A run's entry in summary.json."""
    diverged = bool(diverged_at) or not math.isfinite(evaluation["return"])
    finished = update == run.updates
    warp.report_overflow(evaluation)

    weighted = [weight * evaluation[f"rewards/{term}"] for term, weight in run.env.reward_weights.items()]
    if not diverged and abs(evaluation["return"] - sum(weighted)) > 1e-3 * sum(map(abs, weighted)):
        notice = "The terms miss a part of the reward that the probe never saw, so it was not trained on. Add a term."
        warnings.warn(notice, stacklevel=2)

    def figure(name: str) -> float | None:
        return None if diverged or math.isnan(evaluation[name]) else evaluation[name]

    return {
        **run.identity(),
        "status": "diverged" if diverged else "finished" if finished else "unfinished",
        "env_steps": (diverged_at or update) * run.steps_per_update,
        "task": _task(run, figure, evaluation.keys()),
        "return": figure("return"),
        "rewards": {term: figure(f"rewards/{term}") for term in run.env.terms},
        "rewards_per_step": {term: figure(f"per_step/{term}") for term in run.env.terms},
        "metrics": {name: figure(f"metrics/{name}") for name in run.env.metric_names},
        "targets": limits.verdicts(run.limits, {name: figure(name) for name in evaluation}),
        "episode_length": figure("episode_length"),
        "fall_rate": figure("fall_rate"),
        "goal_rate": figure("goal_rate"),
        "episodes": int(evaluation["episodes"]),
        "invalid_episodes": int(evaluation["invalid_steps"]),
    }


def _task(run: Run, figure: Callable[[str], Any], known: Collection[str]) -> dict[str, Any]:
    """The task's terms with the run's own weights. For the diagnosis: their best steps, and what doing nothing earns.

    Where a named task is a cost, a short episode would have the best sum. So, as in training, each step that a fall
    loses counts as twice the mean.
    """
    own = rewards.term_weights(run.env.reward_weights, run.fields.reward_weights).tolist()
    weights = {term: weight for term, weight in zip(run.env.terms, own, strict=True) if term in run.task}
    if not run.side_terms:
        weights = dict(zip(run.env.terms, own, strict=True))
    total = None
    if figure("return") is not None:
        total, per_step = (
            sum(x * figure(f"{kind}/{term}") for term, x in weights.items()) for kind in ("rewards", "per_step")
        )
        total += 2 * min(per_step, 0.0) * figure("lost_steps") * bool(run.side_terms)
    is_native = not run.side_terms and np.allclose(own, list(run.env.reward_weights.values()), atol=0)
    return {
        "terms": list(run.task),
        "return": figure("return") if is_native else total,
        **{key: {x: figure(f"{key}/{x}") for x in run.task if f"{key}/{x}" in known} for key in ("peak", "idle")},
    }
