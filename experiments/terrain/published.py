"""The joystick task with legged_gym's reward (Rudin et al., arXiv 2109.11978), for `ppo`. All else is the same.

Its term for collisions is left out, since only the feet collide here.
"""

import jax.numpy as jnp
from jax import Array

from purejaxgdpo.envs.tasks import joystick
from purejaxgdpo.envs.tasks.legged import State


def without_air_time(now: joystick.Moment) -> Array:
    accelerations = (now.joint_speeds - now.before.qvel[6:]) / joystick.Joystick.dt
    return (
        jnp.exp(-jnp.sum((now.velocity[:2] - now.command[:2]) ** 2) / 0.25)
        + 0.5 * jnp.exp(-((now.spin[2] - now.command[2]) ** 2) / 0.25)
        + 2 * joystick.bounce(now)
        + 0.05 * joystick.wobble(now)
        + 1e-5 * joystick.torque(now)
        - 2.5e-7 * jnp.sum(accelerations**2)
        + 0.01 * joystick.action_change(now)
    )


class LeggedGym(joystick.Joystick):
    def reset(self, rng: Array) -> State:
        state = super().reset(rng)
        return state.replace(info=state.info | {"air_times": jnp.zeros(len(self.robot.feet))})

    def step(self, state: State, action: Array) -> State:
        after = super().step(state, action)
        is_down = after.obs["privileged_state"][-len(self.robot.feet) :] < joystick.ON_THE_GROUND
        air_times = state.info["air_times"]
        is_moving = jnp.linalg.norm(state.info["command"][:2]) > 0.1
        landings = jnp.sum((air_times + self.dt - 0.5) * is_down * (air_times > 0)) * is_moving
        reward = {"reward": jnp.maximum(after.reward["reward"] + landings, 0.0)}
        return after.replace(reward=reward, info=after.info | {"air_times": (air_times + self.dt) * ~is_down})


def make(robot: str, terrain: str) -> LeggedGym:
    return LeggedGym(robot, terrain=terrain, terms={"reward": without_air_time}, task=["reward"])
