"""Ground that is not flat, as formulas for training and as MuJoCo's own shapes. Arrays may be NumPy's or JAX's.

Each kind repeats without end, and is level around the origin, where an episode starts.
"""

import dataclasses
import math
from typing import Any

import mujoco
import numpy as np

from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.core.settings import Positive, coerce

FLAT, ROUGH, SLOPES, STAIRS, MIXED = "flat", "rough", "slopes", "stairs", "mixed"
SHAPE_NAME = "terrain"  # How the names of its shapes begin.

# A step's rise, a bump's height and a tread's depth, as shares of the robot's height.
_OF_BIPEDS, _OF_OTHERS = (0.1, 0.05, 0.45), (0.4, 0.2, 1.0)
_LEVELS = np.array(
    [0, 0, 0, 1, 2, 3, 4, 4, 4, 3, 2, 1], np.float32
)  # Of each tread along x. The second is the origin's.
_BUMPS = np.random.RandomState(0).uniform(size=(32, 32)).astype(np.float32)  # Half a tread apart.
_BUMPS[np.ix_(range(-3, 4), range(-3, 4))] = 0
_BUMPS /= _BUMPS.max()
_AROUND_THE_TRUNK = np.mgrid[-1:2, -1:2].reshape(2, -1).T / 3  # In treads.
_WIDEST = 200  # In treads, from the origin.
SCAN = 0.4 * np.mgrid[-4:5, -2:3].reshape(2, -1).T  # Forwards and to the left of the trunk, in treads.


@dataclasses.dataclass(frozen=True)
class Terrain:
    """`which` counts among its `kinds`, and a `difficulty` from 0 to 1 scales its heights."""

    kinds: tuple[str, ...] = (FLAT,)
    step: float = 0.0  # In metres, as the other two. A slope rises by as much in each tread.
    bump: float = 0.0
    tread: float = 1.0

    @property
    def is_flat(self) -> bool:
        return self.kinds == (FLAT,)

    @property
    def tallest(self) -> float:
        return max(self.step * (STAIRS in self.kinds), self.bump * (ROUGH in self.kinds))

    def in_words(self) -> str:
        phrases = {
            ROUGH: f"bumps of up to {100 * self.bump:.3g} cm",
            SLOPES: f"slopes of {100 * self.step / self.tread:.0f}%",
            STAIRS: f"steps {100 * self.step:.3g} cm high and {100 * self.tread:.3g} cm deep",
        }
        return ", or ".join(phrases[kind] for kind in self.kinds)

    def heights(self, places: Any, which: Any = 0, difficulty: Any = 1.0) -> Any:
        """Of the ground at `places` [N, 2]."""
        return difficulty * _chosen(which, [self._surface(kind, places)[0] for kind in self.kinds])

    def under(self, trunk: Any, which: Any = 0, difficulty: Any = 1.0) -> Any:
        """The ground's mean height around the `trunk`, so that the robot's own doesn't jump at a step."""
        return self.heights(trunk[:2] + self.tread * _AROUND_THE_TRUNK, which, difficulty).mean()

    def scan(self, trunk: Any, rotation: Any, which: Any = 0, difficulty: Any = 1.0) -> Any:
        """How far the ground is below the `trunk`, at points that turn with its heading."""
        xp = trunk.__array_namespace__()
        ahead = rotation[:2, 0] / xp.maximum(xp.hypot(rotation[0, 0], rotation[1, 0]), 1e-6)
        left = xp.stack([-ahead[1], ahead[0]])
        offsets = self.tread * (ahead * SCAN[:, :1] + left * SCAN[:, 1:])
        return trunk[2] - self.heights(trunk[:2] + offsets, which, difficulty)

    def overlaps(self, centres: Any, radii: np.ndarray, which: Any = 0, difficulty: Any = 1.0) -> Any:
        """For spheres at `centres` [N, 3]: the move that takes each out of the ground, or zeros."""
        xp, moves = centres.__array_namespace__(), []
        for kind in self.kinds:
            if kind == STAIRS:
                moves.append(_out_of_stairs(centres, radii, difficulty * self.step, self.tread))
                continue
            height, slope_x, slope_y = (difficulty * x for x in self._surface(kind, centres[:, :2]))
            normal = xp.stack([-slope_x, -slope_y, xp.ones_like(height)], axis=1)
            normal = normal / xp.linalg.norm(normal, axis=1, keepdims=True)
            depth = xp.maximum(radii - (centres[:, 2] - height) * normal[:, 2], 0.0)
            moves.append(depth[:, None] * normal)
        return _chosen(which, moves)

    def _surface(self, kind: str, places: Any) -> tuple[Any, Any, Any]:
        """The height, and its slopes along x and y."""
        xp, treads = places.__array_namespace__(), places / self.tread
        level = xp.zeros_like(treads[:, 0])
        if kind == STAIRS:
            return self.step * _level(xp.round(treads[:, 0])), level, level
        if kind == SLOPES:
            before = xp.floor(treads[:, 0])
            rise = self.step * (_level(before + 1) - _level(before))
            return self.step * _level(before) + rise * (treads[:, 0] - before), rise / self.tread, level
        if kind == ROUGH:
            height, rise_x, rise_y = (self.bump * x for x in _triangles(2 * treads))
            return height, 2 * rise_x / self.tread, 2 * rise_y / self.tread
        return level, level, level

    def add_to(self, spec: mujoco.MjSpec, which: int, speed: float, seconds: float) -> None:
        """One kind at full difficulty, on a model that has a floor, and wider than a robot gets in that time."""
        if self.is_flat:
            return
        reach = min(1.2 * speed * seconds + len(_LEVELS) * self.tread, _WIDEST * self.tread)
        floors = [geom for geom in spec.worldbody.geoms if geom.type == mujoco.mjtGeom.mjGEOM_PLANE]
        for pair in spec.pairs:  # A foot may collide with the floor only by name.
            names = {pair.geomname1, pair.geomname2}
            for name in names if names & {floor.name for floor in floors} else ():
                spec.geom(name).conaffinity |= 1 << 30

        def add(name: str, shade: float, **shape: object) -> None:
            geom = spec.worldbody.add_geom(name=f"{SHAPE_NAME}_{name}", rgba=[shade, shade, shade + 0.04, 1], **shape)
            geom.group, geom.contype, geom.conaffinity = 0, floors[0].contype, floors[0].conaffinity

        if self.kinds[which] == STAIRS:
            period = len(_LEVELS) * self.tread
            for ridge in range(-math.ceil(reach / period), math.ceil(reach / period)):
                for level in range(1, int(_LEVELS.max()) + 1):
                    size = [np.sum(level <= _LEVELS) * self.tread / 2, reach, level * self.step / 2]
                    middle = [(ridge + 0.5) * period, 0, size[2]]
                    add(f"{ridge}_{level}", 0.8 - level % 2 / 8, type=mujoco.mjtGeom.mjGEOM_BOX, size=size, pos=middle)
            return
        cells = math.ceil(2 * reach / self.tread)
        line = np.arange(-cells, cells + 1) * self.tread / 2
        heights = self.heights(np.stack(np.meshgrid(line, line), axis=-1).reshape(-1, 2), which)
        size = [line[-1], line[-1], heights.max(), self.tread]
        spec.add_hfield(name=SHAPE_NAME, nrow=len(line), ncol=len(line), size=size, userdata=heights)
        add("field", 0.75, type=mujoco.mjtGeom.mjGEOM_HFIELD, hfieldname=SHAPE_NAME)
        for floor in floors:  # Or a foot would rest on both.
            floor.pos[2] = -0.02 * self.tread


