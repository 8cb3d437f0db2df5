"""Environments that come as Python objects, rewards that are dicts, and parameters that are traced."""

import sys
import warnings

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax.envs.base import State
from flax import struct
from gymnax.environments import environment, spaces
from helpers import ROOT

from purejaxgdpo import InputError, envs
from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.envs.backends import kernel_use
from purejaxgdpo.envs.rollout import stepping

KEY = jax.random.key(0)
SMALL = gdpo.Config(total_steps=256, num_envs=4, rollout_steps=16, epochs=1, minibatches=1, hidden_sizes=(4,))


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 20
    mass: float = 2.0
    dt: float = 0.1
    cost: float = 0.5


@struct.dataclass
class Place(environment.EnvState):
    x: jax.Array


class Sled(environment.Environment):
    """A push of 1 from rest moves it by dt / mass."""

    default_params = Params()

    def action_space(self, params):
        return spaces.Box(-1.0, 1.0, ())

    def reset_env(self, key, params):
        return jnp.zeros(1), Place(time=0, x=jnp.float32(0))

    def step_env(self, key, state, push, params):
        after = Place(time=state.time + 1, x=state.x + params.dt * push / params.mass)
        reward, info = self.pay(after.x, push**2, params)
        return after.x[None], after, reward, False, info

    def pay(self, x, effort, params):
        return {"reward_far": x, "effort": -params.cost * effort, "alive": 1, "never": 0.0}, {"effort": 7.0, "x": x}


class LoggingSled(Sled):
    def pay(self, x, effort, params):
        return params.dt * (x - params.cost * effort), {"far": x, "effort": effort}


class OddSled(Sled):
    def pay(self, x, effort, params):
        return x - (1 + params.cost) * effort, {"far": x, "effort": effort}


class BraxSled:
    action_size = 1

    def reset(self, rng):
        return State(None, jnp.zeros(1), jnp.float32(0), jnp.float32(0))

    def step(self, state, action):
        x = state.obs + 0.05 * action
        return state.replace(obs=x, reward={"far": x[0], "costs": {"effort": -0.5 * action[0] ** 2}})


class OwnSled(envs.Env):
    action_space, max_steps, params = envs.Box(-1.0, 1.0, ()), 20, Params()

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, state, action):
        x = state + self.params.dt * action / self.params.mass
        return envs.Step(x, x, {"far": x[0], "effort": -0.5 * action**2}, False)


def make_sled(mass=2.0, cost=0.5):
    return LoggingSled(), Params(mass=mass, cost=cost)


def first_rewards(env):
    """Each term of a full push, and the native reward."""
    push = jnp.ones(env.action_space.shape)
    step = stepping.advance(env, stepping.begin(env, KEY), push, KEY, 5)[1]
    return dict(zip((*env.terms, "native"), step.totals, strict=True))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (Sled(), {"reward_far": 0.05, "effort": -0.5, "alive": 1, "never": 0, "native": 0.55}),
        (BraxSled(), {"far": 0.05, "costs/effort": -0.5, "native": -0.45}),
        (OwnSled(), {"far": 0.05, "effort": -0.5, "native": -0.45}),
    ],
)
def test_the_keys_of_a_dict_are_the_terms(source, expected):
    assert jax.tree.map(float, first_rewards(envs.make(source))) == pytest.approx(expected)


def test_a_dict_with_a_vector_names_it():
    class Wrong(Sled):
        def pay(self, x, effort, params):
            return {"far": x, "joints": jnp.zeros(3)}, {}

    with pytest.raises(InputError, match="'joints' is something else"):
        envs.make(Wrong())


def test_every_way_to_give_an_environment(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "make_sled", make_sled, raising=False)
    heavy = [(LoggingSled(), Params(mass=4.0)), lambda: make_sled(4.0)]
    made = [*map(envs.make, heavy), envs.make(make_sled, mass=4), envs.make("__main__:make_sled", mass=4)]
    for env in (*made, envs.make(made[0], max_steps=7)):
        assert float(first_rewards(env)["far"]) == pytest.approx(0.1 * 0.1 / 4)
    assert envs.make(OwnSled).terms == ("far", "effort")
    with pytest.raises(InputError, match="Unknown environment option 'mas'"):
        envs.make(Sled(), mas=3)
    with pytest.raises(InputError, match="dict is no environment"):
        envs.make({})


def test_options_leave_the_object_as_it_was():
    own = OwnSled()
    assert envs.make(own, kernel=False, max_steps=5).max_steps == 5
    assert (own.max_steps, own._runtime) == (20, envs.Env._runtime)


