"""The types of settings, and the check that turns a value as typed into one of them."""

import dataclasses
import functools
import re
import sys
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NotRequired, Union, get_args, get_origin, get_type_hints

import pydantic
from typing_extensions import TypedDict

from purejaxgdpo.core.errors import InputError, match

_FLOAT32_MAX = 3.4e38


@dataclasses.dataclass(frozen=True)
class Range:
    """Bounds on a number, for use in `Annotated`. Both ends are allowed unless `above` is set."""

    low: float
    high: float = _FLOAT32_MAX
    above: bool = False


Count = Annotated[int, Range(1, 1_000_000)]
EnvCount = Annotated[int, Range(1, 2**20)]
Steps = Annotated[int, Range(0, 10**13)]
StepLimit = Annotated[int, Range(1)]
Fraction = Annotated[float, Range(0, 1)]
NonNegative = Annotated[float, Range(0)]
Positive = Annotated[float, Range(0, above=True)]
Weights = Mapping[str, NonNegative]
Schedules = dict[str, tuple[float, ...]]
Precision = Literal["highest", "high", "default"]
Point = dict[str, Any]  # Settings by name, such as a point of a grid.


class Target(TypedDict):
    """A limit's verdict."""

    value: float | None
    met: bool
    at_most: NotRequired[float]
    at_least: NotRequired[float]
    greedy: NotRequired[float | None]
    left_out: NotRequired[float]
    infinite: NotRequired[float]


_type_hints = functools.cache(get_type_hints)  # A grid asks for the same ones at each of its points.
_COMPLAINTS = {  # By the type of pydantic's error.
    "bool": "must be true or false, not {value!r}",
    "string": "must be text, not {value!r}",
    "float": "must be a number, not {value!r}",
    "finite": "must be a finite number, not {value}",
    "multiple": "must be a whole number, not {value}",
    "greater": "= {value} {negative}must be {side} {low:_}",
    "less": "= {value} is past its limit: it must be at most {high:_}",
}


def coerce(kind: Any, value: Any, key: str) -> Any:
    """`value` as the type `kind`: 1e6 for an int, 1 for a float, text for either. Errors name `key`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_traced(value) and holds_floats(kind):
        return value
    value = value.tolist() if hasattr(value, "tolist") and not is_traced(value) and kind is not Any else value
    if origin in (Union, types.UnionType):
        if types.NoneType in arguments and (value is None or str(value).casefold() == "none"):
            return None
        return coerce(arguments[0], value, key)
    if origin is Annotated:
        is_bounded = isinstance(arguments[1], Range)
        return _scalar(arguments[0], value, key, arguments[1]) if is_bounded else coerce(arguments[0], value, key)
    if origin is Literal:
        choices = {str(choice): choice for choice in arguments}
        return choices[match(value, choices, f"{key} value")]
    if origin in (Mapping, dict):
        if not isinstance(value, Mapping):
            raise InputError(f"{key} must be a table of names, such as {{a = ..., b = ...}}, not {value!r}.")
        value = dict(dotted(value)) if kind == Schedules else value
        return {name: coerce(arguments[1], item, f"{key}.{name}") for name, item in value.items()}
    if origin in (tuple, list):
        if isinstance(value, str):
            value = listed(value, key, numeric=arguments[0] is not str)
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(coerce(arguments[0], item, key) for item in items)
    return _scalar(kind, value, key, Range(-_FLOAT32_MAX)) if kind in (bool, int, float, str) else value


def is_traced(value: object) -> bool:
    """Whether it is inside `jit` or `vmap`, where it has no value to check."""
    jax = sys.modules.get("jax")  # Not imported here, so that commands that don't need it start at once.
    return jax is not None and isinstance(value, jax.core.Tracer)


def dotted(table: Mapping[str, Any], prefix: str = "", separator: str = ".") -> Iterator[tuple[str, Any]]:
    """Tables inside tables as `outer.inner` keys, which is how TOML lets people write them."""
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from dotted(value, f"{prefix}{key}{separator}", separator)
        else:
            yield f"{prefix}{key}", value


def listed(text: str, key: str, numeric: bool) -> list[str]:
    """The items between commas. Numbers may also stand between spaces, and no comma may be a thousands separator."""
    if not numeric:
        return [item.strip() for item in text.split(",") if item.strip()]
    items = re.findall(r"[^,\s]+", text)
    refuse_decimal_commas(f"[{text}]", key)
    if re.search(r"(?<![.\d])\d+,0\d", text):
        raise InputError(
            f"{key} = {text} seems to have a thousands comma. Write 1000 or 1_000: a comma parts two numbers."
        )
    if re.fullmatch(r"\s*\d,\d{3}\s*", text):
        warnings.warn(f"{key} = {text} is read as two numbers. For one, write {''.join(items)}.", stacklevel=2)
    return items


def refuse_decimal_commas(text: str, where: str) -> None:
    """A list such as [0,5, 1, 2] is valid, but spaces part its numbers everywhere else."""
    for name, numbers in re.findall(r"(\S+ *= *)?(\[[-+\d\s.,_eE]*\])", re.sub(r"#.*", "", text)):
        if re.search(r"(?<![\d.,])\d+,\d+(?![\d.]|,\d)", numbers) and re.search(r",\s+[^\s\]]", numbers):
            raise InputError(
                f"{where}: {name}{' '.join(numbers.split())} seems to have decimal commas. Write 0.5, not 0,5, "
                "or put a space after every comma."
            )


def field_types(cls: Any) -> dict[str, Any]:
    hints = _type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def coerced(settings: Any) -> Any:
    """A dataclass with every field checked against its type."""
    kinds = field_types(type(settings))
    return dataclasses.replace(settings, **{name: coerce(kinds[name], getattr(settings, name), name) for name in kinds})


def holds_floats(kind: Any) -> bool:
    """Whether a setting of this type is a float, or a container of floats."""
    return kind is float or any(holds_floats(argument) for argument in get_args(kind))


@functools.cache
def _validator(kind: Any, bounds: Range) -> pydantic.TypeAdapter:
    """A whole number is read as a float first, so that it may be written 1e6."""
    if kind in (bool, str):
        return pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(coerce_numbers_to_str=True))
    limits: Any = {"gt" if bounds.above else "ge": bounds.low, "le": bounds.high, "allow_inf_nan": False}
    return pydantic.TypeAdapter(Annotated[float, pydantic.Field(**limits, multiple_of=1 if kind is int else None)])


def _scalar(kind: type, value: Any, key: str, bounds: Range) -> Any:
    is_number = kind in (int, float)
    if is_number and isinstance(value, str) and re.fullmatch(r"\s*[-+]?\d+(,\d+)+([eE][-+]?\d+)?\s*", value):
        raise InputError(f"{key} = {value} has a comma. Write decimals with a point (0.5) and thousands as 1_000.")
    if is_traced(value):
        raise InputError(f"{key} decides a shape or a branch, so it can't be traced. Only floats can.")
    try:
        return kind(_validator(kind, bounds).validate_python(None if is_number and isinstance(value, bool) else value))
    except pydantic.ValidationError as error:
        negative, side = "is negative; it " * str(value).startswith("-"), "above" if bounds.above else "at least"
        complaint = _COMPLAINTS[error.errors()[0]["type"].partition("_")[0]]
        raise InputError(
            f"{key} {complaint.format(value=value, negative=negative, side=side, **vars(bounds))}."
        ) from None
