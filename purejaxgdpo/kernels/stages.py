"""Cutting a step in two, so that an edit of its rewards leaves the kernel of its physics as it was."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend import core
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval

from purejaxgdpo.kernels.kernel import PHYSICS_SIZE, Kernel, equation_count


class Stage(NamedTuple):
    """Values are numbered: first the whole function's inputs, and then each stage's results."""

    jaxpr: core.ClosedJaxpr
    takes: Sequence[int]
    output_names: Sequence[str]


class Chain(NamedTuple):
    """The kernels of a function's two stages, used as one."""

    physics: Kernel
    first: Stage
    rest: Kernel
    inputs: int

    def needs(self, wanted: Sequence[int]) -> set[int]:
        direct = {index for index in self.rest.needs(wanted) if index < self.inputs}
        return direct | {self.first.takes[index] for index in self.physics.needs(self._of_physics(wanted))}

    def __call__(self, rows: int, inputs: Mapping[int, Array], wanted: Mapping[int, Any], threads: int) -> list[Array]:
        given = {index: inputs[number] for index, number in enumerate(self.first.takes) if number in inputs}
        between = {index: self.first.jaxpr.out_avals[index] for index in self._of_physics(list(wanted))}
        results = zip(between, self.physics(rows, given, between, threads), strict=True)
        return self.rest(rows, {**inputs, **{self.inputs + index: x for index, x in results}}, wanted, threads)

    def _of_physics(self, wanted: Sequence[int]) -> list[int]:
        return sorted(index - self.inputs for index in self.rest.needs(wanted) if index >= self.inputs)


def split(closed: core.ClosedJaxpr, output_names: Sequence[str]) -> list[Stage]:
    """The last loop of substeps with all that leads up to it, and then the rest. With no such loop, one stage."""
    inputs = list(closed.jaxpr.invars)
    if opened := _opened(closed):
        equations, at, outputs, constants = opened
        between = [var for var in equations[at].outvars if not isinstance(var, core.DropVar)]
        leading, read = _leading_to(between, equations[: at + 1])
        following, _ = _leading_to(outputs, equations[:at] + equations[at + 1 :])
        takes = [index for index, var in enumerate(inputs) if var in read]
        physics = _function(closed, constants, [inputs[index] for index in takes], leading, between)
        rest = _function(closed, constants, inputs + between, following, outputs)
        if takes and equation_count(rest.jaxpr) < equation_count(physics.jaxpr) / 2:  # Or they would share much work.
            named = {var: name for var, name in zip(outputs, output_names, strict=True) if isinstance(var, core.Var)}
            first = Stage(physics, takes, [named.get(var, "the physics") for var in between])
            return [first, Stage(rest, range(len(inputs) + len(between)), output_names)]
    return [Stage(without_dead_code(closed), range(len(inputs)), output_names)]


def without_dead_code(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """A reset often computes the rewards only to learn their names."""
    live, is_used, _ = partial_eval.dce_jaxpr_consts(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
    return core.ClosedJaxpr(live, [x for x, used in zip(closed.consts, is_used, strict=True) if used])


def is_large(jaxpr: core.Jaxpr) -> bool:
    return equation_count(jaxpr) >= PHYSICS_SIZE


def holds_substeps(equation: JaxprEqn) -> bool:
    if equation.primitive.name == "scan":
        return is_large(equation.params["jaxpr"].jaxpr)
    return equation.primitive.name == "jit" and any(map(holds_substeps, equation.params["jaxpr"].eqns))


def _opened(closed: core.ClosedJaxpr) -> tuple[list[Any], int, list[Any], dict[Any, Any]] | None:
    """The equations without the calls around that loop, its place among them, the outputs and the constants."""
    equations, outputs = list(closed.eqns), list(closed.jaxpr.outvars)
    constants = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    while places := [index for index, equation in enumerate(equations) if holds_substeps(equation)]:
        if (call := equations[at := places[-1]]).primitive.name == "scan":
            return equations, at, outputs, constants
        inner = call.params["jaxpr"]
        constants |= zip(inner.jaxpr.constvars, inner.consts, strict=True)
        new = dict(zip(inner.jaxpr.invars, call.invars, strict=True))
        new |= zip(call.outvars, _renamed(inner.jaxpr.outvars, new), strict=True)
        equations[at:] = [x.replace(invars=_renamed(x.invars, new)) for x in (*inner.eqns, *equations[at + 1 :])]
        outputs = _renamed(outputs, new)
    return None


def _renamed(atoms: Sequence[Any], new: Mapping[Any, Any]) -> list[Any]:
    return [new.get(atom, atom) if isinstance(atom, core.Var) else atom for atom in atoms]


def _leading_to(outputs: Sequence[Any], equations: Sequence[JaxprEqn]) -> tuple[list[Any], set[Any]]:
    """The equations that `outputs` need, and all variables that are read on the way."""
    kept, read = [], {atom for atom in outputs if isinstance(atom, core.Var)}
    for equation in reversed(equations):
        if read.intersection(equation.outvars):
            kept.append(equation)
            read.update(atom for atom in equation.invars if isinstance(atom, core.Var))
    return kept[::-1], read


def _function(
    like: core.ClosedJaxpr, constants: Mapping[Any, Any], inputs: list[Any], equations: list[Any], outputs: list[Any]
) -> core.ClosedJaxpr:
    read = _leading_to(outputs, equations)[1]
    used = {var: x for var, x in constants.items() if var in read}
    jaxpr = core.Jaxpr([], [*used, *inputs], outputs, equations, debug_info=like.jaxpr.debug_info.with_unknown_names())
    shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in inputs]
    return jax.make_jaxpr(lambda *arrays: jax.core.eval_jaxpr(jaxpr, (), *used.values(), *arrays))(*shapes)
