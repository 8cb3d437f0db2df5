"""What must hold for each algorithm alike."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from helpers import flat, nets_of, train, train_each
from jax.sharding import Mesh, PartitionSpec

from purejaxgdpo import envs
from purejaxgdpo.algorithms import a2c, gdpo, gdpo_front, grpo, ppo, reinforce
from purejaxgdpo.core import budget, devices, moments, optimizers
from purejaxgdpo.core.minibatches import Samples

ALL = [ppo, gdpo, gdpo_front, a2c, reinforce, grpo]


def each(algorithms):
    return pytest.mark.parametrize("algorithm", algorithms, ids=lambda module: module.PRESETS)


def small(algorithm, **more):
    """Six updates of 16 environments × 8 steps."""
    settings = {"rollout_steps": 8, "epochs": 2, "minibatches": 2, "warmup_steps": 128}
    known = {name: value for name, value in settings.items() if name in algorithm.Config.__dataclass_fields__}
    return {"total_steps": 6 * 128, "num_envs": 16, "hidden_sizes": (8,), **known, **more}


@each(ALL)
def test_nans_the_schedule_and_a_learning_rate_of_zero(algorithm):
    state, metrics = train_each(algorithm, probes.flaky(), [0.0, 0.01], lambda x: small(algorithm, learning_rate=x))
    assert metrics["invalid_steps"][1].sum() > 10
    assert np.isfinite(flat(state.actor)).all()
    assert np.abs(flat(state.actor, 0) - flat(state.actor, 1)).max() > 0.005

    learning = 5 if algorithm in (ppo, gdpo, gdpo_front) else 6
    expected = [0] * (6 - learning) + [0.01 * (1 - i / learning) for i in range(learning)]
    np.testing.assert_allclose(metrics["learning_rate"][1], expected, rtol=1e-5)

    if "kl" in metrics:  # The normaliser moves between updates, but never inside one.
        assert state.observation_stats.mean.all()
        assert np.abs(metrics["kl"][0]).max() < 1e-7 < metrics["kl"][1].max()


@each([ppo, gdpo, a2c])
def test_an_exact_critic_gives_zero_advantage_at_the_time_limit(algorithm):
    env = probes.Counter(limit=3)
    config = algorithm.Config(**small(algorithm, gamma=0.9, reward_weights={"one": 1.0, "count": 0.0}))

    def advantages(key):
        state = algorithm.init(config, env, key)
        # The value heads start at zero, so the values are the returns' mean: here 1 / (1 − γ).
        state = state.replace(return_stats=state.return_stats._replace(mean=jnp.full_like(state.return_stats.mean, 10)))
        if algorithm is a2c:
            state, steps = a2c.roll_out(config, env, state, key)
            return steps.truncated, a2c.estimate_advantages(config, env, state, steps).advantages
        nets, groups = nets_of(algorithm, config, env), [gdpo.make_groups(config, env)] if algorithm is gdpo else []
        state, steps = algorithm.roll_out(config, env, nets, state, key)
        ones, clock = jnp.ones((8, 16, nets.critic.heads)), budget.clock(config, env, 3)
        return steps.truncated, algorithm.estimate_advantages(
            config, *groups, nets, state, ones, steps, clock
        ).advantages

    truncated, advantage = jax.jit(advantages)(jax.random.key(0))
    assert truncated.sum() > 30
    np.testing.assert_allclose(advantage, 0, atol=1e-5)


def test_the_bootstrap_uses_the_last_observation_and_not_the_reset_one():
    env = probes.Counter(limit=3)
    config = ppo.Config(**small(ppo, gamma=0.5, gae_lambda=0.0, hidden_sizes=(), normalize_observations=False))

    def advantages(key):
        critic = {"params": {"output": {"kernel": jnp.ones((1, 1)), "bias": jnp.zeros(1)}}}  # V(s) = s
        nets, clock = ppo.make_networks(config, env), budget.clock(config, env, 3)
        state, steps = ppo.roll_out(config, env, nets, ppo.init(config, env, key).replace(critic=critic), key)
        return steps, ppo.estimate_advantages(config, nets, state, steps.rewards[..., :1], steps, clock).advantages

    steps, advantage = jax.jit(advantages)(jax.random.key(0))
    np.testing.assert_allclose(advantage[steps.length == 3], 1 + 0.5 * 3 - 2, atol=1e-3)


@pytest.mark.parametrize("algorithm", [ppo, gdpo], ids=["ppo", "gdpo"])
@pytest.mark.slow
def test_a_vmapped_run_matches_the_same_seed_alone(algorithm):
    run = algorithm.make_train(algorithm.Config(**small(algorithm)), envs.make("task/point-robot", max_steps=5))
    keys = jax.random.split(jax.random.key(0), 3)
    together, alone = jax.jit(jax.vmap(run))(keys), jax.jit(run)(keys[1])
    np.testing.assert_allclose(flat(together, 1), flat(alone), rtol=2e-3, atol=2e-4)
    assert np.abs(flat(together[0].actor, 0) - flat(alone[0].actor)).max() > 0.1


def over_two_devices(function, specs):
    """Each device's own results, stacked."""
    mesh = Mesh(jax.devices()[:2], (devices.AXIS,))

    def stacked(*arguments):
        return jax.tree.map(lambda x: jnp.asarray(x)[None], function(*arguments))

    return jax.jit(
        jax.shard_map(stacked, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(devices.AXIS), check_vma=False)
    )


