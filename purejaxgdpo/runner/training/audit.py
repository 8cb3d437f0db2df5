"""Reading a user's traced `update` for two mistakes that would otherwise go unnoticed: a wrong count of steps, and
devices that drift apart."""

import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from purejaxgdpo.core import devices, jax_versions, training
from purejaxgdpo.core.jax_helpers import is_key
from purejaxgdpo.envs.protocol import Env, Step
from purejaxgdpo.envs.wrappers import Wrapper
from purejaxgdpo.runner.experiment.algorithm_files import Algorithm
from purejaxgdpo.runner.experiment.plan import Run
from purejaxgdpo.runner.storage import flat_state
from purejaxgdpo.runner.training import program

_AGREEING = ("psum", "pmax", "pmin", "all_gather")
_DIFFERING = ("axis_index", "ppermute", "all_to_all", "reduce_scatter")


@jax.jit
def _one_environment_step(key: Array, action: Array) -> Array:
    """Marks a step in the trace. Under vmap, its result has an entry for each environment."""
    return jnp.sum(jax.random.key_data(key) if is_key(key) else key) + jnp.sum(action)


class _Marked(Wrapper):
    def __init__(self, inner: Env) -> None:
        super().__init__(inner)
        self._wants_kernel = False  # A kernel would hide the mark.
        self._curriculum = inner._curriculum

    def step(self, key: Array, state: Any, action: Array) -> Step:
        _one_environment_step(key, action)
        return self.inner.step(key, state, action)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def flatten(self, observation: Any) -> Array:
        return self.inner.flatten(observation)


def check_steps(algorithm: Algorithm, run: Run, template: Any) -> None:
    """The budget and `env_steps` follow from Config's fields, so `update` must take as many steps as they say."""
    taken = _steps(_trace(algorithm, run._replace(env=_Marked(run.env)), template, 1)[0])
    if math.isnan(taken) or taken in (0, run.steps_per_update):
        return
    problem = f"update() takes {taken:,.0f} environment steps, but is counted as {run.steps_per_update:,}"
    if run.fields.rollout_steps is None and taken % run.steps_per_update:
        raise algorithm.refusal(
            f"{problem}: num_envs × the step limit, since Config has no field rollout_steps. Give that name to the "
            "steps that each environment takes in an update."
        )
    warnings.warn(f"{algorithm.source.path}: {problem}, so total_steps and env_steps are off too.", stacklevel=2)


def split_problem(algorithm: Algorithm, run: Run, whole: Any, split: int) -> str | None:
    """Why the run can't be split: an array that every device holds in full would come to differ between them."""
    with program.tracing(algorithm, run.config, "init"):
        init = functools.partial(algorithm.file.init, run.config, run.env)
        _, part = jax.make_jaxpr(init, axis_env=[(devices.AXIS, split)], return_shape=True)(jax.random.key(0))
    forms = [flat_state.forms(jax.eval_shape(flat_state.flatten, state)) for state in (whole, part)]
    sharded = {name for name in forms[0] if forms[0][name] != forms[1].get(name)}
    update, names = _trace(algorithm, run, part, split)
    differing = _differing(update, [name in sharded for name in sorted(forms[1])])
    drifting = [name for name, differs in zip(names, differing, strict=True) if differs and name not in sharded]
    if not drifting:
        return None
    return (
        f"{algorithm.source.path} would let {drifting[0]} drift apart between the devices of a split run. Pass "
        "gradients through devices.mean, and take statistics with moments.mean and moments.measure"
    )


def _trace(algorithm: Algorithm, run: Run, template: Any, split: int) -> tuple[core.Jaxpr, list[str]]:
    """From the state's arrays to the next ones, both in the order of their names."""

    def update(arrays: flat_state.Arrays) -> flat_state.Arrays:
        config, key = jax.tree.map(jnp.asarray, run.config), training.update_key(jax.random.key(0), 0)
        result = algorithm.file.update(config, run.env, flat_state.unflatten(template, arrays), key, jnp.int32(0))
        return flat_state.flatten(program.checked_update(algorithm, arrays, result)[0])

    with program.tracing(algorithm, run.config, "update"):
        shapes = jax.eval_shape(flat_state.flatten, template)
        return jax.make_jaxpr(update, axis_env=[(devices.AXIS, split)])(shapes).jaxpr, sorted(shapes)


def _inner(equation: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    return core.jaxprs_in_params(equation.params)


def _steps(jaxpr: core.Jaxpr) -> float:
    """NaN if the data decides it."""
    total = 0.0
    for equation in jaxpr.eqns:
        if equation.params.get("name") == "_one_environment_step":
            total += equation.outvars[0].aval.size  # type: ignore[attr-defined]
        elif any(counts := [_steps(inner) for inner in _inner(equation)]):
            is_fixed = equation.primitive.name != "while" and len(set(counts)) == 1
            total += counts[0] * equation.params.get("length", 1) if is_fixed else math.nan
    return total


def _differing(jaxpr: core.Jaxpr, inputs: Sequence[bool]) -> list[bool]:
    """Which outputs may differ between devices, given which inputs do."""
    differs = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[bool]:
        return [isinstance(atom, core.Var) and differs.get(atom, False) for atom in atoms]

    for equation in jaxpr.eqns:
        differs.update(zip(equation.outvars, _through(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def _through(equation: core.JaxprEqn, inputs: list[bool]) -> list[bool]:
    name, params, outputs = equation.primitive.name, equation.params, len(equation.outvars)
    inner = list(_inner(equation))
    if name in _AGREEING + _DIFFERING and devices.AXIS in jax.tree.leaves(
        [params.get("axes"), params.get("axis_name")]
    ):
        return [name in _DIFFERING] * outputs
    if name == "cond":
        return [inputs[0] or any(each) for each in zip(*(_differing(x, inputs[1:]) for x in inner), strict=True)]
    if name == "while":
        own = inputs[params["cond_nconsts"] :]
        carry = _loop(params["body_jaxpr"].jaxpr, own, params["body_nconsts"], outputs)
        (stop,) = _differing(params["cond_jaxpr"].jaxpr, inputs[: params["cond_nconsts"]] + carry)
        return [stop or differs for differs in carry]
    if name == "scan":
        return _loop(inner[0], inputs, *jax_versions.scan_counts(params))
    if (
        len(inner) == 1
        and (len(inner[0].invars), len(inner[0].outvars)) == (len(inputs), outputs)
        and "scatter" not in name
    ):
        return _differing(inner[0], inputs)
    return inputs if name == "optimization_barrier" else [any(inputs)] * outputs


def _loop(body: core.Jaxpr, inputs: list[bool], constants: int, carried: int) -> list[bool]:
    while True:
        outputs, before = _differing(body, inputs), inputs[constants : constants + carried]
        after = [old or new for old, new in zip(before, outputs, strict=False)]
        if after == before:
            return after + outputs[carried:]
        inputs = inputs[:constants] + after + inputs[constants + carried :]
