"""What wide.py asks of the command line, as a user's script does it."""

import importlib
import json
import sys
import time
from typing import Any

import jax
import work

import purejaxgdpo
from purejaxgdpo import envs


def build(env: str, options: dict[str, Any]) -> None:
    """Only to fill the cache with its kernels."""
    from purejaxgdpo.envs.backends import kernel_use

    kernel_use.build(envs.make(env, **options))


def train(
    algorithm: str,
    env: str,
    options: dict[str, Any],
    settings: dict[str, Any],
    seeds: int,
    out: str,
    teacher: str | None = None,
) -> None:
    purejaxgdpo.use_all_cores()
    file = importlib.import_module(f"purejaxgdpo.algorithms.{algorithm.replace('-', '_')}")
    made = envs.make(env, **options)
    if teacher:
        made = envs.with_teacher(made, purejaxgdpo.load_policy(teacher))
    config = file.Config(**purejaxgdpo.preset(algorithm, made, **settings))
    keys = jax.vmap(jax.random.key)(jax.numpy.arange(seeds))
    compiled = purejaxgdpo.spread(file.make_train(config, made)).lower(keys).compile()
    began = time.monotonic()
    states, metrics = jax.block_until_ready(compiled(keys))
    seconds = time.monotonic() - began
    purejaxgdpo.save(out, config, made, states, metrics)
    steps = purejaxgdpo.load_results(out)[0]["env_steps"].sum()
    work.report(steps_per_second=steps / seconds)


def evaluate(folder: str) -> None:
    policy = purejaxgdpo.load_policy(folder)
    print(jax.jit(lambda key: envs.evaluate(policy.env, policy, key))(jax.random.key(0))["return"])


def trace(folder: str) -> None:
    print(len(purejaxgdpo.trace(folder)))


if __name__ == "__main__":
    {"build": build, "train": train, "evaluate": evaluate, "trace": trace}[sys.argv[1]](**json.loads(sys.argv[2]))
