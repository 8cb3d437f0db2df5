"""A fork of GDPO with an adversarial motion prior (AMP; Peng et al., arXiv 2104.02180).

The robot follows a joystick in the style of a clip. A discriminator learns to tell the clip's transitions (+1) from the
policy's (−1), and gives the reward of one more group, `style`. That is a side group, so its weight sets itself.

purejaxgdpo train examples/amp.py --env examples/amp.py:make --env-options robot=go2.urdf motion=trot.csv
"""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from purejaxgdpo.algorithms import gdpo
from purejaxgdpo.algorithms.gdpo import policy
from purejaxgdpo.core import budget, configs, minibatches, moments, optimizers, training
from purejaxgdpo.core.contract import Metrics, Train
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.core.networks import Params
from purejaxgdpo.core.rewards import RewardGroups
from purejaxgdpo.core.settings import NonNegative, Positive
from purejaxgdpo.envs import Env, EnvLike, as_env, observations
from purejaxgdpo.envs.tasks import joystick
from purejaxgdpo.legged import clips
from purejaxgdpo.legged.reference import Reference

__all__ = ["Config", "check", "init", "make", "make_groups", "make_train", "policy", "update"]

PRESETS = "gdpo"
STYLE = "style"
STYLE_PULL = 2.0  # Once the task is learned, the style may pull harder than that, since it is what AMP is for.
STYLE_PRIORITY = 12.0  # Among the side groups. The others keep about their usual pull.


def make(robot: str, motion: str, top_speed: float | None = None) -> joystick.Joystick:
    """The joystick task without its hand-made gait, and with the clip as the robot would sense it."""
    terms = {name: term for name, term in joystick.TERMS.items() if name not in ("gait", "posture")}
    task = joystick.Joystick(robot, top_speed=top_speed, terms=terms)
    clip = Reference(clips.read(motion, task.robot)[:, task.robot.places[0]], task.dt)
    task.clip = np.hstack([-clip.rotations[:, 2], clip.qpos[:, 7:] - task.robot.pose[7:], clip.qvel[:, 6:]])
    return task


@configs.pytree
class Config(gdpo.Config):
    discriminator_rate: NonNegative = 3e-4  # Adam's step size for the discriminator.
    gradient_penalty: NonNegative = 10.0  # On the clip's transitions.
    style_weight: Positive | None = None  # The style's fixed weight in the task, as usual in AMP. None: automatic.


class State(gdpo.State):
    discriminator: Params
    discriminator_opt_state: optax.OptState


class Discriminator(nn.Module):
    @nn.compact
    def __call__(self, transition: Array) -> Array:
        hidden = nn.relu(nn.Dense(64)(transition))
        hidden = nn.relu(nn.Dense(64)(hidden))
        return nn.Dense(1)(hidden)[..., 0]


def sensors(env: Env) -> tuple[np.ndarray, np.ndarray]:
    """Where gravity and the joints' latest angles and speeds are in an observation, and their noise's deviations."""
    entries = range(3, 3 + env.source.clip.shape[1])
    slots = observations.slots(env)
    noise = np.resize(env.conditions.observation_noise, entries.stop)[entries]
    return np.array([slots.index(observations.Slot("obs", entry)) for entry in entries]), noise


def transitions(env: Env, before: Array, after: Array) -> Array:
    """Each state and the next, in units of the clip's own spread."""
    clip, (_, noise) = env.source.clip, sensors(env)
    spread = np.sqrt(clip.var(axis=0) + noise**2 + 0.05**2)
    return jnp.concatenate([(x - clip.mean(axis=0)) / spread for x in (before, after)], axis=-1)


def clip_transitions(env: Env, shape: tuple[int, ...], key: Array) -> Array:
    """With the sensors' noise, or the discriminator would know the clip by its lack."""
    frame_key, noise_key = jax.random.split(key)
    clip, (_, deviations) = jnp.asarray(env.source.clip), sensors(env)
    frames = jax.random.randint(frame_key, shape, 0, len(clip) - 1)
    noise = deviations * jax.random.normal(noise_key, (2, *shape, len(deviations)))
    return transitions(env, clip[frames] + noise[0], clip[frames + 1] + noise[1])


