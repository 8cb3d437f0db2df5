"""URDFs of made-up robots, as text, and flags that train one for a moment."""

LENGTH, RADIUS = 0.2, 0.02  # Of a thigh or a shin, and of a foot.
TINY = ["--total-steps=1024", "--num-envs=8", "--rollout-steps=16", "--minibatches=1", "--hidden-sizes=8"]


def link(name, mass, shape="", centre="0 0 0", moments=None):
    ixx, iyy, izz = moments or [0.004 * mass] * 3
    inertia = f'<inertia ixx="{ixx}" iyy="{iyy}" izz="{izz}" ixy="0" ixz="0" iyz="0"/>'
    collision = f"<collision><geometry>{shape}</geometry></collision>" if shape else ""
    inertial = f'<inertial><origin xyz="{centre}"/><mass value="{mass}"/>{inertia}</inertial>'
    return f'<link name="{name}">{inertial}{collision}</link>'


def joint(parent, child, place, axis=None, limits=(-1.5, 1.5)):
    """Named after its child, and fixed unless it has an axis."""
    moves = (
        f'<axis xyz="{axis}"/><limit lower="{limits[0]}" upper="{limits[1]}" effort="20" velocity="20"/>'
        if axis
        else ""
    )
    ends = f'<parent link="{parent}"/><child link="{child}"/><origin xyz="{place}"/>'
    return f'<joint name="{child}_joint" type="{"revolute" if axis else "fixed"}">{ends}{moves}</joint>'


def walker(rows=(0.2, -0.2), more=""):
    """A pair of legs at each x of `rows`, each of 1 kg. Its trunk has 5 kg. One pair has soles of 16 × 8 cm."""
    parts = [link("trunk", 5, '<box size="0.4 0.1 0.1"/>')]
    for row, x in enumerate(rows):
        for side, y in (("left", 0.1), ("right", -0.1)):
            hip, thigh, shin, foot = (f"{side}{row}_{part}" for part in ("hip", "thigh", "shin", "foot"))
            has_sole, below = len(rows) == 1, f"0 0 {-LENGTH}"
            parts += [link(hip, 0.3), joint("trunk", hip, f"{x} {y} 0", "1 0 0")]
            parts += [link(thigh, 0.4, centre="0 0 -0.1"), joint(hip, thigh, "0 0 0", "0 1 0")]
            parts += [
                link(shin, 0.2, centre="0 0 -0.1"),
                joint(thigh, shin, below, "0 1 0", (0, 2.5) if has_sole else (-2.5, -0.5)),
            ]
            shape = '<box size="0.16 0.08 0.04"/>' if has_sole else f'<sphere radius="{RADIUS}"/>'
            parts += [link(foot, 0.1, shape), joint(shin, foot, below, "0 1 0" if has_sole else None)]
    return '<?xml version="1.0"?>\n<robot name="walker">\n' + "\n".join([*parts, more]) + "\n</robot>\n"
