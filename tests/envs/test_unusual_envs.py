"""Environments that are valid in their own libraries, though few are written so."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from brax.envs.base import Env, State
from gymnax.environments import environment, spaces
from helpers import ROOT, cli, play, summary
from mujoco import mjx

from purejaxgdpo import InputError, envs

PENDULUM = """<mujoco><worldbody><body><joint name="j" axis="0 1 0"/><geom size=".1" pos=".3 0 0" contype="0"/></body>
</worldbody><actuator><motor joint="j"/></actuator></mujoco>"""


class Glider(environment.Environment):
    default_params = environment.EnvParams(max_steps_in_episode=20)

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        return action, environment.EnvState(time=state.time + 1), 1.0, False, {"metrics": (3.0, jnp.ones(2), 5.0)}

    def action_space(self, params):
        return spaces.Box(-1.0, 1.0, (1,))


class Peg(Env):
    """Random actions never earn its bonus."""

    observation_size, action_size, backend, episode_length = 3, 3, "none", 60

    def __init__(self, guard="finite"):
        self.guard = {
            "finite": lambda tip, reward: jnp.where(jnp.isfinite(tip).all(), reward, -10.0),
            "large": lambda tip, reward: jnp.where(jnp.abs(tip).max() > 1e3, 0.0, reward),
            "nan_to_num": lambda tip, reward: jnp.nan_to_num(reward),
        }[guard]

    def reset(self, rng):
        tip = 2.0 + jax.random.uniform(rng, (3,))
        return State(tip, tip, 0.0, 0.0, dict.fromkeys(("gap", "depth", "success"), 0.0), {})

    def step(self, state, action):
        tip = state.pipeline_state + 0.1 * action
        logs = {"gap": jnp.linalg.norm(tip[:2]), "depth": -jnp.abs(tip[2]), "success": 1.0 * (tip @ tip < 0.01)}
        reward = -4 * logs["gap"] + 2 * jnp.exp(-10 * logs["gap"]) + 8 * logs["depth"] + 10 * logs["success"]
        return state.replace(pipeline_state=tip, obs=tip, reward=self.guard(tip, reward), metrics=logs)


class Arm(Env):
    """Its state stacks the last two steps' data, and its model has a name of its own."""

    observation_size, action_size, backend, episode_length = 1, 1, "mjx", 20

    def __init__(self):
        self.physics = mjx.put_model(mujoco.MjModel.from_xml_string(PENDULUM))

    def reset(self, rng):
        past = jax.vmap(lambda _: mjx.make_data(self.physics))(jnp.arange(2))
        return State(past, past.qvel[-1], 0.0, 0.0, {}, {})

    def step(self, state, action):
        last = jax.tree.map(lambda x: x[-1], state.pipeline_state)
        past = jax.tree.map(lambda *x: jnp.stack(x), last, mjx.step(self.physics, last.replace(ctrl=action)))
        return state.replace(pipeline_state=past, obs=past.qvel[-1], reward=-(past.qpos[-1, 0] ** 2))


class ParamsFirst:
    def action_space(self, params):
        return spaces.Discrete(2)

    def reset(self, params, key):
        return SimpleNamespace(observation=jax.random.normal(key, (2,)))

    def step(self, params, timestep, action):
        return timestep


def test_a_tuple_of_metrics_is_numbered():
    env = envs.make(f"{__file__}:Glider")
    assert dict(zip(env.metric_names, play(env, 1).readings[0, 0, 0].tolist(), strict=True)) == {
        "metrics/0": 3,
        "metrics/2": 5,
    }


@pytest.mark.parametrize("guard", ["finite", "large", "nan_to_num"])
def test_a_rare_bonus_inside_a_guard_is_a_term(guard):
    env = envs.make(f"{__file__}:Peg", guard=guard)
    state = env.reset(jax.random.key(0))[0].replace(pipeline_state=jnp.zeros(3))
    paid = env.step(jax.random.key(0), state, jnp.zeros(3)).rewards
    assert paid == pytest.approx({"gap": 0, "depth": 0, "success": 10, "residual": 2})


def test_stacked_data_gets_a_kernel_and_a_model_of_any_name_is_randomised():
    env = envs.make(f"{__file__}:Arm", kernel=True, randomize={"gains": [3, 3]})
    speeds = play(env, 1, num_envs=2, actions=jnp.array([[[0.0], [1.0]]])).next_observation[0, :, 0]
    mass = 1000 * 4 / 3 * np.pi * 0.1**3
    assert speeds[1] - speeds[0] == pytest.approx(0.002 * 3 / (mass * (0.3**2 + 0.4 * 0.1**2)), rel=1e-3)


def test_another_api_gets_the_names_of_those_that_we_take():
    with pytest.raises(InputError, match=r"reset\(key, params\).*a gymnax environment, a Brax or"):
        envs.make(f"{__file__}:ParamsFirst")


@pytest.mark.slow
def test_the_example_loads_a_body_that_has_its_own_inertia_and_no_joint(tmp_path):
    example = ROOT / "examples" / "balancer"
    part = '<body><inertial pos="0 0 0" mass=".01" diaginertia="1e-5 1e-5 1e-5"/></body>'
    model = (example / "balancer.xml").read_text("utf-8").replace("</body>", 2 * part + "</body>", 1)
    (tmp_path / "balancer.xml").write_text(model, "utf-8")
    (tmp_path / "balancer.py").write_bytes((example / "balancer.py").read_bytes())
    sizes = ["--total-steps=256", "--num-envs=2", "--rollout-steps=32", "--eval-episodes=1"]
    assert cli("train", "ppo", "--env", f"{tmp_path}/balancer.py:make", *sizes, "--out", tmp_path / "run").code == 0
    assert summary(tmp_path / "run")["runs"][0]["status"] == "finished"
