"""What run.json and summary.json hold. A file is checked against these once, when it is read and migrated."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired, cast

import pydantic
from typing_extensions import TypedDict  # pydantic can't read that of Python 3.11.

from purejaxgdpo.core.settings import Point, Target

Figure = float | None  # None where there is none, as for a run that diverged.
Size = Annotated[int, pydantic.Field(ge=0, le=2**63)]
Count = Annotated[Size, pydantic.Field(ge=1)]


class Actor(TypedDict):
    """The built-in one's settings."""

    encoder: Literal["none", "conv"]
    memory: Literal["none", "gru"]
    memory_size: Size
    hidden_sizes: list[Count]
    activation: str
    state_dependent_std: bool
    squash_actions: bool
    tie_break: NotRequired[dict[str, Any] | None]


class PolicyEntry(TypedDict, total=False):
    """Either the `actor`, or an `exported` program with the names of the `arrays` and the `floats` that it takes."""

    actor: Actor
    exported: str
    arrays: list[str]
    floats: list[list[str | int]]
    newer_settings: Point


class Program(TypedDict):
    """What the runs that share a compilation have in common."""

    terms: dict[str, float]
    task: list[str]
    remainder: str | None
    metrics: dict[str, str | None]  # With their units.
    value_heads: dict[str, list[str]]
    objectives: list[str]
    updates: Count
    warmup_updates: Size
    steps_per_update: Count
    policy: PolicyEntry | None  # None: only the algorithm's file can tell.
    environment: dict[str, Any] | None  # See description.py.
    reading: dict[str, Any] | None  # See reading.py.
    robot: bool
    kernel: bool
    warp: bool
    as_is: NotRequired[bool]  # See `Options.as_is`.
    controller: NotRequired[dict[str, str] | None]  # See legged/controller.py.
    varied: NotRequired[list[str]]  # The environment's floats in which its runs differ.
    mirror: NotRequired[bool]
    matmul_precision: NotRequired[str]
    physics_precision: NotRequired[str]
    menagerie: NotRequired[str | None]
    menagerie_commit: NotRequired[str | None]
    passes_on_conditions: NotRequired[bool]


class Identity(TypedDict):
    id: Size
    seed: Size
    grid: Point
    method: NotRequired[str]  # In an experiment with [methods].


class RunEntry(Identity):
    program: Size


class ProjectEntry(TypedDict):
    imports_from: list[str]
    working_folder: str | None


class Sources(TypedDict):
    files: dict[str, str]  # Each one's SHA-256.
    projects: dict[str, ProjectEntry]
    loose: NotRequired[dict[str, str]]  # Copies whose helpers and assets are still the originals.


class Record(TypedDict):
    format: int
    id: str
    algorithm: str
    built_in: str | None
    env: str
    versions: dict[str, str]
    hardware: dict[str, str | int]
    x64: bool
    experiment: list[str]  # Its lines. The run goes by these, whatever becomes of experiment.toml.
    sources: Sources
    programs: list[Program]
    runs: Annotated[list[RunEntry], pydantic.Field(min_length=1)]
    preset_size: NotRequired[str | None]
    kernel: NotRequired[bool]
    migrated_from: NotRequired[int]
    before_format_4: NotRequired[bool]


_Return = TypedDict("_Return", {"return": Figure})


class TaskResult(_Return):
    terms: list[str]
    peak: dict[str, Figure]
    idle: dict[str, Figure]


class Result(Identity, _Return):
    """A run's evaluation."""

    status: str
    env_steps: Size
    task: TaskResult
    rewards: dict[str, Figure]
    rewards_per_step: dict[str, Figure]
    metrics: dict[str, Figure]
    metrics_per_episode: dict[str, Figure]
    events: list[str]
    targets: dict[str, Target]
    episode_length: Figure
    fall_rate: Figure
    goal_rate: Figure
    time_limit_rate: Figure
    episodes: Size | None
    invalid_episodes: Size


FrontPoint = Mapping[str, Any]  # One preference's results, or a run's whole front, laid out much as a `Result`.


class Summary(TypedDict):
    format: int
    algorithm: str
    env: str
    compilations: int
    compile_seconds: float
    train_seconds: float
    steps_per_second: int
    runs: list[Result]
    diagnosis: NotRequired[list[dict[str, Any]]]


_checker = functools.cache(pydantic.TypeAdapter)


def check(kind: type, content: object) -> None:
    """Raises a `ValueError` that names the first entry that is wrong."""
    try:
        _checker(kind).validate_python(content, strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def checked_record(content: object) -> Record:
    check(Record, content)
    record = cast(Record, content)
    firsts: dict[str | None, RunEntry] = {}
    for number, run in enumerate(record["runs"]):
        first = firsts.setdefault(run.get("method"), run)
        if (
            run["id"] != number
            or run["program"] >= len(record["programs"])
            or run["grid"].keys() != first["grid"].keys()
        ):
            raise ValueError(f"runs.{number} doesn't fit the other runs or the programs")
    return record
