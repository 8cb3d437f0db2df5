"""The compiled functions that train many runs at once."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Lowered, Wrapped
from jax.typing import ArrayLike

from purejaxgdpo import kernels
from purejaxgdpo.core import devices, jax_helpers, training
from purejaxgdpo.core.contract import Metrics, PyTree, RunConfig
from purejaxgdpo.envs.protocol import Env, runtime
from purejaxgdpo.envs.sim2real import parameters
from purejaxgdpo.runner.experiment.algorithm_files import Algorithm
from purejaxgdpo.runner.experiment.plan import Run
from purejaxgdpo.runner.storage import flat_state
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.training.placement import RUNS, Placement

BY_RUN = PartitionSpec(RUNS)
CPU_OPTIONS = {
    "xla_backend_optimization_level": 1,  # Compiles sooner than the default, 3, and runs about as fast.
    "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",  # Despite its name, it also runs Brax's physics faster.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",  # YNNPACK's short sums are slow.
    "xla_cpu_prefer_vector_width": 512,  # Where the CPU has such vectors. XLA's default is 256.
}
RUNS_ONCE = {"xla_backend_optimization_level": 0, **jax_helpers.QUICKER_CODE_GENERATOR}
# Waking a thread takes longer than a small product does. Idle cores do better with a network each.
_SMALL_PRODUCT_OPTIONS: dict[str, str | int] = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
_SMALL_PRODUCT = 2**23  # Multiplications.
_RESERVED = ("run", "seed", "update", "env_steps")


class Inputs(NamedTuple):
    """All that differs between the runs of a program."""

    config: RunConfig
    seed: ArrayLike
    env_floats: parameters.Values


def run_inputs(runs: Sequence[Run], placement: Placement) -> Inputs:
    """With a row for each run."""
    configs = jax.tree.map(lambda *floats: np.array(floats, np.float32), *(run.config for run in runs))
    seeds = np.array([run.seed for run in runs], np.uint32)
    env_floats = jax.tree.map(lambda *rows: np.stack(rows), *(run.env_floats for run in runs))
    return jax.tree.map(lambda rows: placement.put(rows, BY_RUN), Inputs(configs, seeds, env_floats))


def compiler_options(**cpu_options: str | int) -> dict[str, Any]:
    """The user's XLA_FLAGS go over ours."""
    wanted = CPU_OPTIONS | cpu_options if jax.default_backend() == "cpu" else {}
    return {name: value for name, value in wanted.items() if name not in os.environ.get("XLA_FLAGS", "")}


def compile_soon(lowered: Lowered, **cpu_options: str | int) -> Future:
    """Compile in the background, while the next function is traced."""
    return jax_helpers.in_background(lowered.compile, compiler_options(**cpu_options))


@contextlib.contextmanager
def tracing(algorithm: Algorithm, config: RunConfig, function: str) -> Iterator[None]:
    with training.precision(config), algorithm.source.running(f"tracing {function}()"):
        yield


def state_template(algorithm: Algorithm, run: Run) -> PyTree:
    """The shapes of one unsplit run's state."""
    with tracing(algorithm, run.config, "init"):
        return jax.eval_shape(lambda: algorithm.file.init(run.config, run.env, jax.random.key(0)))


