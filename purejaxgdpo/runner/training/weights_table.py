"""Each method's reward groups and their weights, to read before training."""

import textwrap

from purejaxgdpo.core.rewards import RewardGroups
from purejaxgdpo.runner.experiment.plan import Plan, Run

_MOST_LINES = 16


def of(plan: Plan) -> str:
    """A line for each method, and for each point of its grid that differs in them. Empty if none has groups."""
    firsts: dict[tuple[str | None, str], Run] = {}
    for run in plan.runs[:: len(plan.experiment.seeds)]:
        make_groups = plan.algorithms[run.method].file.make_groups
        if make_groups and len(firsts) <= _MOST_LINES:
            firsts.setdefault((run.method, _described(run, make_groups(run.config, run.env))), run)
    is_alone = len(firsts) == 1 and not plan.experiment.methods
    lines = [text if is_alone else f"{run.setting}: {text}" for (_, text), run in firsts.items()]
    if len(lines) > _MOST_LINES:
        lines[-1] = "and more"
    wrapped = (textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="    ") for line in lines)
    return "\n".join(wrapped).replace("\0", " ")


def _described(run: Run, groups: RewardGroups) -> str:
    weighting = getattr(run.config, "weighting", "its own")
    weights = groups.vector(getattr(run.config, "group_weights", {}), 1.0).tolist()

    def group(column: int) -> str:
        text = groups.names[column]
        terms = [term for row, term in enumerate(run.env.terms) if groups.membership[row, column]]
        if terms not in ([text], []):
            text += f" ({', '.join(terms)})"
        return text if weighting == "auto" and weights[column] == 1 else f"{text}\0×{weights[column]:.3g}"

    task, side = (", ".join(map(group, marks.nonzero()[0].tolist())) for marks in (groups.is_task, groups.is_side))
    return f"{weighting} weights for {task}; side groups {side}" if side else f"{weighting} weights for {task}"
