"""What an algorithm file offers, and what follows from it: its budget, its keys and its training function.

A file defines `Config`, `init(config, env, key)`, `update(config, env, state, key, iteration)` and
`policy(config, env, state)`, all written for one run. It may add `check(config, env)`, which runs on the host.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo.core import devices, moments, rewards, values
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.networks import Actor, Params

__all__ = [
    "Metrics",
    "Policy",
    "Train",
    "actor_policy",
    "progress",
    "reference_heads",
    "train_function",
    "warmup_updates",
]

Metrics = dict[str, Array]
Train = Callable[[Array], tuple[Any, Metrics]]

MAX_UPDATES = 2**31 - 1
MAX_BATCH = 2**30


class Policy(NamedTuple):
    """`act(memory, observation, key)` gives the next memory and the action, for one flat observation.

    The action is as the environment takes it, and is the greedy one if `key` is None.
    `memory` is what a recurrent policy starts each episode with.
    """

    act: Callable[[Any, Array, Array | None], tuple[Any, Array]]
    memory: Any = ()


def actor_policy(network: Actor, params: Params, observations: Moments | None, squash: bool) -> Policy:
    """The policy of a feed-forward actor, with its normaliser and its action mapping."""

    def act(memory: Any, observation: Array, key: Array | None) -> tuple[Any, Array]:
        head: Any = network.apply(params, moments.normalize_observation(observation, observations))
        noise = 0.0 if key is None else network.space.noise(key)
        return memory, network.space.to_env(network.space.sample(head, noise), squash)

    return Policy(act)


def reference_heads(network: Actor, reference: tuple[Params, Moments | None] | None, observation: Array) -> Any:
    """A frozen policy's heads, through its own normaliser. None if there is no such policy."""
    return reference and network.apply(reference[0], moments.normalize_observation(observation, reference[1]))


def steps_per_update(config: Any, env: Any) -> int:
    """A Config without `rollout_steps` plays whole episodes, and each is simulated up to the step limit."""
    return config.num_envs * getattr(config, "rollout_steps", env.max_steps)


def num_updates(config: Any, env: Any) -> int:
    """Calls of `update` in a run, warm-up included."""
    return config.total_steps // steps_per_update(config, env)


def warmup_updates(config: Any, env: Any) -> int:
    """How many first updates only set statistics. By default 256 rollouts, within 5% of the run, or one batch."""
    steps = getattr(config, "warmup_steps", 0)
    if steps is None:
        return max(1, min(256 // config.num_envs, num_updates(config, env) // 20))
    return -(-steps // steps_per_update(config, env))


def progress(config: Any, env: Any, iteration: ArrayLike) -> Array:
    """The share of the learning updates that came before this one: 0 at the first, and negative in the warm-up."""
    warmup = warmup_updates(config, env)
    return (jnp.asarray(iteration) - warmup) / (num_updates(config, env) - warmup)


def init_key(run_key: Array) -> Array:
    return jax.random.fold_in(run_key, 0)


def update_key(run_key: Array, iteration: ArrayLike) -> Array:
    return devices.local_key(jax.random.fold_in(jax.random.fold_in(run_key, 1), iteration))


def evaluation_key(run_key: Array) -> Array:
    return jax.random.fold_in(run_key, 2)


def precision(config: Any) -> Any:
    """A context in which networks and physics alike are traced at the configured precision."""
    return jax.default_matmul_precision(getattr(config, "matmul_precision", "highest"))


def checked(config: Any, env: Any, check: Callable[[Any, Any], None] | None = None) -> Any:
    """`config` with clean values, or an `InputError` if it can't train on `env`."""
    config = values.coerced(config)
    batch = steps_per_update(config, env)
    length = "rollout_steps" if hasattr(config, "rollout_steps") else "the step limit"
    described = f"batch of {batch:_} steps (num_envs {config.num_envs} × {length} {batch // config.num_envs})"
    if batch > MAX_BATCH:
        raise InputError(f"The {described} is past the limit of {MAX_BATCH:_}.")
    parts = getattr(config, "minibatches", 1)
    if batch % parts:
        nearest = min((n for n in range(1, 2 * parts) if batch % n == 0), key=lambda n: abs(n - parts))
        raise InputError(f"minibatches = {parts} does not divide the {described}. The nearest that does is {nearest}.")
    warmup = warmup_updates(config, env)
    if num_updates(config, env) <= warmup:
        raise InputError(
            f"total_steps = {config.total_steps:_} is too few for {'the warm-up and ' if warmup else ''}one "
            f"{described}. Raise it to at least {(warmup + 1) * batch:_}, or lower num_envs."
        )
    if num_updates(config, env) > MAX_UPDATES:
        raise InputError(f"total_steps needs more than {MAX_UPDATES:_} updates with a {described}. Enlarge the batch.")
    rewards.term_weights(env.reward_weights, getattr(config, "reward_weights", {}))
    if check is not None:
        check(config, env)
    return config


def train_function(
    config: Any,
    env: Any,
    init: Callable[..., Any],
    update: Callable[..., tuple[Any, Metrics]],
    check: Callable[[Any, Any], None] | None = None,
) -> Train:
    """A whole run as one pure function: `train(key)` gives the last state, and each metric for every update."""
    config = checked(config, env, check)

    def train(key: Array) -> tuple[Any, Metrics]:
        if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            key = jax.random.wrap_key_data(key)

        def step(state: Any, iteration: Array) -> tuple[Any, Metrics]:
            return update(config, env, state, update_key(key, iteration), iteration)

        with precision(config):
            return jax.lax.scan(step, init(config, env, init_key(key)), jnp.arange(num_updates(config, env)))

    return train
