"""The rules for MJX's ties give one of its own outcomes, whatever the rounding, and only where they are asked for."""

import contextlib

import jax
import numpy as np
import pytest
from mujoco.mjx._src import collision_convex, support

from purejaxgdpo import envs
from purejaxgdpo.envs.backends import kernel_use, ties


@pytest.mark.parametrize(("fourth", "outcomes"), [([0.2, 0.5], 2), ([1.4, 1.0], 1)], ids=["triangle", "quadrilateral"])
def test_a_contacts_four_points_are_one_of_mjxs_choices(fourth, outcomes):
    flat = np.array([[0, 0], [1.5, -0.3], [0.2, 1], fourth, [0.3, 0.3], [0.5, 0.2], [9, 9]])
    nudged = flat + np.random.default_rng(0).normal(0, 1e-7, (200, *flat.shape))
    points, is_touching, up = np.pad(nudged, [(0, 0), (0, 0), (0, 1)]), np.arange(7) < 6, np.eye(3)[2]

    def choices(function):
        return set(map(tuple, jax.jit(jax.vmap(function, (0, None, None)))(points, is_touching, up).tolist()))

    ours, theirs = choices(ties.four_points), choices(collision_convex._manifold_points)
    assert len(ours) == 1 and ours <= theirs and len(theirs) == outcomes


def test_a_tendon_that_just_touches_its_pulley_does_not_go_round_it():
    angles = np.array([-1e-6, 1e-6, 1, -1])
    ends = np.stack([np.cos(angles), np.sin(angles)], axis=1)

    def arcs(context):
        with context():
            return jax.jit(jax.vmap(lambda end: support._length_circle(np.eye(2)[0], end, 1, 2.0)))(ends)

    np.testing.assert_allclose(arcs(ties.settled), [-1, -1, 2, 4 * np.pi - 2], atol=2e-3)
    np.testing.assert_allclose(arcs(contextlib.nullcontext), [4 * np.pi, 0, 2, 4 * np.pi - 2], atol=2e-3)


def test_lines_that_meet_end_to_end_do_not_cross_and_others_still_do():
    lines = np.array([[[0, 0], [1, 1e-6], [2, 0], [0.9, 1e-6]], [[0, 0], [1, 1], [0, 1], [1, 0]]])

    def crossings(context):
        with context():
            return jax.jit(jax.vmap(lambda ends: support._is_intersect(*ends)))(lines).tolist()

    assert crossings(ties.settled) == [0, 1] and crossings(contextlib.nullcontext) == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LeapCubeRotateZAxis", "AeroCubeRotateZAxis", "BerkeleyHumanoidJoystickRoughTerrain"])
def test_a_task_that_is_full_of_ties_passes_the_check(name, menagerie):
    assert kernel_use.build(envs.make(f"playground/{name}", kernel=True))
