"""Each robot's own curriculum on terrain. It lives in the state's `info`, of which training keeps "curriculum"."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array
from mujoco.mjx._src import math

from purejaxgdpo.envs.tasks.legged import Ground
from purejaxgdpo.legged.terrain import Terrain

RISE = 0.1  # Of the level, after an episode.
GOOD, BAD = 0.55, 0.75  # An episode's tracking error, as a share of standing still's.
EASIER_SHARE = 0.25  # Of the episodes, which are at any difficulty up to the level, so that low steps aren't forgotten.
UNTRAINED = -1.0  # In place of a level, where no episode came before.

Info = Mapping[str, Array]


def start(terrain: Terrain, qpos: Array, key: Array) -> tuple[Array, dict[str, Array]]:
    """`qpos` with any heading, and the entries of `info`."""
    if terrain.is_flat:
        return qpos, {}
    heading, kind, ease = jax.random.uniform(key, (3,))
    turn = math.axis_angle_to_quat(jnp.array([0, 0, 1.0]), 2 * jnp.pi * heading)
    info = {
        "terrain": (kind * len(terrain.kinds)).astype(jnp.int32),
        "share_of_level": jnp.minimum(ease / EASIER_SHARE, 1.0),
        "level": jnp.float32(UNTRAINED),  # This episode's, from its first step on.
        "curriculum": jnp.float32(UNTRAINED),  # The next one's, if it ended now.
        "age": jnp.int32(0),
        "errors": jnp.zeros(2),  # The sums of its tracking error, and of standing still's.
    }
    return qpos.at[3:7].set(math.quat_mul(turn, qpos[3:7])), info


def _level(info: Info) -> Array:
    return jnp.where(info["age"] == 0, info["curriculum"], info["level"])


def ground(info: Info) -> Ground:
    """An episode that follows no other, as each one of an evaluation, is at full difficulty."""
    if "terrain" not in info:
        return Ground()
    return Ground(info["terrain"], jnp.where(_level(info) == UNTRAINED, 1.0, _level(info) * info["share_of_level"]))


def after_step(info: Info, error: Array, fell: Array) -> dict[str, Array]:
    errors = info["errors"] + jnp.stack([error, jnp.linalg.norm(info["command"][:2])])
    was_asked_to_move = errors[1] > 0
    is_good = was_asked_to_move & (errors[0] < GOOD * errors[1])
    is_bad = was_asked_to_move & (errors[0] > BAD * errors[1])
    level = _level(info)
    earned = jnp.clip(level + RISE * jnp.where(fell | is_bad, -1.0, 1.0 * is_good), 0.0, 1.0)
    return {**info, "level": level, "curriculum": earned, "age": info["age"] + 1, "errors": errors}


def metrics(terrain: Terrain, info: Info, error: Array, fell: Array, episode_length: int) -> dict[str, Array]:
    """With several kinds, each has its own figures, which are NaN in an episode on another."""
    found = {"difficulty": jnp.asarray(ground(info).difficulty)}
    ends = fell | (info["age"] == episode_length)
    for which, kind in enumerate(terrain.kinds if len(terrain.kinds) > 1 else ()):
        found[f"{kind}_tracking_error"] = jnp.where(info["terrain"] == which, error, jnp.nan)
        found[f"{kind}_fall_rate"] = jnp.where((info["terrain"] == which) & ends, 1.0 * fell, jnp.nan)
    return found
