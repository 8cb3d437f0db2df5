"""Brax's PPO. It spreads its environments over as many devices as JAX has."""

import contextlib
import functools
import time

import jax
import numpy as np
import work
from brax import envs
from brax.training import acting
from brax.training.agents.ppo import networks, train

STRETCHES = 4  # The first two may include compiling, so the steady rate is that of the last two.


def replicated(tree: object, devices: list[jax.Device]) -> object:
    """Brax still calls jax.device_put_replicated, which JAX has removed."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("i",)), jax.P("i"))
    return jax.tree.map(lambda x: jax.device_put(np.stack([x] * len(devices)), sharding), tree)


jax.device_put_replicated = replicated
job = work.received()
if job.env.startswith("brax/"):
    env = envs.get_environment(job.env.removeprefix("brax/"), backend="positional")
    wrap, inputs = envs.training.wrap, {}
else:
    from mujoco_playground import wrapper
    from summed import Summed

    import purejaxgdpo.envs

    env = purejaxgdpo.envs.make(job.env, kernel=False).source  # The task's own object, loaded with no download.
    env = env if job.env.startswith("playground/") else Summed(env)
    wrap, inputs = wrapper.wrap_for_brax_training, {"value_obs_key": "privileged_state"}
marks: list[tuple[float, int]] = []
turn = contextlib.ExitStack()


def mark(steps: int, *_: object) -> None:
    """Before the first stretch, and after each."""
    marks.append((time.monotonic(), int(steps)))
    if len(marks) == STRETCHES - 1:
        turn.enter_context(work.alone())
        marks.append((time.monotonic(), int(steps)))


began = time.monotonic()
make_policy, params, _ = train.train(
    env,
    num_timesteps=job.steps,
    episode_length=1000,
    num_envs=job.num_envs,
    unroll_length=job.rollout_steps,
    batch_size=job.num_envs // job.minibatches,
    num_minibatches=job.minibatches,
    num_updates_per_batch=work.EPOCHS,
    learning_rate=work.LEARNING_RATE,
    discounting=0.99,
    clipping_epsilon=0.2,
    normalize_observations=True,
    network_factory=functools.partial(
        networks.make_ppo_networks,
        policy_hidden_layer_sizes=work.HIDDEN_SIZES,
        value_hidden_layer_sizes=work.HIDDEN_SIZES,
        activation=jax.nn.tanh,
        **inputs,
    ),
    wrap_env_fn=wrap,
    num_evals=STRETCHES + 1,
    run_evals=False,
    policy_params_fn=mark,
)
turn.close()
rate = (marks[-1][1] - marks[-3][1]) / (marks[-1][0] - marks[-3][0])
evaluator = acting.Evaluator(wrap(env), make_policy, work.EVAL_EPISODES, 1000, 1, jax.random.PRNGKey(0))
work.report(
    compile_seconds=marks[2][0] - began - marks[2][1] / rate,
    steps_per_second=rate,
    final_return=evaluator.run_evaluation(params, {})["eval/episode_reward"],
)
