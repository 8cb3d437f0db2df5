"""Checking a declared mirror against the simulator, by short episodes of random actions.

If the mirror is right, two quantities move together just as their mirror images do: a left hip's action rolls the
trunk as the right one's rolls it back. No robot is quite symmetric, so only what most evidence contradicts fails.
"""

import warnings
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
from purejaxgdpo.envs.probe import sides
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.envs.rollout import stepping

EPISODES, STEPS, BATCHES = 512, 24, 32  # The batches' spread tells what is only noise.
SURE = 6.0  # Standard errors.
FAINT, STRONG = 0.05, 0.2  # Correlations. All strong ones count alike, so that a few can't outvote the rest.
LEAST_AGREEMENT, ALIKE = 0.5, 0.85  # Of 1.
CONTRARY = 0.92  # A wrong sign agrees by about −1, and a sensor far off the robot's middle by up to −0.9.
_MOST_NAMED, _MOST_TERMS = 6, 3
_TASK = "the task's reward"


def check(env: Env, symmetry: Symmetry, labels: Sequence[str | None]) -> None:
    """`labels` are for the flat observation and then the action. One that is None has no mirror."""
    judge(record(env), symmetry, labels)


def record(env: Env) -> tuple[np.ndarray, ...]:
    """[T, N, ...]: observations, actions in the policy's units, the task's rewards, and which steps count."""
    space, weights = env.action_space, _task_weights(env)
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


def _task_weights(env: Env) -> np.ndarray:
    """[K, R]: the whole task, and a few of its terms alone, since one term's noise can hide another's command."""
    whole = np.array([*env.reward_weights.values()]) * task_terms.mask(env)
    is_own_image = [set(env.terms).isdisjoint(sides.others(term)) for term in env.terms]
    alone = list(np.diag(whole)[(whole != 0) & is_own_image])
    return np.transpose([whole, *alone[:_MOST_TERMS] * (len(alone) > 1)])


def judge(recorded: Sequence[np.ndarray], symmetry: Symmetry, labels: Sequence[str | None]) -> None:
    before, actions, after, reward, valid = recorded
    mirror, labels = symmetry.observation + symmetry.action + Mirror.identity(1), [*labels, _TASK]
    known = np.array([label is not None for label in labels])
    values = np.concatenate([before, actions, np.zeros_like(reward[..., :1])], axis=-1, dtype=np.float32) * known
    moved = _centred(after - before, valid)
    unmoved = np.zeros_like(actions), np.ones_like(reward[..., :1])
    changes = np.concatenate([moved, *unmoved], axis=-1, dtype=np.float32) * known
    # A command moves nothing, but it decides whether a change of speed pays.
    gains = np.diff(reward, axis=0, prepend=reward[:1])
    factors = [1, *np.split(gains, gains.shape[-1], axis=-1)]
    causes = _standardized(values, valid, mirror)
    effects = (_standardized(factor * changes, valid, mirror) for factor in factors)
    links = np.array([_correlations(causes, own, mirror) for own in effects])
    clipped = np.clip(links, -STRONG, STRONG)

    def refuse(entries: np.ndarray, fault: str) -> None:
        if len(entries):
            raise InputError(
                f"The declared mirror disagrees with the simulator: {_named(labels, entries, fault)} "
                "Mend it, or set mirror = false if the robot or its task is not symmetric."
            )

    refuse(np.flatnonzero(_far_from_its_image(values[valid], mirror)), "has other values than its mirror image")
    refuse(_forgotten_twins(clipped, mirror), "was given no twin, but moves as another entry's mirror image does")
    is_sensor = np.append(np.mean((after != before)[valid], axis=0) > 0.5, [False] * (actions.shape[-1] + 1))
    against = _against_the_majority(_agreement(clipped)[0])
    (agreement, weight), (exact, _) = (_with_the_rest(x, against) for x in (clipped, links))
    is_clear = exact < -CONTRARY
    refuse(np.flatnonzero(against & (is_clear | ~is_sensor)), "has the wrong sign")

    agreement = np.where(against | (weight > 2 * STRONG**2), agreement, 1)
    doubtful = np.argsort(agreement, kind="stable")[: np.sum(agreement < LEAST_AGREEMENT)]
    if not all(entry == mirror.twins[entry] and is_sensor[entry] for entry in doubtful):
        refuse(doubtful, "doesn't move as its mirror image does, so its twin or its sign is wrong")
    if len(doubtful):
        fault = "is only partly symmetric. Check its sign, unless its sensor sits off the robot's middle"
        warnings.warn(f"In the declared mirror, {_named(labels, doubtful, fault)}", stacklevel=2)


