"""The speed benchmark: our PPO beside rejax's and Brax's, on a CPU. accelerator.py is the one for a GPU."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import tyro
from contenders import HERE, MODEL_FILE, Contender, measure, python_for
from work import Work

CARTPOLE, GO1 = "gymnax/CartPole-v1", "playground/Go1JoystickFlatTerrain"


def against_rejax(job: Work) -> list[Contender]:
    spread = [Contender("rejax, a device per core", job, "peer_rejax", device_per_core=True)]
    return [
        Contender("rejax", job, "peer_rejax"),
        *(spread if job.seeds > 1 else []),
        Contender("purejaxgdpo", job),
        Contender("make_train alone", job, "library"),
        Contender("make_train, spread", job, "library", ["spread"]),
        Contender("matmul limit", job, "limits"),
    ]


def compiling(job: Work) -> list[Contender]:
    return [
        Contender("rejax", job, "peer_rejax"),
        Contender("ppo under jit", job, "library"),
        Contender("gdpo under jit", job, "library", ["gdpo"]),
        Contender("gdpo, spread", job, "library", ["gdpo", "spread"]),
    ]


def against_brax(job: Work) -> list[Contender]:
    return [
        Contender("Brax's PPO", job, "peer_brax"),
        Contender("purejaxgdpo", job),
        Contender("purejaxgdpo, warm cache", job, warm=True),
        Contender("bare physics", job, "physics", ["kernel"]),
    ]


def physics(env: str, *options: str, engines: tuple[str, ...] = ("xla", "kernel")) -> list[Contender]:
    return [
        Contender(name, Work(env, 1, 128, 32, 1, 1), "physics", [name, *options], one_core=True) for name in engines
    ]


def terrains(job: Work) -> list[Contender]:
    kinds = ("flat", "rough", "stairs", "mixed")
    return [Contender(kind, job, "physics", ["kernel", f"terrain={kind}"], one_core=True) for kind in kinds]


def against_mjbatch(job: Work) -> list[Contender]:
    return [
        Contender("mjbatch", job, "peer_mjbatch", [sys.executable]),
        Contender("kernel", job, "physics", ["kernel"]),
    ]


def groups(job: Work) -> list[Contender]:
    eight = [f"pair{index}=term[{index:x}{index + 8:x}]" for index in range(8)]
    return [
        Contender("ppo", job),
        Contender("gdpo, 8 groups", job, flags=["gdpo", "--weighting", "fixed", "--groups", *eight]),
        Contender("gdpo, 16 groups", job, flags=["gdpo", "--weighting", "fixed"]),
    ]


def scaling(job: Work) -> list[Contender]:
    fields = {"environments": "num_envs", "runs": "seeds", "steps": "updates"}
    larger = {f"10 × the {name}": job._replace(**{field: 10 * getattr(job, field)}) for name, field in fields.items()}
    return [Contender(name, sized) for name, sized in {"base": job, **larger}.items()]


# Each row's first contender is its baseline.
ROWS = {
    "wide": against_rejax(Work(CARTPOLE, 1, 2048, 32, 16, 24)),
    "seeds": against_rejax(Work(CARTPOLE, 32, 4, 128, 4, 96)),
    "compiling": compiling(Work("gymnax/Pendulum-v1", 1, 64, 32, 8, 50)),
    "hopper": against_brax(Work("brax/hopper", 1, 128, 32, 8, 1220)),
    "hopper physics": physics("brax/hopper"),
    "humanoid physics": physics("brax/humanoid"),
    "generalized hopper physics": physics("brax/hopper", "backend=generalized"),
    "go1 physics": physics(GO1, engines=("xla", "kernel", "c")),
    "go1 on all cores": against_mjbatch(Work(GO1, 1, 1024, 32, 1, 1)),
    "panda physics": physics("playground/PandaPickCube"),
    "g1 physics": physics("playground/G1JoystickFlatTerrain"),
    "terrain": terrains(Work(MODEL_FILE, 1, 128, 32, 1, 1)),
    "groups": groups(Work(f"{HERE / 'many_terms.py'}:ManyTerms", 2, 128, 32, 8, 244)),
    "scaling": scaling(Work(CARTPOLE, 2, 128, 32, 8, 40)),
}


@dataclass
class Arguments:
    rows: tuple[str, ...] = ()  # Empty: all.
    repeats: int = 3  # Interleaved: every contender of a row runs once before any runs again.
    out: Path = Path("runs/benchmark.csv")  # Every measurement. Rows that are not run again are kept.
    venvs: Path = Path(".venv-peers")  # Where the peers are installed.
    timeout: float = 1200  # Seconds for each process.


def summarize(measured: pd.DataFrame) -> str:
    """Medians. A ratio is the median of the ratios to the baseline inside each repeat."""
    baseline = measured.groupby(["row", "repeat"])[["steps_per_second", "process_seconds"]].transform("first")
    measured = measured.assign(
        steady_ratio=measured["steps_per_second"] / baseline["steps_per_second"],
        process_ratio=baseline["process_seconds"] / measured["process_seconds"],
    )
    trainers = ["compile_seconds", "process_seconds", "process_ratio", "peak_gb", "final_return"]
    measured = measured.reindex(columns=measured.columns.union(trainers, sort=False))
    measured.loc[measured["final_return"].isna(), trainers] = float("nan")  # A limit has only a rate.
    medians = measured.groupby(["row", "contender"], sort=False)[
        ["steps_per_second", "steady_ratio", *trainers]
    ].median()
    formats = ["", "", ",.0f", ".2f", ".0f", ".0f", ".2f", ".2f", ".0f"]
    return medians.reset_index().astype(object).replace({float("nan"): None}).to_markdown(index=False, floatfmt=formats)


def main(arguments: Arguments) -> None:
    if unknown := set(arguments.rows) - set(ROWS):
        sys.exit(f"Unknown rows {sorted(unknown)}. Choose from: {', '.join(ROWS)}.")
    rows = {name: row for name, row in ROWS.items() if name in arguments.rows or not arguments.rows}
    pythons = {c.script: python_for(c.script, arguments.venvs) for row in rows.values() for c in row}
    earlier = pd.read_csv(arguments.out).to_dict("records") if arguments.out.exists() else []
    measured = [record for record in earlier if record["row"] not in rows]
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as caches:
        for name, row in rows.items():
            for repeat in range(arguments.repeats):
                for index, contender in enumerate(row):
                    cache = Path(caches, f"{name}-{repeat}-{index - contender.warm}")
                    figures = measure(contender, pythons[contender.script], cache, arguments.timeout)
                    measured.append({"row": name, "contender": contender.name, "repeat": repeat, **figures})
                    print(measured[-1], file=sys.stderr)
                    pd.DataFrame(measured).round(2).to_csv(arguments.out, index=False)
    print(summarize(pd.DataFrame(measured)))


if __name__ == "__main__":
    main(tyro.cli(Arguments, description=__doc__))
