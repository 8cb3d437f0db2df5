"""The function that builds a user's own environment, from `file.py:function` or `package.module:function`."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from purejaxgdpo import user_code
from purejaxgdpo.core.errors import match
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

    def build(options: Options) -> Env:
        with building():
            source = factory(**aliases.with_texts(options.own, file.project.relocate))
            return adoption.adopt(source, options, file.path.name, vars(module).get("domain_randomize"))

    def reads(name: str, own: Mapping[str, Any]) -> bool:
        """Whether the building, a reset or a step uses it. Any use of the value that it gets here is an error."""
        try:
            build(Options({**own, name: _Unusable()}, kernel=False, stored=adoption.UNREAD))
        except Exception as error:
            return f"unexpected keyword argument '{name}'" not in str(error)
        return False

    with building():
        module = (load or file.module)()
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        factory: Any = (
            vars(module).get(function) or vars(module)[match(function, own, f"function in {file.path.name}:")]
        )
        open_ended = bool(inspect.getfullargspec(factory).varkw)
        return Maker(defaults_of(factory), build, claims_common=True, open_ended=open_ended, reads=reads)


def installed_maker(module: str, function: str) -> Maker:
    """An installed package is imported as usual, and no run keeps a copy of it."""
    named = Source(Path(module), user_code.Project(Path(sys.prefix)))
    return maker(named, function, lambda: importlib.import_module(module))
