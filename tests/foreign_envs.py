"""Other people's ways of writing an environment. Each counts its steps, and shows the count as its observation."""

import random
from typing import NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from brax import envs as brax_envs
from brax.envs.wrappers import training
from gymnax.environments import environment, spaces
from gymnax.wrappers import LegacyStepAPIWrapper, purerl
from ml_collections import config_dict

from purejaxgdpo.envs import Box, Env, Step

LIMIT = 4


class Counter(environment.Environment):
    default_params = environment.EnvParams(max_steps_in_episode=LIMIT)

    def __init__(self, falls_at=99):
        self.falls_at = falls_at

    def action_space(self, params):
        return spaces.Discrete(2)

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        return 1.0 * state.time[None], state, 1.0, state.time == self.falls_at, {}


class OldDiscount(Counter):
    def is_terminal(self, state, params):
        return (state.time >= params.max_steps_in_episode) | (state.time == self.falls_at)

    def step_env(self, key, state, action, params):
        seen, state, reward, *_ = super().step_env(key, state, action, params)
        return seen, state, reward, self.is_terminal(state, params), {"discount": self.discount(state, params)}


class OnlyStep(Counter):
    step_env = environment.Environment.step_env

    def step(self, key, state, action, params=None):
        seen, state, reward, fell, info = Counter.step_env(self, key, state, action, params)
        return seen, state, reward, fell | (state.time >= params.max_steps_in_episode), info


class Doubling(Counter):
    def step(self, key, state, action, params=None):
        seen, state, reward, *rest = super().step(key, state, action, params)
        return seen, state, 2 * reward, *rest


class Tripling(purerl.GymnaxWrapper):
    """Written for gymnax 0.0.9."""

    def step(self, key, state, action, params=None):
        seen, state, reward, done, info = self._env.step(key, state, action, params)
        return seen, state, 3 * reward, done, info


def five_values(falls_at=99):
    return LegacyStepAPIWrapper(Counter(falls_at))


def stacked(falls_at=99):
    return Tripling(Tripling(Doubling(falls_at)))


class Limits(NamedTuple):
    max_steps: int = LIMIT


class NoBaseClass:
    def __init__(self, falls_at=99):
        self.falls_at = falls_at
        self.default_params = {"pay": jnp.ones(2), "limits": Limits()}

    def action_space(self, params):
        return spaces.Box(-1.0, 1.0, (1,))

    def reset(self, key, params):
        return jnp.zeros(1), 0

    def step(self, key, count, action, params):
        done = (count + 1 == self.falls_at) | (count + 1 >= params["limits"].max_steps)
        return (count + 1.0)[None], count + 1, params["pay"][0], done, {}


class BraxCounter(brax_envs.Env):
    action_size, observation_size, backend = 1, 1, "none"

    def __init__(self, falls_at=99):
        self.falls_at = falls_at

    def reset(self, rng):
        zero = jnp.zeros(())
        return brax_envs.State(None, zero[None], zero, zero, {}, {})

    def step(self, state, action):
        return state.replace(obs=state.obs + 1, reward=1.0, done=1.0 * (state.obs[0] + 1 == self.falls_at))


class OwnLimit(BraxCounter):
    """It ends at its limit as it does at a fall, and may say so under `mark`."""

    episode_length = LIMIT

    def __init__(self, falls_at=99, mark=None):
        self.falls_at, self.mark = falls_at, mark

    def step(self, state, action):
        after = super().step(state, action)
        is_late = after.obs[0] >= LIMIT
        info = {self.mark: is_late * (1 - after.done)} if self.mark else {}
        return after.replace(done=jnp.maximum(after.done, is_late), info=info)


def marked_as_truncation(falls_at=99):
    return OwnLimit(falls_at, "truncation")


def marked_as_time_out(falls_at=99):
    return OwnLimit(falls_at, "time_out")


def brax_wrapped(falls_at=99):
    return training.EvalWrapper(training.wrap(BraxCounter(falls_at), episode_length=LIMIT))


def playground_wrapped(falls_at=99):
    from mujoco_playground import wrapper

    return wrapper.wrap_for_brax_training(BraxCounter(falls_at), episode_length=LIMIT)


class Halving(brax_envs.Wrapper):
    def step(self, state, action):
        after = self.env.step(state, action)
        return after.replace(reward=after.reward / 2)


def own_wrapper_outside(falls_at=99):
    return Halving(training.AutoResetWrapper(training.EpisodeWrapper(BraxCounter(falls_at), LIMIT, 1)))


