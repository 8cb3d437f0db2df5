"""How another library's environment is read: which of its logged scalars are terms, and how it marks its limit."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.rewards import RESIDUAL, Rest
from purejaxgdpo.envs.adapters import logs
from purejaxgdpo.envs.protocol import Env, Step
from purejaxgdpo.envs.wrappers import Wrapper, layers

CLIPPED = "clipped"  # What a clip adds, where the name `residual` is taken by a part that isn't logged.


@dataclasses.dataclass(frozen=True)
class Reading:
    """Plain data, which a run folder stores, so that a run's terms never change."""

    factors: Mapping[str, float] = dataclasses.field(default_factory=dict)  # By logged name. Empty: one term, `reward`.
    residual: bool = False  # The reward has a part that is not logged.
    clip: Sequence[float | None] | None = None  # The lowest and the highest sum of the terms.
    outside_clip: Sequence[str] = ()
    unrelated: bool = False  # The user named terms that don't add up, so the rest is only a remainder.
    marks: Sequence[str] = ()  # Those of `logs.DOUBTFUL_MARKS` that do mean the limit.
    own_clock: int | None = None  # The source ends at this step as if it fell.
    asks_again: bool = False  # See `GymnaxEnv`.
    resets_itself: bool = False
    dormant: bool = False  # The residual was 0 throughout the trial. It is there for what a trained policy may earn.
    rest: str = RESIDUAL  # The names of our own two terms, which give way to the user's.
    clipped: str = CLIPPED
    way: Sequence[str] = ()  # How it is unwrapped: see unwrapping.py.
    kept: Sequence[str] = ()  # See `Runtime.kept`.

    def with_free_names(self) -> "Reading":
        taken = {logs.term_name(name) for name in self.factors}

        def free(name: str) -> str:
            return free(f"{name}_") if name in taken else name

        return dataclasses.replace(self, rest=free(RESIDUAL), clipped=free(CLIPPED))


class Read(Wrapper):
    """Turns what `inner` offers as terms, and its other scalars, into terms and metrics."""

    def __init__(self, inner: Env, reading: Reading, keep_names: bool = False) -> None:
        super().__init__(inner)
        self.reading = reading
        keep_names = keep_names or getattr(inner, "declares_terms", False)
        plain = [name if keep_names else logs.term_name(name) for name in reading.factors]
        # Two logs may have one plain name, as reward/x and reward_x do.
        self.logged_as = {
            name if plain.count(term) > 1 else term: name for term, name in zip(plain, reading.factors, strict=True)
        }
        has_rest = reading.residual or reading.unrelated or reading.clip
        extra = [reading.clipped] * bool(reading.residual and reading.clip) + [Rest(reading.rest)] * bool(has_rest)
        self.added = extra if reading.factors else []
        self.reward_weights = dict.fromkeys([*self.logged_as, *extra] if reading.factors else ["reward"], 1.0)
        self.remainder_term = extra[0] if reading.factors and (reading.clip or reading.unrelated) else None

    def step(self, key: Array, state: PyTree, action: Array) -> Step:
        step = self.inner.step(key, state, action)
        reward, logged = native_reward(self.inner, step), {**(step.metrics or {}), **step.rewards}
        terms = {
            term: self.reading.factors[name] * jnp.asarray(logged.pop(name), jnp.float32).reshape(())
            for term, name in self.logged_as.items()
        }
        if len(self.added) == 2:
            inside = sum(x for term, x in terms.items() if self.logged_as[term] not in self.reading.outside_clip)
            terms[self.added[0]] = jnp.clip(inside, *self.reading.clip or ()) - inside
        if self.added:
            others = jnp.stack([x for term, x in terms.items() if term != self.added[-1]])
            rest = reward - others.sum()
            # Rounding error is no signal, and a group's normalisation would blow it up. Fitted factors have more.
            rounding = (1e-4 if self.reading.dormant else 1e-6) * jnp.abs(others).sum()
            terms[self.added[-1]] = jnp.where(jnp.abs(rest) <= rounding, 0.0, rest)
        marked = [jnp.asarray(logged[name]) > 0 for name in self.reading.marks]
        is_cut = jnp.logical_and(step.terminated, functools.reduce(jnp.logical_or, marked, jnp.array(False)))
        return step._replace(
            rewards=terms or {"reward": reward},
            terminated=jnp.logical_and(step.terminated, ~is_cut),
            truncated=jnp.logical_or(step.truncated, is_cut),
            native_reward=reward,
            metrics={name: x for name, x in logged.items() if name not in (*logs.DOUBTFUL_MARKS, "reward")},
        )


def layer_of(env: Env) -> Read | None:
    return next((layer for layer in layers(env) if isinstance(layer, Read)), None)


def native_reward(env: Env, step: Step) -> Any:
    if step.native_reward is not None:
        return step.native_reward
    return sum(weight * step.rewards[term] for term, weight in env.reward_weights.items())


def bounds(low: float, high: float) -> list[float | None] | None:
    """A clip as `Reading` holds it."""
    ends = [bound if math.isfinite(bound) else None for bound in (low, high)]
    return None if ends == [None, None] else ends
