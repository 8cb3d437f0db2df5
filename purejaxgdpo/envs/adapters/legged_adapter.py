"""The tasks for a robot's model file, under our protocol. They declare all that a trial would have to find."""

import contextlib
import math
import sys
from typing import TYPE_CHECKING

import numpy as np

from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs.options import Maker, Options, defaults_of
from purejaxgdpo.envs.protocol import Env, hidden_keys, run_with
from purejaxgdpo.envs.sim2real import randomization
from purejaxgdpo.envs.sim2real.conditions import Conditioned, Conditions
from purejaxgdpo.envs.wrappers import innermost, repeats, with_runtime
from purejaxgdpo.legged.controller import Controller
from purejaxgdpo.user_code import Source, aliases

if TYPE_CHECKING:
    from purejaxgdpo.envs.tasks.legged import Legged


def is_legged(source: object) -> bool:
    """Without importing MJX for other environments."""
    module = sys.modules.get("purejaxgdpo.envs.tasks.legged")
    return module is not None and isinstance(source, module.Legged)


def task_of(env: Env) -> "Legged | None":
    source = getattr(innermost(env), "source", None)
    return source if is_legged(source) else None


def adapted(source: "Legged", options: Options) -> Env:
    from purejaxgdpo.envs.adapters.brax_adapter import BraxEnv

    usual = source.conditions.get("randomize")
    ranges = options.randomize if "randomize" in options.given and options.randomize is not True else usual
    source = randomization.with_attributes(source, {"episode_length": options.max_steps or source.episode_length})
    env = BraxEnv(source, source.episode_length, None, randomization.randomizer(ranges))
    env.reward_weights, env.critic_only = dict.fromkeys(source.terms, 1.0), source.critic_only
    env.task, env.endings, env.metric_units = source.task, source.endings, source.metric_units
    run_with(env, latest_only=("reference", "scan"))
    return with_runtime(env, kernel=options.kernel)


def controller_of(env: Env) -> Controller | None:
    """None unless it is such a task, with an observation that a controller can make."""
    if not (task := task_of(env)) or set(hidden_keys(env, env.observation_shapes)) != set(task.critic_only):
        return None
    from purejaxgdpo.legged.terrain import SCAN

    robot, conditions = task.robot, env.conditions if isinstance(env, Conditioned) else Conditions()
    gains = {f"joint_{name}": x for name, x in robot.servos._asdict().items() if name != "joints"}
    gains |= {f"held_joint_{name}": x for name, x in robot.held._asdict().items() if name != "joints"}
    terrain, reference = robot.terrain, getattr(task, "reference", None)
    sees_scan = not terrain.is_flat and "scan" not in task.critic_only
    return Controller(
        joint_names=robot.names(robot.servos.joints),
        default_joint_pos=robot.pose[7:],
        action_scale=np.full(task.action_size, task.reach),
        control_period=task.dt * math.prod(repeats(env)),
        held_joint_names=robot.names(robot.held.joints),
        held_joint_pos=robot.full_pose[robot.file.model.jnt_qposadr[robot.held.joints]],
        **gains,
        observation_names=list(task.observation_names),
        history_length=conditions.history,
        history_order="oldest_first",
        command_names=["motion" if reference else "twist"],
        top_speed=robot.top_speed,
        clock_frequency=robot.gait.frequency,
        default_root_pose=robot.pose[:7],
        observation_noise=np.array(conditions.observation_noise),
        action_delay=np.array(conditions.action_delay),
        push=conditions.push,
        push_interval=conditions.push_interval / math.prod(repeats(env)),
        episode_steps=env.max_steps,
        terrain=terrain.kinds,
        terrain_sizes=np.array([terrain.step, terrain.bump, terrain.tread]),
        scan_points=terrain.tread * SCAN.ravel() if sees_scan else np.zeros(0),
        motion=reference.qpos.ravel() if reference else np.zeros(0),
    )


def maker(file: Source) -> Maker:
    """For a model file. Options go to `Imitation` if they name a motion, and otherwise to `Joystick`."""
    from purejaxgdpo.envs.adapters import brax_adapter  # noqa: F401 - It imports MJX without its chatter.
    from purejaxgdpo.envs.tasks.imitation import Imitation
    from purejaxgdpo.envs.tasks.joystick import Joystick

    defaults = {**defaults_of(Imitation), **defaults_of(Joystick), "motion": None}
    defaults = {name: x for name, x in defaults.items() if name not in ("file", "terms", "task")}

    def build(options: Options) -> Env:
        own = {name: x for name, x in options.own.items() if repr(x) != repr(defaults[name])}
        task = Imitation if "motion" in own else Joystick
        unused = [name for name in own if name not in defaults_of(task)]
        if task is Imitation and (options.action_repeat or 1) > 1:
            unused.append("action_repeat")
        if unused:
            raise InputError(f"The option {unused[0]} {'does not go with' if task is Imitation else 'needs'} a motion.")
        moved = contextlib.chdir(file.working_folder) if file.working_folder else contextlib.nullcontext()
        with moved, file.project.reads.watching_mujoco(), file.project.reads.watching():
            source = task(file.path, **aliases.with_texts(own, file.project.relocate))
        return adapted(source, options)

    return Maker(defaults, build)
