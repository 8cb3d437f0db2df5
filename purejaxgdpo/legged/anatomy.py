"""A robot's feet, its legs and its mirror, from where its parts are while it stands. It faces along x, and z is up."""

from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.legged import shapes
from purejaxgdpo.legged.model_files import ModelFile

MOST_LEGS, MOST_DRIVEN_JOINTS = 8, 32
NEAR_THE_FLOOR, ON_THE_SOLE, SHORTEST_SOLE, MIRROR_TOLERANCE = 0.03, 0.015, 0.1, 0.04  # As shares of its height.
_HINGE = mujoco.mjtJoint.mjJNT_HINGE
_REFLECTED = np.array([1, -1, 1])


class Foot(NamedTuple):
    name: str
    body: int  # The last one that a joint of its leg moves.
    joints: list[int]  # From the trunk down.
    spheres: np.ndarray  # [N, 3]: the centres of those that stand in for its shapes, in the body's frame.
    radius: float

    def centres(self, data: mujoco.MjData) -> np.ndarray:
        return data.xpos[self.body] + self.spheres @ data.xmat[self.body].reshape(3, 3).T


class Mirror(NamedTuple):
    """By their places among the robot's own."""

    joints: list[int]
    signs: list[int]
    feet: list[int]


def body_name(model: mujoco.MjModel, body: int) -> str:
    return model.body(body).name or f"body{body}"


def joint_name(model: mujoco.MjModel, joint: int) -> str:
    return model.joint(joint).name or f"joint{joint}"


def chain(model: mujoco.MjModel, body: int) -> list[int]:
    """The bodies from below the trunk down to this one."""
    return [*chain(model, model.body_parentid[body]), body] if model.body_parentid[body] else []


def leg_joints(feet: Sequence[Foot]) -> list[int]:
    return sorted({joint for foot in feet for joint in foot.joints})


def find_feet(file: ModelFile, qpos: np.ndarray, named: Sequence[str] = ()) -> list[Foot]:
    """Unless they are `named`, they are the parts that reach the floor. Of several on one leg, the widest."""
    model, data = file.model, shapes.posed(file.model, qpos)
    own = np.flatnonzero(model.body_rootid == file.trunk)
    points: dict[int, np.ndarray] = {}  # By the body that moves them.
    for geom in np.flatnonzero(shapes.colliding(model) & np.isin(model.geom_bodyid, own)).tolist():
        body = model.body_weldid[model.geom_bodyid[geom]]
        points[body] = np.vstack([points.get(body, np.zeros((0, 3))), shapes.undersides(model, data, geom)])
    lowest = {body: data.xpos[own[model.body_weldid[own] == body], 2].min() for body in model.body_weldid[own]}
    has_lost = [model.body_weldid[body] for body in own.tolist() if body_name(model, body) in file.lost_meshes]
    lowest |= {body: min(x[:, 2].min(), lowest[body] if body in has_lost else np.inf) for body, x in points.items()}
    floor = min(lowest.values())
    height = max(data.xpos[file.trunk, 2] - floor, 1e-3)

    def sole(body: int) -> np.ndarray:
        return points[body][points[body][:, 2] < points[body][:, 2].min() + ON_THE_SOLE * height]

    def width(body: int) -> tuple[float, float]:
        return (np.ptp(sole(body)[:, :2], axis=0).sum() if body in points else -1.0), -lowest[body]

    if named:
        bodies = list(dict.fromkeys(_named_body(model, name) for name in named))
    else:
        low = sorted((x for x in lowest if lowest[x] < floor + NEAR_THE_FLOOR * height), key=width, reverse=True)
        bodies = [x for rank, x in enumerate(low) if not any(_on_one_leg(model, x, wider) for wider in low[:rank])]
    _check_count(file, bodies)

    feet = []
    for body in sorted(bodies):
        if body not in points or points[body][:, 2].min() > lowest[body] + NEAR_THE_FLOOR * height:
            raise InputError(_shapeless(file, body))
        joints = [int(x) for x in np.flatnonzero(np.isin(model.jnt_bodyid, chain(model, body)))]
        centres, radius = _spheres(model, data, body, sole(body), height, has_sole=len(bodies) == 2)
        local = (centres - data.xpos[body]) @ data.xmat[body].reshape(3, 3)
        feet.append(Foot(_foot_name(model, data, body), int(body), joints, local, radius))
        _check_leg(file, qpos, feet[-1], height)
    check_drivable(file, leg_joints(feet))
    return feet


