"""The commands about environments."""

import contextlib
import json
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from purejaxgdpo.cli import flags, paths
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.settings import Range


@dataclass
class Envs:
    """List the built-in environments and their reward terms."""

    def __call__(self) -> None:
        from purejaxgdpo.envs import registry

        names = registry.names()
        for name in names:
            print(f"{name:{max(map(len, names))}}  {', '.join(registry.terms(name))}")
        print("\nFor your own, give FILE.py:FUNCTION or PACKAGE.MODULE:FUNCTION.")


@dataclass
class Inspect:
    """Measure an environment's reward terms in a short rollout, and propose which are the task."""

    env: tyro.conf.Positional[str]  # As for `train`.
    out: Path | None = None  # Write the proposal to this new .toml file, for `sweep`. None: print it.
    env_options: Annotated[dict[str, Any] | None, tyro.conf.arg(metavar="NAME=X [...]")] = None  # As for `train`.
    policy: Path | None = None  # A run folder whose policy to roll out. None: a fresh policy.
    run: int = 0  # Which of that folder's runs.
    checkpoint: flags.Checkpoint = "last"
    steps: Annotated[int, Range(1024, 10**7)] = 16384  # Environment steps to look at.
    json: bool = False  # Print the measurements and the proposal as JSON.

    def __call__(self) -> None:
        options = self.env_options or {}
        if self.out and self.out.exists():
            raise InputError(f"{self.out} already exists, and is never overwritten. Choose another --out.")
        from purejaxgdpo.analysis import proposal, terms
        from purejaxgdpo.envs import briefing, registry
        from purejaxgdpo.runner.evaluation import trained
        from purejaxgdpo.runner.training import hosts

        hosts.configure()
        with contextlib.redirect_stdout(sys.stderr):  # What a user's code prints is no part of the result.
            policy = trained.load_policy(self.policy, self.run, None, self.checkpoint) if self.policy else None
            env = registry.make(self.env, **options)
            hosts.say(f"{briefing.table(env)}\nCompiling a short rollout...")
            measured = terms.measure(env, self.steps, policy)
        proposed = proposal.propose(env)
        if user_file := registry.file_and_function(self.env):
            home = self.out.resolve().parent if self.out else Path.cwd()
            name = f"{Path(os.path.relpath(user_file[0].resolve(), home)).as_posix()}:{user_file[1]}"
        else:
            name = registry.canonical(self.env)
        experiment = proposal.experiment_file(proposed, name, options)
        if self.out:
            self.out.parent.mkdir(parents=True, exist_ok=True)
            with paths.writing(self.out, "inspect") as draft:
                draft.write_text(experiment, encoding="utf-8")
        if self.json:
            print(json.dumps({**measured.as_json(), **proposed._asdict()}, indent=1))
        else:
            print(measured.describe(), proposal.describe(proposed), sep="\n\n")
            print(f"\nTrain it with: purejaxgdpo sweep {shlex.quote(str(self.out))}" if self.out else f"\n{experiment}")
