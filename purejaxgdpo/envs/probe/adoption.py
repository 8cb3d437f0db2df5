"""From what a user's function returned to an environment of ours, or to the reason why it can't be one."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.settings import StepLimit, coerce
from purejaxgdpo.core.spaces import Box, Discrete
from purejaxgdpo.envs.adapters import legged_adapter
from purejaxgdpo.envs.backends import warp
from purejaxgdpo.envs.options import Options
from purejaxgdpo.envs.probe import repeatability
from purejaxgdpo.envs.probe.foreign import Foreign
from purejaxgdpo.envs.protocol import Env, runtime, traced_step
from purejaxgdpo.envs.rollout import stepping
from purejaxgdpo.envs.wrappers import OnWarp, with_attributes

UNREAD: Any = {"reading": {"factors": {}}}  # As `Options.stored`, it has an environment traced, and no more.


def adopt(source: Any, options: Options, file: str, own_randomizer: Callable[..., Any] | None) -> Env:
    if legged_adapter.is_legged(source):
        return legged_adapter.adapted(source, options)
    source, params = source if isinstance(source, tuple) and len(source) == 2 else (source, None)  # As gymnax.make.
    with contextlib.nullcontext() if options.stored else repeatability.without_numpys_generator():
        is_own = isinstance(source, Env)
        env = _own(source, options) if is_own else Foreign(source, params, options, own_randomizer).environment(file)
        stepping.trace_first_step(env)
    if is_own and not options.stored and not runtime(env).on_warp:  # No two of Warp's traces are alike.
        repeatability.check(source.reset)
    return env


def _own(env: Env, options: Options) -> Env:
    name = type(env).__name__
    if missing := [part for part in ("action_space", "max_steps") if not hasattr(env, part)]:
        raise InputError(f"{name} lacks the attribute {', '.join(missing)}.")
    if not isinstance(env.action_space, Box | Discrete):
        raise InputError(f"{name}.action_space must be a purejaxgdpo.envs.Box or Discrete.")
    weights = coerce(Mapping[str, float], env.reward_weights, f"{name}.reward_weights")
    on_warp, traced = warp.take_over(env), traced_step(env)
    if set(reported := list(traced.rewards)) != set(weights):
        raise InputError(f"{name} declares the terms {list(weights)}, but its step gives {reported}.")
    limit = options.max_steps or coerce(StepLimit, env.max_steps, f"{name}.max_steps")
    is_plain = all(type(weight) in (int, float) for weight in env.reward_weights.values())
    changes = {"max_steps": limit, "reward_weights": None if is_plain else weights, "critic_only": options.critic_only}
    return with_attributes(OnWarp(env) if on_warp or warp.is_in(traced.state) else env, **changes)
