"""Environments as kernels: the same results as JAX's, or a notice."""

import json
import re
import shutil

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from helpers import PROBES, ROOT, SMALL, assert_same_run, cli, flat, play, replay
from jax.sharding import Mesh, PartitionSpec

from purejaxgdpo import InputError, envs
from purejaxgdpo.algorithms import ppo
from purejaxgdpo.envs.adapters import brax_tasks
from purejaxgdpo.envs.backends import kernel_use
from purejaxgdpo.envs.protocol import run_with
from purejaxgdpo.envs.rollout import batch, stepping
from purejaxgdpo.kernels import build, cache, fingerprint, gpu, kernel, machine
from purejaxgdpo.kernels.rules import elementwise
from purejaxgdpo.runner.experiment import plan

KEY = jax.random.key(0)
CALL, UNREAD = ("xla.gpu.ptx", "tensor<1xui8>") if gpu.is_default() else ("purejaxgdpo_kernel_", "tensor<0xui8>")


@pytest.fixture(scope="module")
def pendulum():
    """With and without the kernel."""
    return [envs.make("brax/inverted_pendulum", backend="spring", kernel=wanted) for wanted in (True, False)]


def one_step(env):
    return lambda key, action: env.step(key, env.reset(key)[0], action).observation


def paying(function, wanted=None):
    env = probes.Bandit(lambda action, key: {"pay": function(action)})
    run_with(env, kernel=wanted)
    return env


def test_the_kernel_is_the_default_and_gives_jaxs_steps(pendulum):
    ours, theirs = (play(env, 12, num_envs=11) for env in pendulum)
    assert ours.terminated.any()
    np.testing.assert_allclose(flat(ours), flat(theirs), atol=2e-3)
    config = ppo.Config(total_steps=64, num_envs=4, rollout_steps=8, hidden_sizes=())
    unset = envs.make("brax/inverted_pendulum", backend="spring")
    texts = [jax.jit(ppo.make_train(config, env)).lower(KEY).as_text() for env in (unset, pendulum[1])]
    assert [CALL in text for text in texts] == [True, False]


@pytest.mark.slow
@pytest.mark.cpu
def test_it_runs_alone_under_nested_vmaps_and_in_a_shard_map(pendulum):
    step, keys, actions = one_step(pendulum[0]), jax.random.split(KEY, 6), jnp.linspace(-1, 1, 4)[:, None]
    grid = jax.jit(jax.vmap(jax.vmap(step, (None, 0)), (0, None)))(keys, actions)
    np.testing.assert_array_equal(step(keys[5], actions[2]), grid[5, 2])
    spec = PartitionSpec("devices")

    def looped(keys, actions):
        """A scan's carry must vary over the same devices after a step as before it."""
        seen = jax.lax.scan(lambda a, _: (jax.vmap(step)(keys, a)[:, :1], a), actions, length=2)[1][1]
        return seen, jax.grad(lambda a: jax.vmap(step, (None, 0))(KEY, a).sum())(actions)

    sharded = jax.shard_map(looped, mesh=Mesh(jax.devices()[:2], ("devices",)), in_specs=spec, out_specs=spec)
    seen, slopes = jax.jit(sharded)(keys[:4], actions)
    np.testing.assert_array_equal(seen[:, 0], grid[np.arange(4), np.arange(4), 0])
    assert np.abs(slopes).max() > 0.1


@pytest.mark.cpu
def test_threads_change_no_result(pendulum, monkeypatch):
    keys, results = jax.random.split(KEY, 3001), []
    for cores in (1, 4):
        monkeypatch.setattr(machine, "cores", lambda cores=cores: cores)
        step = jax.jit(jax.vmap(one_step(pendulum[0]), (0, None)))
        assert f"dense<[3001, {cores - 1}]>" in step.lower(keys, jnp.ones(1)).as_text()
        results += [step(keys, jnp.ones(1)) for _ in range(10)]
    assert (np.array(results) == results[0]).all()


