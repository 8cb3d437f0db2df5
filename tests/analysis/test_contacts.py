"""A replay has the simulator's own contacts, heights and model."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from brax.envs.base import Env, State
from helpers import random_policy
from mujoco import mjx

from purejaxgdpo import envs
from purejaxgdpo.algorithms import ppo
from purejaxgdpo.analysis.episodes import motion, scene, table
from purejaxgdpo.runner.evaluation.recorder import Recorder, Start


def ball(ground, more="", asset=""):
    joint = '<joint name="up" type="slide" axis="0 0 1"/><site name="rotor"/>'
    body = f'<body>{joint}<geom name="ball" size=".1" mass="1" {more}/></body>'
    thruster = '<actuator><motor name="thrust" site="rotor" gear="0 0 1 0 0 0"/></actuator>'
    text = f"<mujoco><asset>{asset}</asset><worldbody>{ground}{body}</worldbody>{thruster}</mujoco>"
    return mujoco.MjModel.from_xml_string(text)


def at_heights(model, heights):
    physics, start = {"qpos": np.array(heights)[:, None]}, Start({}, None, {})
    return motion.of(SimpleNamespace(env=SimpleNamespace(model=model), physics=physics, actions=heights, start=start))


def test_a_contact_inside_the_margin_counts():
    moved = at_heights(ball('<geom type="plane" size="1 1 1"/>', 'margin=".01"'), [0.1005, 0.108, 0.13])
    assert moved.on_ground[1].tolist() == [True, True, False]
    assert moved.clearance[1] == pytest.approx([0.0005, 0.008, 0.03])


def test_the_clearance_over_a_fine_height_field_is_the_height():
    field = '<hfield name="h" nrow="301" ncol="201" size="2 3 .4 .1"/>'
    model = ball('<geom type="hfield" hfield="h" pos="1 0 -.5"/>', asset=field)
    model.hfield("h").data[:, :100] = 0.5  # The ball is over this half, which is at a height of −0.3.
    moved = at_heights(model, [-0.201, -0.15, 0.4])
    assert moved.clearance[1] == pytest.approx([0, 0.05, 0.6], abs=1e-6)


def test_another_terrain_gets_another_viewer_and_a_plane_keeps_its_tilt():
    field = '<hfield name="h" nrow="3" ncol="3" size="1 1 1 1"/>'
    flat, bumpy = (ball('<geom type="hfield" hfield="h"/>', asset=field) for _ in range(2))
    assert scene.signature(flat) == scene.signature(bumpy)
    bumpy.hfield_data[4] = 1
    assert scene.signature(flat) != scene.signature(bumpy)
    slope = ball('<geom type="plane" size="1 1 1" pos="0 0 -1" euler="0 60 0"/>')
    assert scene.viewer(slope)["floor"] == pytest.approx([0, 0, -1, 0.75**0.5, 0, 0.5, 0])


class Drone(Env):
    observation_size, action_size, backend, episode_length = 1, 1, "mjx", 3

    def __init__(self):
        self.mj_model = ball("", 'contype="0"')
        self.model = mjx.put_model(self.mj_model)

    def reset(self, rng):
        return State(mjx.make_data(self.model), jnp.zeros(1), 0.0, 0.0, {"height": 0.0}, {})

    def step(self, state, action):
        data = mjx.kinematics(self.model, mjx.step(self.model, state.pipeline_state.replace(ctrl=action)))
        return state.replace(pipeline_state=data, obs=data.qpos, metrics={"height": data.xpos[1, 2]})


def domain_randomize(model, keys):
    axes = jax.tree.map(lambda _: None, model).replace(qpos0=0)
    return model.replace(qpos0=jax.vmap(lambda key: jax.random.uniform(key, (1,), minval=1, maxval=2))(keys)), axes


def test_an_episode_is_replayed_on_its_own_model_with_its_thrusters():
    env = envs.make(f"{__file__}:Drone", randomize=True)
    policy = random_policy("ppo", ppo.Config(), env)
    recording = Recorder(policy).record(policy)
    moved = motion.of(recording)
    rows = table.of(recording, moved)
    assert moved.model.qpos0 >= 1 and moved.poses[:, 1, 2] == pytest.approx(rows["metrics/height"], abs=1e-6)
    assert rows["force/thrust"].tolist() == pytest.approx(rows["action/thrust"].tolist())
