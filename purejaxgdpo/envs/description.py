"""All that a policy needs to know of its environment, as plain data, so that it can do without the environment."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.core.rewards import RESIDUAL, Rest
from purejaxgdpo.core.spaces import Box, Discrete
from purejaxgdpo.envs import task_terms
from purejaxgdpo.envs.protocol import Env, Observation, Runtime, Step, hidden_keys
from purejaxgdpo.envs.wrappers import innermost


def describe(env: Env) -> dict[str, Any] | None:
    """None if it has ways of its own to observe or to act, which only its code can tell."""
    space = env.action_space
    observation = _described(env.observation_shapes)
    if observation is None or type(space) not in (Box, Discrete) or type(env).flatten is not Env.flatten:
        return None
    if isinstance(space, Box):  # As text, since JSON has no infinity.
        actions = {"low": space.low.astype(str).tolist(), "high": space.high.astype(str).tolist()}
        actions["integer"] = space.integer
    else:
        actions = {"size": int(space.size)}
    return {
        "terms": {term: float(weight) for term, weight in env.reward_weights.items()},
        "task": list(task_terms.patterns(env)),
        "actions": actions,
        "observation": observation,
        "critic_only": hidden_keys(env, env.observation_shapes),
        "categories": dict(env.observation_categories),
        "rest": next((term for term in env.terms if isinstance(term, Rest)), None),
        "actions_in_parts": getattr(innermost(env), "action_parts", []),
        "remainder": env.remainder_term,
        "metrics": list(env.metric_names),
        "max_steps": int(env.max_steps),
    }


def _described(shapes: PyTree) -> dict[str, Any] | None:
    if isinstance(shapes, jax.ShapeDtypeStruct):
        return {"shape": list(shapes.shape), "dtype": shapes.dtype.name}
    if not isinstance(shapes, Mapping) or not all(isinstance(name, str) for name in shapes):
        return None
    entries = {name: _described(part) for name, part in shapes.items()}
    return None if None in entries.values() else {"entries": entries}


def _zeros(observation: Mapping[str, Any]) -> Observation:
    if "entries" in observation:
        return {name: _zeros(part) for name, part in observation["entries"].items()}
    return jnp.zeros(observation["shape"], observation["dtype"])


class Described(Env):
    """Has an environment's terms, actions and observations, and no state. For all else it builds the `real` one."""

    _runtime = Runtime(kernel=False)

    def __init__(self, description: Mapping[str, Any], real: Callable[[], Env]) -> None:
        self.description, self.real = description, real
        rest = description.get("rest", RESIDUAL)
        self.reward_weights = {Rest(term) if term == rest else term: x for term, x in description["terms"].items()}
        self.max_steps, self.action_parts = description["max_steps"], description.get("actions_in_parts", [])
        self.task = description["task"]
        self.critic_only = tuple(description["critic_only"])
        self.observation_categories = description["categories"]
        self.remainder_term = description["remainder"]
        self.metric_names = tuple(description["metrics"])
        if "size" in (actions := description["actions"]):
            self.action_space = Discrete(actions["size"])
        else:
            low, high = (np.array(actions[end]).astype(np.float32) for end in ("low", "high"))
            self.action_space = Box(low, high, integer=actions.get("integer", False))

    def reset(self, key: Array) -> tuple[PyTree, Observation]:
        return (), _zeros(self.description["observation"])

    def step(self, key: Array, state: PyTree, action: Array) -> Step:
        return Step(*self.reset(key), dict.fromkeys(self.terms, 0.0), False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.real(), name)
