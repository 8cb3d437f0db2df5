"""Whatever the stack of wrappers, we train on what it pays and observes, or say what differs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax import envs as brax_envs
from brax.envs.wrappers import training
from foreign_envs import BraxCounter, Counter
from gymnax.wrappers import purerl
from helpers import play
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from mujoco_playground import wrapper as playground

from purejaxgdpo import InputError
from purejaxgdpo.envs import briefing, options
from purejaxgdpo.envs.probe import adoption
from purejaxgdpo.envs.rollout import batch

pytestmark = pytest.mark.filterwarnings("ignore:.*(residual|one term)")
LIMIT = 6


def adopted(source, **typed):
    return adoption.adopt(source, options.resolve({"kernel": False, **typed}, options.Maker({}, None)), "env.py", None)


def played(env, actions):
    """One environment, whose first episode is a whole one."""
    start = batch.start(env, jax.random.key(0), 1, stagger=False)
    actions = jnp.asarray(actions, jnp.float32 if np.ndim(actions) > 1 else int)[:, None]
    steps = batch.collect(env, start, None, lambda _, __, action: (None, action, None), actions, jax.random.key(1))[3]
    return jax.tree.map(lambda x: np.asarray(x[:, 0]), steps)


class Walker(brax_envs.Env):
    """It is paid for its place, faded in by the wrappers' clock. It has a rare bonus, and falls at 2.5."""

    action_size, observation_size, backend = 1, 1, "none"

    def __init__(self, state=brax_envs.State):
        self.state, self.physics = state, "pipeline_state" if state is brax_envs.State else "data"

    def reset(self, rng):
        zero = jnp.zeros(())
        return self.state(zero, zero[None], zero, zero, {"reward_place": zero, "reward_bonus": zero}, {})

    def step(self, state, action):
        x = getattr(state, self.physics) + action[0]
        terms = {"reward_place": x * jnp.minimum(state.info["steps"] / 3, 1), "reward_bonus": 5.0 * (action[0] == 1)}
        changes = {self.physics: x, "obs": x[None], "reward": sum(terms.values()), "done": 1.0 * (x > 2.5)}
        return state.replace(metrics=state.metrics | terms, **changes)


class Scaled(brax_envs.Wrapper):
    def step(self, state, action):
        after = self.env.step(state, 0.5 * action)
        return after.replace(reward=3 * after.reward)


class Novelty(brax_envs.Wrapper):
    """Its bonus fades over the whole of training."""

    def reset(self, rng):
        state = self.env.reset(rng)
        return state.replace(info={**state.info, "visits": jnp.zeros_like(state.reward)})

    def step(self, state, action):
        visits, after = state.info["visits"] + 1, self.env.step(state, action)
        return after.replace(reward=after.reward + 1 / visits, info={**after.info, "visits": visits})


class Smoothness(brax_envs.Wrapper):
    """It forgets its last action when it sees that an episode has ended."""

    def reset(self, rng):
        state = self.env.reset(rng)
        return state.replace(info={**state.info, "before": jnp.zeros_like(state.reward)})

    def step(self, state, action):
        change, after = action[..., 0] - (1 - state.done) * state.info["before"], self.env.step(state, action)
        return after.replace(reward=after.reward - change**2, info={**after.info, "before": action[..., 0]})


class PaysAtTheEnd(brax_envs.Wrapper):
    def step(self, state, action):
        after = self.env.step(state, action)
        return after.replace(reward=after.reward + 7 * after.done)


class Twice(brax_envs.Wrapper):
    def step(self, state, action):
        after, rewards = jax.lax.scan(lambda x, _: (y := self.env.step(x, action), y.reward), state, length=2)
        return after.replace(reward=rewards.sum(axis=0))


class NeedsRows(brax_envs.Wrapper):
    def step(self, state, action):
        after = self.env.step(state, action)
        return after.replace(reward=after.reward - jnp.abs(action).sum(axis=1))


def forked(cls):
    return type(cls.__name__, (cls,), {"step": cls.step, "__module__": __name__})


def stack(library, inside=(), outside=(), repeat=1):
    env = Walker(playground.mjx_env.State if library == "playground" else brax_envs.State)
    for layer in inside:
        env = layer(env)
    if library == "fork":
        env = forked(training.EpisodeWrapper)(forked(training.VmapWrapper)(env), LIMIT, repeat)
        env = forked(training.AutoResetWrapper)(env)
    else:
        env = (training.wrap if library == "brax" else playground.wrap_for_brax_training)(env, LIMIT, repeat)
    for layer in outside:
        env = layer(env)
    return env


def assert_as_by_hand(source, actions):
    def step(state, action):
        after = source.step(state, action[None])
        return after, (after.reward[0], after.obs[0], after.done[0] > 0, after.info["truncation"][0] > 0)

    actions = jnp.asarray(actions, jnp.float32)[:, None]
    rewards, seen, done, cut = jax.lax.scan(step, source.reset(jax.random.PRNGKey(0)[None]), actions)[1]
    steps = played(env := adopted(source), actions)
    np.testing.assert_allclose(steps.rewards.sum(axis=-1), rewards, rtol=2e-4, atol=1e-5)
    np.testing.assert_allclose(steps.observation[1:], seen[:-1], atol=1e-6)
    np.testing.assert_array_equal([steps.done, steps.truncated], [done, cut])
    assert done.sum() >= 2
    return env, steps


