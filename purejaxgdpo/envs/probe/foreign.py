"""A gymnax, Brax or Playground environment under one of our adapters, in a way that agrees with the original."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from typing import Any, NamedTuple

import jax
import numpy as np

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.settings import Count, StepLimit, coerce
from purejaxgdpo.envs.adapters import episode_length
from purejaxgdpo.envs.backends import kernel_use
from purejaxgdpo.envs.options import DEFAULT_LIMIT, Options
from purejaxgdpo.envs.probe import comparison, repeatability, terms, trial, truncation, unwrapping
from purejaxgdpo.envs.probe.reading import Read, Reading
from purejaxgdpo.envs.probe.unwrapping import BATCHED, BY_NAME, OWN_LIMIT, Unwrapped
from purejaxgdpo.envs.protocol import Env, run_with, runtime
from purejaxgdpo.envs.rollout import stepping
from purejaxgdpo.envs.sim2real import randomization
from purejaxgdpo.envs.wrappers import OwnClock, with_action_repeat, with_runtime
from purejaxgdpo.kernels import cache

_SHORT_EPISODE = 24  # Of the comparison, so that it reaches the limit before a robot falls.
_APIS = (
    "It must be a gymnax environment, a Brax or Playground environment, or a purejaxgdpo.envs.Env. For another "
    "JAX library, write an Env whose reset and step call it (see docs/your-environment.md). One that steps in Python "
    "or NumPy has to be written in JAX first."
)


class _Adapted(NamedTuple):
    env: Any
    stack: Unwrapped
    declared: int | None  # The limit that it has when no option changes it.


class Foreign:
    def __init__(self, source: Any, params: Any, options: Options, own_randomizer: Callable[..., Any] | None) -> None:
        self.source, self.params, self.options, self.own_randomizer = source, params, options, own_randomizer

    def environment(self, file: str) -> Env:
        options = self.options
        if reading := terms.stored_reading(options):
            env, stack, declared = self._adapted(reading.way, options)
        else:
            (env, stack, declared), reading = self._first_that_agrees()
            if not options.stored:
                terms.announce(reading, env, file, options)
        env.asks_again, env.resets_itself = reading.asks_again, reading.resets_itself
        if _is_brax(env):
            env.sum_over_held_steps(reading.factors)
        env.max_steps = env.max_steps if declared or options.max_steps else reading.own_clock or env.max_steps
        run_with(env, kept=(*runtime(env).kept, *reading.kept))
        read: Env = Read(env, reading)
        read.endings = _declared_endings(self.source, stack.source)
        if reading.own_clock:
            read = OwnClock(read, reading.own_clock)
        return with_action_repeat(read, own_repeat(stack.source, options, stack.repeat_outside or (stack.repeat and 1)))

    def _first_that_agrees(self) -> tuple[_Adapted, Reading]:
        """Or the error of the first way, which is the usual one."""
        errors = []
        for way in self._ways():
            try:
                return (adapted := self._adapted(way, self.options)), self._reading(adapted, way)
            except Exception as error:  # The user's code may fail in any way without the wrappers that it counts on.
                errors.append(error)
        libraries = {kind.__module__.partition(".")[0] for kind in type(self.source).__mro__}
        if isinstance(errors[0], InputError) or libraries & {"gymnax", "brax", "mujoco_playground"}:
            raise errors[0]
        calls = "reset(key, params) and step(key, state, action, params)"
        calls = calls if _takes_a_key(self.source) else "reset(key) and step(state, action)"
        problem = f"{type(self.source).__name__} was called as {calls}, which gave {errors[0]!r}. If its API is another"
        raise InputError(f"{problem}, it can't be used as it is. {_APIS}").with_traceback(errors[0].__traceback__)

    def _ways(self) -> Iterator[Sequence[str]]:
        """The usual one, and then those that could make a difference."""
        if self.options.stored:  # It was trained before readings were stored.
            yield ()
            return
        yield (BY_NAME,)
        usual = Unwrapped(self.source, [BY_NAME])
        limits: list[tuple[str, ...]] = [(), (OWN_LIMIT,)] if usual.declared else [()]
        yield from ((BY_NAME, *limit) for limit in limits[1:])
        if usual.has_guess or usual.has_own_wrapper:
            yield from limits
        if not _takes_a_key(usual.public) and (usual.was_batched or _is_batched(self.source, self.params)):
            yield from ((BY_NAME, BATCHED, *limit) for limit in limits)

    def _reading(self, adapted: _Adapted, way: Sequence[str]) -> Reading:
        (env, stack, declared), options = adapted, self.options
        stepping.trace_first_step(Read(env, Reading()))
        is_checked = not options.stored and not runtime(env).on_warp  # No two of Warp's traces are alike.
        if is_checked:
            repeatability.check(env.reset_source, getattr(env, "jitted_reset", None))
        kept = self._compared(adapted, way) if is_checked and stack.source is not stack.public else []
        if _is_brax(env):  # Its trial runs on its kernels.
            kernel_use.build(Read(env, Reading()))
        samples = trial.samples(env)
        reading = self._of_single_steps(adapted, way) or terms.terms_of(env, samples, options)
        declared = env.max_steps if OWN_LIMIT in way and stack.declared else declared
        reading = truncation.with_time_limit(reading, env, samples, declared, options.as_is)
        return dataclasses.replace(reading, way=way, kept=kept)

    def _of_single_steps(self, adapted: _Adapted, way: Sequence[str]) -> Reading | None:
        """A repeated step hides its formula. Its terms are those of a single one, each summed."""
        if not _is_brax(adapted.env) or adapted.env.held == 1:
            return None
        single = self._adapted(way, self.options._replace(action_repeat=1)).env
        reading = terms.terms_of(single, None, self.options)
        if reading.residual or not reading.factors:
            reading = terms.terms_of(single, trial.samples(single), self.options)
        may_change_logs = adapted.stack.has_own_wrapper and reading.factors and not (reading.residual or reading.clip)
        return dataclasses.replace(reading, residual=True, dormant=True) if may_change_logs else reading

    def _compared(self, adapted: _Adapted, way: Sequence[str]) -> list[str]:
        key = self._verdict_key(adapted, way)
        if key and (known := cache.load(key)):
            return known[0]
        plain, short = Options(kernel=False), None
        stack = Unwrapped(self.source, way)
        if stack.declared or (not _is_brax(adapted.env) and adapted.env.can_ask_again):
            short = min(_SHORT_EPISODE, adapted.declared or _SHORT_EPISODE)
        steps = short and short * (stack.repeat or 1)
        ours = self._adapted(way, plain._replace(max_steps=steps if _is_brax(adapted.env) else short), False).env
        public = unwrapping.resized(stack.public, way, steps or DEFAULT_LIMIT, comparison.ROWS)
        if _is_brax(ours):
            original = comparison.Original.of_brax(public, stack.was_batched or BATCHED in way)
        elif stack.was_batched or ours.is_plain(ours.source):  # Nothing but gymnax's own reset was taken out.
            return []
        else:
            try:
                original = comparison.Original.of_adapter(type(ours)(public, ours.params, ours.max_steps))
            except Exception:  # It was written for gymnax 0.0.9, and only runs as we run it.
                return []
        try:
            kept = comparison.kept_state(ours, original)
        except AttributeError:
            if stack.has_guess or stack.has_own_wrapper:
                raise
            return []  # One library's wrappers around the other's state, which only run as we run them.
        if key:
            cache.store(key, kept)
        return kept

    def _verdict_key(self, adapted: _Adapted, way: Sequence[str]) -> str | None:
        """Comparing a robot takes long. Its programs tell all, where nothing but the libraries' code was taken out."""
        if not _is_brax(adapted.env) or adapted.stack.has_guess or adapted.stack.has_own_wrapper:
            return None
        names = [x.name for found in kernel_use.programs(Read(adapted.env, Reading())).values() for x in found]
        layers = unwrapping.described(self.source)
        return f"compared {names} {way} {layers} {metadata.version('brax')}" if names else None

    def _adapted(self, way: Sequence[str], options: Options, randomizes: bool = True) -> _Adapted:
        stack = Unwrapped(self.source, way, options.max_steps, repeats=not options.action_repeat)
        if _is_batched(stack.source, self.params):
            raise InputError(
                f"{type(self.source).__name__}, or a wrapper inside it, steps many environments at once. Return a "
                "single one, without the wrappers that batch or normalise it: training does both."
            )
        if _takes_a_key(stack.source):
            adapted = self._gymnax(way, options)
        elif all(hasattr(stack.source, name) for name in ("reset", "step", "action_size")):
            adapted = self._brax(stack, options, randomizes)
        else:
            raise InputError(f"{type(self.source).__name__} is no environment. {_APIS}")
        env, source = adapted.env, adapted.stack.source
        env.critic_only = getattr(source, "critic_only", Env.critic_only)
        env.critic_only = env.critic_only if options.critic_only is None else options.critic_only
        env.task, env.metric_units = getattr(source, "task", None), getattr(source, "metric_units", {})
        with_runtime(env, kernel=options.kernel)
        return adapted

    def _gymnax(self, way: Sequence[str], options: Options) -> _Adapted:
        from gymnax.environments.environment import EnvParams

        from purejaxgdpo.envs.adapters.gymnax_adapter import GymnaxEnv

        source, stack = self.source, Unwrapped(self.source, way, options.max_steps)
        if stack.randomizer:
            raise InputError(
                "A randomising wrapper can't be kept inside a gymnax environment. Return the Brax one itself."
            )
        params = getattr(stack.source, "default_params", None) if self.params is None else self.params
        in_params = episode_length.of_params(params)
        if type(params) is EnvParams and in_params == 1 and not GymnaxEnv.is_plain(stack.source):
            in_params = None  # gymnax's placeholder, which a `step` of one's own need not obey.
        declared = _limit(source, in_params, stack.declared) or _limit(source, episode_length.of_source(stack.source))
        params, limit = episode_length.replaced(params, options.max_steps), options.max_steps or declared
        for five_values in (False, True):  # gymnax 0.0.9 gave five, and a wrapper may still unpack so many.
            stack = Unwrapped(source, way, options.max_steps, five_values=five_values)
            try:
                env = GymnaxEnv(stack.source, params, limit or DEFAULT_LIMIT, as_is=options.as_is)
                break
            except ValueError as error:
                if five_values or "too many values to unpack" not in str(error):
                    raise
        return _Adapted(env, stack, declared)

    def _brax(self, stack: Unwrapped, options: Options, randomizes: bool) -> _Adapted:
        from purejaxgdpo.envs.adapters.brax_adapter import BraxEnv

        declared = _limit(stack.public, stack.declared) or _limit(stack.public, episode_length.of_source(stack.source))
        held = stack.repeat or 1
        limit = -(-options.max_steps // held) if options.max_steps else declared or DEFAULT_LIMIT
        of_stack = stack.randomizer if randomizes and not options.as_is else None
        env = BraxEnv(
            stack.source, limit, None, randomization.randomizer(options.randomize, self.own_randomizer) or of_stack
        )
        env.held = held
        return _Adapted(env, stack, declared)


def own_repeat(source: Any, options: Options, of_wrapper: int | None = None) -> int | None:
    """The action repeat that the source asks for, unless the user's goes over it."""
    of_config = None if options.as_is else getattr(episode_length.config_of(source), "action_repeat", None)
    return None if options.action_repeat else coerce(Count | None, of_wrapper or of_config, "Its action_repeat")


def _declared_endings(*sources: Any) -> str | None:
    return next((x.endings for x in sources if isinstance(getattr(x, "endings", None), str)), None)


def _is_brax(adapter: Env) -> bool:
    return hasattr(adapter, "jitted_reset")


def _takes_a_key(source: Any) -> bool:
    if not callable(getattr(source, "step", None)) or not hasattr(source, "action_space"):
        return False
    parameters = inspect.signature(source.step).parameters.values()
    return sum(x.default is x.empty for x in parameters) >= 3 or any(x.kind is x.VAR_POSITIONAL for x in parameters)


def _is_batched(source: Any, params: Any) -> bool:
    """Whether `reset` takes several keys, and gives an observation for each."""

    def observation(keys: jax.Array) -> Any:
        return source.reset(keys, params)[0] if _takes_a_key(source) else source.reset(keys).obs

    def gives_rows(count: int) -> bool:
        return jax.tree.leaves(jax.eval_shape(observation, np.zeros((count, 2), np.uint32)))[0].shape[:1] == (count,)

    try:
        return gives_rows(3) and gives_rows(5)
    except Exception:  # As a single environment does.
        return False


def _limit(source: Any, *limits: Any) -> int | None:
    given = [coerce(StepLimit, x, f"The step limit of {type(source).__name__}") for x in limits if x is not None]
    return min(given, default=None)
