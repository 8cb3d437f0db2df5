"""What is worked out from a robot's file, and what is refused."""

import runpy

import mujoco
import numpy as np
import pytest
import trimesh
from helpers import ROOT
from legged_robots import LENGTH, RADIUS, joint, link, walker

from purejaxgdpo import InputError
from purejaxgdpo.legged import light_model, robot, shapes

QUADRUPED = (ROOT / "examples" / "quadruped" / "quadruped.xml").read_text("utf-8")
SPHERE = f'<sphere radius="{RADIUS}"/>'


@pytest.fixture
def read(tmp_path):
    def from_text(text, name="robot.urdf", encoding="utf-8", **options):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(text, encoding)
        return robot.read(path, **options)

    return from_text


def test_a_quadruped_with_straight_legs_crouches_inside_its_limits(read):
    found = read(walker())
    assert [foot.name for foot in found.feet] == ["left0_foot", "right0_foot", "left1_foot", "right1_foot"]
    assert found.mass == pytest.approx(9) and found.height == pytest.approx(0.72 * 2 * LENGTH + RADIUS, abs=2e-3)
    np.testing.assert_allclose(found.pose[9::3], -2 * np.arccos(0.72), atol=0.01)
    assert found.gait.phases.tolist() == [0, 0.5, 0.5, 0]
    assert found.mirror == ([3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8], [-1, 1, 1] * 4, [1, 0, 3, 2])


def test_a_biped_keeps_flat_soles_under_its_weight_and_six_legs_make_two_tripods(read):
    biped = read(walker([0.05]))
    data = shapes.posed(biped.light, biped.pose)
    corners = data.geom_xpos[len(biped.radii) :]
    np.testing.assert_allclose(corners[:, 2], biped.feet[0].radius, atol=1e-3)
    np.testing.assert_allclose(np.ptp(corners[:4, :2], axis=0), [0.16, 0.08], atol=1e-3)
    assert corners[:, 0].mean() == pytest.approx(data.subtree_com[1, 0], abs=1e-3)
    assert read(walker([0.3, 0, -0.3])).gait.phases.tolist() == [0, 0.5, 0.5, 0, 0, 0.5]


def test_the_light_model_moves_as_the_full_one_with_its_arm_held(read):
    arm = link("arm", 2, centre="0.1 0 0.1") + joint("trunk", "arm", "0.1 0 0.05", "0 0 1")
    bent = {
        f"{side}{row}_{part}_joint": x
        for side in ("left", "right")
        for row in (0, 1)
        for part, x in (("thigh", 0.7), ("shin", -1.4))
    }
    found = read(walker(more=arm), pose=bent | {"arm_joint": 1.0})
    assert found.names(found.held.joints) == ["arm_joint"] and found.light.nv == 18

    def masses(model, qpos):
        data, matrix = mujoco.MjData(model), np.zeros((model.nv, model.nv))
        data.qpos[:] = qpos
        mujoco.mj_forward(model, data)
        mujoco.mj_fullM(model, data, matrix)
        return matrix - np.diag(model.dof_armature)

    dofs = found.places[1]
    full = masses(found.file.model, found.full_pose)[np.ix_(dofs, dofs)]
    np.testing.assert_allclose(masses(found.light, found.pose), full, atol=1e-6)


def test_each_option_replaces_what_was_worked_out(read):
    options = {"stiffness": 60, "gait": {"pattern": "pace", "frequency": 3}, "top_speed": 0.4, "pose": "standing"}
    found = read(QUADRUPED, "robot.xml", **options)
    assert found.light.actuator_gainprm[:, 0].tolist() == [60] * 12 and found.top_speed == 0.4
    assert (found.gait.frequency, found.gait.phases.tolist()) == (3, [0, 0.5, 0, 0.5])
    named = read(walker([0.3, 0, -0.3]), feet=[f"{side}{row}_foot" for side in ("left", "right") for row in (0, 2)])
    assert (len(named.feet), len(named.held.joints)) == (4, 6)


def test_a_pose_may_stand_in_an_srdf_or_in_a_scene(read, tmp_path):
    angles = "".join(
        f'<joint name="{s}{r}_{part}_joint" value="{x}"/>'
        for s in ("left", "right")
        for r in (0, 1)
        for part, x in (("thigh", 0.9), ("shin", -1.8))
    )
    (tmp_path / "robot.srdf").write_text(f'<robot><group_state name="standing">{angles}</group_state></robot>')
    assert read(walker()).pose[7:10].tolist() == [0, 0.9, -1.8]
    body, keys = QUADRUPED.split("<keyframe>")
    (tmp_path / "scene.xml").write_text(f'<mujoco><include file="robot.xml"/><keyframe>{keys}')
    assert read(body + "</mujoco>", "robot.xml").pose_origin == "'standing'"


