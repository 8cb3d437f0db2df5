"""Running an environment's `reset` and `step` as kernels, and finding the states on which those are checked."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from purejaxgdpo import kernels
from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.spaces import Discrete, Space
from purejaxgdpo.envs.backends import warp
from purejaxgdpo.envs.protocol import Env, Observation, Step, runtime
from purejaxgdpo.envs.sim2real.randomization import unwrapped
from purejaxgdpo.kernels import gpu
from purejaxgdpo.kernels.kernel import PHYSICS_SIZE, equation_count

_EXAMPLES, _LONGEST_TRIAL, _RESETS = 64, 128, 20
_FEWEST_ON_A_GPU = PHYSICS_SIZE  # Equations. There XLA fuses a smaller function well.


class Physics:
    """An environment's two functions, each as a kernel unless `env` asks for JAX's own."""

    def __init__(self, env: Env, reset: Callable[..., Any], step: Callable[..., Step], *usual: PyTree) -> None:
        """Both functions may take further arguments. The kernels are checked with these `usual` values of them."""
        self.env, self.functions = env, {"reset": reset, "step": step}
        self.usual = self.more = usual
        self.programs: dict[Any, kernels.Program] = {}
        self.notices: set[str] = vars(env).setdefault("_kernel_notices", set())

    def given(self, *more: PyTree) -> "Physics":
        """The same kernels, with other values of the further arguments."""
        changed = copy.copy(self)
        changed.more = more
        return changed

    def reset(self, key: Array, dials: Mapping[str, Array] | None = None) -> tuple[PyTree, Observation]:
        """An environment with dials takes these values in place of its usual ones."""
        usual = runtime(self.env).dials
        return self._call("reset", key) if usual is None else self._call("reset", key, {**usual, **(dials or {})})

    def step(self, key: Array, state: PyTree, action: Array) -> Step:
        return self._call("step", key, state, action)

    def _call(self, name: str, *arguments: PyTree) -> Any:
        arguments += self.more
        wanted, on_gpu = runtime(self.env).kernel, gpu.is_default()
        can_run = on_gpu or jax.default_backend() == "cpu"
        if wanted and not can_run:
            raise InputError(f"kernel = true, but kernels are for CPUs and NVIDIA GPUs, not a {jax.default_backend()}.")
        if wanted and runtime(self.env).on_warp:
            raise InputError("kernel = true, but the kernel compiles JAX's physics, not Warp's. Use impl = \"jax\".")
        precision = runtime(self.env).precision or jax.config.values["jax_default_matmul_precision"] or "highest"
        with jax.default_matmul_precision(precision):
            if runtime(self.env).on_warp:
                return warp.batched_as_one(self.functions[name])(*arguments)
            if wanted is False or not can_run or jax.config.values["jax_disable_jit"]:
                return self.functions[name](*arguments)
            program = self._program(name, kernels.shapes_of(arguments), precision)
            if on_gpu and not wanted and equation_count(program.jaxpr.jaxpr) < _FEWEST_ON_A_GPU:
                return self.functions[name](*arguments)
            return program(*arguments, required=bool(wanted))

    def _program(self, name: str, shapes: PyTree, precision: str) -> kernels.Program:
        """Tracing a simulator takes seconds, so it is done once, whatever the transformation or the mesh around it."""
        leaves, layout = jax.tree.flatten(shapes)
        signature = name, layout, tuple(leaves), precision, jax.config.values["jax_enable_x64"]
        if signature not in self.programs:
            usual = self.given(*self.usual)
            examples: Any = usual._starts if name == "reset" else usual._visited_states
            label = f"{type(unwrapped(getattr(self.env, 'source', self.env))).__name__}.{name}"
            function, is_reset = self.functions[name], name == "reset"
            self.programs[signature] = kernels.Program(function, shapes, label, examples, self.notices, is_reset)
        return self.programs[signature]

    def _starts(self, reset: Callable[..., list[np.ndarray]]) -> list[np.ndarray]:
        return [_random_keys(_RESETS), *_repeated((runtime(self.env).dials, self.usual), _RESETS)]

    def _first_state(self, key: Array) -> list[Array]:
        return kernels.plain_arrays(self.reset(jax.random.wrap_key_data(key))[0])

    def _visited_states(self, step: Callable[..., list[np.ndarray]]) -> list[np.ndarray]:
        """Keys, states and actions from all along episodes of random actions.

        Half of them go on after their end, so that a robot that fell is checked as it lies on the ground.
        """
        keys = _random_keys(_LONGEST_TRIAL, _EXAMPLES)
        actions = _random_actions(self.env.action_space, _LONGEST_TRIAL, _EXAMPLES)
        starts = jax.device_get(jax.jit(jax.vmap(self._first_state))(keys[-1]))
        program = next(program for signature, program in self.programs.items() if signature[0] == "step")
        layout = jax.tree.structure(program.result_shapes)
        times = np.linspace(0, min(_LONGEST_TRIAL, self.env.max_steps) - 1, _EXAMPLES).round()
        more = _repeated(self.usual, _EXAMPLES)
        state, kept = starts, [np.array(x) for x in (keys[0], *starts, actions[0], *more)]
        for time in range(int(times[-1]) + 1):
            inputs = [keys[time], *state, actions[time], *more]
            for row in np.flatnonzero(times == time):
                for examples, x in zip(kept, inputs, strict=True):
                    examples[row] = x[row]
            results = step(*inputs)
            ended = np.ravel(_field(layout, results, "terminated")).astype(bool) & (np.arange(_EXAMPLES) % 2 == 0)
            state = results[: len(starts)]  # The state is a Step's first field.
            state = _where(ended, starts, state) if ended.any() else state
        return kept


def _repeated(tree: PyTree, count: int) -> list[np.ndarray]:
    return [np.stack([x] * count) for x in jax.tree.leaves(tree)]


def _field(layout: Any, results: list[np.ndarray], name: str) -> np.ndarray:
    return results[sum(part.num_leaves for part in layout.children()[: Step._fields.index(name)])]


def _where(rows: np.ndarray, if_true: list[np.ndarray], if_false: list[np.ndarray]) -> list[np.ndarray]:
    return [np.where(rows.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in zip(if_true, if_false, strict=True)]


def _random_keys(*shape: int) -> np.ndarray:
    """By NumPy, as the actions are, since JAX would first have to compile its generator."""
    return np.random.default_rng(0).integers(2**32, size=(*shape, 2), dtype=np.uint32)


def _random_actions(space: Space, *shape: int) -> np.ndarray:
    random = np.random.default_rng(1)
    if isinstance(space, Discrete):
        return random.integers(space.size, size=shape)
    actions = space.center + space.radius * random.uniform(-1, 1, (*shape, *space.shape))
    return np.clip(actions.round() if space.integer else actions, space.low, space.high)


def of(env: Env) -> Physics:
    """Traced anew each time, as JAX would, since the user may change the environment in between."""
    return Physics(env, env.reset, env.step) if runtime(env).dials is None else vars(env)["_physics"]
