"""A policy as ONNX: the observation in, the greedy action out, with the normaliser and the action mapping inside."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from purejaxgdpo.core import preferences
from purejaxgdpo.core.networks import layers, mirrors
from purejaxgdpo.core.spaces import Box
from purejaxgdpo.envs.adapters import foreign_spaces
from purejaxgdpo.envs.protocol import hidden_keys
from purejaxgdpo.runner.evaluation.trained import TrainedPolicy

PREFERENCE, MEMORY, NEXT_MEMORY = "preference", "memory", "next_memory"
_OPSET, _IR_VERSION = 17, 8  # Old enough for the runtimes on robots.


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add(self, operation: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        """An input is the name of a tensor, or an array."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        output = output or f"/{operation}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operation, names, [output], **attributes))
        return output

    def dense(self, x: str, layer: Mapping[str, Any]) -> str:
        return self.add("Gemm", x, *(layer[part] for part in ("kernel", "bias") if part in layer))

    def activate(self, x: str, activation: str) -> str:
        return self.add("Mul", x, self.add("Sigmoid", x)) if activation == "swish" else self.add(activation.title(), x)

    def columns(self, x: str, start: int, end: int) -> str:
        return self.add("Slice", x, *(np.array([n], np.int64) for n in (start, end, 1)))

    def _constant(self, array: Any) -> str:
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"/constant{len(self.constants)}"))
        return self.constants[-1].name


def input_shapes(policy: TrainedPolicy) -> dict[str, tuple[int, ...]]:
    shapes = policy.interface.observation_shapes
    if not isinstance(shapes, Mapping):
        return {"observation": shapes.shape}
    return {name: shapes[name].shape for name in sorted(shapes) if name not in hidden_keys(policy.interface, shapes)}


def _setting(policy: TrainedPolicy, name: str) -> Any:
    """For a policy of a user's own it is a guess, which the comparison with JAX then judges."""
    return (policy.saved.actor or vars(policy.config))[name]


def _features(graph: _Graph, name: str, categories: int | None) -> str:
    x = graph.add("Flatten", name, axis=1)
    if not categories:
        return x
    hot = graph.add("Equal", graph.add("Unsqueeze", x, np.array([2], np.int64)), np.arange(categories, dtype=float))
    return graph.add("Flatten", graph.add("Cast", hot, to=TensorProto.FLOAT), axis=1)


def memory_size(policy: TrainedPolicy) -> int:
    return sum(map(len, jax.tree.leaves(policy.memory))) if "gru" in policy.state.actor["params"] else 0


def _encoded(graph: _Graph, x: str, policy: TrainedPolicy) -> str:
    """As `layers.encode`. ONNX has the channels first."""
    weights, seen, parts, end = policy.state.actor["params"], policy.interface.actor_inputs, [], 0
    for number, image in enumerate(image for image in policy.interface.observation_images() if image.end <= seen):
        picture = graph.add("Reshape", graph.columns(x, image.start, image.end), np.array([-1, *image.shape], np.int64))
        picture = graph.add("Transpose", picture, perm=[0, 3, 1, 2])
        for depth, (window, stride) in enumerate(image.convolutions()):
            layer = weights[f"conv_{number}_{depth}"]
            kernel = np.reshape(layer["kernel"], (*window, -1, layers.CHANNELS)).transpose(3, 2, 0, 1)
            picture = graph.add("Conv", picture, kernel, layer["bias"], strides=[stride] * 2)
            picture = graph.activate(picture, _setting(policy, "activation"))
        parts += [graph.columns(x, end, image.start)] if image.start > end else []
        parts.append(graph.add("Flatten", graph.add("Transpose", picture, perm=[0, 2, 3, 1]), axis=1))
        end = image.end
    return graph.add("Concat", *parts, *([graph.columns(x, end, seen)] if seen > end else []), axis=1)


def _recalled(graph: _Graph, x: str, cell: Mapping[str, Any]) -> str:
    """One step of Flax's GRUCell, from plain operations, which every runtime has."""
    new, old = (
        {gate: graph.dense(part, cell[side + gate]) for gate in "rzn"} for side, part in (("i", x), ("h", MEMORY))
    )
    reset, keep = (graph.add("Sigmoid", graph.add("Add", new[gate], old[gate])) for gate in "rz")
    candidate = graph.add("Tanh", graph.add("Add", new["n"], graph.add("Mul", reset, old["n"])))
    return graph.add("Add", candidate, graph.add("Mul", keep, graph.add("Sub", MEMORY, candidate)), output=NEXT_MEMORY)


def _preference(graph: _Graph, x: str, policy: TrainedPolicy, as_input: bool) -> str:
    """Its features, with a row for each of `x`. An input's weights need not add up to 1."""
    shares = np.array([*policy.preference.values()], np.float32)
    if as_input:
        total = graph.add("ReduceSum", PREFERENCE, np.array([1], np.int64))
        weights = graph.add("Where", graph.add("Greater", total, 0.0), graph.add("Div", PREFERENCE, total), shares)
    else:
        weights = graph.add("MatMul", x, np.zeros((policy.interface.actor_inputs, len(shares))))  # A row for each.
        weights = graph.add("Add", weights, shares)
    features = graph.add("Sub", graph.add("Mul", weights, float(len(shares))), 1.0)
    return graph.add("Mul", features, preferences.FEATURE_GAIN)


