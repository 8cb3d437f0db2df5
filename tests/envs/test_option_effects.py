"""An option that changes the model is seen to change a step, or is refused."""

import functools

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from helpers import play
from mujoco import mjx
from mujoco_playground._src import mjx_env

from purejaxgdpo import InputError, envs
from purejaxgdpo.envs.sim2real import conditions

XML = """<mujoco><option timestep="0.01"/><worldbody><body><joint name="rail" type="slide" axis="1 0 0"/>
<geom size="0.1" mass="2"/></body></worldbody><actuator><motor joint="rail"/></actuator></mujoco>"""


class Sled:
    """A force of 1 N gives it 0.01 / mass m/s in a step. If `bound`, its step keeps the model that it began with."""

    action_size, episode_length = 1, 5
    unwrapped = property(lambda self: self)

    def __init__(self, bound=False):
        self._mjx_model = mjx.put_model(mujoco.MjModel.from_xml_string(XML))
        self.bound = functools.partial(mjx.step, self._mjx_model) if bound else None

    def reset(self, rng):
        return mjx_env.State(mjx.make_data(self._mjx_model), jnp.zeros(1), 0.0, 0.0, {}, {})

    def step(self, state, action):
        data = (self.bound or functools.partial(mjx.step, self._mjx_model))(state.data.replace(ctrl=action))
        return state.replace(data=data, obs=self._mjx_model.body_mass[1:], reward=data.qvel[0])


def domain_randomize(model, rng):
    """As Playground runs it: at once, and not under jit."""
    dofs = model.jnt_dofadr[jnp.array([0])]
    extra = jax.vmap(lambda key: model.dof_armature.at[dofs].set(jax.random.uniform(key, minval=2, maxval=3)))(rng)
    in_axes = jax.tree.map(lambda _: None, model).tree_replace({"dof_armature": 0})
    return model.tree_replace({"dof_armature": extra}), in_axes


def sled(**options):
    return envs.make(f"{__file__}:Sled", kernel=False, **options)


def test_a_randomiser_that_cannot_be_traced_runs_as_under_playground():
    masses = 0.01 / play(sled(randomize=True), 1, 64, actions=jnp.ones((1, 64, 1))).rewards.ravel()
    assert 4 <= masses.min() < 4.2 and 4.8 < masses.max() <= 5 and len(np.unique(masses)) > 50


@pytest.mark.parametrize(
    ("options", "unread"),
    [
        ({"bound": True, "randomize": {"mass": [0.5, 2]}}, "mass"),
        ({"bound": True, "randomize": True}, "changed arrays"),
        ({"randomize": {"mass": [0.5, 2], "friction": [0.5, 2]}}, "friction"),
    ],
)
def test_randomising_what_the_physics_never_reads_is_refused(options, unread):
    with pytest.raises(InputError, match=rf"randomize would have no effect.*model's {unread}\."):
        sled(**options)


def test_so_is_a_test_of_robustness():
    with pytest.raises(InputError, match="Another mass would have no effect"):
        conditions.adjustable(sled(bound=True), {"mass": 2})
