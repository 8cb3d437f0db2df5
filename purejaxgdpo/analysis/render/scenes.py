"""Drawing an environment's state with matplotlib, so that no display and no OpenGL is needed."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle, Rectangle

from purejaxgdpo.analysis.episodes import motion
from purejaxgdpo.analysis.render.physics_scene import PhysicsScene
from purejaxgdpo.core.contract import PyTree
from purejaxgdpo.envs import Env, bodies, wrappers
from purejaxgdpo.envs.tasks import deep_sea_treasure, point_robot
from purejaxgdpo.runner.evaluation.recorder import Recording

Draw = Callable[[Axes, int], None]  # Replaces what the axis shows by a step, which it gets the number of.
_BODY, _GROUND, _GOAL, _HAZARD = "#2f6fb5", "#c9ced6", "#2e9e5b", "#d1495b"


def needs_states(env: Env) -> bool:
    return hasattr(bodies.source_of(env), "draw") or _known(env) is not None


def _known(env: Env) -> Callable[[Axes, Any, Any], None] | None:
    kind = type(bodies.source_of(env))
    is_ours = kind.__module__.startswith(("gymnax.environments.classic_control.", "purejaxgdpo."))
    return _KNOWN.get(kind.__name__) if is_ours else None


def of(recording: Recording) -> Draw:
    """An environment that we can't picture shows its observation, and one with a `draw` method uses it."""
    env, source = recording.env, bodies.source_of(recording.env)

    def state(step: int) -> Any:
        return jax.tree.map(lambda rows: rows[step], recording.states)

    if hasattr(source, "draw"):
        return _afresh(lambda axis, step: source.draw(axis, state(step)))
    if known := _known(env):
        return _afresh(lambda axis, step: known(axis, wrappers.innermost(env), state(step)))
    if moved := motion.of(recording):
        return PhysicsScene(moved)
    shape = getattr(wrappers.innermost(env).observation_shapes, "shape", ())
    return _afresh(lambda axis, step: _observation(axis, recording.next_observations[step], shape))


def _afresh(draw: Draw) -> Draw:
    def clear_and_draw(axis: Axes, step: int) -> None:
        axis.clear()
        draw(axis, step)

    return clear_and_draw


def _frame(axis: Axes, x: tuple[float, float], y: tuple[float, float]) -> None:
    axis.set(xlim=x, ylim=y, aspect="equal")
    axis.set_axis_off()


def _observation(axis: Axes, observation: np.ndarray, shape: tuple[int, ...]) -> None:
    if len(shape) in (2, 3):
        channels = np.atleast_3d(observation[: np.prod(shape)].reshape(shape))
        axis.imshow((channels * np.arange(1, channels.shape[2] + 1)).max(axis=2), vmin=0, vmax=channels.shape[2])
        axis.set_axis_off()
    else:
        axis.bar(range(len(observation)), observation, color=_BODY)
        axis.set_xlabel("observation")


def _point_robot(axis: Axes, env: Any, state: PyTree) -> None:
    _frame(axis, (-point_robot.ARENA, point_robot.ARENA), (-1.1, 1.1))
    for hazard in state.hazards:
        axis.add_patch(Circle(hazard, point_robot.HAZARD_RADIUS, color=_HAZARD, alpha=0.5))
    axis.add_patch(Circle(state.goal, point_robot.GOAL_RADIUS, color=_GOAL, alpha=0.6))
    axis.add_patch(Circle(state.position, 0.04, color=_BODY))


def _deep_sea(axis: Axes, env: Any, state: PyTree) -> None:
    axis.imshow(env.rock, cmap="Greys", vmax=2)
    for row, column in deep_sea_treasure.CELLS:
        axis.text(column, row, f"{env.treasure[row, column]:g}", ha="center", va="center", fontsize=8, color=_GOAL)
    axis.add_patch(Circle((state[1], state[0]), 0.35, color=_BODY, alpha=0.8))
    axis.set(xticks=[], yticks=[])


def _verifier(axis: Axes, env: Any, state: PyTree) -> None:
    words = ["<think>", "<answer>", "</answer>", "<end>", *map(str, range(env.base))]
    reply = "\n".join(words[token] for token in state.reply[: state.length])
    axis.text(0, 1, f"The largest of {state.prompt}?\n\n{reply}", va="top", family="monospace")
    axis.set_axis_off()


def _rod(axis: Axes, x: float, angle: float) -> None:
    axis.plot([x, x + np.sin(angle)], [0, np.cos(angle)], color=_BODY, linewidth=7, solid_capstyle="round")


def _pendulum(axis: Axes, env: Any, state: PyTree) -> None:
    _frame(axis, (-1.3, 1.3), (-1.3, 1.3))
    _rod(axis, 0, state.theta)
    axis.plot(0, 0, "ko")


def _cart_pole(axis: Axes, env: Any, state: PyTree) -> None:
    _frame(axis, (-2.6, 2.6), (-1, 2))
    axis.axhline(-0.15, color=_GROUND)
    axis.add_patch(Rectangle((state.x - 0.25, -0.15), 0.5, 0.3, color="black"))
    _rod(axis, state.x, state.theta)


def _mountain_car(axis: Axes, env: Any, state: PyTree) -> None:
    _frame(axis, (-1.25, 0.65), (-0.6, 0.6))
    road, goal = np.linspace(-1.2, 0.6), env.params.goal_position
    axis.plot(road, 0.45 * np.sin(3 * road), color=_GROUND)
    axis.plot(goal, 0.45 * np.sin(3 * goal), "*", color=_GOAL, markersize=14)
    axis.plot(state.position, 0.45 * np.sin(3 * state.position), "o", color=_BODY, markersize=12)


_KNOWN: dict[str, Callable[[Axes, Any, Any], None]] = {
    "PointRobot": _point_robot,
    "DeepSeaTreasure": _deep_sea,
    "Verifier": _verifier,
    "Pendulum": _pendulum,
    "CartPole": _cart_pole,
    "MountainCar": _mountain_car,
    "ContinuousMountainCar": _mountain_car,
}
