"""Small environments whose right answers are known."""

import jax
import jax.numpy as jnp

from purejaxgdpo.envs import Box, Discrete, Env, Step


class Counter(Env):
    """Observes its step count, and pays 1 a step. It falls at step `falls_at`, and turns NaN at step `nan_at`."""

    def __init__(self, limit=5, falls_at=0, nan_at=0):
        self.reward_weights = {"one": 1.0, "count": 0.0}
        self.action_space, self.max_steps = Discrete(2), limit
        self.falls_at, self.nan_at = falls_at, nan_at

    def reset(self, key):
        return jnp.int32(0), jnp.zeros(1)

    def step(self, key, state, action):
        count = state + 1
        observation = jnp.where(count == self.nan_at, jnp.nan, count)[None]
        return Step(count, observation, {"one": 1.0, "count": count}, count == self.falls_at)


class ShortOrLong(Counter):
    """Action 0 ends the episode after 3 steps, and action 1 after 10."""

    def step(self, key, state, action):
        return super().step(key, state, action)._replace(terminated=state + 1 >= jnp.where(action == 0, 3, 10))


class Bandit(Env):
    """Continuous actions in lopsided bounds. `terms(action, key)` gives the rewards."""

    def __init__(self, terms, ends=False, limit=8):
        self.rewards, self.ends, self.max_steps = terms, ends, limit
        self.action_space = Box((-1.0, 2.0), (3.0, 2.5))
        self.reward_weights = dict.fromkeys(terms(jnp.zeros(2), jax.random.key(0)), 1.0)

    def reset(self, key):
        return jnp.zeros(0), jax.random.normal(key, (3,))  # An empty array, as in MJX's states.

    def step(self, key, state, action):
        reward_key, end_key, observation_key = jax.random.split(key, 3)
        ended = self.ends & (jax.random.uniform(end_key) < 0.2)
        return Step(state, jax.random.normal(observation_key, (3,)), self.rewards(action, reward_key), ended)


def flaky():
    """One step in twenty pays NaN."""
    return Bandit(lambda a, key: {"gain": jnp.where(jax.random.uniform(key) < 0.05, jnp.nan, a[0]), "cost": -a[1]})


class Privileged(Bandit):
    """Only the critic sees `privileged_state`."""

    def __init__(self):
        super().__init__(lambda action, key: {"gain": action[0]})

    def reset(self, key):
        return (), self._observe(key)

    def step(self, key, state, action):
        return super().step(key, state, action)._replace(observation=self._observe(key))

    def _observe(self, key):
        values = 3 + 2 * jax.random.normal(key, (7,))
        return {"privileged_state": values[:4], "state": values[4:6], "goal": values[6]}


class TinyMDP(Env):
    """Two states and two actions; the action chooses the next state."""

    REWARDS = ((4.0, 5.0), (7.0, 3.0))

    def __init__(self):
        self.reward_weights, self.action_space, self.max_steps = {"reward": 1.0}, Discrete(2), 4

    def reset(self, key):
        return jnp.int32(0), jax.nn.one_hot(0, 2)

    def step(self, key, state, action):
        return Step(action, jax.nn.one_hot(action, 2), {"reward": jnp.array(self.REWARDS)[state, action]}, False)


def planted():
    """Two camps in conflict, a loud and a quiet term in each; a sparse term of its own; and two dead ones."""

    def terms(action, key):
        noise, rare = 0.2 * jax.random.normal(key, (2,)), jax.random.uniform(key) < 0.02
        return {
            "fast": 100 * action[0],
            "far": 0.01 * (action[0] + noise[0]),
            "heat": -action[0],
            "wear": -1e-3 * (action[0] + noise[1]),
            "crash": -5.0 * rare * action[1],
            "alive": 1.0,
            "unused": 0.0,
        }

    return Bandit(terms)


def faulty():
    """Terms from which the reward weights can make each fault that the diagnosis knows."""

    def terms(action, key):
        rare = jax.random.uniform(key) < 0.003
        return {"gain": action[0] - 1, "traded": -0.5 * action[0], "spiky": rare * 0.1}

    return Bandit(terms)


def cased(v=1.0, V=1.0):
    env = Bandit(lambda action, key: {"v": action[0], "V": action[1]})
    env.reward_weights = {"v": v, "V": V}
    return env


def spectral():
    return Bandit(lambda action, key: {"pay": jnp.fft.fft(action)[0].real})


class Dropped(Counter):
    """A ball that reaches the ground after 40 steps. Only then does a cube root count, and little."""

    def __init__(self):
        super().__init__(limit=100)

    def reset(self, key):
        return jnp.float32(40), jnp.zeros(1)

    def step(self, key, height, action):
        return Step(height - 1, height[None], {"one": 1e-4 * jnp.cbrt(jnp.minimum(height, 0)), "count": 0.0}, False)


