"""An environment's left-right mirror: from how it is declared to the `Symmetry` of its flat observation and action."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from purejaxgdpo.core.errors import InputError, match
from purejaxgdpo.core.networks.mirrors import Mirror, Symmetry
from purejaxgdpo.core.spaces import Box, Space
from purejaxgdpo.envs import observations
from purejaxgdpo.envs.observations import Slot
from purejaxgdpo.envs.probe import mirror_check, sides
from purejaxgdpo.envs.protocol import Env, run_with
from purejaxgdpo.envs.sim2real.conditions import Conditioned
from purejaxgdpo.envs.sim2real.randomization import unwrapped
from purejaxgdpo.envs.wrappers import innermost, layers


def declaration(env: Env) -> Mapping[str, Any] | None:
    """The attribute `mirror` of the environment, or of the library's own inside it, if that is a table."""
    source = getattr(innermost(env), "source", None)
    holders: list[Any] = [*layers(env), source, unwrapped(source)]
    return next((x.mirror for x in holders if isinstance(getattr(x, "mirror", None), Mapping)), None)


def mirrored(env: Env, check: bool = True) -> Env:
    """Check `env`'s declared mirror against its simulator, switch it on, and give `env`. `make` does this itself."""
    if (declared := declaration(env)) is None:
        raise InputError(
            'mirror = true needs an environment that declares its mirror: an attribute mirror = {"observation": '
            '[...], "action": [...]}, with a name for each entry, and a - before those that change their sign.'
        )
    if set(declared) != {"observation", "action"}:
        raise InputError(f"mirror must have the keys observation and action, and it has {list(declared)}.")
    if check:
        plain = env.inner if isinstance(env, Conditioned) else env
        mirror_check.check(plain, symmetry(plain, declared), labels(plain, declared))
    run_with(env, symmetry=symmetry(env, declared))
    return env


def symmetry(env: Env, declared: Mapping[str, Any]) -> Symmetry:
    slots, seen = observations.slots(env), env.actor_inputs
    sizes = Counter(slot.key for slot in slots if not slot.age)
    parts = {key: _parsed(x, sizes[key], _title(key)) for key, x in _by_key(declared["observation"], sizes).items()}
    if lacking := [slot.key for slot in slots[:seen] if slot.key not in parts]:
        raise InputError(f"mirror says nothing of {lacking[0]!r}, which the actor sees. Add it, or set mirror = false.")
    places, twins, signs = {slot: place for place, slot in enumerate(slots)}, [], []
    for place, slot in enumerate(slots):
        part = parts.get(slot.key)
        twins.append(places.get(slot._replace(entry=part.twins[slot.entry]), len(slots)) if part else place)
        signs.append(part.signs[slot.entry] if part else 1)
        if place < seen <= twins[-1]:
            raise InputError(
                f"The actor sees entry {slot.entry} of {slot.key!r} and not its mirror image, so it can't be "
                "symmetric. Hide both or neither, or set mirror = false."
            )
    action = _parsed(declared["action"], env.action_space.size, "action")
    _check_bounds(env.action_space, action)
    return Symmetry(Mirror(tuple(twins), tuple(signs)), action, is_whole=parts.keys() == sizes.keys())


def _title(key: str) -> str:
    return "observation" if key == observations.WHOLE else f"observation {key!r}"


def _by_key(declared: Any, keys: Mapping[str, int]) -> dict[str, Any]:
    if isinstance(declared, Mapping):
        return {match(key, keys, "key of the observation in mirror:"): part for key, part in declared.items()}
    if len(keys) > 1:
        raise InputError(f"The observation has the keys {list(keys)}, so its mirror must be a dict with those too.")
    return dict.fromkeys(keys, declared)


def _is_by_names(declared: Any) -> bool:
    return isinstance(declared, list | tuple) and all(isinstance(name, str) for name in declared)


def _parsed(declared: Any, size: int, what: str) -> Mirror:
    """From names, or from (twins, signs)."""
    try:
        twins, signs = _of_names(declared, what) if _is_by_names(declared) else np.array(declared, float).tolist()
        count = len(twins)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"The mirror of the {what} must be a list of names, or two lists: twins, signs.") from error
    if count != size:
        raise InputError(f"The mirror of the {what} has {count} entries, and the {what} has {size}.")
    for entry, (twin, sign) in enumerate(zip(twins, signs, strict=True)):
        where = f"In the mirror of the {what}, {_label(declared, entry)}"
        if twin not in range(size) or sign not in (1, -1):
            raise InputError(f"{where} needs a twin from 0 to {size - 1} and a sign of 1 or -1: {twin:g}, {sign:g}.")
        if twins[int(twin)] != entry or signs[int(twin)] != sign:
            raise InputError(f"{where} and {_label(declared, int(twin))} must be each other's twins, with one sign.")
    return Mirror(tuple(map(int, twins)), tuple(map(int, signs)))


def _of_names(declared: Sequence[str], what: str) -> tuple[list[int], list[int]]:
    names = [name.strip().lstrip("-−+") for name in declared]
    if len(places := {name: place for place, name in enumerate(names)}) < len(names):
        raise InputError(f"The mirror of the {what} has the name {max(names, key=names.count)!r} twice.")
    twins = []
    for name in names:
        found = [other for other in sides.others(name) if other in places]
        if len(found) > 1 or (not found and sides.WORD.search(name)):
            raise InputError(f"In the mirror of the {what}, {name!r} needs one twin, and has {found or 'none'}.")
        twins.append(places[found[0] if found else name])
    return twins, [-1 if name.strip().startswith(("-", "−")) else 1 for name in declared]


def _label(declared: Any, entry: int) -> str:
    return f"entry {entry}" + (f" ({declared[entry]!r})" if _is_by_names(declared) else "")


def labels(env: Env, declared: Mapping[str, Any]) -> list[str | None]:
    """For each number of the flat observation, None if it has no mirror, and then for each of the action."""
    slots: list[Slot] = observations.slots(env)
    parts = _by_key(declared["observation"], Counter(slot.key for slot in slots))
    seen = [f"{_title(x.key)} {_label(parts[x.key], x.entry)}" if x.key in parts else None for x in slots]
    return seen + [f"action {_label(declared['action'], entry)}" for entry in range(env.action_space.size)]


def _check_bounds(space: Space, action: Mirror) -> None:
    twins, signs = np.array(action.twins), np.array(action.signs)
    if not isinstance(space, Box):
        if (signs < 0).any():
            raise InputError("The mirror of a discrete action swaps its choices, so none of them has a sign.")
        return
    center, radius = space.center.ravel(), space.radius.ravel()
    fits = np.isclose(signs * center[twins], center, atol=1e-5) & np.isclose(radius[twins], radius)
    if not fits.all():
        entry = int(np.argmin(fits))
        raise InputError(f"The bounds of action {entry} are not the mirror image of those of action {twins[entry]}.")
