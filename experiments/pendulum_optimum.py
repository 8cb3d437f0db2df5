"""The best mean return that any policy can get on Pendulum-v1, by dynamic programming on a grid of states."""

import gymnax
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.ndimage import map_coordinates

POINTS, TORQUES = 801, 21

env, params = gymnax.make("Pendulum-v1")
key = jax.random.key(0)
angles = jnp.linspace(-jnp.pi, jnp.pi, POINTS)
speeds = jnp.linspace(-params.max_speed, params.max_speed, POINTS)
torques = jnp.linspace(-params.max_torque, params.max_torque, TORQUES)


@jnp.vectorize
def step(torque: Array, angle: Array, speed: Array) -> tuple[Array, Array, Array]:
    """The reward, and the next state's row and column on the grid."""
    state = env.reset_env(key, params)[1].replace(theta=angle, theta_dot=speed)
    _, after, reward, *_ = env.step_env(key, state, torque[None], params)
    row, column = (after.theta / (2 * jnp.pi) + 0.5) % 1, after.theta_dot / (2 * params.max_speed) + 0.5
    return reward, row * (POINTS - 1), column * (POINTS - 1)


@jax.jit
def backup(values: Array, rewards: Array, *places: Array) -> Array:
    return (rewards + map_coordinates(values, places, order=1, mode="nearest")).max(axis=0)


outcomes = step(torques[:, None, None], angles[:, None], speeds)
values = jnp.zeros((POINTS, POINTS))
for _ in range(params.max_steps_in_episode):
    values = backup(values, *outcomes)
starts = values[:-1, jnp.abs(speeds) < 1.001]  # An episode starts at any angle, with a speed of at most 1.
print(f"mean {starts.mean():.1f}; deviation between start states {starts.std():.0f}")
