"""How a program's runs act, as plain data in run.json, so that using a policy needs no algorithm file.

The built-in actor is described by its settings. Any other policy is stored as its traced program, by `jax.export`.
"""

import base64
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export

from purejaxgdpo.core import networks, policies
from purejaxgdpo.core.contract import Policy, PyTree, RunConfig
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.networks.mirrors import Mirror, TieBreak
from purejaxgdpo.envs import Env
from purejaxgdpo.runner.storage import flat_state
from purejaxgdpo.runner.storage.flat_state import Arrays
from purejaxgdpo.runner.storage.schema import Actor, PolicyEntry

MakePolicy = Callable[..., Policy]  # From a config, a run's arrays and, for a front, a preference.


class SavedPolicy:
    def __init__(self, entry: PolicyEntry, env: Env, objectives: int) -> None:
        self.entry, self.env, self.objectives = entry, env, objectives
        self.actor: Any = entry.get("actor")

    @functools.cached_property
    def network(self) -> networks.Actor:
        actor, env, lead = self.actor, self.env, self.objectives
        stem = networks.stem(env, actor["encoder"], actor["memory"], actor["memory_size"], lead)._replace(symmetry=None)
        layers = tuple(actor["hidden_sizes"]), actor["activation"], 1.0, stem
        return networks.Actor(env.action_space, lead + env.actor_inputs, *layers, actor["state_dependent_std"], lead)

    @functools.cached_property
    def tie_break(self) -> TieBreak | None:
        stored = self.actor and self.actor.get("tie_break")
        if not stored:
            return None
        twins, signs = (tuple(stored["observation"][part]) for part in ("twins", "signs"))
        return TieBreak(Mirror(twins, signs), tuple(stored["nudge"]))

    def is_readable(self) -> bool:
        """JAX reads an exported program only for a limited time."""
        try:
            return bool(self.actor or self._exported.mlir_module())
        except Exception:  # Its errors for that have no class of their own.
            return False

    def select(self, arrays: Arrays) -> Arrays:
        """Those that it reads."""
        if self.actor:
            return {name: x for name, x in arrays.items() if name.startswith(("actor/", "observation_stats/"))}
        return {name: arrays[name] for name in self.entry["arrays"]}

    def floats(self, config: Any) -> list[np.float32]:
        """The settings that it may read, and that differ between a program's runs."""
        paths = self.entry.get("floats", ())
        settings = self.entry.get("newer_settings", {}) | vars(config)  # A fork's Config may have inherited some since.
        return [np.float32(functools.reduce(lambda x, key: x[key], path, settings)) for path in paths]

    def __call__(self, arrays: Arrays, floats: Any, preference: Any) -> Policy:
        if not self.actor:
            return _exported_policy(self._exported, (arrays, floats, preference))
        state, squash = flat_state.nested(arrays), self.actor["squash_actions"]
        policy: Any = policies.actor_policy(self.network, state.actor, state.observation_stats, squash, preference)
        return policy._replace(act=policy.act._replace(tie_break=self.tie_break))

    @functools.cached_property
    def _exported(self) -> export.Exported:
        return export.deserialize(bytearray(base64.b64decode(self.entry["exported"])))


