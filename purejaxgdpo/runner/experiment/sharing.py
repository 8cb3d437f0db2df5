"""Which of a grid's environments differ only in floats, so that one program can train on them all."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from purejaxgdpo.core import jax_helpers
from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.envs import Env, description
from purejaxgdpo.envs.adapters import legged_adapter
from purejaxgdpo.envs.protocol import runtime
from purejaxgdpo.envs.rollout import stepping
from purejaxgdpo.envs.sim2real import parameters
from purejaxgdpo.envs.wrappers import with_runtime
from purejaxgdpo.kernels.fingerprint import fingerprint


class Member(NamedTuple):
    number: int  # Of its family.
    floats: parameters.Values  # Its own values of those in which the family differs.


def families(envs: Sequence[Env]) -> dict[int, Member]:
    """By each one's `id`. Two are of a family if they trace to the same program once those floats are left open."""
    distinct = list({id(env): env for env in envs}.values())
    if len(distinct) == 1:
        return {id(distinct[0]): Member(0, {})}
    floats = [parameters.floats(env) for env in distinct]
    common = [name for name in floats[0] if all(name in own for own in floats)]
    varied = [name for name in common if not all(np.array_equal(own[name], floats[0][name]) for own in floats)]
    values = [{name: own[name] for name in varied} for own in floats]

    signatures = [(varied and _signature(env, own)) or id(env) for env, own in zip(distinct, values, strict=True)]
    return {
        id(env): Member(signatures.index(signature), own if signatures.count(signature) > 1 else {})
        for env, signature, own in zip(distinct, signatures, values, strict=True)
    }


def _signature(env: Env, values: parameters.Values) -> str | None:
    """All else that training can tell of it. None where that can't be known."""

    def first_step(values: parameters.Values, key: jax.Array) -> PyTree:
        opened = with_runtime(parameters.with_floats(env, values), kernel=False)
        return stepping.advance(opened, stepping.begin(opened, key), opened.action_space.random(key), key, 1)

    # A robot's export needs its own gains, which a program records once.
    if runtime(env).on_warp or legged_adapter.task_of(env) or not (described := description.describe(env)):
        return None
    try:
        traced = jax.make_jaxpr(first_step)(values, jax.random.key(0))
    except Exception:  # Its code may fail in any way on a float that it needs to know.
        return None
    how = runtime(env)._replace(options=None)
    return None if _calls_python(traced.jaxpr) else repr((fingerprint(traced), described, how, env.endings))


def _calls_python(jaxpr: core.Jaxpr) -> bool:
    return any("callback" in equation.primitive.name for equation in jax_helpers.equations(jaxpr))
