"""Finding MuJoCo Menagerie, from which Playground's robots take their meshes."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from purejaxgdpo.core import jax_helpers
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.envs.options import Options
from purejaxgdpo.user_code import aliases

VARIABLE = "MUJOCO_MENAGERIE_PATH"
_URL = "https://github.com/google-deepmind/mujoco_menagerie"


def folder(options: Options) -> Path | None:
    """The option's, or the variable's. A stored run prefers the one that it had, unless that is gone."""
    places = {"The option menagerie": options.menagerie, "": (options.stored or {}).get("menagerie")}
    places[VARIABLE] = os.environ.get(VARIABLE)
    for origin, typed in places.items():
        if typed and (path := Path(aliases.reveal(typed)).expanduser().resolve()).is_dir():
            return path / "mujoco_menagerie" if (path / "mujoco_menagerie").is_dir() else path
        if typed and not options.stored:
            raise InputError(f"{origin} names {typed}, which is no folder.")
    return None


def commit(path: Path) -> str | None:
    """None unless the folder is a clone."""
    if not ((path / ".git").exists() and shutil.which("git")):
        return None
    return subprocess.run(["git", "-C", path, "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()


def _check_commit(path: Path, options: Options, pinned: str) -> None:
    expected = options.stored.get("menagerie_commit") if options.stored else pinned
    if expected and (found := commit(path)) and found != expected:
        whose = "the run began with" if options.stored else "Playground was made for"
        warnings.warn(f"{path} is at commit {found}, and {whose} {expected}. Its robots may differ.", stacklevel=2)


@contextlib.contextmanager
def in_use(name: str, options: Options) -> Iterator[Path | None]:
    """Has Playground look there, if it has been imported. Gives the folder."""
    mjx_env = sys.modules.get("mujoco_playground._src.mjx_env")
    if not mjx_env or not (":" in name or name.startswith("playground/")):
        if options.menagerie and not options.stored:
            raise InputError("The option menagerie is for MuJoCo Playground's robots, and this is none of them.")
        yield None
        return
    chosen = folder(options)
    path = type(mjx_env.MENAGERIE_PATH)(chosen or mjx_env.MENAGERIE_PATH)
    fetching = (
        f"Fetch it on any machine:\n    git clone {_URL}\n    git -C mujoco_menagerie checkout "
        f"{mjx_env.MENAGERIE_COMMIT_SHA}\nThen give that folder with --env-options menagerie=FOLDER or in the "
        f"variable {VARIABLE}, or move it to {mjx_env.MENAGERIE_PATH}."
    )
    try:
        with jax_helpers.patched(mjx_env, "MENAGERIE_PATH", path):
            yield Path(path) if path.exists() else None
        _check_commit(Path(path), options, mjx_env.MENAGERIE_COMMIT_SHA)
    except (subprocess.CalledProcessError, FileNotFoundError, ValueError) as error:
        lacking = re.search(r"Error opening file '?([^'\n]+)|No such file or directory: '(.*menagerie.*)'", str(error))
        if not path.exists() and (lacking or "git" in str(error)):
            raise InputError(f"This robot needs MuJoCo Menagerie, and git could not fetch it. {fetching}") from error
        if lacking and (name.startswith("playground/") or "menagerie" in lacking[0]):  # Playground's own are all there.
            file = (lacking[1] or lacking[2]).rpartition("mujoco_menagerie/")[2]
            raise InputError(f"{path} is not all of MuJoCo Menagerie: it lacks {file}. {fetching}") from error
        raise
