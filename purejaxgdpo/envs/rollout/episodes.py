"""Whole episodes, one per environment: for Monte Carlo methods, and for evaluation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxgdpo import kernels
from purejaxgdpo.core import devices, jax_helpers, moments
from purejaxgdpo.core.contract import Policy, PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.spaces import Box
from purejaxgdpo.envs.protocol import Env, EnvLike, runtime
from purejaxgdpo.envs.rollout import stepping
from purejaxgdpo.envs.rollout.stepping import Episode, Transition

__all__ = ["evaluate", "roll_out"]

Record = TypeVar("Record")
LATEST = 2**31 - 1


def roll_out(
    env: Env, decide: Callable[[Array], Array], count: int, squash: bool, key: Array, same_start: int = 1
) -> Transition:
    """This device's share of `count` whole episodes, [max_steps, N, ...]. `decide(observations)` gives logits."""
    noise_key, env_key = jax.random.split(key)
    space = env.action_space

    def act(observation: Array, noise: Array) -> tuple[Array, tuple[Array, Array]]:
        logits = decide(observation)
        action = space.sample(logits, noise)
        return space.to_env(action, squash), (logits, action)

    noise = space.noise(noise_key, env.max_steps, count // devices.count())
    records, steps = collect(env, act, noise, env_key, same_start)
    return steps.taken(space, *records, squash=squash)


def collect(
    env: Env, act: Callable[[Array, Array], tuple[Array, Record]], noise: Array, key: Array, same_start: int = 1
) -> tuple[Record, Transition]:
    """Play one episode for each column of `noise`. `act(observations, noise)` gives the actions, and any record.

    Each run of `same_start` neighbouring episodes shares a start state. Steps after an episode's end are invalid,
    and so is all of an episode that went non-finite, since its return is unknown.
    """
    if runtime(env).curriculum:
        raise InputError("A curriculum needs an algorithm whose environments run on, such as ppo or gdpo.")
    steps, count = noise.shape[:2]
    start_key, step_key = jax.random.split(key)
    starts = jax.vmap(lambda key: stepping.begin(env, key))(jax.random.split(start_key, count // same_start))
    starts = jax.tree.map(lambda x: jnp.repeat(x, same_start, axis=0), starts)

    def one_step(carry: tuple[Episode, Array], inputs: tuple[Array, Array]) -> tuple[Any, Any]:
        action, record = act(carry[0].observation, inputs[0])
        episodes, running, transition = _advance(env, *carry, action, jax.random.split(inputs[1], count))
        return (episodes, running), (record, transition)

    inputs = noise, jax.random.split(step_key, steps)
    _, (records, transitions) = jax.lax.scan(one_step, (starts, jnp.ones(count, bool)), inputs)
    valid = transitions.valid & transitions.finished.any(axis=0)
    return records, transitions._replace(valid=valid, rewards=transitions.rewards * valid[..., None])


def evaluate(env: EnvLike, policy: Policy, key: Array, episodes: int = 64, greedy: bool = False) -> dict[str, Array]:
    """Mean results of fresh, whole episodes, under the names that training reports them by."""
    from purejaxgdpo.envs.registry import as_env  # Late, since that builds on this module.

    env = as_env(env)
    trial = begin_trial(env, policy, key, jnp.arange(episodes), episodes)
    return trial_results(env, play(env, policy, key, trial, greedy, stepping.step_limit(env)), episodes)


class Trial(NamedTuple):
    """Some of an evaluation's episodes, under way. An episode's number alone decides its luck."""

    time: Array
    numbers: Array
    episodes: Episode
    running: Array
    fell: Array
    at_goal: Array
    memory: PyTree
    peak_rewards: Array  # [N, K]: each term's highest in each episode so far.
    events: Array  # [N, M]: on how many steps each metric was not 0.


def begin_trial(env: Env, policy: Policy, key: Array, numbers: Array, count: int, dials: Any = None) -> Trial:
    """Numbers from `count` on are padding."""
    starts = jax.vmap(lambda key: stepping.begin(env, key, dials))(_keys(jax.random.split(key)[0], numbers))
    memory = jax.vmap(lambda _: policy.memory)(numbers)
    peak = jnp.full((len(numbers), len(env.terms)), jnp.finfo(jnp.float32).min, jnp.float32)
    running, events = numbers < count, jnp.zeros_like(starts.infinities_measured)
    not_yet = jnp.zeros_like(running)
    return Trial(jnp.int32(0), numbers, starts, running, not_yet, not_yet, memory, peak, events)


def play(env: Env, policy: Policy, key: Array, trial: Trial, greedy: bool, until: Array | int) -> Trial:
    """Go on until every episode has ended, or the time is `until`.

    Only those parts of the simulator's state are kept up that its next step reads.
    """

    def one_step(trial: Trial) -> tuple[Trial, None]:
        return step_trial(env, policy, key, trial, greedy)[0], None

    step = kernels.without_unread(one_step, simulator_marks(trial), trial)
    return jax.lax.while_loop(lambda x: x.running.any() & (x.time < until), lambda x: step(x)[0], trial)


def step_trial(env: Env, policy: Policy, key: Array, trial: Trial, greedy: bool) -> tuple[Trial, Any]:
    """Also gives the actions and their transitions."""
    action_key, step_key = jax.random.split(jax.random.fold_in(jax.random.split(key)[1], trial.time))
    action_keys = None if greedy else _keys(action_key, trial.numbers)
    memory, action = jax.vmap(policy.act)(trial.memory, trial.episodes.observation, action_keys)
    episodes, running, step = _advance(env, trial.episodes, trial.running, action, _keys(step_key, trial.numbers))
    peak = jax_helpers.where(step.valid, jnp.maximum(step.rewards, trial.peak_rewards), trial.peak_rewards)
    fell, at_goal = trial.fell | step.fell, trial.at_goal | step.at_goal
    events = trial.events + (step.readings[:, 0] != 0) * step.valid[:, None]
    after = Trial(trial.time + 1, trial.numbers, episodes, running, fell, at_goal, memory, peak, events)
    return after, (action, step)


def simulator_marks(trial: Trial) -> Trial:
    """True for each array of the simulator's state."""
    marks = jax.tree.map(lambda _: False, trial)
    return marks._replace(episodes=marks.episodes._replace(state=jax.tree.map(lambda _: True, trial.episodes.state)))


def trial_results(env: Env, trial: Trial, count: int) -> dict[str, Array]:
    ended, counted = trial.episodes, trial.numbers < count
    return stepping.summarize(env, ended, ended.sound & counted, ~ended.sound & counted, trial.fell, trial.at_goal)


def trial_metrics(env: Env, trial: Trial, count: int) -> dict[str, Array]:
    """For each metric, its sum over an episode, and the shares of steps that lack it, have it infinite or not 0."""
    ended: Any = trial.episodes
    counted = ended.sound & (trial.numbers < count)
    tallies = ended.length, ended.length[:, None] - ended.measured[:, 1], ended.infinities_measured, trial.events
    length, left_out, infinite, events = (moments.mean(x, counted) for x in tallies)
    shares = {"left_out": moments.divide(left_out, length), "infinite": moments.divide(infinite, length)}
    shares |= {"not_zero": moments.divide(events, length), "per_episode": moments.mean(ended.measured[:, 0], counted)}
    return {f"{key}/metrics/{name}": x[i] for key, x in shares.items() for i, name in enumerate(env.metric_names)}


def trial_conduct(env: Env, trial: Trial, count: int) -> dict[str, Array]:
    """The steps that falls lost, and each term's best step in an episode."""
    ended, counted = trial.episodes, trial.numbers < count
    lost = (trial.fell | ~ended.sound) * (stepping.step_limit(env) - ended.length)
    sound = counted & ended.sound
    peaks = moments.mean(jax_helpers.where(sound, trial.peak_rewards, 0.0), sound)
    named_peaks = {f"peak/{term}": peaks[index] for index, term in enumerate(env.terms)}
    return {"lost_steps": moments.mean(lost, counted)} | named_peaks


def idle(env: Env, policy: Policy, is_idle: ArrayLike) -> Policy:
    """`policy`, or where `is_idle` one that does nothing: its continuous actions stay in the middle of their range."""
    if not isinstance(space := env.action_space, Box):
        return policy

    def act(memory: PyTree, observation: Array, key: Array | None) -> tuple[PyTree, Array]:
        memory, action = policy.act(memory, observation, key)
        return memory, jnp.where(is_idle, space.to_env(jnp.zeros(space.size)).astype(action.dtype), action)

    return policy._replace(act=act)


def greedy_where(policy: Policy, is_greedy: ArrayLike) -> Policy:
    """`policy`, which ignores its key where `is_greedy`, so that one program plays both kinds of action."""

    def act(memory: PyTree, observation: Array, key: Array | None) -> tuple[PyTree, Array]:
        return jax_helpers.where(
            jnp.asarray(is_greedy), policy.act(memory, observation, None), policy.act(memory, observation, key)
        )

    return policy._replace(act=act)


def _keys(key: Array, numbers: Array) -> Array:
    return jax.vmap(functools.partial(jax.random.fold_in, key))(numbers)


def _advance(
    env: Env, before: Episode, running: Array, action: Array, keys: Array
) -> tuple[Episode, Array, Transition]:
    """Step the episodes that are still running; the others keep their last state."""
    after, transition = jax.vmap(functools.partial(stepping.advance, env, limit=stepping.step_limit(env)))(
        before, action, keys
    )
    names = "terminated", "at_goal", "truncated", "valid", "broken", "finished"
    flags = {name: getattr(transition, name) & running for name in names}
    transition = transition._replace(**flags)
    return jax_helpers.where(running, after, before), running & ~transition.done, transition
