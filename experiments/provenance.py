"""A digest of all that decides an experiment's result, by which a stale one is noticed."""

import ast
import dataclasses
import hashlib
from pathlib import Path

import purejaxgdpo
from purejaxgdpo.envs import registry
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import plan

PACKAGE = Path(purejaxgdpo.__file__).parent
SHARED = ("core", "envs", "rules")  # What an algorithm file trains with.


def digest(file: Path) -> str:
    """Of the resolved settings and of the code. Comments and the checkout's place don't count."""
    made = plan.make(experiment.read(file))
    settings, own_env = made.experiment, registry.file_and_function(made.experiment.env)
    sources = [
        made.algorithm.source.path,
        *(path for part in SHARED for path in sorted((PACKAGE / part).rglob("*.py"))),
    ]
    if own_env:
        sources.append(own_env[0])
        settings = dataclasses.replace(settings, env=own_env[1])
    settings = dataclasses.replace(settings, algorithm=Path(settings.algorithm).name)
    code = [ast.unparse(ast.parse(path.read_bytes())) for path in sources]
    return hashlib.sha256("\n".join([experiment.dumps(settings), *code]).encode()).hexdigest()[:8]
