"""A gait in numbers: each foot's stride frequency, duty factor and clearance."""

from typing import NamedTuple

import numpy as np

from purejaxgdpo.analysis.episodes import motion
from purejaxgdpo.analysis.episodes.motion import Motion

_LEAST_SHARE = 0.03  # Of the episode on the ground. A part that only touches it in a fall is no foot.


class Foot(NamedTuple):
    name: str
    on_ground: np.ndarray
    frequency: float | None  # Strides in a second. None if it took no whole stride.
    duty_factor: float  # The share of the time on the ground.
    clearance: float | None  # The median of the swings' greatest heights, in metres.


def feet(moved: Motion, seconds: float) -> list[Foot]:
    """The robot's bodies that bear it. A loose object, which has no joint but its free one, is none of them."""
    model = moved.model
    by_body: dict[int, list[int]] = {}
    for geom in moved.on_ground:
        by_body.setdefault(model.geom_bodyid[geom], []).append(geom)
    found = []
    for body, geoms in by_body.items():
        on_ground = np.any([moved.on_ground[geom] for geom in geoms], axis=0)
        is_jointed = np.sum(model.body_rootid[model.jnt_bodyid] == model.body_rootid[body]) > 1
        if is_jointed and on_ground.mean() >= _LEAST_SHARE:
            name = model.geom(geoms[0]).name if len(geoms) == 1 else ""
            height = np.min([moved.clearance[geom] for geom in geoms], axis=0)
            found.append(foot(name or motion.body_name(model, body), on_ground, height, seconds))
    return found


def foot(name: str, on_ground: np.ndarray, height: np.ndarray, seconds: float) -> Foot:
    """A swing of one step is a bounce. A stride of twice the usual length is a pause, and one of half a stumble."""
    changes = np.diff(on_ground.astype(int))
    lifts, landings = np.flatnonzero(changes < 0) + 1, np.flatnonzero(changes > 0) + 1
    swings = zip(lifts, landings[landings > lifts[0]] if len(lifts) else (), strict=False)
    whole = [(lift, landing) for lift, landing in swings if landing - lift > 1]
    peaks = [height[lift:landing].max() for lift, landing in whole]
    strides, frequency = np.diff([landing for _, landing in whole]), None
    if len(strides):
        usual = np.sort(strides)[len(strides) // 2]
        frequency = float(1 / (seconds * strides[(strides > usual / 2) & (strides < 2 * usual)].mean()))
    return Foot(name, on_ground, frequency, float(on_ground.mean()), float(np.median(peaks)) if peaks else None)
