"""The tasks that have a published return for PPO, and the runs that are set beside it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Row(NamedTuple):
    title: str
    published: str
    table: Mapping[str, Any]  # The experiment, without its algorithm.
    algorithms: tuple[str, ...] = ("ppo",)


def _table(env: str, seeds: int, steps: int, **more: Any) -> dict[str, Any]:
    return {"env": env, "seeds": seeds, "preset_size": "cpu", **more, "config": {"total_steps": steps}}


BOTH = ("ppo", "gdpo")
_REJAX = {"num_envs": 32, "rollout_steps": 32, "epochs": 9, "minibatches": 2, "learning_rate": 0.000257}
_REJAX |= {"anneal_learning_rate": False, "gamma": 0.995, "entropy_coef": 0.01, "total_steps": 5_242_880}
_GENERALIZED = _table("brax/hopper", 4, 0, env_options={"backend": "generalized"}) | {"config": _REJAX}
CLASSIC = {
    "cartpole": Row("CartPole-v1", "500", _table("gymnax/CartPole-v1", 5, 150_000), BOTH),
    "pendulum": Row("Pendulum-v1", "−130", _table("gymnax/Pendulum-v1", 5, 1_000_000, eval_episodes=1024), BOTH),
    "mountain-car": Row(
        "MountainCarContinuous-v0", "92", _table("gymnax/MountainCarContinuous-v0", 5, 1_000_000), BOTH
    ),
    "breakout": Row("Breakout-MinAtar", "28; about 40", _table("gymnax/Breakout-MinAtar", 6, 10_000_000)),
    "hopper": Row("hopper, positional", "about 1,650 at 50M steps", _table("brax/hopper", 5, 5_000_000), BOTH),
    "hopper-generalized": Row("hopper, generalized", "2,522", _GENERALIZED),
}
# These take everything from the suite's preset, the budget too.
CONTROL_SUITE = {
    task: Row(task, published, {"env": f"playground/{task}", "seeds": 3, "preset_size": "cpu"})
    for task, published in {"CheetahRun": "747", "WalkerRun": "470", "WalkerStand": "976", "HopperStand": "156"}.items()
}
# The suite's tasks whose reward is 0 or 1. A swing-up must be found by luck, so it has more seeds.
SPARSE = (
    *("AcrobotSwingupSparse", "BallInCup", "CartpoleBalanceSparse", "CartpoleSwingupSparse", "FingerSpin"),
    *("FingerTurnEasy", "FingerTurnHard", "PendulumSwingup", "ReacherEasy", "ReacherHard"),
)


def experiments() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, row in (CLASSIC | CONTROL_SUITE).items():
        for algorithm in row.algorithms:
            yield f"{name}-{algorithm}", {"algorithm": algorithm, **row.table}
    for task in SPARSE:
        seeds = 4 if "Swingup" in task else 1
        yield f"{task}-ppo", {"algorithm": "ppo", "env": f"playground/{task}", "seeds": seeds, "preset_size": "cpu"}
