"""Writing a policy as ONNX, once ONNX Runtime has given the same actions as JAX."""

from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime

from purejaxgdpo.analysis.export import onnx_graph
from purejaxgdpo.analysis.export.onnx_graph import MEMORY, PREFERENCE
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.legged.controller import text
from purejaxgdpo.runner.evaluation.trained import TrainedPolicy

_UNKNOWN = "export knows the built-in actor, and this algorithm file acts differently"
_STEPS, _EPISODES = 16, 16


def _difference(policy: TrainedPolicy, model: onnx.ModelProto, preference_input: bool) -> float:
    """Over short episodes of observations that are spread like those of training. Each side keeps its own memory."""
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    noise = np.random.default_rng(0).normal(size=(_STEPS, _EPISODES, policy.interface.observation_size))
    moments, feed, memory, differences = policy.state.observation_stats, {}, None, []
    lopsided = {name: float(rank) for rank, name in enumerate(policy.preference, 1)} if preference_input else None
    if lopsided:
        feed[PREFERENCE] = np.tile(np.array([*lopsided.values()], np.float32), (_EPISODES, 1))
    if size := onnx_graph.memory_size(policy):
        feed[MEMORY] = np.zeros((_EPISODES, size), np.float32)
    unflatten = jax.jit(jax.vmap(policy.interface.unflatten))
    for flat in noise if moments is None else np.asarray(moments.mean) + np.sqrt(np.asarray(moments.variance)) * noise:
        observations = unflatten(flat.astype(np.float32))
        parts = observations if isinstance(observations, Mapping) else {"observation": observations}
        feed |= {name: np.asarray(parts[name], np.float32) for name in onnx_graph.input_shapes(policy)}
        theirs, *remembered = session.run(None, feed)
        feed |= {MEMORY: remembered[0]} if MEMORY in feed else {}
        ours, memory = policy.step(observations, memory, preference=lopsided)
        differences.append(np.abs(theirs - np.asarray(ours)).max())
    return float(np.max(differences))


def _example(policy: TrainedPolicy) -> dict[str, str]:
    """An observation and its action at an episode's start, for a controller to test itself with."""
    flat = np.random.default_rng(0).normal(0, 0.1, policy.interface.observation_size).astype(np.float32)
    observation = policy.interface.unflatten(jax.numpy.asarray(flat))
    names = {name: "observation" if name == "obs" else name for name in onnx_graph.input_shapes(policy)}
    inputs = {f"test_{title}": text(observation[name].tolist()) for name, title in names.items()}
    return inputs | {"test_action": text(policy.step(observation)[0].tolist())}


def write(
    policy: TrainedPolicy, path: Path, preference_input: bool = False, controller: Mapping[str, str] = {}
) -> float:
    """Write the file only if it acts as the policy does. Gives the largest difference found."""
    if preference_input and not policy.preference:
        raise InputError("--preference-input needs a policy that takes a preference. Train gdpo-front for one.")
    try:
        added = [PREFERENCE] * preference_input + [MEMORY] * bool(onnx_graph.memory_size(policy))
        if taken := [name for name in added if name in onnx_graph.input_shapes(policy)]:
            raise InputError(f"A part of the observation is called {taken[0]!r}, as another input is. Rename it.")
        model = onnx_graph.model(policy, preference_input)
        onnx.checker.check_model(model, full_check=True)
    except (AttributeError, LookupError, TypeError, onnx.shape_inference.InferenceError) as error:
        raise InputError(f"{_UNKNOWN} ({error!r}). Use purejaxgdpo.load_policy.") from error
    difference = _difference(policy, model, preference_input)
    if not difference <= 1e-4 * np.max(getattr(policy.interface.action_space, "radius", 1)):
        raise InputError(f"{_UNKNOWN}: its actions differ by {difference:.2g}. Use purejaxgdpo.load_policy.")
    for key, value in ({**controller, **_example(policy)} if controller else {}).items():
        model.metadata_props.add(key=key, value=value)
    onnx.save(model, path)
    return difference