class Heater(Env):
    """It pays its output x, from −1 to 1, and loses x² of `unit` joules. Its two `draw`s differ."""

    def __init__(self, unit=1.0):
        self.reward_weights = {"output": 1.0, "loss": 0.0, "draw": 0.0}
        self.action_space, self.max_steps, self.unit = Box(-1.0, 1.0, (2,)), 8, unit

    def reset(self, key):
        return (), jnp.zeros(1)

    def step(self, key, state, action):
        rewards = {"output": action[0], "loss": self.unit * action[0] ** 2, "draw": action[0]}
        return Step((), jnp.zeros(1), rewards, False, metrics={"fan": action[1] / self.unit, "draw": 2 * action[0]})


class Ledge(Env):
    """Each step pays `alive` and costs about 1. The further it leans, the likelier it falls, and the faster it goes."""

    def __init__(self, alive=0.2):
        self.reward_weights = {"alive": alive, "effort": 1.0}
        self.action_space, self.max_steps = Box(-1.0, 1.0, (1,)), 40

    def reset(self, key):
        return (), jnp.zeros(1)

    def step(self, key, state, action):
        falls = jax.random.uniform(key) < 0.5 * jnp.maximum(action[0] - 0.5, 0)
        rewards = {"alive": 1.0, "effort": -1 - 0.01 * action[0] ** 2}
        return Step((), jnp.zeros(1), rewards, falls, metrics={"speed": action[0]})


class Dial(Env):
    """One step. Two terms pull the action a to ±0.5, so the front is every a between them. Both have awkward names."""

    def __init__(self):
        self.reward_weights = {"</script><b>up": 1.0, "it's down, ok": 1.0}
        self.action_space, self.max_steps = Box(-1.0, 1.0, (1,)), 1

    def reset(self, key):
        return jnp.zeros(()), jax.random.normal(key, (1,))

    def step(self, key, state, action):
        costs = -((action[0] - 0.5) ** 2), -((action[0] + 0.5) ** 2)
        return Step(state, jnp.zeros(1), dict(zip(self.terms, costs, strict=True)), True, metrics={"dial": action[0]})


class Cue(Env):
    """Shows a sign on its first step only, and pays for repeating it on its last."""

    def __init__(self, length=4):
        self.reward_weights, self.action_space, self.max_steps = {"right": 1.0, "calm": 1.0}, Box(-1, 1, (1,)), length

    def reset(self, key):
        sign = jax.random.rademacher(key, (), jnp.float32)
        return (sign, 0), jnp.array([sign, 0.0])

    def step(self, key, state, action):
        sign, time = state[0], state[1] + 1
        last = time == self.max_steps
        rewards = {"right": last * sign * action[0], "calm": -0.01 * action[0] ** 2}
        return Step((sign, time), jnp.array([0.0, time / self.max_steps]), rewards, last)


class Echo(Env):
    """Observes its clock and the action that reached it. A step succeeds while the difficulty is below `skill`."""

    difficulty = progress = 1.0

    def __init__(self, skill=2.0):
        self.reward_weights, self.action_space, self.max_steps = {"one": 1.0}, Box(-9, 11, (1,)), 4
        self.skill = skill

    def reset(self, key):
        return (0, self.difficulty), self._observe(0, jnp.zeros(1))

    def step(self, key, state, action):
        time, at_reset = state[0] + 1, state[1]
        metrics = {"success": 1.0 * (self.difficulty < self.skill), "at_reset": at_reset, "progress": self.progress}
        return Step((time, at_reset), self._observe(time, action), {"one": 1.0}, False, metrics=metrics)

    def _observe(self, time, action):
        return {"state": jnp.array([time, action[0]]), "privileged_state": jnp.array([1.0 * time])}


class Camera(Bandit):
    """Two pictures around a vector, and a discrete part."""

    observation_categories = {"digits": 3}  # noqa: RUF012

    def __init__(self):
        super().__init__(lambda action, key: {"gain": action[0], "cost": -action[1]})

    def reset(self, key):
        return (), self._observe(key)

    def step(self, key, state, action):
        return super().step(key, state, action)._replace(observation=self._observe(key))

    def _observe(self, key):
        shapes = {"camera": (21, 20, 2), "joints": (3,), "map": (2, 5), "privileged_state": (3, 3)}
        parts = {name: jax.random.normal(key, shape) for name, shape in shapes.items()}
        return parts | {"digits": jax.random.randint(key, (2,), 0, 3)}


class Runner(Env):
    """Its first action is its speed, which should be 0.5. With the second beyond 0.6 it soon falls.

    All terms are costs in raw units, so the reward as written pays for falling, or else for standing still.
    """

    task = ("tracking",)

    def __init__(self, can_fall=True):
        self.reward_weights = {"tracking": 1.0, "watts": 1.0, "jerk": 1.0}
        self.action_space, self.max_steps, self.can_fall = Box(-1.0, 1.0, (2,)), 50, can_fall

    def reset(self, key):
        return jnp.zeros(2), jnp.zeros(1)

    def step(self, key, last_action, action):
        speed, lean = action
        noise_key, fall_key = jax.random.split(key)
        rewards = {
            "tracking": -jnp.abs(speed + 0.1 * jax.random.normal(noise_key) - 0.5),
            "watts": -20 - 300 * speed**2,
            "jerk": -1e-3 * jnp.sum((action - last_action) ** 2),
        }
        falls = self.can_fall & (lean > 0.6) & (jax.random.uniform(fall_key) < 0.5)
        return Step(action, jnp.zeros(1), rewards, falls, metrics={"speed": speed})


