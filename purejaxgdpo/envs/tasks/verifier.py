"""Token generation, scored by verifiers when the reply ends.

The prompt is a few digits. A good reply is `<answer> d </answer> <end>`, where d is the largest of them.
The policy sees only the first digit, and one more for each `<think>` token that it writes before its answer.
So a correct answer needs a longer reply, and the easy rewards, for format and length, pull against the hard one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxgdpo.core.settings import Count, coerce
from purejaxgdpo.core.spaces import Discrete
from purejaxgdpo.envs.protocol import Env, Step

THINK, OPEN, CLOSE, END, FIRST_DIGIT = range(5)
EMPTY = -1
SHORTEST = 4  # Tokens in a well-formed reply with no thinking.


class State(NamedTuple):
    prompt: Array
    reply: Array
    length: Array


class Verifier(Env):
    """Each verifier pays from 0 to 1.

    correct: the reply's last digit is the answer. format: a fifth for each part that is in place, counted back from
    the end. length: less for each token past the shortest good reply.
    """

    task = ("*",)  # Its score is the reward as written.
    endings = "goals"

    def __init__(self, base: int = 4, digits: int = 3) -> None:
        self.base = coerce(Count, base, "env_options.base")
        self.digits = coerce(Count, digits, "env_options.digits")
        self.reward_weights = dict.fromkeys(("correct", "format", "length"), 1.0)
        self.action_space = Discrete(FIRST_DIGIT + self.base)
        self.max_steps = self.longest = SHORTEST + self.digits + 1

    def reset(self, key: Array) -> tuple[State, Array]:
        state = State(
            jax.random.randint(key, (self.digits,), 0, self.base), jnp.full(self.longest, EMPTY), jnp.int32(0)
        )
        return state, self._observe(state)

    def step(self, key: Array, state: State, action: Array) -> Step:
        after = State(state.prompt, state.reply.at[state.length].set(action), state.length + 1)
        ended = (action == END) | (after.length == self.longest)  # Running out of tokens is part of the task.
        rewards = {name: jnp.where(ended, score, 0.0) for name, score in self._verify(after).items()}
        return Step(after, self._observe(after), rewards, ended)

    def _verify(self, state: State) -> dict[str, Array]:
        positions = jnp.arange(self.longest)
        last_digit = state.reply[jnp.argmax(jnp.where(state.reply >= FIRST_DIGIT, positions, -1))] - FIRST_DIGIT
        thoughts = state.length - SHORTEST
        tail = jax.lax.dynamic_slice(
            jnp.pad(state.reply, (SHORTEST, 0), constant_values=EMPTY), (state.length,), (SHORTEST,)
        )
        in_place = jnp.minimum(tail[::-1], FIRST_DIGIT) == jnp.array([END, CLOSE, FIRST_DIGIT, OPEN])
        only_thoughts_before = jnp.all((positions >= thoughts) | (state.reply == THINK))
        return {
            "correct": last_digit == state.prompt.max(),
            "format": jnp.cumprod(jnp.append(in_place, only_thoughts_before)).mean(),
            "length": 1 - jnp.maximum(thoughts, 0) / (self.longest - SHORTEST),
        }

    def _observe(self, state: State) -> Array:
        """The digits read so far, the last token, and the reply's length."""
        read = jnp.arange(self.digits) <= jnp.sum(state.reply == THINK)
        last = jnp.where(state.length > 0, state.reply[state.length - 1], THINK)
        prompt = jax.nn.one_hot(state.prompt, self.base) * read[:, None]
        return jnp.concatenate(
            [prompt.ravel(), jax.nn.one_hot(last, self.action_space.size), state.length[None] / self.longest]
        )
