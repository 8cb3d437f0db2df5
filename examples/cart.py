"""An environment of your own, as a gymnax environment: a cart must reach a mark without sloshing its load."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class State(environment.EnvState):
    position: jax.Array
    speed: jax.Array
    last_push: jax.Array


class Cart(environment.Environment):
    task = ("distance",)

    def __init__(self, mass: float) -> None:
        self.mass = mass

    @property
    def default_params(self) -> environment.EnvParams:
        return environment.EnvParams(max_steps_in_episode=50)

    def action_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-2.0, 2.0, ())

    def reset_env(self, key: jax.Array, params: Any) -> tuple[jax.Array, State]:
        state = State(time=0, position=jax.random.uniform(key, minval=-2, maxval=2), speed=0.0, last_push=0.0)
        return self.get_obs(state), state

    def step_env(self, key: jax.Array, state: State, push: jax.Array, params: Any) -> tuple[Any, ...]:
        speed = 0.9 * state.speed + 0.1 * push / self.mass
        after = State(time=state.time + 1, position=state.position + 0.1 * speed, speed=speed, last_push=push)
        rewards = {
            "distance": -jnp.abs(after.position),
            "parked": 1.0 * (jnp.abs(after.position) < 0.1),
            "energy": -1e-3 * push**2,
            "slosh": -1e-4 * (push - state.last_push) ** 2,
        }
        return self.get_obs(after), after, sum(rewards.values()), False, {"rewards": rewards}

    def is_terminated(self, state: State, params: Any) -> bool:
        return False

    def get_obs(self, state: State, params: Any = None, key: Any = None) -> jax.Array:
        return jnp.array([state.position, state.speed, state.last_push])

    def draw(self, axis: Any, state: State) -> None:
        """Optional: how `render` pictures a state, on matplotlib axes."""
        axis.set(xlim=(-2.5, 2.5), ylim=(-1, 1), yticks=[])
        axis.axvspan(-0.1, 0.1, color="green", alpha=0.3)
        axis.plot(state.position, 0, "s", markersize=20)


def make(mass: float = 1.0) -> Cart:
    return Cart(mass)