@pytest.mark.slow
def test_derivatives_through_a_step_are_jaxs(pendulum):
    def derivatives(env):
        step = jax.vmap(one_step(env), (None, 0))
        return jax.jit(
            lambda a: (jax.grad(lambda a: step(KEY, a).sum())(a), jax.jvp(lambda a: step(KEY, a), (a,), (a,)))
        )

    ours, theirs = (flat(derivatives(env)(jnp.array([[0.3], [-0.5]]))) for env in pendulum)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert abs(ours[0]) > 0.1


@pytest.mark.parametrize("platform", ["cuda", "tpu", "cpu"])
def test_other_devices_and_exports_get_jaxs_physics(pendulum, platform):
    config = ppo.Config(total_steps=64, num_envs=4, rollout_steps=8, hidden_sizes=())
    text = jax.export.export(jax.jit(ppo.make_train(config, pendulum[0])), platforms=[platform])(KEY).mlir_module()
    assert CALL not in text and "stablehlo.atan2" in text


def test_a_nan_anywhere_in_what_a_step_reads_is_caught(pendulum):
    def broken(env):
        def with_nan(at):
            episode = stepping.begin(env, KEY)
            numbers, unflatten = jax.flatten_util.ravel_pytree(episode.state.pipeline_state)
            state = episode.state.replace(pipeline_state=unflatten(numbers.at[at].set(jnp.nan)))
            return stepping.advance(env, episode._replace(state=state), jnp.zeros(1), KEY, 9)[1].broken

        return jax.jit(jax.vmap(with_nan))(jnp.arange(200))

    ours, theirs = map(broken, pendulum)
    assert 20 < theirs.sum() < 200 and (ours >= theirs).all()


def test_a_derivative_through_a_kernel_follows_the_functions_own_rule():
    env = paying(lambda action: action[0] ** 3 + jax.lax.stop_gradient(action[1]), True)
    pay = jax.grad(lambda action: stepping.advance(env, stepping.begin(env, KEY), action, KEY, 9)[1].rewards[0])
    np.testing.assert_allclose(jax.jit(jax.vmap(pay))(jnp.array([[2.0, 2], [-1, 2]])), [[12, 0], [3, 0]])


def test_a_small_function_keeps_the_nan_of_zero_times_infinity():
    steps = play(paying(lambda action: 1 + 0.0 / action[0] * 0.0, True), 2, actions=jnp.array([[[1.0, 2]], [[0.0, 2]]]))
    assert steps.broken.ravel().tolist() == [False, True]


UNFIT = {
    "no rule for the operation eigh": lambda action: jnp.linalg.eigvalsh(jnp.diag(action))[0],
    "uses the type bfloat16": lambda action: action.astype(jnp.bfloat16).sum().astype(jnp.float32),
    "callback": lambda action: jax.pure_callback(np.sum, action[0], action, vmap_method="sequential"),
}


@pytest.mark.parametrize("cause", UNFIT)
def test_what_it_lacks_is_one_notice_or_an_error(cause):
    function = UNFIT[cause]
    with pytest.warns(UserWarning, match=cause) as notices:
        ours = play(paying(function), 3)
    assert len(notices) == 1 and "\n" not in str(notices[0].message)
    np.testing.assert_allclose(ours.rewards, play(paying(function, False), 3).rewards, rtol=1e-6)
    with pytest.raises(InputError, match=f"kernel = true.*({cause})"):
        play(paying(function, True), 3)


def test_a_wrong_rule_that_only_a_contact_shows_fails_the_check(monkeypatch):
    monkeypatch.setitem(elementwise.SCALAR_FUNCTIONS, "cbrt", lambda x: x)
    env = probes.Dropped()
    with pytest.warns(UserWarning, match="Dropped.step runs on JAX.*differs from JAX"):
        assert not kernel_use.build(env)
    assert (
        CALL
        not in jax.jit(lambda state: stepping.advance(env, state, 0, KEY, 9)).lower(stepping.begin(env, KEY)).as_text()
    )


def test_a_traced_parameter_and_a_changed_attribute_both_reach_the_step():
    pay = jax.jit(jax.vmap(lambda scale: play(paying(lambda action: scale + 0 * action[0]), 1).rewards))(
        jnp.arange(3.0)
    )
    assert pay.ravel().tolist() == [0, 1, 2]
    env = probes.Counter()
    assert not play(env, 2).terminated.any()
    env.falls_at = 2
    assert play(env, 2).terminated[1]


