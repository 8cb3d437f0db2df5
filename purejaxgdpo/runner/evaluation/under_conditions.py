"""Playing a folder's policies with another mass, friction, delay, push or noise. All values share one compilation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from purejaxgdpo.core import jax_helpers, training
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import Env
from purejaxgdpo.envs.protocol import runtime
from purejaxgdpo.envs.sim2real import conditions
from purejaxgdpo.runner.evaluation import trained
from purejaxgdpo.runner.evaluation.player import Case, Player, rows_that_fit
from purejaxgdpo.runner.storage import keeping
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.stored import Stored

Changes = Mapping[str, Sequence[float]]
USUAL: Changes = {
    "mass": (0.6, 0.8, 1.0, 1.25, 1.5),
    "friction": (0.25, 0.5, 1.0, 1.5),
    "delay": (0, 1, 2, 4),
    "push": (0.0, 0.5, 1.0, 2.0),
}


@jax_helpers.nans_allowed
def measure(
    folder: Folder,
    changes: Changes,
    count: int,
    greedy: bool = False,
    checkpoint: str = keeping.LAST,
    preference: Mapping[str, Any] | None = None,
    env_options: Mapping[str, Any] = {},
) -> list[dict[str, Any]]:
    """A row for each run, quantity and value, with one quantity changed at a time. All meet the same starts."""
    stored = Stored(folder, overrides=env_options)
    rows = []
    for wave in trained.chosen_policies(stored, checkpoint):
        first = stored.run(wave.runs[0])
        wanted, space = changes or dict(_possible(first.env)), stored.preference_space(first)
        with training.precision(first.config):
            env = conditions.adjustable(first.env, {name: max(values) for name, values in wanted.items()})
        policy, shares = stored.policy(first, wave.of_row(0)), space.vector(preference) if space else None
        labels, cases = [], []
        for row in (row for row, end in enumerate(wave.diverged_at) if not end):
            usual = Case.of(stored.run(wave.runs[row]), policy, wave.of_row(row), shares)
            for name, value in ((name, value) for name, values in wanted.items() for value in values):
                labels.append({"run": wave.runs[row], "changed": name, "value": value})
                cases.append(usual._replace(dials=runtime(env).dials | {name: np.float32(value)}))
        if cases:
            run = first._replace(env=env)
            results = Player(run, policy, cases[0], min(len(cases), rows_that_fit(run, count)), count, greedy).play(
                cases
            )
            rows += [label | {key: float(x[i]) for key, x in results.items()} for i, label in enumerate(labels)]
    return rows


def _possible(env: Env) -> Iterator[tuple[str, Sequence[float]]]:
    for name, values in USUAL.items():
        try:
            conditions.adjustable(env, {name: max(values)})
        except InputError:
            continue
        yield name, values
