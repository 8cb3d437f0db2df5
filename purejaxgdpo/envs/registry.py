"""From an environment's name to the environment. Each library is imported only when it is asked for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purejaxgdpo.core.errors import InputError, match, plain
from purejaxgdpo.envs import brax_tasks, tasks, user_file
from purejaxgdpo.envs import options as env_options
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.envs.wrappers import ActionRepeat, Wrapper

_FAMILIES = ("brax", "task", "gymnax")


def names(*families: str) -> list[str]:
    """The names of all built-in environments, or of some families' ("brax", "gymnax", "task")."""
    return [f"{family}/{name}" for family in families or _FAMILIES for name in _members(family)]


def _members(family: str) -> list[str]:
    if family == "gymnax":
        from purejaxgdpo.envs import gymnax_adapter

        return gymnax_adapter.names()
    return list(brax_tasks.TERMS if family == "brax" else tasks.NAMES)


def terms(name: str) -> tuple[str, ...]:
    """A built-in environment's terms, without loading its physics."""
    family, _, member = name.partition("/")
    if family == "gymnax":
        from purejaxgdpo.envs import gymnax_adapter

        return gymnax_adapter.terms(member)
    return tuple(brax_tasks.TERMS[member]) if family == "brax" else tasks.terms(member)


def file_and_function(name: str) -> tuple[Path, str] | None:
    """The two parts of `file.py:function`, or None for a built-in name."""
    if name.endswith(".py"):
        raise InputError(f"Name the function that builds the environment too, as in {name}:make.")
    file, colon, function = name.rpartition(":")
    return (Path(file).expanduser(), function.strip()) if colon else None


def canonical(name: str) -> str:
    """The proper spelling of a built-in name. Its case, its hyphens and its family may be left to chance."""
    family, slash, member = name.strip().rpartition("/")
    for candidate in [plain(family)] if slash else _FAMILIES:
        for known in _members(candidate) if candidate in _FAMILIES else []:
            if plain(known) == plain(member):
                return f"{candidate}/{known}"
    if slash:
        return match(name, names(), "environment")
    return match(name, [known.partition("/")[2] for known in names()], "environment")


def make(name: str, /, **options: Any) -> Env:
    """Build `brax/NAME`, `gymnax/NAME`, `task/NAME` or `file.py:function`.

    Every environment takes `action_repeat` and `max_steps`. Other options go to the environment itself.
    """
    return build(name, options)


def build(name: str, options: Mapping[str, Any], stored_copy: Path | None = None) -> Env:
    """`make`, where a user's file may be replaced by the copy that a run folder holds."""
    if parts := file_and_function(name):
        env, common = user_file.make(stored_copy or parts[0], parts[1], options, home=parts[0])
    else:
        common = env_options.common({key: value for key, value in options.items() if plain(key) in env_options.COMMON})
        own = {key: value for key, value in options.items() if plain(key) not in common}
        try:
            env = _built_in(canonical(name), own, common.get("max_steps"))
        except InputError:
            raise
        except (TypeError, ValueError, NotImplementedError, AssertionError) as error:
            if not own:
                raise
            raise InputError(f"{name} refuses the options {own}: {error}") from error
    if common.get("max_steps", env.max_steps) != env.max_steps:
        env = Wrapper(env)
        env.max_steps = common["max_steps"]
    return ActionRepeat(env, common["action_repeat"]) if common.get("action_repeat", 1) > 1 else env


def _built_in(name: str, options: Mapping[str, Any], max_steps: int | None) -> Env:
    family, _, member = name.partition("/")
    if family == "brax":
        from purejaxgdpo.envs import brax_adapter

        return brax_adapter.make(member, options, max_steps)
    if family == "gymnax":
        from purejaxgdpo.envs import gymnax_adapter

        return gymnax_adapter.make(member, options, max_steps)
    return tasks.make(member, options, max_steps)
