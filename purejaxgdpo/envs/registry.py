"""From an environment's name to the environment. Each library is imported only when it is asked for."""

import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from purejaxgdpo import user_code
from purejaxgdpo.core import jax_helpers
from purejaxgdpo.core.errors import InputError, match, plain
from purejaxgdpo.envs import endings, mirrors, observations, user_file
from purejaxgdpo.envs.adapters import brax_tasks, menagerie, playground_adapter
from purejaxgdpo.envs.backends import kernel_use
from purejaxgdpo.envs.options import Maker, Options, resolve
from purejaxgdpo.envs.probe.terms import with_named_terms
from purejaxgdpo.envs.protocol import Env, check_critic_only
from purejaxgdpo.envs.sim2real import conditions
from purejaxgdpo.envs.wrappers import innermost, with_action_repeat, with_attributes, with_runtime

_FAMILIES = ("brax", "task", "gymnax", "playground")


def _family(family: str) -> Any:
    module = "tasks" if family == "task" else f"adapters.{family}_adapter"
    return importlib.import_module(f"purejaxgdpo.envs.{module}")


def _installed() -> list[str]:
    return [family for family in _FAMILIES if family != "playground" or playground_adapter.is_installed()]


def names(*families: str) -> list[str]:
    """The names of all built-in environments, or of some families: brax, task, gymnax, playground."""
    return [f"{family}/{name}" for family in families or _installed() for name in _members(family)]


def _members(family: str) -> list[str]:
    return list(brax_tasks.TERMS) if family == "brax" else _family(family).names()


def terms(name: str) -> tuple[str, ...]:
    """A built-in environment's terms, as far as they are known without loading its physics."""
    family, _, member = name.partition("/")
    return tuple(brax_tasks.TERMS[member]) if family == "brax" else _family(family).terms(member)


def located(name: str, base: Path) -> str:
    """`file.py:function` or `package.module:function` with the file's whole path. An installed one keeps its name."""
    if name.endswith(".py"):
        raise InputError(f"Name the function that builds the environment too, as in {name}:make.")
    place, colon, function = (part.strip() for part in name.rpartition(":"))
    if not colon:
        return name
    file = base / Path(place).expanduser()
    if not place.endswith(".py") and not file.is_file() and all(map(str.isidentifier, place.split("."))):
        return f"{user_code.module_file(place, base) or place}:{function}"
    return f"{file.resolve()}:{function}"


def file_and_function(name: str) -> tuple[Path, str] | None:
    """The two parts of a user's environment, or None for a built-in one and for one from an installed package."""
    file, colon, function = located(name, Path.cwd()).rpartition(":")
    return (Path(file), function) if colon and Path(file).is_absolute() else None


def canonical(name: str) -> str:
    """The proper spelling of a name. A built-in one's case, hyphens and family may be left to chance."""
    if ":" in (name := located(name, Path.cwd())):
        return name
    family, slash, member = name.strip().rpartition("/")
    for candidate in [plain(family)] if slash else _installed():
        for known in _members(candidate) if candidate in _FAMILIES else []:
            if plain(known) == plain(member):
                return f"{candidate}/{known}"
    if slash:
        return match(name, names(), "environment")
    return match(name, [known.partition("/")[2] for known in names()], "environment")


def make(name: str, /, **options: Any) -> Env:
    """Build `brax/NAME`, `gymnax/NAME`, `playground/NAME`, `task/NAME`, `file.py:function` or `module:function`.

    Every environment takes `action_repeat`, `max_steps`, `terms`, `critic_only`, `endings`, `kernel`,
    `physics_precision`, `mirror` and the fields of `conditions.Conditions`. Physics takes `randomize`, and Playground's
    robots `menagerie`. Other options go to the environment itself.
    """
    return build(name, find(name), options)


def find(name: str, open_file: Callable[[Path], user_code.Source] = user_code.original) -> Maker:
    """`open_file` may give the copy of a user's file that a run folder holds."""
    if jax.process_count() > 1:
        jax_helpers.keep_mjx_on_this_host()
    if parts := file_and_function(name):
        maker = user_file.maker(open_file(parts[0]), parts[1])
    elif ":" in name:
        maker = user_file.installed_maker(*canonical(name).split(":"))
    else:
        family, _, member = canonical(name).partition("/")
        maker = _family(family).maker(member)

    def finished(options: Options) -> Env:
        entries = list(filter(observations.names_entries, options.critic_only or ()))
        if entries:  # These are hidden beside the environment's own keys, unless whole keys are named too.
            options = options._replace(
                critic_only=tuple(x for x in options.critic_only or () if x not in entries) or None
            )
        with menagerie.in_use(canonical(name), options) as meshes:
            env = with_named_terms(maker.build(options), options)
        env = with_attributes(env, critic_only=options.critic_only, endings=options.endings)
        if options.endings:
            endings.label(env)  # It checks the name.
        if options.critic_only:
            check_critic_only(env)
        if not options.stored:
            check_randomizer(env, options.randomize)
        env = observations.Hiding(env, entries) if entries else env
        ours = {"mirror": options.mirror, "menagerie": meshes and str(meshes)}
        return with_runtime(env, kernel=options.kernel, precision=options.physics_precision, **ours)

    return maker._replace(build=finished)


def check_randomizer(env: Env, chosen: Any) -> None:
    if chosen and hasattr(core := innermost(env), "check_randomizer"):
        core.check_randomizer(each=isinstance(chosen, Mapping))


def build(name: str, maker: Maker, typed_options: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> Env:
    """`stored` is the entry in run.json of a run that is being rebuilt."""
    options = resolve(typed_options, maker)
    try:
        env = maker.build(options)
    except InputError:
        raise
    except (TypeError, ValueError, NotImplementedError, AssertionError) as error:
        if not options.own:
            raise
        raise InputError(f"{name} refuses the options {options.own}: {error}") from error
    if options.randomize and not getattr(innermost(env), "randomizer", None):
        raise InputError(f"randomize is for Brax and Playground environments, and {name} is neither.")
    env = conditions.apply(with_action_repeat(env, options.action_repeat), options.real)
    if options.kernel:
        kernel_use.build(env)  # Says now if there can be none.
    if stored is not None:
        return mirrors.mirrored(env, check=False) if stored.get("mirror") else env
    if options.mirror or (options.mirror is None and mirrors.declaration(env)):
        return mirrors.mirrored(env, check=":" in name)  # The tests check the built-in ones.
    return env
