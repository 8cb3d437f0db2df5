"""Load each of Playground's tasks, or those that are named, and time its physics. Run it on one core."""

import functools
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from purejaxgdpo import envs, kernels
from purejaxgdpo.envs import task_terms
from purejaxgdpo.envs.adapters import menagerie, playground_adapter
from purejaxgdpo.envs.backends import kernel_use
from purejaxgdpo.envs.rollout import stepping
from purejaxgdpo.runner.training import program

HERE = Path(__file__).resolve().parent
seconds = runpy.run_path(str(HERE.parent / "benchmark" / "work.py"))["seconds"]
TABLE, ENVS, STEPS = HERE / "tasks.csv", 64, 8


def row(env: envs.Env) -> dict[str, Any]:
    """The steps have random actions, and follow as many that are not timed."""
    has_kernel, keys = kernel_use.build(env), jax.random.split(jax.random.key(0), ENVS)
    actions = np.random.default_rng(0).uniform(-1, 1, (STEPS, ENVS, env.action_space.size)).astype(np.float32)

    def step(episodes: stepping.Episode, action: jax.Array) -> tuple[stepping.Episode, None]:
        return jax.vmap(functools.partial(stepping.advance, env, limit=STEPS))(episodes, action, keys)[0], None

    begin = jax.jit(jax.vmap(functools.partial(stepping.begin, env)), compiler_options=program.RUNS_ONCE)
    scan = kernels.scan_without_unread if has_kernel else jax.lax.scan
    play = jax.jit(lambda episodes: scan(step, episodes, actions)[0], compiler_options=program.CPU_OPTIONS)
    episodes = jax.block_until_ready(play(begin(keys)))
    rate = ENVS * STEPS / seconds(lambda: play(episodes), time.process_time)  # Other work hardly changes that.
    task = task_terms.terms(env)
    is_whole = len(task) == len(set(env.terms) - {env.remainder_term})
    return {
        "terms": len(env.terms),
        "task": "" if is_whole else " ".join(task),
        "kernel": has_kernel,
        "rate": round(rate),
    }


def store(name: str, figures: dict[str, Any], file: Path = TABLE) -> None:
    rows = pd.read_csv(file, index_col="name").to_dict("index") if file.exists() else {}
    rows[name] = rows.get(name, {}) | figures
    table = pd.DataFrame.from_dict(rows, orient="index").sort_index().convert_dtypes()
    table.to_csv(file, index_label="name", lineterminator="\n")


def find_menagerie() -> None:
    os.environ[menagerie.VARIABLE] = str(runpy.run_path(str(HERE.parent / "menagerie.py"))["folder"]())


if __name__ == "__main__":
    find_menagerie()
    if len(names := sys.argv[1:] or playground_adapter.names()) == 1:
        store(names[0], row(envs.make(f"playground/{names[0]}")))
    else:  # A process for each, so that their kernels don't pile up in memory.
        sys.exit(max(subprocess.run([sys.executable, __file__, name], check=False).returncode for name in names))
