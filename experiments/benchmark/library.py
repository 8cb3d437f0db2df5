"""Our PPO without the command line: `jit(vmap(make_train(...)))` with JAX's own defaults, or `spread` in its place."""

import sys
import time

import jax
import work

import purejaxgdpo
from purejaxgdpo import envs
from purejaxgdpo.algorithms import ppo

job, is_spread = work.received(), "spread" in sys.argv[2:]
if is_spread:
    purejaxgdpo.use_all_cores()
env = envs.make(job.env)
shapes = {"num_envs": job.num_envs, "rollout_steps": job.rollout_steps, "minibatches": job.minibatches}
config = ppo.Config(total_steps=job.steps, warmup_steps=0, **shapes)
keys = jax.random.split(jax.random.key(0), job.seeds)
began = time.monotonic()
one_run = ppo.make_train(config, env)
train = (purejaxgdpo.spread(one_run) if is_spread else jax.jit(jax.vmap(one_run))).lower(keys).compile()
compiled = time.monotonic()
states, _ = jax.block_until_ready(train(keys))
trained = time.monotonic()
results = jax.jit(jax.vmap(lambda state, key: envs.evaluate(env, ppo.policy(config, env, state), key)))(states, keys)
work.report(
    compile_seconds=compiled - began,
    steps_per_second=job.seeds * job.steps / (trained - compiled),
    final_return=results["return"].mean(),
)