class Gauge(Heater):
    """Its metric is 0 on every fourth step, and `other` on the rest."""

    def __init__(self, other="inf"):
        super().__init__()
        self.other = float(other)

    def reset(self, key):
        return jnp.int32(0), jnp.zeros(1)

    def step(self, key, state, action):
        metrics = {"heat": jnp.where(state % 4 == 0, 0.0, self.other)}
        return super().step(key, (), action)._replace(state=state + 1, metrics=metrics)


def careful():
    """A bump that high gains avoid, and a goal that is out of reach."""

    def terms(action, key):
        return {"gain": action[0], "bump": -1.0 * (action[0] < 0), "goal": 0.0, "effort": -action[1]}

    return Bandit(terms)


class Overheating(Env):
    """Each step pays 1, and is hotter than the last whatever it does. A position under −1 is a fall."""

    def __init__(self):
        self.reward_weights, self.action_space, self.max_steps = {"running": 1.0}, Box(-1.0, 1.0, (1,)), 50

    def reset(self, key):
        return jnp.zeros(2), jnp.zeros(2)

    def step(self, key, state, action):
        state = jnp.array([jnp.minimum(state[0] + 0.2 * action[0], 1), state[1] + 0.02])
        return Step(state, state, {"running": 1.0}, state[0] < -1, metrics={"heat": state[1]})


class Shore(Env):
    """A prize lies 25 steps inland, and the sea 5 steps the other way. Each step costs time, which drowning saves."""

    task = ("prize", "time")

    def __init__(self):
        self.reward_weights = {"prize": 1.0, "time": 1.0, "effort": 1.0}
        self.action_space, self.max_steps = Box(-1.0, 1.0, (1,)), 100

    def reset(self, key):
        place = 0.05 * jax.random.normal(key, (1,))
        return place, place

    def step(self, key, place, action):
        place += 0.1 * action
        has_won, has_drowned = place[0] > 2.5, place[0] < -0.5
        rewards = {"prize": 10.0 * has_won, "time": -0.1, "effort": -0.01 * action[0] ** 2}
        return Step(place, place, rewards, has_won | has_drowned, metrics={"drowned": 1.0 * has_drowned})


class Beacon(Env):
    """The task pays only at a spot 50 steps away, which no random walk finds. A side term shows the way."""

    task = ("arrived", "time")

    def __init__(self, time=0.0):
        self.reward_weights = {"arrived": 1.0, "time": time, "closer": 1.0, "effort": 1.0}
        self.action_space, self.max_steps = Box(-1.0, 1.0, (2,)), 100

    def reset(self, key):
        angle = 2 * jnp.pi * jax.random.uniform(key)
        place = 5 * jnp.array([jnp.cos(angle), jnp.sin(angle)])
        return place, place

    def step(self, key, before, action):
        place = before + 0.1 * action
        distance = jnp.linalg.norm(place)
        rewards = {"arrived": 1.0 * (distance < 0.3), "time": -1.0, "closer": jnp.linalg.norm(before) - distance}
        return Step(place, place, rewards | {"effort": -0.01 * jnp.sum(action**2)}, distance < 0.3)


def spoiled(value="nan"):
    return Bandit(lambda action, key: {"gain": action[0], "spoiled": float(value) + 0 * action[0]})


class Corridor(Env):
    """Its only reward lies 40 steps away in episodes of 100, which no random walk reaches."""

    def __init__(self):
        self.reward_weights, self.action_space, self.max_steps = {"goal": 1.0}, Box(-1.0, 1.0, (1,)), 100

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, place, action):
        place = jnp.maximum(place + 0.1 * action, -0.5)
        return Step(place, place, {"goal": 1.0 * (place[0] > 4)}, place[0] > 4)


def swaying():
    """The first action should be 2, where doing nothing gives 1. Moving rocks it a little, and so does chance."""

    def terms(action, key):
        sway = (0.01 + 0.03 * jnp.abs(action[0] - 1)) * jnp.abs(jax.random.normal(key))
        return {"speed": -jnp.abs(action[0] - 2), "level": -sway, "watts": -((action[0] - 1) ** 2)}

    env = Bandit(terms)
    env.task = ("speed", "level")
    return env


def two_aims():
    """The first action should be 2, where doing nothing gives 1, and the second as high as can be."""

    def terms(action, key):
        return {"speed": -jnp.abs(action[0] - 2), "height": 10 * action[1], "watts": -((action[0] - 1) ** 2)}

    env = Bandit(terms)
    env.task = ("speed", "height")
    return env
