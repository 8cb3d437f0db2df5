"""What was understood of an environment, as a short table to read before training."""

import re
import shlex
import textwrap
from collections.abc import Mapping, Sequence

from purejaxgdpo.core.spaces import Box
from purejaxgdpo.envs import endings, task_terms
from purejaxgdpo.envs.adapters import legged_adapter
from purejaxgdpo.envs.probe import formula, reading
from purejaxgdpo.envs.protocol import Env, hidden_keys, runtime
from purejaxgdpo.envs.sim2real.conditions import Conditioned, Conditions
from purejaxgdpo.envs.wrappers import ActionRepeat, innermost, layers, repeats

_WIDTH = 100


def table(env: Env, task: Sequence[str] = (), is_chosen: bool = False) -> str:
    """`task` has the terms that are the task, if they are not simply the environment's own."""
    legged = legged_adapter.task_of(env)
    rows = {
        **(legged.understood() if legged else {}),
        "terms": ", ".join(_terms(env)),
        "task": _task(env, task or task_terms.terms(env), is_chosen),
        "metrics": ", ".join(labelled(name, env.metric_units) for name in env.metric_names) or "none",
        "step limit": _limit(env),
        "ends at": _ends(env),
        "actions": _actions(env),
        "actor sees": f"{env.actor_inputs} number{'s' * (env.actor_inputs != 1)}"
        + ", with discrete ones one-hot" * bool(env.observation_categories),
        "critic only": ", ".join(hidden_keys(env, env.observation_shapes)) or "nothing",
    }
    if kept := [name for name in runtime(env).kept if not re.match(r"(.*/)?(done|reward|metrics/.*)$", name)]:
        rows["carried over"] = f"{', '.join(kept)}, from each episode of training to the next"
    if env.policy_mirror:
        rows["mirror"] = "the policy is the same on the left and on the right"
    conditions = _conditions(env.conditions) if isinstance(env, Conditioned) else []
    if randomizer := getattr(innermost(env), "randomizer", None):
        conditions.append(randomizer.description)
    if conditions:
        rows["conditions"] = ", ".join(conditions)
    return "\n".join(
        textwrap.fill(text, _WIDTH, initial_indent=f"  {name:13}", subsequent_indent=" " * 15).replace("\0", " ")
        for name, text in rows.items()
    )


def labelled(metric: str, units: Mapping[str, str]) -> str:
    return f"{metric} ({units[metric]})" if metric in units else metric


def _task(env: Env, task: Sequence[str], is_chosen: bool) -> str:
    sides = [term for term in env.terms if term not in (*task, env.remainder_term)]
    named = f"{', '.join(task)}. The other terms are side terms" if sides else "the reward as written"
    if is_chosen or task_terms.declared(env) or len(env.terms) == 1:
        return named
    if sides:
        return f"{named}. They were taken for a joystick's: change that with --task\0NAME\0..., or --task\0'*' for all"
    flag = task_flag(env).replace(" ", "\0")
    return f"{named}, since no task is named. Name its terms, and the others' units won't matter. Try: {flag}"


def task_flag(env: Env) -> str:
    """For an environment that names no task."""
    return f"--task {shlex.join(task_terms.suggested(env)) or 'NAME ...'}"


def _terms(env: Env) -> list[str]:
    read = reading.layer_of(env)
    factors = {term: read.reading.factors[name] for term, name in read.logged_as.items()} if read else {}
    notes = {read.reading.rest: "the part that is not logged"} if read and read.reading.residual else {}
    if read and env.remainder_term:
        notes[env.remainder_term] = f"what {'the clip adds' if read.reading.clip else 'is left'}; no objective"
    return [
        f"{term} ({notes[term]})" if term in notes else f"{term}\0×{weight * factors.get(term, 1.0):g}"
        for term, weight in env.reward_weights.items()
    ]


def _conditions(wanted: Conditions) -> list[str]:
    def span(values: Sequence[float]) -> str:
        return " to ".join(f"{x:g}" for x in sorted({min(values), max(values)}))

    phrases = {
        f"a history of {wanted.history}": wanted.history > 1,
        f"noise of {span(wanted.observation_noise)}": any(wanted.observation_noise),
        f"actions {span(wanted.action_delay)} steps late": any(wanted.action_delay),
        f"a push of {wanted.push:g} m/s about every {wanted.push_interval} steps": wanted.push,
        "a curriculum": wanted.curriculum,
    }
    return [phrase for phrase, is_used in phrases.items() if is_used]


def _limit(env: Env) -> str:
    return f"{int(env.max_steps):,}" + "".join(f" actions, each held for {repeat} steps" for repeat in repeats(env))


def _ends(env: Env) -> str:
    plain = env.inner if isinstance(env, Conditioned) else env
    stepper = next((layer.inner for layer in layers(plain) if isinstance(layer, ActionRepeat)), plain)
    traced, read = formula.trace(stepper), reading.layer_of(env)
    marks = [mark.removeprefix("info.") for mark in read.reading.marks] if read else []
    limit = "the step limit"
    if marks or traced.truncated != 0.0:
        limit = f"a time limit (the step limit, or {'its ' + ' or '.join(marks) if marks else 'where it says so'})"
    if traced.terminated == 0.0:
        return f"only {limit}"
    label = endings.label(env)
    if label is None:
        return (
            f"a fall, a goal where a bonus is paid on the last step alone, or {limit}. "
            "To say which it is: --env-options\0endings=falls, goals or a name"
        )
    own = {endings.FALLS: "a fall", endings.GOALS: "a goal"}.get(label, f"a goal where {label} is above 0, a fall")
    return f"{own}, or {limit}"


def _actions(env: Env) -> str:
    if not isinstance(space := env.action_space, Box):
        return f"one of {space.size}"
    kind = f"{'whole ' * space.integer}number{'s' * (space.size != 1)}"
    return f"{space.size} {kind}" + f" from {space.low.min():g} to {space.high.max():g}" * bool(space.bounded.all())
