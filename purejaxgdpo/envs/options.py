"""An environment's options: from what was typed to checked values, once. The adapters only read the result."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from purejaxgdpo.core.errors import match_keys, plain
from purejaxgdpo.core.settings import Count, Precision, coerce, dotted, is_traced
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.envs.sim2real import conditions, randomization

DEFAULT_LIMIT = 1000  # For a source that declares none.


class Options(NamedTuple):
    own: Mapping[str, Any] = {}  # The environment's own. The rest are ours to apply, whatever the environment.
    action_repeat: int | None = None
    max_steps: int | None = None
    randomize: randomization.Ranges | bool | None = None
    kernel: bool | None = None
    terms: Mapping[str, float | None] | None = None  # Logged names, each with its factor if the user gave one.
    critic_only: tuple[str, ...] | None = None
    endings: str | None = None  # See `Env.endings`.
    physics_precision: Precision | None = None  # Of its matrix products. None: as `matmul_precision`.
    mirror: bool | None = None  # None: where the environment declares one.
    menagerie: str | None = None
    real: conditions.Conditions = conditions.Conditions()  # Several options, under their own names.
    given: Mapping[str, Any] = {}  # No option: those of ours that were typed, as they were.
    stored: Mapping[str, Any] | None = None  # No option: the entry in run.json of a run that is being rebuilt.

    @property
    def as_is(self) -> bool:
        """A stored run may have been trained with no one-hot entries, and without its source's repeats or models."""
        return self.stored is not None and self.stored.get("as_is", False)


COMMON = (*Options._fields[1:-3], *conditions.NAMES)
_YIELDING = (*conditions.NAMES, "mirror", "menagerie", "endings")  # An environment that has such an option keeps it.


class Maker(NamedTuple):
    """How to build one environment."""

    defaults: Mapping[str, Any]  # Its own options.
    build: Callable[[Options], Env]
    claims_common: bool = False  # A user's function that has an argument such as `max_steps` applies it itself.
    open_ended: bool = False  # It takes any other option too.
    reads: Callable[[str, Mapping[str, Any]], bool] = lambda name, own: False  # Such an option, beside its own.
    overrides: Mapping[str, Any] = {}  # Options that go over a stored run's, to try it in other conditions.

    def is_exact(self, name: str) -> bool:
        """Whether this is an option's own spelling, and not another one's in other letters."""
        known = [*self.defaults, *COMMON]
        return name in known or (self.open_ended and plain(name.partition(".")[0]) not in map(plain, known))


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def resolve(typed: Mapping[str, Any], maker: Maker) -> Options:
    """Each option under its proper name, converted to the type of its default.

    A function that takes **options gets a condition, such as a delay, only if it reads it. Otherwise we apply it.
    """
    doubtful = (set(_YIELDING) - set(maker.defaults)) & {plain(key.partition(".")[0]) for key in typed}
    if not (maker.open_ended and doubtful):
        return _resolved(typed, maker, ())
    own = _resolved({key: x for key, x in typed.items() if plain(key.partition(".")[0]) not in doubtful}, maker, ()).own
    return _resolved(typed, maker, [name for name in doubtful if maker.reads(name, own)])


def _resolved(typed: Mapping[str, Any], maker: Maker, passed_on: Collection[str]) -> Options:
    ours = set(COMMON) - set(maker.defaults if maker.claims_common else ())
    ours -= {name for name in _YIELDING if name in maker.defaults or name in passed_on}
    own = {key: value for key, value in typed.items() if plain(key.partition(".")[0]) not in ours}
    common: dict[str, Any] = {}
    for key, value in dotted({key: value for key, value in typed.items() if key not in own}):
        name, dot, entry = key.partition(".")
        entries = common[plain(name)] if isinstance(common.get(plain(name)), Mapping) else {}
        common[plain(name)] = {**entries, entry: value} if dot else value
    given = dict(common)
    real = conditions.option({name: common.pop(name) for name in conditions.NAMES if name in common})
    randomize = randomization.option(common.pop("randomize", {}))
    terms = _terms(common.pop("terms")) if "terms" in common else None
    hidden = _names(common.pop("critic_only"), "critic_only") if "critic_only" in common else None
    common |= {name: os.fspath(x) for name, x in common.items() if isinstance(x, os.PathLike)}
    kinds: Any = {"kernel": bool, "physics_precision": Precision, "mirror": bool, "menagerie": str, "endings": str}
    chosen = {name: coerce(kind | None, common.pop(name, None), f"env_options.{name}") for name, kind in kinds.items()}
    counts = {name: coerce(Count, value, f"env_options.{name}") for name, value in common.items()}

    if any("." in name for name in maker.defaults):
        own = dict(dotted(own))
    names = dict.fromkeys([*maker.defaults, *COMMON, *filter(maker.is_exact, own)])
    own = match_keys(own, names, "environment option")
    own = {name: _like(maker.defaults.get(name), value, f"env_options.{name}") for name, value in own.items()}
    chosen |= {"randomize": randomize or None, "terms": terms, "critic_only": hidden}
    return Options(own, **counts, **chosen, real=real, given=given)


def _names(value: object, option: str) -> tuple[str, ...]:
    if value is None or str(value).casefold() in ("none", "false", "{}"):
        return ()
    return coerce(tuple[str, ...], value, f"env_options.{option}")


def _terms(value: object) -> dict[str, float | None]:
    if isinstance(value, Mapping):
        return coerce(Mapping[str, float], value, "env_options.terms")
    return dict.fromkeys(_names(value, "terms"))


def _like(default: object, value: object, key: str) -> Any:
    if is_traced(value):
        return value
    if type(default) is int:  # A default of 1 often stands for 1.0.
        number = coerce(float, value, key)
        return int(number) if number.is_integer() else number
    return coerce(type(default), value, key) if type(default) in (bool, float) else value
