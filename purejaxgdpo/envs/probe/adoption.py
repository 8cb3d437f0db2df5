"""From what a user's function returned to an environment of ours, or to the reason why it can't be one."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.settings import Count, StepLimit, coerce
from purejaxgdpo.core.spaces import Box, Discrete
from purejaxgdpo.envs.adapters import episode_length
from purejaxgdpo.envs.backends import kernel_use, warp
from purejaxgdpo.envs.options import DEFAULT_LIMIT, Options
from purejaxgdpo.envs.probe import formula, repeatability, terms, trial, truncation
from purejaxgdpo.envs.probe.reading import Read, Reading
from purejaxgdpo.envs.probe.unwrapping import Unwrapped
from purejaxgdpo.envs.protocol import Env, run_with, runtime, traced_step
from purejaxgdpo.envs.rollout import stepping
from purejaxgdpo.envs.sim2real import randomization
from purejaxgdpo.envs.wrappers import OnWarp, OwnClock, with_action_repeat, with_attributes, with_runtime


def adopt(source: Any, options: Options, file: str, own_randomizer: Callable[..., Any] | None) -> Env:
    source, params = source if isinstance(source, tuple) and len(source) == 2 else (source, None)  # As gymnax.make.
    with contextlib.nullcontext() if options.stored else repeatability.without_numpys_generator():
        env = (
            _own(source, options)
            if isinstance(source, Env)
            else _foreign(source, params, options, file, own_randomizer)
        )
        jax.eval_shape(lambda key: _first_step(env, key), jax.eval_shape(jax.random.key, 0))  # Finds most faults.
    if (
        isinstance(source, Env) and not options.stored and not runtime(env).on_warp
    ):  # No two of Warp's traces are alike.
        repeatability.check(source.reset)
    return env


def _first_step(env: Env, key: jax.Array) -> Any:
    return stepping.advance(env, stepping.begin(env, key), env.action_space.random(key), key, 1)


def _own(env: Env, options: Options) -> Env:
    name = type(env).__name__
    if missing := [part for part in ("reward_weights", "action_space", "max_steps") if not hasattr(env, part)]:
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


def _foreign(source: Any, params: Any, options: Options, file: str, own_randomizer: Any) -> Env:
    stack = Unwrapped(source)
    if _is_batched(stack.source, params):
        raise InputError(
            f"{type(source).__name__}, or a wrapper inside it, steps many environments at once. Return a single one, "
            "without the wrappers that batch or normalise it: training does both."
        )
    if _takes_a_key(stack.source):
        env, public, declared, stack = _gymnax(source, params, options)
    elif all(hasattr(stack.source, name) for name in ("reset", "step", "action_size")):
        env, public, declared = _brax(stack, options, own_randomizer)
    else:
        raise InputError(
            f"The function returned {type(source).__name__}. It must return a gymnax environment, a Brax or Playground "
            "environment, or a purejaxgdpo.envs.Env. For another JAX library, write an Env whose reset and step call "
            "it (see docs/your-environment.md). One that steps in Python or NumPy has to be written in JAX first."
        )
    env.critic_only = getattr(stack.source, "critic_only", Env.critic_only)
    env.task = getattr(stack.source, "task", None)
    env.metric_units = getattr(stack.source, "metric_units", {})
    with_runtime(env, kernel=options.kernel)
    if options.critic_only is not None:
        env.critic_only = options.critic_only
    if not (reading := terms.stored_reading(options)):
        jax.eval_shape(lambda key: _first_step(Read(env, Reading()), key), jax.eval_shape(jax.random.key, 0))
        if hasattr(env, "jitted_reset"):  # Its trial runs on its kernels.
            kernel_use.build(Read(env, Reading()))
        traced, samples = formula.trace(env), trial.samples(env)
        reading = terms.terms_of(env, traced, samples, options)
        reading = truncation.with_time_limit(reading, env, traced, samples, declared)
        if not options.stored:
            if not runtime(env).on_warp:
                repeatability.check(env.reset_source, getattr(env, "jitted_reset", None))
            _compare(env, public, min(declared or env.max_steps, env.max_steps))
            terms.announce(reading, env, file, options)
    env.asks_again, env.resets_itself = reading.asks_again, reading.resets_itself
    read: Env = Read(env, reading)
    if reading.own_clock:
        read = OwnClock(read, reading.own_clock)
    return with_action_repeat(read, own_repeat(stack.source, options, stack.repeat))


def own_repeat(source: Any, options: Options, of_wrapper: int | None = None) -> int | None:
    """The action repeat that the source asks for, unless the user's goes over it."""
    of_config = None if options.as_is else getattr(episode_length.config_of(source), "action_repeat", None)
    return None if options.action_repeat else coerce(Count | None, of_wrapper or of_config, "Its action_repeat")


