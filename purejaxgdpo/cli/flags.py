"""A command's flags, as people spell them. tyro tells their words apart, and `coerce` reads those as it does a file."""

import contextlib
import dataclasses
import json
import os
import re
import tomllib
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Union, get_args, get_origin

import tyro

from purejaxgdpo.core.errors import InputError, match, plain
from purejaxgdpo.core.settings import coerce, field_types, listed, refuse_decimal_commas
from purejaxgdpo.runner.storage.folder import is_url

Words = Annotated[list[str], tyro.conf.arg(metavar="X [X ...]")]  # Left as they were typed.
Pairs = Annotated[dict[str, float] | None, tyro.conf.arg(metavar="NAME=X [...]")]
Options = Annotated[
    dict[str, Any] | None,
    tyro.conf.arg(metavar="NAME=X [...]", help="Options over the run's own, as in action_delay=2."),
]
Checkpoint = Annotated[
    str, tyro.conf.arg(metavar="last|best|STEPS", help="Which policy: the last, the best, or an earlier one.")
]
_TRUTHS = ("true", "false", "yes", "no", "on", "off", "1", "0")


def parse(command: type, words: Sequence[str], prog: str, more: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The values that were given, for the fields of `command` and for `more` of these types."""
    kinds = {**more, **field_types(command)}
    required = [field.name for field in dataclasses.fields(command) if field.default is dataclasses.MISSING]
    options = {f"--{name.replace('_', '-')}": name for name in kinds if name != next(iter(required), None)}
    typed = list(_respelt(words, options, kinds))
    fields: list[Any] = [(name, kinds[name]) for name in required]
    fields += [(name, *_raw(kinds[name])) for name in kinds if name not in required]
    raw = vars(tyro.cli(dataclasses.make_dataclass("Flags", fields), args=typed, prog=prog))
    given = {name: _value(flag, kinds[name], raw[name]) for flag, name in options.items() if flag in typed}
    return {name: _local(x) for name, x in ({name: raw[name] for name in required} | given).items()}


def _bare(kind: Any) -> Any:
    return _bare(get_args(kind)[0]) if get_origin(kind) in (Annotated, Union, types.UnionType) else kind


def _raw(kind: Any) -> tuple[Any, Any]:
    """A type and a default: one word, or the words of each time that the flag is given."""
    is_many = get_origin(_bare(kind)) in (Mapping, dict, tuple, list)
    return (tyro.conf.UseAppendAction[tuple[list[str], ...]], ()) if is_many else (str, "")


def _respelt(words: Sequence[str], options: Mapping[str, str], kinds: Mapping[str, Any]) -> Iterator[str]:
    """Each flag under its own name, a switch with its truth value, and `--table.entry` as `--table .entry`."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if not word.startswith("--"):
            yield word
            continue
        name, equals, value = word.partition("=")
        name, dot, entry = name.partition(".")
        is_negated = plain(name).startswith("__no_") and plain(name) not in map(plain, options)
        yield (flag := match("--" + name[5:] if is_negated else name, options, "option"))
        kind = _bare(kinds[options[flag]])
        if dot and get_origin(kind) not in (Mapping, dict):
            raise InputError(f"{word}: {options[flag]} is no table, so it has no entry {entry!r}.")
        if is_negated and kind is not bool:
            raise InputError(f"{flag} is no switch, so there is no {name}.")
        yield from [dot + entry] * bool(dot) + [value] * bool(equals)
        if kind is bool and not equals and (is_negated or following.casefold() not in _TRUTHS):
            yield str(not is_negated)


def _value(flag: str, kind: Any, raw: Any) -> Any:
    bare = _bare(kind)
    if isinstance(raw, tuple) and not all(raw):
        raise InputError(f"{flag} needs a value.")
    if get_origin(bare) in (Mapping, dict):
        pairs = [pair for words in raw for pair in entries(flag, get_args(bare)[1], words).items()]
        return coerce(kind, dict(pairs), flag)
    if bare in (Path, tuple[Path, ...]):
        return Path(raw) if bare is Path else tuple(Path(word) for words in raw for word in words)
    if bare == list[str]:
        return raw[-1]
    return coerce(kind, _read(flag, bare, raw[-1] if isinstance(raw, tuple) else [raw]), plain(flag[2:]))


def _read(flag: str, kind: Any, words: Sequence[str]) -> Any:
    text = " ".join(words)
    if text.startswith(("[", "{")) and kind is not str:
        return _literal(flag, text)
    if get_origin(kind) in (tuple, list) and get_args(kind)[0] is str:
        return listed(",".join(words).strip("()"), flag, numeric=False)
    if get_origin(kind) in (tuple, list):
        items = listed(text.strip("()"), flag, numeric=True)
        if len(words) > 1 and any(re.fullmatch(r"\d+,\d+", word) for word in words):
            raise InputError(f"{flag} {text} seems to have decimal commas. Write 0.5, not 0,5.")
        return items
    if len(words) != 1:
        raise InputError(f"{flag} takes one value, not {text!r}.")
    if kind is Any:  # An environment's option: a number or a truth value if it reads as one.
        with contextlib.suppress(InputError):
            return _literal(flag, text.casefold() if text in ("True", "False") else text)
    return text


def entries(flag: str, kind: Any, words: Sequence[str]) -> dict[str, Any]:
    """From `a=1 b=2`, `a=1,b=2`, `a 1 b 2`, `{a = 1, b = 2}` or `.a 1`."""
    if words[0].startswith("{"):
        return _literal(flag, " ".join(words))
    if words[0].startswith(".") and "=" not in words[0]:
        return {words[0][1:]: _read(flag + words[0], kind, words[1:])}
    if all("=" in word for word in words):
        # A comma parts two pairs only after a whole one, since a name may hold commas too.
        parts = [x for word in words for x in re.findall(r"(.+?=.*?)(?:,(?=[^,=]+=)|,?$)", word)]
        is_number = _bare(kind) in (int, float)  # Then any other = is a part of the name.
        words = [side for part in parts for side in (part.rsplit if is_number else part.split)("=", 1)]
    elif len(words) % 2 or any("=" in word for word in words):
        raise InputError(f"{flag} takes NAME=VALUE pairs, with commas inside a list: a=x,y b=z.")
    if len(set(names := words[::2])) < len(names):
        raise InputError(f"{flag} gives {max(names, key=names.count)!r} twice.")
    return {name: _read(f"{flag}.{name}", kind, [x]) for name, x in zip(names, words[1::2], strict=True)}


def _literal(flag: str, text: str) -> Any:
    refuse_decimal_commas(text, flag)
    with contextlib.suppress(ValueError):
        return tomllib.loads(f"value = {text}")["value"]
    with contextlib.suppress(ValueError):
        return json.loads(text)
    raise InputError(f"{flag}: {text} is neither a TOML nor a JSON value.")


def _local(value: Any) -> Any:
    """A path on this machine. A shell leaves the ~ of --out=~/x as it is."""
    if isinstance(value, tuple):
        return tuple(map(_local, value))
    if not isinstance(value, Path):
        return value
    if is_url(value) and not value.exists():
        raise InputError(
            f"{value.as_posix().replace(':/', '://', 1)} is a bucket or a URL, and only a local path will do: a run "
            "folder needs locks, appends and atomic renames. Use a disk, and copy the folder to or from the bucket."
        )
    return Path(os.path.expanduser(value))  # noqa: PTH111 - It never raises.
