"""A quadruped that follows a joystick. Its ten reward terms are in raw physical units, and nothing weighs them.

purejaxgdpo train gdpo --env examples/quadruped/quadruped.py:make
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
from brax import math
from brax.envs.base import PipelineEnv, State
from brax.io import mjcf

TOP_COMMAND = jnp.array([1.0, 0.5, 1.0])  # Forward and sideways in m/s, and turning in rad/s.
REACH = 0.5  # How far an action of 1 moves a servo's target from the standing pose, in radians.
FOOT_RADIUS, LOWEST_TRUNK, STEEPEST_TILT = 0.02, 0.14, 0.8


class Quadruped(PipelineEnv):
    episode_length = 500
    task = ("track_velocity", "track_turning")  # All other terms are side terms.

    def __init__(self):
        model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("quadruped.xml")))
        super().__init__(mjcf.load_model(model), backend="mjx", n_frames=4)
        self.standing = jnp.array(model.key("standing").qpos)
        self.feet = jnp.array([geom for geom in range(model.ngeom) if model.geom(geom).name.endswith("_foot")])
        self.metric_units = {"speed": "m/s", "tracking_error": "m/s", "power": "W"}
        # A name for each number. Left and right swap in the mirror, and those with a - change their sign.
        joints = [model.joint(index).name for index in range(1, model.njnt)]
        joints = [f"-{name}" if name.endswith("_hip") else name for name in joints]
        trunk = ["vx", "-vy", "vz", "-roll_rate", "pitch_rate", "-yaw_rate", "down_x", "-down_y", "down_z"]
        legs = [f"{name} {quantity}" for quantity in ("angle", "speed", "last_action") for name in joints]
        self.mirror = {"observation": [*trunk, *legs, "forward", "-sideways", "-turn"], "action": joints}

    def reset(self, rng):
        pose_key, command_key = jax.random.split(rng)
        pose = self.standing.at[7:].add(jax.random.uniform(pose_key, (12,), minval=-0.05, maxval=0.05))
        physics = self.pipeline_init(pose, jnp.zeros(18))
        command = TOP_COMMAND * jax.random.uniform(command_key, (3,), minval=-1)
        info = {"command": command, "last_action": jnp.zeros(12)}
        terms, metrics = self.measure(physics, physics, jnp.zeros(12), info)
        return State(physics, self.observe(physics, info), 0.0, 0.0, dict.fromkeys(terms | metrics, 0.0), info)

    def step(self, state, action):
        physics = self.pipeline_step(state.pipeline_state, self.standing[7:] + REACH * action)
        terms, metrics = self.measure(state.pipeline_state, physics, action, state.info)
        _, _, down = body_frame(physics)
        fell = (physics.qpos[2] < LOWEST_TRUNK) | (-down[2] < jnp.cos(STEEPEST_TILT))
        info = {**state.info, "last_action": action}
        return State(physics, self.observe(physics, info), sum(terms.values()), 1.0 * fell, terms | metrics, info)

    def measure(self, before, after, action, info):
        velocity, spin, down = body_frame(after)
        error = jnp.linalg.norm(velocity[:2] - info["command"][:2])
        torques, joint_speeds = after.qfrc_actuator[6:], after.qvel[6:]
        watts = jnp.sum(jnp.abs(torques * joint_speeds))
        foot_speeds = jnp.linalg.norm((after.geom_xpos - before.geom_xpos)[self.feet, :2], axis=1) / self.dt
        on_floor = after.geom_xpos[self.feet, 2] < FOOT_RADIUS
        terms = {
            "track_velocity": -error,  # m/s
            "track_turning": -jnp.abs(spin[2] - info["command"][2]),  # rad/s
            "energy": -watts,  # W
            "torque": -jnp.sum(torques**2),  # (N·m)²
            "action_change": -jnp.sum((action - info["last_action"]) ** 2),
            "bounce": -(velocity[2] ** 2),  # (m/s)²
            "wobble": -jnp.sum(spin[:2] ** 2),  # (rad/s)²
            "tilt": -jnp.sum(down[:2] ** 2),
            "posture": -jnp.sum((after.qpos[7:] - self.standing[7:]) ** 2),  # rad²
            "foot_slip": -jnp.sum(on_floor * foot_speeds),  # m/s
        }
        return terms, {"speed": jnp.linalg.norm(velocity[:2]), "tracking_error": error, "power": watts}

    def observe(self, physics, info):
        joints = physics.qpos[7:] - self.standing[7:], physics.qvel[6:]
        return jnp.concatenate([*body_frame(physics), *joints, info["last_action"], info["command"]])


def body_frame(physics):
    """The trunk's velocity, its spin and the direction of gravity, all as the trunk sees them."""
    to_trunk = math.quat_inv(physics.qpos[3:7])
    return math.rotate(physics.qvel[:3], to_trunk), physics.qvel[3:6], math.rotate(jnp.array([0, 0, -1.0]), to_trunk)


def make():
    return Quadruped()