class BraxInsideGymnax(Counter):
    def __init__(self, falls_at=99):
        self.inner = training.AutoResetWrapper(training.EpisodeWrapper(BraxCounter(falls_at), LIMIT, 1))

    def reset_env(self, key, params):
        first = self.inner.reset(key)
        return first.obs, first

    def step_env(self, key, state, action, params):
        after = self.inner.step(state, jnp.zeros(1))
        return after.obs, after, after.reward, after.done > 0, dict(after.info)


class PaysForTheReset(purerl.GymnaxWrapper):
    def step(self, key, state, action, params=None):
        seen, state, reward, *rest = self._env.step(key, state, action, params)
        return seen, state, reward + (state.time == 0), *rest


def depends_on_the_reset():
    return PaysForTheReset(Counter())


def repeating():
    source = BraxCounter()
    source._config = config_dict.create(episode_length=6, action_repeat=3)
    return source


class VectorReward(Counter):
    def step_env(self, key, state, action, params):
        seen, state, _, done, info = super().step_env(key, state, action, params)
        return seen, state, jnp.array([1.0, -2.0]), done, info


class WholeNumbers(Counter):
    """Pays its action, and shows its count as a category."""

    def action_space(self, params):
        return spaces.Box(0, 3, (1,), jnp.int32)

    def observation_space(self, params):
        return spaces.Discrete(LIMIT + 1)

    def reset_env(self, key, params):
        return jnp.int32(0), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        return state.time + 1, state.replace(time=state.time + 1), jnp.arange(4.0)[action[0]], False, {}


class DictSpaces(Counter):
    def action_space(self, params):
        return spaces.Dict({"gear": spaces.Discrete(3), "pedal": spaces.Box(0.0, 1.0, (2,))})

    def observation_space(self, params):
        return spaces.Dict({"room": spaces.Discrete(3), "secret": spaces.Box(0.0, 1.0, (2,))})

    def reset_env(self, key, params):
        return {"room": jnp.int32(0), "secret": jnp.ones(2)}, environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        terms = {"gear": jnp.arange(3.0)[action["gear"]], "pedal": action["pedal"].sum()}
        info = {"rewards": terms, "metrics": {"heat": 2 * terms["pedal"]}}
        seen = {"room": action["gear"], "secret": action["pedal"]}
        return seen, state.replace(time=state.time + 1), sum(terms.values()), False, info


class Ours(Env):
    reward_weights, action_space, max_steps = {"pay": 1.0}, Box(-1, 1, (1,)), LIMIT

    def reset(self, key):
        return 0.0, {"state": jnp.zeros(1), "privileged_state": jnp.zeros(2)}

    def step(self, key, state, action):
        print("A line of the user's own.")
        return Step(state, self.reset(key)[1], {"pay": 1.0}, False)


def ours(change=""):
    env = Ours()
    vars(env).update(
        {
            "no comma": {"critic_only": "privileged_state"},
            "misspelt": {"critic_only": ("priviliged_state",)},
            "hides all": {"critic_only": ("state", "privileged_state")},
            "negative limit": {"max_steps": -1},
            "float limit": {"max_steps": 4e0},
            "numpy": {"max_steps": np.int64(4), "reward_weights": {"pay": np.float32(1)}},
            "numpy random": {"reset": lambda key: (np.random.rand(), Ours().reset(key)[1])},
            "python random": {"reset": lambda key: (random.random(), Ours().reset(key)[1])},
            "shrinks": {"step": lambda key, state, action: Step(state, jnp.zeros(1), {"pay": 1.0}, False)},
            "whole first state": {
                "reset": lambda key: (0, Ours().reset(key)[1]),
                "step": lambda key, x, action: Step(x + 0.5, Ours().reset(key)[1], {"pay": x + 0.25}, False),
            },
            "": {},
        }[change]
    )
    return env


class BlowsUp(Ours):
    """Nine episodes in ten go NaN."""

    def reset(self, key):
        return jax.random.uniform(key), jnp.zeros(1)

    def step(self, key, luck, action):
        return Step(luck, jnp.zeros(1), {"pay": jnp.where(luck < 0.9, jnp.nan, 1.0)}, False)


def switched_on(flag):
    jax.config.update(flag, True)
    return gymnax.make("Pendulum-v1")


class TwoSwitches(DictSpaces):
    def action_space(self, params):
        return spaces.Dict({"gear": spaces.Discrete(3), "pedal": spaces.Discrete(2)})

    def step_env(self, key, state, action, params):
        return super().step_env(key, state, action | {"pedal": action["pedal"] * jnp.ones(2)}, params)


class Errand(BraxCounter):
    episode_length = 50

    def step(self, state, action):
        done = 1.0 * (state.obs[0] + 1 == LIMIT)
        return state.replace(
            obs=state.obs + 1, reward=action[0], done=done, metrics={"success": done}, info={"cost": 3}
        )
