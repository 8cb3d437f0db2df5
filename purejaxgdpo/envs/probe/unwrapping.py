"""A copy of a stack of wrappers that neither resets by itself nor batches, since we do both.

There are several ways to make one. Each is a guess, which comparison.py then holds against the stack itself.
"""

import sys
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from purejaxgdpo.envs.adapters import episode_length
from purejaxgdpo.envs.probe import stand_ins
from purejaxgdpo.envs.sim2real import randomization

# The parts of a way. With none, only the libraries' own wrappers are touched, and their limit is put out of reach.
BY_NAME = "by name"  # A wrapper that is named as one of theirs is taken for it, and any wrapper may hold a limit.
OWN_LIMIT = "own limit"  # Limits stay, for a stack that reads one or acts at it.
BATCHED = "batched"  # It runs as a batch of one, for wrappers that need the batch's axis.

_LIBRARIES = ("brax.envs.wrappers.training", "mujoco_playground._src.wrapper", "gymnax.wrappers.brax")
_EPISODE, _BRIDGE = "EpisodeWrapper", "GymnaxToBraxWrapper"
_RANDOMIZING = ("DomainRandomizationVmapWrapper", "BraxDomainRandomizationVmapWrapper")
_BATCHING = ("VmapWrapper", *_RANDOMIZING)
_RESETTING = ("AutoResetWrapper", "BraxAutoResetWrapper")
_KNOWN = (_EPISODE, "EvalWrapper", *_BATCHING, *_RESETTING)
_MODELS = ("_sys_v", "_mjx_model_v")
_NEVER = 2**30


def _kind(source: Any, by_name: bool) -> str | None:
    """The class whose `step` it has. A subclass that overrides that is another kind."""
    owner = next((cls for cls in type(source).__mro__ if "step" in vars(cls)), object)
    is_taken = owner.__module__ in _LIBRARIES or (by_name and "env" in getattr(source, "__dict__", ()))
    return owner.__name__ if is_taken else None


def _inside(source: Any, outer: Collection[int] = ()) -> dict[str, Any]:
    """The environments among its attributes. A wrapper may have either method only through `__getattr__`."""

    def is_environment(value: object) -> bool:
        is_instance = not isinstance(value, type | ModuleType) and id(value) not in (*outer, id(source))
        return is_instance and all(callable(getattr(value, name, None)) for name in ("reset", "step"))

    return {name: x for name, x in getattr(source, "__dict__", {}).items() if is_environment(x)}


def _copied(source: Any, copy_inner: Callable[..., Any], outer: tuple[int, ...], changes: Mapping[str, Any]) -> Any:
    inner = {name: copy_inner(x, (*outer, id(source))) for name, x in _inside(source, outer).items()}
    changes = {name: x for name, x in inner.items() if x is not vars(source)[name]} | dict(changes)
    return _with(source, type(source), changes) if changes else source


def _with(source: Any, cls: type, changes: Mapping[str, Any]) -> Any:
    copy: Any = object.__new__(cls)
    vars(copy).update(vars(source), **changes)
    return copy


def _limit_name(wrapper: Any, by_name: bool) -> str | None:
    could_hold_one = _kind(wrapper, False) == _EPISODE or (by_name and _inside(wrapper))
    return episode_length.name_among(vars(wrapper)) if could_hold_one else None


