"""Using a run folder's policies: loading one, and evaluating all."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core import jax_helpers, preferences
from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import Env
from purejaxgdpo.envs.adapters import foreign_spaces
from purejaxgdpo.envs.description import Described
from purejaxgdpo.envs.protocol import hidden_keys
from purejaxgdpo.envs.wrappers import innermost
from purejaxgdpo.runner.evaluation import scoring
from purejaxgdpo.runner.evaluation.player import Case, Player
from purejaxgdpo.runner.evaluation.saved_policy import SavedPolicy
from purejaxgdpo.runner.experiment.plan import Run
from purejaxgdpo.runner.storage import flat_state, keeping
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.schema import Result
from purejaxgdpo.runner.storage.stored import Stored

__all__ = ["TrainedPolicy", "load_policy"]


def _no_checkpoint(folder: Folder, whose: str) -> InputError:
    return InputError(
        f"{folder.path} has no checkpoint {whose} yet. If it is still training, wait for one; "
        f"otherwise run `{folder.resume_command}`."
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
            return wave.of_row(row)
    raise _no_checkpoint(folder, f"of run {run}")


def chosen_policies(stored: Stored, checkpoint: str | float) -> Iterator[keeping.Chosen]:
    """In parts whose runs share a program and an environment."""
    waves = keeping.policies(stored.folder, checkpoint)
    if (first := next(waves, None)) is None:
        raise _no_checkpoint(stored.folder, "of any run")
    for wave in itertools.chain([first], waves):
        rows: dict[int, list[int]] = {}
        for row, run in enumerate(wave.runs):
            rows.setdefault(id(stored.run(run).env), []).append(row)
        yield from map(wave.of_rows, rows.values())


@jax_helpers.nans_allowed
def evaluate(
    folder: Folder,
    episodes: int | None = None,
    greedy: bool = False,
    preference: Mapping[str, Any] | None = None,
    checkpoint: str | float = keeping.LAST,
    env_options: Mapping[str, Any] = {},
) -> list[Result]:
    """Evaluate every run that has a checkpoint. By default this repeats the final evaluation."""
    stored = Stored(folder, overrides=env_options)
    players: dict[tuple[int, int], Player] = {}
    results = []
    for wave in chosen_policies(stored, checkpoint):
        runs = list(map(stored.run, wave.runs))
        first, trained_as = runs[0], stored.program(runs[0].id)
        shares = preferences.shares(stored.preference_space(first), preference)
        if (key := (first.program, id(first.env))) not in players or players[key].placement.width < len(runs):
            policy, count = stored.policy(first, wave.of_row(0)), episodes or stored.settings.eval_episodes
            example = Case.of(first, policy, wave.of_row(0), shares)
            players[key] = Player(first, policy, example, len(runs), count, greedy)
        scores = scoring.scores(players[key], runs, wave.arrays, shares)
        for row, run in enumerate(runs):
            update = wave.updates[row]
            entry = scoring.result(run, update, wave.diverged_at[row], scores[row])
            if entry["status"] != "diverged":  # By the record, since other options may change an update's size.
                status = "finished" if update == trained_as["updates"] else "unfinished"
                entry["status"] = "earlier" if wave.is_earlier[row] else status
                entry["env_steps"] = update * trained_as["steps_per_update"]
            results.append(entry)
    return sorted(results, key=lambda entry: entry["id"])


class TrainedPolicy:
    """A run's policy with its normaliser and action mapping: `policy(observation)`, or `policy(observation, key)`.

    Without a key the action is the greedy one. Observations are as the environment gives them, alone or stacked along
    leading axes, and need not include what only the critic sees. A recurrent policy is used through `step`.
    A policy for a whole front acts by its `preference`, and a call may give another without compiling again.
    """

    def __init__(self, run: Run, saved: SavedPolicy, arrays: Arrays, space: Any = None, preference: Any = None) -> None:
        self._run, self._space, self.config = run, space, run.config
        self.interface = run.env  # The environment's observations and actions, which need none of its code.
        self.state, self.saved = flat_state.nested(arrays), saved
        self.case = Case.of(run, saved, arrays, preferences.shares(space, preference))
        self.act, self.memory = self._under(self.case.preference)
        self._actions = jax.jit(jax.vmap(self._action, in_axes=(0, 0, 0, None)))

    @property
    def preference(self) -> dict[str, float]:
        """Each objective's share. Empty for a policy that takes no preference."""
        shares = self.case.preference
        return {} if shares is None else dict(zip(self._space.objectives, shares.tolist(), strict=True))

    @functools.cached_property
    def env(self) -> Env:
        """The environment itself, built when it is first asked for."""
        with jax.core.eval_context():  # Under a `jit`, its arrays would be tracers, and it would get no kernel.
            return self.interface.real() if isinstance(self.interface, Described) else self.interface

    def __call__(
        self, observation: Any, key: Array | None = None, preference: Mapping[str, Any] | None = None
    ) -> Array:
        if jax.tree.leaves(self.memory):
            raise InputError(
                "This policy has a memory, which a plain call would lose. Use its `step`, and pass on what that gives: "
                "action, memory = policy.step(observation, memory), with None at an episode's start."
            )
        return self.step(observation, None, key, preference)[0]

    def step(
        self,
        observation: Any,
        memory: Any = None,
        key: Array | None = None,
        preference: Mapping[str, Any] | None = None,
    ) -> tuple[Array, Any]:
        """The action, and the memory to pass with the next observation. None starts an episode."""
        shares = None if preference is None else preferences.shares(self._space, preference)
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

    def action_parts(self, action: Any) -> dict[str, Array]:
        """An action, or a stack of them, as the entries of the environment's own Dict or Tuple of actions."""
        if not (parts := self.parts):
            raise InputError("This environment's action is one array, which is what the policy gives.")
        return foreign_spaces.in_parts(parts, self.interface.action_space, jnp.asarray(action))

    @property
    def parts(self) -> list[dict[str, Any]]:
        """The name, the bounds and the type of each of `action_parts`. Empty where an action is one array."""
        return getattr(innermost(self.interface), "action_parts", [])

    def _under(self, shares: Any) -> Any:
        return self.saved(jax.tree.map(jnp.asarray, self.case.arrays), self.case.floats, shares)

    def _action(self, memory: PyTree, observation: Any, key: Array | None, shares: Array | None) -> tuple[Any, Array]:
        act = self.act if shares is None else self._under(shares).act
        with jax.default_matmul_precision("highest"):  # So that it acts alike on every device, and as its export.
            return act(memory, self.interface.flatten(observation), key)


def load_policy(
    folder: str | PathLike,
    run: int = 0,
    preference: Mapping[str, float] | None = None,
    checkpoint: str | float = keeping.LAST,
    env_options: Mapping[str, Any] = {},
) -> TrainedPolicy:
    """The policy of one run of a run folder. It needs neither the algorithm's code nor the environment's.

    `preference` weighs the objectives of a policy for a whole front, as in {"forward": 3, "control": 1}.
    `checkpoint` is "last", "best" or a number of steps. `env_options` go over the run's own in `policy.env`.
    """
    opened = Folder(Path(folder).expanduser())
    arrays, stored = saved_state(opened, run, checkpoint), Stored(opened, overrides=env_options)
    chosen = stored.run(run, with_env=False)
    return TrainedPolicy(chosen, stored.policy(chosen, arrays), arrays, stored.preference_space(chosen), preference)