def of(kind: str, tallest: float | None, height: float, feet: np.ndarray) -> Terrain:
    """For a robot of this `height`, whose `feet` [N, 3] stand around the origin."""
    kind = match(kind, (FLAT, ROUGH, SLOPES, STAIRS, MIXED), "terrain")
    if kind == FLAT:
        if tallest is not None:
            raise InputError("terrain_height needs a terrain: rough, slopes, stairs or mixed.")
        return Terrain()
    step, bump, tread = (share * height for share in (_OF_BIPEDS if len(feet) == 2 else _OF_OTHERS))
    if tallest is not None:
        step = bump = coerce(Positive, tallest, "terrain_height")
        if step > height:
            raise InputError(
                f"terrain_height is in metres, and {step:g} is more than the robot's height, {height:.2f}."
            )
    tread = max(tread, np.linalg.norm(feet[:, :2], axis=1).max())  # So that it starts on the level.
    kinds = (ROUGH, SLOPES, STAIRS) if kind == MIXED else (kind,)
    return Terrain(kinds, round(step, 4), round(bump, 4), round(float(tread), 3))


def _chosen(which: Any, choices: list[Any]) -> Any:
    found = choices[0]
    for number, choice in enumerate(choices[1:], 1):
        found = choice.__array_namespace__().where(which == number, choice, found)
    return found


def _level(tread: Any) -> Any:
    """Of each tread, counted from the origin's."""
    return tread.__array_namespace__().asarray(_LEVELS)[(tread.astype("int32") + 1) % len(_LEVELS)]


def _triangles(cells: Any) -> tuple[Any, Any, Any]:
    """The height, and its rises along x and y. As in MuJoCo, a cell's diagonal runs from its first corner."""
    xp = cells.__array_namespace__()
    corner, (x, y) = xp.floor(cells).astype("int32"), (cells - xp.floor(cells)).T

    def at(right: Any, up: Any) -> Any:
        return xp.asarray(_BUMPS)[(corner[:, 0] + right) % len(_BUMPS), (corner[:, 1] + up) % len(_BUMPS)]

    first, middle, last = at(0, 0), at(x > y, x <= y), at(1, 1)
    rise_x, rise_y = xp.where(x > y, middle - first, last - middle), xp.where(x > y, last - middle, middle - first)
    return first + x * rise_x + y * rise_y, rise_x, rise_y


def _out_of_stairs(centres: Any, radii: np.ndarray, step: Any, tread: float) -> Any:
    """Around the nearest riser, the ground is a lower tread and a block. A toe in the corner is pushed by both."""
    xp, x, z = centres.__array_namespace__(), centres[:, 0], centres[:, 2]
    before = xp.floor(x / tread)
    first, second = step * _level(before), step * _level(before + 1)
    downhill = xp.sign(first - second)
    out, up = downhill * (x - (before + 0.5) * tread), z - xp.maximum(first, second)  # From the block's edge.

    beyond = xp.maximum(xp.stack([out, up]), 0.0)
    distance = xp.sqrt(xp.sum(beyond**2, axis=0) + 1e-12)
    from_outside = beyond / distance * xp.maximum(radii - distance, 0.0)
    is_nearer_the_riser = (out > up) & (downhill != 0)
    from_inside = xp.stack([is_nearer_the_riser * (radii - out), ~is_nearer_the_riser * (radii - up)])
    sideways, upwards = xp.where((out <= 0) & (up <= 0), from_inside, from_outside)
    upwards = xp.maximum(upwards, xp.minimum(first, second) + radii - z)
    return xp.stack([downhill * sideways, xp.zeros_like(x), upwards], axis=1)
