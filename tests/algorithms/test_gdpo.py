import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from helpers import flat, nets_of, train, train_each
from hypothesis import given
from hypothesis import strategies as st
from test_ppo import ACTOR

from purejaxgdpo import envs
from purejaxgdpo.algorithms import gdpo, ppo
from purejaxgdpo.core.minibatches import Samples

SMALL = {
    "total_steps": 5 * 256,
    "num_envs": 16,
    "rollout_steps": 16,
    "epochs": 2,
    "minibatches": 2,
    "hidden_sizes": (16,),
}
FIXED = SMALL | {"weighting": "fixed"}
PENDULUM = {"task": ["angle", "speed"], "effort": ["control"]}
THREE_TERMS = probes.Bandit(lambda action, key: {"a": action[0], "b": action[1], "c": -action[0]})
NETS = nets_of(gdpo, gdpo.Config(hidden_sizes=()), probes.TinyMDP())
SAMPLES = Samples(
    observation=jnp.eye(2),
    action=jnp.array([0, 1]),  # With ratios 1.5 and 0.5.
    logits=jnp.zeros((2, 2)),
    log_prob=jnp.log(jnp.full(2, 0.5)),
    reference_logits=None,
    advantages=jnp.array([[2.0, -1.0], [1.0, -4.0]]) * jnp.array([1.0, 0.5]),
    targets=jnp.array([[1.0, 0.0], [0.0, 3.0]]),
    valid=jnp.ones(2, bool),
)


@pytest.mark.parametrize(
    ("settings", "reference", "expected"),
    [
        ({"kl_coef": 0}, None, -((1.2 * 2 + 0.5 * 1.5 * -1) + (0.5 * 1 + 0.5 * 0.8 * -4)) / 2),
        ({"kl_coef": 0, "combination": "sum_then_clip"}, None, -(1.2 * 1.5 + 0.8 * -1) / 2),
        ({"kl_coef": 2}, None, -0.275 + 2 * (0.75 * np.log(1.5) + 0.25 * np.log(0.5))),
        ({"kl_coef": 2}, [0.25, 0.75], -0.275 + 2 * 0.5 * np.log(3)),
    ],
)
def test_the_actors_loss_by_hand(settings, reference, expected):
    samples = SAMPLES._replace(reference_logits=reference and jnp.log(jnp.array([reference] * 2)))
    config = gdpo.Config(hidden_sizes=(), **settings)
    loss, metrics = gdpo.actor_loss(ACTOR, config, NETS, samples)
    assert loss == pytest.approx(expected, abs=1e-5)
    np.testing.assert_array_equal(metrics["clip_fraction"], [0.5, 0.5])


def test_the_critics_loss_by_hand():
    critic = {"params": {"output": {"kernel": jnp.zeros((2, 2)), "bias": jnp.ones(2)}}}
    config = gdpo.Config(hidden_sizes=())
    assert (
        gdpo.critic_loss(critic, config, nets_of(gdpo, config, probes.Counter()), SAMPLES)[0] == 0.5 * (1 + 1 + 4) / 2
    )


@given(st.floats(0.5, 1.5), st.lists(st.floats(-3, 3), min_size=2, max_size=2))
def test_the_two_combinations_differ_only_while_the_clip_is_active(ratio, advantages):
    samples = SAMPLES._replace(
        log_prob=jnp.log(jnp.array([0.75, 0.25]) / ratio), advantages=jnp.array([advantages] * 2)
    )
    apart, together = (
        -gdpo.actor_loss(ACTOR, gdpo.Config(hidden_sizes=(), combination=name), NETS, samples)[0]
        for name in ("clip_then_sum", "sum_then_clip")
    )
    assert apart <= together + 1e-5
    assert abs(ratio - 1) > 0.2 or abs(apart - together) < 1e-5


def counted(**settings):
    """The metrics of a run whose advantages are its rewards, 1 to 4 in turn: the critic stays at 0 and γ is 0."""
    env = probes.Counter(limit=1000, falls_at=4)
    config = gdpo.Config(**FIXED, gamma=0.0, learning_rate=0.0, warmup_steps=0, **settings)

    def run(key):
        def step(state, i):
            now = config.replace(reward_weights={"count": 1.0 + i})  # So the second batch's are twice the first's.
            return gdpo.update(now, env, state.replace(critic=first.critic, return_stats=first.return_stats), key, i)

        first = gdpo.init(config, env, key)
        first = first.replace(envs=first.envs._replace(limit=jnp.full(16, 1000)))
        return jax.lax.scan(step, first, jnp.arange(2))[1]

    return jax.jit(run)(jax.random.key(0))


@pytest.mark.parametrize(("after", "used_mean"), [(False, (0.5 * 2.5 + 5) / 1.5), (True, 2.5)])
def test_the_batch_is_folded_in_before_or_after_its_update(after, used_mean):
    metrics = counted(fold_after_update=after, ema_decay=0.5)
    np.testing.assert_allclose(metrics["groups/count/mu"], [2.5, used_mean], rtol=1e-5)


