"""A robot on one wheel that must keep its balance and follow a commanded speed, which reverses every three seconds."""

from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
from brax.envs.base import PipelineEnv, State
from brax.io import mjcf

TOP_SPEED, WHEEL_RADIUS, LEG_STEPS = 1.5, 0.1, 150


class Balancer(PipelineEnv):
    episode_length = 2 * LEG_STEPS
    task = ("tracking",)
    difficulty = 1.0  # A curriculum sets this for each episode.

    def __init__(self):
        model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("balancer.xml")))
        super().__init__(mjcf.load_model(model), backend="mjx", n_frames=4)
        self.metric_units = {"tracking_error": "m/s", "power": "W"}

    def reset(self, rng):
        lean, command = jax.random.uniform(rng, (2,), minval=-1)
        physics = self.pipeline_init(jnp.zeros(4).at[2].set(0.1 * lean), jnp.zeros(4))
        info = {"command": self.difficulty * TOP_SPEED * command, "last_action": jnp.zeros(1), "time": 0}
        metrics = dict.fromkeys(("tracking", "upright", "smoothness", "tracking_error", "power"), 0.0)
        return State(physics, observe(physics, info), 0.0, 0.0, metrics, info)

    def step(self, state, action):
        physics = self.pipeline_step(state.pipeline_state, action)
        command, time = state.info["command"], state.info["time"] + 1
        error = jnp.abs(physics.qvel[0] - command)
        terms = {
            "tracking": jnp.exp(-((error / 0.5) ** 2)),
            "upright": 0.2 * jnp.cos(physics.qpos[2]),
            "smoothness": -0.05 * jnp.sum((action - state.info["last_action"]) ** 2),
        }
        metrics = {**terms, "tracking_error": error, "power": jnp.abs(physics.qfrc_actuator[3] * physics.qvel[3])}
        info = {"command": jnp.where(time == LEG_STEPS, -command, command), "last_action": action, "time": time}
        fell = 1.0 * (jnp.abs(physics.qpos[2]) > 0.8)
        return State(physics, observe(physics, info), sum(terms.values()), fell, metrics, info)


def observe(physics, info):
    """What the real robot can measure: its pitch, its gyroscope and its wheel's encoder."""
    sensors = jnp.array([physics.qpos[2], physics.qvel[2], WHEEL_RADIUS * physics.qvel[3], info["command"]])
    return jnp.concatenate([sensors, info["last_action"]])


def make():
    return Balancer()
