"""The part of a training state that its policy may read: all of it but the simulator's."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp

from purejaxgdpo.core import contract
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import description
from purejaxgdpo.envs.rollout.batch import Batch
from purejaxgdpo.envs.rollout.stepping import Episode
from purejaxgdpo.runner.experiment.algorithm_files import Algorithm
from purejaxgdpo.runner.experiment.plan import Run
from purejaxgdpo.runner.storage import flat_state
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.training import program


class PolicyState:
    def __init__(self, algorithm: Algorithm, run: Run) -> None:
        self.algorithm, self.env = algorithm, run.env
        self.preference_space = algorithm.preference_space(run.config, run.env)
        self.template = _template(algorithm, run)
        learned = jax.tree.map(lambda x: None if _is_simulator(x) else x, self.template, is_leaf=_is_simulator)
        self.shapes = jax.eval_shape(flat_state.flatten, learned)

    def select(self, state: Arrays) -> Arrays:
        if missing := [name for name in self.shapes if name not in state]:
            raise InputError(f"The saved state has no {missing[0]}, which {self.algorithm.source.path} expects.")
        return {name: state[name] for name in self.shapes}

    def restore(self, arrays: Arrays) -> Any:
        """A state of the algorithm's own class, with zeros for its environments."""
        every = jax.eval_shape(flat_state.flatten, self.template)
        zeros = {name: jnp.zeros(x.shape, x.dtype) for name, x in every.items() if name not in self.shapes}
        return flat_state.unflatten(self.template, zeros | jax.tree.map(jnp.asarray, self.select(arrays)))

    def policy(self, config: Any, state: Any, preference: Any = None) -> contract.Policy:
        chosen = () if preference is None else (preference,)
        with program.tracing(self.algorithm, config, "policy"):
            policy = self.algorithm.file.policy(config, self.env, state, *chosen)
        if not isinstance(policy, contract.Policy):
            wanted = "purejaxgdpo.core.contract.Policy"
            raise self.algorithm.refusal(f"policy() must return a {wanted}, not {type(policy).__name__}.")
        return policy


def real_env(run: Run) -> Any:
    return run.env.real() if isinstance(run.env, description.Described) else run.env


def _is_simulator(part: Any) -> bool:
    return isinstance(part, Batch | Episode)


def _template(algorithm: Algorithm, run: Run) -> Any:
    """Traced on an environment with no state, which also keeps a simulator that a fork holds by itself out of it."""
    if described := description.describe(run.env):
        with contextlib.suppress(InputError):  # A fork's init may look inside the state.
            stateless = description.Described(described, lambda: real_env(run))
            return program.state_template(algorithm, run._replace(env=stateless))
    return program.state_template(algorithm, run._replace(env=real_env(run)))
