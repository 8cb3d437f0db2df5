"""mjbatch, in its own venv: MuJoCo's C engine on all cores. It computes no reward and no observation."""

import json
import subprocess
import sys
from pathlib import Path

import mjbatch
import mujoco
import numpy as np
import work

job, our_python = work.received(), sys.argv[2]
command = [our_python, Path(__file__).with_name("physics.py"), sys.argv[1], "describe"]
robot = json.loads(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1])
model = mujoco.MjModel.from_xml_string(robot["xml"])
batch, standing = mjbatch.Batch(model, num_sims=job.num_envs), model.key_ctrl[0]
controls = batch.bind("ctrl")
actions = np.random.default_rng(0).uniform(-1, 1, (job.rollout_steps, job.num_envs, model.nu))


def roll_out() -> None:
    batch.reset(keyframe=0)
    for action in actions:
        controls[:] = standing + robot["action_scale"] * action
        batch.step(nstep=robot["substeps"])


work.report(steps_per_second=job.rollout_steps * job.num_envs / work.seconds(roll_out))
