"""The progress bar."""

import sys
from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from purejaxgdpo.runner.training import hosts

_SHOWN_TERMS = 4


class Progress:
    def __init__(self, total_steps: int, done_steps: int, task: Sequence[str] = ()) -> None:
        """With the terms of a `task`, it shows those and the episodes' length. Otherwise the return and its terms."""
        self.leading = [*(f"rewards/{term}" for term in task[:_SHOWN_TERMS]), "episode_length"] if task else []
        self.bar = tqdm(
            total=total_steps,
            initial=done_steps,
            unit=" steps",
            unit_scale=True,
            dynamic_ncols=True,
            bar_format="{percentage:3.0f}%|{bar:12}| {n_fmt}/{total_fmt}, {rate_noinv_fmt}, {remaining} left{postfix}",
            mininterval=0.2 if sys.stderr.isatty() else 10,  # A log file keeps every redraw.
            disable=not hosts.is_writer(),
        )

    def show(self, steps: int, names: Sequence[str], rows: np.ndarray) -> None:
        """Count `steps`, and show the mean returns in `rows`, if any episode ended there."""
        columns = [index for index, name in enumerate(names) if name == "return" or name.startswith("rewards/")]
        columns = columns[: 1 if len(columns) == 2 else 1 + _SHOWN_TERMS]
        columns = [names.index(name) for name in self.leading if name in names] or columns
        returns = rows[:, columns]
        returns = returns[np.isfinite(returns).all(axis=1)]
        if returns.size:
            labels = (names[index].removeprefix("rewards/") for index in columns)
            text = ", ".join(f"{label} {mean:.4g}" for label, mean in zip(labels, returns.mean(axis=0), strict=True))
            self.bar.set_postfix_str(text, refresh=False)
        self.bar.update(steps)

    def close(self) -> None:
        self.bar.close()
