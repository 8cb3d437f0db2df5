"""Brax environments under our protocol, without Brax's training wrappers."""

import contextlib
import functools
import io
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
from jax import Array
from jax.interpreters import partial_eval

from purejaxgdpo.core import jax_helpers
from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.core.spaces import Box
from purejaxgdpo.envs import endings, robots, task_terms
from purejaxgdpo.envs.adapters import brax_tasks, logs, robot_metrics
from purejaxgdpo.envs.backends import physics, warp
from purejaxgdpo.envs.options import DEFAULT_LIMIT, Maker, Options, defaults_of
from purejaxgdpo.envs.protocol import Env, Observation, Step, run_with, runtime, traced_step
from purejaxgdpo.envs.sim2real import pushes, randomization

with contextlib.redirect_stdout(io.StringIO()):  # MJX prints a line about each optional backend that it lacks.
    import brax.envs
    import brax.fluid

_LAST_ACTION = "last_action_measured"  # Its ending tells `resume` that a checkpoint may lack it.
# Brax's and Playground's training keeps all of `info` between episodes, and these count on that.
_OUTLIVES_AN_EPISODE = re.compile(r"info/([^/]*curriculum|AutoResetWrapper_preserve_info)")

jax_helpers.allow_old_clip(brax.fluid)  # Swimmer needs its forces.