def test_by_default_fixed_weights_have_no_average_that_could_lag():
    np.testing.assert_allclose(counted()["groups/count/mu"], [2.5, 5], rtol=1e-5)


def test_without_normalisation_the_logged_deviation_is_the_raw_one():
    metrics = counted(normalization="none")
    np.testing.assert_allclose(metrics["groups/count/advantage_std"], np.sqrt(1.25) * np.array([1, 2]), rtol=1e-5)


def test_a_shared_scale_keeps_the_rewards_own_ratios():
    env = probes.Bandit(lambda action, key: {"a": 3 * action[0], "b": 4 * action[0], "silent": 0.0})
    _, metrics = train(gdpo, env, **FIXED, normalization="shared", gamma=0.0, learning_rate=0.0)
    deviations = [metrics[f"groups/{name}/advantage_std"][0] for name in env.terms]
    np.testing.assert_allclose(deviations, [0.6, 0.8, 0], atol=1e-4)


def test_a_batch_with_no_reward_in_it_never_sets_a_scale():
    env = probes.Bandit(lambda action, key: {"dense": action[0], "goal": 10.0 * (jax.random.uniform(key) < 0.001)})
    _, metrics = train_each(gdpo, env, [0.99, 0.0], lambda x: FIXED | {"total_steps": 60 * 256, "ema_decay": x})
    deviation, sigma, stale = (np.array(metrics[f"groups/goal/{x}"]) for x in ("advantage_std", "sigma", "reestimated"))
    empty = deviation * sigma < 0.3  # One goal among 256 steps alone has a deviation of 0.6.
    empty[:, 0] = False
    assert 20 < empty[0].sum() < 55 and metrics["groups/goal/weight"][empty].mean() > 0.5
    assert deviation[empty].max() < 0.3 and not stale[empty].any()
    assert (sigma == np.roll(sigma, 1, axis=1))[empty].all()


def test_one_group_gives_ppos_update():
    env = envs.make("gymnax/Pendulum-v1")
    matched = {
        "groups": {"all": env.terms},
        "ema_decay": 0.0,
        "kl_coef": 0.0,
        "drift_ratio": None,
        "weighting": "fixed",
    }
    ours, theirs = train(gdpo, env, **SMALL, **matched)[0], train(ppo, env, **SMALL)[0]
    np.testing.assert_allclose(flat((ours.actor, ours.critic)), flat((theirs.actor, theirs.critic)), atol=2e-5)
    assert np.abs(ours.actor["params"]["log_std"]) > 1e-3


def test_a_groups_scale_changes_ppos_update_and_not_gdpos():
    env, scales = envs.make("gymnax/Pendulum-v1"), [1.0, 1e-4, 1e4]

    def moved(algorithm, **more):
        state, _ = train_each(
            algorithm, env, scales, lambda x: {**SMALL, **more, "reward_weights": {"angle": x, "speed": x}}
        )
        return [np.abs(flat(state.actor, row) - flat(state.actor, 0)).max() for row in (1, 2)]

    assert max(moved(gdpo, groups=PENDULUM, weighting="fixed")) < 2e-5
    assert max(moved(ppo)) > 5e-3


def test_the_order_of_names_changes_nothing():
    def program(groups, weights):
        config = gdpo.Config(**SMALL, groups=groups, group_weights=weights)
        return jax.jit(gdpo.make_train(config, THREE_TERMS)).lower(jax.random.key(0)).as_text()

    written = program({"x": ["a", "b"], "y": ["c"]}, {"x": 1.0, "y": 0.2})
    assert written == program({"y": ["c"], "x": ["b", "a"]}, {"y": 0.2, "x": 1.0})
    assert written != program({"x": ["a", "b"], "y": ["c"]}, {"y": 1.0, "x": 0.2})


@pytest.mark.parametrize("ends", [False, True])
def test_silent_groups_add_no_gradient_and_an_alive_bonus_speaks_while_episodes_end(ends):
    env = probes.Bandit(lambda action, key: {"gain": action[0], "zero": 0.0, "alive": 0.3}, ends=ends)
    weights = [[1, 1, 1], [1, 50, 1], [1, 1, 50], [0, 1, 1]]
    state, metrics = train_each(
        gdpo, env, weights, lambda w: {**FIXED, "group_weights": dict(zip(env.terms, w, strict=True))}
    )
    assert metrics["groups/zero/silent"].all() and not metrics["groups/gain/silent"].any()
    assert (metrics["groups/alive/silent"] != ends).all()
    assert (flat(state.actor, 0) == flat(state.actor, 1)).all()
    assert (flat(state.actor, 0) == flat(state.actor, 2)).all() != ends
    assert (metrics["actor_grad_norm"][3].max() < 1e-6) != ends