def _nudge(graph: _Graph, seen: str, tie_break: mirrors.TieBreak) -> str:
    """As a call of the `tie_break`."""
    twins, signs = np.array(tie_break.observation.twins, np.int64), np.array(tie_break.observation.signs, float)
    gap = graph.add("Sub", seen, graph.add("Mul", graph.add("Gather", seen, twins, axis=1), signs))
    asymmetry = graph.add("ReduceMean", graph.add("Mul", gap, gap), axes=[1])
    share = graph.add("Relu", graph.add("Sub", 1.0, graph.add("Div", asymmetry, 4 * mirrors.NEARLY_SYMMETRIC)))
    return graph.add("Mul", share, np.array(tie_break.nudge))


def _action_parts(graph: _Graph, policy: TrainedPolicy) -> list[Any]:
    """As `foreign_spaces.in_parts`: an output for each array of the environment's own action."""
    boxes, is_choice, start, outputs = (
        foreign_spaces.boxes_of(policy.parts),
        not isinstance(policy.interface.action_space, Box),
        0,
        [],
    )
    flat = graph.add("Gather", foreign_spaces.combinations(boxes), "action") if is_choice else "action"
    for name, box in boxes.items():
        x = graph.add(
            "Reshape", graph.columns(flat, start, start := start + box.size), np.array([-1, *box.shape], np.int64)
        )
        x = graph.add("Min", graph.add("Max", graph.add("Round", x), box.low), box.high) if box.integer else x
        kind = TensorProto.INT64 if box.integer else TensorProto.FLOAT
        graph.add("Cast", x, to=kind, output=f"action/{name}")
        outputs.append(helper.make_tensor_value_info(f"action/{name}", kind, ["batch", *box.shape]))
    return outputs


def model(policy: TrainedPolicy, preference_input: bool) -> onnx.ModelProto:
    graph, space, inputs = _Graph(), policy.interface.action_space, input_shapes(policy)
    categories = {key or "observation": size for key, size in policy.interface.observation_categories.items()}
    x = graph.add("Concat", *(_features(graph, name, categories.get(name)) for name in inputs), axis=1)
    if (moments := policy.state.observation_stats) is not None:
        seen = slice(policy.interface.actor_inputs)
        x = graph.add("Mul", graph.add("Sub", x, moments.mean[seen]), jax.lax.rsqrt(moments.variance[seen] + 1e-8))
        x = graph.add("Clip", x, -10.0, 10.0)
    weights, normalized = policy.state.actor["params"], x
    lead = [_preference(graph, x, policy, preference_input)] if policy.preference else []
    x = graph.add("Concat", *lead, _encoded(graph, x, policy) if "conv_0_0" in weights else x, axis=1)
    if preference_input:
        inputs[PREFERENCE] = (len(policy.preference),)
    remembered = []
    if size := memory_size(policy):
        x = graph.add("Concat", x, _recalled(graph, x, weights["gru"]), axis=1)
        inputs[MEMORY] = (size,)
        remembered = [helper.make_tensor_value_info(NEXT_MEMORY, TensorProto.FLOAT, ["batch", size])]
    for index in range(len(_setting(policy, "hidden_sizes"))):
        x = graph.activate(graph.dense(x, weights[f"hidden_{index}"]), _setting(policy, "activation"))
    x = graph.dense(x, weights["output"])
    if policy.saved.tie_break:
        x = graph.add("Add", x, _nudge(graph, normalized, policy.saved.tie_break))
    if isinstance(space, Box):
        x = graph.add("Reshape", x, np.array([-1, *space.shape], np.int64))
        if _setting(policy, "squash_actions"):
            x = graph.add("Where", space.bounded, graph.add("Tanh", x), x)
        x = graph.add("Add", graph.add("Mul", x, space.radius), space.center)
        x = graph.add("Round", x) if space.integer else x
        graph.add("Min", graph.add("Max", x, space.low), space.high, output="action")
        action = helper.make_tensor_value_info("action", TensorProto.FLOAT, ["batch", *space.shape])
    else:
        graph.add("ArgMax", x, axis=1, keepdims=0, output="action")
        action = helper.make_tensor_value_info("action", TensorProto.INT64, ["batch"])
    parts = _action_parts(graph, policy) if policy.parts else []
    declared = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape]) for name, shape in inputs.items()
    ]
    whole = helper.make_graph(graph.nodes, "policy", declared, [action, *remembered, *parts], graph.constants)
    made = helper.make_model(
        whole, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION, producer_name="purejaxgdpo"
    )
    if policy.preference:
        helper.set_model_props(made, {"preference": json.dumps(policy.preference)})
    return made
