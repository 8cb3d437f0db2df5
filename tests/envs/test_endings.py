"""Falls, goals and time limits are three things, told apart by the environment's own labels."""

import jax
import jax.numpy as jnp
import probes
import pytest
from brax.envs.base import State
from helpers import PROBES, SMALL, cli, play, train

from purejaxgdpo import InputError, envs
from purejaxgdpo.algorithms import ppo
from purejaxgdpo.envs import briefing
from purejaxgdpo.envs.rollout import stepping


class Walk(probes.Counter):
    """Ends after ten steps, and pays `reward(steps left)`. Its metric is 1 on the last step."""

    def __init__(self, reward, metric="arrived", endings=None):
        super().__init__(limit=20, falls_at=10)
        self.reward, self.reward_weights, self.metric, self.endings = reward, {"aim": 1.0}, metric, endings

    def step(self, key, state, action):
        own = {"rewards": {"aim": self.reward(9.0 - state)}, "metrics": {self.metric: 1.0 * (state == 9)}}
        return super().step(key, state, action)._replace(**own)


def prize(left):
    return 5.0 * (left == 0)


@pytest.mark.parametrize(
    ("env", "is_goal"),
    [
        (Walk(prize), True),
        (Walk(prize, endings="falls"), False),
        (Walk(lambda left: -left), False),
        (Walk(lambda left: -1.0), False),
        (Walk(lambda left: 1.0), False),
        (Walk(lambda left: 3.0**-left), False),
        (Walk(lambda left: -prize(left)), False),
        (Walk(lambda left: -left, endings="goals"), True),
        (Walk(lambda left: -left, endings="arrived"), True),
        (Walk(lambda left: -left, endings="aim"), False),
        (Walk(lambda left: -left, metric="success"), True),
        (Walk(lambda left: -left, metric="is_success"), True),
    ],
)
def test_a_goal_needs_a_label_or_a_bonus_on_its_last_step_alone(env, is_goal):
    metrics = stepping.episode_metrics(env, play(env, 10))
    assert (metrics["goal_rate"], metrics["fall_rate"]) == (is_goal, not is_goal)


def test_one_batch_may_hold_all_three_endings_and_an_option_renames_them():
    usual, swapped = (envs.make(f"{PROBES}:Shore", **x) for x in ({}, {"endings": "Drowned"}))
    actions = jnp.broadcast_to(jnp.array([[1.0], [-1.0], [0.0], [0.0]]), (100, 4, 1))
    ours, theirs = (play(env, 100, 4, actions=actions) for env in (usual, swapped))
    assert ours.at_goal.any(axis=0).tolist() == theirs.fell.any(axis=0).tolist() == [True, False, False, False]
    assert ours.fell.any(axis=0).tolist() == theirs.at_goal.any(axis=0).tolist() == [False, True, False, False]
    assert ours.truncated[-1].tolist() == [False, False, True, True]
    assert "a goal where drowned is above 0" in " ".join(briefing.table(swapped).split())
    with pytest.raises(InputError, match="Did you mean 'goals'"):
        envs.make(f"{PROBES}:Shore", endings="goal")


class Clip:
    """Starts at a random frame of twelve, and ends with the last one. With `can_fall`, an action of 1 ends it too."""

    action_size = 1

    def __init__(self, mark="time_out", can_fall=False, marks_falls=False, endings=None):
        self.mark, self.can_fall, self.marks_falls, self.endings = mark, can_fall, marks_falls, endings

    def reset(self, rng):
        zero, frame = jnp.zeros(()), jax.random.randint(rng, (), 0, 8)
        return State(frame, jnp.zeros(1), zero, zero, {}, {self.mark: zero})

    def step(self, state, action):
        frame, fell = state.pipeline_state + 1, self.can_fall & (action[0] > 0.9)
        done, is_over = fell | (frame == 12), (frame == 12) & ~fell
        info = state.info | {self.mark: 1.0 * (done if self.marks_falls else is_over)}
        return state.replace(pipeline_state=frame, reward=action[0], done=1.0 * done, info=info)


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({}, "truncated"),
        ({"mark": "time_outs", "can_fall": True}, "truncated"),
        ({"can_fall": True, "marks_falls": True}, "fell"),
        ({"mark": "other"}, "fell"),
        ({"mark": "other", "endings": "goals"}, "at_goal"),
    ],
)
def test_a_labelled_time_limit_may_come_at_any_step(options, ending):
    env = envs.make(f"{__file__}:Clip", **options, kernel=False)
    steps = play(env, 12, 8, actions=jnp.zeros((12, 8, 1)))
    assert steps.done.sum() >= 8 and (getattr(steps, ending) == steps.done).all()
    assert ("its time_out" in " ".join(briefing.table(env).split())) == (ending == "truncated")


def test_a_goal_is_no_fall_for_a_curriculum():
    env = envs.make("task/deep-sea-treasure", observation_noise=0.01, curriculum={"at_most": {"fall_rate": 0}})
    _, metrics = train(ppo, env, total_steps=6 * 256, num_envs=8, hidden_sizes=())
    assert metrics["difficulty"][-1] > 0.9 and metrics["goal_rate"][-1] > 0.5


def test_an_episode_that_goes_nan_counts_as_a_fall():
    env = probes.Counter(limit=5, nan_at=3)
    metrics = stepping.episode_metrics(env, play(env, 6))
    assert (metrics["fall_rate"], metrics["return"], metrics["episodes"], metrics["invalid_steps"]) == (1, 2, 0, 2)


@pytest.mark.parametrize(("value", "words"), [("nan", "is NaN"), ("1e16", "is 1e+16, past the limit of 1e+15")])
def test_a_term_that_is_unusable_from_the_start_stops_the_run_and_is_named(tmp_path, value, words):
    flags = "--env", f"{PROBES}:spoiled", "--env-options", f'value="{value}"', "--out", tmp_path / "out"
    result = cli("train", "ppo", *SMALL[4:], *flags)
    assert result.code == 2 and f"The term 'spoiled' at step 1 {words}" in result.err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_no_ant_that_follows_a_speed_is_thrown_out_of_bounds_by_its_start():
    ours, braxs = (envs.make("task/ant-velocity", **x) for x in ({}, {"start_height": 0.55}))
    falls = [play(env, 10, 128, actions=jnp.zeros((10, 128, 8))).fell.any(axis=0).mean() for env in (ours, braxs)]
    assert falls[0] == 0 and falls[1] > 0.15