def test_an_unmuted_constant_reward_moves_the_actor():
    env = probes.Bandit(lambda action, key: {"alive": 0.3, "gain": action[0]}, ends=False)
    _, metrics = train(gdpo, env, **FIXED, mute_silent_groups=False, group_weights={"gain": 0.0})
    assert not metrics["groups/alive/silent"].any() and metrics["actor_grad_norm"].max() > 1e-3


@pytest.mark.parametrize("settings", [{"weighting": "fixed"}, {"task": ("time",)}])
def test_a_task_that_is_all_silent_still_moves_the_actor_and_sets_no_scale(settings):
    costs = {"effort": 1.0} if "task" in settings else {}
    env = probes.Bandit(lambda action, key: {"time": -1.0} | dict.fromkeys(costs, -(action[0] ** 2)))
    state, metrics = train(gdpo, env, **SMALL, **settings)
    assert metrics["groups/time/weight"].min() > 0.1 and metrics["actor_grad_norm"].max() > 1e-3
    assert state.advantage_stats.weight[-1] == 0


def test_the_warm_up_sets_every_statistic_and_moves_no_weight():
    env = probes.Counter(limit=1000, falls_at=4)
    config = gdpo.Config(**SMALL, gamma=0.5, gae_lambda=0.0, warmup_steps=512, reward_weights={"count": 1.0})

    def warm_up(key):
        first = gdpo.init(config, env, key)
        first = first.replace(envs=first.envs._replace(limit=jnp.full(16, 1000)))
        return first, jax.lax.scan(lambda state, i: gdpo.update(config, env, state, key, i), first, jnp.arange(2))[0]

    first, state = jax.jit(warm_up)(jax.random.key(0))
    np.testing.assert_array_equal(flat(state.actor), flat(first.actor))
    sums = np.array([[3.25, 1.875], [4.5, 1.75], [5, 1.5], [4, 1]])  # The discounted sums of `count` and of `one`.
    np.testing.assert_allclose(
        [state.return_stats.mean, state.return_stats.std], [sums.mean(0), sums.std(0)], rtol=1e-4
    )
    np.testing.assert_allclose(
        [state.advantage_stats.mean, state.advantage_stats.variance], [[2.5, 1], [1.25, 0]], atol=1e-4
    )
    np.testing.assert_allclose([state.observation_stats.mean, state.observation_stats.variance], [[1.5], [1.25]])


def test_a_frozen_reference_holds_the_policy_near_its_start():
    settings = {**SMALL, "total_steps": 30 * 256, "learning_rate": 0.01, "kl_reference": "frozen"}
    state, metrics = train_each(gdpo, THREE_TERMS, [0.0, 10.0], lambda x: {**settings, "kl_coef": x})
    free, held = metrics["reference_kl"][:, -1]
    assert held < 0.02 and free > 0.3
    assert not state.reference[1].weight.any() and state.observation_stats.weight.all()  # It keeps its own normaliser.


def test_adaptive_weights_strengthen_a_sparse_group():
    env = probes.Bandit(lambda action, key: {"dense": action[0], "sparse": jax.random.uniform(key) < 0.01})
    _, metrics = train(gdpo, env, **SMALL | {"total_steps": 20 * 256}, gamma=0.5, weighting="adaptive")
    dense, sparse = metrics["groups/dense/weight"][-1], metrics["groups/sparse/weight"][-1]
    assert sparse > 1.5 * dense
    assert dense + sparse == pytest.approx(2)


def test_the_statistics_recover_from_a_100_fold_jump_by_themselves_or_on_request():
    env = envs.make("gymnax/Pendulum-v1")
    config = gdpo.Config(total_steps=10**6, num_envs=64, rollout_steps=16, hidden_sizes=(16,), groups=PENDULUM)
    config = config.replace(weighting="fixed", ema_decay=0.99)

    def deviations(jump, drift_ratio, request):
        def step(state, i):
            now = config.replace(reward_weights={"control": jnp.where(i < 40, 1.0, jump)}, drift_ratio=drift_ratio)
            state = gdpo.reestimate(state, request & (i == 40))
            state, metrics = gdpo.update(now, env, state, jax.random.key(i), i)
            return state, metrics["groups/effort/advantage_std"]

        return jax.lax.scan(step, gdpo.init(config, env, jax.random.key(0)), jnp.arange(46))[1][40:]

    cases = [
        (100.0, config.drift_ratio, False),
        (100.0, 1e9, True),
        (100.0, 1e9, False),
        (0.01, config.drift_ratio, False),
    ]
    by_drift, by_request, left_alone, down = jax.jit(jax.vmap(deviations))(*map(jnp.array, zip(*cases, strict=True)))
    assert np.abs(by_drift[:5] - 1).max() < 0.3 and np.abs(by_request[:5] - 1).max() < 0.3
    assert down.min() > 1 / 3.1  # After a fall, the advantage is the old critic's error, which keeps shrinking.
    assert left_alone[0] > 2
