"""How a user's own environment is built: from `file.py:function`, `package.module:function` or a Python object."""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from purejaxgdpo import user_code
from purejaxgdpo.core.errors import match
from purejaxgdpo.envs import wrappers
from purejaxgdpo.envs.options import Maker, Options, defaults_of
from purejaxgdpo.envs.probe import adoption
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.user_code import Source, aliases


class _Unusable:
    def _refuse(self, *_: Any) -> Any:
        raise TypeError("The option is used.")

    __bool__ = __eq__ = __hash__ = _refuse  # Any other use fails by itself.


def maker(file: Source, function: str, load: Callable[[], ModuleType] | None = None) -> Maker:
    @contextlib.contextmanager
    def building() -> Iterator[None]:
        quiet = contextlib.redirect_stdout(sys.stderr)  # Keeps what the file prints out of machine-readable output.
        with quiet, file.project.reads.watching_mujoco(), file.running(f"building the environment with {function}()"):
            yield

    with building():
        module = (load or file.module)()
        factory = _function_in(module, function, file.path.name)
        plain = function_maker(factory, file.path.name, vars(module).get("domain_randomize"))

    def build(options: Options) -> Env:
        with building():
            return plain.build(options._replace(own=aliases.with_texts(options.own, file.project.relocate)))

    return plain._replace(build=build, reads=functools.partial(_reads, build))


def installed_maker(module: str, function: str) -> Maker:
    """An installed package, or the running script, is imported as usual, and no run keeps a copy of it."""
    named = Source(Path(module), user_code.Project(Path(sys.prefix)))
    return maker(named, function, lambda: importlib.import_module(module))


def object_maker(source: object) -> Maker:
    """For an environment, a gymnax pair of one and its parameters, or a function or a class that gives either."""
    if isinstance(source, type) or (callable(source) and not hasattr(source, "step")):
        own_randomizer = getattr(source, "__globals__", {}).get("domain_randomize")
        return function_maker(source, getattr(source, "__name__", "The function"), own_randomizer)
    # A copy, since options are noted on it.
    return function_maker(lambda: wrappers.copied(source) if isinstance(source, Env) else source, name_of(source), None)


def name_of(source: object) -> str:
    return type(source[0] if isinstance(source, tuple) and source else source).__name__


def function_maker(factory: Callable[..., object], label: str, own_randomizer: Callable[..., Any] | None) -> Maker:
    def build(options: Options) -> Env:
        return adoption.adopt(factory(**options.own), options, label, own_randomizer)

    open_ended = any(x.kind is x.VAR_KEYWORD for x in inspect.signature(factory).parameters.values())
    reads = functools.partial(_reads, build)
    return Maker(defaults_of(factory), build, claims_common=True, open_ended=open_ended, reads=reads)


def _function_in(module: ModuleType, function: str, file: str) -> Callable[..., object]:
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    return vars(module).get(function) or vars(module)[match(function, own, f"function in {file}:")]


def _reads(build: Callable[[Options], Env], name: str, own: Mapping[str, Any]) -> bool:
    """Whether the building, a reset or a step uses an option. Any use of the value that it gets here is an error."""
    try:
        build(Options({**own, name: _Unusable()}, kernel=False, stored=adoption.UNREAD))
    except Exception as error:
        return f"unexpected keyword argument '{name}'" not in str(error)
    return False