class BraxEnv(Env):
    """Its terms come from `terms`. Without those, it only offers what the source logs, for `reading.Read`."""

    can_ask_again = tells_falls_apart = gives_final_observation = declares_terms = False  # See `GymnaxEnv`.
    only_metrics: Collection[str] = ()
    held = 1  # For how many steps the source's own wrappers hold an action.
    summed: Collection[str] = ()  # The logs that are terms though they have no prefix, and so add up over those.

    def __init__(
        self,
        source: Any,
        max_steps: int,
        terms: Mapping[str, brax_tasks.Term] | None = None,
        randomizer: randomization.Randomizer | None = None,
        measure: robot_metrics.Measure | None = None,
    ) -> None:
        self.source, self.max_steps, self.readers = source, max_steps, terms
        self.randomizer, self.measure = randomizer, measure
        self.metric_units = robot_metrics.UNITS if measure else {}
        self.action_space = Box(-1.0, 1.0, (source.action_size,))  # Brax's convention: its tasks rescale it themselves.
        run_with(self, on_warp=warp.take_over(source))
        self._bind_physics()
        traced: Any = None if terms else traced_step(self)
        self.reward_weights = dict.fromkeys(terms or traced.rewards, 1.0)
        if traced and warp.is_in(traced.state):  # Its model is none of its attributes.
            run_with(self, on_warp=True)
            self._bind_physics()
        names = jax_helpers.named_leaves(traced.state) if traced else ()
        run_with(self, kept=tuple(filter(_OUTLIVES_AN_EPISODE.match, names)))

    @property
    def params(self) -> PyTree:
        return randomization.model_of(self.source)

    def sum_over_held_steps(self, names: Collection[str]) -> None:
        """A step that is traced again costs seconds, so only where it changes something."""
        if self.held > 1 and set(names) - set(self.terms):
            self.summed = names
            self._bind_physics()

    def _bind_physics(self) -> None:
        # Jitted so that the physics is traced once per program, and `step` can't change its argument's dicts.
        self.jitted_reset, self._step = jax.jit(self.reset_source), jax.jit(self._step_source)
        functions = self._begin, self._advance
        self._physics = physics.Physics(self, *(warp.packing(*functions) if runtime(self).on_warp else functions))

    def pushed(self, state: PyTree, velocity: Array) -> PyTree:
        name = "data" if hasattr(state, "data") else "pipeline_state"
        model = robots.mujoco_model(self.source)
        if model is None or not any(hasattr(getattr(state, name, None), speeds) for speeds in ("qvel", "qd")):
            raise InputError("push needs a MuJoCo model, and its physics in `state.data` or `state.pipeline_state`.")
        return state.replace(**{name: pushes.of_robot(model, getattr(state, name), velocity)})

    def reset(self, key: Array) -> tuple[PyTree, Observation]:
        return self._physics.reset(key)

    def step(self, key: Array, state: PyTree, action: Array) -> Step:
        step = self._physics.step(key, state, action)
        names = self.readers or step.rewards  # A kernel's dicts come back sorted.
        return step._replace(rewards={name: step.rewards[name] for name in names})

    def _begin(self, key: Array) -> tuple[PyTree, Observation]:
        state = self.jitted_reset(key)
        if self.measure:
            state = state.replace(info={**state.info, _LAST_ACTION: jnp.zeros(self.action_space.size, jnp.float32)})
        return state, state.obs

    def _advance(self, key: Array, state: PyTree, action: Array) -> Step:
        if logs.TALLY in state.info:
            state = state.replace(info={**state.info, logs.TALLY: jax.tree.map(jnp.zeros_like, state.info[logs.TALLY])})
        after = self._step(state, action)
        self.declares_terms = isinstance(after.reward, Mapping)
        reward, terms, metrics = logs.split(after.reward, logs.measured_in(after.info) | after.metrics, after.info)
        earlier = after.info.get(logs.TALLY, {}).get("earlier", {})
        terms = {name: x + earlier[name] if name in earlier else x for name, x in terms.items()}
        metrics |= {name: metrics[name] + earlier[name] for name in metrics.keys() & earlier.keys() & set(self.summed)}
        terminated, truncated = logs.endings(after.done, after.info)
        if self.readers:
            terms = {name: read(after) for name, read in self.readers.items()}
            metrics = {name: x for name, x in metrics.items() if name not in ("forward_reward", *logs.DOUBTFUL_MARKS)}
        if self.measure:
            rate = robot_metrics.action_rate(action, state.info[_LAST_ACTION], self.source.dt)
            measured = self.measure(self.source, state, after, action) | {"action_rate": rate}
            terms |= {
                f"reward/{name}": metrics[name] for name in measured if name in metrics
            }  # Some logs are named so.
            metrics |= measured
            after = after.replace(info={**after.info, _LAST_ACTION: action})
        self.gives_final_observation = (final := logs.final_observation(after.info)) is not None
        observation = logs.last_seen(terminated | truncated, after.obs, final)
        # A step may report more than a reset does, but the state must keep its form.
        carried = after.replace(
            reward=after.reward if _shapes(after.reward) == _shapes(state.reward) else state.reward,
            metrics={name: after.metrics.get(name, old) for name, old in state.metrics.items()},
            info={name: after.info.get(name, old) for name, old in state.info.items()},
        )
        return Step(carried, observation, terms, terminated, truncated, reward, metrics)

    def check_effect(
        self, change: Callable[[Any, Any], Any], values: Mapping[str, Any], option: str, each: bool
    ) -> None:
        """Refuse unless the physics of `change(source, values)` reads `each` of the values, or else any."""

        def physics_after(values: Any, state: PyTree, action: Array) -> Any:
            after = change(self.source, values).step(state, action)
            own = getattr(after, "data", getattr(after, "pipeline_state", None))
            return (after.obs, after.reward) if own is None else own

        key = jax.eval_shape(jax.random.key, 0)
        given = jax.eval_shape(lambda key: (self.reset(key)[0], self.action_space.random(key)), key)
        traced = jax.make_jaxpr(physics_after)(values, *given)
        is_read = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))[1]
        unread = [name for name, read in zip(sorted(values), is_read, strict=False) if not read]
        if unread and (each or len(unread) == len(values)):
            raise InputError(
                f"{option} would have no effect: the physics of a step doesn't read the model's "
                f"{' or '.join(unread) if each else 'changed arrays'}. Either nothing depends on that, or the step "
                "holds a model from when it was built, and must read it from its attribute instead."
            )

    def check_randomizer(self, each: bool) -> None:
        if self.randomizer and not runtime(self).on_warp:
            drawn = jax.eval_shape(
                functools.partial(self.randomizer.draw, self.source), jax.eval_shape(jax.random.key, 0)
            )
            self.check_effect(self.randomizer.apply, drawn, "randomize", each)

    def reset_source(self, key: Array) -> Any:
        if self.randomizer:
            key, model_key = jax.random.split(key)
            drawn = self.randomizer.draw(self.source, model_key)
            state = self.randomizer.apply(self.source, drawn).reset(jax.random.key_data(key))
            state = state.replace(info={**state.info, "randomization": drawn})
        else:
            state = self.source.reset(jax.random.key_data(key))
        # People write a first reward or metric as 0.
        floats = {name: getattr(state, name) for name in ("reward", "done", "metrics")}
        return state.replace(**jax.tree.map(lambda x: float(x) if type(x) is int else x, floats))

    def _step_source(self, state: PyTree, action: Array) -> Any:
        if not self.randomizer:
            return self.source.step(state, action)
        drawn = state.info["randomization"]
        after = self.randomizer.apply(self.source, drawn).step(state, action)
        return after.replace(info={**after.info, "randomization": drawn})


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.shape, tree)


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


def maker(name: str, start_height: float | None = None) -> Maker:
    """Options go to the task's constructor. With a `start_height` for its torso, that is one more option."""
    task, backends = brax.envs._envs[name], brax_tasks.backends(name)

    def build(options: Options) -> BraxEnv:
        backend = match(options.own.get("backend", backends[0]), backends, f"backend for {name}:")
        own = {**options.own, "backend": backend}
        height = own.pop("start_height", start_height)
        with quiet_loading():
            source = task(**own)
        if height is not None:
            source.sys = source.sys.replace(init_q=source.sys.init_q.at[2].set(height))
        limit, randomizer = options.max_steps or DEFAULT_LIMIT, randomization.randomizer(options.randomize)
        measure = robot_metrics.of_brax(brax_tasks.ARM_TIPS.get(name))
        env = BraxEnv(source, limit, brax_tasks.TERMS[name], randomizer, measure)
        env.task = task_terms.AS_WRITTEN  # It is the benchmark's score.
        env.endings = endings.FALLS
        env.metric_units = {**env.metric_units, "tracking_error": "m" if name in brax_tasks.ARM_TIPS else "m/s"}
        return env

    ours = {} if start_height is None else {"start_height": start_height}
    return Maker({**defaults_of(task), "n_frames": 1, **ours}, build)
