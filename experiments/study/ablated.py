"""A fork of GDPO in which each part of the automatic rule can be left out. With all of them kept, it is gdpo.py."""

from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.algorithms.gdpo import State, check, init, policy
from purejaxgdpo.core import budget, configs, moments, training
from purejaxgdpo.core.contract import Metrics, Train
from purejaxgdpo.core.moments import Moments
from purejaxgdpo.core.settings import Weights
from purejaxgdpo.envs import Env
from purejaxgdpo.rules import Rule
from purejaxgdpo.rules.falls import Falls
from purejaxgdpo.rules.weightings import Evidence

__all__ = ["Config", "check", "init", "make_train", "policy", "update"]

PRESETS = "gdpo"
PARTS = ("gradients", "guard", "offsets", "centring", "wait", "noise")


@configs.pytree
class Config(gdpo.Config):
    kept: Weights = field(default_factory=dict)  # 0 leaves a part out. They are numbers, so that one program has all.

    def keeps(self, part: str) -> Array:
        return jnp.asarray(self.kept.get(part, 1.0)) > 0


def either(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def settled(share: float) -> Moments:
    """A share with so long a past that no batch moves it."""
    return Moments(jnp.float32(share), jnp.float32(0), jnp.float32(1e12))


def remembered(config: Config, past: Falls) -> Falls:
    """A past under which a part never acts: the task is at its best, every end is a goal, or the robot never falls."""
    return past._replace(
        ramp=past.ramp._replace(best=jnp.where(config.keeps("guard"), past.ramp.best, -jnp.inf)),
        goals=either(config.keeps("offsets"), past.goals, settled(1.0)),
        falling=either(config.keeps("wait"), past.falling, settled(0.0)),
    )


def weighting(config: Config, evidence: Evidence) -> Rule:
    """Without gradients, a group's pull is the deviation of its advantage, and no two groups agree."""
    rule = gdpo.make_weighting(config, evidence.groups)

    def weigh(state: Any, priorities: Array, evidence: Evidence) -> tuple[Array, Any]:
        gram = jnp.where(config.keeps("gradients"), evidence.gram, jnp.diag(evidence.deviation**2))
        return rule.update(state, priorities, evidence._replace(gram=gram))

    return Rule(rule.init, weigh)


def centred(config: Config, evidence: Evidence) -> Evidence:
    """On the batch, or on the moving average μ_g."""
    lagging = moments.divide(evidence.estimates.advantages - evidence.stats.mean, evidence.scale)
    return evidence._replace(advantages=jnp.where(config.keeps("centring"), evidence.advantages, lagging))


def for_the_noise(config: Config, evidence: Evidence) -> Evidence:
    """The noise is led where episodes end in falls, and is left free where they end at goals."""
    goals = either(config.keeps("offsets"), evidence.falls.goals, settled(0.0))
    return evidence._replace(falls=evidence.falls._replace(goals=either(config.keeps("noise"), goals, settled(1.0))))


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    rollout_key, shuffle_key = jax.random.split(key)
    clock = budget.clock(config, env, iteration)
    state, steps = gdpo.roll_out(config, env, state, rollout_key)
    state = state._replace(rules=state.rules | {"falls": remembered(config, state.rules["falls"])})
    state, evidence = gdpo.estimate(config, env, state, steps, clock)
    state = gdpo.rescale_critic(state, evidence.estimates, clock)
    state, evidence = gdpo.normalize(config, state, evidence)
    state, evidence = gdpo.weigh(config, env, state, centred(config, evidence), weighting(config, evidence))
    state, losses = gdpo.learn(config, env, state, for_the_noise(config, evidence), shuffle_key)
    return state, gdpo.report(env, state, evidence, losses)


def make_train(config: Config, env: Env) -> Train:
    return training.train_function(config, env, init, update, check)
