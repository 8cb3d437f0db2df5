"""rejax's PPO, in its own venv. Its seeds are vmapped, and spread over as many devices as JAX has."""

import time

import jax
import numpy as np
import rejax
import work
from rejax.evaluate import evaluate

job = work.received()
algorithm = rejax.PPO.create(
    env=job.env.removeprefix("gymnax/"),
    agent_kwargs={"hidden_layer_sizes": work.HIDDEN_SIZES, "activation": "tanh"},
    total_timesteps=job.steps,
    eval_freq=job.steps,
    skip_initial_evaluation=True,
    num_envs=job.num_envs,
    num_steps=job.rollout_steps,
    num_minibatches=job.minibatches,
    num_epochs=work.EPOCHS,
    learning_rate=work.LEARNING_RATE,
    ent_coef=0.0,
    normalize_observations=True,
).replace(eval_callback=lambda *_: ())  # Evaluated below, off the training clock.


def final_return(state: object, key: jax.Array) -> jax.Array:
    env, params = algorithm.env, algorithm.env_params
    return evaluate(algorithm.make_act(state), key, env, params, work.EVAL_EPISODES, params.max_steps_in_episode)[1]


def over_seeds(function: object) -> object:
    if job.seeds == 1:
        return jax.jit(function)
    return jax.jit(jax.vmap(function)) if jax.device_count() == 1 else jax.pmap(jax.vmap(function))


shape = () if job.seeds == 1 else (job.seeds,) if jax.device_count() == 1 else (jax.device_count(), -1)
keys = jax.random.split(jax.random.PRNGKey(0), job.seeds).reshape(*shape, 2)
began = time.monotonic()
train = over_seeds(lambda key: algorithm.train(key)[0]).lower(keys).compile()
compiled = time.monotonic()
with work.alone():
    started = time.monotonic()
    state = jax.block_until_ready(train(keys))
    trained = time.monotonic()
work.report(
    compile_seconds=compiled - began,
    steps_per_second=job.seeds * job.steps / (trained - started),
    final_return=np.mean(over_seeds(final_return)(state, keys)),
)
