"""A function of one environment, traced once, that is called through its kernel if it can have one."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.jax_helpers import equations, is_key
from purejaxgdpo.kernels import build
from purejaxgdpo.kernels.fingerprint import digest, fingerprint
from purejaxgdpo.kernels.graph import Unsupported
from purejaxgdpo.kernels.kernel import Kernel
from purejaxgdpo.kernels.primitive import kernel_call
from purejaxgdpo.kernels.stages import Chain


def plain_arrays(tree: PyTree) -> list[Array]:
    """The leaves, with each random key as its bits."""
    leaves = (x if hasattr(x, "dtype") else jnp.asarray(x) for x in jax.tree.leaves(tree))
    return [jax.random.key_data(x) if is_key(x) else x for x in leaves]


def shapes_of(tree: PyTree) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype), tree)


def _rebuilt(shapes: PyTree, arrays: Sequence[Array]) -> Any:
    def typed(like: Any, array: Array) -> Array:
        return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array

    return jax.tree.map(typed, shapes, jax.tree.unflatten(jax.tree.structure(shapes), arrays))


def _varying_alike(arrays: Sequence[Array]) -> list[Array]:
    axes = [jax.typeof(x).mat.varying for x in arrays]
    missing = (tuple(frozenset().union(*axes) - own) for own in axes)
    return [jax.lax.pcast(x, more, to="varying") if more else x for x, more in zip(arrays, missing, strict=True)]


class Program:
    """`function`, traced for arguments of these `shapes`. Its kernel is built when it is first needed."""

    def __init__(
        self,
        function: Callable[..., Any],
        shapes: Any,
        label: str,
        examples: build.Examples,
        notices: set[str],
        runs_rarely: bool = False,
    ) -> None:
        """`notices` holds those that have been given, so that each is given once."""
        self.label, self.examples, self.notices, self.runs_rarely = label, examples, notices, runs_rarely
        self._builds: dict[str, build.Build] = {}

        def flat(*arrays: Array) -> list[Array]:
            self.result_shapes = shapes_of(result := function(*_rebuilt(shapes, arrays)))
            return plain_arrays(result)

        self.function = flat
        self.jaxpr = jax.make_jaxpr(flat)(*jax.eval_shape(plain_arrays, shapes))

    def __call__(self, *arguments: PyTree, required: bool = False) -> Any:
        """With `required`, it is an error to have no kernel."""
        if self._is_wrapper:
            return self._in_jax(arguments)
        if self.jaxpr.effects or any(isinstance(x, jax.core.Tracer) for x in self.jaxpr.consts):
            cause = "has a callback or a print" if self.jaxpr.effects else "reads a traced value from outside its state"
            self._fall_back(f"it {cause}", required)
            return self._in_jax(arguments)
        given, wanted = (tuple(range(len(avals))) for avals in (self.jaxpr.in_avals, self.jaxpr.out_avals))
        params = {"program": self, "required": required, "given": given, "wanted": wanted, "axes": 0}
        return _rebuilt(self.result_shapes, kernel_call.bind(*_varying_alike(self._typed(arguments)), **params))

    @functools.cached_property
    def _is_wrapper(self) -> bool:
        """Whether it calls physics that has a program of its own."""
        return any(programs_in(self.jaxpr.jaxpr))

    def _in_jax(self, arguments: Any) -> Any:
        return _rebuilt(self.result_shapes, core.jaxpr_as_fun(self.jaxpr)(*self._typed(arguments)))

    @functools.cached_property
    def name(self) -> str:
        return digest(fingerprint(self.jaxpr), build.choices())

    def start_building(self) -> build.Build:
        if (choices := build.choices()) not in self._builds:
            paths = [path for path, _ in jax.tree.leaves_with_path(self.result_shapes)]
            names = [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]
            with jax.core.eval_context():
                self._builds[choices] = build.Build(self.jaxpr, names, self.label, self.runs_rarely)
        return self._builds[choices]

    def kernel(self, required: bool = False) -> Kernel | Chain | None:
        try:
            with jax.core.eval_context():
                return self.start_building().kernel(self.examples)
        except Unsupported as cause:
            self._fall_back(str(cause), required)
            return None

    def _typed(self, arguments: Any) -> list[Array]:
        return [
            jnp.asarray(x, aval.dtype) for x, aval in zip(plain_arrays(arguments), self.jaxpr.in_avals, strict=True)
        ]

    def _fall_back(self, cause: str, required: bool) -> None:
        if required:
            raise InputError(f"kernel = true, but {self.label} can't be a kernel: {cause}.")
        if (notice := f"{self.label} runs on JAX, which is slower than a kernel: {cause}.") not in self.notices:
            self.notices.add(notice)
            warnings.warn(notice, stacklevel=2)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and (self.name, self.label) == (other.name, other.label)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.label


def programs_in(jaxpr: core.Jaxpr) -> Iterator[Program]:
    return (equation.params["program"] for equation in equations(jaxpr) if equation.primitive is kernel_call)
