"""No cache ever serves what an edit has outdated, and none is missed that could still serve."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from helpers import outcome, play, spawn, summary
from mujoco import MjModel, mjx

from purejaxgdpo import envs
from purejaxgdpo.envs import wrappers
from purejaxgdpo.envs.backends import kernel_use
from purejaxgdpo.kernels import build, cache, check, fingerprint

FILES = {
    "pay.py": "BONUS = 20.0\n",
    "ball.xml": '<mujoco><worldbody><body><freejoint/><geom size="0.1" mass="300"/></body></worldbody></mujoco>',
    "scales.py": """
from pathlib import Path
import jax.numpy as jnp, mujoco, pay
from purejaxgdpo.envs import Box, Env, Step

class Scales(Env):
    reward_weights, action_space, max_steps = {"pay": 1.0}, Box(-1, 1, (1,)), 1

    def __init__(self, tip=4000.0):
        model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("ball.xml")))
        self.tip, self.mass = tip, float(model.body_mass[1])

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, state, action):
        return Step(state + action, state, {"pay": state[0] + 1.0 + pay.BONUS + self.mass + self.tip}, False)
""",
}
EDITS = [("scales.py", "+ 1.0 +", "+ 2.0 +"), ("pay.py", "20.0", "30.0"), ("ball.xml", "300", "400")]


@pytest.fixture
def project(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def edit(project, name, old, new):
    (project / name).write_text((project / name).read_text().replace(old, new))


def test_an_edit_of_a_constant_a_helper_the_model_or_an_option_takes_effect(project):
    def pay(**options):
        return play(envs.make(f"{project / 'scales.py'}:Scales", kernel=True, **options), 1).rewards.item()

    paid = [pay()]
    for change in EDITS:
        edit(project, *change)
        paid.append(pay())
    assert [*paid, pay(tip=5000.0)] == [4321, 4322, 4332, 4432, 5432]


@pytest.mark.slow
def test_after_an_edit_a_new_process_trains_on_the_new_reward_with_the_old_compilation(project):
    cache = project / ".cache"
    flags = "--total-steps 64 --num-envs 4 --rollout-steps 8 --env-options kernel=true"

    def trained(name):
        command = ["train", "a2c", "--env", "scales.py:Scales", *flags.split(), "--out", name]
        result = outcome(spawn(*command, cwd=project, env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}))
        assert result.err.startswith("Loading JAX...\nReading the environment...") and "Error reading" not in result.err
        return summary(project / name)["runs"][0]["return"], sorted(cache.glob("jit__advance_one*-cache"))

    first, programs = trained("first")
    for change in EDITS:
        edit(project, *change)
    assert first == 4321 and len(programs) == 1 and trained("edited") == (4432, programs)

    whole = programs[0].stat().st_size
    programs[0].write_bytes(programs[0].read_bytes()[:100])
    assert trained("mended") == (4432, programs) and programs[0].stat().st_size > whole / 2


def test_a_kernel_follows_the_flag_that_changes_jaxs_random_bits():
    def drawn(kernel):
        env = probes.Bandit(lambda action, key: {"luck": jax.random.uniform(key, (3,))[1]})
        return play(wrappers.with_runtime(env, kernel=kernel), 2).rewards

    usual = drawn(True)
    with jax.threefry_partitionable(False):
        np.testing.assert_array_equal(other := drawn(True), drawn(False))
    assert (usual != other).all()


def test_a_kernel_that_failed_its_check_is_not_built_again(monkeypatch, tmp_path):
    checks = []
    monkeypatch.setattr(cache, "_file", lambda key: tmp_path / fingerprint.digest(key))
    monkeypatch.setattr(check, "disagreement", lambda *_: checks.append(1) or "it differs")
    for _ in range(2):
        monkeypatch.setattr(build, "_outcomes", {})
        with pytest.warns(UserWarning, match="it differs"):
            play(probes.Bandit(lambda action, key: {"pay": 9.876 * action[0]}), 2)
        assert len(checks) == 2  # Of the reset and of the step.


class Pulley(envs.Env):
    """A hinge that a tendon pulls over a sphere."""

    def __init__(self):
        self.reward_weights, self.action_space, self.max_steps = {"angle": 1.0}, envs.Box(-1, 1, (1,)), 20
        xml = """<mujoco><option><flag contact="disable"/></option><worldbody><site name="fixed" pos="-0.3 0 0.01"/>
        <geom name="wheel" size="0.06"/><body><joint axis="0 1 0"/><geom size="0.03" pos="0.3 0 0"/>
        <site name="tip" pos="0.3 0 0.01"/></body></worldbody><tendon><spatial name="rope"><site site="fixed"/>
        <geom geom="wheel"/><site site="tip"/></spatial></tendon><actuator><motor tendon="rope"/></actuator></mujoco>"""
        self.model = mjx.put_model(MjModel.from_xml_string(xml))

    def reset(self, key):
        return mjx.make_data(self.model), jnp.zeros(1)

    def step(self, key, state, action):
        data = mjx.step(self.model, state.replace(ctrl=action))
        return envs.Step(data, data.qpos, {"angle": data.qpos[0]}, False)


@pytest.mark.slow
def test_a_tendon_that_wraps_around_a_geom_gets_a_kernel():
    assert kernel_use.build(wrappers.with_runtime(Pulley(), kernel=True))


class Crate(envs.Env):
    """A box that lies flat on the floor, so that its four corners are equally deep."""

    def __init__(self, pay=1.0, mass=1.0, substeps=2):
        self.reward_weights, self.action_space, self.max_steps = {"speed": 1.0}, envs.Box(-1, 1, (1,)), 20
        xml = f"""<mujoco><option iterations="2" ls_iterations="4"/><worldbody><geom type="plane" size="1 1 1"/>
        <body pos="0 0 0.0199"><freejoint name="free"/><geom type="box" size="0.02 0.02 0.02" mass="{mass}"/></body>
        </worldbody><actuator><motor joint="free" gear="0 0 -1 0 0 0"/></actuator></mujoco>"""
        self.model, self.pay, self.substeps = mjx.put_model(MjModel.from_xml_string(xml)), pay, substeps

    def reset(self, key):
        data, turn = mjx.make_data(self.model), jax.random.uniform(key)
        return data.replace(qpos=data.qpos.at[3].set(jnp.cos(turn)).at[6].set(jnp.sin(turn))), jnp.zeros(7)

    def step(self, key, state, action):
        data = jax.lax.fori_loop(0, self.substeps, lambda _, x: mjx.step(self.model, x), state.replace(ctrl=action))
        return envs.Step(data, data.qpos, {"speed": self.pay * data.qvel[2]}, False)


@pytest.mark.slow
def test_an_edit_of_the_reward_keeps_the_kernel_of_the_physics_and_one_of_the_model_does_not(monkeypatch):
    sizes, translate = [], build.translate
    monkeypatch.setattr(build, "translate", lambda *given: sizes.append(str(given[1])) or translate(*given))

    def rewards(kernel=True, **edits):
        sizes.clear()
        paid = play(wrappers.with_runtime(Crate(**edits), kernel=kernel), 3).rewards
        return np.asarray(paid), sum("scan" in text for text in sizes)

    usual, built = rewards()
    tripled, rebuilt = rewards(pay=3.0)
    assert (built, rebuilt) == (1, 0) and usual.all()
    np.testing.assert_allclose(tripled, 3 * usual, rtol=1e-6)
    light, rebuilt = rewards(mass=0.1)
    assert rebuilt == 1 and not np.allclose(light, usual, rtol=0.05)
    np.testing.assert_allclose(light, rewards(kernel=False, mass=0.1)[0], rtol=1e-2, atol=1e-5)


def test_the_check_lets_a_tie_order_the_contacts_and_nothing_else():
    names = ["state._impl.contact.dist", "state._impl.contact.pos", "observation"]
    depths, corners = np.array([-0.1, -0.1, 1.0]), np.array([[1.0, 2, 0], [3, 4, 0], [5, 6, 0]])

    def problem(positions, seen=corners):
        outputs = [x[None] for x in (depths, positions, seen)]
        return check.disagreement(lambda *_: [depths, corners, corners], [np.zeros((1, 2), int)] * 2, outputs, names)

    swapped = corners[[1, 0, 2]]
    assert problem(swapped) is None and problem(corners + np.array([[0], [0], [9]])) is None
    assert "contact.pos" in problem(corners + np.array([[0], [9], [0]])) and "observation" in problem(corners, swapped)
