"""Stepping the user's own object beside our reading of it, past the end of an episode and into the next.

Both begin in the object's first state, and get the same keys and actions. This also shows which parts of the state the
object keeps from one episode to the next.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core import jax_helpers
from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.jax_helpers import is_key, named_leaves
from purejaxgdpo.envs.adapters import logs
from purejaxgdpo.envs.protocol import Env, settled
from purejaxgdpo.envs.wrappers import is_done
from purejaxgdpo.kernels.check import QUICKEST

ROWS = 16
_LONGEST, _INTO_THE_NEXT = 1000, 32
_ALLOWED_SHARE = 0.25  # A few rows may part by rounding, where the dynamics are chaotic.
_PHYSICS = re.compile(r"(^|/)(\w*pipeline_state|(\w*first_)?data|(\w*first_)?obs)(/|$)")
_BOOKKEEPING = re.compile(rf"(^|/)info/(steps|truncation|episode_done|episode_metrics|{logs.TALLY})(/|$)")

Leaves = dict[str, Any]  # By name, each with a row for each environment.


class Original(NamedTuple):
    """The user's object, as functions of a whole batch."""

    name: str
    reset: Callable[[Array], Any]
    step: Callable[[Array, Any, Array], tuple[Any, Any, Array, Array]]  # State, observation, reward, end.

    @classmethod
    def of_brax(cls, source: Any, is_batched: bool) -> "Original":
        reset, step = (f if is_batched else jax.vmap(f) for f in (source.reset, source.step))

        def stepped(keys: Array, state: PyTree, action: Array) -> Any:
            after = step(state, action)
            reward = sum(jnp.reshape(part, (ROWS, -1)).sum(axis=1) for part in jax.tree.leaves(after.reward))
            return after, after.obs, reward, jnp.ravel(after.done) != 0

        return cls(type(source).__name__, lambda keys: reset(jax.random.key_data(keys)), stepped)

    @classmethod
    def of_adapter(cls, env: Any) -> "Original":
        def stepped(key: Array, state: PyTree, action: Array) -> Any:
            step = env.step(key, state, action)
            return step.state, step.observation, step.native_reward, step.terminated | step.truncated

        return cls(type(env.source).__name__, jax.vmap(lambda key: env.reset(key)[0]), jax.vmap(stepped))


class _Ends(NamedTuple):
    """Each row's state at the end of its first episode: the object's after its reset, and ours, which has none."""

    is_reached: Array
    theirs: Leaves
    ours: Leaves


@jax_helpers.nans_allowed
def kept_state(ours: Env, original: Original) -> list[str]:
    """Refuses unless both pay, look and end alike. Gives the names of the arrays that outlive an episode."""
    trial = _Trial(ours, original)
    nothing = dict.fromkeys(trial.judged, False)
    with jax.default_matmul_precision("highest"):
        run = (
            jax.jit(trial.run).lower(False, False, nothing).compile(QUICKEST if jax.default_backend() == "cpu" else {})
        )
    starts, ends, _ = jax.device_get(run(True, False, nothing))
    reached = ends.is_reached
    fresh, theirs, going_on = ({name: x[name][reached].astype(float) for name in x} for x in (starts, *ends[1:]))
    restarts = any(not np.allclose(theirs[name], going_on[name], 1e-3, 1e-5, equal_nan=True) for name in theirs)
    is_random = {name: bool(np.ptp(x.astype(float), axis=0).any()) for name, x in starts.items()}

    def is_kept(name: str) -> bool:
        """One that is drawn at a reset and never changed, such as a goal, belongs to that episode's start."""
        from_going_on, from_fresh = (np.linalg.norm(theirs[name] - x[name]) for x in (going_on, fresh))
        is_drawn = is_random[name] and np.allclose(going_on[name], fresh[name] + 1)
        return is_done(name) or (from_going_on < 0.25 * from_fresh and not is_drawn)

    kept = [name for name in trial.judged if restarts and is_kept(name)]
    renewed = {name: name not in kept and not is_random[name] for name in trial.judged}
    _refuse_if_different(original.name, jax.device_get(run(False, restarts, renewed)[2]))
    return kept


def _refuse_if_different(name: str, differences: Mapping[str, np.ndarray]) -> None:
    for what, steps in differences.items():
        if steps.any(axis=0).mean() > _ALLOWED_SHARE:
            raise InputError(
                f"The {what} of {name}.step changes, first at step {steps[steps > 0].min()} of an episode, when its "
                "automatic reset and its batching are taken out. So a wrapper or an override depends on that reset, or "
                "on the other environments of a batch. Move that part into the environment's own step, or leave it out."
            )


