"""A script's runs on all devices, as the command line places them."""

from collections.abc import Callable

import jax
import numpy as np

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.runner.training import placement, program

__all__ = ["spread"]


def spread(function: Callable[..., PyTree]) -> jax.stages.Wrapped:
    """As `jax.jit(jax.vmap(function))`, with the rows dealt out over all devices.

    It has the command line's compiler options, so call it outside of any other `jit`.
    """

    def on_all_devices(*arguments: PyTree) -> PyTree:
        lengths = {np.shape(x)[:1] for x in jax.tree.leaves(arguments)}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            shapes = [np.shape(x) for x in jax.tree.leaves(arguments)]
            raise InputError(f"spread needs a row for each run in every argument, and these have the shapes {shapes}.")
        ((runs,),) = lengths
        place = placement.place(runs)
        mapped = jax.shard_map(
            jax.vmap(function), mesh=place.mesh, in_specs=program.BY_RUN, out_specs=program.BY_RUN, check_vma=False
        )
        results = mapped(*jax.tree.map(place.padded, arguments))
        return jax.tree.map(lambda x: x[:runs], results)

    return jax.jit(on_all_devices, compiler_options=program.compiler_options())
