"""Domain randomisation: each episode gets a model of its own, by random factors or by the task's own randomiser."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxgdpo.core.errors import InputError, match_keys
from purejaxgdpo.core.settings import Positive, coerce

Ranges = Mapping[str, tuple[float, float]]
_TABLE_SIZE = 1024


class Randomizer(NamedTuple):
    draw: Callable[[Any, Array], dict[str, Array]]  # From the source and a key: what this episode's state holds.
    apply: Callable[[Any, Mapping[str, Array]], Any]  # From the source and that: this episode's source.
    description: str = "its own randomised models"


def option(table: Any) -> Ranges | bool:
    """True stands for the task's own randomiser."""
    if not isinstance(table, Mapping):
        return coerce(bool, table, "env_options.randomize, unless it is a table of ranges,")
    table = coerce(Mapping[str, tuple[Positive, ...]], table, "env_options.randomize")
    table = match_keys(table, ("mass", "friction", "gains"), "quantity to randomise:")
    for name, bounds in table.items():
        if len(bounds) != 2 or bounds[0] > bounds[1]:
            raise InputError(f"env_options.randomize.{name} must be a lowest and a highest factor, such as [0.8, 1.2].")
    return table


def randomizer(chosen: Ranges | bool | None, own: Callable[..., Any] | None = None) -> Randomizer | None:
    """`own(model, keys)` gives a model for each key, and their `in_axes`, as Brax and Playground have it."""
    if isinstance(chosen, Mapping):
        ranges = ", ".join(f"{name} ×{low:g} to ×{high:g}" for name, (low, high) in chosen.items())
        return Randomizer(lambda source, key: draw(source, chosen, key), varied, f"random {ranges}")
    if chosen and own is None:
        raise InputError(
            "randomize = true takes the task's own randomiser, and this one has none. Give ranges, as in "
            "randomize.mass = [0.8, 1.2], or define domain_randomize(model, rng) in your file."
        )
    return of_models(_one_or_a_table(own)) if chosen and own else None


def _one_or_a_table(own: Callable[..., Any]) -> Callable[[Any, Array], tuple[Any, Any]]:
    """A new model for each key. A function that can't be traced is run once instead, as Playground runs it."""
    tables: list[tuple[Any, Any]] = []

    def models(model: Any, key: Array) -> tuple[Any, Any]:
        with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            if not tables:
                return own(model, jax.random.key_data(key)[None])
        if not tables:
            with jax.core.eval_context():
                tables.append(own(model, jax.random.split(jax.random.PRNGKey(0), _TABLE_SIZE)))
        return tables[0]

    return models


def of_models(models: Callable[[Any, Array], tuple[Any, Any]]) -> Randomizer:
    """Each episode takes one of a batch of models. Its state holds only the arrays in which they differ."""

    def draw_one(source: Any, key: Array) -> dict[str, Array]:
        batch, in_axes = models(model_of(source), key)
        layout: Any = jax.tree.structure(batch)
        arrays, axes = jax.tree.leaves(batch), layout.flatten_up_to(in_axes)
        return {
            str(index): jax.random.choice(jax.random.fold_in(key, 1), array, axis=axis)
            for index, (array, axis) in enumerate(zip(arrays, axes, strict=True))
            if axis is not None
        }

    def apply(source: Any, drawn: Mapping[str, Array]) -> Any:
        arrays, layout = jax.tree.flatten(model_of(source))
        return with_model(source, jax.tree.unflatten(layout, (drawn.get(str(i), x) for i, x in enumerate(arrays))))

    return Randomizer(draw_one, apply)


def model_of(source: Any) -> Any:
    return next(iter(_models(source).values()))


def _models(source: Any) -> dict[str, Any]:
    """The attributes that hold its Brax or MJX model."""
    kinds = {
        name: (type(x).__module__.partition(".")[0], type(x).__name__) for name, x in vars(unwrapped(source)).items()
    }
    names = [name for name, kind in kinds.items() if kind in (("brax", "System"), ("mujoco", "Model"))]
    models = {name: vars(unwrapped(source))[name] for name in names}
    declared = next((models[name] for name in ("sys", "_mjx_model") if name in models), None)
    models = {name: x for name, x in models.items() if declared is None or x is declared}
    if len(set(map(id, models.values()))) != 1:
        found = f"several: {', '.join(models)}. Call the one that it steps `sys`" if models else "none"
        raise InputError(
            f"To change its physics, an environment needs a Brax or MJX model as an attribute. It has {found}."
        )
    return models