@settings(max_examples=12, phases=[Phase.generate])
@given(
    library=st.sampled_from(["brax", "playground", "fork"]),
    inside=st.lists(st.sampled_from([Scaled, Novelty, Twice]), max_size=2, unique=True),
    outside=st.lists(st.sampled_from([Scaled, Smoothness, PaysAtTheEnd, NeedsRows]), max_size=2, unique=True),
    repeat=st.integers(1, 3),
    seed=st.integers(0, 100),
)
def test_a_random_stack_pays_shows_and_ends_as_when_it_is_stepped_by_hand(library, inside, outside, repeat, seed):
    assert_as_by_hand(stack(library, inside, outside, repeat), np.random.default_rng(seed).uniform(-0.7, 1, 20))


@pytest.mark.parametrize("outside", [[], [Smoothness], [PaysAtTheEnd], [NeedsRows]])
def test_a_step_reads_the_wrappers_clock_and_the_limit_has_its_last_observation(outside):
    _, steps = assert_as_by_hand(stack("fork", [Novelty], outside), [0.1] * 14)
    assert steps.truncated[5] and steps.next_observation[5] == pytest.approx(0.6)


@pytest.mark.parametrize(("inside", "outside", "repeat"), [([], [Novelty], 2), ([Twice], [], 1)])
def test_under_an_action_repeat_each_term_is_its_sum_and_a_rare_one_is_kept(inside, outside, repeat):
    env, steps = assert_as_by_hand(stack("brax", inside, outside, repeat), [1, -1, 0.25] * 5)
    paid = dict(zip(env.terms, steps.rewards.T, strict=True))
    assert paid["bonus"][:3].tolist() == [10, 0, 0]
    assert paid["place"][1] == pytest.approx((1 + 0) * repeat / 3)


def test_what_is_carried_over_is_shown_and_a_drawn_goal_is_not():
    class Goal(Walker):
        def reset(self, rng):
            return super().reset(rng).replace(info={"goal": jax.random.uniform(rng), "level": jnp.int32(0)})

    assert "carried over info/level, from" in briefing.table(adopted(training.wrap(Goal(), LIMIT)))


def test_a_bare_environment_keeps_its_curriculum_and_nothing_else():
    class Rising(BraxCounter):
        episode_length = 2

        def reset(self, rng):
            return super().reset(rng).replace(info={"curriculum_id": jnp.int32(0), "other": jnp.int32(0)})

        def step(self, state, action):
            info = {name: x + 1 for name, x in state.info.items()}
            return state.replace(reward=10.0 * info["curriculum_id"] + info["other"], info=info)

    assert played(adopted(Rising()), np.zeros((4, 1))).rewards.ravel().tolist() == [11, 22, 31, 42]


def test_a_gymnax_wrapper_keeps_its_state():
    class Counting(purerl.GymnaxWrapper):
        def reset(self, key, params=None):
            seen, state = self._env.reset(key, params)
            return seen, (state, 0.0)

        def step(self, key, state, action, params=None):
            seen, inner, _, *rest = self._env.step(key, state[0], action, params)
            return seen, (inner, state[1] + 1), state[1], *rest

    steps = played(adopted(Counting(Counter())), [0] * 6)
    assert steps.rewards.ravel().tolist() == [0, 1, 2, 3, 4, 5] and steps.observation[4] == 0


def test_a_wrapper_that_mixes_the_environments_of_a_batch_is_refused():
    class Centred(brax_envs.Wrapper):
        def step(self, state, action):
            after = self.env.step(state, action)
            return after.replace(reward=after.reward - after.reward.mean())

    with pytest.raises(InputError, match=r"reward of Centred\.step changes"):
        adopted(stack("brax", outside=[Centred]))


def test_a_wrapper_that_only_shares_a_name_with_brax_keeps_its_effect():
    impostor = type("AutoResetWrapper", (brax_envs.Wrapper,), {"step": Scaled.step})
    assert_as_by_hand(stack("brax", outside=[impostor]), [0.3] * 14)


class Timed(brax_envs.Env):
    """Declares no limit. `ends(count, seconds, action)` says when it is done."""

    action_size, observation_size, backend, dt = 1, 1, "none", 0.02

    def __init__(self, ends):
        self.ends = ends

    def reset(self, rng):
        zero = jnp.zeros(())
        return brax_envs.State(zero, zero[None], zero, zero, {}, {"count": jnp.int32(0)})

    def step(self, state, action):
        count, seconds = state.info["count"] + 1, state.pipeline_state + self.dt
        done = 1.0 * self.ends(count, seconds, action[0])
        return state.replace(pipeline_state=seconds, reward=action[0], done=done, info={"count": count})


@pytest.mark.parametrize(
    ("ends", "limit"),
    [
        (lambda count, seconds, action: (count >= 1500) | (action > 0.99), 1500),
        (lambda count, seconds, action: count > 9, 10),
        (lambda count, seconds, action: seconds > 1.99, 100),
        (lambda count, seconds, action: (count > 9) & (action > 0.9), None),
    ],
)
def test_a_limit_that_is_neither_declared_nor_marked_is_a_truncation(ends, limit):
    env = adopted(Timed(ends))
    assert env.max_steps == (limit or 1000)
    if limit:
        steps = played(env, np.zeros((limit, 1)))
        assert steps.truncated[-1] and not steps.done[:-1].any() and not steps.terminated.any()
    else:
        assert play(env, 40, 8).terminated.any()
