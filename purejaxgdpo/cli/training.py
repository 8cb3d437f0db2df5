"""The commands that train."""

import dataclasses
import datetime
import itertools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tyro

from purejaxgdpo.cli import flags
from purejaxgdpo.core.errors import InputError, plain
from purejaxgdpo.core.settings import Steps, field_types, listed
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.storage.folder import Folder
from purejaxgdpo.runner.storage.schema import Summary


@dataclass(kw_only=True)
class _OnHosts:
    distributed: bool = False  # Join the other hosts of a TPU pod or a Slurm job, which run the same command.
    coordinator: str | None = None  # To join the hosts by hand: the first process's HOST:PORT.
    processes: int | None = None  # With --coordinator: the number of processes.
    process_id: int | None = None  # With --coordinator: this process's number, from 0.

    @property
    def is_alone(self) -> bool:
        """Otherwise only process 0 may look at the run folder, since the others may have other disks."""
        return not (self.distributed or self.coordinator)

    def set_up(self) -> None:
        by_hand = (self.coordinator, self.processes, self.process_id)
        if None in by_hand and by_hand != (None, None, None):
            raise InputError("--coordinator, --processes and --process-id go together: give all three.")
        from purejaxgdpo.runner.training import hosts

        hosts.configure()
        if not self.is_alone:
            hosts.connect(*by_hand)


@dataclass
class Train(_OnHosts):
    """Train one algorithm on one environment. `train ALGORITHM --help` also lists that algorithm's settings."""

    algorithm: tyro.conf.Positional[str]
    """gdpo, gdpo-front, ppo, a2c, reinforce, grpo, gdpo-rollout, distill, or a .py file."""
    env: str  # Such as brax/hopper, file.py:function or robot.urdf. `purejaxgdpo envs` lists the built-in ones.
    seeds: flags.Words | None = None  # How many seeds, counted from 0; or several seeds, as in 3 5 8. None: one.
    seed: str | None = None  # One particular seed.
    out: Path | None = None  # The run folder. None: a new one under runs/.

    def __call__(self, table: dict[str, Any]) -> int:
        """`table` has the run's and the algorithm's settings."""
        if self.out and self.is_alone:
            Folder(self.out).refuse_if_used()
        self.set_up()
        from purejaxgdpo.runner.training import sweep

        config = {name: table.pop(name) for name in field_types(_config(self.algorithm)) if name in table}
        table |= {"algorithm": self.algorithm, "env": self.env, "seeds": self._seeds(), "config": config}
        wanted = experiment.from_table(table, Path.cwd())
        folder = Folder(self.out or _new_folder(wanted))
        return _finish(lambda: sweep.start(wanted, folder), folder)

    def _seeds(self) -> str | list[str]:
        if self.seed is not None:
            if self.seeds:
                raise InputError("Give --seed or --seeds, not both.")
            return [self.seed]
        text = " ".join(self.seeds or ["1"])
        return listed(text.strip("[]"), "--seeds", numeric=True) if re.search(r"[][,\s]", text) else text


@dataclass
class Sweep(_OnHosts):
    """Train an experiment file: its seeds times its grid, for each of its methods."""

    file: tyro.conf.Positional[Path]  # The experiment, in TOML.
    out: Path | None = None  # The run folder. None: a new one under runs/.

    def __call__(self) -> int:
        wanted = experiment.read(self.file)
        self.set_up()
        from purejaxgdpo.runner.training import sweep

        folder = Folder(self.out or _new_folder(wanted))
        return _finish(lambda: sweep.start(wanted, folder), folder)


@dataclass
class Resume(_OnHosts):
    """Continue a run folder from its last checkpoint, or train a finished one for longer."""

    folder: tyro.conf.Positional[Path]  # The run folder.
    total_steps: Steps | None = None  # A new budget for each run, in all.

    def __call__(self) -> int:
        folder = Folder(self.folder)
        if self.is_alone:
            folder.read_record()
        self.set_up()
        from purejaxgdpo.runner.training import sweep

        return _finish(lambda: sweep.resume(folder, self.total_steps), folder)


@dataclass(frozen=True, kw_only=True)
class _Options(experiment.Settings):
    env_options: Mapping[str, Any] = field(default_factory=dict)  # As in backend=spring action_repeat=2.


def _config(algorithm: str) -> type:
    from purejaxgdpo.runner.experiment import algorithm_files

    return algorithm_files.load(algorithm).file.Config


def _settings(words: Sequence[str]) -> dict[str, type]:
    """The classes whose fields are flags too. The algorithm is the first word, unless flags come before it."""
    from purejaxgdpo.runner.experiment.algorithm_files import BUILT_IN

    named = [word for word in words[:1] if not word.startswith("-")]
    named += [word for word in words if word.endswith(".py") or plain(word) in map(plain, BUILT_IN)]
    return {"options": _Options, "config": _config(named[0])} if named else {"options": _Options}


def setting_types(words: Sequence[str]) -> dict[str, Any]:
    return {name: kind for cls in _settings(words).values() for name, kind in field_types(cls).items()}


def with_all_flags(words: Sequence[str]) -> type:
    """`Train` with its settings, for the help page."""
    parts = _settings(words)
    unprefixed: Any = tyro.conf.OmitArgPrefixes
    fields = [(name, unprefixed[cls], field(default_factory=cls)) for name, cls in parts.items()]
    return dataclasses.make_dataclass("Train", fields, bases=(Train,))


def _new_folder(wanted: experiment.Experiment) -> Path:
    from purejaxgdpo.runner.training import hosts

    env = Path(wanted.env.rpartition(":")[0] or wanted.env).stem
    algorithm = "methods" if wanted.methods else Path(wanted.algorithm).stem
    name = re.sub(r"[^\w-]+", "-", f"{algorithm}-{env}-{datetime.datetime.now():%Y%m%d-%H%M%S}")
    paths = (Path("runs", f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))
    return hosts.on_writer(lambda: next(path for path in paths if not path.exists()))


def _finish(train: Callable[[], Summary], folder: Folder) -> int:
    from purejaxgdpo.cli import results
    from purejaxgdpo.runner.training import hosts, memory, pacing

    try:
        summary = train()
    except pacing.Stopped as stop:
        hosts.say(f"Stopped and saved. Continue with: {folder.resume_command}")
        return 128 + stop.signal_number
    except Exception as error:
        if not memory.is_out_of_memory(error):
            raise
        print(f"Error: out of memory. Lower num_envs, or free some and `resume`. {error}", file=sys.stderr)
        return 1
    if hosts.is_writer():
        results.show_training(summary, folder)
    return 0
