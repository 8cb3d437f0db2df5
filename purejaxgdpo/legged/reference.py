"""The motion that a policy follows, in training and in driving alike. A frame's number may be NumPy's or JAX's."""

from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from purejaxgdpo.legged import episodes

OFF_IN_HEIGHT = 0.3  # A share of the standing height.


class Reference:
    """Its arrays have a row for each action. `qpos` has the trunk and then the driven joints, and `qvel` follows."""

    def __init__(self, qpos: np.ndarray, period: float) -> None:
        turns = Rotation.from_quat(qpos[:, 3:7], scalar_first=True)
        velocity, joint_speeds = (np.gradient(x, period, axis=0) for x in (qpos[:, :3], qpos[:, 7:]))
        spin = (turns[:-1].inv() * turns[1:]).as_rotvec() / period
        spin = np.vstack([spin, spin[-1]])
        self.qpos, self.rotations = qpos.astype(np.float32), turns.as_matrix().astype(np.float32)
        self.qvel = np.hstack([velocity, spin, joint_speeds], dtype=np.float32)

    def __len__(self) -> int:
        return len(self.qpos)

    def at(self, frame: Any) -> tuple[Any, Any, Any]:
        """Its qpos, its qvel and its trunk's rotation matrix. After its end, they are the last."""
        xp = frame.__array_namespace__()
        row = xp.minimum(frame, len(self) - 1)
        return xp.asarray(self.qpos)[row], xp.asarray(self.qvel)[row], xp.asarray(self.rotations)[row]

    def observed(self, frame: Any, rotation: Any) -> Any:
        """What the actor is told of a frame, where its own trunk has this `rotation`."""
        qpos, qvel, wanted = self.at(frame)
        offset = rotation.T @ wanted
        parts = qpos[7:], qvel[6:], qpos[2:3], qvel[:3] @ wanted, qvel[3:6], offset[:, 0], offset[:, 1]
        return frame.__array_namespace__().concatenate(parts)

    def has_fallen(self, frame: Any, height: Any, down: Any, standing_height: float) -> Any:
        qpos, _, wanted = self.at(frame)
        is_tilted = -(down @ wanted[2]) < np.cos(episodes.STEEPEST_TILT)
        return is_tilted | (abs(height - qpos[2]) > OFF_IN_HEIGHT * standing_height)
