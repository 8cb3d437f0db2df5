"""Brax environments under our protocol, without Brax's training wrappers."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import mujoco
from jax import Array

from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.core.spaces import Box
from purejaxgdpo.envs import brax_tasks
from purejaxgdpo.envs import options as env_options
from purejaxgdpo.envs.protocol import Env, Observation, Step

with contextlib.redirect_stdout(io.StringIO()):  # MJX prints a line about each optional backend that it lacks.
    import brax.envs
    from brax.envs.wrappers import training

DEFAULT_LIMIT = 1000


class BraxEnv(Env):
    """Its terms come from `terms`, or else from the metrics called reward/NAME or reward_NAME."""

    def __init__(self, source: Any, max_steps: int, terms: Mapping[str, brax_tasks.Term] | None = None) -> None:
        self.source, self.max_steps, self.readers = source, max_steps, terms
        self.action_space = Box(
            -1.0, 1.0, (source.action_size,)
        )  # Brax's convention; its tasks rescale for themselves.
        # Jitted so that the physics is traced once per program, and `step` can't change its argument's dicts.
        self._reset, self._step = jax.jit(source.reset), jax.jit(source.step)
        self.reward_weights = dict.fromkeys(terms or env_options.term_names(self), 1.0)

    def reset(self, key: Array) -> tuple[Any, Observation]:
        state = self._reset(jax.random.key_data(key))
        return state, state.obs

    def step(self, key: Array, state: Any, action: Array) -> Step:
        return self.outcome(state, self._step(state, action))

    def outcome(self, before: Any, after: Any) -> Step:
        terms = {name: read(after) for name, read in self.readers.items()} if self.readers else _metric_terms(after)
        carried = after.replace(metrics={name: after.metrics.get(name, old) for name, old in before.metrics.items()})
        return Step(carried, after.obs, terms, after.done > 0, native_reward=after.reward)


def _metric_terms(state: Any) -> dict[str, Array]:
    named = [name for name in state.metrics if name.startswith(("reward/", "reward_"))]
    terms = {name[len("reward/") :]: state.metrics[name] for name in named}
    if len(terms) < len(named):
        raise InputError(f"A term is reported twice, as reward/NAME and as reward_NAME, among: {', '.join(named)}.")
    return terms or {"reward": state.reward}


@contextlib.contextmanager
def quiet_loading() -> Iterator[None]:
    """Keep Brax's maintenance notice off the screen, and MUJOCO_LOG.TXT out of the working folder."""
    previous = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Brax System")
            yield
    finally:
        mujoco.set_mju_user_warning(previous)


def make(name: str, options: Mapping[str, Any], max_steps: int | None) -> BraxEnv:
    """Options go to the task's constructor."""
    task = brax.envs._envs[name]
    options = env_options.matched(options, {**env_options.defaults_of(task), "n_frames": 1})
    backends = brax_tasks.backends(name)
    options["backend"] = match(options.get("backend", backends[0]), backends, f"backend for {name}:")
    with quiet_loading():
        return BraxEnv(task(**options), max_steps or DEFAULT_LIMIT, brax_tasks.TERMS[name])


def adapt(source: Any, max_steps: int | None) -> tuple[BraxEnv, int]:
    """A user's environment and its action repeat. What `brax.envs.create` put around it is taken off and obeyed."""
    limit = getattr(source, "episode_length", None) or getattr(getattr(source, "_config", None), "episode_length", None)
    repeat = 1
    wrappers = (training.AutoResetWrapper, training.VmapWrapper, training.EpisodeWrapper)
    while isinstance(source, wrappers):
        repeat, source = vars(source).get("action_repeat", repeat), source.env
    inner = source
    while isinstance(inner, brax.envs.Wrapper):
        inner = inner.env
        if isinstance(inner, wrappers):
            raise InputError(
                f"The environment holds Brax's {type(inner).__name__}, which hides resets and time limits. "
                "Build it with brax.envs.get_environment instead of brax.envs.create."
            )
    return BraxEnv(source, max_steps or limit or DEFAULT_LIMIT), repeat