def _named(labels: Sequence[str | None], entries: np.ndarray, fault: str) -> str:
    first, *others = (str(labels[entry]) for entry in entries)
    more = f" The same goes for: {'; '.join(others[: _MOST_NAMED - 1])}{'...' * (len(entries) > _MOST_NAMED)}."
    return f"{first} {fault}.{more * bool(others)}"


def _forgotten_twins(links: np.ndarray, mirror: Mirror) -> np.ndarray:
    """Entries that are declared to be their own images and are not, where two of them are each other's."""
    everything = np.arange(len(mirror.twins))
    agreement, weight = _with_the_rest(links, everything < 0)
    is_suspect = (everything == mirror.twins) & (np.abs(agreement) < LEAST_AGREEMENT) & (weight > 2 * STRONG**2)

    def profiles(side: np.ndarray) -> np.ndarray:
        rows = np.hstack([x[np.ix_(is_suspect, ~is_suspect)] for x in (*side, *side.swapaxes(1, 2))])
        return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-9)

    likeness = np.abs(profiles(links[:, 0]) @ profiles(links[:, 1]).T)
    return everything[is_suspect][((likeness > ALIKE) & (np.diag(likeness) < LEAST_AGREEMENT)[:, None]).any(axis=1)]


def _centred(x: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """At each step, which takes out clocks and the start's own side."""
    weights = valid[..., None].astype(np.float32)
    mean = np.sum(x * weights, axis=1, keepdims=True) / np.maximum(weights.sum(axis=1, keepdims=True), 1)
    return ((x - mean) * weights).astype(np.float32)


def _standardized(x: np.ndarray, valid: np.ndarray, mirror: Mirror) -> np.ndarray:
    """Centred, and scaled as its twin is."""
    weights, centred = valid[..., None].astype(np.float32), _centred(x, valid)
    variance, size = (np.mean(np.square(y * weights), axis=(0, 1), dtype=float) for y in (centred, x))
    spread = np.sqrt((variance + variance[list(mirror.twins)]) / 2)
    return np.clip(centred / np.where(variance > 1e-10 * size, spread, np.inf).astype(np.float32), -5, 5)


def _correlations(causes: np.ndarray, effects: np.ndarray, mirror: Mirror) -> tuple[Any, Any]:
    """Of each cause with each effect, and those of their mirror images. 0 where both may be noise."""
    x, y = (z.swapaxes(0, 1).reshape(BATCHES, -1, z.shape[-1]) for z in (causes, effects))
    batches = x.swapaxes(1, 2) @ y / x.shape[1]
    found, error = batches.mean(axis=0), batches.std(axis=0, ddof=1) / np.sqrt(BATCHES)
    twins, signs = np.ix_(mirror.twins, mirror.twins), np.outer(mirror.signs, mirror.signs)
    is_real = np.abs(found) > np.maximum(FAINT, SURE * np.maximum(error, error[twins]))
    real = found * (is_real | is_real[twins])
    return real, signs * real[twins]


def _agreement(links: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each two entries, how far their links agree with the images of these, and the most that they could."""
    found, image = links.swapaxes(0, 1)
    agreed, most = (
        (x + x.T) * (1 - np.eye(len(x))) for x in ((found * image).sum(0), (found**2 + image**2).sum(0) / 2)
    )
    return agreed, most


def _with_the_rest(links: np.ndarray, left_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's agreement with the others, from −1 to 1, and the weight of its evidence."""
    agreed, most = (x[:, ~left_out].sum(axis=1) for x in _agreement(links))
    return agreed / (most + 1e-9), most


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
