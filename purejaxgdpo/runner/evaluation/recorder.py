"""Recording one episode of a trained policy, step by step."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo import kernels
from purejaxgdpo.core import jax_helpers, training
from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.envs import Env, bodies, wrappers
from purejaxgdpo.envs.backends import kernel_use
from purejaxgdpo.envs.rollout import episodes, stepping
from purejaxgdpo.envs.tasks.velocity import Velocity
from purejaxgdpo.runner.evaluation.player import Case
from purejaxgdpo.runner.evaluation.trained import TrainedPolicy
from purejaxgdpo.runner.training import program

_STEPS_AT_ONCE = 100


class Start(NamedTuple):
    """An episode before its first step. Each array has one row."""

    physics: dict[str, np.ndarray]
    states: PyTree
    geometry: dict[str, np.ndarray]  # As `bodies.geometry`.


class Recording(NamedTuple):
    """Each array has a row for each step. The state is that after it, and the observation that before it."""

    env: Env
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray  # Each term's, and then the native reward.
    metrics: np.ndarray  # NaN where a step has none.
    terminated: np.ndarray
    at_goal: np.ndarray
    truncated: np.ndarray
    physics: dict[str, np.ndarray]  # As `bodies.physics`, with the command if there is one.
    states: PyTree  # The environment's own, if they were asked for.
    next_observations: np.ndarray
    start: Start

    def from_the_start(self) -> "Recording":
        """With a first row for the reset, in which nothing is done or paid."""
        (physics, states, _), rows = self.start, self[1:-1]
        blank = self._with_rows(jax.tree.map(lambda x: np.zeros_like(x[:1]), rows))
        first = blank._replace(physics=blank.physics | physics, states=states, next_observations=self.observations[:1])
        return self._with_rows(jax.tree.map(lambda *x: np.concatenate(x), first[1:-1], rows))

    def _with_rows(self, rows: tuple[Any, ...]) -> "Recording":
        return Recording._make((self.env, *rows, self.start))

    @property
    def seconds(self) -> float | None:
        """Of a step, if the environment says."""
        seconds: Any = getattr(bodies.source_of(self.env), "dt", None)
        is_known = isinstance(seconds, float) or (hasattr(seconds, "dtype") and np.ndim(seconds) == 0)
        return round(float(seconds) * math.prod(wrappers.repeats(self.env)), 7) if is_known else None


class Recorder:
    """One compilation for all policies of a program. With a run's own seed, it plays its evaluation's first episode."""

    def __init__(self, policy: TrainedPolicy, greedy: bool = False, with_states: bool = False) -> None:
        self.env, self.saved, self.greedy, self.with_states = policy.env, policy.saved, greedy, with_states
        with training.precision(policy.config):
            kernel_use.build(self.env)
            begin = jax.jit(self._begin_trial).lower(policy.case)
            self._begin = program.compile_soon(begin, **program.RUNS_ONCE)
            play = jax.jit(self._play_on).lower(policy.case, begin.out_info[0])
        self._play = program.compile_soon(play, **program.RUNS_ONCE)

    @jax_helpers.nans_allowed
    def record(self, policy: TrainedPolicy, steps: int | None = None, seed: int = 0) -> Recording:
        """At most so many steps, and only as long as they are finite."""
        case, limit = policy.case._replace(seed=np.uint32(seed)), min(steps or math.inf, stepping.step_limit(self.env))
        trial, start = self._begin.result()(case)
        parts: list[Any] = []
        while len(parts) * _STEPS_AT_ONCE < limit and (not parts or trial.running[0]):
            trial, part = self._play.result()(case, trial)
            parts.append(jax.device_get(part))
        valid, rows = jax.tree.map(lambda *x: np.concatenate(x), *parts)
        rows = jax.tree.map(lambda x: x[: int(min(valid.sum(), limit))], rows)
        return Recording._make((self.env, *rows, jax.device_get(start)))

    def _policy_and_key(self, case: Case) -> tuple[Any, Array]:
        key = training.evaluation_key(jax.random.key(case.seed))
        return self.saved(case.arrays, case.floats, case.preference), key

    def _begin_trial(self, case: Case) -> tuple[episodes.Trial, Start]:
        trial = episodes.begin_trial(self.env, *self._policy_and_key(case), jnp.arange(1), 1)
        return trial, jax.vmap(self._start, axis_size=1)(trial.episodes.state)

    def _start(self, state: PyTree) -> Start:
        return Start._make((*self._scene(state), bodies.geometry(self.env, state)))

    def _play_on(self, case: Case, trial: episodes.Trial) -> tuple[episodes.Trial, Any]:
        def one_step(before: episodes.Trial) -> tuple[episodes.Trial, Any]:
            # The native return becomes this step's own. The terms' sums stay, since they tell a goal from a fall.
            fresh = before.episodes._replace(totals=before.episodes.totals.at[:, -1].set(0))
            after, taken = episodes.step_trial(
                self.env, *self._policy_and_key(case), before._replace(episodes=fresh), self.greedy
            )
            return after, jax.tree.map(lambda x: x[0], jax.vmap(self._row)(fresh.state, after.episodes.state, *taken))

        step = kernels.without_unread(one_step, episodes.simulator_marks(trial), trial)
        return jax.lax.scan(lambda trial, _: step(trial), trial, length=_STEPS_AT_ONCE)

    def _row(self, before: PyTree, after: PyTree, action: Array, step: stepping.Transition) -> tuple[Array, Any]:
        metrics = jnp.where(step.is_infinite, jnp.inf, jnp.where(step.readings[1] > 0, step.readings[0], jnp.nan))
        physics, state = self._scene(after)
        physics |= bodies.brax_torques(self.env, before, action) | _command(self.env, before, after)
        rewards = jnp.append(step.rewards, step.totals[-1])
        taken = step.observation, action, rewards, metrics, step.terminated, step.at_goal, step.truncated
        return step.valid, (*taken, physics, state, step.next_observation)

    def _scene(self, state: PyTree) -> tuple[dict[str, Array], Any]:
        own = wrappers.innermost_state(self.env, state) if self.with_states else None
        plain = jax.tree.map(lambda x: jax.random.key_data(x) if jax_helpers.is_key(x) else x, own)
        return bodies.physics(self.env, state), plain


def _command(env: Env, before: PyTree, after: PyTree) -> dict[str, Array]:
    """What a step was asked for. Another library's `command` may mean anything, so it is only kept."""
    repeats = math.prod(wrappers.repeats(env))
    while isinstance(env, wrappers.Wrapper):
        if isinstance(env, Velocity):
            old, new = (state.physics.pipeline_state.x.pos[0, :1] for state in (before, after))
            return {"commanded": before.command[None], "actual": (new - old) / (env.dt * repeats)}
        before, after = env.inner_state(before), env.inner_state(after)
        env = env.inner
    info = getattr(before, "info", None)
    command = info.get("command") if isinstance(info, dict) else None
    return {"command": command} if isinstance(command, Array) and command.shape == (3,) else {}
