"""From an environment's name to the environment. Each library is imported only when it is asked for."""

import dataclasses
import importlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purejaxgdpo import user_code
from purejaxgdpo.core import jax_helpers
from purejaxgdpo.core.errors import InputError, match, plain
from purejaxgdpo.core.settings import is_traced
from purejaxgdpo.envs import endings, mirrors, observations, user_file
from purejaxgdpo.envs.adapters import brax_tasks, legged_adapter, menagerie, playground_adapter
from purejaxgdpo.envs.backends import kernel_use
from purejaxgdpo.envs.options import COMMON, Maker, Options, resolve
from purejaxgdpo.envs.probe import reading
from purejaxgdpo.envs.probe.terms import with_named_terms
from purejaxgdpo.envs.protocol import Env, EnvLike, check_critic_only, run_with
from purejaxgdpo.envs.sim2real import conditions, parameters
from purejaxgdpo.envs.wrappers import innermost, with_action_repeat, with_attributes, with_runtime
from purejaxgdpo.legged import is_model
from purejaxgdpo.user_code.env_names import located

SCRIPT = "script/"  # How the name begins of an environment that was given as an object.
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


def file_and_function(name: str) -> tuple[Path, str] | None:
    """The two parts of a user's environment, or None for a built-in one and for one from an installed package.

    A model file has no function.
    """
    if is_model(name):
        return Path(located(name, Path.cwd())), ""
    file, colon, function = located(name, Path.cwd()).rpartition(":")
    return (Path(file), function) if colon and Path(file).is_absolute() else None


def canonical(name: str) -> str:
    """The proper spelling of a name. A built-in one's case, hyphens and family may be left to chance."""
    if not is_built_in(name := located(name, Path.cwd())):
        return name
    family, slash, member = name.strip().rpartition("/")
    for candidate in [plain(family)] if slash else _installed():
        for known in _members(candidate) if candidate in _FAMILIES else []:
            if plain(known) == plain(member):
                return f"{candidate}/{known}"
    if slash:
        return match(name, names(), "environment")
    return match(name, [known.partition("/")[2] for known in names()], "environment")


def make(source: EnvLike, /, **options: Any) -> Env:
    """An environment from its name, from an object of any API that we take, or from a function that gives one.

    A name is `brax/NAME`, `gymnax/NAME`, `playground/NAME`, `task/NAME`, `file.py:function` or `module:function`, or
    a legged robot's MJCF or URDF file. A gymnax environment may come as `(env, params)`.

    Every environment takes `action_repeat`, `max_steps`, `terms`, `critic_only`, `endings`, `kernel`,
    `physics_precision`, `mirror` and the fields of `conditions.Conditions`. Physics takes `randomize`, and Playground's
    robots `menagerie`. Other options go to the environment itself, and its floats may be traced.
    """
    if isinstance(source, tuple) and len(source) == 2 and any(map(is_traced, jax.tree.leaves(source[1]))):
        usual = jax.tree.map(_stand_in, source[1], getattr(source[0], "default_params", None) or source[1])
        return make((source[0], usual), **options).with_params(source[1])

    with jax.core.eval_context():  # The trials need values, also where this is called inside `jit`.
        if isinstance(source, str | os.PathLike):
            name = canonical(os.fspath(source))
            maker = find(name)
        else:
            name, maker = SCRIPT + user_file.name_of(source), _finished(user_file.object_maker(source), SCRIPT)
        traced = {key: x for key, x in options.items() if is_traced(x)}
        if fixed := [key for key in traced if key not in maker.defaults and (key in COMMON or not maker.open_ended)]:
            raise InputError(f"The option {fixed[0]} can't be traced. Only the environment's own floats can.")
        usual = {key: _stand_in(x, maker.defaults.get(key)) for key, x in traced.items()}
        env = build(name, maker, options | usual)
        if not traced:
            return env
        for_any_values = parameters.traced(env, _builder(env, name, maker, options), usual)
    return for_any_values.at(traced)


def as_env(source: EnvLike) -> Env:
    """`source` itself if it is an `Env`, and otherwise what `make` gives for it."""
    return source if isinstance(source, Env) else make(source)


def _stand_in(value: Any, default: object) -> Any:
    """A value with which to try the environment, in place of a traced one."""
    if not is_traced(value):
        return value
    is_usable = isinstance(default, float | int | np.ndarray | jax.Array) and not is_traced(default)
    return np.full(value.shape, default if is_usable else 1, value.dtype)


def _builder(env: Env, name: str, maker: Maker, options: Mapping[str, Any]) -> Callable[[parameters.Values], Env]:
    """Builds `env` with other values of some options. It is read as `env` was, with no further trial."""
    read = reading.layer_of(env)
    known = {"reading": read and dataclasses.asdict(read.reading), "metrics": env.metric_names, "warp": False}
    untried = maker._replace(build=lambda given: maker.build(given._replace(kernel=False, stored=known)))
    return lambda values: build(name, untried, {**options, **values, "kernel": False}, known)


def find(name: str, open_file: Callable[[Path], user_code.Source] = user_code.original) -> Maker:
    """`open_file` may give the copy of a user's file that a run folder holds."""
    if jax.process_count() > 1:
        jax_helpers.keep_mjx_on_this_host()
    if name.startswith((SCRIPT, "__main__:")) and open_file is not user_code.original:
        raise InputError(
            f"The environment {name} was built by a script, so only that script can play it. `report`, `export` and "
            "`load_policy` need no environment. For the others, build it from a name, such as file.py:function."
        )
    if parts := file_and_function(name):
        file, function = open_file(parts[0]), parts[1]
        maker = user_file.maker(file, function) if function else legged_adapter.maker(file)
    elif ":" in name:
        maker = user_file.installed_maker(*canonical(name).split(":"))
    else:
        family, _, member = canonical(name).partition("/")
        maker = _family(family).maker(member)
    return _finished(maker, canonical(name))


def _finished(maker: Maker, name: str) -> Maker:
    """With the options that are applied alike to every environment."""

    def finished(options: Options) -> Env:
        entries = list(filter(observations.names_entries, options.critic_only or ()))
        if entries:  # These are hidden beside the environment's own keys, unless whole keys are named too.
            options = options._replace(
                critic_only=tuple(x for x in options.critic_only or () if x not in entries) or None
            )
        with menagerie.in_use(name, options) as meshes:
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


def check_randomizer(env: Env, chosen: object) -> None:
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
    real, task = options.real, legged_adapter.task_of(env)
    if task:
        real = conditions.option(
            {x: value for x, value in (task.conditions | dict(options.given)).items() if x in conditions.NAMES}
        )
    env = conditions.apply(with_action_repeat(env, options.action_repeat), real)
    if options.kernel:
        kernel_use.build(env)  # Says now if there can be none.
    if stored is not None:
        env = mirrors.mirrored(env, check=False) if stored.get("mirror") else env
    elif options.mirror or (options.mirror is None and mirrors.declaration(env)):
        env = mirrors.mirrored(env, check=not (task or is_built_in(name)))  # The tests check our own.
    run_with(env, name=name, options=typed_options)
    return env


def is_built_in(name: str) -> bool:
    return not (":" in name or name.startswith(SCRIPT) or is_model(name))
