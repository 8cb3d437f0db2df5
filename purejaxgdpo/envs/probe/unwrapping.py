"""A copy of a stack of wrappers that neither resets by itself nor batches, since we do both.

Only the libraries' own code for that is taken out. Every other wrapper and override stays where it is.
"""

import sys
from types import ModuleType
from typing import Any

from purejaxgdpo.envs.sim2real import randomization

_BRAX, _PLAYGROUND = "brax.envs.wrappers.training", "mujoco_playground._src.wrapper"
_EPISODE = f"{_BRAX}.EpisodeWrapper"
_RANDOMIZING = (f"{_BRAX}.DomainRandomizationVmapWrapper", f"{_PLAYGROUND}.BraxDomainRandomizationVmapWrapper")
_BATCHING = (f"{_BRAX}.VmapWrapper", *_RANDOMIZING)
_RESETTING = (f"{_BRAX}.AutoResetWrapper", f"{_BRAX}.EvalWrapper", f"{_PLAYGROUND}.BraxAutoResetWrapper")
_BRIDGE = "gymnax.wrappers.brax.GymnaxToBraxWrapper"
_NEVER = 2**30


def _kind(source: Any) -> str:
    """Whose `step` it has. A subclass that overrides it is another kind."""
    owner = next((cls for cls in type(source).__mro__ if "step" in vars(cls)), object)
    return f"{owner.__module__}.{owner.__qualname__}"


def _is_environment(value: Any) -> bool:
    """A wrapper may have either method only through `__getattr__`."""
    is_instance = not isinstance(value, type | ModuleType)
    return is_instance and all(callable(getattr(value, name, None)) for name in ("reset", "step"))


class Unwrapped:
    def __init__(self, source: Any, five_values: bool = False) -> None:
        self.five_values = five_values
        self.limit: int | None = None  # In steps of `source`.
        self.repeat: int | None = None
        self.randomizer: randomization.Randomizer | None = None
        self.was_batched = False
        while _kind(source) in (_EPISODE, _BRIDGE, *_BATCHING, *_RESETTING):
            if _kind(source) == _EPISODE:
                self.limit, self.repeat = source.episode_length, source.action_repeat
            self._note_models(source)
            source = source.env
        self.public = source  # What is left of the user's own, as the user wrote it.
        self.source = self._copy(source, ())

    def _note_models(self, wrapper: Any) -> None:
        if _kind(wrapper) in _RANDOMIZING:
            models = vars(wrapper).get("_sys_v", vars(wrapper).get("_mjx_model_v")), wrapper._in_axes
            self.randomizer = randomization.of_models(lambda model, key: models)

    def _copy(self, source: Any, outer: tuple[int, ...]) -> Any:
        if _kind(source) in (*_BATCHING, *_RESETTING):
            self.was_batched |= _kind(source) in _BATCHING
            self._note_models(source)
            return self._copy(source.env, outer)
        attributes, outer = getattr(source, "__dict__", {}), (*outer, id(source))
        inner = {name: x for name, x in attributes.items() if _is_environment(x) and id(x) not in outer}
        changes = {name: new for name, x in inner.items() if (new := self._copy(x, outer)) is not x}
        if _kind(source) == _EPISODE:  # We end the episode, so that no wrapper above it resets.
            self.limit = self.limit or -(-source.episode_length // source.action_repeat)
            self.repeat, changes["episode_length"] = self.repeat or 1, _NEVER
        cls = self._without_reset(type(source))
        if not changes and cls is type(source):
            return source
        copy: Any = object.__new__(cls)
        vars(copy).update(attributes, **changes)
        return copy

    def _without_reset(self, cls: type) -> type:
        base = sys.modules.get("gymnax.environments.environment")
        if base is None or not issubclass(cls, base.Environment):
            return cls
        from purejaxgdpo.envs.adapters.gymnax_adapter import WithoutReset

        # It comes just before gymnax's base class, so that `super().step` finds it too.
        return type(cls.__name__, (cls, WithoutReset), {"__module__": cls.__module__, "five_values": self.five_values})