def make_groups(config: Config, env: Env) -> RewardGroups:
    groups = gdpo.make_groups(config, env)
    return groups.with_group(STYLE, is_task=False) if config.style_weight is None else groups


def check(config: Config, env: Env) -> None:
    if not isinstance(getattr(getattr(env, "source", None), "clip", None), np.ndarray):
        raise InputError("AMP needs a clip: --env amp.py:make --env-options robot=FILE motion=FILE.")
    gdpo.check(config, env, make_groups(config, env))


def init(config: Config, env: Env, key: Array) -> State:
    gdpo_key, discriminator_key = jax.random.split(key)
    discriminator = Discriminator().init(discriminator_key, clip_transitions(env, (), key))
    return State(
        **vars(gdpo.init(config, env, gdpo_key, make_groups(config, env))),
        discriminator=discriminator,
        discriminator_opt_state=optimizers.start(discriminator)[0],
    )


def style_reward(discriminator: Params, transition: Array) -> Array:
    return jnp.maximum(0.0, 1 - (Discriminator().apply(discriminator, transition) - 1) ** 2 / 4)


def discriminator_loss(
    discriminator: Params, config: Config, samples: tuple[Array, Array, Array]
) -> tuple[Array, Metrics]:
    of_clip, of_policy, valid = samples
    judge = partial(Discriminator().apply, discriminator)
    clip_scores, slopes = jax.vmap(jax.value_and_grad(judge))(of_clip)
    misses = (clip_scores - 1) ** 2 + valid * (judge(of_policy) + 1) ** 2
    return jnp.mean(misses + config.gradient_penalty / 2 * jnp.sum(slopes**2, axis=1)), {}


def fit_discriminator(config: Config, state: State, samples: tuple[Array, ...], key: Array) -> tuple[State, Metrics]:
    """One pass over the batch."""
    rate, clip_norm = config.discriminator_rate, config.max_grad_norm
    step = partial(optimizers.step, (discriminator_loss,), (config,), rate, clip_norm, names=("discriminator",))
    learner = (state.discriminator,), (state.discriminator_opt_state,)
    learner, metrics = minibatches.train(step, learner, samples, key, epochs=1, minibatches=config.minibatches)
    (discriminator,), (opt_state,) = learner
    return state.replace(discriminator=discriminator, discriminator_opt_state=opt_state), metrics


def update(config: Config, env: Env, state: State, key: Array, iteration: Array) -> tuple[State, Metrics]:
    rollout_key, clip_key, discriminator_key, shuffle_key = jax.random.split(key, 4)
    clock = budget.clock(config, env, iteration)
    groups = make_groups(config, env)
    state, steps = gdpo.roll_out(config, env, gdpo.make_networks(config, env, groups), state, rollout_key)

    places, _ = sensors(env)
    of_policy = transitions(env, steps.observation[..., places], steps.next_observation[..., places])
    style = steps.valid * style_reward(state.discriminator, of_policy)
    rewards = gdpo.group_rewards(config, env, groups, steps)
    if config.style_weight is None:
        rewards = rewards.at[..., groups.names.index(STYLE)].set(style)
        pull = STYLE_PULL if config.side_pull is None else config.side_pull
        config = config.replace(side_pull=pull, group_weights={STYLE: STYLE_PRIORITY, **config.group_weights})
    else:  # As a cost, like the task's other terms.
        rewards = rewards.at[..., groups.names.index("track_velocity")].add(config.style_weight * (style - 1))

    samples = clip_transitions(env, steps.valid.shape, clip_key), of_policy, steps.valid
    state, discriminator_metrics = fit_discriminator(config, state, samples, discriminator_key)
    state, metrics = gdpo.learn(config, env, groups, state, steps, rewards, clock, shuffle_key)
    return state, metrics | discriminator_metrics | {"style_reward": moments.mean(style, steps.valid)}


def make_train(config: Config, env: EnvLike) -> Train:
    configs.require(config, Config)
    return training.train_function(config, as_env(env), init, update, check)