class _Trial:
    def __init__(self, ours: Env, original: Original) -> None:
        self.ours, self.original = ours, original
        own, theirs = jax.eval_shape(self._starts)
        self.layouts = jax.tree.structure(own), jax.tree.structure(theirs)
        own, theirs = named_leaves(own), named_leaves(theirs)
        self.names = list(own), list(theirs)
        alike = (name for name, x in own.items() if name in theirs and theirs[name].shape == x.shape)
        self.shared = [name for name in alike if not _BOOKKEEPING.search(name)]
        self.watched = [name for name in self.shared if own[name].size and not is_key(own[name])]
        self.judged = [name for name in self.watched if not _PHYSICS.search(name)]

    def _starts(self) -> tuple[Any, Any]:
        keys = jax.random.split(jax.random.key(2), ROWS)
        own = jax.vmap(lambda key: settled(self.ours, self.ours.reset(key)[0]))(keys)
        return own, jax.tree.map(jnp.asarray, self.original.reset(keys))

    def run(self, marked: Array, restarts: Array, renewed: Mapping[str, Array]) -> tuple[Leaves, _Ends, Leaves]:
        """`marked` changes the first state, so that a part which is kept shows even if no step changes it.

        Gives the usual first states, the ends, and for each difference the step of its episode at which it came.
        """
        own, theirs = map(named_leaves, self._starts())
        theirs |= {name: theirs[name].astype(own[name].dtype) for name in self.watched}
        fresh = own | {name: theirs[name] for name in self.shared}
        marks = {
            name: jnp.where(marked, (fresh[name] + 1).astype(own[name].dtype), fresh[name]) for name in self.judged
        }
        watched, no = {name: fresh[name] for name in self.watched}, jnp.zeros(ROWS, bool)

        def one_step(carry: PyTree, key: Array) -> tuple[Any, Leaves]:
            own, theirs, time, running, ends = carry
            own, theirs, own_end, their_end, differs = self._both(key, own, theirs)
            own_end |= time >= self.ours.max_steps
            differs["end of an episode"] = (own_end != their_end) & (their_end | (time < self.ours.max_steps))
            now = _Ends(their_end, *({name: x[name] for name in self.watched} for x in (theirs, own)))
            next_start = fresh | {name: theirs[name] for name in self.shared}
            next_start |= {name: jnp.where(is_new, fresh[name], theirs[name]) for name, is_new in renewed.items()}
            goes_on = running & jnp.where(their_end, own_end & restarts, ~own_end)
            after = jax_helpers.where(their_end, next_start, own), theirs, jnp.where(their_end, 1, time + 1), goes_on
            steps = {what: time * (running & x) for what, x in differs.items()}
            return (*after, jax_helpers.where(ends.is_reached, ends, now)), steps

        keys = jax.random.split(jax.random.key(3), min(self.ours.max_steps, _LONGEST) + _INTO_THE_NEXT)
        first = fresh | marks, theirs | marks, jnp.ones(ROWS, int), ~no, _Ends(no, watched, watched)
        (*_, ends), differences = jax.lax.scan(one_step, first, keys)
        return watched, ends, differences

    def _both(self, key: Array, own: Leaves, theirs: Leaves) -> tuple[Leaves, Leaves, Array, Array, Leaves]:
        keys, action_keys = jax.random.split(key, (2, ROWS))
        action = jax.vmap(self.ours.action_space.random)(action_keys)
        states = [
            jax.tree.unflatten(layout, [leaves[name] for name in names])
            for layout, names, leaves in zip(self.layouts, self.names, (own, theirs), strict=True)
        ]
        state, observation, reward, end = Original.of_adapter(self.ours).step(keys, states[0], action)
        their_state, their_observation, their_reward, their_end = self.original.step(keys, states[1], action)
        seen = (jax.vmap(self.ours.flatten)(x) for x in (observation, their_observation))
        differs = {"reward": _differs(reward, their_reward), "observation": _differs(*seen) & ~their_end}
        return _as_before(state, own), _as_before(their_state, theirs), end, their_end, differs


def _as_before(state: PyTree, before: Leaves) -> Leaves:
    after = named_leaves(state)
    return {
        name: jnp.asarray(after[name], x.dtype) if name in after and jnp.shape(after[name]) == x.shape else x
        for name, x in before.items()
    }


@jax.vmap
def _differs(ours: Any, theirs: Any) -> Array:
    return ~jnp.allclose(ours, theirs, rtol=1e-3, atol=1e-3 * jnp.nanmax(jnp.abs(jnp.asarray(theirs))), equal_nan=True)
