"""Comparing a kernel with JAX, one step from each of many states.

Rounding differs, and a contact can amplify that greatly. So an output may differ by a little more than JAX's own does
when its inputs are nudged, and a few states, in which a contact switches, may differ by any amount.
"""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from jax.extend import core

from purejaxgdpo.core import jax_helpers

Arrays = Sequence[np.ndarray]  # Each with a row for each example.

_TOLERANCE = 2e-3  # Of an output's size.
_QUIETEST = 1e-3
_NUDGE, _NUDGES, _AMPLIFIED = 1e-6, 2, 20
_ALLOWED_SHARE = 0.05
_UNORDERED, _CONTACT_PLACE = re.compile(r"_impl\.(contact\.|efc_)"), re.compile(r"_impl\.contact\.(pos|frame)$")
_DIST = "_impl.contact.dist"
_NO_CONTACT = 1.0  # The distance by which MJX marks an empty place.
QUICKEST: Any = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
    "xla_cpu_parallel_codegen_split_count": 1,  # The other cores have work of their own.
    "xla_disable_hlo_passes": "while-loop-invariant-code-motion,while-loop-constant-sinking",
    **jax_helpers.QUICKER_CODE_GENERATOR,
}


def compile_reference(jaxpr: core.ClosedJaxpr) -> Future:
    """JAX's own function of one example. It hardly runs, so it is compiled as quickly as can be, and for the CPU."""
    on_cpu = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=on_cpu) for aval in jaxpr.in_avals]
    return jax_helpers.in_background(jax.jit(core.jaxpr_as_fun(jaxpr)).lower(*shapes).compile, QUICKEST)


def disagreement(reference: Callable[..., Any], inputs: Arrays, outputs: Arrays, names: Sequence[str]) -> str | None:
    """How the kernel's `outputs` differ from the reference's, if they do."""
    expected, random = _comparable(_each_row(reference, inputs), names), np.random.default_rng(0)
    sound = np.all([~np.isnan(x).any(axis=1) for x in expected], axis=0)
    counted = sound if sound.any() else ~sound  # NaN in every example is by design. In only some, it is a blow-up.
    errors = np.array(list(map(_error, _comparable(outputs, names), expected))) * counted
    # A reset has only a key, which can't be nudged, and may let a robot settle for hundreds of steps.
    can_nudge = len(inputs) > 1
    allowed = np.full(errors.shape, _TOLERANCE if can_nudge else _AMPLIFIED * _TOLERANCE)
    for _ in range(_NUDGES if can_nudge and _share_beyond(errors, allowed) > _ALLOWED_SHARE else 0):
        nudged = [(x * random.normal(1, _NUDGE, x.shape)).astype(x.dtype) if x.dtype.kind == "f" else x for x in inputs]
        allowed += _AMPLIFIED * np.array(list(map(_error, _comparable(_each_row(reference, nudged), names), expected)))
    if (share := _share_beyond(errors, allowed)) <= _ALLOWED_SHARE:
        return None
    worst = (errors > allowed).sum(axis=1).argmax()
    where = f"most often in {names[worst]}, by up to {errors[worst].max():.2g}"
    return f"it differs from JAX in {share:.0%} of {len(counted)} trials, {where}"


def _comparable(outputs: Arrays, names: Sequence[str]) -> list[np.ndarray]:
    """Flat rows, without what a tie decides in MJX's lists of contacts and of their constraints.

    A box that lies flat has four corners that are equally deep, so rounding orders them. And a place in the list that
    holds no contact has a position all the same.
    """
    arrays, rows = [np.asarray(x, float) for x in outputs], []
    for name, x in zip(names, arrays, strict=True):
        # A state may stack several steps' data, so the axis of the list is known only as the last one of `dist`.
        distances = arrays[names.index(dist)] if (dist := f"{name.partition('_impl.')[0]}{_DIST}") in names else None
        if distances is not None and _CONTACT_PLACE.search(name):
            x = np.where(np.expand_dims(distances >= _NO_CONTACT, tuple(range(distances.ndim, x.ndim))), 0.0, x)
        axis = 1 if distances is None else distances.ndim - 1
        x = np.sort(x, axis=axis) if _UNORDERED.search(name) and x.ndim > axis else x
        rows.append(x.reshape(len(x), x.size // len(x)))
    return rows


def _each_row(reference: Callable[..., Any], inputs: Arrays) -> list[np.ndarray]:
    return list(map(np.array, zip(*(reference(*row) for row in zip(*inputs, strict=True)), strict=True)))


def _error(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """In each row, the largest difference over 1 + the largest value. A NaN or an infinity must be the same one.

    A scalar may be a quiet reward term, so its own range takes the place of that 1.
    """
    with np.errstate(invalid="ignore"):
        same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        differences = np.where(same, 0.0, np.nan_to_num(np.abs(ours - theirs), nan=1e30, posinf=1e30))
    sizes = np.abs(np.where(np.isfinite(theirs), theirs, 0.0))
    unit = np.clip(sizes.max(), _QUIETEST, 1) if sizes.shape[1] == 1 else 1
    return differences.max(axis=1, initial=0) / (unit + sizes.max(axis=1, initial=0))


def _share_beyond(errors: np.ndarray, allowed: Any) -> float:
    return float((errors > allowed).any(axis=0).mean())
