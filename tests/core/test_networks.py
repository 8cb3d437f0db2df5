"""The GRU, the encoder, and the other settings of the networks."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import probes
import pytest
from helpers import PROBES, assert_same_run, cli, mean_return, saved_arrays, summary, train
from scipy import signal

import purejaxgdpo
from purejaxgdpo import InputError, envs
from purejaxgdpo.algorithms import gdpo, gdpo_front, ppo
from purejaxgdpo.core import budget, minibatches, networks, optimizers
from purejaxgdpo.core.networks import layers

CUE = ["--env", f"{PROBES}:Cue", "--total-steps=24576", "--num-envs=64", "--rollout-steps=6", "--minibatches=2"]
CUE += ["--hidden-sizes=16", "--memory-size=8", "--learning-rate=1e-2", "--epochs=2"]


def scrambled(tree):
    draw = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.asarray(draw.normal(0, 0.5, x.shape), jnp.float32), tree)


@pytest.fixture(scope="module")
def cue(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cue") / "run"
    assert cli("train", "ppo", *CUE, "--memory=gru", "--checkpoint-seconds=0", "--out", folder).code == 0
    return folder


@pytest.mark.slow
def test_a_gru_solves_a_task_that_needs_memory_and_exports_it(cue):
    assert mean_return(cue) > 0.8  # With no memory, 0 is the best.
    assert "next_memory" in cli("export", cue).out
    session, policy = onnxruntime.InferenceSession(cue / "policy.onnx"), purejaxgdpo.load_policy(cue)
    theirs, ours = np.zeros((2, 8), np.float32), None
    for time in range(4):
        observation = np.array([[sign * (time == 0), time / 4] for sign in (-1, 1)], np.float32)
        exported, theirs = session.run(None, {"observation": observation, "memory": theirs})
        action, ours = policy.step(observation, ours)
        np.testing.assert_allclose(exported, action, atol=1e-5)
    assert exported[0] < -0.8 < 0.8 < exported[1]
    with pytest.raises(purejaxgdpo.InputError, match="has a memory"):
        policy(observation)


@pytest.mark.slow
def test_the_memory_survives_a_resume(cue, tmp_path):
    folder = shutil.copytree(cue, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints" / "wave-0" / "update-64")
    assert saved_arrays(folder)["memory/actor"].any() and cli("resume", folder).code == 0
    assert_same_run(folder, cue)


def test_memory_follows_episodes_across_rollouts_and_at_a_time_limit():
    """Counter's observation is its step count, so each step's memory and values can be unrolled on their own."""
    env, config = probes.Counter(limit=5), ppo.Config(num_envs=4, rollout_steps=4, memory="gru", memory_size=3)
    config = config.replace(hidden_sizes=(), normalize_observations=False, gamma=0.5, gae_lambda=0.0)
    nets = ppo.make_networks(config, env)

    @jax.jit
    def second_rollout(state):
        state, *_ = ppo.roll_out(config, env, nets, state, jax.random.key(0))
        state, *_ = ppo.roll_out(config, env, nets, state, jax.random.key(1))
        after, steps = ppo.roll_out(config, env, nets, state, jax.random.key(2))
        unpaid, clock = 0 * steps.rewards[..., :1], budget.clock(config, env, 99)
        advantages = ppo.estimate_advantages(config, nets, after, unpaid, steps, clock).advantages
        rows = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(16, -1), (steps.observation, steps.memory))
        return steps.logits, advantages[..., 0], steps, nets.actor.apply(state.actor, *rows, 4)

    state = jax.jit(lambda: ppo.init(config, env, jax.random.key(0)))()
    state = state.replace(actor=scrambled(state.actor), critic=scrambled(state.critic))
    logits, advantages, steps, replayed = second_rollout(state)

    def unrolled(params):
        cell, output, memory, outputs = params["params"]["gru"], params["params"]["output"], np.zeros(3), []
        for x in np.arange(6.0)[:, None]:
            new, old = (
                {gate: part @ cell[side + gate]["kernel"] + cell[side + gate].get("bias", 0) for gate in "rzn"}
                for side, part in (("i", x), ("h", memory))
            )
            reset, keep = (1 / (1 + np.exp(-new[gate] - old[gate])) for gate in "rz")
            memory = keep * memory + (1 - keep) * np.tanh(new["n"] + reset * old["n"])
            outputs.append(np.concatenate([x, memory]) @ output["kernel"] + output["bias"])
        return np.array(outputs)

    times, values = np.asarray(steps.observation[..., 0], int), unrolled(jax.device_get(state.critic))[:, 0]
    assert steps.truncated[:-1].any() and times[0].any()
    np.testing.assert_allclose(logits, unrolled(jax.device_get(state.actor))[times], atol=1e-5)
    np.testing.assert_allclose(advantages, 0.5 * values[times + 1] - values[times], atol=2e-3)
    np.testing.assert_allclose(replayed, logits.swapaxes(0, 1).reshape(16, -1), atol=1e-5)


def test_minibatches_of_sequences_keep_each_rollout_whole():
    def step(seen, part):
        return jnp.concatenate([seen[6:], part]), {}

    samples = jnp.arange(3)[:, None] + 10 * jnp.arange(4)
    passes = {"epochs": 1, "minibatches": 2, "sequences": True}
    seen = minibatches.train(step, jnp.zeros(12, int), samples, jax.random.key(0), **passes)[0]
    assert sorted(seen.reshape(4, 3).tolist()) == samples.T.tolist()


@jax.default_matmul_precision("highest")
def test_the_encoder_is_a_convolution():
    network = networks.Critic(1, (), "relu", stem=networks.Stem((layers.Image(1, (4, 5, 2)),)))
    x = np.random.default_rng(0).normal(size=42).astype(np.float32)
    weights = scrambled(jax.eval_shape(network.init, jax.random.key(0), x))
    conv, output = (jax.device_get(weights["params"][name]) for name in ("conv_0_0", "output"))
    filters = conv["kernel"].T.reshape(-1, 3, 3, 2)
    maps = np.concatenate([signal.correlate(x[1:41].reshape(4, 5, 2), f, "valid") for f in filters], axis=-1)
    features = np.concatenate([x[:1], np.maximum(maps + conv["bias"], 0).ravel(), x[41:]])
    np.testing.assert_allclose(network.apply(weights, x), features @ output["kernel"] + output["bias"], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["gdpo-front", "gdpo", "ppo"])
def test_all_settings_together_train_and_export(algorithm, tmp_path):
    sizes = [
        "--total-steps=96",
        "--num-envs=4",
        "--rollout-steps=4",
        "--minibatches=2",
        "--epochs=1",
        "--memory-size=4",
    ]
    settings = ["--encoder=conv", "--memory=gru", "--state-dependent-std", "--kl-target=0.01", "--learning-rate=1e-2"]
    more = ["--hidden-sizes=8", "--critic-sizes", "5", "3", "--eval-episodes=2", "--devices-per-run=2"]
    assert cli("train", algorithm, "--env", f"{PROBES}:Camera", *sizes, *settings, *more, "--out", tmp_path).code == 0
    arrays = saved_arrays(tmp_path)
    assert arrays["critic/params/hidden_1/kernel"].shape == (1, 5, 3) and arrays["memory/critic"].shape == (1, 4, 4)
    assert arrays["actor/params/log_std_output/kernel"].any() and arrays["rate_factor"] != 1
    assert "critic/params/conv_2_0/kernel" in arrays and "actor/params/conv_2_0/kernel" not in arrays
    assert cli("export", tmp_path).code == 0  # It compares ONNX Runtime with JAX.
    if algorithm != "gdpo-front":
        assert json.loads(cli("evaluate", tmp_path, "--json").out)["runs"] == summary(tmp_path)["runs"]
        assert cli("render", tmp_path, "--steps=2").code == 0


def test_the_rate_follows_the_kl():
    kls, factor = jnp.array([0.004, 0.01, 0.021, 0.0]), optimizers.first_factor(0.01)
    after = optimizers.next_factor(factor, kls, 0.01, jnp.array([False, False, False, True]))
    np.testing.assert_allclose(optimizers.rate(0.3, True, jnp.array(0.5), after), [0.45, 0.3, 0.2, 0.3], rtol=1e-6)


@pytest.mark.parametrize(
    ("algorithm", "settings", "cause"),
    [
        (ppo, {"encoder": "conv"}, "a picture"),
        (gdpo_front, {"memory": "gru", "num_envs": 12}, "must divide num_envs"),
        (gdpo, {"memory": "gru", "kl_reference": "frozen"}, "keeps no memory"),
    ],
)
def test_what_cant_work_gets_a_message(algorithm, settings, cause):
    with pytest.raises(InputError, match=cause):
        train(algorithm, probes.Cue(), **settings)


@pytest.mark.slow
def test_a_kl_target_is_held_from_a_rate_that_is_too_high_or_too_low():
    for rate in (2e-4, 2e-2):
        settings = {"total_steps": 2e5, "learning_rate": rate, "kl_target": 0.005}
        assert 0.0025 < np.median(train(ppo, envs.make("Pendulum-v1"), **settings)[1]["kl"][20:]) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("memory", "solved"), [("gru", True), ("none", False)])
def test_memory_chain_needs_the_gru(memory, solved, tmp_path, optimised):
    words = ["--env", "MemoryChain-bsuite", "--total-steps=1e5", "--memory", memory]
    words += ["--memory-size=16"] * (memory == "gru")
    assert cli("train", "gdpo", *words, "--eval-episodes=256", "--out", tmp_path).code == 0
    assert mean_return(tmp_path) > 0.95 if solved else abs(mean_return(tmp_path)) < 0.3
