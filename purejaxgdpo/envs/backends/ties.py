"""Settling two of MJX's ties by a rule, where it leaves them to rounding.

Each rule picks an outcome that MJX itself often gives. Without them, two compilations of one step disagree in most
states of a hand with a cube, or of a foot on a height field, and so a kernel could not be checked against JAX.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

_SHARE_TIED = 1e-3  # Of the square of the area's width. Scores that are closer than this count as equal.
_SAME_POINT = 1e-10  # m²
_LEAST_TURN = 1e-3  # An arc within this share of no turn, or of a whole one, is taken for none.
_NO_WRAP = -1  # As MJX marks it.
_PARALLEL = 3e-3  # The sine of the angle below which two lines are taken not to cross.

_is_wanted = contextvars.ContextVar("is_wanted", default=False)
_is_convex_pair = contextvars.ContextVar("is_convex_pair", default=False)


@contextlib.contextmanager
def settled() -> Iterator[None]:
    """For the physics that is traced inside. Any other use of MJX is as it was."""
    _install()
    with _turned_on(_is_wanted):
        yield


def four_points(points: Array, is_touching: Array, normal: Array) -> Array:
    """Which four points stand for the area in which two shapes touch: MJX's choice, but the first of any that tie.

    Each is the farthest by some measure. For the fourth, two corners of a triangle are exactly as far.
    """
    first = jnp.argmax(is_touching)
    from_first = points[first] - points
    squares = jnp.sum(from_first**2, axis=1)
    margin = _SHARE_TIED * jnp.max(jnp.where(is_touching, squares, 0)) + _SAME_POINT

    def best(scores: Array) -> Array:
        scores = jnp.where(is_touching, scores, -1)
        return jnp.argmax(scores >= scores.max() - margin)

    def off_line(offsets: Array, direction: Array) -> Array:
        return jnp.abs(offsets @ jnp.cross(normal, direction))

    second = best(squares)
    from_second = points[second] - points
    third = best(off_line(from_first, from_first[second]))
    fourth = best(off_line(from_first, from_first[third]) + off_line(from_second, from_second[third]))
    return jnp.array([first, second, third, fourth])


def unless_tangent(arc: Array, radius: Array) -> Array:
    """A tendon that only just touches its pulley wraps by an angle near 0, whose sign may make that a whole turn."""
    turns = arc / (2 * jnp.pi * radius)
    return jnp.where((turns < _LEAST_TURN) | (turns > 1 - _LEAST_TURN), _NO_WRAP, arc)


def are_parallel(first: Array, second: Array) -> Array:
    """Such a tendon's two straight parts are in line, and meet end to end. That must not count as a crossing."""
    area = first[0] * second[1] - first[1] * second[0]
    return area**2 < _PARALLEL**2 * (first @ first) * (second @ second)


@contextlib.contextmanager
def _turned_on(flag: contextvars.ContextVar[bool]) -> Iterator[None]:
    before = flag.set(True)
    try:
        yield
    finally:
        flag.reset(before)


@functools.cache
def _install() -> None:
    from mujoco.mjx._src import collision_convex, collision_driver, support

    usual_points = collision_convex._manifold_points
    usual_arc, usual_crossing = support._length_circle, support._is_intersect

    def points(*arguments: Array) -> Array:
        return (four_points if _is_wanted.get() and _is_convex_pair.get() else usual_points)(*arguments)

    def arc(start: Array, end: Array, side: Array, radius: Array) -> Array:
        length = usual_arc(start, end, side, radius)
        return unless_tangent(length, radius) if _is_wanted.get() else length

    def crossing(start: Array, end: Array, other_start: Array, other_end: Array) -> Array:
        crosses = usual_crossing(start, end, other_start, other_end)
        if not _is_wanted.get():
            return crosses
        return jnp.where(are_parallel(end - start, other_end - other_start), 0, crosses)

    vars(collision_convex)["_manifold_points"] = points
    vars(support).update(_length_circle=arc, _is_intersect=crossing)
    # A plane's, a sphere's and a capsule's contacts seldom tie, and keep MJX's own choice.
    convex_pairs = collision_convex.box_box, collision_convex.convex_convex, collision_convex.hfield_convex
    for pair, function in collision_driver._COLLISION_FUNC.items():
        if function in convex_pairs:
            collision_driver._COLLISION_FUNC[pair] = _turned_on(_is_convex_pair)(function)
