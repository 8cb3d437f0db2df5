"""MuJoCo Warp under our protocol, in which an environment knows nothing of its batch.

Warp keeps the contacts of all environments in shared buffers, which can't be selected, split or saved by environment.
Each step computes them anew, so a state leaves them out, and a step gets empty ones that fit the whole batch.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core import jax_helpers
from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs.sim2real.randomization import unwrapped
from purejaxgdpo.kernels import gpu

OVERFLOW = "warp_overflow"  # The metric: 1 on a step that lost contacts or constraints.
_CONTACTS_PER_WORLD = 48  # Warp's own guess for a robot on a plane.
_MOST_ROWS = 512
_worlds = jax.make_user_context(0)  # How many environments are being traced together. `jit` traces again for another.


def is_installed() -> bool:
    return importlib.util.find_spec("warp") is not None


def can_run() -> bool:
    return has_a_gpu() or (is_installed() and jax.default_backend() == "cpu")


def has_a_gpu() -> bool:
    return is_installed() and gpu.is_default() and bool(_cards())


def _cards() -> list[Any]:
    """The GPUs as Warp sees them. None if the driver is too old for its build, or any card for its compiler."""
    warp = _quiet_warp()
    cards, oldest = warp.get_cuda_devices(), min(warp.get_cuda_supported_archs(), default=math.inf)
    return cards if all(card.arch >= oldest for card in cards) else []


def _quiet_warp() -> Any:
    import warp

    if warp.config.log_level == warp.LOG_INFO:  # It would print a line for each of its modules among our results.
        warp.config.log_level = warp.LOG_WARNING
    return warp


def free_memory() -> int | None:
    """Bytes on each GPU that JAX has not claimed. A step takes its working arrays from those."""
    jax.block_until_ready(jnp.zeros(()))  # JAX claims its share at its first array.
    return min(card.free_memory for card in _cards()) if has_a_gpu() else None


def working_memory(model: Any, state: PyTree, worlds: int) -> int:
    """Roughly those arrays' bytes, by their shapes in Warp's source: convex collisions', and then the solver's."""
    total = 0
    for packed in _find("_Packed", state):
        sizes, rounds = dict(packed.fixed), getattr(getattr(model, "opt", None), "ccd_iterations", 35)
        with _worlds(worlds):
            total += _grown(sizes["naccdmax"]) * (16 * (10 + 2 * rounds) + 20 * (6 + 5 * rounds) + 96)
        total += 4 * worlds * (6 * sizes["njmax"] + 2 * (getattr(model, "nv", 0) + 16) ** 2)
    return total


def constraint_rows(model: Any) -> int:
    """As many as MJX keeps for every possible contact and limit. A hand's thousands never act at once."""
    from mujoco import mjx

    try:
        return min(int(jax.eval_shape(lambda: mjx.make_data(model, impl="jax"))._impl.nefc), _MOST_ROWS)
    except NotImplementedError:  # It has shapes that only Warp can collide.
        return _MOST_ROWS


def take_over(source: Any) -> bool:
    """Whether it has a model for Warp. That is silenced, or it would print whenever a solver stops early."""
    attributes = getattr(unwrapped(source), "__dict__", {})
    models = {name: x for name, x in attributes.items() if type(getattr(x, "_impl", None)).__name__ == "ModelWarp"}
    attributes.update({name: model.tree_replace({"opt._impl.warn_overflow": 0}) for name, model in models.items()})
    return bool(models)


def is_in(state: PyTree) -> bool:
    return bool(_find("DataWarp", state))


def stop_at_overflow(means: Mapping[str, Any]) -> None:
    """Takes results under the names of metrics.csv."""
    if np.any(means.get(f"metrics/{OVERFLOW}", 0) > 0):
        raise InputError(
            "MuJoCo Warp's buffers overflowed, so contacts or constraints were lost and the physics is wrong. Raise "
            "njmax (for each environment) and naconmax (for all together): they are options of a Playground task, and "
            "arguments of mjx.make_data. If they are large enough, it is the buffer of a height field, of a contact "
            'sensor or of a convex collision: simplify those shapes, or use impl = "jax".'
        )