@each(ALL)
@pytest.mark.cpu
def test_the_devices_of_a_split_run_agree_on_everything_but_their_environments(algorithm):
    options = {ppo: {"reward_normalization": "min_max"}, grpo: {"decoupled": True}, gdpo: {"weighting": "adaptive"}}
    run = algorithm.make_train(algorithm.Config(**small(algorithm, **options.get(algorithm, {}))), probes.flaky())
    state, metrics = over_two_devices(run, PartitionSpec())(jax.random.key(0))
    if hasattr(state, "envs"):
        assert state.envs.observation.shape[:2] == (2, 8)
        assert (state.envs.observation[0] != state.envs.observation[1]).all()
        state = state.replace(**dict.fromkeys({"envs", "preferences"} & set(vars(state))))
    np.testing.assert_array_equal(flat((state, metrics), 0), flat((state, metrics), 1))


def test_split_and_unsplit_updates_agree_on_a_fixed_minibatch():
    env, config = probes.flaky(), gdpo.Config(hidden_sizes=(8,), num_envs=2, max_grad_norm=1e9)
    state = jax.jit(lambda key: gdpo.init(config, env, key))(jax.random.key(0))
    draw = np.random.default_rng(0).normal
    samples = Samples(
        *(draw(size=(16, n)) for n in (3, 2, 4)), draw(-3, size=16), *draw(size=(2, 16, 2)), np.arange(16) > 2
    )

    def step(samples):
        losses, learner = (gdpo.actor_loss, gdpo.critic_loss), ((state.actor, state.critic), state.opt_states)
        learner, metrics = optimizers.step(
            losses, (config, nets_of(gdpo, config, env)), 0.01, config.max_grad_norm, learner, samples
        )
        norms = metrics["actor_grad_norm"], metrics["critic_grad_norm"]
        return learner, norms, moments.measure(samples.advantages, samples.valid)

    split = over_two_devices(step, PartitionSpec(devices.AXIS))(samples)
    np.testing.assert_allclose(flat(split, 1), flat(jax.jit(step)(samples)), rtol=1e-4, atol=1e-6)


def test_the_actor_never_sees_the_privileged_observation():
    env, config = probes.Privileged(), ppo.Config(**small(ppo))
    state, _ = train(ppo, env, **small(ppo))
    act = ppo.policy(config, env, state).act
    plain, secret, public = (act((), jnp.zeros(7).at[i].set(x), None)[1] for i, x in [(0, 0), (5, 9), (1, 9)])
    assert (plain == secret).all() and (plain != public).all()
    assert state.critic["params"]["hidden_0"]["kernel"].shape == (7, 8)


@each(ALL)
@pytest.mark.parametrize("name", [pytest.param("task/verifier", marks=pytest.mark.slow), "task/point-robot"])
def test_training_lowers_for_cuda_and_tpu_with_no_callback_and_no_float64(algorithm, name):
    env = envs.make(name, max_steps=8)
    run = jax.jit(jax.vmap(algorithm.make_train(algorithm.Config(**small(algorithm)), env)))
    text = jax.export.export(run, platforms=["cuda", "tpu"])(jax.random.split(jax.random.key(0), 2)).mlir_module()
    assert "stablehlo.while" in text
    assert not re.search(r"custom_call @\S*callback|xf64|<f64|stablehlo\.(send|recv|infeed|outfeed)", text)


def test_the_warm_up_fits_in_the_budget():
    env = probes.Counter()

    def warmup(**settings):
        return budget.warmup_updates(gdpo.Config(**settings), env)

    assert warmup(num_envs=4, total_steps=10**7) == 64
    assert warmup(num_envs=4, total_steps=128 * 100) == 5
    assert warmup(num_envs=4096) == 1
    assert warmup(warmup_steps=0) == 0
    assert budget.num_updates(gdpo.Config(total_steps=3 * 4096 - 1), env) == 2


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [gdpo, ppo, a2c, reinforce, grpo])
def test_an_idle_squashed_action_settles_where_its_entropy_is_highest(algorithm):
    env = probes.Bandit(lambda action, key: {"pay": 0.0 * action[0]})
    sizes = {"num_envs": 64, "rollout_steps": 1, "hidden_sizes": (4,), "minibatches": 1}
    settings = sizes | {"squash_actions": True, "entropy_coef": 0.1, "initial_std": 0.3, "learning_rate": 0.03}
    config = algorithm.Config(**{name: x for name, x in settings.items() if hasattr(algorithm.Config, name)})
    config = dataclasses.replace(config, total_steps=300 * budget.steps_per_update(config, env))
    state, metrics = jax.jit(algorithm.make_train(config, env))(jax.random.key(0))
    assert np.exp(state.actor["params"]["log_std"]) == pytest.approx(0.87, abs=0.1)
    assert 0.66 < metrics["entropy"][-1] / env.action_space.size < np.log(2)  # That of a uniform action.


def test_a_third_network_is_trained_and_a_missing_loss_is_an_error():
    def loss(params, samples):
        return jnp.sum(params**2), {}

    params = (jnp.ones(1),) * 3
    (stepped, _), metrics = optimizers.step((loss,) * 3, (), 0.1, 1.0, (params, optimizers.start(*params)), None)
    np.testing.assert_allclose(stepped, 0.9, rtol=1e-4)
    assert metrics["network_2_loss"] == 1
    with pytest.raises(ValueError, match="zip"):
        optimizers.step((loss,) * 2, (), 0.1, 1.0, (params, optimizers.start(*params)), None)
