"""An exported policy, played in MuJoCo's C engine on the robot's full model. It needs only the two files."""

import collections
import math
import time
from collections.abc import Iterator
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime

from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.legged import anatomy, controller, episodes, model_files, poses, servos, shapes
from purejaxgdpo.legged.controller import Controller
from purejaxgdpo.legged.servos import Servos

_LONGEST_TIMESTEP = 0.002
_KEYS = {265: (1, 0, 0), 264: (-1, 0, 0), 263: (0, 0, 1), 262: (0, 0, -1), 266: (0, 1, 0), 267: (0, -1, 0)}  # GLFW's.
_STOP_KEY = 269
KEYS_HELP = "Up and Down: speed. Left and Right: turn. Page Up and Page Down: step sideways. End: stand."


class Driver:
    def __init__(self, policy: Path, model_file: Path | None = None, with_looks: bool = False) -> None:
        """Without a `model_file`, it is the copy in the run folder that holds the `policy`."""
        try:
            self.session = onnxruntime.InferenceSession(policy, _one_thread(), ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no class.
            raise InputError(f"{policy} is no ONNX model: {error}") from error
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.controller = controller.from_metadata(metadata)
        if not (path := model_file or policy.parent / metadata.get("model_file", "")).is_file() and not model_file:
            raise InputError(f"There is no copy of the robot's model beside {policy}. Name its file with --model.")
        with model_files.blaming(path):
            file = model_files.load(path, with_looks)
            self.model, self.pose = _with_servos(file, self.controller)
        self.data, self.trunk = mujoco.MjData(self.model), file.trunk
        joints = self.model.actuator_trnid[: len(self.controller.joint_names), 0]
        self.angles, self.speeds = self.model.jnt_qposadr[joints], self.model.jnt_dofadr[joints]
        self.root_speeds = slice(first := self.model.body_dofadr[file.trunk], first + 6)
        self.command = np.zeros(3)

    def play(self, random: np.random.Generator | None) -> Iterator[dict[str, float]]:
        """One episode under the present `command`, step by step. With `random`, it has training's conditions."""
        wanted, data = self.controller, self.data
        mujoco.mj_resetData(self.model, data)
        data.qpos[:], data.ctrl[:] = self.pose, np.concatenate([wanted.default_joint_pos, wanted.held_joint_pos])
        mujoco.mj_forward(self.model, data)
        delay = int(random.integers(wanted.action_delay[0], wanted.action_delay[-1], endpoint=True)) if random else 0
        actions = collections.deque([np.zeros(len(self.angles))] * (delay + 1), delay + 1)  # The first one is due.
        frames: collections.deque[np.ndarray] = collections.deque(maxlen=int(wanted.history_length))
        memory = {
            x.name: np.zeros((1, x.shape[1]), np.float32) for x in self.session.get_inputs() if x.name == "memory"
        }
        while True:
            frame = self._frame(actions[-1])
            frames.append(frame + wanted.observation_noise * random.normal(size=len(frame)) if random else frame)
            frames.extend([frames[0]] * (int(wanted.history_length) - len(frames)))
            action, *remembered = self.session.run(
                None, {"obs": np.concatenate(frames, dtype=np.float32)[None], **memory}
            )
            memory = dict(zip(memory, remembered, strict=True))
            actions.append(action[0])

            if random and random.uniform() * wanted.push_interval < 1:
                turn = random.uniform(0, 2 * np.pi)
                data.qvel[self.root_speeds][:2] += wanted.push * np.array([np.cos(turn), np.sin(turn)])
            data.ctrl[: len(self.angles)] = wanted.default_joint_pos + wanted.action_scale * actions[0]
            mujoco.mj_step(self.model, data, round(wanted.control_period / self.model.opt.timestep))
            mujoco.mj_kinematics(self.model, data)
            yield (figures := self._figures())
            if figures["fell"]:
                return

    def _frame(self, last_action: np.ndarray) -> np.ndarray:
        data, turn = self.data, 2 * np.pi * self.controller.clock_frequency * self.data.time
        parts = {
            "base_ang_vel": data.qvel[self.root_speeds][3:],
            "projected_gravity": -data.xmat[self.trunk, 6:],
            "joint_pos": data.qpos[self.angles] - self.controller.default_joint_pos,
            "joint_vel": data.qvel[self.speeds],
            "actions": last_action,
            "command": self.command,
            "clock": np.array([np.sin(turn), np.cos(turn)]) * self.command.any(),
        }
        return np.concatenate([parts[name] for name in self.controller.observation_names])

    def _figures(self) -> dict[str, float]:
        data, speeds = self.data, self.data.qvel[self.root_speeds]
        velocity = speeds[:3] @ data.xmat[self.trunk].reshape(3, 3)
        share = data.xpos[self.trunk, 2] / self.controller.default_root_pose[2]
        return {
            "tracking_error": float(np.linalg.norm(velocity[:2] - self.command[:2])),
            "turning_error": abs(speeds[5] - self.command[2]),
            "power": np.abs(data.qfrc_actuator * data.qvel).sum(),
            "standing_error": float(np.linalg.norm(self.command[:2])),
            "fell": episodes.has_fallen(share, -data.xmat[self.trunk, 6:]) or data.warning.number.any(),
        }

    def measure(self, count: int, seed: int, is_clean: bool) -> dict[str, float]:
        """Means per step over whole episodes of random commands, and the share of those that ended in a fall."""
        joystick, conditions = np.random.default_rng(seed).spawn(2)
        steps = []
        for _ in range(count):
            self.command = episodes.command(joystick.uniform(size=4), self.controller.top_speed)
            episode = self.play(None if is_clean else conditions)
            for _, figures in zip(range(int(self.controller.episode_steps)), episode, strict=False):
                steps.append(figures)
                if joystick.uniform() < episodes.CHANGE_CHANCE:
                    self.command = episodes.command(joystick.uniform(size=4), self.controller.top_speed)
        means = {name: float(np.mean([step[name] for step in steps])) for name in steps[0]}
        falls = round(means.pop("fell") * len(steps))
        return means | {"fall_rate": falls / count, "episodes": count}

    def press(self, key: int) -> None:
        top = episodes.top_command(self.controller.top_speed)
        changed = np.clip(self.command + top * _KEYS.get(key, 0) / 4, -top, top)
        self.command = np.zeros(3) if key == _STOP_KEY else changed.round(4)

    def show(self) -> None:
        """In MuJoCo's viewer and in real time, until that is closed. A robot that falls starts again."""
        from mujoco import viewer

        with viewer.launch_passive(self.model, self.data, key_callback=self.press) as window:
            window.cam.type, window.cam.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, self.trunk
            window.cam.distance = 6 * self.controller.default_root_pose[2]
            while window.is_running():
                began = time.monotonic()
                for _ in self.play(None):
                    window.sync()
                    time.sleep(max(0.0, began + self.data.time - time.monotonic()))
                    if not window.is_running():
                        break


def _one_thread() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return options


def _with_servos(file: model_files.ModelFile, wanted: Controller) -> tuple[mujoco.MjModel, np.ndarray]:
    """The file's model with the controller's servos for its own actuators, and its standing qpos."""
    spec, model = file.spec, file.model
    known = [anatomy.joint_name(model, joint) for joint in range(model.njnt)]
    joints = [known.index(match(name, known, "joint")) for name in (*wanted.joint_names, *wanted.held_joint_names)]
    gains = (
        np.concatenate([getattr(wanted, f"{x}joint_{name}") for x in ("", "held_")]) for name in Servos._fields[1:]
    )
    motors = Servos(joints, *gains)
    pose = model.qpos0.copy()
    pose[poses.root_of(file)] = wanted.default_root_pose
    pose[model.jnt_qposadr[joints]] = np.concatenate([wanted.default_joint_pos, wanted.held_joint_pos])

    _part_overlapping_links(file, pose)
    by_number = {joint.id: joint for joint in spec.joints}
    for unused in [*spec.sensors, *spec.keys, *spec.actuators]:
        spec.delete(unused)
    for place, joint in enumerate(joints):
        by_number[joint].name = known[joint]
        servos.add(spec, by_number[joint], motors, place)
    substeps = math.ceil(wanted.control_period / min(model.opt.timestep, _LONGEST_TIMESTEP) - 1e-6)
    spec.option.timestep, spec.option.integrator = (
        wanted.control_period / substeps,
        mujoco.mjtIntegrator.mjINT_IMPLICITFAST,
    )
    return spec.compile(), pose


def _part_overlapping_links(file: model_files.ModelFile, pose: np.ndarray) -> None:
    """Links whose shapes overlap even while it stands, as neighbours' hulls do, don't collide on the real robot."""
    model, data = file.model, shapes.posed(file.model, pose)
    mujoco.mj_collision(model, data)
    bodies = {body.id: body for body in file.spec.bodies}
    for pair in {tuple(sorted(pair)) for pair in model.geom_bodyid[data.contact.geom].tolist()}:
        if all(model.body_rootid[body] == file.trunk for body in pair):
            for body in pair:
                bodies[body].name = anatomy.body_name(model, body)
            file.spec.add_exclude(bodyname1=bodies[pair[0]].name, bodyname2=bodies[pair[1]].name)
