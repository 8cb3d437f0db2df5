"""Population-based training (arXiv 1711.09846) over the learning rate and side_pull, with one compilation.

After each generation the worst quarter copies the best quarter, and changes the copied settings a little.

python examples/pbt.py
"""

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import purejaxgdpo
from purejaxgdpo import envs
from purejaxgdpo.algorithms import gdpo

purejaxgdpo.use_all_cores()  # Without an accelerator, each core is a device.

GENERATIONS = 10
POPULATION = jax.device_count() * -(-8 // jax.device_count())  # At least 8, and as many on each device.

env = envs.make("task/point-robot")
config = gdpo.Config(**purejaxgdpo.preset("gdpo", env))
usual_train = gdpo.make_train(config, env)
updates = usual_train.updates // GENERATIONS
mesh = jax.make_mesh((jax.device_count(),), ("members",), (AxisType.Auto,))
by_member = NamedSharding(mesh, PartitionSpec("members"))


def on_all_devices(one_member):
    members = jax.vmap(one_member)
    return jax.shard_map(members, mesh=mesh, in_specs=by_member.spec, out_specs=by_member.spec, check_vma=False)


def train_and_score(state, settings, key, first):
    own = config.replace(**settings)
    state, _ = gdpo.make_train(own, env).run(state, key, first, updates)
    return state, envs.evaluate(env, gdpo.policy(own, env, state), jax.random.key(0))["return"]


@jax.jit(out_shardings=(by_member, by_member, None))
def generation(states, settings, keys, first):
    states, scores = on_all_devices(train_and_score)(states, settings, keys, jnp.full(POPULATION, first))

    order, quarter = jnp.argsort(scores), POPULATION // 4
    members = jnp.arange(POPULATION)
    parents = members.at[order[:quarter]].set(order[-quarter:])
    states, settings = jax.tree.map(lambda x: x[parents], (states, settings))

    factors = jax.random.choice(jax.random.key(first), jnp.array([0.8, 1.25]), (len(settings), POPULATION))
    factors = jnp.where(parents == members, 1.0, factors)
    settings = {name: settings[name] * factor for name, factor in zip(settings, factors, strict=True)}
    return states, settings, scores


keys = jax.vmap(jax.random.key)(jnp.arange(POPULATION))
settings = {
    "learning_rate": jnp.geomspace(1e-4, 1e-2, POPULATION),
    "side_pull": jax.random.permutation(keys[0], jnp.geomspace(0.1, 2.0, POPULATION)),
}
keys, settings = jax.device_put((keys, settings), by_member)
states = jax.jit(on_all_devices(usual_train.init), out_shardings=by_member)(keys)

for number in range(GENERATIONS):
    states, settings, scores = generation(states, settings, keys, number * updates)
    best = {name: float(f"{values[scores.argmax()]:.2g}") for name, values in settings.items()}
    print(f"Generation {number}: the best return is {scores.max():.2f}, with {best}")