class Trainer:
    """`jit(shard_map(vmap(loop(update))))`. A chunk's length is an argument, so every chunk uses one compilation."""

    def __init__(self, algorithm: Algorithm, run: Run, template: PyTree, placement: Placement) -> None:
        self.algorithm, self.run, self.template, self.placement = algorithm, run, template, placement
        self.longest_chunk = int(np.clip(2**15 // placement.width, 8, 256))
        self.metric_names: list[str] = []  # Known once `update` has been traced.
        self.shapes = jax.eval_shape(flat_state.flatten, template)
        self.env_of = run.program_env()
        self.specs = self._specs()
        inputs = run_inputs([run], placement)
        init = self._mapped(self._init_one, (), self.specs)
        self._init = compile_soon(init.lower(inputs), **RUNS_ONCE)
        state = {
            name: jax.ShapeDtypeStruct(
                (placement.width, *like.shape), like.dtype, sharding=NamedSharding(placement.mesh, self.specs[name])
            )
            for name, like in self.shapes.items()
        }
        advance = self._mapped(self._advance_one, (self.specs, PartitionSpec()), (self.specs, BY_RUN, BY_RUN))
        product = (
            placement.runs_per_device
            * run.steps_per_update
            // run.fields.minibatches
            * max(run.fields.hidden_sizes, default=1) ** 2
        )
        is_idle = 2 * placement.mesh.size <= jax.device_count()
        options = _SMALL_PRODUCT_OPTIONS if is_idle and product <= _SMALL_PRODUCT else {}
        self._advance = compile_soon(advance.lower(inputs, state, np.zeros(2, np.int32)), **options)

    def wait(self) -> int:
        """Finish compiling. Gives the bytes that training needs on each device."""
        self._init.result()
        memory = self._advance.result().memory_analysis()
        return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes if memory else 0

    def init(self, inputs: Inputs) -> Arrays:
        return self._init.result()(inputs)

    def put(self, state: Arrays) -> Arrays:
        return {name: self.placement.put(state[name], spec) for name, spec in self.specs.items()}

    def advance(self, inputs: Inputs, state: Arrays, start: int, count: int) -> tuple[Arrays, Array, Array]:
        """Run `count` updates, using up `state`.

        Gives the new state, the metrics as [runs, longest_chunk, metrics], and whether each update ended finite.
        """
        return self._advance.result()(inputs, state, np.array([start, count], np.int32))

    def _mapped(self, one_run: Callable[..., PyTree], more_specs: tuple[PyTree, ...], out_specs: PyTree) -> Wrapped:
        over_runs = jax.vmap(one_run, in_axes=(0, 0, None) if more_specs else 0)
        mapped = jax.shard_map(
            over_runs, mesh=self.placement.mesh, in_specs=(BY_RUN, *more_specs), out_specs=out_specs, check_vma=False
        )
        return jax.jit(mapped, donate_argnums=1 if more_specs else ())

    def _training(self, inputs: Inputs) -> training.Training:
        """As from `make_train`, with a clear message for an `update` that breaks the contract."""

        def update(config: RunConfig, env: Env, state: PyTree, key: Array, iteration: Array) -> tuple[PyTree, Metrics]:
            before = flat_state.flatten(state)
            return checked_update(
                self.algorithm, before, self.algorithm.file.update(config, env, state, key, iteration)
            )

        return training.Training(inputs.config, self.env_of(inputs.env_floats), self.algorithm.file.init, update)

    def _init_one(self, inputs: Inputs) -> Arrays:
        with tracing(self.algorithm, inputs.config, "init"):
            state = self._training(inputs).init(jax.random.key(inputs.seed))
        self.template = flat_state.shapes(state)  # Now of one device's part.
        return flat_state.flatten(state)

    def _specs(self) -> dict[str, PartitionSpec]:
        """An array is split along the axis that shrinks when the run is. The others are the same on each device."""
        specs = dict.fromkeys(self.shapes, BY_RUN)
        if self.placement.split > 1:
            over_devices = jax.vmap(self._init_one, None, axis_name=devices.AXIS, axis_size=self.placement.split)
            inputs = Inputs(self.run.config, np.uint32(0), self.run.env_floats)
            for name, part in jax.eval_shape(lambda: over_devices(inputs)).items():
                sizes = zip(self.shapes[name].shape, part.shape[1:], strict=True)
                specs[name] = PartitionSpec(RUNS, *(None if whole == own else devices.AXIS for whole, own in sizes))
        return specs

    def _advance_one(self, inputs: Inputs, state: Arrays, chunk: Array) -> tuple[Arrays, Array, Array]:
        is_simulator = {name: "episode/state" in name for name in state}
        update = kernels.without_unread(self._update_one, is_simulator, state, inputs, chunk[0])

        def body(index: Array, carry: tuple[Arrays, Array, Array]) -> tuple[Arrays, Array, Array]:
            state, row = update(carry[0], inputs, chunk[0] + index)
            return state, carry[1].at[index].set(row), carry[2].at[index].set(is_finite(state))

        logs = jnp.zeros((self.longest_chunk, len(self.metric_names))), jnp.ones(self.longest_chunk, bool)
        return jax.lax.fori_loop(0, chunk[1], body, (state, *logs))

    def _update_one(self, before: Arrays, inputs: Inputs, iteration: Array) -> tuple[Arrays, Array]:
        with tracing(self.algorithm, inputs.config, "update"):
            state = flat_state.unflatten(self.template, before)
            state, metrics = self._training(inputs).run(state, jax.random.key(inputs.seed), iteration, 1)
        if runtime(self.run.env).curriculum and "difficulty" not in metrics:
            raise self.algorithm.refusal("a curriculum needs its State to hold a Batch of environments that run on.")
        self.metric_names = ordered(metrics)
        return flat_state.flatten(state), _row([metrics[name] for name in self.metric_names])


def _row(scalars: Sequence[ArrayLike]) -> Array:
    """As `jnp.array`, for which XLA would compile a function for each scalar."""
    row = jnp.zeros(len(scalars), jnp.float32)
    for index, x in enumerate(scalars):
        row += jax.lax.pad(jnp.asarray(x, row.dtype).reshape(1), np.float32(0), [(index, len(row) - index - 1, 0)])
    return row


def checked_update(algorithm: Algorithm, before: Arrays, result: Any) -> tuple[PyTree, Metrics]:
    if problem := _update_problem(before, result):
        raise algorithm.refusal(f"update() {problem}")
    return result


def _update_problem(before: Arrays, result: Any) -> str | None:
    if type(result) is not tuple or len(result) != 2 or not isinstance(result[1], dict):
        return "must return (state, metrics), where metrics is a dict of scalars."
    for name, value in result[1].items():
        if isinstance(value, dict) or jnp.ndim(value):
            return f"must reduce each metric to a scalar, but {name!r} has the shape {jnp.shape(value)}."
        if name in _RESERVED:
            return f"may not call a metric {name!r}: the runner writes that column."
    old, new = flat_state.forms(before), flat_state.forms(flat_state.flatten(result[0]))
    for name in old | new:
        if old.get(name) != new.get(name):
            return f"must keep the state's form, but {name} goes from {old.get(name)} to {new.get(name)}."
    return None


def is_finite(state: Arrays) -> Array:
    """Only the weights are judged, where the state names them: an environment may hold infinities by design."""
    weights = [*flat_state.under(state, "actor").values(), *flat_state.under(state, "critic").values()]
    watched = weights or [x for name, x in state.items() if not name.startswith("envs/")]
    return jnp.isfinite(jnp.concatenate([x.ravel().astype(jnp.float32) for x in watched])).all()


def ordered(metrics: Iterable[str]) -> list[str]:
    """The return and its terms first, and each group's metrics last."""
    return sorted(
        metrics,
        key=lambda name: (
            name != "return",
            not name.startswith("rewards/"),
            "/" in name,
            name.startswith("groups/"),
            name,
        ),
    )
