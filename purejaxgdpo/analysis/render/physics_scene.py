"""Drawing a MuJoCo model without OpenGL."""

import contextlib

import mujoco
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from scipy import spatial
from scipy.spatial.transform import Rotation

from purejaxgdpo.analysis.episodes import motion
from purejaxgdpo.legged import shapes, terrain

_GROUND, _EDGE, _GHOST = "#c9ced6", "#1d3f66", ("#cfe9da", "#7dbf9a")


class PhysicsScene:
    """A MuJoCo model's shapes as flat outlines, far ones first, from a camera that follows the robot."""

    def __init__(self, moved: motion.Motion) -> None:
        self.model, self.data, self.moved = moved.model, mujoco.MjData(moved.model), moved
        is_solid = self.model.geom_type >= mujoco.mjtGeom.mjGEOM_SPHERE.value
        geoms = [x for x in motion.visible_geoms(self.model) if is_solid[x]]
        geoms = [
            x for x in geoms if moved.terrain.is_flat or not self.model.geom(x).name.startswith(terrain.SHAPE_NAME)
        ]
        self.clouds = {geom: shapes.surface(self.model, geom) for geom in geoms}
        self.floor = motion.floor(self.model)
        self.extent = 0.0
        self.view = np.eye(3)

    def __call__(self, axis: Axes, step: int) -> None:
        for drawn in list(axis.collections):  # `clear` would take longer than all the rest.
            drawn.remove()
        clouds = self._placed(self.moved.poses[step])
        ghost = {} if self.moved.ghost is None else self._placed(self.moved.ghost[step])
        ghost = {geom: cloud for geom, cloud in ghost.items() if self.model.geom_bodyid[geom]}
        moving = np.concatenate([*(x for geom, x in clouds.items() if self.model.geom_bodyid[geom]), *ghost.values()])
        if not self.extent:
            self._aim(moving)
        followed = slice(2 if self.moved.terrain.is_flat else 3)
        self.center[followed] += 0.3 * (moving.mean(axis=0) - self.center)[followed]
        axis.add_collection(self._grid() if self.moved.terrain.is_flat else self._relief(), autolim=False)

        parts = [(cloud, self._color(self.model.geom_bodyid[geom]), _EDGE) for geom, cloud in clouds.items()]
        parts += [(cloud, *_GHOST) for cloud in ghost.values()]
        outlines, faces, edges = [], [], []
        for cloud, face, edge in sorted(parts, key=lambda part: -part[0].mean(axis=0) @ self.view[2]):
            with contextlib.suppress(spatial.QhullError):  # A flat shape, seen edge on.
                seen = self._seen(cloud)
                outlines.append(seen[spatial.ConvexHull(seen).vertices])
                faces.append(face)
                edges.append(edge)
        robot = PolyCollection(outlines, facecolors=faces, edgecolors=edges, linewidths=0.8, zorder=3)
        axis.add_collection(robot, autolim=False)
        axis.set(xlim=(-1.25 * self.extent, 1.25 * self.extent), ylim=(-self.extent, self.extent), aspect="equal")
        axis.set_axis_off()

    def _placed(self, poses: np.ndarray) -> dict[int, np.ndarray]:
        motion.place(self.model, self.data, poses)
        return {
            geom: self.data.geom_xpos[geom] + cloud @ self.data.geom_xmat[geom].reshape(3, 3).T
            for geom, cloud in self.clouds.items()
        }

    def _seen(self, points: np.ndarray) -> np.ndarray:
        return (points - self.center) @ self.view[:2].T

    def _grid(self) -> LineCollection:
        tile = 2.0 ** np.round(np.log2(self.extent / 3))
        lines, ends = tile * np.arange(-12, 13), tile * np.array([-12, 12])
        grid = [[(a, b, 0) for b in ends] for a in lines] + [[(b, a, 0) for b in ends] for a in lines]
        origin, quaternion = self.floor or (np.array([0, 0, self.lowest]), np.array([1.0, 0, 0, 0]))
        tilt = Rotation.from_quat(quaternion, scalar_first=True)
        nearest = tile * np.round(tilt.inv().apply(self.center - origin) / tile) * [1, 1, 0]
        floor = origin + (np.array(grid) + nearest) @ tilt.as_matrix().T
        return LineCollection(list(self._seen(floor)), color=_GROUND, lw=0.7)

    def _relief(self) -> PolyCollection:
        """The terrain in shaded tiles. Each line across x is doubled, so that a riser has tiles of its own."""
        ground, cell = self.moved.terrain, self.moved.terrain.tread / 2
        count = np.ceil(2 * self.extent / cell)
        x, y = (cell * (np.round(middle / cell) + np.arange(-count, count + 1)) for middle in self.center[:2])
        places = np.stack(np.meshgrid(np.add.outer(x, [-1e-4, 1e-4]).ravel(), y), axis=-1)
        points = np.dstack([places, ground.heights(places.reshape(-1, 2)).reshape(places.shape[:2])])
        tiles = np.stack([points[:-1, :-1], points[:-1, 1:], points[1:, 1:], points[1:, :-1]], axis=2).reshape(-1, 4, 3)
        tiles = tiles[np.argsort(-tiles.mean(axis=1) @ self.view[2])]
        normals = np.cross(tiles[:, 2] - tiles[:, 0], tiles[:, 3] - tiles[:, 1])
        light = np.clip(0.6 + 0.33 * normals @ [-0.45, -0.3, 0.85] / np.linalg.norm(normals, axis=1), 0.5, 1)
        colors = light[:, None] * [0.96, 0.98, 1]
        return PolyCollection(list(self._seen(tiles)), facecolors=colors, edgecolors=0.96 * colors, linewidths=0.5)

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
