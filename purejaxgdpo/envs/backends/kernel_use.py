"""Which kernels an environment's episodes run on."""

import functools

import jax

from purejaxgdpo import kernels
from purejaxgdpo.envs.protocol import Env, runtime
from purejaxgdpo.envs.rollout import stepping


def programs(env: Env) -> dict[str, list[kernels.Program]]:
    """The programs in a reset and in a step."""
    key = jax.eval_shape(jax.random.key, 0)
    reset, episode = jax.make_jaxpr(functools.partial(stepping.begin, env), return_shape=True)(key)
    step = jax.make_jaxpr(lambda episode, key: stepping.advance(env, episode, env.action_space.random(key), key, 1))(
        episode, key
    )
    return {"reset": list(kernels.programs_in(reset.jaxpr)), "step": list(kernels.programs_in(step.jaxpr))}


def build(env: Env) -> bool:
    """Compile and check them now, and not in the middle of another compilation. Gives whether a step runs as one."""
    wanted = runtime(env).kernel
    if wanted is False:
        return False
    found = programs(env)
    for program in (*found["step"], *found["reset"]):  # One compiles in the background while the next is translated.
        program.start_building()
    built = {name: [program.kernel(bool(wanted)) for program in own] for name, own in found.items()}
    return bool(built["step"]) and all(built["step"])
