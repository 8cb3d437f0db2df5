"""What an algorithm file offers. The runner reads a file through these declarations alone."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

from jax import Array
from jax.typing import ArrayLike

if TYPE_CHECKING:
    from purejaxgdpo.core.preferences import Space
    from purejaxgdpo.core.rewards import RewardGroups
    from purejaxgdpo.envs import Env

__all__ = ["Policy", "Train"]

Metrics = dict[str, Array]
PyTree = Any  # Arrays in any nesting, such as an algorithm's state or an environment's.


class RunConfig(Protocol):
    """What every algorithm's `Config` has. `SharedFields` lists what it may have."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field]]

    @property
    def total_steps(self) -> int: ...

    @property
    def num_envs(self) -> int: ...


AnyConfig = TypeVar("AnyConfig", bound=RunConfig)


class Policy(NamedTuple):
    """`act(memory, observation, key)` gives the next memory and the action, for one flat observation.

    The action is as the environment takes it, and is the greedy one if `key` is None.
    `memory` is what a recurrent policy starts each episode with.
    """

    act: Callable[[PyTree, Array, Array | None], tuple[PyTree, Array]]
    memory: PyTree = ()


class Init(Protocol):
    def __call__(self, config: Any, env: "Env", key: Array, /) -> PyTree:
        """One run's first state: any pytree of arrays."""


class Update(Protocol):
    def __call__(
        self, config: Any, env: "Env", state: PyTree, key: Array, iteration: Array, /
    ) -> tuple[PyTree, Metrics]:
        """Collect one batch and learn from it. The state keeps its shapes, and each metric is a scalar."""


class MakePolicy(Protocol):
    def __call__(self, config: Any, env: "Env", state: PyTree, /) -> Policy:
        """How the state acts."""


class Check(Protocol):
    def __call__(self, config: Any, env: "Env", /) -> None:
        """Runs on the host before compiling, and raises `InputError` for settings that can't work."""


class PreferenceSpace(Protocol):
    def __call__(self, config: Any, env: "Env", /) -> "Space":
        """That of a policy for a whole front. `policy` then also takes the shares."""


class MakeGroups(Protocol):
    def __call__(self, config: Any, env: "Env", /) -> "RewardGroups":
        """The critic's value heads. A run folder records them."""


class Train(Protocol):
    """What `make_train` gives. Each method is pure, so it can be jitted and vmapped."""

    @property
    def updates(self) -> int:
        """How many the whole run has."""

    def __call__(self, key: Array, /) -> tuple[PyTree, Metrics]:
        """The whole run: its last state, and each metric for every update."""

    def init(self, key: Array, /) -> PyTree:
        """The run's first state."""

    def run(self, state: PyTree, key: Array, first: ArrayLike, count: int) -> tuple[PyTree, Metrics]:
        """`count` updates, from the update `first`, which may be traced. `key` is the run's, in every piece."""


class AlgorithmFile(NamedTuple):
    """The names that a file defines. Those with a default may be left out."""

    Config: Any  # A class under `configs.pytree`, with the fields that `SharedFields` requires.
    init: Init
    update: Update
    policy: MakePolicy
    check: Check | None = None
    PRESETS: str | None = None  # Whose tuned settings the command line starts from.
    preference_space: PreferenceSpace | None = None
    make_groups: MakeGroups | None = None


@dataclasses.dataclass(frozen=True)
class SharedFields:
    """The `Config` fields that mean something outside the file, and what it means to leave one out."""

    total_steps: int
    num_envs: int
    rollout_steps: int | None = None  # None: an update plays whole episodes, each simulated up to the step limit.
    warmup_steps: int | None = 0
    planned_steps: int | None = None
    minibatches: int = 1
    memory: str = "none"
    rollout_group_size: int = 1
    hidden_sizes: Sequence[int] = (64, 64)
    matmul_precision: str = "highest"
    reward_weights: Mapping[str, float] = dataclasses.field(default_factory=dict)
    groups: Mapping[str, Sequence[str]] | None = None  # None: one critic for the sum of all terms.
    task: Sequence[str] = ()  # Empty: the environment's own.
    teacher: str | None = None  # A run folder, whose policy the runner makes `env.teacher`.
    at_most: Mapping[str, float] = dataclasses.field(default_factory=dict)
    at_least: Mapping[str, float] = dataclasses.field(default_factory=dict)


def shared_fields(config: RunConfig) -> SharedFields:
    names = (field.name for field in dataclasses.fields(SharedFields))
    return SharedFields(**{name: getattr(config, name) for name in names if hasattr(config, name)})