def draw(source: Any, chosen: Ranges, key: Array) -> dict[str, Array]:
    """A factor for each body's mass, one for all friction, and one for each actuator's gain."""
    model = model_of(source)
    shapes = {"friction": (), "gains": (model.nu,), "mass": (model.nbody,)}
    return {
        name: jax.random.uniform(jax.random.fold_in(key, stream), shape, minval=chosen[name][0], maxval=chosen[name][1])
        for stream, (name, shape) in enumerate(shapes.items())
        if name in chosen
    }


def varied(source: Any, factors: Mapping[str, Array]) -> Any:
    """A copy of a Brax or Playground environment, wrappers included, whose model has the factors applied."""
    model = _vary_mujoco(model_of(source), factors)
    is_brax = type(model).__name__ == "System"
    return with_model(source, _vary_brax(model, factors, source.backend) if is_brax else model)


def scaled(source: Any, factors: Mapping[str, Array]) -> Any:
    """`varied`, with one factor for the mass of all bodies."""
    masses = {"mass": jnp.full(model_of(source).nbody, factors["mass"])} if "mass" in factors else {}
    return varied(source, {**factors, **masses})


def unwrapped(source: Any) -> Any:
    return getattr(source, "unwrapped", source)


def with_attributes(source: Any, attributes: Mapping[str, Any]) -> Any:
    """A copy, wrappers included, whose innermost environment has these."""
    clone = object.__new__(type(source))
    vars(clone).update(vars(source))
    vars(clone).update(attributes if source is unwrapped(source) else {"env": with_attributes(source.env, attributes)})
    return clone


def with_model(source: Any, model: Any) -> Any:
    inner = unwrapped(source)
    changes = dict.fromkeys(_models(source), model)
    if getattr(getattr(inner, "_get_obs", None), "__module__", "").startswith("brax.envs."):
        changes["_get_obs"] = inner._get_obs  # Brax's humanoids observe the model's masses, which a real robot can't.
    return with_attributes(source, changes)


def _vary_mujoco(model: Any, factors: Mapping[str, Array]) -> Any:
    if "mass" in factors:
        mass = model.body_mass * factors["mass"]
        subtrees = np.eye(model.nbody, dtype=np.float32)
        for body in range(model.nbody - 1, 0, -1):
            subtrees[int(model.body_parentid[body])] += subtrees[body]
        inertia = model.body_inertia * factors["mass"][:, None]
        model = model.replace(body_mass=mass, body_inertia=inertia, body_subtreemass=jnp.sum(subtrees * mass, axis=1))
    if "friction" in factors:
        friction = factors["friction"]
        model = model.replace(
            geom_friction=model.geom_friction * friction, pair_friction=model.pair_friction * friction
        )
    if "gains" in factors:  # The bias too: for a position servo it holds −Kp and −Kv.
        gains = factors["gains"][:, None]
        model = model.replace(
            actuator_gainprm=model.actuator_gainprm * gains, actuator_biasprm=model.actuator_biasprm * gains
        )
    return model


def _vary_brax(system: Any, factors: Mapping[str, Array], backend: str) -> Any:
    """Brax's own pipelines read their own copies of the masses and gains."""
    if "mass" in factors:
        mass, inertia = system.link.inertia.mass, system.link.inertia.i
        if backend in ("spring", "positional"):
            # These use mass^(1 − scale), where the scale is often 1. Apply the factor to what they really use.
            mass **= 1 - system.spring_mass_scale
            inertia = jax.vmap(jnp.diag)(jnp.diagonal(inertia, axis1=1, axis2=2) ** (1 - system.spring_inertia_scale))
            system = system.replace(spring_mass_scale=0.0, spring_inertia_scale=0.0)
        by_link = factors["mass"][1:]  # Body 0 is the world.
        system = system.tree_replace(
            {"link.inertia.mass": mass * by_link, "link.inertia.i": inertia * by_link[:, None, None]}
        )
    if "gains" in factors:  # Not the gear, which would move a servo's set point.
        scaled = {name: getattr(system.actuator, name) * factors["gains"] for name in ("gain", "bias_q", "bias_qd")}
        system = system.replace(actuator=system.actuator.replace(**scaled))
    return system
