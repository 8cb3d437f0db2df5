import contextlib
import io
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from purejaxgdpo.cli import entry
from purejaxgdpo.envs.rollout import batch
from purejaxgdpo.runner.evaluation.trained import TrainedPolicy
from purejaxgdpo.runner.experiment import algorithm_files
from purejaxgdpo.runner.experiment.plan import Run
from purejaxgdpo.runner.storage import checkpoints, flat_state
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.training.policy_state import PolicyState

ROOT = Path(__file__).parent.parent
PROBES = ROOT / "tests" / "probes.py"

# Many tests train this, so that they share one compilation.
SMALL_CONFIG = {
    "total_steps": 1536,
    "num_envs": 4,
    "rollout_steps": 32,
    "epochs": 1,
    "minibatches": 2,
    "hidden_sizes": 8,
}
SMALL = ["train", "gdpo", "--env", "task/point-robot", "--seeds", "3", "--eval-episodes", "4"] + [
    f"--{name}={value}" for name, value in SMALL_CONFIG.items()
]


def small_toml(top="", config="", grid="", algorithm="gdpo", seeds=3):
    settings = "\n".join(f"{name} = {value}" for name, value in SMALL_CONFIG.items())
    return (
        f'algorithm = "{algorithm}"\nenv = "task/point-robot"\nseeds = {seeds}\neval_episodes = 4\n{top}\n'
        f"[config]\n{settings}\n{config}\n[grid]\n{grid}\n"
    )


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def cli(*words):
    """Run a command in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = entry.run([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
    print(out.getvalue(), err.getvalue())
    return Outcome(code, out.getvalue(), err.getvalue())


def spawn(*words, **options):
    """Start a command in a process of its own."""
    command = [sys.executable, "-m", "purejaxgdpo", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def outcome(process):
    try:
        out, err = process.communicate(timeout=800)
    finally:
        process.kill()
    print(out, err)
    return Outcome(process.returncode, out, err)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, outcome(process)
        time.sleep(0.002)


def swipe(page, x, y, right=0, down=0):
    """Drag a finger over a page, as a phone's screen reports it."""
    screen = page.context.new_cdp_session(page)
    for step in range(11):
        finger = {"x": x + right * step / 10, "y": y + down * step / 10}
        screen.send(
            "Input.dispatchTouchEvent", {"type": "touchMove" if step else "touchStart", "touchPoints": [finger]}
        )
    page.wait_for_timeout(200)  # A finger that rests before it lifts starts no fling.
    screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_timeout(200)


def summary(folder):
    return json.loads((folder / "summary.json").read_text("utf-8"))


def mean_return(folder):
    return np.mean([run["return"] for run in summary(folder)["runs"]])


def saved_arrays(folder):
    """The last checkpoint's arrays, with a row for each run."""
    waves = list(checkpoints.latest(Folder(folder)))
    order = np.argsort([run for wave, _ in waves for run in wave.runs])
    return {name: np.concatenate([state[name] for _, state in waves])[order] for name in waves[0][1]}


def assert_same_run(folder, unbroken):
    """Bit for bit: the whole state, the metrics and the results."""
    np.testing.assert_equal(saved_arrays(folder), saved_arrays(unbroken))
    assert (folder / "metrics.csv").read_bytes() == (unbroken / "metrics.csv").read_bytes()
    assert summary(folder)["runs"] == summary(unbroken)["runs"]


def train(algorithm, env, seed=0, **settings):
    return jax.jit(algorithm.make_train(algorithm.Config(**settings), env))(jax.random.key(seed))


def train_each(algorithm, env, values, settings):
    """One compilation for several values, which `settings(value)` puts into the config as traced floats."""

    def one(value):
        return algorithm.make_train(algorithm.Config(**settings(value)), env)(jax.random.key(0))

    return jax.jit(jax.vmap(one))(np.array(values, np.float32))


def nets_of(algorithm, config, env):
    groups = [algorithm.make_groups(config, env)] if hasattr(algorithm, "make_groups") else []
    spaces = [algorithm.preference_space(config, env)] if hasattr(algorithm, "preference_space") else []
    return algorithm.make_networks(config, env, *groups, *spaces)


def flat(tree, row=...):
    return np.concatenate([np.ravel(leaf[row]) for leaf in jax.tree.leaves(tree)])


def replay(env, start, actions, key):
    """The batch after these actions, and their transitions."""
    after, _, _, steps = batch.collect(env, start, None, lambda memory, _, action: (memory, action, None), actions, key)
    return after, steps


def random_policy(algorithm, config, env, spread=0.4):
    """Far from its initial weights and statistics, so that a missing step would show."""
    run = Run(0, 0, {}, config, env, 0, env.terms)
    state, draw = PolicyState(algorithm_files.load(algorithm), run), np.random.default_rng(0)
    arrays = {
        name: (draw.normal(0, spread, x.shape) if name.startswith("actor") else draw.uniform(0.5, 2, x.shape)).astype(
            x.dtype
        )
        for name, x in state.shapes.items()
    }
    return TrainedPolicy(run, state.saved, arrays, state.preference_space)


def play(env, steps, num_envs=1, stagger=False, actions=None):
    """Transitions [steps, num_envs] under fixed actions, by default random ones."""

    def run(key):
        keys = jax.random.split(key, (steps, num_envs))
        chosen = jax.vmap(jax.vmap(env.action_space.random))(keys) if actions is None else actions
        start = batch.start(env, key, num_envs, stagger)
        return replay(env, start, chosen, key)[1]

    return jax.jit(run)(jax.random.key(0))


def sweep(tmp_path, content, name="out"):
    (tmp_path / "e.toml").write_text(content, "utf-8")
    result = cli("sweep", tmp_path / "e.toml", "--out", tmp_path / name)
    assert result.code == 0
    return tmp_path / name, result


def assert_close_weights(folder, rows, other, other_rows=slice(None)):
    ours, theirs = (flat_state.under(saved_arrays(path), "actor") for path in (folder, other))
    for name in ours:
        np.testing.assert_allclose(ours[name][rows], theirs[name][other_rows], atol=1e-4)
