"""A robot from a model file as Brax's PPO takes it: with one reward, and with no noise, delay or pushes to compute."""

import jax.numpy as jnp
from jax import Array
from mujoco_playground import wrapper

from purejaxgdpo.envs.tasks.legged import State


class Summed(wrapper.Wrapper):
    def reset(self, rng: Array) -> State:
        return _summed(self.env.reset(rng))

    def step(self, state: State, action: Array) -> State:
        return _summed(self.env.step(state, action)).replace(metrics=state.metrics)  # Brax keeps its own there.


def _summed(state: State) -> State:
    sensed = state.obs["obs"]
    observation = {"state": sensed, "privileged_state": jnp.concatenate([sensed, state.obs["privileged_state"]])}
    return state.replace(obs=observation, reward=sum(state.reward.values()))