def test_files_as_people_have_them(read, tmp_path):
    clean = read(walker())
    (tmp_path / "meshes").mkdir()
    trimesh.creation.icosphere(3, 1000 * RADIUS).export(tmp_path / "meshes" / "foot.dae")
    mesh = '<mesh filename="package://some_name/meshes/foot.dae" scale="0.001 0.001 0.001"/>'
    dummy = link("imu", 0.001, moments=(1e-9, 1e-9, 1)) + joint("trunk", "imu", "0 0 0") + "<gazebo><plugin/></gazebo>"
    found = read(walker(more=dummy).replace(SPHERE, mesh).replace("\n", "\r\n"), "urdf/Robot.URDF", "utf-8-sig")
    assert found.height == pytest.approx(clean.height, abs=2e-3) and "imu was mended" in found.understood()["notes"]

    placeholder = read(walker().replace('effort="20"', 'effort="1000"'))
    assert placeholder.servos.torque_limit == pytest.approx(9 * 9.81 * placeholder.height)
    assert "no real torque limit" in placeholder.understood()["notes"]
    massless = read(walker().replace(link("left0_hip", 0.3), '<link name="left0_hip"/>'))
    assert massless.mass == pytest.approx(8.7)


KNEE = '<parent link="left0_thigh"/>'
LOOP = '<equality><connect body1="front_left_shin" body2="trunk" anchor="0 0 0"/></equality></mujoco>'
WHEELS = walker([0]).replace('<box size="0.16 0.08 0.04"/>', '<sphere radius="0.05"/>')
ARM = link("base", 5, SPHERE) + link("arm", 1, SPHERE) + joint("base", "arm", "0 0 1", "0 1 0")
REFUSED = [
    (
        walker().replace(link("left0_thigh", 0.4, centre="0 0 -0.1"), link("left0_thigh", 4, moments=(1, 1, 9))),
        {},
        "link left0_thigh has 4 kg",
    ),
    (
        walker().replace(SPHERE, '<mesh filename="package://x/foot.stl"/>'),
        {},
        "left0_foot needs its mesh package://x/foot.stl",
    ),
    (
        walker().replace(KNEE, f'{KNEE}<mimic joint="left0_thigh_joint"/>'),
        {},
        "left0_shin_joint is tied to left0_thigh_joint",
    ),
    (walker().replace('shin_joint" type="revolute', 'shin_joint" type="prismatic'), {}, "left0_shin_joint is no hinge"),
    (walker().replace('effort="20"', 'effort="0.1"'), {}, "can't stand .* gives way most"),
    (walker(more='<xacro:include filename="leg.xacro"/>'), {}, "xacro robot.urdf"),
    (walker(more='<link name="x"/>' * 500), {}, "past the limit of 500"),
    (walker()[:-20], {}, "not valid XML"),
    (walker(), {"pose": {"left0_shin_joint": -90}}, "in this pose|outside its limits"),
    (walker(), {"pose": "home"}, "Unknown keyframe 'home'"),
    (walker(), {"feet": ["left0_fot"]}, "Did you mean 'left0_foot'"),
    (walker(), {"gait": "gallop"}, "Choose from: trot"),
    (WHEELS, {}, "left0_foot is a wheel.*left0_foot_joint"),
    (
        f'<robot name="arm">{ARM}</robot>',
        {},
        "two feet or more",
    ),
    (QUADRUPED.replace("</mujoco>", LOOP), {}, "ties front_left_shin to trunk"),
    ("<sdf/>", {}, "begins with <sdf>"),
]


@pytest.mark.parametrize(("text", "options", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_a_refusal_names_the_file_and_the_cause(read, text, options, message):
    with pytest.raises(InputError, match=rf"robot\.\w+: .*({message})"):
        read(text, "robot.xml" if text.startswith("<mujoco") else "robot.urdf", **options)


def test_servos_that_are_too_soft_are_noticed(read):
    found = read(walker())
    found.light.actuator_gainprm[:, 0], found.light.actuator_biasprm[:, 1] = 2, -2
    assert "gives way most" in light_model.standing_problem(found.light, found.pose, is_biped=False)


@pytest.mark.slow
def test_the_zoo_stands_and_every_other_real_urdf_stands_or_is_refused(robot_data, menagerie, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    for known in runpy.run_path(str(ROOT / "experiments" / "zoo" / "design.py"))["ROBOTS"].values():
        found = robot.read(known.path)
        assert len(found.feet) == known.legs and found.mirror
    standing = 0
    for path in robot_data.rglob("*.urdf"):
        try:
            standing += bool(robot.read(path))
        except InputError as error:
            assert path.name in str(error)
    assert standing == 23  # The others are arms, have wheels, or lack a foot or a possible inertia.
