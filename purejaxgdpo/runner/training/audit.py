"""Checking a user's algorithm for mistakes that would otherwise go unnoticed: a wrong count of steps, devices that
drift apart, and a mirror that is lost."""

import functools
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from purejaxgdpo.core import devices, training
from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.jax_helpers import is_key
from purejaxgdpo.core.spaces import Box
from purejaxgdpo.envs.protocol import Env, Step, run_with, runtime
from purejaxgdpo.envs.wrappers import Wrapper
from purejaxgdpo.runner.experiment.algorithm_files import Algorithm
from purejaxgdpo.runner.experiment.plan import Run
from purejaxgdpo.runner.storage import flat_state
from purejaxgdpo.runner.training import program


@jax.jit
def _one_environment_step(key: Array, action: Array) -> Array:
    """Marks a step in the trace. Under vmap, its result has an entry for each environment."""
    return jnp.sum(jax.random.key_data(key) if is_key(key) else key) + jnp.sum(action)


class _Marked(Wrapper):
    def __init__(self, inner: Env) -> None:
        super().__init__(inner)
        run_with(self, kernel=False, curriculum=runtime(inner).curriculum)  # A kernel would hide the mark.

    def step(self, key: Array, state: PyTree, action: Array) -> Step:
        _one_environment_step(key, action)
        return self.inner.step(key, state, action)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def flatten(self, observation: Any) -> Array:
        return self.inner.flatten(observation)


def check_steps(algorithm: Algorithm, run: Run, template: PyTree) -> None:
    """The budget and `env_steps` follow from Config's fields, so `update` must take as many steps as they say."""
    update = _flat_update(algorithm, run._replace(env=_Marked(run.env)), template)
    with program.tracing(algorithm, run.config, "update"):
        shapes = jax.eval_shape(flat_state.flatten, template)
        taken = _steps(jax.make_jaxpr(update, axis_env=[(devices.AXIS, 1)])(shapes).jaxpr)
    if math.isnan(taken) or taken in (0, run.steps_per_update):
        return
    problem = f"update() takes {taken:,.0f} environment steps, but is counted as {run.steps_per_update:,}"
    if run.fields.rollout_steps is None and taken % run.steps_per_update:
        raise algorithm.refusal(
            f"{problem}: num_envs × the step limit, since Config has no field rollout_steps. Give that name to the "
            "steps that each environment takes in an update."
        )
    warnings.warn(f"{algorithm.source.path}: {problem}, so total_steps and env_steps are off too.", stacklevel=2)


def split_problem(algorithm: Algorithm, run: Run, whole: PyTree, split: int) -> str | None:
    """Why the run can't be split: an array that every device holds in full would come to differ between them."""
    with program.tracing(algorithm, run.config, "init"):
        init = functools.partial(algorithm.file.init, run.config, run.env)
        _, part = jax.make_jaxpr(init, axis_env=[(devices.AXIS, split)], return_shape=True)(jax.random.key(0))
    forms = [flat_state.forms(jax.eval_shape(flat_state.flatten, state)) for state in (whole, part)]
    sharded = {name for name in forms[0] if forms[0][name] != forms[1].get(name)}
    shapes, update = jax.eval_shape(flat_state.flatten, part), _flat_update(algorithm, run, part)
    axes = {name: 0 if name in sharded else None for name in shapes}
    given = {
        name: jax.ShapeDtypeStruct((*[split] * (name in sharded), *x.shape), x.dtype) for name, x in shapes.items()
    }
    drifting: list[str] = []

    @jax.custom_batching.custom_vmap
    def note(arrays: flat_state.Arrays) -> None:
        """Under a vmap over the devices, an array has their axis exactly if it may differ between them."""

    @note.def_vmap
    def note_batched(size: int, batched: Any, arrays: flat_state.Arrays) -> tuple[None, None]:
        drifting.extend(name for name in sorted(shapes) if batched[0][name] and name not in sharded)
        return None, None

    with program.tracing(algorithm, run.config, "update"):
        jax.eval_shape(jax.vmap(lambda x: note(update(x)), (axes,), axis_name=devices.AXIS, axis_size=split), given)
    if not drifting:
        return None
    return (
        f"{algorithm.source.path} would let {drifting[0]} drift apart between the devices of a split run. Pass "
        "gradients through devices.mean, and take statistics with moments.mean and moments.measure"
    )


def check_mirror(algorithm: Algorithm, run: Run, policy: Any, stats: Any) -> None:
    """Whether a trained `policy` commutes with the mirror, on observations that are spread like those of training."""
    symmetry, space = run.env.policy_mirror, run.env.action_space
    assert symmetry is not None
    noise = jax.random.normal(jax.random.key(0), (16, run.env.observation_size))
    lopsided = np.asarray(jnp.mean((noise - symmetry.observation(noise))[:, : run.env.actor_inputs] ** 2, axis=1)) > 1
    noise = noise[lopsided] if lopsided.any() else noise  # Near a symmetric state, a greedy action breaks the tie.
    seen = noise if stats is None else stats.mean + stats.std * noise
    act = jax.jit(jax.vmap(lambda observation: policy.act(policy.memory, observation, None)[1]))
    with jax.default_matmul_precision("highest"):
        ours, mirrored = act(seen), act(symmetry.observation(seen))
    if isinstance(space, Box):
        ours, mirrored = (((x - space.center) / space.radius).reshape(len(seen), -1) for x in (ours, mirrored))
    else:
        ours, mirrored = (jax.nn.one_hot(x, space.size) for x in (ours, mirrored))
    if jnp.abs(symmetry.action(ours) - mirrored).max() > 1e-4:
        warnings.warn(
            f"The policy of {algorithm.source.path} is not symmetric. For that, build its actor from networks.Actor "
            "and networks.stem, and give env.policy_mirror to moments.observe. Or set the option mirror = false.",
            stacklevel=2,
        )


def _flat_update(algorithm: Algorithm, run: Run, template: PyTree) -> Any:
    def update(arrays: flat_state.Arrays) -> flat_state.Arrays:
        config, key = jax.tree.map(jnp.asarray, run.config), training.update_key(jax.random.key(0), 0)
        result = algorithm.file.update(config, run.env, flat_state.unflatten(template, arrays), key, jnp.int32(0))
        return flat_state.flatten(program.checked_update(algorithm, arrays, result)[0])

    return update


def _steps(jaxpr: core.Jaxpr) -> float:
    """NaN if the data decides it."""
    total = 0.0
    for equation in jaxpr.eqns:
        if equation.params.get("name") == "_one_environment_step":
            total += equation.outvars[0].aval.size  # type: ignore[attr-defined]
        elif any(counts := [_steps(inner) for inner in core.jaxprs_in_params(equation.params)]):
            is_fixed = equation.primitive.name != "while" and len(set(counts)) == 1
            total += counts[0] * equation.params.get("length", 1) if is_fixed else math.nan
    return total
