"""Environments as users write them, for `file.py:function`."""

import gymnax
import jax
import jax.numpy as jnp
from brax import envs as brax_envs
from brax.envs.wrappers import training
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers import purerl


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 4


class Walk(environment.Environment):
    def __init__(self, terms=True, bonus=0.0, falls_at=99):
        self.terms, self.bonus, self.falls_at = terms, bonus, falls_at

    @property
    def default_params(self):
        return Params()

    def reset_env(self, key, params):
        return jnp.zeros(1, int), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        info = {"rewards": {"speed": 2.0 * state.time, "effort": -1.0}} if self.terms else {}
        reward = 2.0 * state.time - 1 + self.bonus
        return state.time[None], state, reward, self.is_terminal(state, params), info

    def action_space(self, params):
        return spaces.Discrete(2)


class NewWalk(Walk):
    def is_terminated(self, state, params):
        return state.time == self.falls_at


class OldWalk(Walk):
    """As for gymnax 0.0.9, with the limit folded into `is_terminal`."""

    def is_terminal(self, state, params):
        return (state.time == self.falls_at) | (state.time >= params.max_steps_in_episode)


class Slider(brax_envs.Env):
    action_size, observation_size, backend = 1, 1, "none"

    def __init__(self, bonus=0.0, falls_at=99):
        self.bonus, self.falls_at = bonus, falls_at

    def reset(self, rng):
        zero = jnp.zeros(())
        metrics = {"reward/speed": zero, "reward_effort": zero, "height": zero}
        return brax_envs.State(None, zero[None], zero, zero, metrics, {"count": zero, "rng": jax.random.split(rng)[0]})

    def step(self, state, action):
        state.info["count"] += 1
        count = state.info["count"]
        state.metrics.update({"reward/speed": 2 * count, "reward_effort": -1.0})
        return state.replace(obs=count[None], reward=2 * count - 1 + self.bonus, done=1.0 * (count == self.falls_at))


def created():
    """What `brax.envs.create` gives."""
    return training.AutoResetWrapper(training.EpisodeWrapper(Slider(), episode_length=4, action_repeat=2))


def wrapped():
    env, params = gymnax.make("Catch-bsuite")
    return purerl.LogWrapper(purerl.FlattenObservationWrapper(env)), params


def nothing():
    pass


def crashes():
    return 1 / 0
