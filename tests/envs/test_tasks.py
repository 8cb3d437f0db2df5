import jax
import jax.numpy as jnp
import moocore
import numpy as np
import pytest
from helpers import play

from purejaxgdpo import envs
from purejaxgdpo.core.contract import Policy
from purejaxgdpo.envs.tasks import velocity
from purejaxgdpo.envs.tasks.verifier import CLOSE, END, FIRST_DIGIT, OPEN, THINK

KEY = jax.random.key(0)


@pytest.mark.parametrize(("front", "volume"), [("convex", 401.8), ("concave", 1155)])
def test_deep_sea_treasures_front_has_the_published_hypervolume(front, volume):
    env = envs.make("task/deep-sea-treasure", front=front)
    step, seen, frontier, found = jax.jit(env.step), {(0, 0)}, [env.reset(KEY)[0]], []
    for time in range(1, 25):  # Breadth first, through the environment itself.
        results = [step(KEY, cell, action) for cell in frontier for action in range(4)]
        frontier = []
        for result in results:
            if (cell := tuple(result.state.tolist())) not in seen:
                seen.add(cell)
                assert result.rewards["time"] == -1
                found += [(result.rewards["treasure"], -time)] * bool(result.terminated)
                frontier += [result.state] * (not result.terminated)
    assert len(seen) == 121 - 49  # The rest is rock.
    np.testing.assert_allclose(found, env.pareto_front)
    assert moocore.hypervolume(np.array(found), ref=[0, -25], maximise=True) == pytest.approx(volume)


def test_the_fruit_trees_leaves_have_the_published_hypervolume():
    env = envs.make("task/fruit-tree")
    turns = (np.arange(64) >> np.arange(5, -1, -1)[:, None]) & 1  # Every path, in binary.
    steps = play(env, 6, 64, actions=jnp.asarray(turns))
    assert steps.terminated[5].all() and not steps.terminated[:5].any() and not steps.rewards[:5].any()
    np.testing.assert_array_equal(steps.rewards[5], env.pareto_front)
    volume = moocore.hypervolume(0.99**5 * np.array(steps.rewards[5], float), ref=np.zeros(6), maximise=True)
    assert volume == pytest.approx(9302.38, abs=0.02)
    assert [len(envs.make("task/fruit-tree", depth=depth).pareto_front) for depth in (5, 7)] == [32, 128]


def test_the_point_robots_straight_path_arrives_and_collides():
    env = envs.make("task/point-robot")

    def straight(memory, observation, key):
        return memory, observation[6:8] / jnp.linalg.norm(observation[6:8])

    result = envs.evaluate(env, Policy(straight), KEY)
    assert result["rewards/completion"] == 10
    assert result["rewards/progress"] == pytest.approx(2.1, abs=0.1)
    assert result["rewards/energy"] == pytest.approx(-0.01 * result["episode_length"])
    assert result["rewards/collision"] < -3


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ([OPEN, "right", CLOSE, END], (1, 1, 1)),
        ([THINK, THINK, OPEN, "right", CLOSE, END], (1, 1, 0.5)),
        ([OPEN, "wrong", CLOSE, END], (0, 1, 1)),
        (["wrong", "right", END], (1, 0.2, 1)),
        ([CLOSE, OPEN, "right", CLOSE, END], (1, 0.8, 0.75)),
        ([END], (0, 0.2, 1)),
        ([THINK] * 8, (0, 0, 0)),
    ],
)
def test_verifiers_pay_at_the_end(reply, expected):
    env = envs.make("task/verifier")
    state = env.reset(KEY)[0]._replace(prompt=jnp.array([0, 1, 0]))
    for count, token in enumerate(reply, 1):
        step = env.step(KEY, state, {"right": FIRST_DIGIT + 1, "wrong": FIRST_DIGIT + 2}.get(token, token))
        state, paid = step.state, [float(step.rewards[term]) for term in env.terms]
        assert step.terminated == (count == len(reply))
        assert paid == pytest.approx(expected if step.terminated else (0, 0, 0))
        assert step.observation[:12].sum() == min(3, 1 + reply[:count].count(THINK))


@pytest.mark.slow
@pytest.mark.parametrize("robot", velocity.ROBOTS)
def test_velocity_tasks_have_six_live_terms_of_very_different_sizes(robot):
    steps = play(envs.make(f"task/{robot}-velocity"), 100, num_envs=4)
    sizes = np.abs(steps.rewards).mean(axis=(0, 1))
    print(robot, sizes, (steps.rewards[..., -1] < 0).mean())
    assert steps.valid.all() and (sizes[:-1] > 0).all() and len(sizes) == 6
    assert sizes.max() / sizes[:-1].min() > 100
    assert (steps.rewards[..., -1] < 0).mean() < 0.2