def batched_as_one(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, whose vmaps over environments, runs and all else become a single one, of a size that it knows."""
    if _worlds.value:
        return function

    @jax.custom_batching.custom_vmap
    def one(*arguments: PyTree) -> Any:
        with _worlds(1):
            return function(*arguments)

    @jax.custom_batching.custom_vmap
    def many(*rows: PyTree) -> Any:
        with _worlds(len(jax.tree.leaves(rows)[0])):
            return jax.vmap(function)(*rows)

    def rule(size: int, batched: Any, *arguments: PyTree, has_rows: bool) -> tuple[Any, Any]:
        def merged(x: Array, is_batched: bool) -> Array:
            x = x if is_batched else jnp.broadcast_to(x, (size, *x.shape))
            return x.reshape(size * x.shape[1], *x.shape[2:]) if has_rows else x

        result = many(*jax.tree.map(merged, list(arguments), list(batched)))
        if has_rows:
            result = jax.tree.map(lambda x: x.reshape(size, len(x) // size, *x.shape[1:]), result)
        return result, jax.tree.map(lambda _: True, result)

    one.def_vmap(functools.partial(rule, has_rows=False))
    many.def_vmap(functools.partial(rule, has_rows=True))
    return one


def packing(reset: Callable[..., Any], step: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """An environment's two functions, on states without the shared buffers."""
    _quiet_warp()
    from mujoco.mjx.third_party.mujoco_warp._src.types import OverflowType

    of_buffers = int(OverflowType.ALL & ~(OverflowType.ITERATIONS | OverflowType.LS_ITERATIONS))
    declared: dict[str, int] = {}

    def packed_reset(key: Array) -> Any:
        with _growing_new_data(declared):
            state, observation = reset(key)
        return _map("DataWarp", lambda data: _pack(data, declared), state), observation

    def packed_step(key: Array, state: PyTree, action: Array) -> Any:
        before = _find("_Packed", state)
        after = step(key, _map("_Packed", _unpack, state), action)
        flags = jnp.array([data.overflow & of_buffers for data in _find("DataWarp", after.state)])
        forms = iter(before)
        state = _map("DataWarp", lambda data: _pack(data, dict(next(forms).fixed)), after.state)
        return after._replace(state=state, metrics={**(after.metrics or {}), OVERFLOW: 1.0 * flags.any()})

    return packed_reset, packed_step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Packed:
    """Stands in for Warp's own part of an `mjx.Data`."""

    own: dict[str, Array]
    fixed: tuple[tuple[str, Any], ...] = dataclasses.field(metadata={"static": True})
    shared: tuple[tuple[str, tuple[int, ...], Any], ...] = dataclasses.field(metadata={"static": True})


def _pack(data: Any, declared: dict[str, Any]) -> _Packed:
    """A buffer of contacts is noted with -1 rows. One that the model doesn't use is empty, and stays so."""
    from mujoco.mjx.warp import types

    fields = {field.name: getattr(data, field.name) for field in data.fields()}
    arrays = {name: x for name, x in fields.items() if hasattr(x, "shape")}
    shared = {name: arrays[name] for name in sorted(arrays.keys() & types.DATA_NON_VMAP)}
    return _Packed(
        own={name: x for name, x in arrays.items() if name not in shared},
        fixed=tuple((name, declared.get(name, x)) for name, x in fields.items() if name not in arrays),
        shared=tuple(
            (name, (-1, *x.shape[1:]) if name.startswith("contact__") and len(x) else x.shape, x.dtype)
            for name, x in shared.items()
        ),
    )


def _unpack(packed: _Packed) -> Any:
    from mujoco.mjx.warp import types

    fixed = dict(packed.fixed)
    fixed |= {name: _grown(fixed[name]) for name in ("naconmax", "naccdmax")}
    shared: dict[str, Any] = {
        name: jnp.zeros([fixed["naconmax"] if size < 0 else size for size in shape], dtype)
        for name, shape, dtype in packed.shared
    }
    side = math.isqrt(len(shared["cdof_tri_row"]))  # These two are no scratch space, but the indices of a square.
    shared["cdof_tri_row"], shared["cdof_tri_col"] = np.indices((side, side), np.int32).reshape(2, side * side)
    return types.DataWarp(**fixed, **shared, **packed.own | {"overflow": jnp.zeros_like(packed.own["overflow"])})


def _grown(declared: int) -> int:
    """A declared size is a total for some batch. It is kept as the least, and grows with the batch."""
    return max(declared, _worlds.value * min(declared, _CONTACTS_PER_WORLD))


@contextlib.contextmanager
def _growing_new_data(declared: dict[str, int]) -> Iterator[None]:
    """A reset makes its own data, so that is where its buffers must grow. The sizes that it asks for are noted."""
    from mujoco.mjx._src import io

    make = io._make_data_warp

    def make_grown(model: Any, device: Any, contacts: int | None, convex: int | None, *others: Any) -> Any:
        data = make(model, device, contacts, convex, *others)
        declared.update(naconmax=data._impl.naconmax, naccdmax=data._impl.naccdmax)
        grown = list(map(_grown, declared.values()))
        return data if grown == list(declared.values()) else make(model, device, *grown, *others)

    with jax_helpers.patched(io, "_make_data_warp", make_grown):
        yield


# By the name of the class, so that MJX is not imported for environments that have no use for it.
def _find(kind: str, tree: PyTree) -> list[Any]:
    return [x for x in jax.tree.leaves(tree, is_leaf=lambda x: type(x).__name__ == kind) if type(x).__name__ == kind]


def _map(kind: str, change: Callable[[Any], Any], tree: PyTree) -> Any:
    def is_kind(part: object) -> bool:
        return type(part).__name__ == kind

    return jax.tree.map(lambda x: change(x) if is_kind(x) else x, tree, is_leaf=is_kind)
