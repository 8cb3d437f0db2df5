"""Drawing a MuJoCo model without OpenGL."""

import contextlib

import mujoco
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from scipy import spatial
from scipy.spatial.transform import Rotation

from purejaxgdpo.analysis.episodes import motion
from purejaxgdpo.legged import shapes

_GROUND = "#c9ced6"


class PhysicsScene:
    """A MuJoCo model's shapes as flat outlines, far ones first, from a camera that follows the robot."""

    def __init__(self, moved: motion.Motion) -> None:
        self.model, self.data, self.poses = moved.model, mujoco.MjData(moved.model), moved.poses
        is_solid = self.model.geom_type >= mujoco.mjtGeom.mjGEOM_SPHERE.value
        self.clouds = {g: shapes.surface(self.model, g) for g in motion.visible_geoms(self.model) if is_solid[g]}
        self.floor = motion.floor(self.model)
        self.extent = 0.0
        self.view = np.eye(3)

    def __call__(self, axis: Axes, step: int) -> None:
        motion.place(self.model, self.data, self.poses[step])
        clouds = {
            g: self.data.geom_xpos[g] + cloud @ self.data.geom_xmat[g].reshape(3, 3).T
            for g, cloud in self.clouds.items()
        }
        moving = np.concatenate([cloud for geom, cloud in clouds.items() if self.model.geom_bodyid[geom]])
        if not self.extent:
            self._aim(moving)
        self.center[:2] += 0.3 * (moving.mean(axis=0) - self.center)[:2]

        tile = 2.0 ** np.round(np.log2(self.extent / 3))
        lines, ends = tile * np.arange(-12, 13), tile * np.array([-12, 12])
        grid = [[(a, b, 0) for b in ends] for a in lines] + [[(b, a, 0) for b in ends] for a in lines]
        origin, quaternion = self.floor or (np.array([0, 0, self.lowest]), np.array([1.0, 0, 0, 0]))
        tilt = Rotation.from_quat(quaternion, scalar_first=True)
        nearest = tile * np.round(tilt.inv().apply(self.center - origin) / tile) * [1, 1, 0]
        floor = origin + (np.array(grid) + nearest) @ tilt.as_matrix().T
        axis.add_collection(LineCollection(list(((floor - self.center) @ self.view.T)[..., :2]), color=_GROUND, lw=0.7))

        seen = {geom: (cloud - self.center) @ self.view.T for geom, cloud in clouds.items()}
        outlines, colors = [], []
        for geom in sorted(seen, key=lambda geom: -seen[geom][:, 2].mean()):
            with contextlib.suppress(spatial.QhullError):  # A flat shape, seen edge on.
                outlines.append(seen[geom][spatial.ConvexHull(seen[geom][:, :2]).vertices, :2])
                colors.append(self._color(self.model.geom_bodyid[geom]))
        axis.add_collection(PolyCollection(outlines, facecolors=colors, edgecolors="#1d3f66", linewidths=0.8, zorder=3))
        axis.set(xlim=(-1.25 * self.extent, 1.25 * self.extent), ylim=(-self.extent, self.extent), aspect="equal")
        axis.set_axis_off()

    def _color(self, body: int) -> str:
        """The ground, a target that the task places, a loose object, or the robot."""
        if not body or self.model.body_mocapid[body] >= 0:
            return "#2e9e5b66" if body else _GROUND
        joints = np.sum(self.model.body_rootid[self.model.jnt_bodyid] == self.model.body_rootid[body])
        return "#f0a04b" if joints == 1 < self.model.njnt else "#7fb0e4"

    def _aim(self, robot: np.ndarray) -> None:
        size = np.ptp(robot, axis=0)
        turn, tilt = np.radians([20, 15 if size[2] > 0.2 * size.max() else 50])  # Flat robots are seen from above.
        right = np.array([np.cos(turn), np.sin(turn), 0])
        ahead = np.array([-np.sin(turn) * np.cos(tilt), np.cos(turn) * np.cos(tilt), -np.sin(tilt)])
        self.view = np.stack([right, np.cross(right, ahead), ahead])
        self.extent, self.lowest = 0.8 * size.max(), min(0.0, robot[:, 2].min())
        self.center = (robot.min(axis=0) + robot.max(axis=0)) / 2
