"""What no trainer can beat here: the bare physics for a Brax task, and the matmul rate for any other."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import work

from purejaxgdpo import envs
from purejaxgdpo.runner import program


def seconds(function: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        began = time.monotonic()
        jax.block_until_ready(function())
        times.append(time.monotonic() - began)
    return float(np.median(times[1:]))


def physics_rate(job: work.Work) -> float:
    """Brax's own `step`, compiled as the command line would: no network, no reset and no learning."""
    source, key = envs.make(job.env).source, jax.random.PRNGKey(0)
    states = jax.jit(jax.vmap(source.reset))(jax.random.split(key, job.num_envs))
    actions = jax.random.uniform(key, (4 * job.rollout_steps, job.num_envs, source.action_size), minval=-1)
    loop = jax.jit(
        lambda states, actions: jax.lax.scan(lambda s, a: (jax.vmap(source.step)(s, a), None), states, actions)
    )
    compiled = loop.lower(states, actions).compile(program.CPU_OPTIONS if jax.default_backend() == "cpu" else None)
    return len(actions) * job.num_envs / seconds(lambda: compiled(states, actions))


def flops_per_step(job: work.Work) -> int:
    """Both networks: one forward pass to collect, then a forward and two backward products in each epoch."""
    env = envs.make(job.env)
    layers = [(env.observation_size, *work.HIDDEN_SIZES, outputs) for outputs in (env.action_space.size, 1)]
    return 2 * sum(int(np.dot(sizes[:-1], sizes[1:])) for sizes in layers) * (1 + 3 * work.EPOCHS)


job = work.received()
if job.env.startswith("brax/"):
    work.report(steps_per_second=physics_rate(job))
else:
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix, product = jnp.ones((size, size)), jax.jit(lambda x: jnp.matmul(x, x, precision="highest"))
    rate = 2 * size**3 / seconds(lambda: product(matrix))
    work.report(steps_per_second=rate / flops_per_step(job), gflops=rate / 1e9, flops_per_step=flops_per_step(job))
