"""The part of a training state that its policy may read: all of it but the simulator's."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp

from purejaxgdpo.core import contract
from purejaxgdpo.core.contract import RunConfig
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs import description
from purejaxgdpo.envs.rollout.batch import Batch
from purejaxgdpo.envs.rollout.stepping import Episode
from purejaxgdpo.runner.evaluation import saved_policy
from purejaxgdpo.runner.experiment.algorithm_files import Algorithm
from purejaxgdpo.runner.experiment.plan import Run
from purejaxgdpo.runner.storage import flat_state
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.training import program


class PolicyState:
    def __init__(self, algorithm: Algorithm, run: Run) -> None:
        self.algorithm, self.env, self.template = algorithm, run.env, _template(algorithm, run)
        learned = jax.tree.map(lambda x: None if _is_simulator(x) else x, self.template, is_leaf=_is_simulator)
        self.shapes = jax.eval_shape(flat_state.flatten, learned)
        self.preference_space = algorithm.preference_space(run.config, run.env)
        objectives = len(self.preference_space.objectives) if self.preference_space else 0
        with program.tracing(algorithm, run.config, "policy"):
            entry = saved_policy.describe(self._policy, run.config, run.env, self.shapes, objectives)
        self.saved = saved_policy.SavedPolicy(entry, run.env, objectives)

    def _policy(self, config: RunConfig, arrays: Arrays, *preference: Any) -> contract.Policy:
        """From a state of the algorithm's own class, with zeros for its environments."""
        every = jax.eval_shape(flat_state.flatten, self.template)
        zeros = {name: jnp.zeros(x.shape, x.dtype) for name, x in every.items() if name not in self.shapes}
        state = flat_state.unflatten(self.template, zeros | arrays)
        policy = self.algorithm.file.policy(config, self.env, state, *preference)
        if not isinstance(policy, contract.Policy):
            wanted = "purejaxgdpo.core.contract.Policy"
            raise self.algorithm.refusal(f"policy() must return a {wanted}, not {type(policy).__name__}.")
        return policy


def _is_simulator(part: object) -> bool:
    return isinstance(part, Batch | Episode)


def _template(algorithm: Algorithm, run: Run) -> Any:
    """Traced on an environment with no state, which also keeps a simulator that a fork holds by itself out of it."""
    if described := description.describe(run.env):
        with contextlib.suppress(InputError):  # A fork's init may look inside the state.
            stateless = description.Described(described, lambda: run.env)
            return program.state_template(algorithm, run._replace(env=stateless))
    return program.state_template(algorithm, run)
