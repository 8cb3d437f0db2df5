"""The wait for each feature, on a small and a large input, from the command line and from Python.

Each is timed from launch to exit, with its kernels built and nothing else in the cache. The baseline is another
checkout, or the plain counterpart of a feature that this lacks.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd
import tyro
from contenders import HERE, MODEL_FILE, timed

ROOT = HERE.parents[1]
QUADRUPED = f"{ROOT / 'examples' / 'quadruped' / 'quadruped.py'}:make"
POINT, WALKER = "task/point-robot", "brax/walker2d"
SMALL_STEPS, LARGE_SEEDS = 110_000, 4
PATIENCE = 600  # Seconds for each process.

Size = Literal["small", "large"]


class Training(NamedTuple):
    algorithm: str
    small: str  # An environment, with one seed.
    large: str  # The same, with several.
    large_steps: int
    settings: Mapping[str, object] = {}
    options: Mapping[str, object] = {}
    plain_options: Mapping[str, object] | None = None  # If given, these are the baseline, on this checkout.


class Tool(NamedTuple):
    small: str  # The name of a folder in `FOLDERS`.
    large: str
    flags: Sequence[str] = ()
    has_python: bool = False


TRAINING = {
    "ppo": Training("ppo", "gymnax/Acrobot-v1", WALKER, 300_000),
    "gdpo": Training("gdpo", POINT, "task/walker2d-velocity", 400_000),
    "gdpo-front": Training("gdpo-front", POINT, WALKER, 300_000),
    "a2c": Training("a2c", "gymnax/Acrobot-v1", WALKER, 600_000),
    "reinforce": Training("reinforce", "gymnax/CartPole-v1", POINT, 1_000_000),
    "grpo": Training("grpo", "task/verifier", POINT, 500_000),
    "distill": Training("distill", POINT, QUADRUPED, 150_000),
    "memory": Training("ppo", "gymnax/MemoryChain-bsuite", WALKER, 100_000, {"memory": "gru"}),
    "pictures": Training("ppo", "gymnax/Catch-bsuite", "gymnax/Breakout-MinAtar", 200_000, {"encoder": "conv"}),
    "mirror": Training("gdpo", QUADRUPED, QUADRUPED, 200_000),
    "limits": Training("gdpo", WALKER, WALKER, 300_000, {"at_most": {"power": 500.0}}),
    "terrain": Training("gdpo", MODEL_FILE, MODEL_FILE, 200_000, {}, {"terrain": "stairs"}, {}),
    "imitation": Training("gdpo", MODEL_FILE, MODEL_FILE, 250_000, {}, {"motion": "clip.csv"}, {}),
}
TOOLS = {
    "evaluate": Tool(POINT, QUADRUPED, has_python=True),
    "trace": Tool(POINT, QUADRUPED, has_python=True),
    "watch": Tool(POINT, QUADRUPED),
    "render": Tool(POINT, QUADRUPED, ["--steps", "500"]),
    "report": Tool(POINT, "50 terms"),
}
# With so little noise the quadruped stays up for its whole episode of ten seconds.
FOLDERS = {
    POINT: ["--env", POINT, "--seeds", "2"],
    QUADRUPED: ["--env", QUADRUPED, "--initial-std", "0.1"],
    "50 terms": ["--env", f"{HERE / 'many_terms.py'}:ManyTerms", "--env-options", "count=50", "--seeds", "2"],
}


@dataclass
class Arguments:
    against: Path  # Another checkout, such as the last release.
    features: tuple[str, ...] = ()  # Empty: all.
    sizes: tuple[Size, ...] = ("small", "large")
    out: Path = Path("runs/wide.csv")  # Rows that are not run again are kept.


def as_flags(settings: Mapping[str, object]) -> list[str]:
    flags = []
    for name, value in settings.items():
        words = [f"{key}={entry}" for key, entry in value.items()] if isinstance(value, dict) else [str(value)]
        flags += [f"--{name}", *words] if words else []
    return flags


class Bench:
    """A scratch folder, in which each checkout keeps its kernels from one process to the next."""

    def __init__(self, scratch: Path, other: Path) -> None:
        self.scratch, self.other = scratch, other.resolve()
        self.built: set[str] = set()
        self.folders: dict[str, Path] = {}
        write_clip(scratch / "clip.csv")

    def run(self, checkout: Path, *arguments: object) -> tuple[str, dict[str, float]]:
        cache, kernels = Path(tempfile.mkdtemp(dir=self.scratch)), self.scratch / f"kernels-{checkout == ROOT}"
        kernels.mkdir(exist_ok=True)
        (cache / "kernels").symlink_to(kernels)
        env = os.environ | {"PYTHONPATH": str(checkout), "JAX_COMPILATION_CACHE_DIR": str(cache)}
        return timed([sys.executable, *arguments], env, str(self.scratch), PATIENCE)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch), "run")

    def folder(self, name: str) -> Path:
        """A short run of the older checkout, since both can read that."""
        if name not in self.folders:
            self.folders[name] = self.new_folder()
            flags = [*FOLDERS[name], "--total-steps", SMALL_STEPS, "--out", self.folders[name]]
            self.run(self.other, "-m", "purejaxgdpo", "train", "gdpo", *flags)
        return self.folders[name]

    def build_kernels(self, checkout: Path, env: str, options: Mapping[str, object]) -> None:
        if (key := f"{checkout} {env} {options}") not in self.built:
            self.built.add(key)
            self.run(checkout, HERE / "script.py", "build", json.dumps({"env": env, "options": options}))

    def train(self, checkout: Path, algorithm: str, flags: Mapping[str, object]) -> dict[str, float]:
        out = self.new_folder()
        _, figures = self.run(checkout, "-m", "purejaxgdpo", "train", algorithm, *as_flags(flags), "--out", out)
        return figures | {"steps_per_second": json.loads((out / "summary.json").read_text("utf-8"))["steps_per_second"]}

    def training(self, feature: Training, size: Size) -> Iterator[tuple[str, dict[str, float]]]:
        env, seeds = (feature.small, 1) if size == "small" else (feature.large, LARGE_SEEDS)
        settings = {**feature.settings, "total_steps": SMALL_STEPS if size == "small" else feature.large_steps}
        teacher = {"teacher": str(self.folder(env))} if feature.algorithm == "distill" else {}
        baseline = (self.other, feature.options) if feature.plain_options is None else (ROOT, feature.plain_options)
        for way, (checkout, options) in {"baseline": baseline, "command line": (ROOT, feature.options)}.items():
            self.build_kernels(checkout, env, options)
            flags = {"env": env, "env-options": dict(options), "seeds": seeds, **teacher, **settings}
            yield way, self.train(checkout, feature.algorithm, flags)

        job = {"algorithm": feature.algorithm, "env": env, "options": feature.options, "settings": settings}
        job |= {"seeds": seeds, "out": str(self.new_folder()), **teacher}
        output, figures = self.run(ROOT, HERE / "script.py", "train", json.dumps(job))
        yield "Python", figures | json.loads(output.splitlines()[-1])

    def tool(self, name: str, size: Size) -> Iterator[tuple[str, dict[str, float]]]:
        tool = TOOLS[name]
        env = getattr(tool, size)
        folder = self.folder(env)
        if env in (POINT, QUADRUPED):
            self.build_kernels(ROOT, env, {})
        for way, checkout in {"baseline": self.other, "command line": ROOT}.items():
            yield way, self.run(checkout, "-m", "purejaxgdpo", name, folder, *tool.flags)[1]
        if tool.has_python:
            yield "Python", self.run(ROOT, HERE / "script.py", name, json.dumps({"folder": str(folder)}))[1]


def write_clip(path: Path) -> None:
    """Four seconds in which the example quadruped holds its standing pose."""
    import mujoco

    x, y, z, w, *rest = mujoco.MjModel.from_xml_path(MODEL_FILE).key("standing").qpos
    pd.DataFrame([[x, y, z, *rest[:3], w, *rest[3:]]] * 120).to_csv(path, header=False, index=False)


def summarize(measured: pd.DataFrame) -> pd.DataFrame:
    """Each cell has the small input's figure, and then the large one's."""
    wide = measured.pivot_table(["process_seconds", "steps_per_second"], ["feature", "size"], "way", sort=False)
    seconds, rates = wide["process_seconds"], wide["steps_per_second"]
    columns = {
        "Command line, s": (seconds["command line"], "{:.0f}"),
        "Its time over the baseline's": (seconds["command line"] / seconds["baseline"], "{:.2f}"),
        "Python, s": (seconds["Python"], "{:.0f}"),
        "Its steps/s over the command line's": (rates["Python"] / rates["command line"], "{:.2f}"),
    }
    cells = {
        title: values.dropna().map(form.format).groupby("feature", sort=False).agg(", ".join)
        for title, (values, form) in columns.items()
    }
    return pd.DataFrame(cells).reindex(measured["feature"].unique()).fillna("").rename_axis("Feature").reset_index()


def main(arguments: Arguments) -> None:
    if unknown := set(arguments.features) - {*TRAINING, *TOOLS}:
        sys.exit(f"Unknown features {sorted(unknown)}. Choose from: {', '.join([*TRAINING, *TOOLS])}.")
    cases = [(name, size) for name in arguments.features or [*TRAINING, *TOOLS] for size in arguments.sizes]
    earlier = pd.read_csv(arguments.out).to_dict("records") if arguments.out.exists() else []
    measured = [record for record in earlier if (record["feature"], record["size"]) not in cases]
    order = [(name, size) for name in [*TRAINING, *TOOLS] for size in ("small", "large")]
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), arguments.against)
        for name, size in cases:
            for way, figures in bench.tool(name, size) if name in TOOLS else bench.training(TRAINING[name], size):
                measured.append({"feature": name, "size": size, "way": way, **figures})
                print(measured[-1], file=sys.stderr)
            measured.sort(key=lambda record: order.index((record["feature"], record["size"])))
            pd.DataFrame(measured).round(2).to_csv(arguments.out, index=False)
    print(summarize(pd.DataFrame(measured)).to_markdown(index=False))


if __name__ == "__main__":
    main(tyro.cli(Arguments, description=__doc__))
