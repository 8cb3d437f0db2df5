"""The joystick task under our protocol. It declares its terms, its mirror and its conditions, so needs no trial."""

import sys
from typing import TYPE_CHECKING

from purejaxgdpo.envs.options import Maker, Options, defaults_of
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.envs.sim2real import randomization
from purejaxgdpo.envs.wrappers import innermost, with_runtime
from purejaxgdpo.user_code import Source

if TYPE_CHECKING:
    from purejaxgdpo.envs.tasks.joystick import Joystick


def is_joystick(source: object) -> bool:
    """Without importing MJX for other environments."""
    module = sys.modules.get("purejaxgdpo.envs.tasks.joystick")
    return module is not None and isinstance(source, module.Joystick)


def task_of(env: Env) -> "Joystick | None":
    source = getattr(innermost(env), "source", None)
    return source if is_joystick(source) else None


def adapted(source: "Joystick", options: Options) -> Env:
    from purejaxgdpo.envs.adapters.brax_adapter import BraxEnv

    usual = source.conditions.get("randomize")
    ranges = options.randomize if "randomize" in options.given and options.randomize is not True else usual
    env = BraxEnv(source, options.max_steps or source.episode_length, None, randomization.randomizer(ranges))
    env.reward_weights = dict.fromkeys(source.terms, 1.0)
    env.task, env.endings, env.metric_units = source.task, source.endings, source.metric_units
    return with_runtime(env, kernel=options.kernel)


def maker(file: Source) -> Maker:
    """For a model file. Options go to `robot.read`."""
    from purejaxgdpo.envs.adapters import brax_adapter  # noqa: F401 - It imports MJX without its chatter.
    from purejaxgdpo.envs.tasks.joystick import Joystick
    from purejaxgdpo.legged import robot

    def build(options: Options) -> Env:
        with file.project.reads.watching_mujoco(), file.project.reads.watching():
            source = Joystick(file.path, **options.own)
        return adapted(source, options)

    return Maker({name: x for name, x in defaults_of(robot.read).items() if name != "path"}, build)
