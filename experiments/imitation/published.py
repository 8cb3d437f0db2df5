"""The imitation task with BeyondMimic's reward (Liao et al., arXiv 2508.08241), for `ppo`. All else is the same.

Its lengths suit a G1, and are scaled by the robot's height.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from mujoco import mjx

from purejaxgdpo.envs.tasks import imitation, joystick
from purejaxgdpo.envs.tasks.legged import Body

HEIGHT_OF_G1 = 0.78


class Links(NamedTuple):
    """Each array has a row for each body, and the trunk's is the first."""

    positions: Array
    rotations: Array
    velocities: Array
    spins: Array


def links(model: mjx.Model, body: Body) -> Links:
    before, now = (mjx.kinematics(model, mjx.make_data(model).replace(qpos=x.qpos)) for x in (body.before, body.data))
    turns = (now.xmat[1:] @ before.xmat[1:].mT)[:, [2, 0, 1], [1, 2, 0]]
    period = imitation.Imitation.dt
    return Links(now.xpos[1:], now.xmat[1:], (now.xpos - before.xpos)[1:] / period, turns / period)


def closeness(errors: Array, deviation: float) -> Array:
    return jnp.exp(-jnp.sum(errors**2) / len(errors) / deviation**2)


def heading(rotation: Array) -> Array:
    """The rotation matrix of its yaw alone."""
    cos, sin = rotation[:2, 0] / jnp.maximum(jnp.linalg.norm(rotation[:2, 0]), 1e-6)
    return jnp.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def make(robot: str, motion: str) -> imitation.Imitation:
    def reward(now: imitation.Moment) -> Array:
        ours, wanted = links(task.mjx_model, now), links(task.mjx_model, now.wanted)
        size = now.robot.height / HEIGHT_OF_G1
        turn = heading(ours.rotations[0] @ wanted.rotations[0].T)  # The bodies are judged where the trunk is.
        anchor = ours.positions[0].at[2].set(wanted.positions[0, 2])
        positions = anchor + (wanted.positions - wanted.positions[0]) @ turn.T
        return (
            0.5 * closeness((ours.positions - wanted.positions)[:1], 0.3 * size)
            + 0.5 * closeness((ours.rotations - wanted.rotations)[:1] / 2**0.5, 0.4)
            + closeness(ours.positions - positions, 0.3 * size)
            + closeness((ours.rotations - turn @ wanted.rotations) / 2**0.5, 0.4)
            + closeness(ours.velocities - wanted.velocities, 1.0 * size)
            + closeness(ours.spins - wanted.spins, 3.14)
            + 0.1 * joystick.action_change(now)
        )

    task = imitation.Imitation(robot, motion, terms={"reward": reward}, task=["reward"])
    return task
