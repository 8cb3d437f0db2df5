"""A recorded motion's numbers, from Unitree's CSV or mjlab's NPZ."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from bs4 import UnicodeDammit

from purejaxgdpo.core.errors import InputError

MOST_BYTES = 100_000_000
CSV_FPS = 30.0


class Frames(NamedTuple):
    positions: np.ndarray  # [T, 3], of the trunk.
    quaternions: np.ndarray  # [T, 4], in the file's order.
    is_scalar_first: bool  # The order that its format has.
    angles: np.ndarray  # [T, joints], in the model's order.
    fps: float
    bodies: np.ndarray | None = None  # [T, bodies, 3], where the file has them.


def read(path: Path, joints: Sequence[str]) -> Frames:
    """`joints` are all of the robot's."""
    if path.suffix.lower() not in (".csv", ".tsv", ".txt", ".npz"):
        raise InputError("A clip is a .csv or an .npz file. A pickle is never loaded, since that can run any code.")
    if not path.is_file():
        raise InputError("There is no such file.")
    _check_size(path.stat().st_size)
    return _of_npz(path, joints) if path.suffix.lower() == ".npz" else _of_csv(path, joints)


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"It has {size / 1e6:.0f} MB, which is past the limit of {MOST_BYTES / 1e6:.0f} MB.")


def _check_count(count: int, joints: Sequence[str], what: str) -> None:
    if count != len(joints):
        raise InputError(
            f"It has {count} joints ({what}), and the robot has {len(joints)}, from {joints[0]} to {joints[-1]}. "
            "Use the model that the clip was made for."
        )


def _in_the_models_order(angles: np.ndarray, names: Sequence[str], joints: Sequence[str]) -> np.ndarray:
    """By their `names`, if any of those is one of the robot's."""
    if not set(names) & set(joints):
        return angles
    if missing := [joint for joint in joints if joint not in names]:
        raise InputError(f"It names its joints, and {missing[0]} is not among them.")
    return angles[:, [list(names).index(joint) for joint in joints]]


def _of_csv(path: Path, joints: Sequence[str]) -> Frames:
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    lines = {number: line for number, line in enumerate(text.splitlines(), 1) if line.strip('\t ,;"')}
    lines = {number: line for number, line in lines.items() if not line.lstrip('"').startswith("sep=")}  # Excel's hint.
    if not lines or "\0" in text:
        raise InputError("It has no rows of numbers. Save it as CSV UTF-8.")
    separator = next((x for x in ";\t," if x in lines[max(lines)]), r"\s+")
    try:
        rows = io.StringIO("\n".join(lines.values()))
        cells = pd.read_csv(rows, sep=separator, header=None, dtype=str, na_filter=False, skipinitialspace=True)
        cells = cells.set_axis(list(lines)).fillna("").map(str.strip)
    except ValueError as error:
        raise InputError(f"Its rows have different lengths: {error}") from error
    cells = cells.loc[:, (cells != "").any()]
    numbers = cells.replace({",": ".", "−": "-"}, regex=True).apply(pd.to_numeric, errors="coerce").astype(float)

    has_header = numbers.iloc[0].isna().all()
    names, numbers = (cells.iloc[0].tolist(), numbers.iloc[1:]) if has_header else ([], numbers)
    for row, column in np.argwhere(~np.isfinite(numbers.to_numpy()))[:1]:
        cell = cells.iloc[row + has_header, column]
        raise InputError(f"Line {numbers.index[row]}, column {column + 1}, is {cell!r}, which is no number.")
    table = numbers.to_numpy()
    _check_count(max(table.shape[1] - 7, 0), joints, f"{table.shape[1]} columns, of which the first 7 are the trunk's")
    return Frames(table[:, :3], table[:, 3:7], False, _in_the_models_order(table[:, 7:], names[7:], joints), CSV_FPS)


def _of_npz(path: Path, joints: Sequence[str]) -> Frames:
    if not zipfile.is_zipfile(path):
        raise InputError("It is no NPZ file. Write it with numpy.savez.")
    with np.load(path, allow_pickle=False) as file:
        _check_size(sum(entry.file_size for entry in file.zip.infolist()))

        def numbers(name: str, *shape: int | None) -> np.ndarray:
            if name not in file:
                raise InputError(f"It has no {name}. Its arrays are {', '.join(file)}.")
            try:
                array = np.asarray(file[name], float)
            except (ValueError, zipfile.BadZipFile) as error:
                raise InputError(f"Its {name} is no plain array of numbers, and a pickle is never loaded.") from error
            array = array if shape[1:] else array.ravel()
            fits = array.ndim == len(shape) and all(
                x in (None, y) and y for x, y in zip(shape, array.shape, strict=True)
            )
            if not fits or not np.isfinite(array).all():
                wanted = " × ".join(str(size or "any") for size in shape)
                raise InputError(f"Its {name} must be {wanted} finite numbers, and has the shape {array.shape}.")
            return array

        angles, (fps,) = numbers("joint_pos", None, None), numbers("fps", 1)
        bodies, turns = numbers("body_pos_w", len(angles), None, 3), numbers("body_quat_w", len(angles), None, 4)
    _check_count(angles.shape[1], joints, "the columns of joint_pos")
    return Frames(bodies[:, 0], turns[:, 0], True, angles, float(fps), bodies)