def _shapes_of(model: mujoco.MjModel, body: int) -> list[int]:
    """Those that collide, and that move with it."""
    return np.flatnonzero(shapes.colliding(model) & (model.body_weldid[model.geom_bodyid] == body)).tolist()


def _on_one_leg(model: mujoco.MjModel, body: int, other: int) -> bool:
    return body in chain(model, other) or other in chain(model, body)


def _named_body(model: mujoco.MjModel, name: str) -> int:
    """That which moves the body or the shape of this name."""
    bodies = {model.geom(geom).name: body for geom, body in enumerate(model.geom_bodyid)}
    bodies |= {body_name(model, body): body for body in range(1, model.nbody)}
    return model.body_weldid[bodies[match(name, filter(None, bodies), "body or shape in feet:")]]


def _foot_name(model: mujoco.MjModel, data: mujoco.MjData, body: int) -> str:
    """A foot is often a link of its own, which is fixed to the shin."""
    parts = np.flatnonzero(model.body_weldid == body)
    return body_name(model, parts[data.xpos[parts, 2].argmin()])


def _check_count(file: ModelFile, bodies: Sequence[int]) -> None:
    names = ", ".join(body_name(file.model, body) for body in bodies)
    if len(bodies) < 2 or file.trunk in bodies:
        raise InputError(
            f"It needs two feet or more, on legs, but in this pose it stands on {names}. An arm or a wheeled base "
            "can't walk. If it has legs, give a standing `pose`, or name its `feet`."
        )
    if len(bodies) > MOST_LEGS:
        raise InputError(f"It stands on {len(bodies)} parts, which is past the limit of {MOST_LEGS} legs: {names}.")


def _shapeless(file: ModelFile, body: int) -> str:
    names = [body_name(file.model, x) for x in np.flatnonzero(file.model.body_weldid == body).tolist()]
    for name in (name for name in reversed(names) if name in file.lost_meshes):
        return (
            f"The foot {name} needs its mesh {file.lost_meshes[name]}. Put that beside the file, or give it a sphere."
        )
    return f"The foot {names[-1]} has no shape that collides. Give it one, such as a sphere, or name other `feet`."


def _spheres(
    model: mujoco.MjModel, data: mujoco.MjData, body: int, sole: np.ndarray, height: float, has_sole: bool
) -> tuple[np.ndarray, float]:
    """One at each corner of a biped's sole, or at each end of a narrow one. Any other foot has one."""
    bottom, (length, width) = sole[:, 2].min(), np.ptp(sole[:, :2], axis=0)
    if has_sole and length > SHORTEST_SOLE * height:
        if width < ON_THE_SOLE * height:
            corners = np.array([[x, sole[:, 1].mean()] for x in (sole[:, 0].min(), sole[:, 0].max())])
        else:
            diagonals = np.array([(1, 1), (1, -1), (-1, 1), (-1, -1)]) / [length, width]
            corners = np.unique(sole[(sole[:, :2] @ diagonals.T).argmax(axis=0), :2], axis=0)
        return np.column_stack([corners, np.full(len(corners), bottom + 0.01 * height)]), 0.01 * height

    own = _shapes_of(model, body)
    geom = min(own, key=lambda geom: shapes.undersides(model, data, geom)[:, 2].min())
    is_round = shapes.Shape(int(model.geom_type[geom])) in (shapes.Shape.mjGEOM_SPHERE, shapes.Shape.mjGEOM_CAPSULE)
    radius = float(model.geom_size[geom, 0]) if is_round else 0.04 * height
    middle = (sole[:, :2].min(axis=0) + sole[:, :2].max(axis=0)) / 2
    if model.geom_type[geom] == shapes.Shape.mjGEOM_SPHERE:
        middle = data.geom_xpos[geom, :2]
    return np.array([[*middle, bottom + radius]]), radius