def _takes_a_key(source: Any) -> bool:
    if not callable(getattr(source, "step", None)) or not hasattr(source, "action_space"):
        return False
    parameters = inspect.signature(source.step).parameters.values()
    return sum(x.default is x.empty for x in parameters) >= 3 or any(x.kind is x.VAR_POSITIONAL for x in parameters)


def _is_batched(source: Any, params: Any) -> bool:
    """Whether `reset` takes several keys, and gives an observation for each."""

    def observation(keys: jax.Array) -> Any:
        return source.reset(keys, params)[0] if _takes_a_key(source) else source.reset(keys).obs

    try:
        shapes = {n: jax.eval_shape(observation, np.zeros((n, 2), np.uint32)) for n in (3, 5)}
        return all(jax.tree.leaves(shape)[0].shape[:1] == (n,) for n, shape in shapes.items())
    except Exception:  # As a single environment does.
        return False


def _limit(source: Any, *limits: Any) -> int | None:
    given = [coerce(StepLimit, x, f"The step limit of {type(source).__name__}") for x in limits if x is not None]
    return min(given, default=None)


def _gymnax(source: Any, params: Any, options: Options) -> tuple[Any, Callable[[], Env] | None, int | None, Unwrapped]:
    from gymnax.environments.environment import EnvParams

    from purejaxgdpo.envs.adapters.gymnax_adapter import GymnaxEnv

    stack = Unwrapped(source)
    if stack.randomizer:
        raise InputError("A randomising wrapper can't be kept inside a gymnax environment. Return the Brax one itself.")
    params = getattr(stack.source, "default_params", None) if params is None else params
    in_params = episode_length.of_params(params)
    if type(params) is EnvParams and in_params == 1 and not GymnaxEnv.is_plain(stack.source):
        in_params = None  # gymnax's placeholder, which a `step` of one's own need not obey.
    declared = _limit(source, in_params, stack.limit) or _limit(source, episode_length.of_source(stack.source))
    params, limit = episode_length.replaced(params, options.max_steps), options.max_steps or declared or DEFAULT_LIMIT

    def adapter(source: Any) -> Any:
        return GymnaxEnv(source, params, limit, as_is=options.as_is)

    try:
        env = adapter(stack.source)
    except ValueError as error:
        if "too many values to unpack" not in str(error):
            raise
        env = adapter((stack := Unwrapped(source, five_values=True)).source)
    is_changed = stack.source is not stack.public and not GymnaxEnv.is_plain(stack.source)
    return env, (lambda: adapter(stack.public)) if is_changed and not stack.was_batched else None, declared, stack


def _brax(stack: Unwrapped, options: Options, own_randomizer: Any) -> tuple[Any, Callable[[], Env] | None, int | None]:
    from purejaxgdpo.envs.adapters.brax_adapter import BraxEnv

    declared = _limit(stack.public, stack.limit) or _limit(stack.public, episode_length.of_source(stack.source))
    limit = options.max_steps or declared or DEFAULT_LIMIT
    if options.as_is:
        stack.randomizer = None
    randomizer = randomization.randomizer(options.randomize, own_randomizer) or stack.randomizer

    def adapter(source: Any) -> Any:
        return BraxEnv(source, limit, randomizer=randomizer)

    is_changed = stack.source is not stack.public and not stack.was_batched
    return adapter(stack.source), (lambda: adapter(stack.public)) if is_changed else None, declared


def _compare(env: Env, public: Callable[[], Env] | None, steps: int) -> None:
    try:
        original = public and public()
    except Exception:  # It was written for gymnax 0.0.9, and only runs as we run it.
        return
    if original:
        wanted = runtime(env).kernel  # Both on JAX, so that they round alike.
        trial.compare(with_runtime(env, kernel=False), with_runtime(original, kernel=False), steps)
        run_with(env, kernel=wanted)
