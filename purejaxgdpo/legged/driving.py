"""An exported policy, played in MuJoCo's C engine on the robot's full model. It needs only the two files."""

import collections
import itertools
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
from purejaxgdpo.legged.reference import Reference
from purejaxgdpo.legged.servos import Servos
from purejaxgdpo.legged.terrain import Terrain

_LONGEST_TIMESTEP = 0.002
_KEYS = {265: (1, 0, 0), 264: (-1, 0, 0), 263: (0, 0, 1), 262: (0, 0, -1), 266: (0, 1, 0), 267: (0, -1, 0)}  # GLFW's.
_STOP_KEY = 269
KEYS_HELP = "Up and Down: speed. Left and Right: turn. Page Up and Page Down: step sideways. End: stand."


class Driver:
    def __init__(
        self, policy: Path, model_file: Path | None = None, with_looks: bool = False, kind: str | None = None
    ) -> None:
        """Without a `model_file`, it is the copy in the run folder that holds the `policy`.

        It stands on one `kind` of terrain, by default the last of those that it was trained on.
        """
        try:
            self.session = onnxruntime.InferenceSession(policy, _one_thread(), ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no class.
            raise InputError(f"{policy} is no ONNX model: {error}") from error
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.controller = wanted = controller.from_metadata(metadata)
        if not (path := model_file or policy.parent / metadata.get("model_file", "")).is_file() and not model_file:
            raise InputError(f"There is no copy of the robot's model beside {policy}. Name its file with --model.")
        self.terrain = Terrain((kind or wanted.terrain[-1],), *wanted.terrain_sizes)
        clip = wanted.motion.reshape(-1, 7 + len(wanted.joint_names))
        self.reference = Reference(clip, wanted.control_period) if len(clip) else None
        with model_files.blaming(path):
            file = model_files.load(path, with_looks)
            self.model, self.pose = _with_servos(file, wanted, self.terrain)
        self.data, self.trunk, self.root = mujoco.MjData(self.model), file.trunk, poses.root_of(file)
        joints = self.model.actuator_trnid[: len(wanted.joint_names), 0]
        self.angles, self.speeds = self.model.jnt_qposadr[joints], self.model.jnt_dofadr[joints]
        self.root_speeds = slice(first := self.model.body_dofadr[file.trunk], first + 6)
        self.command = np.zeros(3)

    @property
    def rotation(self) -> np.ndarray:
        return self.data.xmat[self.trunk].reshape(3, 3)

    def play(self, random: np.random.Generator | None, heading: float = 0.0) -> Iterator[dict[str, float]]:
        """One episode of the clip or the present `command`, step by step. `random` adds training's conditions."""
        wanted, data = self.controller, self.data
        self._start(heading)
        delay = int(random.integers(wanted.action_delay[0], wanted.action_delay[-1], endpoint=True)) if random else 0
        actions = collections.deque([np.zeros(len(self.angles))] * (delay + 1), delay + 1)  # The first one is due.
        frames: collections.deque[np.ndarray] = collections.deque(maxlen=int(wanted.history_length))
        memory = {
            x.name: np.zeros((1, x.shape[1]), np.float32) for x in self.session.get_inputs() if x.name == "memory"
        }
        for step in map(np.int64, range(1, len(self.reference)) if self.reference else itertools.count(1)):
            inputs = self._inputs(actions[-1], step, random)
            frames.extend([inputs["obs"]] * (1 if frames else int(wanted.history_length)))
            inputs = {
                name: x[None].astype(np.float32) for name, x in (inputs | {"obs": np.concatenate(frames)}).items()
            }
            action, *remembered = self.session.run(None, inputs | memory)
            memory = dict(zip(memory, remembered, strict=True))
            actions.append(action[0])

            if random and random.uniform() * wanted.push_interval < 1:
                turn = random.uniform(0, 2 * np.pi)
                data.qvel[self.root_speeds][:2] += wanted.push * np.array([np.cos(turn), np.sin(turn)])
            offsets = self.reference.qpos[step, 7:] if self.reference else wanted.default_joint_pos
            data.ctrl[: len(self.angles)] = offsets + wanted.action_scale * actions[0]
            mujoco.mj_step(self.model, data, round(wanted.control_period / self.model.opt.timestep))
            mujoco.mj_kinematics(self.model, data)
            figures = self._against_the_clip(self.reference, step) if self.reference else self._against_the_command()
            figures["fell"] = bool(figures["fell"] or data.warning.number.any())
            yield figures | {"power": np.abs(data.qfrc_actuator * data.qvel).sum()}
            if figures["fell"]:
                return

    def _start(self, heading: float) -> None:
        wanted, data = self.controller, self.data
        mujoco.mj_resetData(self.model, data)
        data.qpos[:], data.ctrl[:] = self.pose, np.concatenate([wanted.default_joint_pos, wanted.held_joint_pos])
        if self.reference:
            data.qpos[self.root], data.qpos[self.angles] = np.split(self.reference.qpos[0], [7])
            data.qvel[self.root_speeds], data.qvel[self.speeds] = np.split(self.reference.qvel[0], [6])
        else:
            turn = [np.cos(heading / 2), 0, 0, np.sin(heading / 2)]
            mujoco.mju_mulQuat(data.qpos[self.root][3:], np.array(turn), wanted.default_root_pose[3:])
        mujoco.mj_forward(self.model, data)

    def _inputs(
        self, last_action: np.ndarray, step: np.int64, random: np.random.Generator | None
    ) -> dict[str, np.ndarray]:
        inputs = {"obs": self._frame(last_action)}
        if self.reference:
            inputs["reference"] = self.reference.observed(step, self.rotation)
        if len(self.controller.scan_points):
            inputs["scan"] = self.terrain.scan(self.data.xpos[self.trunk], self.rotation)
        if not random:
            return inputs
        ends = np.cumsum([len(x) for x in inputs.values()])
        noise = np.split(self.controller.observation_noise * random.normal(size=ends[-1]), ends[:-1])
        return {name: x + more for (name, x), more in zip(inputs.items(), noise, strict=True)}

    def _frame(self, last_action: np.ndarray) -> np.ndarray:
        data, turn = self.data, 2 * np.pi * self.controller.clock_frequency * self.data.time
        parts = {
            "base_ang_vel": data.qvel[self.root_speeds][3:],
            "projected_gravity": -self.rotation[2],
            "joint_pos": data.qpos[self.angles] - self.controller.default_joint_pos,
            "joint_vel": data.qvel[self.speeds],
            "actions": last_action,
            "command": self.command,
            "clock": np.array([np.sin(turn), np.cos(turn)]) * self.command.any(),
        }
        return np.concatenate([parts[name] for name in self.controller.observation_names])

    def _against_the_command(self) -> dict[str, float]:
        trunk, speeds = self.data.xpos[self.trunk], self.data.qvel[self.root_speeds]
        share = (trunk[2] - self.terrain.under(trunk)) / self.controller.default_root_pose[2]
        return {
            "tracking_error": float(np.linalg.norm((speeds[:3] @ self.rotation)[:2] - self.command[:2])),
            "turning_error": abs(speeds[5] - self.command[2]),
            "standing_error": float(np.linalg.norm(self.command[:2])),
            "fell": episodes.has_fallen(share, -self.rotation[2]),
        }

    def _against_the_clip(self, reference: Reference, step: np.int64) -> dict[str, float]:
        data, (qpos, qvel, _) = self.data, reference.at(step)
        height, standing_height = data.xpos[self.trunk, 2], self.controller.default_root_pose[2]
        return {
            "joint_error": np.sqrt(np.mean((data.qpos[self.angles] - qpos[7:]) ** 2)),
            "tracking_error": float(np.linalg.norm(data.qvel[self.root_speeds][:2] - qvel[:2])),
            "standing_error": float(np.linalg.norm(qvel[:2])),
            "fell": reference.has_fallen(step, height, -self.rotation[2], standing_height),
        }

    def measure(self, count: int, seed: int, is_clean: bool) -> dict[str, float]:
        """Means per step over whole episodes, and the share of those that ended in a fall."""
        joystick, conditions, headings = np.random.default_rng(seed).spawn(3)
        steps = []
        for heading in headings.uniform(0, 2 * np.pi * (not self.terrain.is_flat), count):
            self.command = episodes.command(joystick.uniform(size=4), self.controller.top_speed)
            episode = self.play(None if is_clean else conditions, heading)
            for figures in itertools.islice(episode, None if self.reference else int(self.controller.episode_steps)):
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


def _with_servos(
    file: model_files.ModelFile, wanted: Controller, terrain: Terrain
) -> tuple[mujoco.MjModel, np.ndarray]:
    """The file's model with the controller's servos for its own actuators, on the terrain, and its standing qpos."""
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
    terrain.add_to(spec, 0, wanted.top_speed, wanted.episode_steps * wanted.control_period)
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
