"""What to try for each symptom. A remedy is made from the run's own settings, so it is never what the run did."""

from collections.abc import Iterable

from purejaxgdpo.analysis import failures
from purejaxgdpo.analysis.results import Method

_AUTOMATIC = "so that the other terms' units don't matter"
_NEGLIGIBLE_PULL = 0.1


def _either(options: Iterable[str | None]) -> str:
    *first, last = filter(None, options)
    return f"{', '.join(first)}, or {last}" if first else last


def _scaled(method: Method, name: str, factor: float) -> str | None:
    """None if the run has no such setting, or if scaling would not change it."""
    value = method.config.get(name)
    if not isinstance(value, int | float) or not value:
        return None
    new = f"{round(value * factor):_}" if isinstance(value, int) else f"{value * factor:.2g}"
    return f"{'raise' if factor > 1 else 'lower'} {name} to {new}"


def _longer(method: Method) -> str:
    return f"raise total_steps to {2 * method.program['updates'] * method.program['steps_per_update']:_}"


def _task_first(method: Method) -> str | None:
    """The next step towards a policy that puts its task before its other terms."""
    if len(method.objectives) < 2:
        return None
    if method.has_automatic_sides:
        wider = "add the terms that lead to it to --task"
        pulls = method.curves.reindex(columns=["side_pull"])["side_pull"].dropna()
        if failures.is_unfound(method) or pulls.empty or pulls.max() < _NEGLIGIBLE_PULL:
            return wider  # The side terms were its only guide, or can't have been in its way.
        return f"lower side_pull to {pulls.max() / 2:.1g}, {wider}"
    steps = [] if method.side_terms else ["name the task's terms with --task"]
    if "weighting" not in method.config:
        steps.insert(0, "train gdpo")
    elif method.config["weighting"] != "auto":
        steps.insert(0, "set weighting = 'auto'")
    return f"{' and '.join(steps or ['train this experiment anew'])}, {_AUTOMATIC}"


def _looser(method: Method) -> str | None:
    return f"loosen the limit on {' and '.join(method.targets)}" if method.targets else None


def for_falls(method: Method) -> str:
    gamma = method.config.get("gamma", 1)
    farther = f"raise gamma to {(1 + gamma) / 2:.4g}" if gamma < 0.99 else None
    return _either([_looser(method), _task_first(method), farther, _longer(method)])


def for_standing(method: Method) -> str:
    return _either([_looser(method), _task_first(method), _longer(method)])


def for_no_gain(method: Method) -> str:
    if method.config.get("learning_rate") == 0:
        return "raise learning_rate above 0"
    is_too_fast = (method.curves.reindex(columns=["kl"])["kl"] > 0.1).any()
    return _either([_scaled(method, "learning_rate", 0.3 if is_too_fast else 3), _task_first(method), _longer(method)])


def for_large_steps(method: Method) -> str:
    penalty = _scaled(method, "kl_coef", 10)
    return _either([_scaled(method, "learning_rate", 0.3) or "take smaller steps", penalty])


def for_divergence(method: Method) -> str:
    rate = method.config.get("learning_rate")
    return f"lower learning_rate to {min(1e-3, rate / 10):.2g}" if rate else "take smaller steps"


def for_lag(method: Method) -> str:
    """With no moving average, only a term that seldom pays can be far from its scale."""
    if isinstance(decay := method.config.get("ema_decay"), float) and decay > 0:
        return "lower ema_decay to 0"
    return "merge it with a group whose reward is dense"


def for_collapse(method: Method) -> str:
    warmup = method.program["warmup_updates"] * method.program["steps_per_update"]
    longer = f"raise warmup_steps to {max(4 * warmup, method.program['steps_per_update']):_}"
    return _either([longer if "warmup_steps" in method.config else None, for_large_steps(method)])


def for_missed_limit(method: Method) -> str:
    return _either(["loosen it towards the value reached", _longer(method)])
