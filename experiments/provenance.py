"""What decided an experiment's result, by which a stale one is noticed.

A result is current if its settings are the same, and either the code is too or a short training gives the same numbers.
"""

import ast
import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import purejaxgdpo
from purejaxgdpo.core import budget, training
from purejaxgdpo.envs import registry
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import plan
from purejaxgdpo.user_code import aliases

PACKAGE = Path(purejaxgdpo.__file__).parent
SHARED = ("core", "legged", "envs", "algorithms")  # What an algorithm file trains with.
SMALL = {"num_envs": 8, "rollout_steps": 16, "minibatches": 2, "warmup_steps": None, "planned_steps": None}
UPDATES, TOLERANCE = 6, 2e-3


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


class Provenance:
    def __init__(self, file: Path) -> None:
        self.plan = plan.make(experiment.read(file))
        self.own_env = registry.file_and_function(self.plan.experiment.env)

    @property
    def settings(self) -> str:
        """Without those at their defaults, so that a new setting changes nothing. A new default shows in the probe."""
        digests = list(map(self._settings_of, self.plan.algorithms))
        return _digest(*self.plan.algorithms, *digests) if self.plan.experiment.methods else digests[0]

    def _settings_of(self, method: str | None) -> str:
        wanted = self.plan.experiment.of_method(method)
        usual = dataclasses.asdict(self.plan.algorithms[method].file.Config())
        config = {name: x for name, x in wanted.config.items() if x != usual[name] or name in (*SMALL, "total_steps")}
        names = Path(wanted.algorithm).name, self.own_env[1] if self.own_env else wanted.env
        options = aliases.with_texts(wanted.env_options, lambda text: Path(text).name)  # A file may be anywhere.
        return _digest(names, wanted.seeds, wanted.eval_episodes, options, sorted(config.items()), wanted.grid)

    @property
    def code(self) -> str:
        """Comments and the checkout's place don't count."""
        shared = (path for part in SHARED for path in sorted((PACKAGE / part).rglob("*.py")))
        sources = [self.plan.algorithm.source.path, *shared, *(self.own_env or ())[:1]]
        return _digest(*(ast.unparse(ast.parse(path.read_bytes())) for path in sources if path.suffix == ".py"))

    @functools.cached_property
    def probe(self) -> np.ndarray:
        """What a few small updates of the grid's last point give: how far each layer moves, and what each term pays."""
        run = self.plan.runs[-1]
        file = self.plan.algorithms[run.method].file
        config = dataclasses.replace(run.config, **{name: x for name, x in SMALL.items() if hasattr(run.config, name)})
        config = dataclasses.replace(config, total_steps=UPDATES * budget.steps_per_update(config, run.env))
        train = training.train_function(config, run.env, file.init, file.update)

        def numbers(key: jax.Array) -> jax.Array:
            (state, metrics), first = train(key), file.init(config, run.env, training.init_key(key))
            layers = jax.tree.leaves(jax.tree.map(lambda a, b: jnp.linalg.norm(a - b), state.actor, first.actor))
            paid = state.envs.episode.totals.mean(axis=0) if hasattr(state, "envs") else metrics["return"]
            return ravel_pytree((layers, paid))[0]

        return np.asarray(jax.jit(numbers)(jax.random.key(0)))

    def columns(self) -> dict[str, str]:
        """For setup.csv."""
        return {"settings": self.settings, "code": self.code, "probe": " ".join(f"{x:.5g}" for x in self.probe)}

    def matches(self, recorded: Mapping[str, Any]) -> bool:
        if recorded.get("settings") != self.settings:
            return False
        if recorded["code"] == self.code:
            return True
        then = np.array(recorded["probe"].split(), float)
        return then.shape == self.probe.shape and np.allclose(self.probe, then, TOLERANCE, 1e-7, equal_nan=True)
