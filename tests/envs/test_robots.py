"""MuJoCo Playground, and domain randomisation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import cli, summary

from purejaxgdpo import InputError, envs
from purejaxgdpo.envs.rollout import episodes
from purejaxgdpo.envs.sim2real import randomization
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import plan

GO1 = "playground/Go1JoystickFlatTerrain"
EVERYTHING = {"mass": [0.5, 2], "friction": [0.5, 2], "gains": [0.5, 2]}


@pytest.mark.cpu
def test_go1_has_its_terms_its_observations_and_a_preset_grouping(tmp_path):
    by_hand = {"algorithm": "gdpo", "env": GO1, "config": {"weighting": "fixed", "group_weights": {"gait": 1}}}
    run = plan.make(experiment.from_table(by_hand, tmp_path)).runs[0]
    assert len(run.env.terms) == 17 and run.env.terms[-1] == "residual"
    assert (run.env.actor_inputs, run.env.observation_size) == (48, 48 + 123)
    assert run.config.groups["gait"] == ("feet_*",)
    assert set(run.task) == {"tracking_lin_vel", "tracking_ang_vel"}
    assert (run.config.total_steps, run.config.gamma, run.config.hidden_sizes) == (5_000_000, 0.98, (128, 128))


@pytest.mark.slow
def test_go1s_terms_sum_to_its_reward_and_the_residual_is_the_clips_remainder():
    env, key = envs.make(GO1), jax.random.key(0)
    state, step, clipped = jax.jit(env.reset)(key)[0], jax.jit(env.step), []
    for size in [0] * 20 + [1] * 20:
        key = jax.random.split(key)[0]
        state = jax.tree.map(lambda x: jnp.asarray(x, x.dtype), state)
        result = step(key, state, size * env.action_space.random(key))
        state, residual = result.state, float(result.rewards.pop("residual"))
        total = float(sum(result.rewards.values()))
        assert total + residual == pytest.approx(float(state.reward), abs=1e-7)
        assert residual == pytest.approx(max(0, -total), abs=1e-7)
        clipped.append(residual > 0)
    assert any(clipped) and not all(clipped)


@pytest.mark.slow
def test_go1_trains_with_randomised_physics_over_several_seeds_and_exports(tmp_path):
    options = "--env-options max_steps=10 randomize.mass=[0.9,1.1] randomize.friction=[0.5,1] randomize.gains=[0.9,1.1]"
    sizes = "--total-steps 480 --num-envs 8 --hidden-sizes 16 --eval-episodes 2 --seeds 5"
    assert cli("train", "gdpo", "--env", GO1, *options.split(), *sizes.split(), "--out", tmp_path).code == 0
    for run in summary(tmp_path)["runs"]:
        assert run["status"] == "finished" and run["return"] == pytest.approx(sum(run["rewards"].values()), abs=1e-5)
    assert cli("export", tmp_path).code == 0


def test_go1s_model_takes_the_factors():
    source = envs.make(GO1).inner.source
    factors = randomization.draw(source, dict.fromkeys(EVERYTHING, (2, 2)), jax.random.key(0))
    before, after = source.mjx_model, randomization.varied(source, factors).mjx_model
    for name in ("body_mass", "body_subtreemass", "geom_friction", "actuator_gainprm", "actuator_biasprm"):
        np.testing.assert_allclose(getattr(after, name), 2 * getattr(before, name), rtol=1e-5)


def test_each_start_draws_its_own_physics_and_a_rollout_group_shares_it():
    env = envs.make("brax/inverted_pendulum", backend="spring", max_steps=2, randomize={"gains": [0.5, 2]})

    def speeds(key):
        _, steps = episodes.collect(env, lambda _, a: (a, None), jnp.ones((2, 6, 1)), key, same_start=2)
        return steps.next_observation[0, :, 2]

    result = np.asarray(jax.jit(jax.vmap(speeds))(jax.random.split(jax.random.key(0), 2)))
    np.testing.assert_array_equal(result[:, ::2], result[:, 1::2])
    assert len(np.unique(result)) == 6 and result.max() > 1.5 * result.min() > 0


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["positional", "generalized", "mjx"])
def test_each_factor_changes_the_physics_and_factors_of_one_do_not(backend):
    source = envs.make("brax/hopper", backend=backend).source

    def final(factors):
        drawn = randomization.draw(source, dict(zip(EVERYTHING, zip(factors, factors, strict=True), strict=True)), key)
        return run(randomization.varied(source, drawn))

    def run(env):
        return jax.lax.scan(lambda s, _: (env.step(s, jnp.array([0.3, -0.8, 0.8])), None), env.reset(key), length=30)[
            0
        ].obs

    key = jax.random.PRNGKey(0)
    plain, *changed = jax.jit(jax.vmap(final))(jnp.array([[1, 1, 1], [2, 1, 1], [1, 0.01, 1], [1, 1, 2.0]]))
    differences = [np.abs(other - plain).max() for other in changed]
    assert min(differences) > 0.05, differences
    if backend == "positional":  # Where the masses are rewritten.
        np.testing.assert_allclose(plain, jax.jit(lambda: run(source))(), atol=0.02)


@pytest.mark.parametrize(
    ("name", "randomize", "message"),
    [
        ("task/point-robot", EVERYTHING, "Brax and Playground"),
        ("brax/hopper", {"mas": [1, 2]}, "Did you mean 'mass'"),
        ("brax/hopper", {"mass": 0.2}, "a lowest and a highest"),
    ],
)
def test_wrong_randomisation_is_refused(name, randomize, message):
    with pytest.raises(InputError, match=message):
        envs.make(name, randomize=randomize)


SERVO = """
<mujoco>
  <worldbody><body><joint name="rail" type="slide" axis="1 0 0"/><geom size="0.1"/></body></worldbody>
  <actuator><position joint="rail" kp="10"/></actuator>
</mujoco>
"""


def test_a_servos_gain_changes_its_stiffness_and_not_its_set_point():
    from brax import actuator
    from brax.io import mjcf

    source = envs.make("brax/inverted_pendulum", backend="spring").source
    source.sys = mjcf.loads(SERVO)
    system = randomization.varied(source, {"gains": jnp.array([2.0])}).sys
    forces = [actuator.to_tau(system, jnp.array([0.5]), jnp.array([place]), jnp.zeros(1))[0] for place in (0.5, 0.0)]
    assert forces == pytest.approx([0, 2 * 10 * 0.5])


@pytest.mark.slow
def test_the_humanoid_does_not_observe_its_random_masses():
    source = envs.make("brax/humanoid", backend="positional").source
    heavier = randomization.varied(source, {"mass": jnp.full(source.sys.nbody, 2.0)})
    np.testing.assert_allclose(*(jax.jit(x.reset)(jax.random.PRNGKey(0)).obs for x in (source, heavier)), atol=1e-5)