class Unwrapped:
    def __init__(
        self,
        source: Any,
        way: Collection[str] = (),
        max_steps: int | None = None,
        repeats: bool = True,
        five_values: bool = False,
    ) -> None:
        """`max_steps` goes over the wrappers' limits, and without `repeats` they hold no action."""
        self.way, self.max_steps, self.repeats, self.five_values = way, max_steps, repeats, five_values
        self.declared: int | None = None  # The wrappers' limit, in steps of `source`.
        self.repeat: int | None = None  # For how many steps they hold an action.
        self.repeat_outside: int | None = None  # That of wrappers which are gone with gymnax's bridge to Brax.
        self.randomizer: randomization.Randomizer | None = None
        self.was_batched = self.has_own_wrapper = self.has_guess = False
        self.public = self._without_bridge(source)  # As the user wrote it.
        self.source = self._copy(self.public, ())
        if BATCHED in way:
            self.source = stand_ins.BatchOfOne(self.source)

    def _without_bridge(self, source: Any) -> Any:
        layers = [source]
        while _kind(layers[-1], False) in _KNOWN:
            layers.append(layers[-1].env)
        if _kind(layers[-1], False) != _BRIDGE:
            return source
        for layer in (layer for layer in layers if _kind(layer, False) == _EPISODE):
            self.declared, self.repeat_outside = layer.episode_length, layer.action_repeat
        return layers[-1].env

    def _copy(self, source: Any, outer: tuple[int, ...]) -> Any:
        by_name = BY_NAME in self.way
        if (kind := _kind(source, by_name)) in _KNOWN and kind != _EPISODE:
            self.has_guess |= kind != _kind(source, False)
            return self._stand_in(source, kind, outer)
        is_wrapper, is_under_own = bool(_inside(source, outer)), self.has_own_wrapper
        self.has_own_wrapper |= is_wrapper and _kind(source, False) != _EPISODE
        repeat, changes = self._episode_changes(source)
        copy = self._without_reset(_copied(source, self._copy, outer, changes))
        if repeat > 1 and "env" in vars(copy) and (by_name or not is_under_own):
            return _with(copy, type(copy), {"env": stand_ins.Tally(copy.env)})
        may_be_repeated = by_name and is_under_own and not is_wrapper and (self.repeat or 1) == 1
        return stand_ins.Tally(copy) if may_be_repeated and hasattr(source, "action_size") else copy

    def _stand_in(self, wrapper: Any, kind: str, outer: tuple[int, ...]) -> Any:
        inner = wrapper.env
        self.was_batched |= kind in _BATCHING
        if kind in _RANDOMIZING:
            models = next(vars(wrapper)[name] for name in _MODELS if name in vars(wrapper)), wrapper._in_axes
            self.randomizer = randomization.of_models(lambda model, key: models)
            inner = inner.unwrapped if BY_NAME in self.way else inner  # It passes over all wrappers inside it.
        inner = self._copy(inner, outer)
        if kind in _BATCHING and BATCHED in self.way:
            return stand_ins.Mapped(inner)
        return stand_ins.NoReset(inner) if kind in _RESETTING else inner

    def _episode_changes(self, wrapper: Any) -> tuple[int, dict[str, int]]:
        """For how many steps it will hold an action, and its new attributes."""
        if not (name := _limit_name(wrapper, BY_NAME in self.way)):
            return 1, {}
        changes, repeat = {}, 1
        if "action_repeat" in vars(wrapper):
            changes["action_repeat"] = repeat = wrapper.action_repeat if self.repeats else 1
            self.repeat = (self.repeat or 1) * repeat
        own = int(vars(wrapper)[name])
        self.declared = min(self.declared or _NEVER, -(-own // repeat))
        return repeat, changes | {name: (self.max_steps or own) if OWN_LIMIT in self.way else _NEVER}

    def _without_reset(self, source: Any) -> Any:
        base, cls = sys.modules.get("gymnax.environments.environment"), type(source)
        if base is None or not issubclass(cls, base.Environment):
            return source
        from purejaxgdpo.envs.adapters.gymnax_adapter import WithoutReset

        # It comes just before gymnax's base class, so that `super().step` finds it too.
        attributes = {"__module__": cls.__module__, "five_values": self.five_values}
        return _with(source, type(cls.__name__, (cls, WithoutReset), attributes), {})


def resized(source: Any, way: Collection[str], max_steps: int, rows: int, outer: tuple[int, ...] = ()) -> Any:
    """The user's own stack with all of its code, but with short episodes, and for a batch of `rows` usual models."""
    changes: dict[str, Any] = {name: max_steps for name in [_limit_name(source, BY_NAME in way)] if name}
    if (kind := _kind(source, BY_NAME in way)) in _BATCHING:
        changes |= {"batch_size": None} if "batch_size" in vars(source) else {}
    for name in (name for name in _MODELS if kind in _RANDOMIZING and name in vars(source)):
        arrays, layout = jax.tree.flatten(randomization.model_of(source.env))
        axes = jax.tree.structure(vars(source)[name]).flatten_up_to(source._in_axes)  # type: ignore[attr-defined]
        stacked = (x if axis is None else jnp.stack([x] * rows, axis) for x, axis in zip(arrays, axes, strict=True))
        changes[name] = jax.tree.unflatten(layout, stacked)
    return _copied(source, lambda inner, outer: resized(inner, way, max_steps, rows, outer), outer, changes)


def described(source: Any) -> str:
    """The libraries' wrappers at the top of a stack, with their plain settings."""
    if _kind(source, False) not in _KNOWN:
        return ""
    settings = {name: x for name, x in vars(source).items() if isinstance(x, int | str)}
    return f"{type(source).__name__}{settings} {described(source.env)}"
