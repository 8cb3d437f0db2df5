"""A legged robot from its model file. It needs only MuJoCo and NumPy, so a policy can be driven without JAX.

model_files.py  an MJCF or URDF file as a MuJoCo model on a floor; urdf.py has what a URDF needs first
anatomy.py      its feet, its legs and its mirror; shapes.py, the points of its shapes
poses.py        how it stands
servos.py       its gains and torque limits
gaits.py        when each foot swings, and how high
light_model.py  the model for training, and the check that it stands
terrain.py      the ground, if it is not flat
robot.py        all of that together
clips.py        a recorded motion, checked against the robot; clip_files.py reads it, and reference.py follows it
episodes.py     the commands, and what a fall is
controller.py   what a controller needs to know, as the metadata of an ONNX file
driving.py      such a file, played on the full model
"""

_SUFFIXES = (".xml", ".mjcf", ".urdf", ".xacro", ".sdf", ".usd", ".usda")  # The last four are refused with the reason.


def is_model(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)