def test_a_checked_kernel_comes_from_the_cache_unless_that_is_damaged(monkeypatch, tmp_path):
    env, translated, translate = paying(lambda action: 1.2345 * action[0]), [], kernel.translate
    monkeypatch.setattr(cache, "_file", lambda key: tmp_path / fingerprint.digest(key))
    monkeypatch.setattr(build, "translate", lambda *arguments: translated.append(1) or translate(*arguments))
    monkeypatch.setattr(build, "_outcomes", {})
    first = play(env, 3)
    for damaged, total in ((False, 2), (True, 4)):
        for file in tmp_path.iterdir() if damaged else ():
            file.write_bytes(file.read_bytes()[:-1])
        build._outcomes.clear()
        np.testing.assert_array_equal(play(env, 3).rewards, first.rewards)
        assert len(translated) == total


def test_a_rollout_carries_only_what_is_read_and_still_ends_with_the_whole_state(pendulum, monkeypatch):
    def collected(threshold):
        monkeypatch.setattr(batch, "_LARGE_STATE", threshold)
        env, actions = pendulum[0], jax.random.uniform(KEY, (9, 5, 1), minval=-1)
        run = jax.jit(lambda: replay(env, batch.start(env, KEY, 5), actions, KEY))
        return flat(run()), len(re.findall(UNREAD, run.lower().as_text()))

    (whole, few_unread), (pruned, many_unread) = collected(10**9), collected(0)
    np.testing.assert_array_equal(pruned, whole)
    assert many_unread > few_unread


@pytest.mark.slow
def test_a_run_records_its_physics_and_resumes_on_it(tmp_path, monkeypatch):
    made, make = [], plan.make
    monkeypatch.setattr(plan, "make", lambda *arguments: made.append(make(*arguments)) or made[-1])
    for wanted in (True, False):
        folder = tmp_path / str(wanted)
        flags = [
            "--env",
            f"{PROBES}:flaky",
            "--checkpoint-seconds=0",
            *["--env-options", "kernel=false"] * (not wanted),
        ]
        assert cli(*SMALL, *flags, "--out", folder).code == 0
        assert json.loads((folder / "run.json").read_text())["kernel"] is wanted
        stopped = shutil.copytree(folder, tmp_path / f"stopped-{wanted}")
        shutil.rmtree(stopped / "checkpoints" / "wave-0" / "update-12")
        assert cli("resume", stopped).code == 0 and kernel_use.build(made[-1].runs[0].env) is wanted
        assert_same_run(stopped, folder)
    released = shutil.copytree(ROOT / "tests/data/stored/format-1/brax-finished", tmp_path / "released")
    assert cli("resume", released).code == 0 and not kernel_use.build(made[-1].runs[0].env)


def test_insisting_on_a_kernel_that_cannot_be_built_leaves_no_folder(tmp_path):
    result = cli(*SMALL, "--env", f"{PROBES}:spectral", "--env-options", "kernel=true", "--out", tmp_path / "out")
    assert result.code == 2 and "can't be a kernel" in result.err and not (tmp_path / "out").exists()


EVERYTHING = {"mass": [0.5, 2], "friction": [0.5, 2], "gains": [0.5, 2]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"brax/{task}", {}) for task in brax_tasks.TERMS),
        *(
            (f"brax/{task}", {"backend": backend})
            for task in ("hopper", "ant")
            for backend in ("spring", "generalized", "mjx")
        ),
        ("task/walker2d-velocity", {"randomize": EVERYTHING, "action_repeat": 2}),
        ("playground/Go1JoystickFlatTerrain", {"randomize": EVERYTHING}),
        *((f"playground/{task}", {}) for task in ("CartpoleBalance", "CheetahRun", "WalkerRun")),
    ],
    ids=str,
)
def test_a_robots_kernels_pass_their_check(name, options):
    assert kernel_use.build(envs.make(name, kernel=True, **options))


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.cpu
def test_hopper_passes_its_check_at_every_width(lanes, monkeypatch):
    monkeypatch.setenv("PUREJAXGDPO_LANES", str(lanes))
    (step,) = kernel_use.programs(envs.make("brax/hopper"))["step"]
    assert step.kernel(required=True).physics.lanes == lanes
