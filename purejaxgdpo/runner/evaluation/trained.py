"""Using a run folder's policies: loading one, and evaluating all."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo import aliases
from purejaxgdpo.core import contract, debugging, preferences, training
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import Env
from purejaxgdpo.envs.protocol import hidden_keys
from purejaxgdpo.runner.evaluation import player
from purejaxgdpo.runner.evaluation.policy_state import PolicyState, real_env
from purejaxgdpo.runner.experiment.plan import Run
from purejaxgdpo.runner.storage import flat_state, keeping
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.stored import Stored
from purejaxgdpo.runner.training import placement

__all__ = ["TrainedPolicy", "load_policy"]


def _no_checkpoint(folder: Folder, whose: str) -> InputError:
    return InputError(
        f"{folder.path} has no checkpoint {whose} yet. If it is still training, wait for one; "
        f"otherwise run `purejaxgdpo resume {folder.path}`."
    )


def saved_state(folder: Folder, run: int, checkpoint: str | float = keeping.LAST) -> Arrays:
    """One run's arrays, with or without the simulator's."""
    count = len(folder.read_record()["runs"])
    if not 0 <= run < count:
        raise InputError(f"{folder.path} has no run {run}: its runs are 0 to {count - 1}.")
    for wave in keeping.policies(folder, checkpoint):
        if run in wave.runs:
            row = wave.runs.index(run)
            if wave.diverged_at[row]:
                raise InputError(f"Run {run} of {folder.path} diverged, so it has no policy. Choose another run.")
            return {name: rows[row] for name, rows in wave.arrays.items()}
    raise _no_checkpoint(folder, f"of run {run}")


def chosen_policies(folder: Folder, checkpoint: str | float) -> Iterator[keeping.Chosen]:
    """Says at once if there are none."""
    waves = keeping.policies(folder, checkpoint)
    if (first := next(waves, None)) is None:
        raise _no_checkpoint(folder, "of any run")
    return itertools.chain([first], waves)


@debugging.nans_allowed
def evaluate(
    folder: Folder,
    episodes: int | None = None,
    greedy: bool = False,
    preference: Mapping[str, Any] | None = None,
    checkpoint: str | float = keeping.LAST,
    env_options: Mapping[str, Any] = {},
) -> list[dict[str, Any]]:
    """Evaluate every run that has a checkpoint. By default this repeats the final evaluation."""
    waves, stored = chosen_policies(folder, checkpoint), Stored(folder, overrides=env_options).plan()
    evaluators: dict[int, player.Evaluator] = {}
    record, results = folder.read_record(), []
    for wave in waves:
        runs = [stored.runs[index] for index in wave.runs]
        if runs[0].program not in evaluators or evaluators[runs[0].program].placement.width < len(runs):
            count, policies = episodes or stored.experiment.eval_episodes, PolicyState(stored.algorithm, runs[0])
            where = placement.place(len(runs))
            evaluators[runs[0].program] = player.Evaluator(runs[0], policies, where, count, greedy, preference)
        scores = evaluators[runs[0].program](runs, wave.arrays)
        trained_as = record["programs"][record["runs"][runs[0].id]["program"]]
        for row, run in enumerate(runs):
            update, end = wave.updates[row], wave.diverged_at[row]
            entry = player.result(run, update, end, scores[row])
            if entry["status"] != "diverged":  # By the record, since other options may change an update's size.
                status = "finished" if update == trained_as["updates"] else "unfinished"
                entry["status"] = "earlier" if wave.is_earlier[row] else status
                entry["env_steps"] = update * trained_as["steps_per_update"]
            results.append(entry)
    return sorted(results, key=lambda entry: entry["id"])


class Steering(NamedTuple):
    """What lets a policy for a whole front change its preference."""

    space: preferences.Space
    shares: Any
    policy_at: Callable[[Array], contract.Policy]


class TrainedPolicy:
    """A run's policy with its normaliser and action mapping: `policy(observation)`, or `policy(observation, key)`.

    Without a key the action is the greedy one. Observations are as the environment gives them, alone or stacked along
    leading axes, and need not include what only the critic sees. A recurrent policy is used through `step`.
    A policy for a whole front acts by its `preference`, and a call may give another without compiling again.
    """

    def __init__(self, run: Run, policy: contract.Policy, state: Any, steering: Steering | None = None) -> None:
        self._run, self._steering, self.config, self.state = run, steering, run.config, state
        self.interface = run.env  # The environment's observations and actions, which need none of its code.
        self.act, self.memory = policy
        self._actions = jax.jit(jax.vmap(self._action, in_axes=(0, 0, 0, None)))

    @property
    def preference(self) -> dict[str, float]:
        """Each objective's share. Empty for a policy that takes no preference."""
        if not self._steering:
            return {}
        return dict(zip(self._steering.space.objectives, self._steering.shares.tolist(), strict=True))

    @functools.cached_property
    def env(self) -> Env:
        """The environment itself, built when it is first asked for."""
        return real_env(self._run)

    @property
    def arrays(self) -> Arrays:
        """The state by the names that the built-in algorithms use."""
        return {aliases.current_name(name): x for name, x in flat_state.named(self.state).items()}

    def __call__(
        self, observation: Any, key: Array | None = None, preference: Mapping[str, Any] | None = None
    ) -> Array:
        if jax.tree.leaves(self.memory):
            warnings.warn("This policy has a memory, which a plain call starts afresh. Use its `step`.", stacklevel=2)
        return self.step(observation, None, key, preference)[0]

    def step(
        self,
        observation: Any,
        memory: Any = None,
        key: Array | None = None,
        preference: Mapping[str, Any] | None = None,
    ) -> tuple[Array, Any]:
        """The action, and the memory to pass with the next observation. None starts an episode."""
        shares = None if preference is None else preferences.shares(self._steering and self._steering.space, preference)
        expected = self.interface.observation_shapes
        hidden = {}
        if isinstance(expected, Mapping):
            hidden = {name: expected[name] for name in hidden_keys(self.interface, expected)}
            expected = {name: like for name, like in expected.items() if name not in hidden}
            if not isinstance(observation, Mapping) or not expected.keys() <= observation.keys():
                raise InputError(f"The observation must be a dict with the keys {', '.join(expected)}.")
            observation = {name: observation[name] for name in expected}
        observation = jax.tree.map(lambda _, part: jnp.asarray(part), expected, observation)
        part, like = jax.tree.leaves(observation)[0], jax.tree.leaves(expected)[0]
        leading = part.shape[: max(0, part.ndim - like.ndim)]
        if part.shape != leading + like.shape:
            raise InputError(f"The observation's shape {part.shape} must end in {like.shape}.")
        count = math.prod(leading)
        rows = jax.tree.map(lambda part, like: part.reshape(count, *like.shape), observation, expected)
        if hidden:
            rows |= jax.tree.map(lambda like: jnp.zeros((count, *like.shape)), hidden)
        if memory is None:
            memory = jax.tree.map(lambda x: jnp.broadcast_to(x, leading + jnp.shape(x)), self.memory)
        memory = jax.tree.map(lambda x, like: jnp.reshape(x, (count, *jnp.shape(like))), memory, self.memory)
        memory, actions = self._actions(memory, rows, None if key is None else jax.random.split(key, count), shares)
        return jax.tree.map(lambda x: x.reshape(leading + x.shape[1:]), (actions, memory))

    def _action(self, memory: Any, observation: Any, key: Array | None, shares: Array | None) -> tuple[Any, Array]:
        act = self._steering.policy_at(shares).act if self._steering and shares is not None else self.act
        with training.precision(self.config):
            return act(memory, self.interface.flatten(observation), key)


def load_policy(
    folder: str | PathLike,
    run: int = 0,
    preference: Mapping[str, float] | None = None,
    checkpoint: str | float = keeping.LAST,
    env_options: Mapping[str, Any] = {},
) -> TrainedPolicy:
    """The policy of one run of a run folder. This runs the folder's copy of the algorithm, not the environment.

    `preference` weighs the objectives of a policy for a whole front, as in {"forward": 3, "control": 1}.
    `checkpoint` is "last", "best" or a number of steps. `env_options` go over the run's own in `policy.env`.
    """
    opened = Folder(Path(folder).expanduser())
    arrays, stored = saved_state(opened, run, checkpoint), Stored(opened, overrides=env_options)
    chosen = stored.run(run)
    policies = PolicyState(stored.algorithm, chosen)
    state, shares = policies.restore(arrays), preferences.shares(policies.preference_space, preference)
    policy_at = functools.partial(policies.policy, chosen.config, state)
    steering = policies.preference_space and Steering(policies.preference_space, shares, policy_at)
    return TrainedPolicy(chosen, policy_at(shares), state, steering or None)
