"""The joystick task under our protocol. It declares its terms, its mirror and its conditions, so needs no trial."""

import math
import sys
from typing import TYPE_CHECKING

import numpy as np

from purejaxgdpo.envs.options import Maker, Options, defaults_of
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.envs.sim2real import randomization
from purejaxgdpo.envs.sim2real.conditions import Conditioned, Conditions
from purejaxgdpo.envs.wrappers import innermost, repeats, with_runtime
from purejaxgdpo.legged.controller import Controller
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


def controller_of(env: Env) -> Controller | None:
    """None unless it is the joystick task, with the observation that a controller can make."""
    if not (task := task_of(env)):
        return None
    from purejaxgdpo.envs.tasks.joystick import NOISE, REACH

    robot, conditions = task.robot, env.conditions if isinstance(env, Conditioned) else Conditions()
    if env.actor_inputs != conditions.history * len(task.conditions["observation_noise"]):
        return None
    gains = {f"joint_{name}": x for name, x in robot.servos._asdict().items() if name != "joints"}
    gains |= {f"held_joint_{name}": x for name, x in robot.held._asdict().items() if name != "joints"}
    return Controller(
        joint_names=robot.names(robot.servos.joints),
        default_joint_pos=robot.pose[7:],
        action_scale=np.full(task.action_size, REACH),
        control_period=task.dt * math.prod(repeats(env)),
        held_joint_names=robot.names(robot.held.joints),
        held_joint_pos=robot.full_pose[robot.file.model.jnt_qposadr[robot.held.joints]],
        **gains,
        observation_names=list(NOISE),
        history_length=conditions.history,
        history_order="oldest_first",
        command_names=["twist"],
        top_speed=robot.top_speed,
        clock_frequency=robot.gait.frequency,
        default_root_pose=robot.pose[:7],
        observation_noise=np.array(conditions.observation_noise),
        action_delay=np.array(conditions.action_delay),
        push=conditions.push,
        push_interval=conditions.push_interval / math.prod(repeats(env)),
        episode_steps=env.max_steps,
    )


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