def describe(make: MakePolicy, config: RunConfig, env: Env, shapes: Arrays, objectives: int) -> PolicyEntry:
    """The entry in run.json. `shapes` are those of one run's arrays."""
    preference = [jax.ShapeDtypeStruct((objectives,), jnp.float32)] if objectives else []
    found: list[PolicyEntry | None] = []
    memory = jax.eval_shape(functools.partial(_look, make, config, env, found), shapes, *preference)
    if found[0]:
        return found[0]

    leaves, layout = jax.tree.flatten_with_path(config)

    def act_on_rows(own: Any, rows: Any) -> Any:
        arrays, floats, shares = own
        policy = make(jax.tree.unflatten(layout, floats), arrays, *[shares] * bool(objectives))

        def act(memory: list[Array], observation: Array, key: Array) -> Any:
            memory = jax.tree.unflatten(jax.tree.structure(policy.memory), memory)
            choices = (policy.act(memory, observation, x) for x in (None, jax.random.wrap_key_data(key)))
            return [(jax.tree.leaves(after), action) for after, action in choices]

        return jax.tree.leaves(policy.memory), jax.vmap(act)(*rows)

    (count,), like = export.symbolic_shape("rows"), jax.ShapeDtypeStruct
    own = shapes, [like((), jnp.float32)] * len(leaves), preference[0] if objectives else None
    row = memory, like((env.observation_size,), jnp.float32), jax.eval_shape(jax.random.PRNGKey, 0)
    rows = jax.tree.map(lambda x: like((count, *x.shape), x.dtype), row)
    frames = jax.config.values["jax_traceback_in_locations_limit"]
    try:
        jax.config.update("jax_traceback_in_locations_limit", 0)  # Or the program holds this machine's paths.
        exported = export.export(jax.jit(act_on_rows), platforms=("cpu", "cuda", "tpu"))(own, rows)
    except NotImplementedError as error:
        raise InputError(f"The policy can't be saved, so it must be plain JAX with no callback: {error}") from error
    finally:
        jax.config.update("jax_traceback_in_locations_limit", frames)
    paths = [[getattr(key, key.__match_args__[0]) for key in path] for path, _ in leaves]
    return {"exported": base64.b64encode(exported.serialize()).decode(), "arrays": list(shapes), "floats": paths}


def _look(
    make: MakePolicy, config: Any, env: Env, found: list[PolicyEntry | None], arrays: Arrays, *preference: Array
) -> Any:
    """Note the built-in actor's entry if that gives the very same policy, and else None. Gives the first memory."""
    act, memory = make(config, arrays, *preference)
    entry: PolicyEntry | None = None
    if isinstance(act, policies.Act) and type(act.network) is networks.Actor and not isinstance(memory, Array):
        network = act.network
        actor = Actor(
            encoder="conv" if network.stem.images else "none",
            memory="gru" if network.stem.memory_size else "none",
            memory_size=network.stem.memory_size,
            hidden_sizes=list(network.hidden_sizes),
            activation=network.activation,
            state_dependent_std=network.state_dependent_std,
            squash_actions=act.squash,
            tie_break=dataclasses.asdict(act.tie_break) if act.tie_break else None,
        )
        entry = {"actor": actor}
        saved = SavedPolicy(entry, env, sum(map(len, preference)))
        ours: Any = saved(saved.select(arrays), (), preference[0] if preference else None).act
        same_arrays = jax.tree.map(id, tuple(ours[1:-1])) == jax.tree.map(id, tuple(act[1:-1]))
        plain = network.clone(initial_std=1.0, stem=network.stem._replace(symmetry=None))  # A mirror is in the weights.
        entry = entry if same_arrays and ours.network == plain else None
    found.append(entry)
    return jax.tree.leaves(memory)


def _exported_policy(exported: export.Exported, own: Any) -> Policy:
    """An exported program has no rule for `vmap`. So episodes go in as its rows, and runs one after the other."""
    on_rows = jax.custom_batching.sequential_vmap(exported.call)

    @jax.custom_batching.custom_vmap
    def on_one(own: Any, row: Any) -> Any:
        return jax.tree.map(lambda x: x[0], on_rows(own, jax.tree.map(lambda x: x[None], row))[1])

    @on_one.def_vmap
    def on_many(size: int, batched: Any, *arguments: PyTree) -> Any:
        own, rows = jax.tree.map(
            lambda x, is_batched: x if is_batched else jnp.broadcast_to(x, (size, *x.shape)), arguments, tuple(batched)
        )
        by_run = any(jax.tree.leaves(batched[0]))
        result = jax.lax.map(lambda x: on_one(*x), (own, rows)) if by_run else on_rows(arguments[0], rows)[1]
        return result, jax.tree.map(lambda _: True, result)

    def act(memory: PyTree, observation: Array, key: Array | None) -> tuple[Any, Array]:
        bits = jax.random.PRNGKey(0) if key is None else jax.random.key_data(key)
        return on_one(own, (memory, observation, bits))[key is not None]

    ((_, rows), _) = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    return Policy(act, on_rows(own, jax.tree.map(lambda x: jnp.zeros((1, *x.shape[1:]), x.dtype), rows))[0])
