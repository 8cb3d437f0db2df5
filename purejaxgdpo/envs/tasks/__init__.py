"""Built-in tasks whose reward terms really conflict."""

from collections.abc import Mapping
from typing import Any

from purejaxgdpo.envs import options as env_options
from purejaxgdpo.envs.protocol import Env
from purejaxgdpo.envs.tasks import velocity
from purejaxgdpo.envs.tasks.deep_sea_treasure import DeepSeaTreasure
from purejaxgdpo.envs.tasks.point_robot import PointRobot
from purejaxgdpo.envs.tasks.verifier import Verifier

_SIMPLE: dict[str, type[Env]] = {"point-robot": PointRobot, "deep-sea-treasure": DeepSeaTreasure, "verifier": Verifier}


def names() -> list[str]:
    return [*_SIMPLE, *(f"{robot}-velocity" for robot in velocity.ROBOTS)]


def terms(name: str) -> tuple[str, ...]:
    return _SIMPLE[name]().terms if name in _SIMPLE else velocity.TERMS


def make(name: str, options: Mapping[str, Any], common: env_options.Common) -> Env:
    if name in _SIMPLE:
        return _SIMPLE[name](**env_options.matched(options, env_options.defaults_of(_SIMPLE[name])))
    return velocity.make(name.removesuffix("-velocity"), options, common)
