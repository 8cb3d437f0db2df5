"""The example quadruped's ten raw terms on Go1's body, whose servos are soft for its weight."""

import sys
from pathlib import Path

import jax.numpy as jnp
from brax.envs.base import PipelineEnv
from brax.io import mjcf

from purejaxgdpo import envs

sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "quadruped"))
from quadruped import Quadruped


class RawGo1(Quadruped):
    def __init__(self) -> None:
        model = envs.make("playground/Go1JoystickFlatTerrain", impl="jax", kernel=False).source.mj_model
        PipelineEnv.__init__(self, mjcf.load_model(model), backend="mjx", n_frames=5)
        self.standing = jnp.array(model.key("home").qpos)
        self.feet = jnp.array([model.geom(name).id for name in ("FR", "FL", "RR", "RL")])
        self.metric_units = {"speed": "m/s", "tracking_error": "m/s", "power": "W"}
