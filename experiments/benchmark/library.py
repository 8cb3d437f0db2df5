"""Our PPO without the command line: `jit(vmap(make_train(...)))` with JAX's own defaults, or `spread` in its place.

With the flag `gdpo` it is that algorithm, with the first term as the task and the others as side terms.
"""

import sys
import time

import jax
import work

import purejaxgdpo
from purejaxgdpo import envs
from purejaxgdpo.algorithms import gdpo, ppo

job, is_spread = work.received(), "spread" in sys.argv[2:]
if is_spread:
    purejaxgdpo.use_all_cores()
env = envs.make(job.env)
shapes = {"num_envs": job.num_envs, "rollout_steps": job.rollout_steps, "minibatches": job.minibatches}
algorithm, task = (gdpo, {"task": env.terms[:1]}) if "gdpo" in sys.argv[2:] else (ppo, {})
config = algorithm.Config(total_steps=job.steps, warmup_steps=0, **shapes, **task)
keys = jax.random.split(jax.random.key(0), job.seeds)
began = time.monotonic()
one_run = algorithm.make_train(config, env)
train = (purejaxgdpo.spread(one_run) if is_spread else jax.jit(jax.vmap(one_run))).lower(keys).compile()
compiled = time.monotonic()
with work.alone():
    started = time.monotonic()
    states, _ = jax.block_until_ready(train(keys))
    trained = time.monotonic()
evaluate = jax.vmap(lambda state, key: envs.evaluate(env, algorithm.policy(config, env, state), key))
results = jax.jit(evaluate)(states, keys)
work.report(
    compile_seconds=compiled - began,
    steps_per_second=job.seeds * job.steps / (trained - started),
    final_return=results["return"].mean(),
)
