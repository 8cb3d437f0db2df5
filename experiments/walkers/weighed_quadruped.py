"""The example quadruped as a user of PPO would weigh it: with MuJoCo Playground's weights for Go1's like terms."""

import runpy
from pathlib import Path
from typing import Any

EXAMPLE = Path(__file__).parent / "../../examples/quadruped/quadruped.py"
WEIGHTS = {"track_velocity": 1.0, "track_turning": 0.5, "energy": 1e-3, "torque": 2e-4, "action_change": 0.01}
WEIGHTS |= {"bounce": 0.5, "wobble": 0.05, "tilt": 5.0, "posture": 0.5, "foot_slip": 0.1}
ALIVE = 2.0  # All other terms are costs, so without it a fall would pay.


class Weighed(runpy.run_path(str(EXAMPLE))["Quadruped"]):  # type: ignore[misc]
    def measure(self, *step: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        terms, metrics = super().measure(*step)
        weighed = {name: WEIGHTS[name] * x for name, x in terms.items()}
        return weighed | {"track_velocity": weighed["track_velocity"] + ALIVE}, metrics