def _check_leg(file: ModelFile, qpos: np.ndarray, foot: Foot, height: float) -> None:
    model = file.model
    check_drivable(file, foot.joints)
    data, last = shapes.posed(model, qpos), foot.joints[-1]
    own = _shapes_of(model, foot.body)
    is_level, bottoms = abs(data.xaxis[last, 2]) < 0.5, []
    for angle in np.linspace(0, 2 * np.pi, 7)[:-1]:
        data = shapes.posed(model, qpos + angle * (np.arange(model.nq) == model.jnt_qposadr[last]), data)
        bottoms.append(min(shapes.undersides(model, data, geom)[:, 2].min() for geom in own))
    if is_level and np.ptp(bottoms) < ON_THE_SOLE * height:
        raise InputError(
            f"{foot.name} is a wheel, and this task is for feet. To walk on it, fix {joint_name(model, last)}."
        )


def check_drivable(file: ModelFile, joints: Sequence[int]) -> None:
    """The model for training has only hinges, and no constraint."""
    model = file.model
    for joint in (joint for joint in joints if model.jnt_type[joint] != _HINGE):
        raise InputError(f"The joint {joint_name(model, joint)} is no hinge, and only hinges can be driven.")
    names = [joint_name(model, joint) for joint in joints]
    if len(joints) > MOST_DRIVEN_JOINTS:
        raise InputError(f"It has {len(joints)} joints to drive, which is past the limit of {MOST_DRIVEN_JOINTS}.")
    coupled = [pair for pair in file.couplings if set(pair) & set(names)]
    for number in np.flatnonzero(model.eq_active0):
        ends = [end for end in (model.eq_obj1id[number], model.eq_obj2id[number]) if end >= 0]
        if model.eq_type[number] == mujoco.mjtEq.mjEQ_JOINT and set(ends) & set(joints):
            coupled.append((joint_name(model, ends[0]), joint_name(model, ends[-1])))
        elif mujoco.mjtEq(int(model.eq_type[number])) in (mujoco.mjtEq.mjEQ_CONNECT, mujoco.mjtEq.mjEQ_WELD):
            bodies = model.site_bodyid[ends] if model.eq_objtype[number] == mujoco.mjtObj.mjOBJ_SITE else ends
            if 0 in bodies or any(set(chain(model, body)) & set(model.jnt_bodyid[joints]) for body in bodies):
                pair = " to ".join(body_name(model, body) for body in bodies)
                raise InputError(
                    f"A constraint ties {pair}. Legs must be open chains, so model each as a series of hinges."
                )
    for follower, leader in coupled:
        raise InputError(f"The joint {follower} is tied to {leader}. Each driven joint needs a motor of its own.")
    for wrap in np.flatnonzero((model.wrap_type == mujoco.mjtWrap.mjWRAP_JOINT) & np.isin(model.wrap_objid, joints)):
        name = joint_name(model, model.wrap_objid[wrap])
        raise InputError(f"A tendon acts on the joint {name}. Each driven joint needs a motor of its own, and no more.")


def find_mirror(file: ModelFile, qpos: np.ndarray, feet: Sequence[Foot], height: float) -> Mirror | None:
    """A joint's twin is at its reflection, and has the reflected axis. None unless each has one."""
    data, joints = shapes.posed(file.model, qpos), leg_joints(feet)
    places = np.array([foot.centres(data).mean(axis=0) for foot in feet])
    middle = places.mean(axis=0)

    def gaps(points: np.ndarray) -> np.ndarray:
        return np.linalg.norm((points - middle)[:, None] * _REFLECTED - (points - middle), axis=-1) / height

    alignments = (-_REFLECTED * data.xaxis[joints]) @ data.xaxis[joints].T  # An axis of rotation reflects thus.
    misfits = gaps(data.xanchor[joints]) + 1 - np.abs(alignments)
    twins, other_feet = misfits.argmin(axis=1), gaps(places).argmin(axis=1)
    worst = max(misfits.min(axis=1).max(), gaps(places).min(axis=1).max())
    if worst > MIRROR_TOLERANCE or (twins[twins] != np.arange(len(twins))).any():
        return None
    signs = np.sign(alignments[np.arange(len(twins)), twins]).astype(int)
    return Mirror(twins.tolist(), signs.tolist(), other_feet.tolist())
