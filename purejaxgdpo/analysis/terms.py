"""What each reward term does in a short rollout: its size, sparsity, signal and pull, and whom it agrees with."""

import itertools
import json
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jax import Array

from purejaxgdpo.core import gradients, jax_helpers, returns
from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import Box, Env
from purejaxgdpo.envs.rollout import batch
from purejaxgdpo.runner.evaluation.trained import TrainedPolicy

RELATED = 0.3  # Terms agree or conflict when their advantages correlate by more than this.
_ENVS, _GAMMA, _LAMBDA, _MOST_FEATURES, _MOST_PAIRS = 64, 0.95, 0.95, 256, 8
_DRAWS = 16  # Of a trained policy's discrete action, to estimate its probabilities.


class Measurements(NamedTuple):
    table: pd.DataFrame  # By term, with its native weight applied: mean, std, active, signal, share, pull, dead.
    correlations: pd.DataFrame  # Between the live terms' advantages.
    remainder: str | None = None  # It has no signal of its own, and belongs in no group.

    def pairs(self, sign: int) -> list[tuple[str, str, float]]:
        """The terms that agree (1) or conflict (−1), most strongly first."""
        pairs = ((a, b, self.correlations.loc[a, b]) for a, b in itertools.combinations(self.correlations, 2))
        return sorted((pair for pair in pairs if sign * pair[2] > RELATED), key=lambda pair: -abs(pair[2]))

    def as_json(self) -> dict[str, Any]:
        return {
            "terms": json.loads(self.table.to_json(orient="index", double_precision=15)),
            "agree": self.pairs(1),
            "conflict": self.pairs(-1),
        }

    def describe(self) -> str:
        formats = dict.fromkeys(("mean", "std", "signal", "pull"), "{:.3g}".format) | dict.fromkeys(
            ("active", "share"), "{:.1%}".format
        )
        lines = [
            self.table.to_string(formatters=formats | {"dead": lambda dead: "dead" if dead else ""}),
            "",
            "mean and std are the scale per step; active is the share of steps that are not 0 (low means sparse);",
            "signal is the deviation of its advantage, and share its part of all the signal.",
            "pull is the size of its policy gradient for each unit of signal. It is about 1 if that is all noise.",
            "Costs follow the actions closely and so pull hardest, which is why equal weights stop a robot.",
            "A dead term said nothing in this rollout: it is constant, or a goal that this policy never reaches.",
            *[f"{self.remainder} only makes the sum come out, so it is no objective."] * bool(self.remainder),
            "",
        ]
        for word, sign in (("Agree", 1), ("Conflict", -1)):
            listed = [f"{a} and {b} ({value:+.2f})" for a, b, value in self.pairs(sign)[:_MOST_PAIRS]]
            lines.append(f"{word}: {'; '.join(listed) or 'none'}")
        return "\n".join(line.rstrip() for line in "\n".join(lines).splitlines())


