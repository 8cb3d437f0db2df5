"""The committed result tables, and what is derived from them."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageSequence

from purejaxgdpo.analysis import statistics

HERE = Path(__file__).resolve().parent
CHANCE = HERE / "chance.csv"


def runs(folder: str, experiment: str) -> pd.DataFrame:
    """One experiment's recorded runs, if any. A long one is in parts, named NAME.FIRST_POINT.FIRST_SEED."""
    path = HERE / folder / "results.csv"
    if not path.exists():
        return pd.DataFrame(columns=["point", "return"])
    table = pd.read_csv(path)
    words = table["experiment"].str.split(".")
    table["point"] += words.str[1].astype(float).fillna(0).astype(int)
    return table[words.str[0] == experiment]


def random_return(task: str) -> float:
    return float(pd.read_csv(CHANCE, index_col="task").loc[task, "return"])


def half_interval(values: pd.Series) -> float:
    """Half the width of the mean's 95% Student interval. A diverged run makes it NaN, so that it can't go unseen."""
    return float(statistics.half_interval(values.sem(skipna=False), len(values)))


def cell(values: pd.Series) -> str:
    """The mean and its interval, to the interval's second digit. With too few seeds for one, each seed."""
    half = half_interval(values)
    if math.isnan(half):
        return ", ".join(f"{value:,.1f}" for value in values).replace("-", "−")
    digits = min(3, max(0, 1 - math.floor(math.log10(half)))) if half > 1e-9 else 0
    return f"{values.mean():z,.{digits}f} ± {half:,.{digits}f}".replace("-", "−")


def shrink(film: Path, colors: int = 8) -> None:
    """Flat drawings need few colours."""
    with Image.open(film) as whole:
        frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(whole)]
        duration = whole.info["duration"]
    palette = frames[0].quantize(colors, Image.Quantize.MAXCOVERAGE, kmeans=5)
    first, *others = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(film, save_all=True, append_images=others, duration=duration, loop=0)


def percent(shares: np.ndarray) -> str:
    """The first share, with the 95% interval of the others, which are from resampled seeds."""
    low, high = 100 * np.percentile(shares[1:], [2.5, 97.5])
    return f"{shares[0]:.0%} ({low:.0f} to {high:.0f})".replace("-", "−")


def does_the_task(runs: pd.DataFrame, standing_error: float | pd.Series) -> pd.Series:
    """With at most half of the error of standing still, and a fall in fewer than half of the episodes."""
    return (runs["metrics/tracking_error"] <= standing_error / 2) & (runs["fall_rate"] < 0.5)


def count(which: pd.Series) -> str:
    return f"{which.sum()} of {len(which)}"


def by_seed(values: pd.Series, form: str) -> str:
    return ", ".join(format(value, form) for value in values)


def frame(rows: dict[str, dict[str, str]], corner: str) -> pd.DataFrame:
    return pd.DataFrame.from_dict(rows, orient="index").reindex(rows).fillna("").rename_axis(corner)