def test_make_train_takes_what_gymnax_makes():
    pair = gymnax.make("CartPole-v1")

    def run(rate):
        config = SMALL.replace(learning_rate=rate)
        state, _ = gdpo.make_train(config, pair)(KEY)
        return envs.evaluate(pair, gdpo.policy(config, pair, state), KEY, episodes=2)

    results = jax.jit(run)(1e-3)
    assert results["return"] == results["episode_length"] > 7


MASSES, COSTS = jnp.array([1.0, 4.0]), jnp.array([0.0, 3.0])


@pytest.mark.parametrize(
    "at",
    [
        lambda env, mass, cost: env.with_params(env.params.replace(mass=mass, cost=cost)),
        lambda env, mass, cost: env.with_params(
            jax.tree.map(lambda x: x + 0 * jnp.int32(mass), Params(20, mass, 0.1, cost))
        ),
        lambda env, mass, cost: envs.make(make_sled, mass=mass, cost=cost),
        lambda env, mass, cost: envs.make(make_sled(mass, cost)),
    ],
    ids=["some", "all", "options", "pair"],
)
def test_traced_parameters_move_the_physics_and_the_terms(at):
    env = envs.make(make_sled)
    with warnings.catch_warnings(action="error"):  # Such as that of losing the kernel.
        found = jax.jit(jax.vmap(lambda *values: first_rewards(at(env, *values))))(MASSES, COSTS)
    np.testing.assert_allclose(found["far"], 0.01 / MASSES, rtol=1e-5)
    np.testing.assert_allclose(found["effort"], -0.1 * COSTS, rtol=1e-5)
    np.testing.assert_allclose(found["native"], found["far"] + found["effort"], rtol=1e-5)


def test_concrete_parameters_leave_the_original():
    env = envs.make(OddSled())
    assert float(first_rewards(env.with_params(Params(cost=2.0)))["effort"]) == pytest.approx(-3)
    assert float(first_rewards(env)["effort"]) == pytest.approx(-1.5)
    assert float(first_rewards(OwnSled().with_params(Params(mass=1.0)))["far"]) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda x: envs.make(OddSled()).with_params(Params(cost=x)), "not as a multiple"),
        (lambda x: envs.make(Sled()).with_params(Params(mass=jnp.stack([x, x]))), "inside `jax.vmap`"),
        (lambda x: envs.make(Sled()).with_params(Params(max_steps_in_episode=5)), "max_steps"),
        (lambda x: envs.make("point-robot").with_params(Params()), "needs an environment with"),
        (lambda x: envs.make(make_sled, push=x), "push can't be traced"),
    ],
)
def test_parameters_that_could_not_take_effect_are_refused(attempt, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(attempt, 1.0)


def test_training_under_vmap_equals_training_on_each():
    options = {"max_steps": 10, "observation_noise": 0.01, "curriculum": True}
    env = envs.make("gymnax/Pendulum-v1", **options)

    def returns(env):
        return gdpo.make_train(SMALL, env)(KEY)[1]["return"]

    together = jax.jit(jax.vmap(lambda g: returns(env.with_params(env.params.replace(g=g)))))(jnp.array([2.0, 30.0]))
    alone = jax.jit(lambda: returns(envs.make("gymnax/Pendulum-v1", g=30.0, **options)))()
    np.testing.assert_allclose(together[1], alone, rtol=1e-3)
    assert not np.allclose(together[0], alone, rtol=1e-2)


def test_a_gradient_reaches_the_parameters():
    env = envs.make(Sled())
    slope = jax.grad(lambda mass: first_rewards(env.with_params(Params(mass=mass)))["reward_far"])(2.0)
    assert slope == pytest.approx(-0.1 / 2**2)


@pytest.mark.slow
def test_a_traced_model_keeps_the_kernel():
    env = envs.make(f"{ROOT}/examples/quadruped/quadruped.py:make")
    has_kernel = []

    def vertical_speed(gravity):
        varied = env.with_params(env.params.tree_replace({"opt.gravity": jnp.array([0, 0, gravity])}))
        has_kernel.append(kernel_use.build(varied))
        state = varied.reset(KEY)[0]
        lifted = state.pipeline_state.replace(qpos=state.pipeline_state.qpos.at[2].set(2.0), qvel=jnp.zeros(18))
        return varied.step(KEY, state.replace(pipeline_state=lifted), jnp.zeros(12)).state.pipeline_state.qvel[2]

    speeds = jax.jit(jax.vmap(vertical_speed))(jnp.array([-1.0, -21.0]))
    assert has_kernel == [True]
    assert speeds[0] - speeds[1] == pytest.approx(20 * float(env.source.dt), rel=1e-2)  # In free fall.
