"""Checking a declared mirror against the simulator, by short episodes of random actions.

If the mirror is right, two quantities move together just as their mirror images do: a left hip's action rolls the
trunk as the right one's rolls it back. No robot is quite symmetric, so only what most evidence contradicts fails.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from purejaxgdpo.core import jax_helpers
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.networks.mirrors import Mirror, Symmetry
from purejaxgdpo.core.spaces import Box
from purejaxgdpo.envs import task_terms
from purejaxgdpo.envs.backends import kernel_use
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.envs.rollout import stepping

EPISODES, STEPS, BATCHES = 512, 24, 32  # The batches' spread tells what is only noise.
SURE = 6.0  # Standard errors.
FAINT, STRONG = 0.05, 0.2  # Correlations. All strong ones count alike, so that a few can't outvote the rest.
LEAST_AGREEMENT = 0.5
_MOST_NAMED = 6
_TASK = "the task's reward"


def check(env: Env, symmetry: Symmetry, labels: Sequence[str | None]) -> None:
    """`labels` are for the flat observation and then the action. One that is None has no mirror."""
    judge(record(env), symmetry, labels)


def record(env: Env) -> tuple[np.ndarray, ...]:
    """[T, N, ...]: observations, actions in the policy's units, the task's reward, and which steps count."""
    space, weights = env.action_space, np.array([*env.reward_weights.values()]) * task_terms.mask(env)
    draw = np.random.default_rng(0)
    shape = min(STEPS, max(2, stepping.step_limit(env))), EPISODES, space.size
    is_box = isinstance(space, Box)
    actions = draw.uniform(-0.7, 0.7, shape) if is_box else np.eye(space.size)[draw.integers(shape[2], size=shape[:2])]

    def episode(key: jax.Array, actions: jax.Array) -> Any:
        def step(now: stepping.Episode, inputs: Any) -> tuple[stepping.Episode, Any]:
            action = space.to_env(inputs[0] if is_box else inputs[0].argmax())
            after, x = stepping.advance(env, now, action, inputs[1], stepping.step_limit(env))
            return after, (x.observation, x.next_observation, x.rewards @ weights, x.valid, x.done)

        keys = jax.random.split(key, len(actions) + 1)
        return jax.lax.scan(step, stepping.begin(env, keys[0]), (actions, keys[1:]))[1]

    with jax.default_matmul_precision("highest"):
        kernel_use.build(env)
        options = jax_helpers.QUICKER_CODE_GENERATOR if jax.default_backend() == "cpu" else None
        play = jax.jit(jax.vmap(episode, (0, 1), 1), compiler_options=options)
        before, after, reward, valid, done = jax.device_get(
            play(jax.random.split(jax.random.key(0), EPISODES), actions)
        )
    return before, actions, after, reward, valid & (np.cumsum(done, axis=0) == done)


def judge(recorded: Sequence[np.ndarray], symmetry: Symmetry, labels: Sequence[str | None]) -> None:
    before, actions, after, reward, valid = recorded
    mirror, labels = symmetry.observation + symmetry.action + Mirror.identity(1), [*labels, _TASK]
    known = np.array([label is not None for label in labels])
    values = np.concatenate([before, actions, np.zeros_like(reward)[..., None]], axis=-1) * known
    # A command moves nothing, but it decides whether a change of speed pays.
    gain = np.diff(reward, axis=0, prepend=reward[:1])[..., None]
    changes = np.concatenate([after - before, np.zeros_like(actions), np.ones_like(gain)], axis=-1) * known
    links = [_correlations(values, effects, valid, mirror) for effects in (changes, gain * changes)]
    agreed = _between_entries(sum(found * image for found, image in links))
    evidence = _between_entries(sum(found**2 + image**2 for found, image in links) / 2)

    wrong, remedy = _far_from_its_image(values[valid], mirror), "has other values than its mirror image"
    if not wrong.any():
        wrong, remedy = _against_the_majority(agreed), "has the wrong sign"
    order = np.flatnonzero(wrong)
    if not wrong.any():
        agreement = np.where(
            evidence.sum(axis=1) > 2 * STRONG**2, agreed.sum(axis=1) / (evidence.sum(axis=1) + 1e-9), 1
        )
        order = np.argsort(agreement, kind="stable")[: np.sum(agreement < LEAST_AGREEMENT)]
        remedy = "doesn't move as its mirror image does, so its twin or its sign is wrong"
    if len(order):
        named = [str(labels[entry]) for entry in order]
        more = f" The same goes for: {'; '.join(named[1:_MOST_NAMED])}{'...' * (len(named) > _MOST_NAMED)}."
        raise InputError(
            f"The declared mirror disagrees with the simulator: {named[0]} {remedy}.{more * (len(named) > 1)} "
            "Mend it, or set mirror = false if the robot or its task is not symmetric."
        )


def _standardized(x: np.ndarray, valid: np.ndarray, mirror: Mirror) -> np.ndarray:
    """Centred at each step, which takes out clocks and the start's own side, and scaled as its twin is."""
    weights = valid[..., None].astype(np.float32)
    mean = np.sum(x * weights, axis=1, keepdims=True) / np.maximum(weights.sum(axis=1, keepdims=True), 1)
    centred = ((x - mean) * weights).astype(np.float32)
    variance, size = (np.mean(np.square(y * weights), axis=(0, 1), dtype=float) for y in (centred, x))
    spread = np.sqrt((variance + variance[list(mirror.twins)]) / 2)
    return np.clip(centred / np.where(variance > 1e-10 * size, spread, np.inf), -5, 5).astype(np.float32)


def _correlations(causes: np.ndarray, effects: np.ndarray, valid: np.ndarray, mirror: Mirror) -> tuple[Any, Any]:
    """Of each cause with each effect, and those of their mirror images. 0 where both may be noise."""
    x, y = (_standardized(z, valid, mirror).swapaxes(0, 1).reshape(BATCHES, -1, z.shape[-1]) for z in (causes, effects))
    batches = x.swapaxes(1, 2) @ y / x.shape[1]
    found, error = batches.mean(axis=0), batches.std(axis=0, ddof=1) / np.sqrt(BATCHES)
    twins, signs = np.ix_(mirror.twins, mirror.twins), np.outer(mirror.signs, mirror.signs)
    is_real = np.abs(found) > np.maximum(FAINT, SURE * np.maximum(error, error[twins]))
    clipped = np.clip(found, -STRONG, STRONG) * (is_real | is_real[twins])
    return clipped, signs * clipped[twins]


def _between_entries(cells: Any) -> np.ndarray:
    return (cells + cells.T) * (1 - np.eye(len(cells)))


def _far_from_its_image(rows: np.ndarray, mirror: Mirror) -> np.ndarray:
    """For an entry that hardly moves, such as gravity's z."""
    mean, spread, twins = rows.mean(axis=0), rows.std(axis=0), list(mirror.twins)
    return np.abs(mean - mirror.signs * mean[twins]) > 4 * (spread + spread[twins]) + 0.1 * np.abs(mean) + 1e-6


def _against_the_majority(agreed: np.ndarray) -> np.ndarray:
    """Entries whose other sign would fit far better. A joint's angle, speed and action are often wrong together."""
    votes, weight = np.ones(len(agreed)), np.abs(agreed).sum(axis=1) + 1e-9
    for _ in range(100):
        votes += agreed @ votes / weight
        votes /= np.abs(votes).max()
    wrong = votes < 0 if np.mean(votes < 0) <= 0.5 else votes > 0
    across = agreed[np.ix_(wrong, ~wrong)]
    return wrong & (across.sum() < -LEAST_AGREEMENT * np.abs(across).sum())