@jax_helpers.nans_allowed
def measure(env: Env, steps: int, policy: TrainedPolicy | None = None) -> Measurements:
    transitions, scores = _roll_out(env, steps // _ENVS, policy)
    valid = transitions.valid
    if valid.sum() < 2:
        raise InputError("Every step of the rollout gave a NaN or an infinity, so there is nothing to measure.")
    weighted = transitions.rewards.astype(float) * np.array(list(env.reward_weights.values()))
    rewards, advantages = weighted[valid], _advantages(transitions, weighted)[valid]
    # As in gdpo: a constant speaks only if it isn't 0 and episodes end.
    constant = rewards.std(axis=0) <= 1e-6 * np.abs(rewards.mean(axis=0))
    dead = constant & ((rewards[0] == 0) | ~transitions.terminated.any())
    speaks = ~dead & np.array([term != env.remainder_term for term in env.terms])
    signal = np.where(~speaks, 0.0, advantages.std(axis=0))
    columns = {
        "mean": rewards.mean(axis=0),
        "std": np.where(constant, 0.0, rewards.std(axis=0)),
        "active": (rewards != 0).mean(axis=0),
        "signal": signal,
        "share": signal / (signal.sum() or 1),
        "pull": np.where(
            speaks,
            _pulls(transitions.observation[valid][:, : env.actor_inputs], advantages, [x[valid] for x in scores]),
            0.0,
        ),
        "dead": dead,
    }
    correlations = pd.DataFrame(advantages, columns=env.terms).loc[:, speaks].corr().fillna(0)
    return Measurements(pd.DataFrame(columns, env.terms), correlations, env.remainder_term)


def _roll_out(env: Env, length: int, policy: TrainedPolicy | None) -> Any:
    if policy and (policy.interface.observation_size, policy.interface.action_space.size) != (
        env.observation_size,
        env.action_space.size,
    ):
        raise InputError("That policy was trained on an environment with other observations or actions.")

    space = env.action_space
    fresh = jax.numpy.zeros(space.num_logits)  # The logits of a fresh policy: uniform, or a unit Gaussian.

    def act(before: PyTree, observation: Array, key: Array) -> tuple[Any, Array, Any]:
        drawn = space.sample(fresh, space.noise(key))
        if not policy:
            return before, space.to_env(drawn), space.scores(fresh, drawn)
        memory, action = policy.act(before, observation, key)
        if isinstance(space, Box):  # The policy has drawn the same noise from this key.
            return memory, action, space.scores(fresh, drawn)
        likely = jax.vmap(lambda key: policy.act(before, observation, key)[1])(jax.random.split(key, _DRAWS))
        return memory, action, space.scores(jax.numpy.log(jax.nn.one_hot(likely, space.size).mean(axis=0)), action)

    def one_step(carry: tuple[batch.Batch, Any], key: Array) -> tuple[Any, Any]:
        action_key, env_key = jax.random.split(key)
        memory, action, scores = jax.vmap(act)(carry[1], carry[0].observation, jax.random.split(action_key, _ENVS))
        envs, transition = batch.step(env, carry[0], action, env_key)
        return (envs, jax_helpers.where(transition.done, fresh_memory, memory)), (transition, scores)

    fresh_memory = jax.vmap(lambda _: policy.memory if policy else ())(np.arange(_ENVS))

    def run(key: Array) -> Any:
        return jax.lax.scan(one_step, (batch.start(env, key, _ENVS), fresh_memory), jax.random.split(key, length))[1]

    return jax.device_get(jax.jit(run)(jax.random.key(0)))


def _pulls(observations: np.ndarray, advantages: np.ndarray, scores: list[Any]) -> np.ndarray:
    """The length of each standardised advantage's gradient for a linear policy, over that of pure noise."""

    def standardized(x: np.ndarray) -> Any:
        return ((x - x.mean(axis=0)) / np.where(x.std(axis=0) > 0, x.std(axis=0), 1.0)).astype(np.float32)

    features, valid = standardized(observations[:, :_MOST_FEATURES].astype(float)), np.ones(len(advantages), bool)
    found = gradients.last_layer(standardized(advantages), features, (scores[0], scores[1]), jax.numpy.asarray(valid))
    of_noise = np.sqrt(sum(np.mean(np.sum(x**2, axis=1)) for x in scores) / len(valid))
    return np.linalg.norm(found, axis=1) / (of_noise or 1.0)


def _advantages(steps: Any, rewards: Any) -> np.ndarray:
    """Each term's GAE under a linear critic, fitted in closed form (LSTD).

    Raw rewards would mislead: they move together with the state, and a policy learns only from the rest.
    """
    seen = steps.observation[steps.valid][:, :_MOST_FEATURES].astype(float)

    def features(observation: np.ndarray) -> Any:
        x = np.clip((observation[..., :_MOST_FEATURES] - seen.mean(axis=0)) / (seen.std(axis=0) + 1e-8), -5, 5)
        return np.concatenate([np.ones((*x.shape[:-1], 1)), x, (x**2 - 1) / 2], axis=-1)

    now, later = features(steps.observation), features(steps.next_observation)
    x, change = now[steps.valid], (now - _GAMMA * later * ~steps.terminated[..., None])[steps.valid]
    ridge = 1e-3 * np.diag(np.arange(x.shape[1]) > 0)
    weights = np.linalg.solve(x.T @ change / len(x) + ridge, x.T @ rewards[steps.valid] / len(x))
    flags = {"terminated": steps.terminated, "truncated": steps.truncated, "valid": steps.valid}
    return np.asarray(
        returns.gae(rewards, now @ weights, later @ weights, **flags, gamma=_GAMMA, gae_lambda=_LAMBDA), float
    )
