"""What the built-in robots measure, in physical units."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core.contract import PyTree

UNITS = {"speed": "m/s", "tracking_error": "m/s", "power": "W", "action_rate": "1/s"}
DELIVERED = 0.05  # An object this near to its target, in metres, has arrived.

Measure = Callable[[Any, Any, Any, Array], dict[str, Array]]  # From the source, its two states and the action.


def power(forces: Array, speeds: Array) -> Array:
    """Mechanical power. Braking counts too, since a motor gives little of it back."""
    return jnp.sum(jnp.abs(forces * speeds))


def action_rate(action: Array, last_action: Array, dt: Any) -> Array:
    """How fast the actions change, averaged over them. Their whole range is 2."""
    return jnp.mean(jnp.abs(action - last_action)) / dt


def of_brax(tip: Callable[[Any, Any], Array] | None = None) -> Measure:
    """Speed is the root's along x. For an arm it is that of its `tip`, and the error is the distance to the goal."""

    def measure(source: Any, before: PyTree, after: PyTree, action: Array) -> dict[str, Array]:
        from brax import actuator

        old, new = before.pipeline_state, after.pipeline_state
        low, high = source.sys.actuator.ctrl_range.T
        watts = power(actuator.to_tau(source.sys, low + (action + 1) * (high - low) / 2, new.q, new.qd), new.qd)
        if tip is None:
            return {"speed": (new.x.pos[0, 0] - old.x.pos[0, 0]) / source.dt, "power": watts}
        speed = jnp.linalg.norm(tip(source, new.x) - tip(source, old.x)) / source.dt
        return {"speed": speed, "tracking_error": -after.metrics["reward_dist"], "power": watts}

    return measure


def of_playground(source: Any, limit: int, stored: Any = None) -> tuple[Measure, dict[str, str]]:
    """The measure and its units. An arm that carries an object also tells how near to its target that is.

    `delivered` is known only at an episode's last step, so its mean is the share of episodes that end with success.
    """
    carries = hasattr(source, "_obj_body") and hasattr(source, "_mocap_target")
    if not carries or (stored and "delivered" not in stored["metrics"]):
        return of_mjx, UNITS

    def measure(source: Any, before: PyTree, after: PyTree, action: Array) -> dict[str, Array]:
        metrics, data = of_mjx(source, before, after, action), after.data
        distance = jnp.linalg.norm(data.xpos[source._obj_body] - data.mocap_pos[source._mocap_target].ravel())
        is_last = (after.done > 0) | (data.time > (limit - 0.5) * source.dt)
        return metrics | {"target_distance": distance, "delivered": jnp.where(is_last, distance < DELIVERED, jnp.nan)}

    return measure, UNITS | {"target_distance": "m"}


def of_mjx(source: Any, before: PyTree, after: PyTree, action: Array) -> dict[str, Array]:
    """A robot whose root moves has a speed over the ground, and one with a joystick a tracking error."""
    import mujoco
    from mujoco.mjx._src import math

    model, data = source.mj_model, after.data
    metrics = {"power": power(data.qfrc_actuator, data.qvel)}
    root = model.body_rootid[model.jnt_bodyid[0]]
    own = model.jnt_bodyid == root
    if model.jnt_type[0] == mujoco.mjtJoint.mjJNT_FREE:
        metrics["speed"] = jnp.linalg.norm(data.qvel[:2])
        if "command" in before.info:
            local = math.rotate(data.qvel[:3], math.quat_inv(data.qpos[3:7]))
            metrics["tracking_error"] = jnp.linalg.norm(before.info["command"][:2] - local[:2])
    elif (slides := own & (model.jnt_type == mujoco.mjtJoint.mjJNT_SLIDE) & (model.jnt_axis[:, 2] == 0)).any():
        metrics["speed"] = jnp.linalg.norm(data.qvel[model.jnt_dofadr[np.flatnonzero(slides)]])
    return metrics
