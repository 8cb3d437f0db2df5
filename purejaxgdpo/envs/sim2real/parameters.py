"""An environment with other parameters. Traced ones are arguments of its kernels, so one compilation serves all."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.jax_helpers import is_key, named_leaves, path_name
from purejaxgdpo.core.settings import is_traced
from purejaxgdpo.envs import bodies, wrappers
from purejaxgdpo.envs.adapters import episode_length
from purejaxgdpo.envs.backends.physics import Physics
from purejaxgdpo.envs.probe import factors
from purejaxgdpo.envs.protocol import Env, Observation, Step, run_with, runtime
from purejaxgdpo.envs.sim2real import dials, randomization
from purejaxgdpo.envs.wrappers import Wrapper, innermost

Values = Mapping[str, ArrayLike]  # By name, such as params/gravity.
NONE: Values = {}


class Traced(Wrapper):
    """`inner`, with some of its numbers open. `build` gives it for any values of them, and `at` chooses those."""

    def __init__(self, inner: Env, build: Callable[[Values], Env], usual: Values) -> None:
        super().__init__(inner)
        if runtime(inner).on_warp:
            raise InputError('On MuJoCo Warp, the parameters of an environment can\'t be traced. Use impl = "jax".')
        self._runtime = runtime(inner)._replace(options=None)
        self.build = build
        self._physics = Physics(self, self._begin, self._advance, _as_arrays(usual))

    def at(self, values: Values) -> Env:
        chosen = copy.copy(self)
        usual = self._physics.usual[0]
        chosen._physics = self._physics.given({name: jnp.asarray(values[name], x.dtype) for name, x in usual.items()})
        return chosen

    def reset(self, key: Array) -> tuple[PyTree, Observation]:
        return self._physics.reset(key)

    def step(self, key: Array, state: PyTree, action: Array) -> Step:
        return self._physics.step(key, state, action)

    def _begin(self, key: Array, *dials_and_values: Values) -> tuple[PyTree, Observation]:
        *turned, values = dials_and_values
        env = self._built(values)
        return vars(env)["_physics"].reset(key, *turned) if turned else env.reset(key)

    def _advance(self, key: Array, state: PyTree, action: Array, values: Values) -> Step:
        return self._built(values).step(key, state, action)

    def _built(self, values: Values) -> Env:
        return wrappers.with_runtime(self.build(values), kernel=False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)


def _as_arrays(values: Values) -> dict[str, np.ndarray]:
    return {name: np.asarray(x, jax.dtypes.result_type(x)) for name, x in values.items()}


def replaced(env: Env, params: PyTree) -> Env:
    """`Env.with_params`."""
    env = env.inner if isinstance(env, Traced) else env
    if (before := _params_of(env)) is None:
        raise InputError(
            "with_params needs an environment with gymnax parameters, an MJX or Brax model, or an attribute `params`."
        )
    usual, given = named_leaves({"params": before}), named_leaves({"params": params})
    if type(params) is not type(before) or _shapes(given) != _shapes(usual):
        raise InputError(
            f"with_params needs a {type(before).__name__} with the entries and shapes of `env.params`, as from "
            "`env.params.replace(...)`. For a batch of them, call it inside `jax.vmap`."
        )
    open_ones = _of_traced(given, usual)
    concrete = _with_leaves(params, open_ones)
    if not dials.is_physics(innermost(env)) and episode_length.of_params(concrete) != episode_length.of_params(before):
        raise InputError("with_params keeps the step limit that `env.params` has. For another, give `make` max_steps.")

    with jax.core.eval_context():
        changed = factors.refitted(env, _rebuilt(env, concrete, {}))
        if not open_ones:
            return changed
        for_any_values = traced(changed, lambda values: with_floats(changed, values), open_ones)
    return for_any_values.at(given)


def traced(env: Env, build: Callable[[Values], Env], usual: Values) -> Traced:
    """With terms whose factors follow the values, as that of a cost follows its weight."""
    factors_at = factors.law(env, build, usual)
    return Traced(env, lambda values: factors.with_factors(build(values), factors_at(values)), usual)


def _of_traced(given: Values, usual: Values) -> dict[str, ArrayLike]:
    """The usual values of those that are traced."""
    return {name: np.asarray(usual[name], jnp.result_type(x)) for name, x in given.items() if is_traced(x)}


def _shapes(leaves: Values) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(x) for name, x in leaves.items()}


def _params_of(env: Env) -> PyTree:
    try:
        return getattr(innermost(env), "params", None)
    except InputError:  # It steps as Brax does, but has no model.
        return None


def _with_leaves(params: PyTree, values: Values) -> PyTree:
    return jax.tree.map_with_path(lambda path, x: values.get(path_name(path), x), {"params": params})["params"]


def floats(env: Env) -> dict[str, np.ndarray]:
    """Those among its parameters, and among the attributes of its source."""
    attributes = vars(randomization.unwrapped(bodies.source_of(env)))
    numbers = named_leaves({"params": _params_of(env)})
    numbers |= {f"attributes/{name}": x for name, x in attributes.items() if isinstance(x, float)}
    arrays = {name: x for name, x in numbers.items() if isinstance(x, float | np.ndarray | Array) and not is_key(x)}
    return {name: x for name, x in _as_arrays(arrays).items() if x.dtype.kind == "f"}


def with_floats(env: Env, values: Values) -> Env:
    """A copy in which these are replaced, by the names of `floats`."""
    attributes = {name.partition("/")[2]: x for name, x in values.items() if name.startswith("attributes/")}
    params = _with_leaves(_params_of(env), values) if len(attributes) < len(values) else None
    return _rebuilt(env, params, attributes)


def opened(env: Env, names: Collection[str]) -> Traced:
    """For the runs of a program, whose environments differ only in these floats."""
    usual = floats(env)
    return Traced(env, lambda values: with_floats(env, values), {name: usual[name] for name in names})


def _rebuilt(env: Env, params: PyTree, attributes: Values) -> Env:
    def change(layer: Any) -> None:
        run_with(layer, options=None)
        if isinstance(layer, Wrapper):
            return
        if params is not None and dials.is_physics(layer):
            layer.source = randomization.with_model(layer.source, params)
        elif params is not None:
            vars(layer)["params"] = params
        if attributes and hasattr(layer, "source"):
            layer.source = randomization.with_attributes(layer.source, attributes)
        else:
            vars(layer).update(attributes)

    return wrappers.copied(env, change)
