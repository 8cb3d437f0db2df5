"""Pushes: a sudden change of a robot's horizontal velocity."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs.protocol import Env, Step
from purejaxgdpo.envs.wrappers import Wrapper

_FREE, _SLIDE = 0, 2  # MuJoCo's joint types.


class Pushed(Wrapper):
    """Before one step in `interval`, at random, it calls `inner.pushed` with this speed in a random direction."""

    def __init__(self, inner: Env, speed: Array, interval: int) -> None:
        if not hasattr(type(inner), "pushed"):
            raise InputError("push needs a Brax or MJX robot, or an Env with a method pushed(state, velocity).")
        super().__init__(inner)
        self.speed, self.interval = speed, interval

    def step(self, key: Array, state: PyTree, action: Array) -> Step:
        chance, turn = jax.random.uniform(jax.random.fold_in(key, 1), (2,), jnp.float32)
        direction = jnp.stack([jnp.cos(2 * jnp.pi * turn), jnp.sin(2 * jnp.pi * turn)])
        velocity = (chance * self.interval < 1) * self.speed * direction
        return self.inner.step(key, self.inner.pushed(state, velocity), action)  # type: ignore[attr-defined]


def of_robot(model: Any, physics: Any, velocity: Array) -> Any:
    """MJX's data or a Brax pipeline's state, with `velocity` added to the robot: the body of the first joint.

    A robot in a plane gets the whole speed, forwards or backwards.
    """
    dofs, axes = _horizontal_dofs(model)
    if len(dofs) == 1:
        velocity = jnp.sign(velocity[:1]) * jnp.hypot(*velocity)
    names = [name for name in ("qvel", "qd") if hasattr(physics, name)]
    physics = physics.replace(**{name: getattr(physics, name).at[dofs].add(velocity) for name in names})
    if not hasattr(physics, "xd_i"):
        return physics
    # Brax's spring and positional pipelines integrate each link's own velocity. Body 0 is the world.
    roots = np.asarray(model.body_rootid)
    change = (roots[1:] == roots[model.jnt_bodyid[0]])[:, None] * (velocity[:, None] * axes).sum(axis=0)
    motions = {name: getattr(physics, name) for name in ("xd", "xd_i")}
    return physics.replace(**{name: x.replace(vel=x.vel + change) for name, x in motions.items()})


def _horizontal_dofs(model: Any) -> tuple[np.ndarray, np.ndarray]:
    if model.jnt_type[0] == _FREE:
        return np.arange(2), np.eye(2, 3, dtype=np.float32)
    bodies, axes = np.asarray(model.jnt_bodyid), np.asarray(model.jnt_axis, np.float32)
    slides = np.flatnonzero((bodies == bodies[0]) & (np.asarray(model.jnt_type) == _SLIDE) & (axes[:, 2] == 0))[:2]
    if not len(slides):
        raise InputError("push needs a robot whose first body moves over the ground, and this one's is fixed.")
    return np.asarray(model.jnt_dofadr)[slides], axes[slides]
